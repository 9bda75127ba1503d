"""Formats results as Markdown tables, for the terminal and for docs/benchmarks.md."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from benchmarks.findings import rounded
from benchmarks.results import BASELINE, Result, compare
from benchmarks.systems.redis_streams import RedisStreams
from benchmarks.systems.tqasync import BETWEEN_HOSTS

PATHS = {"tqasync": "Shared memory", BETWEEN_HOSTS: "Between hosts"}
# The page's names for systems.
VARIANTS = {
    "tqasync": "",
    "tqasync copy=False": "with `copy=False`",
    "tqasync on redis": "on Redis",
}
PEERS = {"torch.multiprocessing.Queue": "torch's queue"}


def headline(results: Sequence[Result]) -> str:
    """The speed of both of tqasync's paths, side by side, beside the two queues."""
    speeds = {
        (pair.peer.system, pair.ours.workload, pair.ours.system): times(pair.finding.figure)
        for pair in compare(results)
    }
    rows = []
    for peer in RedisStreams.name, BASELINE:
        title = peer
        for workload in dict.fromkeys(result.workload for result in results):
            cells = [speeds.get((peer, workload, path), "") for path in PATHS]
            if any(cells):
                rows.append((title, f"`{workload}`", *cells))
                title = ""
    return _unaligned_table(("Beside", "Workload", *PATHS.values()), rows)


def published(results: Sequence[Result]) -> str:
    """The table of docs/benchmarks.md: each workload beside each peer, without targets."""
    limits, comparisons, rows = _limits(results), compare(results), []
    for workload in dict.fromkeys(result.workload for result in results):
        title, bare = f"`{workload}`", limits.get(workload, "")
        matching = (pair for pair in comparisons if pair.ours.workload == workload)
        by_system = sorted(matching, key=lambda pair: pair.ours.system)  # plain tqasync first
        for system, pairs in groupby(by_system, attrgetter("ours.system")):
            # Only a workload's first row names it. Later ones name their variant, or nothing.
            variant = VARIANTS.get(system, system.removeprefix("tqasync "))
            for number, pair in enumerate(pairs):
                ours = ("", "") if number else (f"{title} {variant}".strip(), str(pair.ours))
                peer = PEERS.get(pair.peer.system, pair.peer.system), str(pair.peer)
                rows.append((*ours, *peer, times(pair.finding.figure), bare))
                title = bare = ""
    return _unaligned_table(("Workload", "tqasync", "Peer", "Its median", "Speed", "Bare"), rows)


def ratios(results: Sequence[Result]) -> str:
    """How many times as fast tqasync is as each peer. Below 1, it is the slower."""
    limits = _limits(results)
    rows = []
    for pair in compare(results):
        workload, finding = pair.ours.workload, pair.finding
        bare = limits.get(workload, "")
        sides = pair.ours.system, str(pair.ours), pair.peer.system, str(pair.peer)
        target = "" if pair.target is None else f"{times(pair.target)}, {finding.verdict.lower()}"
        target = f"**{target}**" if finding.missed else target
        rows.append((f"`{workload}`", *sides, times(finding.figure), target, bare))
    titles = ("Workload", "System", "Median", "Peer", "Median", "Speed", "Target", "Limit")
    return _table(titles, rows)


def figures(results: Sequence[Result]) -> str:
    rows = [
        (
            f"`{result.workload}`",
            f"*The limit: {result.system}*" if result.is_limit else result.system,
            str(result),
            f"{rounded(min(result.runs))} to {rounded(max(result.runs))}",
        )
        for result in results
    ]
    return _table(("Workload", "System", "Median", "Range"), rows)


def times(ratio: float) -> str:
    return f"{rounded(ratio)}\N{MULTIPLICATION SIGN}"


def _limits(results: Sequence[Result]) -> dict[str, str]:
    return {result.workload: str(result) for result in results if result.is_limit}


def _unaligned_table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format a table as the docs do. No rows give no text."""
    head, *body = (
        "|" + "".join(f" {cell} |" if cell else " |" for cell in row) for row in (titles, *rows)
    )
    return "\n".join([head, "|" + "---|" * len(titles), *body, ""]) if rows else ""


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Format an aligned table, without the columns that would be empty. No rows give no text."""
    columns = [list(column) for column in zip(titles, *rows, strict=True) if any(column[1:])]
    for column in columns:
        width = max(map(len, column))
        column.insert(1, "-" * width)
        column[:] = (cell.ljust(width) for cell in column)
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True))
