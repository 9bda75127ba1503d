"""The command line of `python -m benchmarks.scale`."""

import argparse
import asyncio
import resource
import sys
from pathlib import Path

from benchmarks import scale
from benchmarks.findings import report
from benchmarks.scale import (
    backlog,
    checkpoint,
    clear,
    large_put,
    large_row,
    long_request,
    partitions,
    ranks,
    rollouts,
    step_cost,
)

GROWTH = (ranks, rollouts, backlog, partitions, large_row)
INTERFERENCE = (large_put, clear, checkpoint, long_request)
CASES = {case.__name__.rpartition(".")[2]: case.measure for case in GROWTH + INTERFERENCE}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.scale", description=scale.__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--size", type=float, default=1, help="as a share of the full one: 0.1")
    parser.add_argument("--runs", type=int, default=3, help="of which the median counts")
    parser.add_argument(
        "--baseline",
        type=Path,
        metavar="DIR",
        help="a checkout of 7db0600, whose cost for a rank's step must be three times ours",
    )
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()
    if options.baseline and not (options.baseline / "benchmarks/scale/ranks.py").is_file():
        parser.error(f"--baseline: {options.baseline} is not a checkout of this project")

    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # a socket for each rank
    findings = []
    for name in options.only:
        findings += asyncio.run(CASES[name](options.size, options.runs))
    if options.baseline:
        findings.append(step_cost.measure(options.baseline, options.size, options.runs))
    return report(findings, check=options.check)


if __name__ == "__main__":
    sys.exit(main())
