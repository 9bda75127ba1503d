"""The ledger's record of a partition's latest dropped rows, which `keep_dropped` asks for.

A row is recorded when a task first drops it. While the table still has the row, the record holds
only the reason. When the row leaves, the record takes a copy of its cells and metadata.

Copies count in `Usage.dropped` and not in `Usage.held`, so no write ever waits for them.
`writes/trimming.py` forgets the oldest when a write has taken their room.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import Final, Self, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.state.blobs import BlobRefCounts, Usage
from tqasync._controller.state.cells import Entries
from tqasync._controller.state.table import Slots, Table
from tqasync.protocols import Ids

Cell: TypeAlias = tuple[int, int, int, int]

_RECORD, _COPY, _CELL = 300, 600, 200  # estimated bytes of bookkeeping

_MOST_BYTES_PER_CHARACTER: Final = 4


class RowCopy(Struct, frozen=True, array_like=True, gc=False):
    """What a table holds of one row. Snapshots store it."""

    row_metadata: wire.RowMetadata
    cells: dict[str, Cell]  # of the fields that it has

    @property
    def blobs(self) -> list[int]:
        """The blob number of each cell."""
        return [cell[wire.BLOB] for cell in self.cells.values()]

    @property
    def metadata_bytes(self) -> int:
        return wire.metadata_bytes(
            [*(self.row_metadata.keys or ()), *(self.row_metadata.tags or ())]
        )


class DroppedRow(Struct, frozen=True, array_like=True, gc=False):
    """The record of one dropped row. Snapshots store it."""

    id: int
    drop: wire.DropInfo
    epoch: int = 0  # of the task that dropped it
    copy: RowCopy | None = None  # None while the table has the row

    def renumbered(self, numbers: Mapping[int, int]) -> Self:
        """The record, with its cells' blobs under these new numbers."""
        if self.copy is None:
            return self
        cells = {name: (numbers[cell[0]], *cell[1:]) for name, cell in self.copy.cells.items()}
        return replace(self, copy=replace(self.copy, cells=cells))

    @property
    def bookkeeping(self) -> int:
        error = self.drop.error or ""
        text = len(error) * (1 if error.isascii() else _MOST_BYTES_PER_CHARACTER)
        return _RECORD + text + (_COPY + _CELL * len(self.copy.cells) if self.copy else 0)


class DroppedRows(OrderedDict[int, DroppedRow]):
    """One partition's records by row id, in the order of their drops. Change it by its methods."""

    def __init__(self, blobs: BlobRefCounts, usage: Usage, bookkeeping: Usage) -> None:
        super().__init__()
        self._blobs = blobs
        self._usage = usage
        self._bookkeeping = bookkeeping
        self.trimmed = 0
        """How many have given way to writes since a `find` last warned of that. Not durable."""

    # Changing

    def note(self, ids: Ids, drop: wire.DropInfo, epoch: int, limit: int) -> None:
        """Record rows that the table has, and forget the oldest beyond `limit`.

        A row keeps its first drop, from which the others follow, unless only this has an error.
        """
        for id in ids[-limit:].tolist():
            known = self.get(id)
            if known is None or (drop.error and not known.drop.error):
                self.store(DroppedRow(id, drop, epoch))
        self.forget(list(islice(self, max(len(self) - limit, 0))))

    def add_copies(self, ids: Ids, copies: list[RowCopy]) -> None:
        """Give recorded rows their copies, just before they leave the table."""
        for id, copy in zip(ids.tolist(), copies, strict=True):
            self.store(replace(self[id], copy=copy))

    def name_groups(self, keys: Mapping[int, wire.GroupKey]) -> None:
        """Give late rows their groups' keys, which the table never had."""
        for id, key in keys.items():
            if (row := self.get(id)) and row.copy:
                row_metadata = replace(row.copy.row_metadata, groups=[key])
                self.store(replace(row, copy=replace(row.copy, row_metadata=row_metadata)))

    def store(self, row: DroppedRow) -> None:
        """Add a record, or replace that of the same row in its place."""
        self._count(row, 1)
        if old := self.get(row.id):
            self._count(old, -1)
        self[row.id] = row

    def forget(self, ids: Iterable[int]) -> None:
        """Remove the records of those of these rows that have one."""
        for id in ids:
            if row := self.pop(id, None):
                self._count(row, -1)

    def forget_all(self) -> None:
        self.forget(list(self))
        self.trimmed = 0

    def take_back(self, task: wire.TaskKey) -> None:
        """Forget a task's drops of rows that the table still has, since it will get them again."""
        own = (row for row in self.values() if (row.drop.task, row.epoch) == task[1:])
        self.forget([row.id for row in own if row.copy is None])

    def _count(self, row: DroppedRow, sign: int) -> None:
        self._bookkeeping.hold_dropped(sign * row.bookkeeping)
        if row.copy:
            self._usage.hold_dropped(sign * row.copy.metadata_bytes)
            change = self._blobs.retain_dropped if sign > 0 else self._blobs.release_dropped
            change(row.copy.blobs)

    # Choosing rows to forget

    def oldest_taking(self, nbytes: int) -> list[int]:
        """The ids of the oldest copies that together free so much capacity, or of all copies."""
        chosen, released = [], Counter[int]()
        for row in self.values():
            if nbytes <= 0:
                break
            if row.copy:
                chosen.append(row.id)
                nbytes -= row.copy.metadata_bytes
                for number in row.copy.blobs:
                    released[number] += 1
                    nbytes -= self._blobs.bytes_freed_by(number, released[number])
        return chosen

    def oldest_taking_bookkeeping(self, nbytes: int) -> list[int]:
        """The ids of the oldest records that together free so much bookkeeping, or of all."""
        chosen = []
        for row in self.values():
            if nbytes <= 0:
                break
            chosen.append(row.id)
            nbytes -= row.bookkeeping
        return chosen

    def using(self, blobs: Collection[int]) -> list[int]:
        """The ids of the copies that have a cell in one of these blobs."""
        numbers = set(blobs)
        return [id for id, row in self.items() if row.copy and numbers.intersection(row.copy.blobs)]


def copy_rows(table: Table, slots: Slots, row_metadata: wire.RowMetadata) -> list[RowCopy]:
    """Copy these rows of a table, which have this metadata."""
    names, entries = list(table.fields), table.cells.entries(slots)
    cells: list[dict[str, Cell]] = [{} for _ in slots]
    for row, field, cell in zip(*(part.tolist() for part in entries), strict=True):
        cells[row][names[field]] = tuple(cell)
    return [RowCopy(row_metadata.between(at, at + 1), own) for at, own in enumerate(cells)]


def table_of(copies: Sequence[RowCopy], like: Table) -> Table:
    """A table in which to look up the cells, keys and tags of copies, given in id order."""
    table, row_metadata = Table(), metadata_of(copies)
    table.add_fields(like.fields)
    table.optional = like.optional
    table.append(0, (), np.zeros((len(copies), 0, wire.CELL_WORDS), np.uint32))
    slots = table.live()
    table.ids[slots] = wire.unpack_ids(row_metadata.ids)
    entries = Entries(
        np.repeat(slots, [len(copy.cells) for copy in copies]),
        np.array([like.fields[name] for copy in copies for name in copy.cells], np.uint32),
        np.array([cell for copy in copies for cell in copy.cells.values()], np.uint32),
    )
    table.cells.write_sparse(slots, entries)
    table.column("key", object)[slots] = row_metadata.keys
    table.column("tags", object)[slots] = row_metadata.tags
    return table


def metadata_of(copies: Sequence[RowCopy]) -> wire.RowMetadata:
    parts = [copy.row_metadata for copy in copies]
    return wire.RowMetadata.joined(parts, 0, 1) if parts else wire.RowMetadata(b"")
