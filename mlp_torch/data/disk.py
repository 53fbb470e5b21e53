"""Rows that stay in their file, and are read only when they are asked for."""

import mmap
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlp_torch.data.tensors import as_tensor, require_finite
from mlp_torch.runtime import arguments

VALUES_AT_ONCE = 2**20


class DiskRows:
    """Stands in for a tensor wherever rows are taken a few at a time. Each is checked as it is read."""

    def __init__(self, array: np.ndarray, name: str = "x", chosen: Tensor | None = None) -> None:
        self.array, self.name, self.chosen, self.checked = array, name, chosen, True
        self.dtype = as_tensor(name, array[:1] if array.ndim else array).dtype
        self.shape = torch.Size((len(array if chosen is None else chosen), *array.shape[1:]))
        self.ndim = array.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Tensor | slice) -> Tensor:
        rows = torch.arange(*rows.indices(len(self))) if isinstance(rows, slice) else rows
        rows = rows if self.chosen is None else self.chosen[rows]
        found = as_tensor(self.name, self.array[rows.numpy()])
        # Pages that have been read would count as this process's memory for as long as the system had room for them.
        if getattr(self.array, "mode", None) == "r":
            with suppress(AttributeError, OSError):
                self.array._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]
        return require_finite(self.name, found, rows) if self.checked else found

    def split(self, size: int) -> Iterator[Tensor]:
        return (self[start : start + size] for start in range(0, len(self), size))


Stored = Tensor | DiskRows


def stored(name: str, value: Any) -> Stored:
    """A memory-mapped array stays on its disk, and anything else becomes a tensor."""
    if isinstance(value, np.memmap):
        return DiskRows(value, name)
    return value if isinstance(value, DiskRows) else as_tensor(name, value)


def stored_arguments(name: str, x: Any) -> tuple[Stored, ...]:
    """A model's arguments, each `stored`. Of several, one may hold NaN where a mask says that it is padding."""
    inputs = tuple(stored(name, value) for value in arguments(x))
    for value in inputs:
        if isinstance(value, DiskRows) and len(inputs) > 1:
            value.checked = False
    return inputs


def subset(x: Stored, rows: Tensor) -> Stored:
    """`x[rows]`, without reading them from a disk."""
    if isinstance(x, Tensor):
        return x[rows]
    part = DiskRows(x.array, x.name, rows if x.chosen is None else x.chosen[rows])
    part.checked = x.checked
    return part


def blocks(x: Stored, width: int = 1) -> Iterator[Tensor]:
    """All of x's rows, in parts of a few megabytes, even once each row has become `width` values."""
    return iter(x.split(max(1, VALUES_AT_ONCE // max(width, x.shape[1:].numel()))))


def gathered(parts: Iterable[Tensor], out: Tensor) -> Tensor:
    """The parts' rows in `out`, without ever holding them all a second time."""
    start = 0
    for part in parts:
        out[start : (start := start + len(part))] = part
    return out
