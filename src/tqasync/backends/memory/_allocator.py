"""Finds a place for each range in an arena's address space."""

from itertools import islice

_HOLE_PROBES = 8
_MAX_IDLE = 16 << 20


class Allocator:
    """Allocates ranges of an arena, reusing freed ones first because their pages are resident.

    Free ranges merge with their neighbours and are binned by size, so every call is O(1).
    """

    def __init__(self, size: int) -> None:
        self.size = size
        """The size of the arena, which may be raised."""

        self._top = 0  # everything from here on is free
        self._idle = 0  # bytes in holes below the top
        self._starts_by_end: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        self._bins: list[dict[int, None]] = [{} for _ in range(64)]

    @property
    def used(self) -> int:
        return self._top - self._idle

    def allocate(self, least: int, wanted: int) -> tuple[int, int] | None:
        """The start and size of a range of `wanted` bytes, or of fewer down to `least`."""
        start = self._find_hole(wanted)
        room = self.size - self._top
        if start is None and (room < wanted or self._idle > max(_MAX_IDLE, self._top // 4)):
            # Rows that stay would otherwise each keep a slab's worth of holes idle.
            start = self._find_hole(least, largest=True)
        if start is None:
            if room < least:
                return None
            start, self._top = self._top, self._top + min(wanted, room)
            return start, self._top - start
        size = self._remove_hole(start)
        if size > wanted:
            self._add_hole(start + wanted, size - wanted)
        return start, min(size, wanted)

    def free(self, start: int, size: int) -> None:
        if start + size in self._sizes:
            size += self._remove_hole(start + size)
        if (before := self._starts_by_end.get(start)) is not None:
            start, size = before, size + self._remove_hole(before)
        if start + size == self._top:
            self._top = start
        elif size:
            self._add_hole(start, size)

    def _find_hole(self, size: int, *, largest: bool = False) -> int | None:
        bins = self._bins[size.bit_length() : self._idle.bit_length() + 1]
        for holes in reversed(bins) if largest else bins:
            for start in islice(reversed(holes), _HOLE_PROBES):
                if self._sizes[start] >= size:
                    return start
        return None

    def _add_hole(self, start: int, size: int) -> None:
        self._sizes[start] = size
        self._starts_by_end[start + size] = start
        self._bins[size.bit_length()][start] = None
        self._idle += size

    def _remove_hole(self, start: int) -> int:
        size = self._sizes.pop(start)
        del self._starts_by_end[start + size], self._bins[size.bit_length()][start]
        self._idle -= size
        return size
