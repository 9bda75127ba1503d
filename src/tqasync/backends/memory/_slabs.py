"""Counts the live bytes of each slab, frees the empty slabs, and finds the sparsest."""

import time
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from tqasync.backends.memory._heap import PageHeap
from tqasync.backends.memory._pages import round_to_pages

_BINS = 8


@dataclass(slots=True, eq=False)
class Slab:
    """A range that is filled with small blobs from its start, until it is closed.

    The bytes of a dead blob are not reused before the whole slab is freed.
    """

    start: int
    size: int
    filled: int = 0
    live: int = 0
    is_open: bool = True
    bin: int | None = None


class SlabTable:
    """The slabs of one arena. Closed ones are binned by the eighths of them that are live."""

    def __init__(self, heap: PageHeap, on_sparse: Callable[[], None]) -> None:
        self._heap = heap
        self._on_sparse = on_sparse
        self._starts: list[int] = []  # in order
        self._slabs: dict[int, Slab] = {}
        # With the time at which each entered. Compacting a slab that is nearly full gains too
        # little, so those have no bin.
        self._bins: list[OrderedDict[Slab, float]] = [OrderedDict() for _ in range(_BINS - 1)]
        self.dead_bytes = 0
        """The bytes of closed slabs that hold no live blob."""

    def open(self, least: int, wanted: int) -> Slab:
        slab = Slab(*self._heap.allocate(least, wanted))
        insort(self._starts, slab.start)
        self._slabs[slab.start] = slab
        return slab

    def close(self, slab: Slab) -> None:
        """Free the pages that a slab has not filled."""
        size = round_to_pages(slab.filled)
        if size < slab.size:
            self._heap.free(slab.start + size, slab.size - size)
        slab.size, slab.is_open = size, False
        self.dead_bytes += size - slab.live
        self.remove_bytes(slab, 0)

    def at(self, offset: int) -> Slab | None:
        """The slab in which this offset lies."""
        if index := bisect_right(self._starts, offset):
            slab = self._slabs[self._starts[index - 1]]
            if offset < slab.start + slab.size:
                return slab
        return None

    def remove_bytes(self, slab: Slab, nbytes: int) -> None:
        """Count some of a slab's bytes as dead, and bin it anew, or free it if it is empty."""
        slab.live -= nbytes
        if slab.is_open:
            return
        self.dead_bytes += nbytes
        if not slab.live:
            self.unbin(slab)
            del self._starts[bisect_left(self._starts, slab.start)], self._slabs[slab.start]
            self.dead_bytes -= slab.size
            if slab.size:
                self._heap.free(slab.start, slab.size)
        elif (eighths := slab.live * _BINS // slab.size) != slab.bin and eighths < _BINS - 1:
            self.unbin(slab)
            slab.bin, self._bins[eighths][slab] = eighths, time.monotonic()
            self._on_sparse()

    def unbin(self, slab: Slab) -> None:
        """Offer a slab for compaction no more, until its next `remove_bytes`."""
        if slab.bin is not None:
            del self._bins[slab.bin][slab]
            slab.bin = None

    def sparsest(self) -> Slab | None:
        return next((slab for slabs in self._bins for slab in slabs), None)

    def mostly_dead_since(self, cutoff: float) -> Slab | None:
        """A slab that is over half dead, and has been in its bin since this time."""
        for slabs in self._bins[: _BINS // 2]:
            if (slab := next(iter(slabs), None)) and slabs[slab] <= cutoff:
                return slab
        return None
