"""Users' arrays as checked tensors."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(name: str, value: Any) -> Tensor:
    """A tensor with at least one row, which shares the memory of `value` where it can. It must not be written to."""
    if not isinstance(value, Tensor):
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise ValueError(f"{name} must have the same length in every row; pad or drop the odd ones") from error
        if array.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold real numbers, got {array.dtype}; encode text and labels as numbers")
        wide_unsigned = array.dtype.kind == "u" and array.itemsize > 1  # torch has few operations for these
        dtype = "int64" if wide_unsigned else "float64" if array.itemsize > 8 else array.dtype.name
        with warnings.catch_warnings(action="ignore"):  # about read-only arrays
            value = torch.from_numpy(np.asarray(array, dtype, order="C"))
    if value.is_complex() or value.layout != torch.strided:
        raise ValueError(f"{name} must be a dense tensor of real numbers, got {value.dtype} in {value.layout}")
    if value.ndim == 0 or value.numel() == 0:
        raise ValueError(f"{name} must have at least one row and one value in it, got shape {tuple(value.shape)}")
    return value.detach()


def require_finite_inputs(name: str, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """A model's arguments, unless one holds NaN or an infinity. Of (points, mask), the padding may."""
    points, *rest = inputs
    if len(rest) != 1 or points.ndim != 3 or rest[0].shape != points.shape[:2] or (rest[0] != rest[0].bool()).any():
        return tuple(require_finite(name, value) for value in inputs)
    real = rest[0].bool()
    if len(empty := (~real.any(1)).nonzero()):
        raise ValueError(f"cloud {int(empty[0])} of {name} has no real point; the mask must be True on real points")
    require_finite(name, torch.where(real, points.sum(2), 0))
    return inputs


def require_finite(name: str, value: Tensor, places: Tensor | None = None) -> Tensor:
    """`value`, unless it holds NaN or an infinity. Where it does not, no array of its size is made.

    `places` are its rows' numbers, if it is part of something larger.
    """
    if value.is_floating_point() and value.numel() and not torch.stack(value.aminmax()).isfinite().all():
        bad = (~value.isfinite()).reshape(len(value), -1)
        rows = bad.any(1).nonzero()[:, 0]
        column = int(bad[rows[0]].nonzero()[0])
        found = "NaN" if value[rows[0]].reshape(-1)[column].isnan() else f"infinity (or too much for {value.dtype})"
        place = f"row {int(rows[0] if places is None else places[rows[0]])}" + (
            f", column {column}" if value.ndim > 1 else ""
        )
        others = f" ({len(rows):,} rows are affected)" if len(rows) > 1 and places is None else ""
        raise ValueError(f"{name} holds {found} at {place}, counting from 0{others}; fill in or drop such rows")
    return value
