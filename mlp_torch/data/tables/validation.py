"""Decides whether a table is validated by time, by whole groups or by shuffled rows."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from mlp_torch.data.split import hold_out_by_time
from mlp_torch.data.tables import inference
from mlp_torch.data.tables.cells import USUAL, by_spelling, sample_of, text_of
from mlp_torch.data.tables.columns import Column
from mlp_torch.data.tables.table import Cells

FEWEST_GROUPS = 100  # repeated values of an identifier; with fewer it is a category, like the shops of a chain


@dataclass
class SplitColumn:
    """The column that decides the split, with a time or a group for each row."""

    name: str
    times: np.ndarray | None = None
    groups: np.ndarray | None = None


def named_split(column: Column, cells: Cells, na: Sequence[str]) -> SplitColumn:
    """By the column that the user has named. Numbers such as years count as times here."""
    if column.kind != "date" and not inference.named_as_key(column.name):
        dated = replace(column, kind="date", numbered=True)
        sample = text_of(sample_of(cells), (*USUAL, *na)).drop_null()
        if len(sample) and np.isnan(dated.values(sample, na)).mean() <= inference.STRAY_SHARE:
            column = dated
    if column.kind == "date":
        return SplitColumn(column.name, times=column.values(cells, na))
    return SplitColumn(column.name, groups=_groups(cells, na))


def usual_split(
    columns: Sequence[Column], cells: dict[str, Cells], na: Sequence[str], share: float
) -> SplitColumn | None:
    """By the column of dates that is most complete, and of those the latest. Else by the coarsest identifier."""
    dated = []
    for column in (column for column in columns if column.kind == "date"):
        times = column.values(cells[column.name], na)
        known, held = ~np.isnan(times), len(hold_out_by_time(times, share, 1).validation[0])
        if known.mean() >= 0.5 and 0 < held <= max(0.5, 2 * share) * len(times):
            dated.append(((round(known.mean(), 1), np.median(times[known])), SplitColumn(column.name, times=times)))
    with suppress(ValueError):  # if there is none
        return max(dated, key=lambda pair: pair[0])[1]
    keys = [c for c in columns if c.kind == "category" and inference.named_as_key(c.name)]
    grouped = [SplitColumn(column.name, groups=_groups(cells[column.name], na)) for column in keys]
    sizes = [np.unique(each.groups, return_counts=True)[1] for each in grouped if each.groups is not None]
    repeated = [(len(s), each) for s, each in zip(sizes, grouped, strict=True) if (s > 1).sum() >= FEWEST_GROUPS]
    return min(repeated, key=lambda pair: pair[0])[1] if repeated else None


def _groups(cells: Cells, na: Sequence[str]) -> np.ndarray:
    """Rows without a group form one."""
    return np.nan_to_num(by_spelling(text_of(cells, na), lambda distinct: np.arange(len(distinct))), nan=-1)
