"""Counts the references to each blob, and frees a blob for deletion when the last one goes."""

from collections import Counter
from collections.abc import Iterable, Iterator, KeysView
from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from tqasync._wire import BLOB, Cells
from tqasync.protocols import unit_of

_FEW = 4096  # numbers, up to which counting them beats a table as long as the highest


@dataclass(slots=True, eq=False)
class Usage:
    """Bytes that count against a capacity. A partition's also count in the queue's."""

    parent: "Usage | None" = None
    held: int = 0
    reserved: int = 0
    dropped: int = 0
    """What only the records of dropped rows take. It gives way to any write, so is not `held`."""

    unclaimed: int = 0
    """The part of `reserved` that is the `reserve` of groups, and that no put is using yet."""

    @property
    def stored(self) -> int:
        return self.held + self.dropped

    def hold(self, nbytes: int) -> None:
        self.held += nbytes
        if self.parent:
            self.parent.held += nbytes

    def reserve(self, nbytes: int) -> None:
        self.reserved += nbytes
        if self.parent:
            self.parent.reserved += nbytes

    def reserve_unclaimed(self, nbytes: int) -> None:
        self.reserve(nbytes)
        self.unclaimed += nbytes
        if self.parent:
            self.parent.unclaimed += nbytes

    def hold_dropped(self, nbytes: int) -> None:
        self.dropped += nbytes
        if self.parent:
            self.parent.dropped += nbytes


class BlobRecord(Struct, frozen=True, gc=False):
    name: str
    counted: int  # the bytes that count against the capacity
    extent: int  # where the last of those bytes lies
    usage: Usage
    generation: int  # of its partition's schema, which tells the types of its values


class BlobRefCounts:
    """Numbers the live blobs, and counts the cells of rows, steps and readers that use each.

    Numbers are reused and names are not. Number 0 stands for a missing cell.

    Several writes may each bring a part of one blob. It counts for the parts that were committed,
    until its last reference goes, and is not deleted while its writer may name it again.

    The cells of dropped rows are counted apart. A blob that only they use counts as `dropped`.
    """

    def __init__(self) -> None:
        self._entries: list[BlobRecord | None] = [None]
        self._references = [0]
        self._dropped_references: dict[int, int] = {}
        self.only_dropped: set[int] = set()
        """The blobs that count as `dropped`. Pinning one for a reader does not change that."""

        self._vacant: list[int] = []
        self._numbers: dict[str, int] = {}
        self.kept_for: dict[str, str] = {}  # a shared blob -> the session that may name it again
        self.bytes_by_unit: dict[str, int] = {}
        self.has_units = False
        """Whether blobs may lie on several hosts."""

        self.live_units: frozenset[str] | None = None
        """With the memory backend, the units that are alive, and the spill."""

        self.garbage: list[str] = []
        """Blobs that nothing refers to any more, for the driver to delete from storage."""

    @property
    def names(self) -> KeysView[str]:
        return self._numbers.keys()

    def entries(self) -> Iterator[tuple[int, BlobRecord]]:
        return ((number, entry) for number, entry in enumerate(self._entries) if entry)

    def by_number(self) -> list[BlobRecord | None]:
        """A copy of the records, indexed by blob number. Later changes do not affect it."""
        return self._entries[:]

    def live(self) -> NDArray[np.bool_]:
        """For each number, whether a blob has it."""
        live = np.array(self._references, bool)
        live[list(self.only_dropped)] = True
        live[0] = False
        return live

    def record(self, name: str) -> BlobRecord | None:
        return self._entries[self._numbers.get(name, 0)]

    def lost(self) -> list[int]:
        """The numbers of the blobs whose unit is gone."""
        return [number for number, entry in self.entries() if self.is_lost(entry.name)]

    def is_lost(self, name: str) -> bool:
        return self.live_units is not None and unit_of(name) not in self.live_units

    def add(
        self, name: str, nbytes: int, extent: int, generation: int, usage: Usage, references: int
    ) -> int:
        """Register a blob, or a further part of a shared one, and return its number."""
        unit, by_unit = unit_of(name), self.bytes_by_unit
        if nbytes:
            by_unit[unit] = by_unit.get(unit, 0) + nbytes
        number, counted = self._numbers.get(name, 0), nbytes
        if earlier := self._entries[number]:
            if number in self.only_dropped:
                self._count_as_held(number, earlier)
            counted += earlier.counted
            extent, usage = max(earlier.extent, extent), earlier.usage
        elif self._vacant:
            number = self._vacant.pop()
        else:
            number = len(self._entries)
            self._entries.append(None)
            self._references.append(0)
        self._entries[number] = BlobRecord(name, counted, extent, usage, generation)
        self._references[number] += references
        self._numbers[name] = number
        usage.hold(nbytes)
        return number

    def pin(self, cells: Cells) -> None:
        self.retain(cells[..., BLOB])

    def unpin(self, cells: Cells) -> None:
        self.release(cells[..., BLOB])

    def retain(self, numbers: NDArray[Any]) -> None:
        for number, count in _tally(numbers).items():
            self._references[number] += count

    def release(self, numbers: NDArray[Any]) -> None:
        """Drop one reference for each number. A blob with none left becomes garbage."""
        references, entries, by_unit = self._references, self._entries, self.bytes_by_unit
        for number, count in _tally(numbers).items():
            references[number] -= count
            if not references[number] and (entry := entries[number]):
                if number in self._dropped_references:
                    self._count_as_dropped(number, entry)
                    continue
                name, unit = entry.name, unit_of(entry.name)
                entries[number] = None
                self._vacant.append(number)
                del self._numbers[name]
                if name not in self.kept_for:
                    self.garbage.append(name)
                entry.usage.hold(-entry.counted)
                if left := by_unit.pop(unit, 0) - entry.counted:
                    by_unit[unit] = left

    def retain_dropped(self, numbers: NDArray[Any]) -> None:
        """Add a dropped row's reference for each number. Its blob must have another as yet."""
        references = self._dropped_references
        for number, count in _tally(numbers).items():
            references[number] = references.get(number, 0) + count

    def release_dropped(self, numbers: NDArray[Any]) -> None:
        """Drop a dropped row's reference for each number but 0."""
        references, unused = self._dropped_references, []
        for number, count in _tally(numbers[numbers != 0]).items():
            if left := references.pop(number) - count:
                references[number] = left
            elif number in self.only_dropped and (entry := self._entries[number]):
                self._count_as_held(number, entry)
                self._references[number] += 1
                unused.append(number)
        if unused:
            self.release(np.array(unused))

    def bytes_freed_by(self, number: int, references: int) -> int:
        """The `dropped` bytes that a blob gives up if it loses so many dropped rows' references."""
        is_last = number in self.only_dropped and references == self._dropped_references[number]
        return entry.counted if is_last and (entry := self._entries[number]) else 0

    def _count_as_dropped(self, number: int, entry: BlobRecord) -> None:
        if number not in self.only_dropped:
            self.only_dropped.add(number)
            entry.usage.hold(-entry.counted)
            entry.usage.hold_dropped(entry.counted)

    def _count_as_held(self, number: int, entry: BlobRecord) -> None:
        self.only_dropped.remove(number)
        entry.usage.hold_dropped(-entry.counted)
        entry.usage.hold(entry.counted)

    def discard(self, names: Iterable[str]) -> None:
        """Stop keeping these blobs for later writes. Those that no cell uses become garbage."""
        for name in names:
            self.kept_for.pop(name, None)
            if name not in self._numbers:
                self.garbage.append(name)

    def discard_shared_by(self, session: str) -> None:
        self.discard([name for name, writer in self.kept_for.items() if writer == session])

    def in_use(self, name: str) -> bool:
        return name in self._numbers

    def named_in(self, cells: Cells) -> dict[int, str]:
        """The name of each blob that these cells use, by number."""
        numbers = _tally(cells[..., BLOB])
        return {number: entry.name for number in numbers if (entry := self._entries[number])}


def _tally(numbers: NDArray[Any]) -> dict[int, int]:
    """How often each number occurs."""
    data = numbers.tobytes()
    if data == data[: numbers.itemsize] * numbers.size:  # the cells of a step often share a blob
        return {numbers.item(0): numbers.size} if data else {}
    if numbers.size <= _FEW:
        return Counter(numbers.ravel().tolist())
    counts = np.bincount(numbers.ravel())
    found = counts.nonzero()[0]
    return dict(zip(found.tolist(), counts[found].tolist(), strict=True))
