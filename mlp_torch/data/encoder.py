"""Encodes a table's features for a network, with statistics from the training rows only."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from mlp_torch.data.outliers import limits_of
from mlp_torch.data.scaling import in_blocks

BINS = 16
RAMP = 0.6  # the height of a ramp, against a scaled number's spread of about 1
CLIP = 3.0
FITTED_ROWS = 100_000  # quantiles from more rows than this would be no better


class Encoder(nn.Module):
    """(rows, features) with NaN for missing -> (rows, width).

    A number becomes z = (x − median) / IQR, clipped smoothly as z / √(1 + (z/3)²), and a centred ramp over each of 16
    quantile bins, which lets the first layer bend it freely. A gap gives the median and, if training had gaps, sets a
    column of its own. A category's code sets one column, and a code that training never had sets none.

    All of these are clamp(gain · source + offset, low, high), where a source is a z, its clipped form, a gap's
    indicator or a code; for a code the result is then compared with 0.
    """

    median: Tensor
    spread: Tensor
    source: Tensor
    lines: Tensor

    def __init__(self, median: Tensor, spread: Tensor, source: Tensor, lines: Tensor, numeric: int) -> None:
        super().__init__()
        self.shape, self.width, self.numeric = (len(median),), len(source), numeric  # codes' columns come last
        for name, tensor in (("median", median), ("spread", spread), ("source", source), ("lines", lines)):
            self.register_buffer(name, tensor)

    @classmethod
    def fit(cls, x: Tensor, rows: Tensor, coded: Sequence[bool]) -> Self:
        """`coded` marks the features that are categories."""
        count, index = x.shape[1], rows.numpy()
        limits = limits_of(x, rows)
        medians, spreads = np.zeros(count), np.ones(count)
        numbers, codes = list[tuple[Any, ...]](), list[tuple[Any, ...]]()  # a source and its line for each column
        for n, feature in enumerate(x.numpy().T):
            values = feature[index]
            known = values[~np.isnan(values)]
            if 0 < len(known) < len(values):
                numbers.append((2 * count + n, 1.0, 0.0, 0.0, 1.0))
            if coded[n]:
                medians[n] = -1  # so that a gap matches no code
                codes += [(n, 1.0, -1.0 - code, -1.0, 1.0) for code in np.flatnonzero(np.bincount(known.astype(int)))]
            elif len(known) and known.min() < known.max():
                known = known if limits is None else known.clip(*limits[:, n].tolist())  # so no wild cell sets a scale
                some = known if len(known) <= FITTED_ROWS else np.random.default_rng(0).choice(known, FITTED_ROWS)
                edges = np.quantile(some, np.linspace(0, 1, BINS + 1))
                low, medians[n], high = edges[BINS // 4 :: BINS // 4][:3]
                spreads[n] = high - low or known.max() / 2 - known.min() / 2
                numbers.append((count + n, 1.0, 0.0, -CLIP, CLIP))
                numbers += [(n, *ramp) for ramp in _ramps(*((v - medians[n]) / spreads[n] for v in (edges, some)))]
        if not numbers and not codes:
            raise ValueError("no column varies in the training rows; check the table, or lower --validation")
        source, *lines = zip(*numbers, *codes, strict=True)
        tensors = (torch.from_numpy(medians), torch.from_numpy(spreads), torch.tensor(source))
        return cls(*tensors, torch.tensor(np.array(lines), dtype=torch.float32), len(numbers))

    @property
    def has_codes(self) -> bool:
        return self.numeric < self.width

    def forward(self, x: Tensor) -> Tensor:
        z = ((x - self.median) / self.spread).nan_to_num(0.0).clamp(-1e15, 1e15).float()
        sources = torch.cat([z, z * (1 + (z / CLIP) ** 2).rsqrt(), x.isnan().float()], 1)
        gain, offset, low, high = self.lines
        encoded = sources.gather(1, self.source.expand(x.shape[0], -1)).mul_(gain).add_(offset).clamp_(low, high)
        encoded[:, self.numeric :].eq_(0)
        return encoded

    def apply_to(self, x: Tensor) -> Tensor:
        return in_blocks(self, x, self.width)

    def checked(self, x: Any, name: str = "x") -> Any:
        if x.shape[1:] != self.shape:
            raise ValueError(f"this model was trained on a table, so {name} must be a DataFrame or a table's path")
        return x

    @property
    def needs_float64(self) -> bool:
        """Always: where a value is common, a ramp is steep enough to tell it from its rounded self."""
        return True

    def example(self) -> Tensor:
        return self.median

    def describe(self) -> dict[str, Any]:
        return {**{name: tensor.cpu() for name, tensor in self.named_buffers()}, "numeric": self.numeric}


def _ramps(edges: np.ndarray, z: np.ndarray) -> list[tuple[float, ...]]:
    """The gain, offset and limits of each bin's ramp, centred on these values."""
    edges, z = np.unique(edges.clip(-1e15, 1e15).astype(np.float32)).astype(float), z[:: -(-len(z) // 10_000)]
    ramps: list[tuple[float, ...]] = []
    for left, right in pairwise(edges) if len(edges) > 2 else ():
        gain, mean = RAMP / max(right - left, 1e-15), RAMP * float(((z - left) / (right - left)).clip(0, 1).mean())
        ramps.append((gain, -gain * left - mean, -mean, RAMP - mean))
    return ramps
