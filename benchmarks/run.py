"""Measure tqasync beside TransferQueue, and print the ratios.

Each contender has its own producer, controller and consumer processes, which stay up throughout.
The contenders take turns, run by run, so that the state of the machine affects them alike. The
first run of each workload is a warm-up, and a figure is the median of the others.
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

from rich.console import Console

from benchmarks.contenders import CONTENDERS
from benchmarks.findings import rounded
from benchmarks.pair import Pair, start_pair
from benchmarks.results import Result, as_json, as_table
from benchmarks.workloads import WORKLOADS


def main() -> int:
    options = _parse_options()
    with ExitStack() as stack:
        pairs = {}
        for choice in dict.fromkeys(options.contenders):
            contender = CONTENDERS[choice](options.storage)
            print(f"starting {contender.name}", file=sys.stderr)
            connect = stack.enter_context(contender.serve())
            pairs[contender.name] = stack.enter_context(start_pair(contender.name, connect))
        results = [row for name in options.workloads for row in _compare(name, pairs, options.runs)]

    Console(width=120).print(as_table(results))
    if options.json:
        options.json.write_text(as_json(results))
    return int(options.check and any(result.missed for result in results))


def _compare(name: str, pairs: dict[str, Pair], runs: int) -> list[Result]:
    workload = WORKLOADS[name]
    figures: dict[str, list[float]] = {contender: [] for contender in pairs}
    # Strict, so that every series is run to its end and cleans up.
    turns = zip(*(workload.measure(pair, 1 + runs) for pair in pairs.values()), strict=True)
    for run, turn in enumerate(turns):
        for contender, figure in zip(pairs, turn, strict=True):
            label = f"{run}/{runs}" if run else "warm-up"
            print(f"{name} {label}: {contender} {rounded(figure)} {workload.unit}", file=sys.stderr)
            if run:
                figures[contender].append(figure)
    return Result.compare(name, workload.unit, figures)


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    for flag, names in (("--workloads", WORKLOADS), ("--contenders", CONTENDERS)):
        parser.add_argument(
            flag,
            nargs="+",
            choices=names,
            default=list(names),
            metavar="NAME",
            help=f"any of {', '.join(names)} (default: all)",
        )
    parser.add_argument(
        "--runs", type=int, default=9, metavar="N", help="runs after the warm-up (default: 9)"
    )
    parser.add_argument(
        "--storage",
        default="memory://",
        metavar="URL",
        help="where tqasync keeps its bytes (default: memory://)",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every figure here")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a floor is missed")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


if __name__ == "__main__":
    sys.exit(main())
