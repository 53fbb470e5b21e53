"""Leaves out the row of totals or averages that closes many a report."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mlp_torch.data.tables.columns import Column, note_rows
from mlp_torch.data.tables.numbers import number_style
from mlp_torch.data.tables.table import Cells, Table

MOST_CLOSING, FEWEST_ROWS = 3, 4
WORDS = re.compile(r"(?i)\b(totals?|totale|totaal|sum|summe|somme|gesamt\w*|overall|all|average|avg|mean)\b")


def without_totals(table: Table, na: Sequence[str]) -> Table:
    for closing in range(min(MOST_CLOSING, len(table) - FEWEST_ROWS), 0, -1):
        body = len(table) - closing
        if all(_sums_up(table, row, body, na) for row in reversed(range(body, len(table)))):
            note_rows(table, table.lines[body:], "closing rows of totals or averages are left out")
            return table.only(np.arange(len(table)) < body)
    return table


def _sums_up(table: Table, row: int, body: int, na: Sequence[str]) -> bool:
    """Whether a cell of that row is the sum of the first `body` rows. If it is labelled so, a mean will do too."""
    words = (cells[row].as_py() or "" for cells in table.columns.values() if cells.type == pa.string())
    labelled = any(len(word) < 30 and WORDS.search(word) and _is_only_in(table, word) for word in words)
    for cells in table.columns.values():
        if not labelled and not _stands_out(cells, row, body):
            continue
        values = Column("", "number", number_style(cells)[0]).values(cells, na)
        closing, above = values[row], values[:body][~np.isnan(values[:body])]
        if len(above) < FEWEST_ROWS or above.min() == above.max() or np.isnan(closing):
            continue
        if labelled and np.isclose([above.sum(), above.mean()], closing, rtol=0.005, atol=0).any():
            return True
        if np.isclose(above.sum(), closing, rtol=1e-4, atol=0) and abs(closing) > 2 * abs(above).max():
            return True
    return False


def _is_only_in(table: Table, word: str) -> bool:
    """Whether the word comes up once in some column, as a label does and a category does not."""
    texts = (cells for cells in table.columns.values() if cells.type == pa.string())
    return any(cells.index(word).as_py() >= len(table) - MOST_CLOSING for cells in texts)


def _stands_out(cells: Cells, row: int, body: int) -> bool:
    """A quick look at whether the cell could be a sum, which spares reading the whole column as numbers."""
    digits = [re.sub(r"[^\d.,e-]", "", str(cell)) for cell in (cells[row].as_py(), *cells[: min(body, 8)].to_pylist())]
    sizes = [abs(float(text)) for text in digits if re.fullmatch(r"-?\d+\.?\d*", text)]
    if len(sizes) == len(digits):
        return sizes[0] > 2 * max(sizes[1:])
    return any(map(str.isdigit, digits[0])) and len(digits[0]) >= max(map(len, digits[1:]))
