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


class IncrementalWork(dict[str, deque[SlicedWork]]):
    """Queues of sliced work, by partition. They are not journaled.

    The partitions take turns, so one's work waits for no other's to end.
    """

    def start(self, work: SlicedWork, partition: str) -> None:
        """Run the first few slices now, and queue the rest, if any."""
        if _run_slices(work, _AT_ONCE):
            self.append(work, partition)

    def append(self, work: SlicedWork, partition: str = "") -> None:
        self.setdefault(partition, deque()).append(work)

    def run_slice(self) -> None:
        """Run one slice of the oldest work of the partition whose turn it is."""
        if (partition := next(iter(self), None)) is None:
            return
        queue = self[partition] = self.pop(partition)
        if not _run_slices(queue[0], 1):
            queue.popleft()
        if not queue:
            del self[partition]


def _run_slices(work: SlicedWork, count: int) -> bool:
    """Run up to `count` slices, and return whether there were that many."""
    return len(list(islice(work, count))) == count
