"""Times passes over a dataset in interleaved runs, and turns the runs into findings."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple, TypeVar

from benchmarks.findings import Finding, rounded

T = TypeVar("T")


class Consumed(NamedTuple):
    """What one consumer saw. The times are `time.monotonic`, which a host's processes share."""

    first: float
    last: float
    rows: int
    checksum: int


class Tally:
    """Counts and sums the rows that one consumer gets."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._rows = self._checksum = 0

    def add(self, rows: int, checksum: int) -> None:
        self._first = self._first or time.monotonic()
        self._rows += rows
        self._checksum += int(checksum)

    def end(self) -> Consumed:
        now = time.monotonic()
        return Consumed(self._first or now, now, self._rows, self._checksum)


class Timing(NamedTuple):
    rate: float
    first_ms: float


def timed(consume: Callable[[], list[Consumed]], rows: int, checksum: int) -> Timing:
    """Time one pass, and check its rows. The first batch counts when every consumer has one."""
    started = time.monotonic()
    firsts, lasts, counts, checksums = zip(*consume(), strict=True)
    if (sum(counts), sum(checksums)) != (rows, checksum):
        raise AssertionError(f"{sum(counts):,} rows arrived of {rows:,}, or their contents differ")
    return Timing(rows / (max(lasts) - started), 1000 * (max(firsts) - started))


def interleaved(systems: Mapping[str, Callable[[], T]], runs: int) -> dict[str, list[T]]:
    """Run the systems in rotation, so that load affects all alike. The first round warms up."""
    rounds = [{name: run() for name, run in systems.items()} for _ in range(1 + runs)]
    return {name: [figures[name] for figures in rounds[1:]] for name in systems}


def of_runs(
    what: str, unit: str, runs: list[float], baseline: Finding | None = None, **target: float
) -> Finding:
    """The runs' median, as a multiple of any baseline's. The target applies to that multiple."""
    spread = f" ({rounded(min(runs))} to {rounded(max(runs))})" if runs[1:] else ""
    if baseline is None:
        return Finding(what, median(runs), unit, spread.strip())
    detail = f"{rounded(median(runs))} {unit}{spread} against {baseline.measured}"
    return Finding(what, median(runs) / baseline.figure, "x", detail, **target)


def high_water_mb() -> float:
    """This process's peak memory. `ru_maxrss` would count the parent's, which a child inherits."""
    status = Path("/proc/self/status").read_text().partition("VmHWM:")[2]
    return int(status.split()[0]) * 1024 / 1e6
