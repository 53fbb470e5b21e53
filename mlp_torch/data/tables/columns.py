"""A column, once it is known what it holds, and how its cells become numbers."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mlp_torch.data.tables.cells import USUAL, by_spelling, present, sample_of, text_of
from mlp_torch.data.tables.dates import PARTS, date_order, date_parts, numbered_dates, parse_dates, parse_times
from mlp_torch.data.tables.names import Finder, listed
from mlp_torch.data.tables.numbers import number_style, parse_numbers
from mlp_torch.data.tables.table import Cells, Table

TRUTHS = {
    **dict.fromkeys(("true", "yes", "t", "y", "1", "1.0"), 1.0),
    **dict.fromkeys(("false", "no", "f", "n", "0", "0.0"), 0.0),
}
KINDS = ("number", "date", "time", "boolean", "category")
STYLES = (None, "point", "comma", "day-first", "month-first")
FLAGS = {"number": "--decimal point or --decimal comma", "date": "--date-order day-first or --date-order month-first"}


@dataclass
class Column:
    name: str
    kind: str  # one of KINDS
    style: str | None = None  # the decimal mark, or the order of day and month
    levels: list[str] = field(default_factory=list)  # a category's, by code; any other gets the next code
    pooled: bool = False  # whether training had any such other
    # Format 1 has none of the following, and its columns are read as these defaults say.
    numbered: bool = False  # whether numbers such as 2017 or 20171201 are dates
    percent: bool | None = None  # whether training's numbers had a percent sign, and so 24% is 24
    open_ended: bool = False  # whether later rows are expected to have new values, as times and identifiers do
    absent: float | None = None  # the share of training's cells that were missing or pooled
    low: float | None = None  # the 1st percentile of training's numbers
    high: float | None = None  # and the 99th

    @property
    def width(self) -> int:
        return len(PARTS) if self.kind == "date" else 1

    def evidence(self, cells: Cells) -> tuple[str | None, str | None]:
        """The style that these cells show, and otherwise a cell that cannot be read without one."""
        if cells.type != pa.string() or self.kind not in FLAGS:
            return None, None
        return number_style(cells) if self.kind == "number" else date_order(text_of(cells))

    def values(self, cells: Cells, na: Sequence[str]) -> np.ndarray:
        """One number per cell, with NaN where it is missing or cannot be read."""
        missing = (*USUAL, *na)
        if self.kind == "number":
            values = (
                parse_numbers(cells, self.style, missing)
                if not pa.types.is_timestamp(cells.type)
                else np.full(len(cells), np.nan)
            )
            return np.where(_is_among(values, numeric(na, self.style)), np.nan, values) if na else values
        text = text_of(cells, missing)
        if self.kind == "date":
            seconds = parse_dates(text, self.style)
            if self.numbered and np.isnan(seconds).any():
                numbers = Column(self.name, "number").values(cells, na)
                seconds = np.where(np.isnan(seconds), numbered_dates(numbers), seconds)
            return seconds
        if self.kind == "time":
            return parse_times(text)
        if self.kind == "boolean":
            return by_spelling(
                text, lambda distinct: np.array([TRUTHS.get(v.lower(), np.nan) for v in distinct.to_pylist()])
            )
        return by_spelling(text, lambda distinct: self._codes(distinct.to_pylist(), na))

    def remember(self, cells: Cells, values: np.ndarray) -> None:
        """Note what training's cells were like, to compare later ones with."""
        known = values[~np.isnan(values)]
        self.absent = 1 - len(known) / len(values)
        if self.kind == "number" and len(known):
            self.percent, some = _has_percent_signs(cells), known[:: -(-len(known) // 100_000)]
            self.low = float(np.quantile(some, 0.01, method="lower"))
            self.high = float(np.quantile(some, 0.99, method="higher"))

    def later_values(self, cells: Cells, na: Sequence[str]) -> np.ndarray:
        """`values` of a table after training, whose numbers may have come through another program."""
        values = self.values(cells, na)
        if self.kind != "number":
            return values
        if np.isnan(values).all():  # 0 and 1 may have become false and true
            return Column(self.name, "boolean").values(cells, na) if cells.type == pa.string() else values
        if self.percent is None or self.percent == _has_percent_signs(cells):
            return values
        # 24% is 0.24, unless the sizes show that someone has only added or removed the sign.
        top = max(abs(self.low or 0), abs(self.high or 0))
        larger, smaller = ((100 * values).round(10), values) if self.percent else (values, values / 100)
        too_large = np.nanquantile(abs(larger), 0.9) > 5 * top or (not self.percent and top <= 2)
        return smaller if too_large else larger

    def features(self, values: np.ndarray) -> list[np.ndarray]:
        return date_parts(values) if self.kind == "date" else [values]

    def unreadable(self, cells: Cells, values: np.ndarray, na: Sequence[str]) -> np.ndarray:
        """The rows that hold something, which is neither of this column's kind nor marked as missing."""
        rows = np.flatnonzero(np.isnan(values))
        rows = rows[present(text_of(cells.take(rows), (*USUAL, *na)))]
        return rows[
            ~_is_among(
                parse_numbers(text_of(cells.take(rows)), self.style if self.kind == "number" else None, ()), numeric(na)
            )
        ]

    def _codes(self, spellings: list[str], na: Sequence[str]) -> np.ndarray:
        codes = match_levels(spellings, self.levels).astype(float)
        if len(marked := numeric(na)):
            codes[_is_among(numeric(spellings, keep=True), marked)] = np.nan
        return codes


def match_levels(spellings: Sequence[str], levels: Sequence[str]) -> np.ndarray:
    """Each spelling's place among `levels`, or their count. A level may be respelled, as 007 is by a spreadsheet."""
    places = {level: n for n, level in enumerate(levels)}
    codes = np.array([places.get(spelling, len(levels)) for spelling in spellings], dtype=np.int64)
    if len(unknown := np.flatnonzero(codes == len(levels))):
        finder, others = Finder(levels), [spellings[n] for n in unknown.tolist()]
        meanings = _meanings(levels)
        counts = Counter(meaning for each in meanings for meaning in each)
        by_meaning = {meaning: n for n, each in enumerate(meanings) for meaning in each if counts[meaning] == 1}
        for n, other, each in zip(unknown, others, _meanings(others), strict=True):
            meant = next((by_meaning[meaning] for meaning in each if meaning in by_meaning), len(levels))
            codes[n] = places.get(finder.get(other) or "", meant)
    return codes


def _meanings(words: Sequence[str]) -> list[list[float]]:
    """The numbers that each word may stand for: true is 1, 24% is 24 or 0.24, and 0.1 is float32's 0.1 too."""
    found = []
    with np.errstate(over="ignore"):
        for word, number in zip(words, numeric(words, keep=True).tolist(), strict=True):
            number = TRUTHS.get(word.lower(), number) if len(word) > 1 else number
            numbers = [] if np.isnan(number) else [number, *([number / 100] if word.endswith("%") else [])]
            found.append(list(dict.fromkeys([*numbers, *(float(np.float32(n)) for n in numbers if n % 1)])))
    return found


def _is_among(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.isin(values, [*numbers, *numbers[numbers % 1 > 0].astype(np.float32)])


def _has_percent_signs(cells: Cells) -> bool:
    if cells.type != pa.string():
        return False
    text = text_of(sample_of(cells), USUAL).drop_null()
    text = text if len(text) else sample_of(text_of(cells, USUAL).drop_null())  # of a column that is nearly empty
    return 2 * len(text.filter(pc.match_substring(text, "%"))) > len(text)


def numeric(words: Sequence[str], style: str | None = None, keep: bool = False) -> np.ndarray:
    """Those of the words that are numbers, or with `keep` all of them, the others as NaN."""
    values = parse_numbers(pa.chunked_array([list(words)], pa.string()), style, ())
    return values if keep else values[~np.isnan(values)]


def settle_styles(
    columns: Sequence[Column], table: Table, asked: dict[str, str | None], before: dict[str, str | None]
) -> dict[str, str | None]:
    """Give each column a style: the one asked for, its own cells', training's, or that of the rest of the file.

    Returns each kind's style in the file as a whole. Where that has changed since `before`, training's is not used.
    """
    shown = [column.evidence(table.columns[column.name]) for column in columns]
    overall: dict[str, str | None] = {}
    for kind in FLAGS:
        styles = {style for column, (style, _) in zip(columns, shown, strict=True) if style and column.kind == kind}
        overall[kind] = asked[kind] or (styles.pop() if len(styles) == 1 else before.get(kind))
    for column, (style, doubtful) in zip(columns, shown, strict=True):
        if column.kind not in FLAGS:
            continue
        trained = column.style if overall[column.kind] == before.get(column.kind) else None
        column.style = style or asked[column.kind] or trained or overall[column.kind]
        # Where commas or tabs part the fields, 1.234 is what it is in any program.
        usual = column.kind == "number" and doubtful and "," not in doubtful and table.separator != ";"
        if doubtful and not column.style and not usual:
            raise ValueError(
                f"{doubtful!r} in column {column.name!r} can be read in two ways, and nothing else in the table "
                f"settles which; pass {FLAGS[column.kind]}"
            )
        column.style = column.style or ("point" if usual else None)
    return overall


def note_rows(table: Table, lines: Any, what: str, remark: str = "") -> None:
    """Warn that `what` holds for the rows on those lines, if there are any."""
    if len(lines):
        plural = "s" if len(lines) > 1 else ""
        warnings.warn(f"{what}: {table.unit}{plural} {listed(lines)}{remark}", stacklevel=2)
