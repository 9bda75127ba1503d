"""A figure as a share of its reference's, and whether that meets a target."""

from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Column, Table


@dataclass(frozen=True)
class Finding:
    what: str
    detail: str
    share: float
    target: str
    met: bool


def report(findings: Sequence[Finding]) -> bool:
    """Print them, and say whether every target is met."""
    numbers = (Column(title, justify="right") for title in ("measured", "target"))
    table = Table("", *numbers, "", "", box=box.MARKDOWN)
    for it in findings:
        verdict = "met" if it.met else "MISSED"
        table.add_row(it.what, f"{it.share:.1%}", it.target, verdict, it.detail)
    Console(width=140).print(table)
    return all(finding.met for finding in findings)
