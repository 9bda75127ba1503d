"""Queues long work as generators, so that it runs in slices between other requests."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Final, TypeAlias

SlicedWork: TypeAlias = Iterator[None]
"""A generator that yields after each slice of its work."""

SLICE: Final = 2048
"""Rows. A slice takes about as long as a few small requests."""

CLEARING: Final = "the controller is still letting go of rows that were cleared"
"""Why a request waits for the ledger's pending work."""

_AT_ONCE = 4  # slices


def slices(length: int) -> Iterator[slice]:
    return (slice(start, min(start + SLICE, length)) for start in range(0, length, SLICE))


class IncrementalWork(deque[SlicedWork]):
    """A queue of sliced work. It is not journaled, and need not outlive its process."""

    def start(self, work: SlicedWork) -> None:
        """Run the first few slices now, and queue the rest, if any."""
        if _run_slices(work, _AT_ONCE):
            self.append(work)

    def run_slice(self) -> None:
        """Run one slice of the oldest work."""
        if self and not _run_slices(self[0], 1):
            self.popleft()


def _run_slices(work: SlicedWork, count: int) -> bool:
    """Run up to `count` slices, and return whether there were that many."""
    return len(list(islice(work, count))) == count
