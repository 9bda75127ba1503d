"""Takes a snapshot of the ledger, to be encoded once.

What grows with the number of rows or blobs is copied as plain memory, and stands in the snapshot as
a `Deferred`, so that the work for each row waits for the encoder. The methods that return `Any`
give one in place of the declared type. The rest is shared with the ledger, so pass the snapshot to
`encode` or `encode_in_pieces` at once.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqasync._controller.persistence import snapshot
from tqasync._controller.persistence.dropped import save_dropped
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state import Ledger, MemberRecord, Partition, Step, Task
from tqasync._controller.state.blobs import BlobRecord, BlobRefCounts, Usage
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.incremental_work import slices
from tqasync._controller.state.table import Table
from tqasync._controller.state.task_counters import save_counters
from tqasync._formats.encoding import Deferred, encode_in_pieces

_PIECE = 1 << 16


class RowsCopy:
    """A table's rows at one moment. Take every column that is wanted before the table changes."""

    def __init__(self, table: Table) -> None:
        self._alive = table.alive[: table.end].copy()
        self._rows = table.rows
        # A table never changes the id in a slot: it moves its rows to new arrays.
        self.ids: Any = Deferred.array(table.ids.dtype, (table.rows,), self._parts(table.ids))

    def array(self, column: NDArray[Any]) -> Any:
        shape = (self._rows, *column.shape[1:])
        return Deferred.array(column.dtype, shape, self._parts(column[: len(self._alive)].copy()))

    def items(
        self, column: NDArray[Any] | None, convert: Callable[[Iterable[Any]], list[Any]] = list
    ) -> Any:
        if column is None:
            return None
        parts = self._drain(column[: len(self._alive)].copy())
        return Deferred.items(self._rows, map(convert, parts))

    def _parts(self, column: NDArray[Any]) -> Iterator[NDArray[Any]]:
        for part in slices(len(self._alive)):
            yield column[part].compress(self._alive[part], axis=0)

    def _drain(self, objects: NDArray[Any]) -> Iterator[list[Any]]:
        """Yield the live objects and free them, a slice at a time: a million take too long."""
        for part in slices(len(objects)):
            yield objects[part][self._alive[part]].tolist()
            objects[part] = None


class BlobsCopy:
    """The blobs' records at one moment, grouped by partition while they are encoded."""

    def __init__(self, blobs: BlobRefCounts) -> None:
        self.entries = blobs.by_number()
        self.numbers: defaultdict[Usage, list[int]] = defaultdict(list)
        """Each partition's blobs. It is complete once any `Deferred` has been encoded."""

        self._sorting = self._sort()

    def of(self, usage: Usage) -> Any:
        """The `SavedBlobs` of the partition that has this usage."""

        def pieces() -> Iterator[bytes]:
            numbers = self.numbers[usage]
            saved = snapshot.SavedBlobs(
                numbers=np.array(numbers, np.int64),
                names=self._names(numbers),
                counted=self._sizes(numbers, lambda entry: entry.counted),
                extents=self._sizes(numbers, lambda entry: entry.extent),
                generations=self._sizes(numbers, lambda entry: entry.generation),
            )
            yield from encode_in_pieces(saved)

        return Deferred(chain(self._sorting, pieces()))

    def names_outside(self, usages: set[Usage]) -> Any:
        """The names of the blobs that count against none of these usages."""

        def pieces() -> Iterator[bytes]:
            others = (numbers for usage, numbers in self.numbers.items() if usage not in usages)
            yield from self._names([number for part in others for number in part]).pieces

        return Deferred(chain(self._sorting, pieces()))

    def parts(self, numbers: list[int]) -> Iterator[list[BlobRecord]]:
        for part in slices(len(numbers)):
            yield [entry for number in numbers[part] if (entry := self.entries[number])]

    def _names(self, numbers: list[int]) -> Any:
        names = ([entry.name for entry in part] for part in self.parts(numbers))
        return Deferred.items(len(numbers), names)

    def _sizes(self, numbers: list[int], size: Callable[[BlobRecord], int]) -> Any:
        parts = (np.fromiter(map(size, part), np.int64) for part in self.parts(numbers))
        return Deferred.array(np.dtype(np.int64), (len(numbers),), parts)

    def _sort(self) -> Iterator[bytes]:
        """Fill `numbers`, and yield an empty piece wherever the encoder may pause."""
        for part in slices(len(self.entries)):
            for number, entry in enumerate(self.entries[part], part.start):
                if entry:
                    self.numbers[entry.usage].append(number)
            yield b""


def save(ledger: Ledger, blobs: BlobsCopy, schedulers: Schedulers) -> snapshot.Snapshot:
    partitions = ledger.partitions.values()
    return snapshot.Snapshot.of(
        ledger,
        partitions=[_save_partition(partition, blobs, schedulers) for partition in partitions],
        kept_for=ledger.blobs.kept_for,
        fences=dict(ledger.fences),
        forgotten_fence=ledger.fences.forgotten,
        # Only a reader still holds a blob of a deleted partition.
        garbage=blobs.names_outside({partition.usage for partition in partitions}),
    )


def _save_partition(
    partition: Partition, blobs: BlobsCopy, schedulers: Schedulers
) -> snapshot.SavedPartition:
    table, rows = partition.table, RowsCopy(partition.table)
    groups = table.columns.get("group")
    by_task = {each.task: each for each in schedulers.in_partition(partition.name)}
    return snapshot.SavedPartition.of(
        partition,
        placed=table.placed,
        put=partition.coverage.put,
        missed=partition.coverage.missed,
        ids=rows.ids,
        cells=rows.array(table.cells.dense),
        sparse=_save_sparse_cells(table),
        columns=_save_columns(table, rows, None),
        keys=rows.items(table.columns.get("key")),
        tags=rows.items(table.columns.get("tags")),
        row_groups=rows.items(groups, _group_ids),
        groups=_save_groups(partition, () if groups is None else groups[: table.end].tolist()),
        blobs=blobs.of(partition.usage),
        dropped=save_dropped(partition),
        tasks=[_save_task(by_task[task], rows) for task in partition.tasks.values()],
    )


def _save_sparse_cells(table: Table) -> snapshot.SavedSparseCells | None:
    names = [name for name in table.fields if name not in table.cells.dense_columns]
    if not names:
        return None
    rows, fields, cells = table.cells.sparse_entries(table.live())
    return snapshot.SavedSparseCells(
        names=names, rows=_in_slices(rows), fields=_in_slices(fields), cells=_in_slices(cells)
    )


def _in_slices(array: NDArray[Any]) -> Any:
    return Deferred.array(array.dtype, array.shape, (array[part] for part in slices(len(array))))


def _save_columns(table: Table, rows: RowsCopy, task: Task | None) -> dict[str, Any]:
    """The columns of numbers that belong to a task, or to none."""
    columns = {}
    for label, column in table.columns.items():
        owner, name = label if isinstance(label, tuple) else (None, label)
        if owner == (task and task.key) and not column.dtype.hasobject:
            columns[str(name)] = rows.array(column)
    return columns


def _in_pieces(data: bytes) -> Any:
    pieces = (data[at : at + _PIECE] for at in range(0, len(data), _PIECE))
    return Deferred.binary(len(data), pieces)


def _group_ids(groups: Iterable[GroupRecord | None]) -> list[int]:
    return [group.id if group else 0 for group in groups]


def _save_groups(
    partition: Partition, of_rows: Iterable[GroupRecord | None]
) -> snapshot.SavedGroups:
    groups = partition.groups
    every = {*of_rows, *groups.running.values(), *groups.sized.values()}
    every.update(groups.filling, groups.waiting, groups.started, groups.with_prompt.values())
    for task in partition.tasks.values():
        every.update(group for step in task.steps.values() for group in step.groups or ())
    return snapshot.SavedGroups.of(
        groups,
        all=sorted(filter(None, every), key=lambda group: group.id),
        running=list(groups.running),
        sized=_group_ids(groups.sized.values()),
        filling=sorted(_group_ids(groups.filling)),
        waiting=sorted(_group_ids(groups.waiting)),
        started=sorted(_group_ids(groups.started)),
        dropped=list(groups.dropped),
        emptied=list(groups.emptied),
    )


def _save_sampler(scheduler: TaskScheduler) -> snapshot.SavedSampler | None:
    if (readiness := scheduler.readiness) is None:
        return None
    state = None if readiness.clears else readiness.sampler.save()
    return snapshot.SavedSampler(readiness.fields, state and _in_pieces(state))


def _save_task(scheduler: TaskScheduler, rows: RowsCopy) -> snapshot.SavedTask:
    task = scheduler.task
    return snapshot.SavedTask.of(
        task,
        **save_counters(task),
        columns=_save_columns(task.table, rows, task),
        steps=[_save_step(step) for step in task.steps.values()],
        members=[_save_member(task, record) for record in task.all_member_records()],
        sampler=_save_sampler(scheduler),
    )


def _save_step(step: Step) -> snapshot.SavedStep:
    return snapshot.SavedStep.of(step, groups=step.groups and _group_ids(step.groups))


def _save_member(task: Task, record: MemberRecord) -> snapshot.SavedMember:
    leases = {id: lease.pending for id, lease in record.leases.items() if id in task.steps}
    present = record.stream in task.member_records
    waiting = {id: record.leases[id].waiting for id in leases if record.leases[id].waiting}
    return snapshot.SavedMember.of(record, leases=leases, present=present, waiting=waiting)
