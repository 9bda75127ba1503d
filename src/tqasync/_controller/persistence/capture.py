"""Takes a snapshot of the ledger, to be encoded once.

What follows the number of rows or blobs stands in it as a `Deferred`. The rest is shared with the
ledger, so pass it to `encode` or `encode_in_pieces` at once.
"""

from collections.abc import Callable, Iterable
from typing import Any

from tqasync._controller.persistence import snapshot
from tqasync._controller.persistence.copies import BlobsCopy, RowsCopy
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.members import MemberRecord
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.table import Table
from tqasync._controller.state.task import Step, Task
from tqasync._formats.encoding import Deferred

SamplerOf = Callable[[Task], snapshot.SavedSampler | None]

_PIECE = 1 << 16


def save(ledger: Ledger, blobs: BlobsCopy, sampler_of: SamplerOf) -> snapshot.Snapshot:
    partitions = ledger.partitions.values()
    return snapshot.Snapshot(
        next_row=ledger.next_row,
        next_step=ledger.next_step,
        revision=ledger.revision,
        last_group=ledger.last_group,
        lineage=ledger.lineage,
        sessions=ledger.sessions,
        feeding=ledger.feeding,
        partitions=[_partition(it, blobs, sampler_of) for it in partitions],
        kept_for=ledger.blobs.kept_for,
        # Only a reader still holds a blob of a deleted partition.
        garbage=blobs.names_outside({it.usage for it in partitions}),
    )


def _partition(
    partition: Partition, blobs: BlobsCopy, sampler_of: SamplerOf
) -> snapshot.SavedPartition:
    table, rows = partition.table, RowsCopy(partition.table)
    groups = table.columns.get("group")
    return snapshot.SavedPartition(
        name=partition.name,
        schema=partition.schema,
        version=partition.version,
        freed=partition.freed,
        discarded=partition.discarded,
        sealed=partition.sealed,
        sealed_by=partition.sealed_by,
        error=partition.error,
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


def _columns(table: Table, rows: RowsCopy, task: Task | None) -> dict[str, Any]:
    """The columns of numbers that belong to a task, or to none."""
    columns = {}
    for label, column in table.columns.items():
        owner, name = label if isinstance(label, tuple) else (None, label)
        if owner == (task and task.key) and not column.dtype.hasobject:
            columns[str(name)] = rows.array(column)
    return columns


def _in_pieces(data: bytes) -> Any:
    return Deferred.binary(
        len(data), (data[at : at + _PIECE] for at in range(0, len(data), _PIECE))
    )


def _ids(groups: Iterable[GroupRecord | None]) -> list[int]:
    return [group.id if group else 0 for group in groups]


def _groups(partition: Partition, of_rows: Iterable[GroupRecord | None]) -> snapshot.SavedGroups:
    groups = partition.groups
    every = {*of_rows, *groups.running.values(), *groups.sized.values()}
    every.update(groups.filling, groups.waiting, groups.started)
    for task in partition.tasks.values():
        every.update(group for step in task.steps.values() for group in step.groups or ())
    return snapshot.SavedGroups(
        all=sorted(filter(None, every), key=lambda group: group.id),
        running=list(groups.running),
        sized=_ids(groups.sized.values()),
        filling=sorted(_ids(groups.filling)),
        waiting=sorted(_ids(groups.waiting)),
        started=sorted(_ids(groups.started)),
        dropped=list(groups.dropped),
        hollow=list(groups.hollow),
        first_id=groups.first_id,
        last_id=groups.last_id,
    )


def _task(task: Task, rows: RowsCopy, sampler: snapshot.SavedSampler | None) -> snapshot.SavedTask:
    if sampler and sampler.state:
        sampler = snapshot.SavedSampler(sampler.fields, _in_pieces(sampler.state))
    return snapshot.SavedTask(
        key=task.key,
        config=task.config,
        grouped=task.grouped,
        tags=task.tags,
        replays=task.replays,
        spared=task.spared,
        done=task.done,
        acked=task.acked,
        redelivered=task.redelivered,
        goal=task.goal,
        dropped=dict(task.dropped),
        dropped_earlier=dict(task.dropped_earlier),
        numbers={cohort: (it.next, it.undone) for cohort, it in task.numbers.items()},
        columns=_columns(task.table, rows, task),
        steps=[_step(step) for step in task.steps.values()],
        attendees=[_attendee(task, attendee) for attendee in task.attendance.everyone()],
        closed=task.attendance.closed,
        progress=dict(task.progress),
        sampler=sampler,
    )


def _step(step: Step) -> snapshot.SavedStep:
    return snapshot.SavedStep(
        id=step.id,
        cohort=step.cohort,
        ids=step.ids,
        padding=step.padding,
        shares=step.shares,
        fields=step.fields,
        cells=step.cells,
        row_metadata=step.row_metadata,
        groups=None if step.groups is None else _ids(step.groups),
        kept=step.kept,
        totals=step.totals,
        fault=step.fault,
        number=step.number,
        version=step.version,
        acked=step.acked,
        spent=step.spent,
        open=step.open,
        mark=step.mark,
        position=step.position,
    )


def _attendee(task: Task, attendee: MemberRecord) -> snapshot.SavedAttendee:
    return snapshot.SavedAttendee(
        stream=attendee.stream,
        session=attendee.session,
        process=attendee.process,
        params=attendee.params,
        cohort=attendee.cohort,
        share=attendee.share,
        begun=attendee.begun,
        latest=attendee.latest,
        ended=attendee.ended,
        leases={id: lease.pending for id, lease in attendee.leases.items() if id in task.steps},
        present=attendee.stream in task.attendance.present,
    )
