"""How a table's columns are read, as learnt from the training table and repeated on every later one."""

import copy
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlp_torch.checks import conforms
from mlp_torch.data.examples import Examples
from mlp_torch.data.sources import require_used
from mlp_torch.data.tables.columns import KINDS, STYLES, Column, note_rows, settle_styles
from mlp_torch.data.tables.drift import Tally
from mlp_torch.data.tables.names import Finder, listed, suggestion
from mlp_torch.data.tables.reading import chunks_of, naming
from mlp_torch.data.tables.table import Table, Wanted, joined
from mlp_torch.data.tables.target import Target, note_no_target
from mlp_torch.data.tables.totals import without_totals
from mlp_torch.recipe import Reading


@dataclass
class Schema:
    """Turns a table into float64 features: numbers, the parts of dates and the codes of categories, NaN if missing."""

    columns: list[Column]
    target: Target
    names: list[str]  # of all the training table's columns, in order
    na: list[str]
    styles: dict[str, str | None]  # the training table's decimal mark and date order
    no_header: bool
    sheet: str | None = None  # that a workbook was read from

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of(cls, described: dict[str, Any]) -> Self:
        target = Target(**described["target"] | {"column": Column(**described["target"]["column"])})
        columns = [Column(**column) for column in described["columns"]]
        schema = replace(cls(**described), columns=columns, target=target)
        known = all(column.kind in KINDS and column.style in STYLES for column in (*columns, target.column))
        if not (conforms(schema, cls) and known and all(style in STYLES for style in schema.styles.values())):
            raise ValueError("the table's description is not one of ours")
        return schema

    def chunks(self, source: Any, reading: Reading) -> Iterator[tuple[Table, Tensor]]:
        """Each chunk of a table's rows, with their features."""
        parser = _Parser(self, reading, labelled=False)
        waiting = list[tuple[Table, Tensor]]()
        with naming(source):
            for table in parser.read(source):
                waiting.append((table, parser.features(table)))
                if not parser.lost():  # until then, the table may yet be refused
                    yield from waiting
                    waiting.clear()
            parser.report("get no prediction")

    def examples(self, source: Any, reading: Reading) -> Examples:
        """A table's features and targets, without the rows that have no target."""
        parser = _Parser(self, reading, labelled=True)
        with naming(source):
            table = without_totals(joined(parser.read(source)), parser.na)
            x = parser.features(table)
            y, known = parser.target.read(table.columns[parser.target.column.name], parser.na)
            if not known.any():
                raise ValueError(f"no row has a target in {parser.target.column.name!r}, so there is nothing to score")
            parser.report("are left out")
        note_no_target(table, parser.target.column.name, known)
        return Examples(x[torch.from_numpy(known)], y[known])


class _Parser:
    """One later table: its own names for the trained columns, and what was odd in it so far."""

    def __init__(self, schema: Schema, reading: Reading, labelled: bool) -> None:
        self.schema, self.na = schema, [*schema.na, *reading.na]
        self.reading, self.styles = reading, schema.styles
        self.columns, self.target = copy.deepcopy((schema.columns, schema.target))
        self.needed = [*self.columns, *([self.target.column] if labelled else [])]
        self.malformed: list[int] = []
        self.tallies = [Tally(column) for column in self.columns]

    def read(self, source: Any) -> Iterator[Table]:
        require_used(self.reading, source, table=True)
        schema = self.schema
        layouts = (schema.names, [name for name in schema.names if name != schema.target.column.name])
        reading = replace(self.reading, no_header=self.reading.no_header or schema.no_header)
        wanted = Wanted([column.name for column in self.needed], layouts, None if reading.sheet else schema.sheet)
        for n, table in enumerate(chunks_of(source, wanted, reading)):
            if n == 0:
                self._find_columns(list(table.columns))
            for column in self.needed:
                if column.name in table.periods and column.kind != "date":  # as format 1 read them
                    table.columns[column.name] = table.periods[column.name]
            self.table = replace(table, columns={}, periods={})
            self.malformed += table.malformed
            yield table

    def features(self, table: Table) -> Tensor:
        self.styles = settle_styles(self.needed, table, self.reading.styles, self.styles)
        features = []
        for column, tally in zip(self.columns, self.tallies, strict=True):
            cells = table.columns[column.name]
            tally.add(table, cells, values := column.later_values(cells, self.na), self.na)
            features += column.features(values)
        return torch.from_numpy(np.stack(features)).T

    def lost(self) -> list[Tally]:
        return [tally for tally in self.tallies if tally.lost]

    def report(self, fate: str) -> None:
        if lost := self.lost():
            others = listed([repr(tally.column.name) for tally in lost[1:]])
            raise ValueError(lost[0].refusal() + (f". The same holds for {others}" if others else ""))
        note_rows(self.table, self.malformed, f"rows with the wrong number of fields {fate}")
        for tally in self.tallies:
            tally.report()

    def _find_columns(self, names: list[str]) -> None:
        """A name that one trained column has exactly is never taken for another's respelling."""
        trained = set(self.schema.names)
        finder = Finder(name for name in names if name not in trained)
        found = [column.name if column.name in names else finder.get(column.name) for column in self.needed]
        if absent := [column.name for column, name in zip(self.needed, found, strict=True) if name is None]:
            hint = suggestion(absent[0], list(finder.known)) if finder.known else ""
            raise ValueError(
                f"it lacks the column{'s' * (len(absent) > 1)} {listed(list(map(repr, absent)))} that training had; "
                + (hint if hint.startswith("did") else "add them")
            )
        for column, name in zip(self.needed, found, strict=True):
            column.name = str(name)
