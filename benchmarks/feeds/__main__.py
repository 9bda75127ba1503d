"""The command line of `python -m benchmarks.feeds`."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import feeds
from benchmarks.feeds import samples, shards, source_size
from benchmarks.findings import report

PARTS = ("shards", "samples", "blends", "memory")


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
            "blends": source_size.first_batches(folder, runs),
            "memory": source_size.peaks(folder, rows),
        }
        findings = [finding for part in options.only for finding in parts[part]]
    return report(findings, check=options.check)


if __name__ == "__main__":
    sys.exit(main())
