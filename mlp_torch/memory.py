"""Refuses an allocation that cannot fit, which the system would otherwise answer by killing the process."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

CPU = torch.device("cpu")


@cache
def memory_size(device: torch.device = CPU) -> float:
    """In bytes: a GPU's, or the machine's or its container's limit."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    sizes = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)


def require_memory(size: float, what: str, remedy: str, device: torch.device = CPU) -> None:
    if device.type != "meta" and size > 0.8 * (memory := memory_size(device)):
        where = "this machine" if device.type == "cpu" else device
        raise ValueError(
            f"out of memory: {what} need {_gigabytes(size)} and {where} has {_gigabytes(memory)}; {remedy}"
        )


def fits_whole(size: float, device: torch.device) -> bool:
    """Whether data of so many bytes leaves room to train beside it."""
    return size <= memory_size(device) / 2


def _gigabytes(size: float) -> str:
    return f"{size / 1e9:,.0f} GB" if size >= 1e11 else f"{size / 1e9:.3g} GB"
