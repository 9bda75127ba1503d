"""A storage unit's memory management: allocating, moving, pinning and freeing its blobs.

A large blob has pages of its own, and small ones share slabs. Beyond what blobs need, two kinds of
memory are resident: the dead bytes of slabs, and dirty pages. Both are *spare*, and both are
reclaimed: a slab by moving its live blobs away, and pages by releasing them.

    when                                 what is reclaimed
    an allocation finds too much spare   more than its own size, so that the total cannot grow
    `RETENTION` seconds after a free     dirty pages, and slabs that are over half dead
"""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from tqasync._sizes import show_size
from tqasync.backends.memory._arena import (
    END,
    HEADER,
    LARGE,
    SLAB,
    Arena,
    BlobAddress,
    blob_missing,
    footprint,
    slice_of,
)
from tqasync.backends.memory._heap import PageHeap
from tqasync.backends.memory._pages import HUGE_PAGE, PAGE, round_to_pages
from tqasync.backends.memory._pins import Pins
from tqasync.backends.memory._slabs import Slab, SlabTable
from tqasync.errors import DataLost, Full
from tqasync.protocols import Span

RETENTION = 10.0
"""The seconds for which free memory stays resident, since a fresh page is slow to fill."""

NO_WRITER = ""
"""The writer of a blob that is still being uploaded, which must stay where it is."""

_MIN_SLAB = 64 << 10
_MIN_SPARE = 1 << 20
_IDLE_LOCK_PROBES = 256


class UnitState:
    """The blobs and slabs in one unit's arena, and who wrote each.

    It refuses to exceed its capacity, unless a writer that has nowhere else asks to overcommit.
    Either way only the sum of the blobs decides, and never where they lie.

    A blob's *name* is its first address. A moved blob keeps its name.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Twice the capacity may be committed. The rest is for slabs and for puts that wait.
        self._limit = 4 * capacity + (1 << 30)
        self._stored = 0  # the footprints of the blobs, and the slabs that writers hold
        self.id = secrets.token_hex(4)
        self._reclaimable = asyncio.Event()
        self._heap = PageHeap(self._limit, on_free=self._reclaimable.set)
        self.descriptor, self.memfd_error = self._heap.descriptor, self._heap.memfd_error
        self._slabs = SlabTable(self._heap, on_sparse=self._reclaimable.set)
        self._pins = Pins(self._heap, capacity)
        self._stamp = self._first_stamp = secrets.randbits(62) + 1
        self._blobs: dict[int, str] = {}  # offset -> writer
        self._by_writer: defaultdict[str, set[int]] = defaultdict(set)
        self._lent: dict[int, tuple[Slab, int, str]] = {}  # start -> slab, usable size, writer
        # Moved blobs have outlived their neighbours. Among new ones they would have to move again.
        self._own_slabs: dict[bool, Slab] = {}  # by whether it takes moved blobs
        self._moved_to: dict[BlobAddress, int] = {}  # name -> offset
        self._moved_from: dict[int, BlobAddress] = {}
        self.compactions = 0

    @property
    def arena(self) -> Arena:
        return self._heap.arena

    @property
    def room(self) -> int:
        """The bytes of the capacity that are free."""
        return (self._capacity - self._stored) // HEADER * HEADER

    # Allocating

    def allocate(self, size: int, writer: str, *, overcommit: bool = True) -> BlobAddress:
        """Reserve a range for one blob, and write its header."""
        self._check_room(footprint(size), overcommit)
        if size > LARGE:
            nbytes = PAGE + size
            self._compact_for(nbytes)
            # The bytes start on a page, so that views can join the blobs of one write.
            offset = self._heap.allocate(nbytes, nbytes)[0] + PAGE - HEADER
        else:
            self._compact_for(nbytes := footprint(size))
            offset = self._append(nbytes, is_move=False)
        self._release_for(nbytes)
        self._stored += footprint(size)
        self._stamp += 1
        self.arena.set_header(offset, self._stamp, size)
        self._index(offset, writer)
        return BlobAddress(self.id, offset, self._stamp)

    def first_frame_to_collapse(self, address: BlobAddress) -> int:
        """The frame from which a new blob's writer should use huge pages, up to the blob's end."""
        stop = address.offset + self.arena.header(address.offset)[1]
        if stop - address.offset < 2 * HUGE_PAGE:
            return stop // HUGE_PAGE
        return self._heap.claim_frames(address.offset, stop)

    def set_writer(self, address: BlobAddress, writer: str) -> None:
        """Count an uploaded blob as this writer's from now on."""
        if self._find(address):
            self._unindex(address.offset)
            self._index(address.offset, writer)
            if slab := self._slabs.at(address.offset):
                self._slabs.remove_bytes(slab, 0)

    def allocate_slab(
        self, size: int, writer: str, *, overcommit: bool = True
    ) -> tuple[int, int, int]:
        """Lend a slab that fits a blob of this size. Returns its start, size and first stamp."""
        least = footprint(size) + HEADER
        self._check_room(least, overcommit)
        wanted = self._slab_size()
        if not overcommit:  # the idle slabs of a few clients must not be what fills a small unit
            wanted = min(wanted, footprint(self._capacity // 16), self.room)
        wanted = max(least, wanted)
        self._compact_for(wanted)
        slab = self._slabs.open(max(least, min(wanted, _MIN_SLAB)), wanted)
        self._release_for(wanted)
        size = min(wanted, slab.size)
        self._lent[slab.start] = slab, size, writer
        self._stored += size
        self.arena.set_header(slab.start, 0, END)
        first, self._stamp = self._stamp + 1, self._stamp + size // HEADER
        return slab.start, size, first

    def release_slab(self, start: int) -> None:
        """Take a slab back and index its blobs. Its writer must never touch it again."""
        slab, size, writer = self._lent.pop(start)
        for offset, stamp, taken in self.arena.chain(start, start + size):
            slab.filled += taken
            if stamp:
                slab.live += taken
                self._index(offset, writer)
        self._stored += slab.live - size
        self._slabs.close(slab)

    def _check_room(self, nbytes: int, overcommit: bool) -> None:
        self._pins.sweep()
        if nbytes > (self._limit - self._stored if overcommit else self.room):
            raise unit_full(nbytes)

    def _slab_size(self) -> int:
        """The size for a new slab, such that all open slabs are a small part of the capacity."""
        usual = min(max(SLAB, self._capacity // 1024), 4 * SLAB)
        share = self._capacity // 16 // (len(self._lent) + 1)
        return round_to_pages(max(_MIN_SLAB, min(usual, share)))

    def _append(self, nbytes: int, *, is_move: bool) -> int:
        """Reserve bytes in a slab that the unit fills itself, and return their offset."""
        slab = self._own_slabs.get(is_move)
        if slab and not slab.live:
            slab.filled = 0
        if slab is None or slab.filled + nbytes > slab.size:
            full, least = slab, max(nbytes, _MIN_SLAB)
            slab = self._slabs.open(least, max(least, self._slab_size()))
            self._own_slabs[is_move] = slab
            if full:
                self._slabs.close(full)
        slab.filled += nbytes
        slab.live += nbytes
        return slab.start + slab.filled - nbytes

    # Finding and freeing

    def _find(self, name: BlobAddress) -> BlobAddress | None:
        """The address of a live blob. It reads no free page, which would become resident."""
        if self._moved_to and (offset := self._moved_to.get(name)) is not None:
            return BlobAddress(self.id, offset, self.arena.header(offset)[0])
        # A name that was never given out could match a word of some payload.
        unit, offset, stamp = name
        if unit != self.id or not self._first_stamp < stamp <= self._stamp:
            return None
        in_use = offset in self._blobs or self._slabs.at(offset)
        return name if in_use and self._heap.arena.holds(name) else None

    def holds(self, name: BlobAddress) -> bool:
        return self._find(name) is not None

    def payload(self, name: BlobAddress) -> memoryview:
        """A blob's bytes, in place. Those of a small blob are valid only until the next `await`."""
        if (address := self._find(name)) is None:
            raise blob_missing(name)
        return self.arena.payload(address)

    def locate(self, name: BlobAddress) -> BlobAddress:
        """The address of a blob that a reader has looked for, or its name if it is gone."""
        address = self._find(name)
        if address != name:
            self._heap.release_again(name.offset)
        return address or name

    def delete(self, names: Iterable[str]) -> None:
        for name in names:
            try:
                address = BlobAddress.parse(name)
            except DataLost:
                continue
            self.free(address)

    def free(self, name: BlobAddress) -> None:
        """Free a blob. A name that is unknown or already freed is ignored."""
        if (address := self._find(name)) is None:
            return
        offset = address.offset
        size = self._heap.arena.erase_stamp(offset)
        if offset not in self._blobs:  # it lies in a lent slab, whose blobs are not yet counted
            return
        self._unindex(offset)
        self._stored -= (taken := footprint(size))
        if offset in self._moved_from:
            del self._moved_to[self._moved_from.pop(offset)]
        if slab := self._slabs.at(offset):
            self._slabs.remove_bytes(slab, taken)
        else:
            self._pins.free(offset, *_pages_of(offset, size))
            self._reclaimable.set()

    def pin(self, name: BlobAddress) -> bool:
        """Keep a large blob's bytes for as long as a reader views it. False if that is refused."""
        if self._find(name) != name or self._slabs.at(name.offset):
            return False
        _, size = self.arena.header(name.offset)
        return self._pins.add(name.offset, *_pages_of(name.offset, size))

    def names(self, writer: str | None) -> list[str]:
        """The names of one writer's blobs, or of all blobs."""
        arena, moved = self.arena, self._moved_from
        offsets = list(self._blobs if writer is None else self._by_writer.get(writer, ()))
        for start, (_, size, slab_writer) in self._lent.items():
            if writer in (None, slab_writer):
                offsets += [
                    offset for offset, stamp, _ in arena.chain(start, start + size) if stamp
                ]
        return [
            str(moved.get(offset) or BlobAddress(self.id, offset, arena.header(offset)[0]))
            for offset in offsets
        ]

    def close(self) -> None:
        self._heap.close()

    def _index(self, offset: int, writer: str) -> None:
        self._blobs[offset] = writer
        self._by_writer[writer].add(offset)

    def _unindex(self, offset: int) -> str:
        writer = self._blobs.pop(offset)
        self._by_writer[writer].remove(offset)
        if not self._by_writer[writer]:
            del self._by_writer[writer]
        return writer

    # Reclaiming

    def _spare_allowed(self, coming: int = 0) -> int:
        """How much memory may be spare, once this many more bytes are in use.

        The sum is 7/4 of the capacity. That leaves some for headers and open slabs, within twice
        the capacity. An overdrawn unit still gets some spare, so that compaction stays cheap.
        """
        in_use = self._heap.used - self._slabs.dead_bytes + coming
        return max(self._capacity * 7 // 4 - in_use, self._capacity // 2, _MIN_SPARE)

    def _compact_for(self, nbytes: int) -> None:
        """Before an allocation: compact, if dead bytes leave too little of the spare for reuse."""
        slabs = self._slabs
        allowed = self._spare_allowed(nbytes) - self._capacity // 8
        goal = max(allowed, slabs.dead_bytes - 2 * nbytes)
        while slabs.dead_bytes > goal and (slab := slabs.sparsest()):
            self._compact(slab)

    def _release_for(self, nbytes: int) -> None:
        """After an allocation: release pages, if too much is spare."""
        excess = self._slabs.dead_bytes + self._heap.dirty_bytes - self._spare_allowed()
        self._heap.release(min(excess, 2 * max(nbytes, 4 * SLAB)))

    def _compact(self, slab: Slab) -> None:
        """Move a slab's live blobs away, which frees it unless an upload is filling one."""
        self.compactions += 1
        for offset, stamp, taken in self.arena.chain(slab.start, slab.start + slab.filled):
            if stamp and self._blobs[offset] != NO_WRITER:
                self._move(BlobAddress(self.id, offset, stamp), taken)
                self._slabs.remove_bytes(slab, taken)
        self._slabs.unbin(slab)

    def _move(self, old: BlobAddress, nbytes: int) -> None:
        arena, offset = self.arena, self._append(nbytes, is_move=True)
        _, size = arena.header(old.offset)
        arena.bytes[offset : offset + nbytes] = arena.bytes[old.offset : old.offset + nbytes]
        # With its old stamp, a blob that came back to an address would hide that it had been away.
        self._stamp += 1
        arena.set_header(offset, self._stamp, size)
        arena.erase_stamp(old.offset)
        self._index(offset, self._unindex(old.offset))
        name = self._moved_from.pop(old.offset, old)
        self._moved_to[name], self._moved_from[offset] = offset, name

    def reclaim(self, cutoff: float) -> bool:
        """Reclaim a little of what has been spare since this time. False if nothing is left."""
        if self._heap.release_older_than(cutoff):
            return True
        if slab := self._slabs.mostly_dead_since(cutoff):
            self._compact(slab)
            self._release_for(0)
        return slab is not None

    async def reclaim_forever(self) -> None:
        """Reclaim what stays spare for `RETENTION`. A unit with nothing spare sets no timer."""
        while await self._reclaimable.wait():
            await asyncio.sleep(RETENTION / 5)
            self._pins.sweep(_IDLE_LOCK_PROBES)
            with suppress(Full):  # an arena that cannot grow may have no room for a moved blob
                while self.reclaim(time.monotonic() - RETENTION):  # noqa: ASYNC110
                    await asyncio.sleep(0)
            if not (
                self._heap.dirty_bytes
                or self._pins.keeps_deleted_blobs
                or self._slabs.mostly_dead_since(math.inf)
            ):
                self._reclaimable.clear()


class Download:
    """The bytes of some spans, to be sent one by one while the unit goes on with other work.

    Making one raises `DataLost` unless every span is there.
    """

    def __init__(self, unit: UnitState, spans: Sequence[Span]) -> None:
        self._unit, self._spans, self._compactions = unit, spans, unit.compactions
        self._names = {blob: BlobAddress.parse(blob) for blob in {blob for blob, _, _ in spans}}
        payloads = {blob: unit.payload(name) for blob, name in self._names.items()}
        self._parts = [slice_of(payloads[blob], blob, offset, size) for blob, offset, size in spans]
        self.nbytes = sum(map(len, self._parts))

    def __iter__(self) -> Iterator[memoryview]:
        for (blob, offset, size), part in zip(self._spans, self._parts, strict=True):
            if self._unit.compactions != self._compactions and self._unit.holds(self._names[blob]):
                part = self._unit.payload(self._names[blob])[offset : offset + size]
            yield part

    def joined(self) -> bytearray:
        """A copy of all the bytes. The unit must have done no other work since this was made."""
        return bytearray().join(self._parts)

    def is_intact(self) -> bool:
        """Whether no blob has been freed meanwhile, after which its bytes may have changed."""
        return all(map(self._unit.holds, self._names.values()))


def _pages_of(offset: int, size: int) -> tuple[int, int]:
    """The start and size of a large blob's range."""
    return offset + HEADER - PAGE, PAGE + round_to_pages(size)


def unit_full(size: int) -> Full:
    return Full(f"the storage unit has no room for {show_size(size)}: raise its `capacity`")
