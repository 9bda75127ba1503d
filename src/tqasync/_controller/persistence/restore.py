"""Restores the ledger from a snapshot, replays its samplers, and rebuilds its schedulers."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Final, TypeAlias

import numpy as np
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from tqasync._controller.persistence import snapshot
from tqasync._controller.persistence.dropped import load_dropped
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.sampler_host import CheckedSampler
from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger, facts, prompts
from tqasync._controller.state.cells import Entries
from tqasync._controller.state.fences import Fences
from tqasync._controller.state.groups import GroupRecord, GroupRegistry
from tqasync._controller.state.partition import FieldCoverage, Partition
from tqasync._controller.state.table import Table
from tqasync._controller.state.task import READY, Lease, MemberRecord, Step, Task
from tqasync._controller.state.task_counters import load_counters
from tqasync._schema import Declaration
from tqasync._wire import BLOB, Cells, TaskKey, metadata_bytes
from tqasync.errors import ConfigError

DAMAGE: Final = (ValueError, TypeError, LookupError, OverflowError)

GroupsById: TypeAlias = Mapping[int, GroupRecord]


def load(ledger: Ledger, saved: snapshot.Snapshot) -> None:
    """Load a snapshot. One that does not fit together raises one of `DAMAGE`.

    The snapshot's partitions replace their namesakes, which must hold no rows.
    """
    ledger.next_row = max(ledger.next_row, saved.next_row)
    ledger.next_step = max(ledger.next_step, saved.next_step)
    ledger.revision = max(ledger.revision, saved.revision)
    ledger.last_group = max(ledger.last_group, saved.last_group)
    ledger.lineage = max(ledger.lineage, saved.lineage)
    ledger.replaced_at = max(ledger.replaced_at, saved.replaced_at)
    ledger.abandoned_versions |= saved.abandoned_versions
    ledger.last_restore = saved.last_restore
    ledger.is_restored |= saved.is_restored
    ledger.sessions |= saved.sessions
    ledger.evictions |= saved.evictions
    # Not merged, since a checkpoint may bring steps that were fenced since.
    ledger.fences = Fences(saved.fences, saved.forgotten_fence)
    ledger.blobs.kept_for |= saved.kept_for
    ledger.blobs.garbage += [name for name in saved.garbage if name not in saved.kept_for]
    for partition in saved.partitions:
        if partition.name not in ledger.partitions:
            ledger.apply(facts.PartitionDeclared(partition.name, Declaration()))
        _load_partition(ledger.partitions[partition.name], partition)
        ledger.index(ledger.partitions[partition.name])
    prompts.link(ledger.partitions)
    ledger.feeds.adopt(saved.feeds, [partition.name for partition in saved.partitions])
    ledger.being_fed |= dict.fromkeys(saved.feeds.records)


def _load_partition(partition: Partition, saved: snapshot.SavedPartition) -> None:
    partition.reset()
    partition.schema, partition.version = saved.schema, saved.version
    partition.freed, partition.discarded = saved.freed, saved.discarded
    partition.sealed, partition.sealed_by = saved.sealed, saved.sealed_by
    partition.error, partition.archives = saved.error, saved.archives
    groups = {group.id: group for group in saved.groups.all}
    partition.groups = _load_groups(saved.groups, groups)

    blobs, stored = partition.blobs, saved.blobs
    sizes = stored.counted.tolist(), stored.extents.tolist()
    generations = stored.generations.tolist() or [0] * len(stored.names)
    records = zip(stored.names, *sizes, generations, strict=True)
    added = np.array([blobs.add(*record, partition.usage, 1) for record in records], np.int64)
    order = stored.numbers.argsort()
    before, after = np.append(0, stored.numbers[order]), np.append(0, added[order])

    def renumber(cells: Cells) -> None:
        found = before.searchsorted(cells[..., BLOB])
        if not np.array_equal(before[found], cells[..., BLOB]):
            raise ValueError("a cell names a blob that is not listed")
        cells[..., BLOB] = after[found]
        blobs.pin(cells)

    renumber(saved.cells)
    if saved.sparse:
        renumber(saved.sparse.cells)
    for group in partition.groups.running.values():
        renumber(cell := np.array([[group.pinned_blob, 0, 0, 0]], np.uint32))
        group.pinned_blob = int(cell[0, BLOB])
        partition.usage.reserve_unclaimed(group.reserved)
    _load_rows(partition, saved, groups)
    for task in saved.tasks:
        for step in task.steps:
            renumber(step.cells)
        partition.tasks[task.key] = _load_task(partition.table, task, groups)
    if saved.dropped:
        numbers = dict(zip(stored.numbers.tolist(), added.tolist(), strict=True))
        load_dropped(partition, saved.dropped, numbers)
    partition.estimate_bookkeeping()
    blobs.release(added)  # frees those that only a reader held


def _load_groups(saved: snapshot.SavedGroups, by_id: GroupsById) -> GroupRegistry:
    groups = GroupRegistry(saved.last_id)
    groups.first_id, groups.repeats = saved.first_id, saved.repeats
    groups.running = {id: by_id[id] for id in saved.running}
    groups.sized = {by_id[id].key: by_id[id] for id in saved.sized}
    groups.filling, groups.waiting, groups.started = (
        {by_id[id] for id in ids} for ids in (saved.filling, saved.waiting, saved.started)
    )
    groups.dropped = OrderedDict.fromkeys(saved.dropped)
    groups.emptied = OrderedDict.fromkeys(saved.emptied)
    groups.with_prompt = {id: group for id, group in by_id.items() if group.prompt}
    groups.filtered = {group for group in by_id.values() if group.filtered and group.live}
    groups.review(by_id.values())
    groups.recheck_filtered()
    return groups


def _load_rows(partition: Partition, saved: snapshot.SavedPartition, groups: GroupsById) -> None:
    table = partition.table
    table.add_fields(saved.schema.fields)
    table.optional = saved.schema.optional
    table.append(0, saved.dense_fields, saved.cells)
    slots = slice(table.end)
    table.ids[slots], table.placed = saved.ids, saved.placed
    if sparse := saved.sparse:
        table.cells.write_sparse(table.live(), Entries(sparse.rows, sparse.fields, sparse.cells))
    partition.coverage = FieldCoverage.of(table, saved.put, saved.missed)
    _load_columns(table, saved.columns, None)
    if saved.keys:
        table.column("key", object)[slots] = saved.keys
        pairs = zip(saved.keys, saved.ids.tolist(), strict=True)
        partition.ids_by_key = {key: id for key, id in pairs if key is not None}
    if saved.tags:
        table.column("tags", object)[slots] = saved.tags
    if saved.row_groups:
        table.column("group", object)[slots] = _groups_by_id(saved.row_groups, groups)
    partition.usage.hold(metadata_bytes(saved.keys or ()) + metadata_bytes(saved.tags or ()))


def _load_columns(table: Table, columns: Mapping[str, NDArray[Any]], task: Task | None) -> None:
    for name, values in columns.items():
        table.column((task.key, name) if task else name, values.dtype)[: table.end] = values


def _groups_by_id(ids: list[int], groups: GroupsById) -> list[GroupRecord | None]:
    return [groups[id] if id else None for id in ids]


def _load_task(table: Table, saved: snapshot.SavedTask, groups: GroupsById) -> Task:
    task = load_counters(saved.key, table, saved)
    _load_columns(table, saved.columns, task)
    task.recount()
    for step in saved.steps:
        task.add(_load_step(step, groups))
    task.departed, task.votes, task.just_loaded = saved.departed, saved.votes, saved.just_loaded
    for member in saved.members:
        task.add_member(_load_member(member, task))
        if not member.present:
            task.remove_member(member.stream)
    task.closed = saved.closed
    return task


def _load_step(saved: snapshot.SavedStep, groups: GroupsById) -> Step:
    values = asdict(saved)
    values["groups"] = saved.groups and _groups_by_id(saved.groups, groups)
    if saved.groups:  # the first release stored no `group_ids`
        group_ids = [id or None for id in saved.groups]
        values["row_metadata"] = replace(saved.row_metadata, group_ids=group_ids)
    del values["open"]
    step = Step(**values)
    step.open[:] = saved.open
    return step


def _load_member(saved: snapshot.SavedMember, task: Task) -> MemberRecord:
    values = asdict(saved)
    values["leases"] = {id: Lease(task.steps[id], pending) for id, pending in saved.leases.items()}
    for id, positions in values.pop("waiting").items():
        values["leases"][id].waiting = positions
    del values["present"]
    return MemberRecord(**values, unacked=sum(map(len, saved.leases.values())))


@dataclass
class SamplerReplay:
    """Brings samplers back to their state, by repeating the calls made since a snapshot.

    A sampler that saved no state, or that answers differently this time, is given up. Its task then
    gets a new one, which is told of the waiting rows in the order of their ids.
    """

    _ledger: Ledger
    _schedulers: Schedulers
    _samplers: dict[Task, CheckedSampler | None] = field(default_factory=dict)
    """Each task that had a sampler; with None where that was given up."""

    _fields: dict[Task, tuple[str, ...] | None] = field(default_factory=dict)

    def begin(self, saved: snapshot.Snapshot) -> None:
        """Load the samplers of a snapshot that the ledger has loaded."""
        for record in (task for partition in saved.partitions for task in partition.tasks):
            if record.sampler:
                task = self._task(record.key)
                self._fields[task], self._samplers[task] = record.sampler.fields, None
                if record.sampler.state is not None:
                    self._renew(task, record.sampler.state)

    def apply(self, fact: facts.Fact) -> None:
        """Apply a later fact: to its sampler, or else to the ledger."""
        if not isinstance(fact, facts.SamplerFact):
            self._ledger.apply(fact)
            return
        task = self._task(fact.task)
        match fact:
            case facts.SamplerReplaced():
                task.reset_ready()
                self._fields[task] = None
                self._samplers.pop(task, None)
                if fact.anew:
                    self._renew(task)
            case facts.FieldsResolved():
                self._fields[task] = fact.fields
            case facts.SamplerNotified() | facts.SamplerSelected():
                sampler = self._samplers.get(task)
                try:
                    if sampler and not _agrees(sampler, task, fact):
                        self._samplers[task] = None
                except ConfigError:
                    self._samplers[task] = None

    def rebuild_schedulers(
        self, partitions: Iterable[Partition], session_of: Callable[[MemberRecord], Session]
    ) -> None:
        """Rebuild what is no part of the ledger: the schedulers, their samplers and members."""
        for partition in partitions:
            for task in list(partition.tasks.values()):
                scheduler = self._schedulers.create(partition, task)
                make = self._schedulers.sampler_for if task in self._samplers else None
                replayed, fields = self._samplers.get(task), self._fields.get(task)
                scheduler.restore(session_of, replayed, fields, make)
            self._ledger.dirty[partition.name] = None

    def _task(self, key: TaskKey) -> Task:
        return self._ledger.partitions[key[0]].tasks[key]

    def _renew(self, task: Task, state: bytes | None = None) -> None:
        """Give a task a new sampler with this state, or give its sampler up if that fails."""
        partition = self._ledger.partitions[task.key[0]]
        self._samplers[task] = None
        with suppress(ConfigError):
            sampler = self._schedulers.sampler_for(partition, task.config)
            if state is not None:
                sampler.load(state)
            self._samplers[task] = sampler


def _agrees(
    sampler: CheckedSampler, task: Task, fact: facts.SamplerNotified | facts.SamplerSelected
) -> bool:
    """Repeat one call, and return whether the sampler answered as it did before."""
    if isinstance(fact, facts.SamplerSelected):
        choice = sampler.select(task, fact.request) if fact.request else sampler.shed(task)
        return choice is not None and choice.digest == fact.digest
    slots = task.table.slots_of(fact.ids)
    if fact.what == "remove":
        sampler.remove(fact.ids)
    elif fact.what == "empty":
        live = task.table.live()
        sampler.remove(task.table.ids[live[task.states[live] == READY]])
    elif fact.what == "retag":
        sampler.retag(slots)
    else:
        task.set_state(np.unique(slots), READY)
        sampler.add(slots, returned=fact.what == "return")
    return True
