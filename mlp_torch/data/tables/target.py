"""The target column: which task it sets, and its cells as labels or numbers."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlp_torch.data.tables.cells import USUAL, by_spelling, present, text_of
from mlp_torch.data.tables.columns import TRUTHS, Column, match_levels, numeric
from mlp_torch.data.tables.inference import missing_code
from mlp_torch.data.tables.table import Cells
from mlp_torch.data.targets import FEW_VALUES, MOST_CLASSES


@dataclass
class Target:
    """`column.levels` are text labels as the table spells them, and `labels` are as they are given back."""

    column: Column
    labels: list[Any] = field(default_factory=list)  # none for regression

    def read(self, cells: Cells, na: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The targets, and which rows have one. A label that training never saw is given as it stands."""
        if self.column.kind == "number":
            values = self.column.values(cells, na)
            known = ~np.isnan(values)
            whole = self.labels and isinstance(self.labels[0], int) and not (values[known] % 1).any()
            return np.nan_to_num(values).astype(np.int64) if whole else values, known
        text, labels = text_of(cells, na), list(self.labels)

        def places(distinct: Any) -> np.ndarray:
            spellings = distinct.to_pylist()
            codes = match_levels(spellings, self.column.levels).astype(float)
            marker = ~present(text_of(distinct, USUAL))
            for n in np.flatnonzero(codes == len(self.labels)):
                codes[n] = np.nan if marker[n] or isinstance(labels[0], bool) else len(labels)
                labels.extend([] if np.isnan(codes[n]) else [spellings[n]])
            return np.where(np.isin(numeric(spellings, keep=True), numeric(na)), np.nan, codes)

        codes = by_spelling(text, places)
        return np.array(labels or [""])[np.nan_to_num(codes).astype(np.int64)], ~np.isnan(codes)


def learn_target(
    column: Column, cells: Cells, task: str | None, na: Sequence[str], not_na: Sequence[str]
) -> tuple[Target, str]:
    """The target, and in words what set the task if it was not asked for."""
    name = column.name
    if column.kind == "number":
        values = column.values(cells, na)
        distinct = np.unique(values[~np.isnan(values)])
        whole = not (distinct % 1).any() and abs(distinct).max(initial=0) < 2**53
        if task == "classification" or (task is None and len(distinct) <= 2):
            words = len(column.unreadable(cells, values, na)) > 1 or _has_class_words(cells, na)
            if not words:
                _require_few(name, len(distinct))
                return Target(column, (distinct.astype(np.int64) if whole else distinct).tolist()), "has two values"
        else:
            if (code := missing_code(values, numeric(not_na, column.style))) is not None:
                raise ValueError(
                    f"the target {name!r} is {code:g} in {(values == code).sum():,} rows, far outside the rest. "
                    f"If that means missing, pass --na {code:g}; if it is real, pass --not-na {code:g}"
                )
            if task is None and whole and len(distinct) <= FEW_VALUES:
                warnings.warn(
                    f"{name!r} has {len(distinct)} whole values; for classes, pass --task classification",
                    stacklevel=2,
                )
            return Target(column), "holds numbers"
    elif task == "regression":
        raise ValueError(f"regression needs numbers, but {name!r} holds text; drop --task, or pass --numbers {name}")
    return _text_target(name, cells, na), "holds labels"


def _has_class_words(cells: Cells, na: Sequence[str]) -> bool:
    """Among class numbers, "None" is more likely to be one more class than a gap."""
    return cells.type == pa.string() and pc.any(pc.equal(text_of(cells, na), "None")).as_py() is True


def _text_target(name: str, cells: Cells, na: Sequence[str]) -> Target:
    counted = pc.value_counts(text_of(cells, na).drop_null())
    _require_few(name, len(counted))
    levels = counted.field("values").take(pc.array_sort_indices(counted.field("counts"), "descending")).to_pylist()
    levels = [
        level for level, code in zip(levels, np.isin(numeric(levels, keep=True), numeric(na)), strict=True) if not code
    ]
    for level in levels:
        if level.lower() in map(str.lower, USUAL):
            warnings.warn(
                f"{level!r} in the target is kept as a class; if it means missing, pass --na {level}", stacklevel=2
            )
    spelled = {level.lower(): level for level in reversed(levels)}
    if len(spelled) == 2 and spelled.keys() <= TRUTHS.keys():  # Yes and yes are one answer, in its usual spelling
        levels = list(spelled.values())
    levels.sort()
    return Target(Column(name, "category", levels=levels), [False, True] if levels == ["False", "True"] else levels)


def _require_few(name: str, classes: int) -> None:
    if classes > MOST_CLASSES:
        raise ValueError(
            f"the target {name!r} has {classes:,} different values and the limit is {MOST_CLASSES:,} classes; "
            "pool them, regress on it, or choose another --target"
        )
