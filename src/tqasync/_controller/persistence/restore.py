"""Turns a snapshot into a ledger. One that does not fit together raises one of `DAMAGE`."""

from collections import Counter, OrderedDict
from collections.abc import Mapping
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from tqasync._controller.persistence import snapshot
from tqasync._controller.state import facts
from tqasync._controller.state.coverage import FieldCoverage
from tqasync._controller.state.groups import GroupRecord, GroupRegistry
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.members import Lease, MemberRecord
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.task import Step, StepCounter, Task
from tqasync._schema import Declaration
from tqasync._wire import BLOB, Cells, metadata_bytes

DAMAGE: Final = (ValueError, TypeError, LookupError, OverflowError)


def load(ledger: Ledger, saved: snapshot.Snapshot) -> None:
    """The snapshot's partitions take the place of their namesakes, which must hold no rows."""
    ledger.next_row = max(ledger.next_row, saved.next_row)
    ledger.next_step = max(ledger.next_step, saved.next_step)
    ledger.revision = max(ledger.revision, saved.revision)
    ledger.last_group = max(ledger.last_group, saved.last_group)
    ledger.lineage = max(ledger.lineage, saved.lineage)
    ledger.sessions |= saved.sessions
    ledger.blobs.kept_for |= saved.kept_for
    ledger.blobs.garbage += [name for name in saved.garbage if name not in saved.kept_for]
    for it in saved.partitions:
        if it.name not in ledger.partitions:
            ledger.apply(facts.PartitionDeclared(it.name, Declaration()))
        _partition(ledger.partitions[it.name], it)
    ledger.feeding.adopt(saved.feeding, [it.name for it in saved.partitions])


def _partition(partition: Partition, saved: snapshot.SavedPartition) -> None:
    partition.start_afresh()
    partition.schema, partition.version = saved.schema, saved.version
    partition.freed, partition.discarded = saved.freed, saved.discarded
    partition.sealed, partition.sealed_by = saved.sealed, saved.sealed_by
    partition.error = saved.error
    groups = {group.id: group for group in saved.groups.all}
    partition.groups = _groups(saved.groups, groups)

    blobs, stored = partition.blobs, saved.blobs
    sizes = zip(stored.names, stored.counted.tolist(), stored.extents.tolist(), strict=True)
    added = np.array([blobs.add(*blob, partition.usage, 1) for blob in sizes], np.int64)
    order = stored.numbers.argsort()
    before, after = np.append(0, stored.numbers[order]), np.append(0, added[order])

    def renumber(cells: Cells) -> None:
        places = before.searchsorted(cells[..., BLOB])
        if not np.array_equal(before[places], cells[..., BLOB]):
            raise ValueError("a cell names a blob that is not listed")
        cells[..., BLOB] = after[places]
        blobs.pin(cells)

    renumber(saved.cells)
    _rows(partition, saved, groups)
    for task in saved.tasks:
        for step in task.steps:
            renumber(step.cells)
        partition.tasks[task.key] = _task(partition, task, groups)
    blobs.release(added)  # frees those that only a reader held


def _groups(saved: snapshot.SavedGroups, by_id: Mapping[int, GroupRecord]) -> GroupRegistry:
    groups = GroupRegistry(saved.last_id)
    groups.first_id = saved.first_id
    groups.running = {id: by_id[id] for id in saved.running}
    groups.sized = {by_id[id].key: by_id[id] for id in saved.sized}
    groups.filling, groups.waiting, groups.started = (
        {by_id[id] for id in ids} for ids in (saved.filling, saved.waiting, saved.started)
    )
    groups.dropped = OrderedDict.fromkeys(saved.dropped)
    groups.hollow = OrderedDict.fromkeys(saved.hollow)
    return groups


def _rows(
    partition: Partition, saved: snapshot.SavedPartition, groups: Mapping[int, GroupRecord]
) -> None:
    table, rows = partition.table, len(saved.ids)
    table.add_fields(saved.schema.fields)
    slots = table.append(0, rows)
    table.ids[slots], table.cells[slots] = saved.ids, saved.cells
    table.placed = saved.placed
    partition.fill = FieldCoverage.of(list(table.fields), saved.cells, saved.put, saved.missed)
    _fill(partition, saved.columns, None)
    if saved.keys:
        table.column("key", object)[slots] = saved.keys
        pairs = zip(saved.keys, saved.ids.tolist(), strict=True)
        partition.ids_by_key = {key: id for key, id in pairs if key is not None}
    if saved.tags:
        table.column("tags", object)[slots] = saved.tags
    if saved.row_groups:
        table.column("group", object)[slots] = _members(saved.row_groups, groups)
    partition.usage.hold(metadata_bytes(saved.keys or ()) + metadata_bytes(saved.tags or ()))


def _fill(partition: Partition, columns: Mapping[str, NDArray[Any]], task: Task | None) -> None:
    table = partition.table
    for name, values in columns.items():
        table.column((task.key, name) if task else name, values.dtype)[: table.end] = values


def _members(ids: list[int], groups: Mapping[int, GroupRecord]) -> list[GroupRecord | None]:
    return [groups[id] if id else None for id in ids]


def _task(
    partition: Partition, saved: snapshot.SavedTask, groups: Mapping[int, GroupRecord]
) -> Task:
    task = Task(saved.key, saved.config, partition.table)
    task.grouped, task.tags, task.replays = saved.grouped, saved.tags, saved.replays
    task.spared, task.done = saved.spared, saved.done
    task.acked, task.redelivered = saved.acked, saved.redelivered
    task.dropped, task.dropped_earlier = Counter(saved.dropped), Counter(saved.dropped_earlier)
    task.numbers |= {cohort: StepCounter(*numbers) for cohort, numbers in saved.numbers.items()}
    task.progress |= saved.progress
    task.goal = saved.goal
    _fill(partition, saved.columns, task)
    task.recount()
    for step in saved.steps:
        task.add(_step(step, groups))
    for record in saved.attendees:
        attendee = _attendee(record, task)
        task.attendance.admit(attendee, seated=task.config.replicas is not None)
        if not record.present:
            del task.attendance.present[attendee.stream]
    task.attendance.closed = saved.closed
    return task


def _step(saved: snapshot.SavedStep, groups: Mapping[int, GroupRecord]) -> Step:
    step = Step(
        id=saved.id,
        cohort=saved.cohort,
        ids=saved.ids,
        padding=saved.padding,
        shares=saved.shares,
        fields=saved.fields,
        cells=saved.cells,
        row_metadata=saved.row_metadata,
        groups=None if saved.groups is None else _members(saved.groups, groups),
        kept=saved.kept,
        totals=saved.totals,
        fault=saved.fault,
        mark=saved.mark,
        number=saved.number,
        position=saved.position,
        version=saved.version,
        acked=saved.acked,
        spent=saved.spent,
    )
    step.open[:] = saved.open
    return step


def _attendee(saved: snapshot.SavedAttendee, task: Task) -> MemberRecord:
    return MemberRecord(
        stream=saved.stream,
        session=saved.session,
        process=saved.process,
        params=saved.params,
        cohort=saved.cohort,
        share=saved.share,
        begun=saved.begun,
        latest=saved.latest,
        ended=saved.ended,
        leases={id: Lease(task.steps[id], pending) for id, pending in saved.leases.items()},
        unacked=sum(map(len, saved.leases.values())),
    )
