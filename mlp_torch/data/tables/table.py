"""Rows as they were read, and how a header is found among the first of them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from mlp_torch.data.tables.names import Finder, suggestion, unique_names

MOST_COLUMNS = 20_000
HEADER_ROWS = 200  # how far down a header is looked for

Cells = Any  # a pyarrow ChunkedArray of strings, float64s, int64s or timestamps


@dataclass
class Table:
    columns: dict[str, Cells]
    lines: np.ndarray  # each row's line in its file, from 1
    malformed: list[int] = field(default_factory=list)  # the lines left out for their number of fields
    separator: str = ""
    details: str = ""  # how the file was read, in words
    unit: str = "line"
    sheet: str | None = None  # of a workbook
    texts: frozenset[str] = frozenset()  # the columns that were given as text, in a format that has other types too
    categoricals: frozenset[str] = frozenset()  # a DataFrame's, which are categories even if they are numbers
    periods: dict[str, Cells] = field(default_factory=dict)  # a DataFrame's Period columns, as pandas numbers them

    def __len__(self) -> int:
        return len(self.lines)

    def only(self, kept: np.ndarray) -> Self:
        if kept.all():
            return self
        columns = {name: cells.filter(pa.array(kept)) for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=self.lines[kept])

    def aligned(self, values: np.ndarray) -> np.ndarray:
        """One value per row, with None or NaN put in for each malformed line."""
        if not self.malformed:
            return values
        places = np.searchsorted(self.lines, self.malformed)
        return (
            np.insert(values, places, np.nan, 0)
            if values.dtype.kind == "f"
            else np.insert(values.astype(object), places, np.array(None), 0)
        )

    def as_written(self, name: str) -> tuple[str, np.ndarray]:
        """A column's own name, and its cells as text."""
        name = Finder(self.columns).column(name)
        return name, self.columns[name].cast(pa.string()).to_numpy()


def joined(chunks: Iterable[Table]) -> Table:
    parts = list(chunks)
    columns = {
        name: pa.chunked_array([piece for part in parts for piece in part.columns[name].chunks], cells.type)
        for name, cells in parts[0].columns.items()
    }
    malformed = [line for part in parts for line in part.malformed]
    return replace(parts[0], columns=columns, lines=np.concatenate([part.lines for part in parts]), malformed=malformed)


@dataclass(frozen=True)
class Wanted:
    """What is known of a table before it is opened, which is what makes guessing its layout unnecessary."""

    names: Sequence[str]  # that its header holds: the target's in training, and afterwards the trained columns'
    layouts: Sequence[Sequence[str]] = ()  # the columns that a file without a header may have, once they are known
    sheet: str | None = None  # the one that was trained on

    def header(self, readings: Mapping[Any, list[list[str]]], preferred: Any = None) -> tuple[Any, int]:
        """Of several ways to read the top of a file, the one with the header, and the header's row in it.

        That is the first row with the most of the names, preferring one as wide as the rows under it to a title.
        """
        finder, ranked = Finder(self.names), []
        for way, rows in readings.items():
            for n, row in enumerate(rows[:HEADER_ROWS]):
                found = {name for cell in row for name in finder.matches(cell)}
                if found and (self.layouts or _filled(row) > 1):
                    below = [other for other in rows[n + 1 : n + 21] if any(map(str.strip, other))]
                    fits = not below or (
                        abs(usual_width(below) - len(row)) <= 1 and _filled(row) + 1 >= _filled(below[0]) / 2
                    )
                    ranked.append(((len(found), way == preferred, fits, -n, len(row)), way, n))
        if not ranked:
            rows = max((rows for rows in readings.values()), key=lambda rows: usual_width(rows[:50]))
            if not any(map(_filled, rows)):
                raise ValueError("it is empty")
            likely = next(row for row in rows if 2 * _filled(row) >= max(map(_filled, rows[:50])) and _filled(row))
            hint = suggestion(self.names[0], unique_names(likely))
            raise ValueError(f"no header row has a column {self.names[0]!r}; {hint} (with no header, pass --no-header)")
        return max(ranked, key=lambda entry: entry[0])[1:]

    def numbered(self, width: int) -> list[str]:
        """The names of the columns of a file without a header."""
        if not self.layouts:
            return [str(n) for n in range(1, width + 1)]
        for layout in self.layouts:
            if len(layout) == width:
                return list(layout)
        widths = " or ".join(str(len(layout)) for layout in self.layouts)
        raise ValueError(f"without a header it must have {widths} columns, in training's order, but it has {width}")


def usual_width(rows: list[list[str]]) -> int:
    widths = Counter(len(row) for row in rows if any(map(str.strip, row)))
    return widths.most_common(1)[0][0] if widths else 0


def require_narrow(width: int) -> None:
    if width > MOST_COLUMNS:
        raise ValueError(f"it has {width:,} columns and the limit is {MOST_COLUMNS:,}; save it as an .npz of x and y")


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
