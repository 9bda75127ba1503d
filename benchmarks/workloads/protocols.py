"""The protocol that a workload implements, and the units of its figures."""

from collections.abc import Iterator
from enum import StrEnum
from typing import Protocol

from benchmarks.limits import Limit
from benchmarks.pair import Pair


class Unit(StrEnum):
    MILLISECONDS = "ms"
    ROWS_PER_SECOND = "rows/s"

    def of(self, seconds: float) -> float:
        """The figure for something that takes this long, or for rows that each do."""
        return 1000 * seconds if self is Unit.MILLISECONDS else 1 / seconds

    def speedup(self, figure: float, baseline: float) -> float:
        """How many times better `figure` is than `baseline`."""
        return baseline / figure if self is Unit.MILLISECONDS else figure / baseline


class Workload(Protocol):
    @property
    def unit(self) -> Unit: ...

    @property
    def limit(self) -> Limit: ...

    def measure(self, pair: Pair, runs: int) -> Iterator[float]:
        """Do one run each time that a figure is asked for, and clean up after the last.

        The first run is a warm-up, and may be shorter. Run n puts the same rows for every system,
        and other rows than any earlier run, so that bytes left in reused memory cannot pass the
        checksum. Making rows is never timed.
        """
