"""Finds the rows that are copies of one another. A score on a copy of a training row would only measure memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mlp_torch.data.disk import VALUES_AT_ONCE, Stored, blocks, subset

FEWEST_DISTINCT = 30  # with fewer different rows than this, copies are repeated trials, and may be parted
FEW_COLUMNS = (4, 32)  # rows that differ in so few columns need no closer look


def copies_of(x: Sequence[Stored], clouds: bool = False) -> np.ndarray | None:
    """A number for each row, which equal rows share, or None if no rows need to be kept together."""
    if clouds:
        digests = np.concatenate([_digests([p.flatten(0, 1)]).reshape(len(p), -1).sum(1) for p in blocks(x[0])])
    elif _has_copies(x):
        digests = _digests(x)
    else:
        return None
    distinct, group = np.unique(digests, return_inverse=True)
    return group if FEWEST_DISTINCT <= len(distinct) < len(group) else None


def joined_groups(groups: np.ndarray, copies: np.ndarray | None) -> np.ndarray:
    """`groups`, with those that share a row made one. If that chains up many, the likeness is taken for chance."""
    if copies is None:
        return groups
    own = joined = np.unique(groups, return_inverse=True)[1]
    most = max(len(groups) / 10, 4 * np.bincount(own).max())
    while np.bincount(joined).max() <= most:
        before = joined
        for link in (copies, own):  # each row takes the lowest number among its copies, and then in its group
            lowest = np.full(len(link), len(link))
            np.minimum.at(lowest, link, joined)
            joined = lowest[link]
        if (joined == before).all():
            return joined if len(np.unique(joined)) > len(np.unique(own)) / 4 else own
    return own


def _has_copies(x: Sequence[Stored]) -> bool:
    """Most data has none, and a few of its columns show that."""
    width = x[0].shape[1:].numel()
    for count in (count for count in FEW_COLUMNS if count < width):
        columns = torch.linspace(0, width - 1, count + 2)[1:-1].long()
        if not len(alike := _repeated(np.concatenate([_digests([p.flatten(1)[:, columns]]) for p in blocks(x[0])]))):
            return False
        x = [subset(value, alike) for value in x] if 4 * len(alike) < len(x[0]) else x
    return bool(len(_repeated(_digests(x))))


def _repeated(digests: np.ndarray) -> Tensor:
    """The positions of the values that occur more than once."""
    ordered = np.sort(digests)
    return torch.from_numpy(np.flatnonzero(np.isin(digests, ordered[1:][ordered[1:] == ordered[:-1]])))


def _digests(x: Sequence[Stored]) -> np.ndarray:
    """A 64-bit hash of each row."""
    digests = np.zeros(len(x[0]), dtype=np.uint64)
    for value in x:
        for rows, columns in _by_columns(value):
            part = digests[rows]
            for column in columns:
                part ^= column
                part *= np.uint64(0x9E3779B97F4A7C15)
                part ^= part >> np.uint64(29)
    return digests


def _by_columns(x: Stored) -> Iterator[tuple[slice, np.ndarray]]:
    """Runs of rows, each with the bits of its values as (columns, rows)."""
    size = max(64, VALUES_AT_ONCE // x.shape[1:].numel())
    for start in range(0, len(x), size):
        part = x[(rows := slice(start, start + size))].cpu()
        columns = part.reshape(len(part), -1).T.to(torch.float64, memory_format=torch.contiguous_format)
        yield rows, (columns + 0.0).numpy().view(np.uint64)  # adding 0 turns −0 into 0
