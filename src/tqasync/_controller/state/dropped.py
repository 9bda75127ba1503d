"""The ledger's record of a partition's latest dropped rows, which `keep_dropped` asks for.

A row is recorded when a task first drops it. While the partition's table still has the row, the
record holds only the reason. When the row leaves, the record takes a copy of its cells and
metadata. The records are rows of a `Table` of their own, whose ids count the drops.

Copies count in `Usage.dropped` and not in `Usage.held`, so no write ever waits for them.
`writes/trimming.py` forgets the oldest when a write has taken their room.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count, repeat
from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tqasync import _wire as wire
from tqasync._controller.state.blobs import BlobRefCounts, Usage
from tqasync._controller.state.incremental_work import SlicedWork, slices
from tqasync._controller.state.table import Slots, Table
from tqasync.protocols import Ids

METADATA: Final[dict[str, DTypeLike]] = {
    "key": object, "tags": object, "group key": object, "version": np.int64, "group id": object,
}  # fmt: skip
"""The columns of a copy. It names its group, whose record it must not keep alive."""

_RECORD_COLUMNS: Final[dict[str, DTypeLike]] = {
    "row": np.int64,  # its id in the partition
    "drop": object,
    "epoch": np.int64,  # of the task that dropped it
    "copied": bool,
    "bookkeeping": np.int64,
}

_RECORD, _COPY, _CELL = 240, 160, 40  # estimated bytes of bookkeeping

_MOST_BYTES_PER_CHARACTER: Final = 4
_FIRST_SCAN: Final = 64  # slots


class DroppedRows:
    """One partition's records, in the order of their drops."""

    def __init__(self, blobs: BlobRefCounts, usage: Usage, bookkeeping: Usage) -> None:
        self._blobs = blobs
        self._usage = usage
        self._bookkeeping = bookkeeping
        self._records = Table()
        self._numbers: dict[int, int] = {}  # a row's id -> the id of its record
        self.trimmed = 0
        """How many have given way to writes since a `find` last warned of that. Not durable."""

    # Reading

    def __len__(self) -> int:
        return len(self._numbers)

    def ids(self) -> Ids:
        return self._column("row")[self._records.live()]

    def unknown(self, ids: Iterable[int]) -> list[int]:
        """Those of these rows that have no record."""
        return [id for id in ids if id not in self._numbers]

    def drops(self, ids: Ids) -> list[wire.DropInfo]:
        return self._records.values("drop", self._slots_of(ids.tolist())) or []

    def gather(self, ids: Ids, live: Table) -> Table:
        """Copy distinct rows to a new table, in this order. Each is in `live` or has a copy."""
        table, (slots, is_live) = blank_table(len(ids), live), live.search(ids)
        table.ids[: len(ids)] = ids
        _copy_rows(live, slots[is_live], table, is_live.nonzero()[0])
        copies = self._slots_of(ids[~is_live].tolist())
        _copy_rows(self._records, copies, table, (~is_live).nonzero()[0])
        return table

    def records(self) -> Table:
        """A copy of the table of records, without holes, and with the ids of their rows."""
        slots = self._records.live()
        table = blank_table(len(slots), self._records)
        _copy_rows(self._records, slots, table, table.live())
        table.ids[: len(slots)] = self._column("row")[slots]
        for name in ("drop", "epoch", "copied"):
            table.column(name, _RECORD_COLUMNS[name])[: len(slots)] = self._column(name)[slots]
        return table

    # Changing

    def note(self, ids: Ids, drop: wire.DropInfo, epoch: int, limit: int) -> None:
        """Record rows that the partition has, and forget the oldest beyond `limit`.

        A row keeps its first drop, from which the others follow, unless only this has an error.
        """
        latest = dict.fromkeys(ids[-limit:].tolist())
        if drop.error and len(known := self._slots_of(latest)):
            without_error = [not first.error for first in self._column("drop")[known]]
            self._set_drops(known[without_error], drop, epoch, _record_bytes(drop))
        new = self.unknown(latest)
        if (excess := len(self) + len(new) - limit) > 0:
            self._forget(self._oldest(excess, lambda slots: np.ones(len(slots), np.int64)))
        self._set_drops(self._append(new), drop, epoch, _record_bytes(drop))

    def load(self, ids: list[int], drops: list[wire.DropInfo], epochs: list[int]) -> None:
        """Record the rows of a snapshot, as yet without copies."""
        self._set_drops(self._append(ids), drops, epochs, list(map(_record_bytes, drops)))

    def add_copies(self, source: Table, slots: Slots) -> None:
        """Give those of these rows that have a record their copies, just before they leave."""
        ids = source.ids[slots].tolist()
        if self._numbers.keys().isdisjoint(ids):
            return
        slots = slots[np.fromiter(map(self._numbers.__contains__, ids), bool)]
        records, own = self._records, self._slots_of(ids)
        if len(records.fields) < len(source.fields):
            records.add_fields(source.fields)
        _copy_rows(source, slots, records, own)
        self._column("copied")[own] = True
        rows, _, cells = source.cells.entries(slots)
        sizes = _COPY + _CELL * np.bincount(rows, minlength=len(slots))
        self._column("bookkeeping")[own] += sizes
        self._bookkeeping.hold_dropped(int(sizes.sum()))
        self._usage.hold_dropped(_metadata_bytes(records, own))
        self._blobs.retain_dropped(cells[:, wire.BLOB])

    def name_groups(self, keys: Mapping[int, wire.GroupKey]) -> None:
        """Give late rows their groups' keys, which the partition's table never had."""
        if known := {id: key for id, key in keys.items() if id in self._numbers}:
            column = self._records.column("group key", object)
            column[self._slots_of(known)] = np.fromiter(known.values(), object)

    def forget(self, ids: Iterable[int]) -> None:
        """Remove the records of those of these distinct rows that have one."""
        self._forget(self._slots_of(ids))

    def take_back(self, task: wire.TaskKey) -> None:
        """Forget a task's drops of rows that the partition still has, since it gets them again."""
        slots = self._records.live()
        slots = slots[~self._column("copied")[slots] & (self._column("epoch")[slots] == task[2])]
        self._forget(slots[[drop.task == task[1] for drop in self._column("drop")[slots]]])

    def clear(self, ids: Ids) -> SlicedWork:
        """Remove the records of these rows. They take room until the returned work ends."""
        if not self:
            return iter(())
        slots, records = self._slots_of(dict.fromkeys(ids.tolist())), self._records
        old = records.without_sparse_cells()
        self._blobs.release_dropped(records.cells.sparse_entries(slots).cells[:, wire.BLOB])
        self._unlist(slots)
        return self._release_in_slices(old, slots)

    def empty(self) -> SlicedWork:
        """Remove every record. They take room until the returned work ends."""
        old, self._records = self._records, Table()
        self._numbers, self.trimmed = {}, 0
        return self._release_in_slices(old, old.live())

    def _column(self, name: str) -> NDArray[Any]:
        return self._records.column(name, _RECORD_COLUMNS[name])

    def _slots_of(self, ids: Iterable[int]) -> Slots:
        """The slots of the records of those of these rows that have one."""
        numbers = np.fromiter(map(self._numbers.get, ids, repeat(-1)), np.int64)
        return self._records.ids[: self._records.end].searchsorted(numbers[numbers >= 0])

    def _append(self, ids: list[int]) -> Slots:
        records = self._records
        if ids:
            self._numbers.update(zip(ids, count(records.placed)))
            records.append(records.placed, (), _no_cells(len(ids)))
        slots = np.arange(records.end - len(ids), records.end)
        self._column("row")[slots] = ids
        return slots

    def _set_drops(
        self,
        slots: Slots,
        drops: wire.DropInfo | list[wire.DropInfo],
        epochs: int | list[int],
        sizes: int | list[int],
    ) -> None:
        """Give records that have no copy their drops: one each, or all the same."""
        bookkeeping = self._column("bookkeeping")
        before = bookkeeping[slots]
        self._column("drop")[slots], self._column("epoch")[slots] = drops, epochs
        bookkeeping[slots] = sizes
        self._bookkeeping.hold_dropped(int((bookkeeping[slots] - before).sum()))

    def _forget(self, slots: Slots) -> None:
        if len(slots):
            self._release(self._records, slots)
            self._unlist(slots)

    def _unlist(self, slots: Slots) -> None:
        """Take records out of the table and its index, but free nothing of theirs."""
        for id in self._column("row")[slots].tolist():
            del self._numbers[id]
        self._records.remove(slots)

    def _release(self, records: Table, slots: Slots) -> None:
        """Free the blobs, metadata and bookkeeping of records that leave, or have left."""
        self._blobs.release_dropped(records.cells.blobs(slots))
        self._usage.hold_dropped(-_metadata_bytes(records, slots))
        self._bookkeeping.hold_dropped(-int(records.columns["bookkeeping"][slots].sum()))
        for column in records.columns.values():
            if column.dtype.hasobject:
                column[slots] = None

    def _release_in_slices(self, records: Table, slots: Slots) -> SlicedWork:
        for part in slices(len(slots)):
            self._release(records, slots[part])
            yield

    # Choosing rows to forget

    def oldest_taking(self, nbytes: int) -> list[int]:
        """The ids of the oldest copies that together free so much capacity, or of all copies."""
        records, released = self._records, Counter[int]()

        def freed(slots: Slots) -> Ids:
            sizes = np.zeros(len(slots), np.int64)
            for name in ("key", "tags"):
                if values := records.values(name, slots):
                    sizes += [len(value) if value else 0 for value in values]
            rows, _, cells = records.cells.entries(slots)
            # A blob is freed with the last row that uses it.
            blobs, last, uses = np.unique(
                cells[::-1, wire.BLOB], return_index=True, return_counts=True
            )
            numbers = blobs.tolist()
            released.update(dict(zip(numbers, uses.tolist(), strict=True)))
            by_blob = [self._blobs.bytes_freed_by(number, released[number]) for number in numbers]
            np.add.at(sizes, rows[::-1][last], np.array(by_blob, np.int64))
            return sizes

        return self._ids_at(self._oldest(nbytes, freed, among=self._column("copied")))

    def oldest_taking_bookkeeping(self, nbytes: int) -> list[int]:
        """The ids of the oldest records that together free so much bookkeeping, or of all."""
        return self._ids_at(self._oldest(nbytes, self._column("bookkeeping").take))

    def using(self, blobs: list[int]) -> list[int]:
        """The ids of the copies that have a cell in one of these blobs."""
        slots = self._records.live()
        return self._ids_at(slots[self._records.cells.using(slots, blobs)])

    def _ids_at(self, slots: Slots) -> list[int]:
        return self._records.values("row", slots) or []

    def _oldest(
        self, total: int, sizes_of: Callable[[Slots], Ids], among: NDArray[Any] | None = None
    ) -> Slots:
        """The fewest oldest records whose sizes add up to `total`, or else all.

        `sizes_of` is given the records in order, a few at first. `among` marks those to look at.
        """
        chosen = [np.empty(0, np.intp)]
        for slots in _oldest_first(self._records):
            if total <= 0:
                break
            if len(slots := slots if among is None else slots[among[slots]]):
                sums = sizes_of(slots).cumsum()
                chosen.append(slots[: sums.searchsorted(total) + 1])
                total -= int(sums[-1])
        return np.concatenate(chosen)


def metadata_of(copies: Table, slots: Slots) -> wire.RowMetadata:
    """The metadata of these rows of a table that `gather` or `records` has made."""
    keys, tags, groups, versions, group_ids = (copies.values(name, slots) for name in METADATA)
    ids = copies.ids[slots].tobytes()
    return wire.RowMetadata(ids, keys, tags, groups, versions, group_ids=group_ids)


def _oldest_first(table: Table) -> Iterator[Slots]:
    """Yield a table's live slots in parts that double in size."""
    start, size = table.first(), _FIRST_SCAN
    while start < table.end:
        yield table.alive[start : start + size].nonzero()[0] + start
        start, size = start + size, 2 * size


def _no_cells(rows: int) -> wire.Cells:
    return np.zeros((rows, 0, wire.CELL_WORDS), np.uint32)


def blank_table(rows: int, like: Table) -> Table:
    """A table of so many rows without values, with the fields of another."""
    table = Table()
    table.add_fields(like.fields)
    table.optional = like.optional
    table.append(0, (), _no_cells(rows))
    return table


def _copy_rows(source: Table, slots: Slots, target: Table, target_slots: Slots) -> None:
    """Copy the cells and metadata of live rows, or of copies, to rows that have none."""
    if not len(slots):
        return
    target.cells.copy_from(source.cells, slots, target_slots, target.rows)
    columns = {name: source.columns[name][slots] for name in METADATA if name in source.columns}
    if groups := source.values("group", slots):
        columns["group key"] = np.fromiter((group and group.key for group in groups), object)
        columns["group id"] = np.fromiter((group and group.id for group in groups), object)
    for name, values in columns.items():
        target.column(name, METADATA[name])[target_slots] = values


def _metadata_bytes(table: Table, slots: Slots) -> int:
    return sum(wire.metadata_bytes(table.values(name, slots) or ()) for name in ("key", "tags"))


def _record_bytes(drop: wire.DropInfo) -> int:
    error = drop.error or ""
    return _RECORD + len(error) * (1 if error.isascii() else _MOST_BYTES_PER_CHARACTER)
