"""Draws comparisons as one SVG: a bar for each ratio, on a logarithmic axis."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import groupby

from benchmarks.results import Comparison
from benchmarks.tables import times

WIDTH, ROW, GAP, TOP = 860, 22, 12, 74
LEFT, RIGHT = 130, 530  # of the axis; the longest bar's label lies beyond it

# Ratios this near to 1 are within the spread between runs.
TIE = 1.1

# A page's theme is unknown to an image, so each of these stands out from both white and black.
INK, FASTER, SLOWER, TIED = "#737d8c", "#2f81f7", "#db6d28", "#8b949e"


@dataclass(frozen=True)
class _Axis:
    """Maps ratios to x coordinates. `low` and `high` are the logarithms of the axis's ends."""

    low: float
    high: float

    def x(self, ratio: float) -> float:
        share = (math.log10(ratio) - self.low) / (self.high - self.low)
        return round(LEFT + share * (RIGHT - LEFT), 1)

    @property
    def marks(self) -> list[float]:
        return [10.0**power for power in range(math.ceil(self.low), math.floor(self.high) + 1)]


def chart(comparisons: Sequence[Comparison], caption: str) -> str:
    ratios = [1, *(row.finding.figure for row in comparisons)]
    axis = _Axis(math.log10(min(ratios)) - 0.3, math.log10(max(ratios)))
    title = "How many times as fast tqasync is"
    parts, y = [_text(0, 20, title, size=17, bold=True), *_legend(44)], TOP
    for (ours, peer), group in groupby(comparisons, _sides):
        rows = list(group)
        parts.append(_text(0, y, f"Beside {peer}, {_variant(ours)}", bold=True))
        parts += _grid(axis, y + 7, y + 7 + ROW * len(rows))
        for row in rows:
            parts += _row(row, axis, y := y + ROW)
        y += ROW + GAP
    parts += (_text(axis.x(mark), y - GAP, times(mark), anchor="middle") for mark in axis.marks)
    parts.append(_text(0, y + GAP, caption, size=12))
    size = f'width="{WIDTH}" height="{y + 2 * GAP}" viewBox="0 0 {WIDTH} {y + 2 * GAP}"'
    font = f'font-family="Helvetica, Arial, sans-serif" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font}>'
    return "\n".join([opening, f"<title>{title}</title>", *parts, "</svg>\n"])


def _sides(comparison: Comparison) -> tuple[str, str]:
    return comparison.ours.system, comparison.peer.system


def _variant(system: str) -> str:
    """How tqasync ran, as the end of a heading."""
    variant = system.removeprefix("tqasync").strip() or "in shared memory"
    return f"with {variant}" if "=" in variant else variant


def _legend(y: int) -> Iterator[str]:
    kinds = ((0, FASTER, "faster"), (80, TIED, f"within {TIE - 1:.0%}"), (190, SLOWER, "slower"))
    for x, colour, meaning in kinds:
        yield _bar(x, x + 14, y, colour)
        yield _text(x + 20, y, meaning)
    yield _text(WIDTH - 130, y, "tqasync", anchor="end", bold=True)
    yield _text(WIDTH - 10, y, "the peer", anchor="end", bold=True)


def _grid(axis: _Axis, top: int, bottom: int) -> Iterator[str]:
    for mark in axis.marks:
        opacity = 1 if mark == 1 else 0.25
        yield f'<path d="M{axis.x(mark)} {top}V{bottom}" stroke="{INK}" opacity="{opacity}"/>'


def _row(row: Comparison, axis: _Axis, y: int) -> Iterator[str]:
    ratio = row.finding.figure
    colour = FASTER if ratio > TIE else SLOWER if ratio < 1 / TIE else TIED
    yield _text(14, y, row.ours.workload)
    yield _bar(*sorted((axis.x(1), axis.x(ratio))), y, colour)
    yield _text(axis.x(max(1, ratio)) + 10, y, times(ratio), bold=True)
    yield _text(WIDTH - 130, y, str(row.ours), anchor="end")
    yield _text(WIDTH - 10, y, str(row.peer), anchor="end")


def _bar(left: float, right: float, y: int, colour: str) -> str:
    width = max(right - left, 3)
    return f'<rect x="{left}" y="{y - 11}" width="{width:.1f}" height="13" fill="{colour}"/>'


def _text(
    x: float, y: int, text: str, *, size: int = 13, anchor: str = "start", bold: bool = False
) -> str:
    style = f'font-size="{size}" text-anchor="{anchor}"' + ' font-weight="bold"' * bold
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
