"""Compares a later table's columns with what training saw, since a model answers just as readily when they differ."""

import math
import warnings
from dataclasses import dataclass

import numpy as np

from mlp_torch.data.tables.columns import Column
from mlp_torch.data.tables.table import Cells, Table

FEWEST_TO_REFUSE = 50  # rows
NEARLY_ALWAYS = 0.9


@dataclass
class Tally:
    """What one column has held so far."""

    column: Column
    rows: int = 0
    absent: int = 0  # cells that are missing, or of a category that the model does not know
    outside: int = 0  # numbers beyond training's 1st or 99th percentile
    odd: int = 0  # cells that are unreadable, or of a category that the model does not know
    example: str = ""  # the first of those, with its place

    def add(self, table: Table, cells: Cells, values: np.ndarray, na: list[str]) -> None:
        column = self.column
        unseen = (values == len(column.levels)) & (column.kind == "category")
        odd = np.flatnonzero(unseen) if column.kind == "category" else column.unreadable(cells, values, na)
        if len(odd) and not self.odd:
            self.example = f", such as {str(cells[int(odd[0])].as_py())[:60]!r} on {table.unit} {table.lines[odd[0]]}"
        self.rows, self.odd = self.rows + len(values), self.odd + len(odd)
        self.absent += int((np.isnan(values) | unseen).sum())
        if column.low is not None and column.high is not None:
            slack = 1e-6 * max(abs(column.low), abs(column.high))  # for a number that has been through float32
            self.outside += int(((values < column.low - slack) | (values > column.high + slack)).sum())

    @property
    def lost(self) -> bool:
        """Whether a column that the model relies on has not had one usable cell."""
        column = self.column
        relied_on = column.absent is not None and column.absent <= 1 - NEARLY_ALWAYS and not column.open_ended
        return relied_on and self.absent == self.rows >= FEWEST_TO_REFUSE

    def refusal(self) -> str:
        what = "unseen in training" if self.column.kind == "category" else f"not a {self.column.kind}"
        return (
            f"column {self.column.name!r} is {f'missing or {what}' if self.odd else 'missing'} in all {self.rows:,} "
            f"rows{self.example}, though training nearly always had it, so the answers would be wrong; "
            "give it as it was in training, or train a model without it"
        )

    def report(self) -> None:
        column, name = self.column, repr(self.column.name)
        more_absent = column.absent is not None and _far_more(self.absent, self.rows, column.absent, 0.1)
        if self.odd and (more_absent or not column.pooled):
            what = "unseen in training" if column.kind == "category" else f"not a {column.kind}, so read as missing"
            warnings.warn(f"{self.odd:,} of {name} are {what}{self.example}", stacklevel=2)
        if more_absent and self.absent > 2 * self.odd:
            shares = f"{self.absent / self.rows:.0%} of the rows, against {column.absent:.0%} in training"
            warnings.warn(f"{name} is missing in {shares}, so the answers may be worse", stacklevel=2)
        if not column.open_ended and _far_more(self.outside, known := self.rows - self.absent, 0.02, 0.2):
            warnings.warn(
                f"{self.outside / known:.0%} of {name} lies outside the range that it had in training "
                f"({column.low:.4g} to {column.high:.4g}); check its units",
                stacklevel=2,
            )


def _far_more(count: int, rows: int, usual: float, margin: float) -> bool:
    """Whether a share is above the usual one by that margin, and by more than chance explains."""
    return count - usual * rows > max(margin * rows, 4 * math.sqrt(rows * usual * (1 - usual)), 3)
