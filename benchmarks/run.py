"""Measure tqasync beside its peers and the machine's limits, and print the ratios.

Each system has its own producer, controller and consumer processes, which stay up throughout.
The systems' runs are interleaved, so that the state of the machine affects them alike. The
first run of each workload is a warm-up, and a figure is the median of the others.
"""

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks import tables
from benchmarks.findings import rounded
from benchmarks.link import Link, make_link
from benchmarks.pair import Pair, start_pair
from benchmarks.results import Result, missed, save
from benchmarks.systems import ON_LINK, SYSTEMS, Resources
from benchmarks.workloads import WORKLOADS


def main() -> int:
    options = _parse_options()
    # One after the other, so that neither's idle processes take time from the other.
    results = _run([name for name in options.workloads if name not in ON_LINK], options)
    if on_link := [name for name in options.workloads if name in ON_LINK]:
        if options.json:
            save(results, options.json)  # a machine may refuse to make namespaces
        with make_link() as link:
            results += _run(on_link, options, link)
    if options.json:
        save(results, options.json)
    print(tables.figures(results), tables.ratios(results), sep="\n", end="")
    return int(options.check and missed(results))


def _run(names: list[str], options: argparse.Namespace, link: Link | None = None) -> list[Result]:
    """Start the systems that take part in these workloads, measure them, and stop them."""
    pairs: dict[str, dict[str, Pair]] = {workload: {} for workload in names}
    with ExitStack() as stack:
        resources, named = Resources(stack, options.storage, link), bool(options.systems)
        for choice, spec in SYSTEMS.items():
            workloads = [name for name in pairs if spec.takes_part(name, named=named)]
            if workloads and choice in (options.systems or SYSTEMS):
                system = spec.build(resources)
                print(f"starting {system.name}", file=sys.stderr)
                connect = stack.enter_context(system.serve())
                pair = stack.enter_context(start_pair(system.name, connect, link))
                for workload in workloads:
                    pairs[workload][system.name] = pair
        return [result for name in pairs for result in _measure(name, pairs[name], options.runs)]


def _measure(name: str, pairs: dict[str, Pair], runs: int) -> list[Result]:
    workload = WORKLOADS[name]
    unit, limit = workload.unit, workload.limit
    series = {system: workload.measure(pair, 1 + runs) for system, pair in pairs.items()}
    series[limit.name] = map(unit.of, limit.seconds(1 + runs))
    results = [Result(name, label, unit, [], is_limit=label == limit.name) for label in series]
    # Strict, so that every series is run to its end and cleans up.
    for run, figures in enumerate(zip(*series.values(), strict=True)):
        for result, figure in zip(results, figures, strict=True):
            label = f"{run}/{runs}" if run else "warm-up"
            print(f"{name} {label}: {result.system} {rounded(figure)} {unit}", file=sys.stderr)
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
        dest="systems",
        nargs="+",
        choices=SYSTEMS,
        metavar="NAME",
        help=f"any of {', '.join(SYSTEMS)}, each on every workload that it can run "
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
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"--json: there is no folder {options.json.parent}")
    return options


if __name__ == "__main__":
    sys.exit(main())
