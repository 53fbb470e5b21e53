"""Finds wild values, such as 999999 among heights. One of those would otherwise set the scale of its whole column."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mlp_torch.data.disk import VALUES_AT_ONCE, Stored

NO_LIMIT = torch.finfo(torch.float64).max
POWERS = 256  # distances from a column's median are counted by their power of two, from −128 up
GAP = 3  # so many powers in a row must be unused: a wild value lies 8 to 16 times as far out as any other, or more
FEWEST_ORDINARY = 10  # values, besides the median, to judge by
FAR_TARGET = 100  # times the distance from the median to the 99th percentile


def parts_of(x: Stored, rows: Tensor) -> Iterator[Tensor]:
    """Those rows, a few at a time, flattened and in float64."""
    for part in rows.split(max(1, VALUES_AT_ONCE // x.shape[1:].numel())):
        yield x[part].reshape(len(part), -1).double()


def sample_of(x: Stored, rows: Tensor, most: int = 2048) -> Tensor:
    """Up to `most` of those rows, spread evenly, flattened and in float64."""
    most = min(most, max(64, VALUES_AT_ONCE // x.shape[1:].numel()))
    return torch.cat([*parts_of(x, rows[:: -(-len(rows) // most)])])


def limits_of(x: Stored, rows: Tensor | None = None) -> Tensor | None:
    """The range to clip each column to, (2, columns), or None if it has no wild value. NaN is passed over.

    Values are wild if they are at most 1% of the rows and a wide gap parts them from the rest. A heavy tail has no gap.

    >>> limits_of(torch.tensor([*range(21), 999999])[:, None]).tolist()
    [[-6.0], [26.0]]
    """
    sample = sample_of(x, rows := torch.arange(len(x)) if rows is None else rows)
    median = sample.nanmedian(0).values.nan_to_num(0.0)
    distance = (sample - median).abs()
    usual = distance.where(distance > 0, torch.nan).nanmedian(0).values.nan_to_num(0.0)
    farthest = torch.zeros_like(median)
    for part in parts_of(x, rows):
        farthest = farthest.maximum((part - median).abs_().nan_to_num_(0.0).amax(0))
    if not len(suspects := (farthest > 2**GAP * usual).nonzero()[:, 0]):
        return None
    counts, starts = torch.zeros(len(suspects) * POWERS, dtype=torch.int64), POWERS * torch.arange(len(suspects))
    for part in parts_of(x, rows):
        distance = (part[:, suspects] - median[suspects]).abs_()
        places = (distance.frexp().exponent + POWERS // 2).clamp(0, POWERS - 1) + starts
        counts.index_add_(0, places.flatten(), (distance > 0).long().flatten())
    within = counts.view(-1, POWERS).cumsum(1)
    inside, beyond = within[:, :-GAP], within[:, -1:] - within[:, :-GAP]
    few = (beyond > 0) & (beyond <= (inside // 10).clamp(max=max(1, len(rows) // 100))) & (inside >= FEWEST_ORDINARY)
    wild, power = (few & (within[:, GAP:] == inside)).max(1)
    if not wild.any():
        return None
    reach = torch.full_like(median, torch.inf)
    reach[suspects[wild]] = 2.0 ** (power[wild] - POWERS // 2).double()
    return torch.stack([median - reach, median + reach]).clamp(-NO_LIMIT, NO_LIMIT)


def far_targets(y: np.ndarray) -> list[float]:
    """The values of one target that lie over 100 times as far from its median as its 1st or 99th percentile does.

    >>> far_targets(np.array([*range(50), 1e6]))
    [1000000.0]
    """
    median = np.quantile(y, 0.5, method="lower")
    others = y[y != median]
    others = others if len(others) < len(y) / 2 else y  # where most rows are 0, say, the rest set the scale
    if len(others) < FEWEST_ORDINARY:
        return []
    reach = max(np.quantile(others, 0.99, method="lower") - median, median - np.quantile(others, 0.01, method="higher"))
    return np.unique(y[abs(y - median) > FAR_TARGET * reach]).tolist()
