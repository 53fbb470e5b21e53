"""Reads a training table: its columns, its target, its features and the groups that a split must respect."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from mlp_torch.data.examples import Examples
from mlp_torch.data.tables import inference
from mlp_torch.data.tables.columns import Column, note_rows, numeric, settle_styles
from mlp_torch.data.tables.names import Finder, listed
from mlp_torch.data.tables.reading import chunks_of, naming
from mlp_torch.data.tables.schema import Schema
from mlp_torch.data.tables.table import Cells, Table, Wanted, joined
from mlp_torch.data.tables.target import learn_target, note_no_target
from mlp_torch.data.tables.totals import without_totals
from mlp_torch.data.tables.validation import SplitColumn, named_split, usual_split
from mlp_torch.recipe import SHUFFLED, Recipe
from mlp_torch.text import flag, number_text

MOST_LEVELS = 100  # of one category; the rest are pooled, as are those seen only once in the training rows


class TrainingTable:
    """`readings` says, for every column in order, how it was read or why it was left out."""

    def __init__(self, source: Any, recipe: Recipe, task: str | None) -> None:
        self.recipe, self.na = recipe, recipe.na
        self.split: SplitColumn | None = None  # without one, the rows are shuffled
        with naming(source):
            self._learn(joined(chunks_of(source, Wanted([str(recipe.target)]), recipe)), task)

    def pool_rare_levels(self, rows: np.ndarray) -> None:
        """Keep the categories' levels that those rows, the training ones, have often enough."""
        x, place = self.examples.x.numpy(), 0
        for column in self.schema.columns:
            if column.kind == "category":
                codes, known = x[:, place], ~np.isnan(x[:, place])
                counts = np.bincount(codes[rows][known[rows]].astype(int), minlength=len(column.levels))
                kept = np.sort([n for n in np.argsort(-counts, kind="stable")[:MOST_LEVELS] if counts[n] > 1]).astype(
                    int
                )
                recoded = np.full(len(counts), float(len(kept)))
                recoded[kept] = np.arange(len(kept))
                codes[known] = recoded[codes[known].astype(int)]
                column.levels, column.pooled = [column.levels[n] for n in kept], bool(counts[kept].sum() < counts.sum())
                column.absent = float(np.mean(~known | (codes == len(kept))))
            place += column.width

    def _learn(self, table: Table, task: str | None) -> None:
        recipe, find, names = self.recipe, Finder(table.columns).column, list(table.columns)
        _require_rows(table)
        table, name, self.details = without_totals(table, self.na), find(str(recipe.target)), table.details
        shuffled = recipe.split_by == SHUFFLED and SHUFFLED not in table.columns
        dropped, split_by = set(map(find, recipe.drop)), None if shuffled else recipe.split_by and find(recipe.split_by)
        if name in (*dropped, split_by):
            raise ValueError(f"{name!r} is the target, so it can be neither dropped nor split by")
        self.forced = _forced_kinds(recipe, Finder(table.columns), name, dropped - {split_by})
        self.categoricals = table.categoricals - {name}
        used = [other for other in names if other not in dropped or other == split_by]
        columns = {other: self._column(other, table.columns[other], is_target=other == name) for other in used}
        styles = settle_styles(list(columns.values()), table, recipe.styles, {})

        task = task or ("classification" if self.forced.get(name) == "category" or name in table.categoricals else None)
        is_text = name in table.texts and self.forced.get(name) != "number"
        target, self.guess = learn_target(columns.pop(name), table.columns[name], task, self.na, recipe.not_na, is_text)
        y, known = target.read(table.columns[name], self.na)
        note_no_target(table, name, known)
        table, y = table.only(known), y[known]
        if len(table) < 2:
            raise ValueError(f"only {len(table)} rows have a target in {name!r}; check the column, and --na")
        self.real = numeric(recipe.not_na, target.column.style).tolist()  # targets, however wild they look

        self.readings = dict.fromkeys(names, "left out: dropped") | {name: "the target"}
        if split_by:
            self.split = named_split(columns[split_by], table.columns[split_by], self.na)
        elif recipe.validation and not shuffled:
            self.split = self._usual_split(columns, [other for other in names if other in dropped], table, styles)
            if self.split and self.split.groups is not None:
                self.readings[self.split.name] = "left out: identifier, whose groups are held out whole"
                dropped.add(self.split.name)
        offered = [column for column in columns.values() if column.name not in dropped]
        kept, features = self._features(offered, table, y, bool(target.labels))
        self.schema = Schema(kept, target, names, list(self.na), styles, recipe.no_header, table.sheet)
        self.examples = Examples(torch.from_numpy(np.stack(features)).T, y)

    def _usual_split(
        self, columns: dict[str, Column], dropped: list[str], table: Table, styles: dict[str, str | None]
    ) -> SplitColumn | None:
        """Dropping a date or an identifier does not make the rows independent, so those columns count too."""
        candidates = [c for c in columns.values() if self.forced.get(c.name, "date") == "date"]
        for name in dropped:
            with suppress(ValueError):  # a date that can be read in two ways
                settle_styles([column := self._column(name, table.columns[name], False)], table, styles, styles)
                candidates.append(column)
        return usual_split(candidates, table.columns, self.na, self.recipe.validation)

    def _column(self, name: str, cells: Cells, is_target: bool) -> Column:
        if name in self.forced:
            return Column(name, self.forced[name], numbered=self.forced[name] == "date")
        kind = "category" if name in self.categoricals else inference.kind_of(cells, self.na)
        return Column(
            name, "category" if kind == "number" and not is_target and inference.is_key(name, cells) else kind
        )

    def _features(
        self, columns: list[Column], table: Table, y: np.ndarray, classes: bool
    ) -> tuple[list[Column], list[np.ndarray]]:
        """The columns that are of use, and their features."""
        kept, features = list[Column](), list[np.ndarray]()
        y = np.unique(y, return_inverse=True)[1] if classes else y
        for column in columns:
            if (values := self._values(column, table, y, classes, alone=len(columns) == 1)) is not None:
                self._point_out(column, values, y, classes)
                features += column.features(values)
                kept.append(column)
        if not kept:
            reasons = listed([f"{name!r} is {reading}" for name, reading in self.readings.items()])
            raise ValueError(f"no column is left to learn from ({reasons}); overrule with --numbers or --categories")
        return kept, features

    def _values(self, column: Column, table: Table, y: np.ndarray, classes: bool, alone: bool) -> np.ndarray | None:
        """The column's numbers, or None if it is left out. Its text is let go, as it is most of the memory."""
        name, cells, forced = column.name, table.columns.pop(column.name), column.name in self.forced
        if column.kind == "category":
            if isinstance(levels := inference.levels_of(cells, self.na, forced or name in self.categoricals), str):
                self.readings[name] = f"left out: {levels}"
                return None
            column.levels = levels
        values = column.values(cells, self.na)
        missing = int(np.isnan(values).sum())
        if forced and missing == len(values) and len(odd := column.unreadable(cells, values, self.na)):
            cell = str(cells[int(odd[0])].as_py())[:60]
            raise ValueError(f"no cell of {name!r}, such as {cell!r}, is a {column.kind}; check the column's name")
        if missing == len(values) or (not missing and values.min() == values.max()):
            self.readings[name] = "left out: " + ("empty" if missing else "constant")
            return None
        if column.kind == "number" and not forced and inference.is_counter(name, values, alone):
            self.readings[name] = "left out: identifier"
            if inference.determines(values, y, classes, bins=100):
                warnings.warn(
                    f"{name!r} is left out because it numbers the rows, yet it all but determines the target. If that "
                    f"is not just because the table is sorted, pass {flag('numbers', name)}",
                    stacklevel=2,
                )
            return None
        if column.kind != "category" and len(odd := column.unreadable(cells, values, self.na)):
            what = (
                f"cells of {name!r} that are not a {column.kind}, such as {cells[int(odd[0])].as_py()!r}, are missing"
            )
            note_rows(table, table.lines[odd], what)
        column.remember(cells, values)
        decides_split = self.split is not None and self.split.name == name
        timed = column.kind in ("date", "time") or inference.named_as_time(name)
        column.open_ended = timed or decides_split or inference.named_as_key(name)
        style = {"comma": "decimal comma", "day-first": "day first", "month-first": "month first"}.get(
            column.style or ""
        )
        remarks = [style, column.levels and f"{len(column.levels):,} levels", missing and f"{missing:,} missing"]
        self.readings[name] = ", ".join([column.kind, *(str(remark) for remark in remarks if remark)])
        return values

    def _point_out(self, column: Column, values: np.ndarray, y: np.ndarray, classes: bool) -> None:
        if column.kind == "number" and (code := inference.missing_code(values, numeric(self.recipe.not_na))):
            what = f"{column.name!r} is {code:g} in {(values == code).sum():,} rows, far outside its other values"
            warnings.warn(f"{what}; if that means missing, pass {flag('na', number_text(code))}", stacklevel=2)
        bins = 0 if column.kind == "category" else 100
        if column.kind != "date" and inference.determines(values, y, classes, bins):
            remedy = f"if it will not be known when predicting, pass {flag('drop', column.name)}"
            warnings.warn(f"{column.name!r} all but determines the target; {remedy}", stacklevel=2)


def _forced_kinds(recipe: Recipe, finder: Finder, target: str, dropped: set[str]) -> dict[str, str]:
    forced: dict[str, str] = {}
    for kind, names in {"number": recipe.numbers, "category": recipe.categories, "date": recipe.dates}.items():
        for name in map(finder.column, names):
            if name in dropped or forced.setdefault(name, kind) != kind:
                raise ValueError(f"{name!r} is named by two of --drop, --numbers, --categories and --dates; keep one")
    if forced.get(target) == "date":
        raise ValueError(f"{target!r} is the target, which cannot be a date; take it out of --dates")
    return forced


def _require_rows(table: Table) -> None:
    note_rows(table, table.malformed, "rows with the wrong number of fields are left out")
    if len(table) < max(1, len(table.malformed)):
        raise ValueError(
            f"it has only {len(table):,} rows of the header's {len(table.columns)} fields; "
            "check its separators, quotes and header"
        )
