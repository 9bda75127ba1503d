"""Hands out the pages of a unit's arena, and gives free ones back to the system."""

import os
import time
from bisect import bisect_left, bisect_right, insort
from collections import OrderedDict
from collections.abc import Callable

from tqasync._sizes import show_size
from tqasync.backends.memory import _pages as pages
from tqasync.backends.memory._allocator import Allocator
from tqasync.backends.memory._arena import Arena
from tqasync.backends.memory._pages import HUGE_PAGE, PAGE, round_to_pages
from tqasync.errors import ConfigError, Full

_MAX_RUN = 32 << 20  # releasing more at once would hold up the event loop
_ANONYMOUS_FACTOR = 8  # memory with no file cannot grow, so it starts this much larger


class PageHeap:
    """Allocates ranges of whole pages in a new arena, which grows when no hole is large enough.

    A freed range becomes a *run*. A run is *dirty* while its pages are still resident, which makes
    it quick to reuse. Releasing it gives those pages back to the system.
    """

    def __init__(self, size: int, on_free: Callable[[], None]) -> None:
        size = round_to_pages(size)
        self.descriptor: int | None = None
        self.memfd_error: OSError | None = None
        """Why the arena has no descriptor, by which other processes could map it."""

        try:
            # A memfd has no name to clean up and no mount to outgrow.
            self.descriptor = pages.create_memfd("tqasync", size + HUGE_PAGE)
        except OSError as error:
            self.memfd_error = error
        self.arena = Arena(self._map(size))
        self.dirty_bytes = 0
        self._on_free = on_free
        self._allocator = Allocator(len(self.arena.bytes))
        # A run is known by its end, since allocations take only from the front of one.
        self._ends: list[int] = []  # in order
        self._starts: dict[int, int] = {}
        self._dirty: OrderedDict[int, float] = OrderedDict()  # when each was freed, oldest first
        self._huge_frames: set[int] = set()

    def _map(self, size: int) -> memoryview:
        try:
            if self.descriptor is not None:
                return pages.map_aligned(self.descriptor)
            size *= _ANONYMOUS_FACTOR
            return pages.map_anonymous(size)
        except OSError as error:
            if self.descriptor is not None:
                os.close(self.descriptor)
            raise ConfigError(
                f"the storage unit cannot map {show_size(size)} of address space ({error}): "
                "lower `capacity`, or raise this process's `ulimit -v`"
            ) from None

    @property
    def used(self) -> int:
        return self._allocator.used

    def allocate(self, least: int, wanted: int) -> tuple[int, int]:
        """The start and size of a range of `wanted` bytes, or of fewer down to `least`."""
        least, wanted = round_to_pages(least), round_to_pages(wanted)
        while (taken := self._allocator.allocate(least, wanted)) is None:
            self._grow(wanted)
        start, size = taken
        self._take_runs(start, start + size)
        return taken

    def _grow(self, least: int) -> None:
        size = round_to_pages(self._allocator.size + max(least, self._allocator.size // 2))
        try:
            if self.descriptor is None:
                raise OSError(self.memfd_error)
            os.ftruncate(self.descriptor, size + HUGE_PAGE)
            self.arena.remap(self.descriptor)
        except OSError as error:
            raise Full(
                f"the storage unit's address space cannot grow to {show_size(size)} ({error})"
            ) from None
        self._allocator.size = size

    def _take_runs(self, start: int, stop: int) -> None:
        first = last = bisect_right(self._ends, start)
        while last < len(self._ends) and self._starts[end := self._ends[last]] < stop:
            if end in self._dirty:
                self.dirty_bytes -= min(end, stop) - self._starts[end]
            if end > stop:
                self._starts[end] = stop
                break
            del self._starts[end]
            self._dirty.pop(end, None)
            last += 1
        del self._ends[first:last]

    def free(self, start: int, size: int) -> None:
        self._allocator.free(start, size)
        self.dirty_bytes += size
        for at in range(start, start + size, _MAX_RUN):
            end = min(at + _MAX_RUN, start + size)
            insort(self._ends, end)
            self._starts[end], self._dirty[end] = at, time.monotonic()
        self._on_free()

    def release(self, nbytes: int) -> None:
        """Release at least this many bytes if so many are dirty, the oldest first."""
        while nbytes > 0 and self._dirty:
            nbytes -= self._release_run(next(iter(self._dirty)))

    def release_older_than(self, cutoff: float) -> bool:
        """Release one run that was freed before this time. False if there is none."""
        end = next(iter(self._dirty), None)
        if end is None or self._dirty[end] > cutoff:
            return False
        self._release_run(end)
        return True

    def _release_run(self, end: int) -> int:
        start = self._starts[end]
        pages.release(self.arena.bytes[start:end])
        del self._dirty[end]
        self.dirty_bytes -= end - start
        self._huge_frames.difference_update(range(start // HUGE_PAGE, (end - 1) // HUGE_PAGE + 1))
        return end - start

    def release_again(self, offset: int) -> None:
        """Release the page at this offset, which a read has touched, if it is in a released run."""
        index = bisect_right(self._ends, offset)
        for end in self._ends[index : index + 1]:
            if self._starts[end] <= offset and end not in self._dirty:
                pages.release(self.arena.bytes[offset - offset % PAGE :][:PAGE])

    def claim_frames(self, start: int, stop: int) -> int:
        """The first frame that the writer of this range should collapse into a huge page.

        The writer collapses every frame from there that ends within the range. A collapse makes
        the whole frame resident, so a frame that starts with free pages is left out.
        """
        first, last = start // HUGE_PAGE, stop // HUGE_PAGE
        if bisect_right(self._ends, first * HUGE_PAGE) < bisect_left(self._ends, start + 1):
            first += 1
        while first < last and first in self._huge_frames:
            first += 1
        self._huge_frames.update(range(first, last))
        return first

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        del self.arena
