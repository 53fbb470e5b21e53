"""The target column: which task it sets, and its cells as labels or numbers."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlp_torch.data.tables.cells import USUAL, by_spelling, matching, present, text_of
from mlp_torch.data.tables.columns import TRUTHS, Column, match_levels, note_rows, numeric
from mlp_torch.data.tables.inference import missing_code
from mlp_torch.data.tables.table import Cells, Table
from mlp_torch.data.targets import FEW_VALUES, MOST_CLASSES, label_array
from mlp_torch.text import flag, number_text

_BEFORE = r"[<>]=?|=[<>]|[≤≥]|over|under|above|below|(?:more|less|greater) than|at (?:least|most)"
BOUND = rf"(?i:(?:{_BEFORE}) *\D?\d.*|\D?\d[\d.,]* *(?:\+|or (?:more|less)|and (?:over|above|up)))"
CODE = r"0\d+|\d{16,}"  # as a number, 007 would lose its zeros, and a long code its last digits
PADDED = r"[+-]?\d*[.,]\d*[1-9]0+"  # and 1.10 its last zero


@dataclass
class Target:
    """`column.levels` are text labels as the table spells them, and `labels` are as they are given back."""

    column: Column
    labels: list[Any] = field(default_factory=list)  # none for regression
    bounds: list[str] = field(default_factory=list)  # cells such as >120 that are to be read as their number

    def read(self, cells: Cells, na: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
        """The targets, and which rows have one. A label that training never saw is given as it stands."""
        if self.column.kind == "number":
            values = self.column.later_values(cells, na)
            values = values if self.labels else self._with_bounds(cells, values, na)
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
        return label_array(labels or [""])[np.nan_to_num(codes).astype(np.int64)], ~np.isnan(codes)

    def _with_bounds(self, cells: Cells, values: np.ndarray, na: Sequence[str]) -> np.ndarray:
        """Leaving out the rows with a cell such as >120 would cut off the target's end, and flatter every score."""
        rows = _bounded_rows(self.column, cells, values, na)
        spellings = text_of(cells.take(rows)).to_pylist()
        if unsettled := [spelling for spelling in spellings if spelling not in self.bounds]:
            raise ValueError(
                f"the target {self.column.name!r} has a limit in place of a number in {len(unsettled):,} rows, such as "
                f"{(cell := unsettled[0])!r}. Put in the real numbers, or pass {flag('na', cell)} to leave such rows "
                f"out, or train with {flag('not_na', cell)} to take the limit for the number"
            )
        digits = [re.findall(r"-?\d[\d.,]*", spelling)[0] for spelling in spellings]
        values[rows] = numeric(digits, self.column.style, keep=True)
        return values


def learn_target(
    column: Column, cells: Cells, task: str | None, na: Sequence[str], not_na: Sequence[str], is_text: bool
) -> tuple[Target, str]:
    """The target, and in words what set the task if it was not asked for. `is_text` says that it came typed so."""
    name, numbers = column.name, replace(column, kind="number")
    values = numbers.values(cells, na) if column.kind == "number" or _has_spelling(cells, BOUND) else np.zeros(0)
    distinct = np.unique(values[~np.isnan(values)])
    if column.kind != "number" and (task == "classification" or len(distinct) <= FEW_VALUES):
        if task == "regression":
            raise ValueError(
                f"regression needs numbers, but {name!r} holds text; drop --task, or pass {flag('numbers', name)}"
            )
        return _text_target(name, cells, na, is_text), "holds labels"
    whole = not (distinct % 1).any() and abs(distinct).max(initial=0) < 2**53
    coded = is_text or _has_spelling(cells, CODE)
    guess = _why_classes(distinct, whole, coded or _has_twins(cells, na, len(distinct)))
    if task == "classification" or (task is None and guess):
        words = len(numbers.unreadable(cells, values, na)) > 1 or _has_class_words(cells, na)
        if words or coded or _has_spelling(cells, f"{PADDED}|{BOUND}"):
            return _text_target(name, cells, na, is_text), "holds labels"
        _require_few(name, len(distinct))
        return Target(numbers, (distinct.astype(np.int64) if whole else distinct).tolist()), guess
    if (code := missing_code(values, numeric(not_na, column.style))) is not None:
        missing, real = (flag(option, number_text(code)) for option in ("na", "not_na"))
        raise ValueError(
            f"the target {name!r} is {code:g} in {(values == code).sum():,} rows, far outside the rest. "
            f"If that means missing, pass {missing}; if it is real, pass {real}"
        )
    numbers.remember(cells, values)
    return Target(numbers, bounds=[cell.strip() for cell in not_na]), "holds numbers"


def note_no_target(table: Table, name: str, known: np.ndarray) -> None:
    written = text_of(table.columns[name].filter(pa.array(~known))).drop_null()
    example = f" (with cells such as {written[0].as_py()[:60]!r})" if len(written) else ""
    note_rows(table, table.lines[~known], "rows with no target are left out", example)


def _why_classes(distinct: np.ndarray, whole: bool, like_text: bool) -> str:
    """Why a target of those numbers is classified by default, or nothing if it is not."""
    if len(distinct) <= 2:
        return "has two values"
    if (
        len(distinct) <= FEW_VALUES
        and whole
        and distinct[0] in (0, 1)
        and distinct[-1] - distinct[0] == len(distinct) - 1
    ):
        return f"holds the whole numbers from {distinct[0]:g} to {distinct[-1]:g}"
    return "holds labels" if len(distinct) <= FEW_VALUES and like_text else ""


def _has_spelling(cells: Cells, pattern: str) -> bool:
    return cells.type == pa.string() and bool(matching(pc.unique(text_of(cells)), pattern).any())


def _has_twins(cells: Cells, na: Sequence[str], numbers: int) -> bool:
    """Whether two spellings such as 1.1 and 1.10 stand for one number."""
    if numbers > FEW_VALUES or not _has_spelling(cells, PADDED):
        return False
    values = numeric(pc.unique(text_of(cells, na).drop_null()).to_pylist())
    return len(set(fractions := values[values % 1 > 0].tolist())) < len(fractions)


def _bounded_rows(column: Column, cells: Cells, values: np.ndarray, na: Sequence[str]) -> np.ndarray:
    rows = column.unreadable(cells, values, na)
    return rows[matching(text_of(cells.take(rows)), BOUND)]


def _has_class_words(cells: Cells, na: Sequence[str]) -> bool:
    """Among class numbers, "None" is more likely to be one more class than a gap."""
    return cells.type == pa.string() and pc.any(pc.equal(text_of(cells, na), "None")).as_py() is True


def _text_target(name: str, cells: Cells, na: Sequence[str], is_text: bool) -> Target:
    counted = pc.value_counts(text_of(cells, na).drop_null())
    _require_few(name, len(counted))
    levels = counted.field("values").take(pc.array_sort_indices(counted.field("counts"), "descending")).to_pylist()
    levels = [
        level for level, code in zip(levels, np.isin(numeric(levels, keep=True), numeric(na)), strict=True) if not code
    ]
    for level in levels:
        if level.lower() in map(str.lower, USUAL):
            warnings.warn(
                f"{level!r} in the target is kept as a class; if it means missing, pass {flag('na', level)}",
                stacklevel=2,
            )
    spelled = {level.lower(): level for level in reversed(levels)}
    if len(spelled) == 2 and spelled.keys() <= TRUTHS.keys():  # Yes and yes are one answer, in its usual spelling
        levels = list(spelled.values())
    levels.sort()
    column = Column(name, "category", levels=levels)
    if not is_text:
        return Target(column, [False, True] if levels == ["False", "True"] else levels)
    given = Counter({each["values"]: each["counts"] for each in pc.value_counts(cells.drop_null()).to_pylist()})
    with_spaces = {spelling.strip(): spelling for spelling, _ in reversed(given.most_common())}
    return Target(column, [with_spaces.get(level, level) for level in levels])


def _require_few(name: str, classes: int) -> None:
    if classes > MOST_CLASSES:
        raise ValueError(
            f"the target {name!r} has {classes:,} different values and the limit is {MOST_CLASSES:,} classes; "
            "pool them, regress on it, or choose another --target"
        )
