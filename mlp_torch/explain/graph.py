"""Lays out the graph of one pass. It runs down the page, so depth makes it longer and never smaller.

Values are on the left, beside the arrows that go down. Their gradients face them on the right, beside those going up.
"""

import textwrap
from dataclasses import dataclass
from html import escape
from typing import Any

import torch
from torch import Tensor

from mlp_torch.explain import svg
from mlp_torch.explain.report import GIVEN, NODE, Row, shape_text
from mlp_torch.explain.stages import Stage
from mlp_torch.explain.svg import LINE, width_of
from mlp_torch.text import printable

MOST_ROWS, MOST_COLUMNS = 6, 6  # larger tensors are summarised
MARGIN, GAP, LANE, PADDING = 16, 34, 14, 7
WRAP = 34


@dataclass
class Label:
    """A coloured heading over plain lines."""

    heading: list[str]
    body: list[str]

    @property
    def width(self) -> float:
        return width_of(self.heading + self.body)

    @property
    def height(self) -> float:
        return LINE * len(self.heading + self.body)

    def at(self, x: float, top: float, colour: str, anchor: str) -> str:
        lines = [(line, colour) for line in self.heading] + [(line, "ink") for line in self.body]
        return "".join(svg.text(x, top + n * LINE, line, ink, anchor) for n, (line, ink) in enumerate(lines))


def numbers(tensor: Any) -> list[str]:
    """A small tensor's numbers, to three significant digits, or a large one's summary."""
    if not isinstance(tensor, Tensor) or not tensor.numel():
        return []
    values = tensor.detach().cpu().double() + 0.0  # which turns −0 into 0
    table = values.reshape(-1, values.shape[-1] if values.ndim else 1)
    if len(table) > MOST_ROWS or table.shape[1] > MOST_COLUMNS:
        if tensor.dtype == torch.bool:
            return [f"{int(values.sum()):,} of {values.numel():,} true"]
        known = values[~values.isnan()]
        gaps = [f"{values.numel() - len(known):,} are NaN"] if len(known) < values.numel() else []
        if not len(known):
            return gaps
        return [
            f"mean {known.mean():.3g}, std {known.std():.3g}",
            f"from {known.min():.3g} to {known.max():.3g}",
            *gaps,
        ]
    cells = [[f"{v:.3g}" if tensor.is_floating_point() else f"{v:.0f}" for v in row] for row in table.tolist()]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True)) for row in cells]


def _value(symbol: str, tensor: Any) -> Label:
    shape = shape_text(tuple(tensor.shape)) if isinstance(tensor, Tensor) else type(tensor).__name__
    return Label(textwrap.wrap(f"{symbol} ({shape})" if shape else symbol, WRAP), numbers(tensor))


def _gradient(symbol: str, formula: str, tensor: Tensor | None) -> Label:
    return (
        Label([], []) if tensor is None else Label(textwrap.wrap(formula or f"∂{symbol}", WRAP + 14), numbers(tensor))
    )


def _verdict(stage: Stage, rows: list[Row]) -> tuple[str, list[str]]:
    """The colour and text of what a report says about a stage."""
    keys = {operand.key for operand in stage.operands}
    own = [row for row in rows if row.place == stage.place and (row.section in (NODE, GIVEN) or row.status == "fail")]
    if stage.title in ("weight product", "bias"):  # the two halves of a Linear share its rows
        own = [
            row for row in own if (key := row.key.rpartition(".")[2]) in keys or (stage.passes_input and key != "bias")
        ]
    if failed := next((row for row in own if row.status == "fail"), None):
        inside = f"{failed.node}, " if failed.node != stage.place else ""
        return "fail", textwrap.wrap(f"FAIL {inside}{failed.quantity}: {failed.finding.note}", WRAP, max_lines=5)
    return (
        ("pass", ["pass, at a corner" if any(row.status == "corner" for row in own) else "pass"])
        if own
        else ("faint", [])
    )


class _Level:
    """A stage's box with its operands beside it, and under it the arrows to and from the next stage."""

    def __init__(self, stage: Stage, following: Stage | None, rows: list[Row]) -> None:
        self.stage = stage
        title = stage.title if stage.place in (None, "", "loss") else f"{stage.place}: {stage.title}"
        self.colour, verdict = _verdict(stage, rows)
        self.lines = [(line, "ink", True) for line in textwrap.wrap(printable(title), WRAP)]
        self.lines += [(line, "ink", False) for line in textwrap.wrap(stage.formula, WRAP)]
        self.lines += [(line, self.colour, True) for line in verdict]
        self.sides = [(_value(o.symbol, o.value), _gradient(o.symbol, o.formula, o.grad)) for o in stage.operands]
        self.value = _value(stage.symbol, stage.output)
        self.backward = following.backward if following else "∂L = 1"
        self.grad = _gradient(stage.symbol, self.backward, stage.grad)
        if stage.title == "softmax":
            self.grad = Label([], ["(one step with the softmax)"])
        self.rows = [max(value.height, grad.height) + 8 for value, grad in self.sides]
        self.box_height = max(LINE * len(self.lines) + 2 * PADDING, sum(self.rows))
        self.edge_height = max(self.value.height, self.grad.height, LINE) + 2 * PADDING + 6

    def shapes(self, centre: float, half: float, top: float) -> tuple[str, str, str]:
        """The box with its operands, the value that it makes, and the gradients of its operands."""
        box = [
            svg.rectangle(
                centre - half, top, 2 * half, self.box_height, self.colour, 2.5 if self.colour == "fail" else 1
            )
        ]
        first = top + (self.box_height - LINE * len(self.lines)) / 2
        box += [
            svg.text(centre, first + n * LINE, line, ink, "middle", bold)
            for n, (line, ink, bold) in enumerate(self.lines)
        ]
        grads, y = [], top + (self.box_height - sum(self.rows)) / 2
        for (value, grad), height in zip(self.sides, self.rows, strict=True):
            middle, left, right = y + height / 2, centre - half, centre + half
            box.append(value.at(left - GAP, middle - value.height / 2, "forward", "end"))
            box.append(svg.arrow((left - GAP + 8, middle), (left, middle), "forward"))
            if grad.height:
                grads.append(grad.at(right + GAP, middle - grad.height / 2, "backward", "start"))
                grads.append(svg.arrow((right, middle), (right + GAP - 8, middle), "backward"))
            y += height
        bottom = top + self.box_height
        value_shapes = svg.arrow((centre - LANE, bottom), (centre - LANE, bottom + self.edge_height), "forward")
        value_shapes += self.value.at(centre - LANE - 12, bottom + PADDING + 2, "forward", "end")
        return "".join(box), value_shapes, "".join(grads)

    def gradient_shapes(self, centre: float, top: float) -> str:
        """The gradient of its output, coming up from the next stage."""
        if not self.grad.height:
            return ""
        bottom = top + self.box_height
        shapes = svg.arrow((centre + LANE, bottom + self.edge_height), (centre + LANE, bottom), "backward")
        return shapes + self.grad.at(centre + LANE + 12, bottom + PADDING + 2, "backward", "start")


def graph_svg(stages: list[Stage], rows: list[Row]) -> str:
    """Shapes are grouped by the step of the pass in which they appear, with a caption, for the page to reveal."""
    levels = [_Level(stage, following, rows) for stage, following in zip(stages, [*stages[1:], None], strict=True)]
    half = max(width_of([line for line, *_ in level.lines]) for level in levels) / 2 + 12
    headings = ("forward: values", "backward: ∂v means ∂L/∂v")
    left, right = (
        MARGIN
        + max(
            LANE + 12 + width_of([headings[side]]),
            *(LANE + 12 + (level.grad if side else level.value).width for level in levels),
            *(half + GAP + pair[side].width for level in levels for pair in level.sides),
            half,
        )
        for side in (0, 1)
    )
    shapes = [
        svg.text(left - LANE - 12, MARGIN, headings[0], "forward", "end", bold=True),
        svg.text(left + LANE + 12, MARGIN, headings[1], "backward", "start", bold=True),
    ]
    top, last, arriving = MARGIN + 2.0 * LINE, 2 * len(levels) - 1, ""
    for n, level in enumerate(levels):
        box, value, grads = level.shapes(left, half, top)
        stage = level.stage
        shapes += [f"<g>{box}</g>", _step(n, f"Forward, {stage.title}: {stage.formula or stage.symbol}", value)]
        if n:
            formulas = filter(None, [stage.backward, *(o.formula for o in stage.operands if o.grad is not None)])
            shapes.append(_step(last - n + 1, "; ".join([f"Backward, {stage.title}", *formulas]), grads + arriving))
        arriving = level.gradient_shapes(left, top)
        top += level.box_height + level.edge_height
    shapes.append(_step(len(levels), "Backward, from the loss: ∂L = 1", arriving))
    return svg.document(left + right, top + MARGIN, "The forward and backward pass", shapes)


def _step(number: int, caption: str, shapes: str) -> str:
    return f'<g data-step="{number}" data-caption="{escape(printable(caption))}">{shapes}</g>'
