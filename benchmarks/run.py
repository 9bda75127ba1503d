"""Measure tqasync beside its peers and the machine's limits, and print the ratios.

Each contender has its own producer, controller and consumer processes, which stay up throughout.
The contenders take turns, run by run, so that the state of the machine affects them alike. The
first run of each workload is a warm-up, and a figure is the median of the others.
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import tables
from benchmarks.contenders import CONTENDERS, Venue
from benchmarks.findings import rounded
from benchmarks.pair import Pair, start_pair
from benchmarks.results import Result, missed, save
from benchmarks.workloads import WORKLOADS


def main() -> int:
    options = _parse_options()
    fields: dict[str, dict[str, Pair]] = {workload: {} for workload in options.workloads}
    with ExitStack() as stack:
        venue = Venue(stack, options.storage)
        for choice, entry in CONTENDERS.items():
            entered = [it for it in fields if entry.runs(it, named=bool(options.contenders))]
            if entered and choice in (options.contenders or CONTENDERS):
                contender = entry.build(venue)
                print(f"starting {contender.name}", file=sys.stderr)
                connect = stack.enter_context(contender.serve())
                pair = stack.enter_context(start_pair(contender.name, connect))
                for workload in entered:
                    fields[workload][contender.name] = pair
        results = [it for name in fields for it in _measure(name, fields[name], options.runs)]
        if options.json:
            save(results, options.json)

    print(tables.figures(results), tables.ratios(results), sep="\n", end="")
    return int(options.check and missed(results))


def _measure(name: str, pairs: dict[str, Pair], runs: int) -> list[Result]:
    workload = WORKLOADS[name]
    unit, limit = workload.unit, workload.limit
    series = {contender: workload.measure(pair, 1 + runs) for contender, pair in pairs.items()}
    series[limit.name] = map(unit.of, limit.seconds(1 + runs))
    results = [Result(name, it, unit, [], is_limit=it == limit.name) for it in series]
    # Strict, so that every series is run to its end and cleans up.
    for run, turn in enumerate(zip(*series.values(), strict=True)):
        for result, figure in zip(results, turn, strict=True):
            label = f"{run}/{runs}" if run else "warm-up"
            print(f"{name} {label}: {result.contender} {rounded(figure)} {unit}", file=sys.stderr)
            if run:
                result.runs.append(figure)
    return results


def _parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.run", description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=list(WORKLOADS),
        metavar="NAME",
        help=f"any of {', '.join(WORKLOADS)} (default: all)",
    )
    parser.add_argument(
        "--contenders",
        nargs="+",
        choices=CONTENDERS,
        metavar="NAME",
        help=f"any of {', '.join(CONTENDERS)}, each on every workload that it can run "
        "(default: all, but tqasync's variants only on a few)",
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
