"""Hands out ranges of an arena, reusing freed ones first because their pages are warm."""

from itertools import islice

_PROBES = 8
_WASTE_ALLOWED = 16 << 20


class Allocator:
    """Free ranges merge with their neighbours and are binned by size, so every call is O(1)."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._top = 0  # everything from here on is free
        self._idle = 0  # bytes in holes below the top
        self._starts_by_end: dict[int, int] = {}
        self._sizes: dict[int, int] = {}
        self._bins: list[dict[int, None]] = [{} for _ in range(size.bit_length() + 1)]

    @property
    def used(self) -> int:
        return self._top - self._idle

    def take(self, least: int, wanted: int) -> tuple[int, int] | None:
        """The start and size of a range of `wanted` bytes, or of fewer down to `least`."""
        start = self._find(wanted)
        room = self._size - self._top
        if start is None and (room < wanted or self._idle > max(_WASTE_ALLOWED, self._top // 4)):
            # Rows that stay would otherwise each keep a slab's worth of holes idle.
            start = self._find(least, largest=True)
        if start is None:
            if room < least:
                return None
            start, self._top = self._top, self._top + min(wanted, room)
            return start, self._top - start
        size = self._unlist(start)
        if size > wanted:
            self._list(start + wanted, size - wanted)
        return start, min(size, wanted)

    def give(self, start: int, size: int) -> None:
        if start + size in self._sizes:
            size += self._unlist(start + size)
        if (before := self._starts_by_end.get(start)) is not None:
            start, size = before, size + self._unlist(before)
        if start + size == self._top:
            self._top = start
        elif size:
            self._list(start, size)

    def _find(self, size: int, *, largest: bool = False) -> int | None:
        bins = self._bins[size.bit_length() :]
        for holes in reversed(bins) if largest else bins:
            for start in islice(reversed(holes), _PROBES):
                if self._sizes[start] >= size:
                    return start
        return None

    def _list(self, start: int, size: int) -> None:
        self._sizes[start] = size
        self._starts_by_end[start + size] = start
        self._bins[size.bit_length()][start] = None
        self._idle += size

    def _unlist(self, start: int) -> int:
        size = self._sizes.pop(start)
        del self._starts_by_end[start + size], self._bins[size.bit_length()][start]
        self._idle -= size
        return size
