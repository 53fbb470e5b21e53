"""The result of a gradient check, as a table, as JSON and as an assertion."""

import math
from dataclasses import dataclass
from html import escape
from itertools import groupby
from typing import Any

from mlp_torch.backprop.tape import Tape
from mlp_torch.explain.judge import Finding
from mlp_torch.explain.subjects import VALUE
from mlp_torch.text import printable

NODE, WHOLE, GIVEN = "each node alone", "end to end", "your gradients"
LEGEND = "Each number is a slope along one random direction, or a value's mean; the error is relative, over all of it."
COLOURS = {"fail": "#d1242f", "affected": "#bf8700", "corner": "#bf8700"}


@dataclass(frozen=True)
class Row:
    section: str  # NODE, WHOLE or GIVEN
    node: str  # a name from `named_modules()`, or "loss"
    kind: str
    place: str  # the tape's node that it belongs to
    key: str
    shape: tuple[int, ...]
    finding: Finding
    rounding: float | None = None

    @property
    def status(self) -> str:
        return self.finding.status

    @property
    def quantity(self) -> str:
        if self.key == VALUE:
            return "value" if self.section == NODE else "loss"
        return "∂ " + self.key.removeprefix("(").removesuffix(")")


@dataclass(repr=False)
class Report:
    """Prints as a table. Its rows go backward from the loss."""

    rows: list[Row]
    tape: Tape | None  # the float64 pass, for `draw`; None if autograd's backward raised
    precision: str | None = None

    @property
    def ok(self) -> bool:
        return not self.failures

    @property
    def failures(self) -> list[str]:
        """The nodes at fault, going backward, without those that only pass a fault on."""
        return list(dict.fromkeys(row.node for row in self.rows if row.status == "fail"))

    @property
    def first_failure(self) -> str | None:
        return next(iter(self.failures), None)

    def assert_ok(self) -> None:
        """For tests: raise AssertionError, with the table, if anything is at fault."""
        __tracebackhide__ = True  # pytest then points at the caller
        if not self.ok:
            raise AssertionError(f"{self._verdict()}\n\n{self}")

    def to_dict(self) -> dict[str, Any]:
        """Plain values for JSON, in which a number that is missing or not finite is None."""
        measures = ("manual", "autograd", "differences", "manual_error", "differences_error")
        rows = [
            {"section": row.section, "node": row.node, "quantity": row.quantity, "shape": list(row.shape)}
            | {"status": row.status, "note": row.finding.note, "rounding": _plain(row.rounding)}
            | {name: _plain(getattr(row.finding, name)) for name in measures}
            for row in self.rows
        ]
        return {"ok": self.ok, "first_failure": self.first_failure, "rows": rows}

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        table = [cells for _, cells in self._table()]
        widths = [max(len(cells[column]) for cells in table) for column in range(len(table[0]))]
        lines: list[str] = []
        for status, cells in self._table():
            padded = (
                cell.rjust(width) if 2 < column < len(cells) - 1 else cell.ljust(width)
                for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
            )
            lines += [*([""] if lines and not status else []), "  ".join(padded).rstrip()]
        return "\n".join([*lines, "", LEGEND, self._verdict()])

    def _repr_html_(self) -> str:
        lines = []
        for status, cells in self._table():
            tag, colour = "td" if status else "th", f";color:{COLOURS[status]}" if status in COLOURS else ""
            aligned = ["left"] * 3 + ["right"] * (len(cells) - 4) + ["left"]
            row = (
                f'<{tag} style="text-align:{a}{colour}">{escape(c)}</{tag}>'
                for a, c in zip(aligned, cells, strict=True)
            )
            lines.append(f"<tr>{''.join(row)}</tr>")
        return f"<table>{''.join(lines)}</table><p>{escape(LEGEND)}</p><p><b>{escape(self._verdict())}</b></p>"

    def _table(self) -> list[tuple[str, list[str]]]:
        """Each line's status, which is empty for a heading, and its cells."""
        lines = []
        for section, rows in groupby(self.rows, lambda row: row.section):
            numbers = ["", "", ""] if section == GIVEN else ["manual", "autograd", "differences"]
            rounding = [self.precision if section == WHOLE else ""] if self.precision else []
            lines.append(("", [section, "", "shape", *numbers, "error", *rounding, "result"]))
            above = None
            for row in rows:
                found, label = row.finding, printable(f"{row.node or '(model)'} {row.kind}".strip())
                errors = [error for error in (found.manual_error, found.differences_error) if error is not None]
                cells = [
                    label if section == NODE and (label, row.place) != above else "",
                    printable(row.quantity),
                    shape_text(row.shape),
                ]
                cells += [_number(value, ".5g") for value in (found.manual, found.autograd, found.differences)]
                cells += [_number(max(errors, default=None), ".0e"), *(_number(row.rounding, ".0e") for _ in rounding)]
                result = "FAIL" if row.status == "fail" else row.status
                lines.append((row.status, [*cells, printable(f"{result}: {found.note}" if found.note else result)]))
                above = (label, row.place)
        return lines

    def _verdict(self) -> str:
        if failed := next((row for row in self.rows if row.status == "fail"), None):
            where = f"{failed.node!r}" + (f" ({failed.kind})" if failed.kind else "")
            return printable(f"FAILED, first at {where}, {failed.quantity}: {failed.finding.note}")
        counts = {"corner": "at a corner", "zero": "all zeros, which says nothing"}
        remarks = [f"{n} {text}" for s, text in counts.items() if (n := sum(row.status == s for row in self.rows))]
        return f"OK: no fault in {len(self.rows)} comparisons" + "".join(f"; {remark}" for remark in remarks)


def shape_text(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))


def _number(value: float | None, style: str) -> str:
    return "" if value is None else "0" if value == 0 else format(value, style)


def _plain(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
