"""How a table's columns are read, as learnt from the training table and repeated on every later one."""

import copy
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from mlp_torch.checks import conforms
from mlp_torch.data.examples import Examples
from mlp_torch.data.tables.columns import KINDS, STYLES, Column, note_rows, settle_styles
from mlp_torch.data.tables.names import Finder, listed, suggestion
from mlp_torch.data.tables.reading import chunks_of, naming
from mlp_torch.data.tables.table import Table, Wanted, joined
from mlp_torch.data.tables.target import Target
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

    def describe(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def of(cls, described: dict[str, Any]) -> Self:
        target = Target(Column(**described["target"]["column"]), described["target"]["labels"])
        columns = [Column(**column) for column in described["columns"]]
        schema = replace(cls(**described), columns=columns, target=target)
        known = all(column.kind in KINDS and column.style in STYLES for column in (*columns, target.column))
        if not (conforms(schema, cls) and known and all(style in STYLES for style in schema.styles.values())):
            raise ValueError("the table's description is not one of ours")
        return schema

    def chunks(self, source: Any, reading: Reading) -> Iterator[tuple[Table, Tensor]]:
        """Each chunk of a table's rows, with their features."""
        parser = _Parser(self, reading, labelled=False)
        with naming(source):
            for table in parser.read(source):
                yield table, parser.features(table)
        parser.report("get no prediction")

    def examples(self, source: Any, reading: Reading) -> Examples:
        """A table's features and targets, without the rows that have no target."""
        parser = _Parser(self, reading, labelled=True)
        with naming(source):
            table = joined(parser.read(source))
            x = parser.features(table)
            y, known = parser.target.read(table.columns[parser.target.column.name], parser.na)
            if not known.any():
                raise ValueError(f"no row has a target in {parser.target.column.name!r}, so there is nothing to score")
        parser.report("are left out")
        note_rows(table, table.lines[~known], "rows with no target are left out")
        return Examples(x[torch.from_numpy(known)], y[known])


class _Parser:
    """One later table: its own names for the trained columns, and what was odd in it so far."""

    def __init__(self, schema: Schema, reading: Reading, labelled: bool) -> None:
        self.schema, self.na = schema, [*schema.na, *reading.na]
        self.reading, self.styles = reading, schema.styles
        self.columns, self.target = copy.deepcopy((schema.columns, schema.target))
        self.needed = [*self.columns, *([self.target.column] if labelled else [])]
        self.malformed: list[int] = []
        self.odd: dict[str, tuple[int, str, int]] = {}  # by column: how many cells, and the first one with its line

    def read(self, source: Any) -> Iterator[Table]:
        schema = self.schema
        layouts = (schema.names, [name for name in schema.names if name != schema.target.column.name])
        reading = replace(self.reading, no_header=self.reading.no_header or schema.no_header)
        for n, table in enumerate(chunks_of(source, Wanted([column.name for column in self.needed], layouts), reading)):
            if n == 0:
                self._find_columns(list(table.columns))
            self.table = replace(table, columns={})
            self.malformed += table.malformed
            yield table

    def features(self, table: Table) -> Tensor:
        self.styles = settle_styles(self.needed, table, self.reading.styles, self.styles)
        features = []
        for column in self.columns:
            cells = table.columns[column.name]
            values = column.values(cells, self.na)
            if column.kind == "category":
                odd = np.flatnonzero((values == len(column.levels)) & (not column.pooled))
            else:
                odd = column.unreadable(cells, values, self.na)
            if len(odd):
                count, *first = self.odd.get(
                    column.name, (0, str(cells[int(odd[0])].as_py()), int(table.lines[odd[0]]))
                )
                self.odd[column.name] = (count + len(odd), *first)  # type: ignore[assignment]
            features += column.features(values)
        return torch.from_numpy(np.stack(features)).T

    def report(self, fate: str) -> None:
        note_rows(self.table, self.malformed, f"rows with the wrong number of fields {fate}")
        for column in self.columns:
            if column.name in self.odd:
                count, cell, line = self.odd[column.name]
                what = "unseen in training" if column.kind == "category" else f"not a {column.kind}, so read as missing"
                warnings.warn(
                    f"{count:,} of {column.name!r} are {what}, such as {cell!r} on {self.table.unit} {line}",
                    stacklevel=2,
                )

    def _find_columns(self, names: list[str]) -> None:
        """A name that one trained column has exactly is never taken for another's respelling."""
        trained = set(self.schema.names)
        finder = Finder(name for name in names if name not in trained)
        found = [column.name if column.name in names else finder.get(column.name) for column in self.needed]
        if absent := [column.name for column, name in zip(self.needed, found, strict=True) if name is None]:
            hint = suggestion(absent[0], list(finder.known)) if finder.known else ""
            raise ValueError(
                f"it lacks the column{'s' * (len(absent) > 1)} {listed(list(map(repr, absent)))} that training had; "
                + (hint if hint.startswith("did") else "add them, empty if need be")
            )
        for column, name in zip(self.needed, found, strict=True):
            column.name = str(name)
