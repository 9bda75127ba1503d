"""Holds a measured figure with its target, and prints such findings as a table."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table


@dataclass(frozen=True)
class Finding:
    """A measured figure. The bounds are in its unit; without any, the figure is only shown."""

    what: str
    figure: float
    unit: str
    detail: str = ""
    _: KW_ONLY
    at_least: float | None = None
    at_most: float | None = None

    @property
    def missed(self) -> bool:
        # Each is a negation, so that a figure that is not a number misses.
        too_low = self.at_least is not None and not self.figure >= self.at_least
        too_high = self.at_most is not None and not self.figure <= self.at_most
        return too_low or too_high

    @property
    def measured(self) -> str:
        return self._with_unit(self.figure)

    @property
    def target(self) -> str:
        bounds = (("≥", self.at_least), ("≤", self.at_most))
        return ", ".join(f"{sign} {self._with_unit(at)}" for sign, at in bounds if at is not None)

    @property
    def verdict(self) -> str:
        return "MISSED" if self.missed else "met" if self.target else ""

    def _with_unit(self, figure: float) -> str:
        return rounded(figure) + ("" if self.unit[:1] in "x%" else " ") + self.unit


def report(findings: Sequence[Finding], *, check: bool) -> int:
    """Print the findings, and give the exit status: with `check`, 1 if a target is missed."""
    numbers = (Column(title, justify="right") for title in ("measured", "target"))
    table = Table("", *numbers, "", "", box=box.MARKDOWN)
    for row in findings:
        table.add_row(row.what, row.measured, row.target, row.verdict, row.detail)
    Console(width=160, markup=False).print(table)
    return int(check and any(finding.missed for finding in findings))


def rounded(figure: float) -> str:
    """Three significant digits, or the whole number where that is longer."""
    return f"{figure:,.0f}" if abs(figure) >= 100 else f"{figure:.3g}"
