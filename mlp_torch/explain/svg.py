"""The few shapes that drawings are made of. All text is monospaced, so its width is known without a browser."""

import re
import unicodedata
from collections.abc import Sequence
from html import escape

from mlp_torch.ownership import DRAWING_START
from mlp_torch.text import printable

LINE = 17
CHARACTER = 7.6  # at 12px, with room for glyphs that come from another font

_COLOURS = {  # on a light page, and on a dark one
    "paper": ("#ffffff", "#0d1117"),
    "box": ("#f3f5f7", "#1c222b"),
    "ink": ("#1f2328", "#e6edf3"),
    "faint": ("#59636e", "#9da7b3"),
    "forward": ("#0757ba", "#79b8ff"),
    "backward": ("#a84300", "#ffa657"),
    "pass": ("#1a7f37", "#56d364"),
    "fail": ("#cf222e", "#ff7b72"),
}


def width_of(lines: Sequence[str]) -> float:
    """Glyphs beyond the alphabetic scripts and mathematical signs may take two cells."""
    cells = (
        sum(2 if unicodedata.east_asian_width(c) in "WF" or ord(c) > 0x2300 else 1 for c in printable(line))
        for line in lines
    )
    return CHARACTER * max(cells, default=0)


def text(x: float, top: float, line: str, colour: str = "ink", anchor: str = "start", bold: bool = False) -> str:
    weight = ' font-weight="bold"' if bold else ""
    content = re.sub(r"^ +| {2,}", lambda run: "\u00a0" * len(run[0]), escape(printable(line)))  # keeps columns aligned
    return f'<text x="{x:.1f}" y="{top + 13:.1f}" class="fill-{colour}" text-anchor="{anchor}"{weight}>{content}</text>'


def rectangle(x: float, y: float, width: float, height: float, outline: str = "faint", thickness: float = 1) -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}"'
    return f'<rect {place} rx="6" class="fill-box stroke-{outline}" stroke-width="{thickness}"/>'


def line(start: tuple[float, float], end: tuple[float, float], colour: str, thickness: float = 1.5) -> str:
    path = f"M{start[0]:.1f} {start[1]:.1f}L{end[0]:.1f} {end[1]:.1f}"
    return f'<path d="{path}" class="stroke-{colour}" stroke-width="{thickness:.2f}"/>'


def arrow(start: tuple[float, float], end: tuple[float, float], colour: str) -> str:
    tip = complex(*end)
    back = (complex(*start) - tip) / abs(complex(*start) - tip)
    corners = " ".join(f"{p.real:.1f},{p.imag:.1f}" for p in (tip, tip + back * (8 + 4j), tip + back * (8 - 4j)))
    neck = tip + 6 * back
    return line(start, (neck.real, neck.imag), colour) + f'<polygon points="{corners}" class="fill-{colour}"/>'


def document(width: float, height: float, title: str, shapes: Sequence[str]) -> str:
    """A drawing carries its own background, so it is readable on any page, and follows the reader's dark mode."""
    light, dark = (
        "".join(
            f".mlp .fill-{name}{{fill:{pair[mode]}}}.mlp .stroke-{name}{{stroke:{pair[mode]}}}"
            for name, pair in _COLOURS.items()
        )
        for mode in (0, 1)
    )
    size = f'width="{width:.0f}" height="{height:.0f}"'
    return "\n".join(
        [
            f'{DRAWING_START} {size} viewBox="0 0 {width:.0f} {height:.0f}"',
            ' role="img" font-family="\'DejaVu Sans Mono\', Menlo, Consolas, monospace" font-size="12">',
            f"<title>{escape(title)}</title>",
            f"<style>{light}@media (prefers-color-scheme: dark){{{dark}}}</style>",
            f'<rect {size} rx="8" class="fill-paper"/>',
            *shapes,
            "</svg>\n",
        ]
    )
