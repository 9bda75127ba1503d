"""Takes a snapshot of the ledger. It shares objects with the ledger, so encode it at once."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tqasync.controller.books.blobs import Entry, Usage
from tqasync.controller.books.groups import Group
from tqasync.controller.books.ledger import Ledger
from tqasync.controller.books.partition import Partition
from tqasync.controller.books.table import Slots, Table
from tqasync.controller.books.task import Task
from tqasync.controller.keeping import snapshot

SamplerOf = Callable[[Task], snapshot.SavedSampler | None]


def save(ledger: Ledger, sampler_of: SamplerOf) -> snapshot.Snapshot:
    blobs: defaultdict[Usage, dict[int, Entry]] = defaultdict(dict)
    for number, entry in ledger.blobs.entries():
        blobs[entry.usage][number] = entry
    partitions = [
        _partition(it, blobs.pop(it.usage, {}), sampler_of) for it in ledger.partitions.values()
    ]
    # Only a reader still holds a blob of a deleted partition.
    orphans = [entry.name for entries in blobs.values() for entry in entries.values()]
    return snapshot.Snapshot.of(
        ledger, partitions=partitions, kept_for=ledger.blobs.kept_for, garbage=orphans
    )


def _partition(
    partition: Partition, blobs: dict[int, Entry], sampler_of: SamplerOf
) -> snapshot.SavedPartition:
    table, slots = partition.table, partition.table.live()
    groups = table.values("group", slots)
    return snapshot.SavedPartition.of(
        partition,
        placed=table.placed,
        put=partition.fill.put,
        missed=partition.fill.missed,
        ids=table.ids[slots],
        cells=table.cells.take(slots, axis=0),
        columns=_columns(table, slots, None),
        keys=table.values("key", slots),
        tags=table.values("tags", slots),
        row_groups=groups and _ids(groups),
        groups=_groups(partition, groups or ()),
        blobs=snapshot.SavedBlobs(
            numbers=np.array(list(blobs), np.int64),
            names=[entry.name for entry in blobs.values()],
            counted=np.array([entry.counted for entry in blobs.values()], np.int64),
            extents=np.array([entry.extent for entry in blobs.values()], np.int64),
        ),
        tasks=[_task(task, slots, sampler_of(task)) for task in partition.tasks.values()],
    )


def _columns(table: Table, slots: Slots, task: Task | None) -> dict[str, NDArray[Any]]:
    """The columns of numbers that belong to a task, or to none."""
    columns = {}
    for label, column in table.columns.items():
        owner, name = label if isinstance(label, tuple) else (None, label)
        if owner == (task and task.key) and not column.dtype.hasobject:
            columns[str(name)] = column[slots]
    return columns


def _ids(groups: Iterable[Group | None]) -> list[int]:
    return [group.id if group else 0 for group in groups]


def _groups(partition: Partition, of_rows: Iterable[Group | None]) -> snapshot.SavedGroups:
    groups = partition.groups
    every = {*of_rows, *groups.running.values(), *groups.sized.values()}
    every.update(groups.filling, groups.waiting, groups.started)
    for task in partition.tasks.values():
        every.update(group for step in task.steps.values() for group in step.groups or ())
    return snapshot.SavedGroups.of(
        groups,
        all=sorted(filter(None, every), key=lambda group: group.id),
        running=list(groups.running),
        sized=_ids(groups.sized.values()),
        filling=sorted(_ids(groups.filling)),
        waiting=sorted(_ids(groups.waiting)),
        started=sorted(_ids(groups.started)),
        dropped=list(groups.dropped),
        hollow=list(groups.hollow),
    )


def _task(task: Task, slots: Slots, sampler: snapshot.SavedSampler | None) -> snapshot.SavedTask:
    attendance = task.attendance
    return snapshot.SavedTask.of(
        task,
        dropped=dict(task.dropped),
        dropped_earlier=dict(task.dropped_earlier),
        numbers={lane: (it.next, it.undone) for lane, it in task.numbers.items()},
        columns=_columns(task.table, slots, task),
        steps=[
            snapshot.SavedStep.of(step, groups=step.groups and _ids(step.groups))
            for step in task.steps.values()
        ],
        attendees=[
            snapshot.SavedAttendee.of(
                it,
                leases={id: lease.pending for id, lease in it.leases.items() if id in task.steps},
                present=it.stream in attendance.present,
            )
            for it in attendance.everyone()
        ],
        closed=attendance.closed,
        progress=dict(task.progress),
        sampler=sampler,
    )
