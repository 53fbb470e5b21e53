"""Refuses an allocation that cannot fit, which the system would otherwise answer by killing the process."""

import os
from contextlib import suppress
from pathlib import Path


def memory_size() -> float:
    """The machine's memory in bytes, or its container's limit."""
    sizes = [float("inf")]
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with suppress(ValueError, OSError):
        sizes.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(sizes)


def require_memory(size: int, what: str, remedy: str) -> None:
    if size > 0.8 * (memory := memory_size()):
        raise ValueError(f"{what} need {size / 1e9:.3g} GB and this machine has {memory / 1e9:.3g} GB; {remedy}")
