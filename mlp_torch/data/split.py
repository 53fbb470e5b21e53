"""Chooses the rows that each member holds out of training. `split_rows` does so for `fit`, tables and clouds alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from mlp_torch.checks import number
from mlp_torch.data.copies import copies_of, joined_groups
from mlp_torch.data.disk import Stored
from mlp_torch.memory import require_memory


@dataclass
class Split:
    """For each member, the positions of its training rows and of its validation rows."""

    training: list[Tensor]
    validation: list[Tensor]
    by: str = "rows"  # or "copies", "groups", "time", or "folder" where the data came with its validation rows

    @classmethod
    def of(cls, held: list[np.ndarray], by: str = "rows") -> "Split":
        """From a mask over the rows for each member. Unless every member holds some out, none does."""
        held = held if all(mask.any() for mask in held) else [mask & False for mask in held]
        kept, out = ([torch.from_numpy(np.flatnonzero(mask == out)) for mask in held] for out in (False, True))
        return cls(kept, out, by)

    @cached_property
    def trained(self) -> Tensor:
        """The rows that any member trains on."""
        return torch.cat(self.training).bincount().nonzero()[:, 0]


def split_rows(
    x: Sequence[Stored],
    share: float,
    seed: int,
    members: int,
    classes: Tensor | None = None,
    *,
    times: np.ndarray | None = None,
    groups: np.ndarray | None = None,
    held: np.ndarray | None = None,
    clouds: bool = False,
) -> Split:
    """Hold out the rows marked in `held`, or else by time, by whole groups or at random. Copies stay on one side.

    `x` holds the model's arguments. With `clouds`, a cloud whose points are in another order is a copy too.
    """
    rows, share = len(x[0]), number("validation", share, below=1)
    require_memory(32 * rows * members, f"{members:,} members' lists of {rows:,} rows", "use fewer members")
    if not share or held is not None:
        return Split.of(
            [np.zeros(rows, bool) if held is None or not share else held] * members, "folder" if share else "rows"
        )
    if times is not None:
        return hold_out_by_time(times, share, members)
    copies = copies_of(x, clouds)
    split = hold_out(rows, share, seed, classes, members, copies if groups is None else joined_groups(groups, copies))
    split.by = "groups" if groups is not None else "rows" if copies is None else "copies"
    return split


def hold_out(
    rows: int,
    share: float,
    seed: int,
    classes: Tensor | None = None,
    members: int = 1,
    groups: np.ndarray | None = None,
) -> Split:
    """Give each member its own random `share` of the rows, rounded down. They overlap only once the rows run out.

    With `classes`, one per row, each class gives about that share, and never all of its rows. With `groups`, a number
    per row, whole groups are held out.

    >>> split = hold_out(10, 0.2, seed=0, classes=torch.arange(10) % 2)
    >>> len(split.training[0]), sorted((split.validation[0] % 2).tolist())
    (8, [0, 1])
    """
    first = group = np.arange(rows)
    if groups is not None:
        _, first, group = np.unique(groups, return_index=True, return_inverse=True)
    sizes, shuffled = np.bincount(group), np.random.default_rng(seed).permutation(len(first))
    labels = np.zeros(len(first)) if classes is None else classes.reshape(rows).numpy()[first][shuffled]
    _, label, counts = np.unique(labels, return_inverse=True, return_counts=True)
    # Spread each class's groups evenly over (0, 1). Then any stretch of that line is a stratified sample.
    rank = np.empty(len(first))
    rank[label.argsort(kind="stable")] = np.arange(len(first)) - np.repeat(counts.cumsum() - counts, counts)
    last = rank == counts[label] - 1  # these go to the line's end, where only the last members reach them
    free = np.flatnonzero((counts[label] > 1) & (sizes[shuffled] <= rows / 2))
    line = free[((rank + 0.5) / counts[label] + last)[free].argsort(kind="stable")]
    wanted, held = int(share * rows + 1e-9), []
    if wanted * members <= rows:  # smaller folds are better than folds that overlap
        wanted = min(wanted, max(1, int(sizes[shuffled[line]].sum()) // members))
    for _ in range(members):
        taken = line[: int(np.searchsorted(sizes[shuffled[line]].cumsum(), wanted, "right")) or min(wanted, 1)]
        whole_class = np.bincount(label[taken], minlength=len(counts)) == counts
        mask = np.zeros(len(first), dtype=bool)
        mask[shuffled[taken]] = ~(last & whole_class[label])[taken]
        held.append(mask[group])
        line = np.roll(line, -len(taken))
    return Split.of(held)


def hold_out_by_time(times: np.ndarray, share: float, members: int) -> Split:
    """The first member holds out about the latest `share` of the rows, and each further one the stretch before that.

    Only the first member therefore never sees a row that is later than those it is scored on. Rows of one moment stay
    together, and rows without a time are never held out.

    >>> [fold.tolist() for fold in hold_out_by_time(np.arange(10.0), 0.2, members=2).validation]
    [[8, 9], [6, 7]]
    """
    moments = np.sort(times[~np.isnan(times)])
    wanted, end, held = int(share * len(moments)), np.inf, list[np.ndarray]()
    while wanted and len(held) < members and (earlier := int(np.searchsorted(moments, end))):
        place = min(earlier - 1, max(0, len(moments) - (len(held) + 1) * wanted))
        if not held:  # the first member must have something to train on
            place = max(place, int(np.searchsorted(moments, moments[0], "right")))
        if place == len(moments):
            break
        held.append((times >= moments[place]) & (times < end))
        end = moments[place]
    return Split.of([held[n % len(held)] if held else np.zeros(len(times), bool) for n in range(members)], "time")
