"""The layout of a unit's memory, which the unit and the clients on its host all map.

A blob is a header of two 64-bit words, its stamp and its size, followed by its bytes. A stamp is
never used twice, and is zeroed before the blob's range is reused. A reader that finds the stamp in
place *after* copying has therefore copied that blob and no other.

A slab is a range in which one client writes small blobs end to end, with no request. Their
headers form a chain, which a size of `END` closes. The unit may move a small blob out of a slab
that is mostly dead. The copy has a new stamp, and only the unit knows its address.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Self

from tqasync._hosting import MappedSpans
from tqasync.backends.memory._pages import HUGE_PAGE, map_aligned
from tqasync.errors import DataLost
from tqasync.protocols import VIEW_THRESHOLD, Span

HEADER = 16
END = 2**64 - 1
SLAB = 1 << 20
LARGE = VIEW_THRESHOLD
"""A blob over this lies in no slab and starts on a page, so that views can map it."""


def footprint(size: int) -> int:
    """The bytes that a blob takes up, such that the next header is aligned."""
    return HEADER + -(-size // HEADER) * HEADER


class BlobAddress(NamedTuple):
    """A parsed blob name: the unit, the header's offset in its arena, and the stamp."""

    unit: str
    offset: int
    stamp: int

    @classmethod
    def parse(cls, name: str) -> Self:
        try:
            unit, offset, stamp = name.split("-")
            return tuple.__new__(cls, (unit, int(offset, 16), int(stamp, 16)))  # twice as fast
        except ValueError:
            raise blob_missing(name) from None

    def __str__(self) -> str:
        return f"{self.unit}-{self.offset:x}-{self.stamp:x}"


def blob_missing(name: object) -> DataLost:
    return DataLost(f"blob {name} is no longer in memory")


class Arena:
    """A unit's memory, as mapped into this process.

    The mapping is never closed by hand: it goes with its last memoryview, so none can dangle.
    """

    def __init__(self, mapping: memoryview) -> None:
        self.bytes = mapping
        self.words = self.bytes.cast("Q")

    def remap(self, descriptor: int) -> None:
        """Map the arena's file anew if it has grown. Views of the old mapping stay valid."""
        if os.fstat(descriptor).st_size - HUGE_PAGE > len(self.bytes):
            self.bytes = map_aligned(descriptor)
            self.words = self.bytes.cast("Q")

    def header(self, offset: int) -> tuple[int, int]:
        """The stamp and size of the blob at this offset."""
        return self.words[offset // 8], self.words[offset // 8 + 1]

    def set_header(self, offset: int, stamp: int, size: int) -> None:
        self.words[offset // 8] = stamp
        self.words[offset // 8 + 1] = size

    def erase_stamp(self, offset: int) -> int:
        """Mark the blob at this offset as dead, and return its size."""
        self.words[offset // 8] = 0
        return self.words[offset // 8 + 1]

    def chain(self, start: int, stop: int) -> Iterator[tuple[int, int, int]]:
        """The offset, stamp and footprint of each blob of a slab, dead or alive."""
        offset = start
        while offset < stop:
            stamp, size = self.header(offset)
            if offset + (taken := footprint(size)) > stop:
                return
            yield offset, stamp, taken
            offset += taken

    def holds(self, address: BlobAddress) -> bool:
        """Whether the blob's stamp is still in its header."""
        (_, offset, stamp), words = address, self.words
        word = offset // 8
        return not offset % HEADER and 0 <= word < len(words) - 1 and words[word] == stamp != 0

    def payload(self, address: BlobAddress) -> memoryview:
        if not self.holds(address):
            raise blob_missing(address)
        start = address.offset + HEADER
        return self.bytes[start : start + self.words[start // 8 - 1]]

    def gather(self, unit: str, targets: Iterable[tuple[memoryview, Sequence[Span]]]) -> bool:
        """Fill each target with its spans, end to end, and say whether all were there.

        A batch of rollouts has hundreds of short spans, so this calls nothing for each.
        """
        memory, words = self.bytes, self.words
        payloads: dict[str, memoryview] = {}
        stamps = []
        for target, spans in targets:
            at = 0
            for blob, offset, size in spans:
                if (payload := payloads.get(blob)) is None:
                    holder, header, stamp = address = BlobAddress.parse(blob)
                    if holder != unit or not self.holds(address):
                        return False
                    stamps.append((header // 8, stamp))
                    start = header + HEADER
                    payload = payloads[blob] = memory[start : start + words[header // 8 + 1]]
                if offset + size > len(payload):
                    return False
                target[at : (at := at + size)] = payload[offset : offset + size]
        return all(words[word] == stamp for word, stamp in stamps)

    def map_spans(self, unit: str, spans: Sequence[Span]) -> MappedSpans | None:
        """The spans in place, or None unless all their blobs are at their addresses here."""
        try:
            addresses = {blob: BlobAddress.parse(blob) for blob, _, _ in spans}
            if any(address.unit != unit for address in addresses.values()):
                return None
            payloads = {blob: self.payload(address) for blob, address in addresses.items()}
            parts = [slice_of(payloads[blob], blob, offset, size) for blob, offset, size in spans]
        except DataLost:
            return None
        return MappedSpans(parts, lambda: all(map(self.holds, addresses.values())))

    def check(self, addresses: Iterable[BlobAddress]) -> None:
        """Raise `DataLost` unless all these blobs are still there."""
        for address in addresses:
            if not self.holds(address):
                raise blob_missing(address)


class LentSlab:
    """A slab that a writer fills from its start. The default one has no room."""

    __slots__ = ("_unit", "room", "size", "stamp", "start")

    def __init__(self, unit: str, start: int = 0, size: int = 0, stamp: int = 0) -> None:
        self._unit = unit
        self.start = start
        self.size = self.room = size
        self.stamp = stamp
        """That of the next blob."""

    def reserve(self, size: int) -> str | None:
        """Take the next range for a blob of this size, and return its name. None if none fits."""
        room, stamp, taken = self.room, self.stamp, footprint(size)
        if taken + HEADER > room:
            return None
        self.room, self.stamp = room - taken, stamp + 1
        return f"{self._unit}-{self.start + self.size - room:x}-{stamp:x}"

    def append(self, arena: Arena, buffers: Sequence[memoryview], size: int) -> str | None:
        """`reserve` a blob, and write it."""
        end = self.start + self.size
        offset, stamp = end - self.room, self.stamp
        if name := self.reserve(size):
            memory, words, at = arena.bytes, arena.words, offset + HEADER
            for buffer in buffers:
                memory[at : (at := at + len(buffer))] = buffer
            # In this order the chain is whole at whatever instant the process is killed.
            word, next_word = offset // 8, (end - self.room) // 8
            words[next_word], words[next_word + 1] = 0, END
            words[word], words[word + 1] = stamp, size
        return name


def slice_of(payload: memoryview, blob: str, offset: int, size: int) -> memoryview:
    """A range of a blob's payload. Raises `DataLost` if the blob is too short."""
    part = payload[offset : offset + size]
    if len(part) != size:
        raise DataLost(f"blob {blob} ends before byte {offset + size}")
    return part
