"""Takes a snapshot of the ledger, to be encoded once.

What follows the number of rows or blobs stands in it as a `Later`. The rest is shared with the
ledger, so pass it to `encode` or `encode_in_pieces` at once.
"""

from collections.abc import Callable, Iterable

from tqasync.controller.books.groups import Group
from tqasync.controller.books.ledger import Ledger
from tqasync.controller.books.partition import Partition
from tqasync.controller.books.table import Table
from tqasync.controller.books.task import Task
from tqasync.controller.keeping import snapshot
from tqasync.controller.keeping.stills import BlobStill, RowStill
from tqasync.durable.encoding import Later

SamplerOf = Callable[[Task], snapshot.SavedSampler | None]

_PIECE = 1 << 16


def save(ledger: Ledger, blobs: BlobStill, sampler_of: SamplerOf) -> snapshot.Snapshot:
    partitions = ledger.partitions.values()
    return snapshot.Snapshot.of(
        ledger,
        partitions=[_partition(it, blobs, sampler_of) for it in partitions],
        kept_for=ledger.blobs.kept_for,
        # Only a reader still holds a blob of a deleted partition.
        garbage=blobs.names_outside({it.usage for it in partitions}),
    )


def _partition(
    partition: Partition, blobs: BlobStill, sampler_of: SamplerOf
) -> snapshot.SavedPartition:
    table, rows = partition.table, RowStill(partition.table)
    groups = table.columns.get("group")
    return snapshot.SavedPartition.of(
        partition,
        placed=table.placed,
        put=partition.fill.put,
        missed=partition.fill.missed,
        ids=rows.ids,
        cells=rows.array(table.cells),
        columns=_columns(table, rows, None),
        keys=rows.items(table.columns.get("key")),
        tags=rows.items(table.columns.get("tags")),
        row_groups=rows.items(groups, _ids),
        groups=_groups(partition, () if groups is None else groups[: table.end].tolist()),
        blobs=blobs.of(partition.usage),
        tasks=[_task(task, rows, sampler_of(task)) for task in partition.tasks.values()],
    )


def _columns(table: Table, rows: RowStill, task: Task | None) -> dict[str, Later]:
    """The columns of numbers that belong to a task, or to none."""
    columns = {}
    for label, column in table.columns.items():
        owner, name = label if isinstance(label, tuple) else (None, label)
        if owner == (task and task.key) and not column.dtype.hasobject:
            columns[str(name)] = rows.array(column)
    return columns


def _in_pieces(data: bytes) -> Later:
    return Later.binary(len(data), (data[at : at + _PIECE] for at in range(0, len(data), _PIECE)))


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


def _task(task: Task, rows: RowStill, sampler: snapshot.SavedSampler | None) -> snapshot.SavedTask:
    if sampler and sampler.state:
        sampler = snapshot.SavedSampler.of(sampler, state=_in_pieces(sampler.state))
    attendance = task.attendance
    return snapshot.SavedTask.of(
        task,
        dropped=dict(task.dropped),
        dropped_earlier=dict(task.dropped_earlier),
        numbers={lane: (it.next, it.undone) for lane, it in task.numbers.items()},
        columns=_columns(task.table, rows, task),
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
