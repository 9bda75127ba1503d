"""`python -m benchmarks.feeds`"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks import feeds
from benchmarks.feeds import samples, scale, shards
from benchmarks.feeds.measuring import Finding
from benchmarks.results import rounded

PARTS = ("shards", "samples", "blends", "memory")


def as_table(findings: list[Finding]) -> Table:
    numbers = (Column(title, justify="right") for title in ("median", "range", "ratio", "target"))
    table = Table("what", "contender", *numbers, "", box=box.MARKDOWN)
    for it in findings:
        target = f"≥ {it.at_least}" if it.at_least else f"≤ {it.at_most}" if it.at_most else ""
        table.add_row(
            it.what,
            it.contender,
            f"{rounded(it.median)} {it.unit}",
            f"{rounded(min(it.runs))} to {rounded(max(it.runs))}" if it.runs[1:] else "",
            "" if it.ratio is None else f"{it.ratio:.3g}",
            target,
            "" if it.ratio is None or not target else "MISSED" if it.missed else "met",
        )
    return table


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.feeds", description=feeds.__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--runs", type=int, default=9, help="after one that warms up")
    parser.add_argument("--rows", type=int, default=200_000, help="of the files; an even number")
    parser.add_argument("--samples", type=int, default=2000, help="of 1 MB")
    parser.add_argument("--no-ray", action="store_true", help="leave Ray Data out")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as name:
        folder, rows, runs = Path(name), options.rows, options.runs
        os.environ["TQASYNC_CACHE_DIR"] = str(folder / "indexes")
        parts = {
            "shards": shards.measure(folder, rows, runs, with_ray=not options.no_ray),
            "samples": samples.measure(options.samples, runs),
            "blends": scale.first_batches(folder, runs),
            "memory": scale.peaks(folder, rows),
        }
        findings = [finding for part in options.only for finding in parts[part]]
    Console(width=160).print(as_table(findings))
    return int(options.check and any(finding.missed for finding in findings))


if __name__ == "__main__":
    sys.exit(main())
