"""Refuses an allocation that cannot fit, which the system would otherwise answer by killing the process."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import torch

CPU = torch.device("cpu")
ROOT = Path("/")


class GpuMemoryError(torch.OutOfMemoryError, ValueError):
    """torch's own error with a remedy added. It is a ValueError too, like a refusal that comes before training."""


def memory_size(device: torch.device = CPU) -> float:
    """The bytes that this process can use: what is free on a GPU, or the smallest of the machine's limits."""
    if device.type == "cuda":  # what torch has cached is free for us, though the driver counts it as taken
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min(_machine_limit(), _address_space_left())


@cache
def _machine_limit() -> float:
    sizes = [float("inf"), *cgroup_limits()]
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    return min(sizes)


def cgroup_limits(root: Path = ROOT) -> Iterator[int]:
    """The limits of this process's control group and of all groups above it, as containers and SLURM set them."""
    groups = ""
    with suppress(OSError, ValueError):
        groups = (root / "proc/self/cgroup").read_text()
    for controllers, folder, file in (
        ("", "sys/fs/cgroup", "memory.max"),  # version 2
        ("(?:[^:]*,)?memory(?:,[^:]*)?", "sys/fs/cgroup/memory", "memory.limit_in_bytes"),  # version 1
    ):
        group = Path(found[1] if (found := re.search(rf"^\d+:{controllers}:/(.*)", groups, re.MULTILINE)) else "")
        for place in (group, *group.parents):  # in a container, only the last of these may exist
            with suppress(OSError, ValueError):  # "max" is no limit
                yield int((root / folder / place / file).read_text())


def _address_space_left() -> float:
    """Under `ulimit -v`, on Linux."""
    with suppress(ImportError, OSError):
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
            return limit - int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    return float("inf")


def is_out_of_memory(error: BaseException) -> bool:
    """Whether a GPU's memory ran out. torch's allocator, the driver, cuBLAS and Triton each report it their own way."""
    said = re.search(r"(CUDA|HIP).*out of memory|CUBLAS_STATUS_ALLOC_FAILED", str(error))
    return isinstance(error, torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and said is not None)


@contextmanager
def explaining_gpu_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, GpuMemoryError) or not is_out_of_memory(error):
            raise
        raise GpuMemoryError(
            f"the GPU ran out of memory; {remedy}. Other programs may be using it too, which nvidia-smi shows"
        ) from error


def require_memory(size: float, what: str, remedy: str, device: torch.device = CPU) -> None:
    if device.type != "meta" and size > 0.8 * (memory := memory_size(device)):
        has = f"{device} has {_gigabytes(memory)} free" if device.type == "cuda" else f"there are {_gigabytes(memory)}"
        raise ValueError(f"out of memory: {what} need {_gigabytes(size)} and {has}; {remedy}")


def fits_whole(size: float, device: torch.device) -> bool:
    """Whether data of so many bytes leaves room to train beside it."""
    return size <= memory_size(device) / 2


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"
