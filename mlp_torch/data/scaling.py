"""Standardises numbers with a mean and a spread taken from the training rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from mlp_torch.data.disk import Stored, blocks, gathered
from mlp_torch.data.outliers import limits_of, parts_of
from mlp_torch.data.tensors import require_finite

FAR = 100  # spreads from 0, beyond which float32 blurs numbers by 1e-5 of their spread


def in_blocks(encode: Callable[[Tensor], Tensor], x: Stored, *row: int) -> Tensor:
    """All of x, encoded as rows of that shape, in float32, without ever holding a second copy or one in float64."""
    return gathered(map(encode, blocks(x, math.prod(row))), torch.empty(len(x), *row, dtype=torch.float32))


def clipped(x: Tensor, limits: Tensor | None) -> Tensor:
    return x if limits is None else x.clamp(limits[0], limits[1])


class Scaler(nn.Module):
    """(x − mean) / scale on flattened rows: (rows, *shape) -> (rows, columns).

    It works in float64, where a column such as a timestamp keeps the differences that float32 would round away.
    If training had wild values, their columns are first clipped to `limits`, which is (2, columns).
    """

    mean: Tensor
    scale: Tensor
    limits: Tensor | None

    def __init__(self, shape: Sequence[int], mean: Tensor, scale: Tensor, limits: Tensor | None = None) -> None:
        super().__init__()
        self.shape, self.width = tuple(shape), math.prod(shape)
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)
        self.register_buffer("limits", limits)

    @classmethod
    def fit(cls, x: Stored, rows: Tensor, together: bool = False, clip: bool = True) -> Self:
        """Fit on those rows of x. `together` gives all columns one mean and scale, as suits an image's pixels."""
        # A wild value among the validation rows would decide which epoch is best, so all rows are searched.
        limits = limits_of(x) if clip and not together else None

        def average(term: Callable[[Tensor], Tensor]) -> Tensor:
            return torch.as_tensor(sum(term(clipped(part, limits)).sum(0) for part in parts_of(x, rows))) / len(rows)

        # Measured from here, a constant column's mean is exact and its variance 0.
        origin = clipped(x[rows[:1]].double().flatten(), limits)
        mean = origin + average(lambda flat: flat - origin)
        if together:
            mean = mean.mean().expand_as(mean).clone()
        variance = average(lambda flat: (flat - mean).square_())
        if together:
            variance = variance.mean().expand_as(variance)
        if not variance.isfinite().all():
            column = int((~variance.isfinite()).nonzero()[0])
            raise ValueError(f"column {column} holds numbers too large to scale; drop them or take their logarithm")
        return cls(x.shape[1:], mean, torch.where(variance > 0, variance.sqrt(), 1.0), limits)

    def forward(self, x: Tensor) -> Tensor:
        return (clipped(x.reshape(-1, self.width).double(), self.limits) - self.mean) / self.scale

    def restore(self, scaled: Tensor) -> Tensor:
        return scaled * self.scale + self.mean

    def apply_to(self, x: Stored) -> Tensor:
        return in_blocks(self, x, self.width)

    def checked(self, x: Any, name: str = "x") -> Any:
        """x, if its rows have the training rows' shape, or that shape flattened. Axes of length 1 do not matter."""
        found, trained = ([n for n in shape if n != 1] for shape in (x.shape[1:], self.shape))
        if found != trained and not (math.prod(found) == self.width and min(len(found), len(trained)) <= 1):
            hint = f"for a single row, pass {name}[None]" if x.shape.numel() == self.width else "use the same columns"
            raise ValueError(
                f"each row of {name} must have the shape {self.shape} as in training, got {tuple(x.shape[1:])}; {hint}"
            )
        return require_finite(name, x) if isinstance(x, Tensor) else x

    @property
    def needs_float64(self) -> bool:
        return bool((self.mean.abs() > FAR * self.scale).any())

    def example(self) -> Tensor:
        return self.mean.view(self.shape)

    def describe(self) -> dict[str, Any]:
        return {"shape": list(self.shape), **{name: tensor.cpu() for name, tensor in self.named_buffers()}}
