"""A storage unit's books: which ranges of its arena hold which blobs. No I/O."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress

from tqasync._sizes import show_size
from tqasync.backends.memory._allocator import Allocator
from tqasync.backends.memory._arena import END, HEADER, LARGE, SLAB, Arena, BlobAddress, footprint
from tqasync.backends.memory._pages import PAGE
from tqasync.backends.memory._pins import Pins
from tqasync.errors import DataLost, Full


class UnitState:
    """It refuses to go beyond its capacity, unless a writer has nowhere else and overdraws."""

    def __init__(self, capacity: int) -> None:
        # Twice the capacity may be in use, and views may keep it once more. The rest absorbs
        # holes, slabs and waiting puts, and costs nothing while untouched.
        size = footprint(4 * capacity + (1 << 30))
        self._capacity = capacity
        self.id = secrets.token_hex(4)
        self.arena, self.descriptor = Arena.create(size)
        self._allocator = Allocator(size)
        self._pins = Pins(self.descriptor, self._allocator, capacity)
        self._stamp = self._first_stamp = secrets.randbits(62) + 1
        self._blobs: dict[int, str] = {}  # offset -> writer
        self._starts: dict[int, int] = {}  # of the ranges of large blobs, by offset
        self._written: dict[str, set[int]] = {}
        self._slabs: dict[int, tuple[int, str]] = {}  # of those lent: start -> size, writer

    @property
    def room(self) -> int:
        return (self._capacity - self._allocator.used + self._pins.idle) // HEADER * HEADER

    def allocate(self, size: int, writer: str, *, overdraw: bool = True) -> BlobAddress:
        if not overdraw and footprint(size) > self.room:
            raise no_room(footprint(size))
        start, _ = self._take(_extent(size), _extent(size), overdraw=True)
        offset = start
        if size > LARGE:  # so that views can join the blobs of one write
            offset += -(start + HEADER) % PAGE
            self._starts[offset] = start
        self._stamp += 1
        self.arena.set_header(offset, self._stamp, size)
        self._record(offset, writer)
        return BlobAddress(self.id, offset, self._stamp)

    def credit(self, place: BlobAddress, writer: str) -> None:
        """Count a blob as this writer's from now on."""
        if self.arena.holds(place):
            self._strike(place.offset)
            self._record(place.offset, writer)

    def lend_slab(self, size: int, writer: str, *, overdraw: bool = True) -> tuple[int, int, int]:
        """A slab with room for a blob of this size: its start, its size and its first stamp."""
        least = footprint(size) + HEADER
        # The idle slabs of a few clients must not be what fills a small unit.
        usual = min(max(SLAB, footprint(self._capacity // 1024)), 4 * SLAB)
        wanted = usual if overdraw else min(usual, footprint(self._capacity // 16), self.room)
        start, size = self._take(least, max(least, wanted), overdraw)
        self._slabs[start] = size, writer
        self.arena.set_header(start, 0, END)
        first, self._stamp = self._stamp + 1, self._stamp + size // HEADER
        return start, size, first

    def take_back_slab(self, start: int) -> None:
        """The writer will certainly not touch this slab again. Its blobs now stand alone."""
        size, writer = self._slabs.pop(start)
        unused = start
        for offset, stamp, taken in self._chain(start, size):
            if stamp:
                self._record(offset, writer)
            else:
                self._allocator.give(offset, taken)
            unused = offset + taken
        self._allocator.give(unused, start + size - unused)

    def _chain(self, start: int, size: int) -> Iterator[tuple[int, int, int]]:
        """The offset, stamp and footprint of each blob that was laid in a slab."""
        offset, end = start, start + size
        while offset < end:
            stamp, length = self.arena.header(offset)
            if offset + footprint(length) > end:
                return
            yield offset, stamp, footprint(length)
            offset += footprint(length)

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            with suppress(DataLost):
                self.free(BlobAddress.of(name))

    def free(self, place: BlobAddress) -> None:
        # A name that was never given out could match a word of some payload.
        given = place.unit == self.id and self._first_stamp < place.stamp <= self._stamp
        if not given or not self.arena.holds(place):
            return
        _, size = self.arena.header(place.offset)
        self.arena.set_header(place.offset, 0, size)
        # A blob that is not on record lies in a lent slab, and is freed when that comes back.
        if place.offset in self._blobs:
            self._strike(place.offset)
            if (start := self._starts.pop(place.offset, None)) is None:
                self._allocator.give(place.offset, footprint(size))
            else:
                self._pins.give(place.offset, start, _extent(size))

    def pin(self, place: BlobAddress) -> bool:
        """Whether a reader may view this blob. If so, its bytes stay for as long as the view."""
        if place.offset not in self._starts or not self.arena.holds(place):
            return False
        _, size = self.arena.header(place.offset)
        return self._pins.add(place.offset, self._starts[place.offset], _extent(size))

    def names(self, writer: str | None) -> list[str]:
        offsets = list(self._blobs if writer is None else self._written.get(writer, ()))
        for start, (size, borrower) in self._slabs.items():
            if writer in (None, borrower):
                offsets += [offset for offset, stamp, _ in self._chain(start, size) if stamp]
        return [
            str(BlobAddress(self.id, offset, self.arena.header(offset)[0])) for offset in offsets
        ]

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        del self.arena

    def _record(self, offset: int, writer: str) -> None:
        self._blobs[offset] = writer
        self._written.setdefault(writer, set()).add(offset)

    def _strike(self, offset: int) -> None:
        writer = self._blobs.pop(offset)
        self._written[writer].remove(offset)
        if not self._written[writer]:
            del self._written[writer]

    def _take(self, least: int, wanted: int, overdraw: bool) -> tuple[int, int]:
        self._pins.sweep()
        taken = self._allocator.take(least, wanted) if overdraw or least <= self.room else None
        if taken is None:
            raise no_room(least)
        return taken


def _extent(size: int) -> int:
    return footprint(size) + (PAGE if size > LARGE else 0)


def no_room(size: int) -> Full:
    return Full(f"the storage unit has no room for {show_size(size)}: raise its `capacity`")
