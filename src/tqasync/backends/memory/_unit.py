"""A storage unit's memory management: allocating, pinning and freeing blobs in its arena."""

import fcntl
import os
import secrets
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from struct import Struct

from tqasync._sizes import show_size
from tqasync.backends.memory._arena import END, HEADER, LARGE, SLAB, Arena, BlobAddress, footprint
from tqasync.backends.memory._pages import PAGE
from tqasync.errors import DataLost, Full

_HOLE_PROBES = 8
_MAX_IDLE = 16 << 20

_FLOCK = Struct("hhqqi4x")  # the kind, whence, a start, a length and a pid
_LOCK_PROBES = 16


class Allocator:
    """Allocates ranges of an arena, reusing freed ones first because their pages are resident.

    Free ranges merge with their neighbours and are binned by size, so every call is O(1).
    """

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

    def allocate(self, least: int, wanted: int) -> tuple[int, int] | None:
        """The start and size of a range of `wanted` bytes, or of fewer down to `least`."""
        start = self._find_hole(wanted)
        room = self._size - self._top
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
        bins = self._bins[size.bit_length() :]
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


def lock_blob(descriptor: int, offset: int) -> None:
    """Take the read lock by which a reader pins the blob at this offset. See `Pins`."""
    fcntl.fcntl(
        descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0)
    )


def _is_locked(descriptor: int, offset: int) -> bool:
    query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
    kind: int = _FLOCK.unpack(fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, query))[0]
    return kind != fcntl.F_UNLCK


class Pins:
    """Keeps the ranges of viewed blobs from being reused, up to `limit` bytes of them.

    A reader locks the first byte of a blob through a file description of its own, and maps the blob
    through the same one. The kernel drops such a lock with the last mapping in any process. So a
    view needs no connection, no finalizer and no notice of a fork, and a killed reader pins
    nothing.
    """

    def __init__(self, descriptor: int | None, allocator: Allocator, limit: int) -> None:
        self._descriptor = descriptor
        self._allocator = allocator
        self._room = limit
        self._ranges: OrderedDict[int, tuple[int, int]] = OrderedDict()  # by the blob's offset
        self._freed: set[int] = set()
        self.freed_bytes = 0
        """The bytes of blobs that are deleted, and that only views keep."""

    def add(self, offset: int, start: int, size: int) -> bool:
        """Pin a blob that a reader has locked. False if that would exceed the limit."""
        self.sweep()
        if offset not in self._ranges:
            if size > self._room:
                return False
            self._ranges[offset] = start, size
            self._room -= size
        return True

    def free(self, offset: int, start: int, size: int) -> None:
        """Return a deleted blob's range to the allocator, once no view of it is left."""
        if offset in self._ranges:
            self._freed.add(offset)
            self.freed_bytes += size
            self._unpin_if_unlocked(offset)
        else:
            self._allocator.free(start, size)

    def sweep(self) -> None:
        """Check a few pins, round-robin, for released locks: nothing reports a lock's end."""
        for _ in range(min(_LOCK_PROBES, len(self._ranges))):
            self._unpin_if_unlocked(next(iter(self._ranges)))

    def _unpin_if_unlocked(self, offset: int) -> None:
        assert self._descriptor is not None
        if _is_locked(self._descriptor, offset):
            self._ranges.move_to_end(offset)
            return
        start, size = self._ranges.pop(offset)
        self._room += size
        if offset in self._freed:
            self._freed.remove(offset)
            self.freed_bytes -= size
            self._allocator.free(start, size)


class UnitState:
    """The blobs and slabs in one unit's arena, and who wrote each.

    It refuses to exceed its capacity, unless a writer that has nowhere else asks to overcommit.
    """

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
        self._by_writer: dict[str, set[int]] = {}
        self._slabs: dict[int, tuple[int, str]] = {}  # of those in use: start -> size, writer

    @property
    def room(self) -> int:
        """The bytes of the capacity that are free."""
        return (self._capacity - self._allocator.used + self._pins.freed_bytes) // HEADER * HEADER

    def allocate(self, size: int, writer: str, *, overcommit: bool = True) -> BlobAddress:
        """Reserve a range for one blob outside any slab, and write its header."""
        if not overcommit and footprint(size) > self.room:
            raise unit_full(footprint(size))
        start, _ = self._allocate_range(_range_size(size), _range_size(size), overcommit=True)
        offset = start
        if size > LARGE:  # so that views can join the blobs of one write
            offset += -(start + HEADER) % PAGE
            self._starts[offset] = start
        self._stamp += 1
        self.arena.set_header(offset, self._stamp, size)
        self._index(offset, writer)
        return BlobAddress(self.id, offset, self._stamp)

    def set_writer(self, address: BlobAddress, writer: str) -> None:
        """Count a blob as this writer's from now on."""
        if self.arena.holds(address):
            self._unindex(address.offset)
            self._index(address.offset, writer)

    def allocate_slab(
        self, size: int, writer: str, *, overcommit: bool = True
    ) -> tuple[int, int, int]:
        """Reserve a slab that fits a blob of this size. Returns its start, size and first stamp."""
        least = footprint(size) + HEADER
        # The idle slabs of a few clients must not be what fills a small unit.
        usual = min(max(SLAB, footprint(self._capacity // 1024)), 4 * SLAB)
        wanted = usual if overcommit else min(usual, footprint(self._capacity // 16), self.room)
        start, size = self._allocate_range(least, max(least, wanted), overcommit)
        self._slabs[start] = size, writer
        self.arena.set_header(start, 0, END)
        first, self._stamp = self._stamp + 1, self._stamp + size // HEADER
        return start, size, first

    def release_slab(self, start: int) -> None:
        """Index a slab's blobs and free the rest. Its writer must never touch it again."""
        size, writer = self._slabs.pop(start)
        unused = start
        for offset, stamp, taken in self._slab_blobs(start, size):
            if stamp:
                self._index(offset, writer)
            else:
                self._allocator.free(offset, taken)
            unused = offset + taken
        self._allocator.free(unused, start + size - unused)

    def _slab_blobs(self, start: int, size: int) -> Iterator[tuple[int, int, int]]:
        """The offset, stamp and footprint of each blob in a slab."""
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
                self.free(BlobAddress.parse(name))

    def free(self, address: BlobAddress) -> None:
        """Free a blob. An address that is unknown or already freed is ignored."""
        # A name that was never given out could match a word of some payload.
        given = address.unit == self.id and self._first_stamp < address.stamp <= self._stamp
        if not given or not self.arena.holds(address):
            return
        _, size = self.arena.header(address.offset)
        self.arena.set_header(address.offset, 0, size)
        # A blob that is not indexed lies in a slab in use, and is freed when that is released.
        if address.offset in self._blobs:
            self._unindex(address.offset)
            if (start := self._starts.pop(address.offset, None)) is None:
                self._allocator.free(address.offset, footprint(size))
            else:
                self._pins.free(address.offset, start, _range_size(size))

    def pin(self, address: BlobAddress) -> bool:
        """Keep a large blob's bytes for as long as a reader views it. False if that is refused."""
        if address.offset not in self._starts or not self.arena.holds(address):
            return False
        _, size = self.arena.header(address.offset)
        return self._pins.add(address.offset, self._starts[address.offset], _range_size(size))

    def names(self, writer: str | None) -> list[str]:
        """The names of one writer's blobs, or of all blobs."""
        offsets = list(self._blobs if writer is None else self._by_writer.get(writer, ()))
        for start, (size, slab_writer) in self._slabs.items():
            if writer in (None, slab_writer):
                offsets += [offset for offset, stamp, _ in self._slab_blobs(start, size) if stamp]
        return [
            str(BlobAddress(self.id, offset, self.arena.header(offset)[0])) for offset in offsets
        ]

    def close(self) -> None:
        if self.descriptor is not None:
            os.close(self.descriptor)
        del self.arena

    def _index(self, offset: int, writer: str) -> None:
        self._blobs[offset] = writer
        self._by_writer.setdefault(writer, set()).add(offset)

    def _unindex(self, offset: int) -> None:
        writer = self._blobs.pop(offset)
        self._by_writer[writer].remove(offset)
        if not self._by_writer[writer]:
            del self._by_writer[writer]

    def _allocate_range(self, least: int, wanted: int, overcommit: bool) -> tuple[int, int]:
        self._pins.sweep()
        taken = (
            self._allocator.allocate(least, wanted) if overcommit or least <= self.room else None
        )
        if taken is None:
            raise unit_full(least)
        return taken


def _range_size(size: int) -> int:
    """The bytes to allocate for a blob, with padding so that a large one can start on a page."""
    return footprint(size) + (PAGE if size > LARGE else 0)


def unit_full(size: int) -> Full:
    return Full(f"the storage unit has no room for {show_size(size)}: raise its `capacity`")
