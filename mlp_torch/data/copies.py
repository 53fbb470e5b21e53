"""Finds the rows that are copies of one another. A score on a copy of a training row would only measure memory."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from mlp_torch.data.disk import VALUES_AT_ONCE, Stored, blocks, subset

FEWEST_DISTINCT = 30  # with fewer different rows than this, copies are repeated trials, and may be parted
FIRST_COLUMNS = 32  # rows that differ in these need no closer look


def copies_of(x: Sequence[Stored], clouds: bool = False) -> np.ndarray | None:
    """A number for each row, which equal rows share, or None if no rows need to be kept together."""
    if not clouds and (width := x[0].shape[1:].numel()) > FIRST_COLUMNS:
        columns = torch.linspace(0, width - 1, FIRST_COLUMNS).long()
        whole = [x[0]] if isinstance(x[0], Tensor) and x[0].is_contiguous() else blocks(x[0])
        _, group, counts = _groups(np.concatenate([_digests([p.flatten(1)[:, columns]]) for p in whole]))
        alike = torch.from_numpy(np.flatnonzero(counts[group] > 1))
        if not len(alike) or _groups(_digests([subset(value, alike) for value in x]))[2].max() == 1:
            return None
    if clouds:
        digests = np.concatenate([_digests([p.flatten(0, 1)]).reshape(len(p), -1).sum(1) for p in blocks(x[0])])
    else:
        digests = _digests(x)
    distinct, group, _ = _groups(digests)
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


def _groups(digests: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.unique(digests, return_inverse=True, return_counts=True)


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
