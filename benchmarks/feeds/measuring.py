"""Runs contenders in turn, and states what was found."""

import time
from collections.abc import Callable, Mapping
from statistics import median
from typing import NamedTuple, TypeVar

from benchmarks.findings import Finding, rounded

T = TypeVar("T")


class Pass(NamedTuple):
    """What one consumer saw. The times are `time.monotonic`, which a host's processes share."""

    first: float
    last: float
    rows: int
    checksum: int


class Tally:
    def __init__(self) -> None:
        self._first: float | None = None
        self._rows = self._checksum = 0

    def add(self, rows: int, checksum: int) -> None:
        self._first = self._first or time.monotonic()
        self._rows += rows
        self._checksum += int(checksum)

    def end(self) -> Pass:
        now = time.monotonic()
        return Pass(self._first or now, now, self._rows, self._checksum)


class Timing(NamedTuple):
    rate: float
    first_ms: float


def timed(consume: Callable[[], list[Pass]], rows: int, checksum: int) -> Timing:
    """The first batch counts when every consumer has one."""
    started = time.monotonic()
    firsts, lasts, counts, checksums = zip(*consume(), strict=True)
    if (sum(counts), sum(checksums)) != (rows, checksum):
        raise AssertionError(f"{sum(counts):,} rows arrived of {rows:,}, or their contents differ")
    return Timing(rows / (max(lasts) - started), 1000 * (max(firsts) - started))


def interleaved(contenders: Mapping[str, Callable[[], T]], runs: int) -> dict[str, list[T]]:
    """The contenders take turns, and so share the machine's slow spells. One turn warms up."""
    turns = [{name: run() for name, run in contenders.items()} for _ in range(1 + runs)]
    return {name: [turn[name] for turn in turns[1:]] for name in contenders}


def of_runs(
    what: str, unit: str, runs: list[float], baseline: Finding | None = None, **target: float
) -> Finding:
    """Their median, as a multiple of the baseline's where there is one. The target is for that."""
    spread = f" ({rounded(min(runs))} to {rounded(max(runs))})" if runs[1:] else ""
    if baseline is None:
        return Finding(what, median(runs), unit, spread.strip())
    detail = f"{rounded(median(runs))} {unit}{spread} against {baseline.measured}"
    return Finding(what, median(runs) / baseline.figure, "x", detail, **target)
