"""Results as Markdown tables, aligned so that they also read well on a terminal."""

from collections.abc import Sequence

from benchmarks.findings import rounded
from benchmarks.results import Result, compare


def ratios(results: Sequence[Result]) -> str:
    """How many times as fast tqasync is as each peer. Below 1, it is the slower."""
    limits = {it.workload: str(it) for it in results if it.is_limit}
    rows = []
    for it in compare(results):
        workload, finding = it.ours.workload, it.finding
        sides = it.ours.contender, str(it.ours), it.peer.contender, str(it.peer)
        target = "" if it.floor is None else f"{times(it.floor)}, {finding.verdict.lower()}"
        target = f"**{target}**" if finding.missed else target
        rows.append((f"`{workload}`", *sides, times(finding.figure), target, limits.get(workload)))
    titles = ("Workload", "Contender", "Median", "Peer", "Median", "Speed", "Target", "Limit")
    return _table(titles, rows)


def figures(results: Sequence[Result]) -> str:
    rows = [
        (
            f"`{it.workload}`",
            f"*The limit: {it.contender}*" if it.is_limit else it.contender,
            str(it),
            f"{rounded(min(it.runs))} to {rounded(max(it.runs))}",
        )
        for it in results
    ]
    return _table(("Workload", "Contender", "Median", "Range"), rows)


def times(ratio: float) -> str:
    return f"{rounded(ratio)}\N{MULTIPLICATION SIGN}"


def _table(titles: Sequence[str], rows: Sequence[Sequence[str | None]]) -> str:
    """Empty without rows. A column that would be empty is left out."""
    columns = [[cell or "" for cell in it] for it in zip(titles, *rows, strict=True) if any(it[1:])]
    for column in columns:
        width = max(map(len, column))
        column.insert(1, "-" * width)
        column[:] = (cell.ljust(width) for cell in column)
    return "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True))
