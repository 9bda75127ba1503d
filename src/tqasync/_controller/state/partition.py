"""The ledger's record of one partition, and how writes and removals change its rows."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import reduce
from itertools import chain, compress
from typing import Any, Self

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace
from numpy.typing import NDArray

from tqasync import _wire as wire
from tqasync._controller.state import facts
from tqasync._controller.state.blobs import BlobRefCounts, Usage
from tqasync._controller.state.bookkeeping import rows_bytes
from tqasync._controller.state.dropped import DroppedRows
from tqasync._controller.state.epochs import ArchivedEpoch, EpochArchive
from tqasync._controller.state.groups import GroupRecord, GroupRegistry
from tqasync._controller.state.incremental_work import SlicedWork, slices
from tqasync._controller.state.table import Mask, Slots, Table
from tqasync._controller.state.task import LEASED, SETTLED, Task
from tqasync._schema import OBJECTS, Field, Inference, Schema
from tqasync.protocols import Ids


@dataclass
class FieldCoverage:
    """Counts how many rows of a partition have each field, to spare scans of the table.

    Only missing cells are counted, so rows that have every field cost nothing.
    """

    put: int = 0
    """Rows that were ever added."""

    lacking: dict[str, int] = field(default_factory=dict)
    """For each field, in the table's order, the live rows without it."""

    missed: dict[str, int] = field(default_factory=dict)
    """For each field, the rows that left without it."""

    gaps: int = 0
    """The sum of `lacking`."""

    @classmethod
    def of(cls, table: Table, put: int, missed: Mapping[str, int]) -> Self:
        """Count the rows of a table that is already filled."""
        counts = zip(table.fields, table.cells.count(table.live()), strict=True)
        lacking = {name: table.rows - count for name, count in counts}
        missed = {name: missed.get(name, 0) for name in table.fields}
        return cls(max(put, table.rows), lacking, missed, sum(lacking.values()))

    def written(self) -> dict[str, int]:
        """For each field, the rows that ever had it."""
        return {name: self.put - rows - self.missed[name] for name, rows in self.lacking.items()}

    def add_fields(self, names: Iterable[str], live: int) -> None:
        for name in names:
            if name not in self.lacking:
                self.lacking[name], self.missed[name] = live, self.put - live
                self.gaps += live

    def append(self, rows: int, fields: Collection[str]) -> None:
        self.put += rows
        if len(fields) < len(self.lacking):
            self.gaps += rows * (len(self.lacking) - len(fields))
            for name in self.lacking:
                if name not in fields:
                    self.lacking[name] += rows

    def overwrite(self, fields: Iterable[str], old: wire.Cells) -> None:
        """Count a write to these fields, given the cells that it replaces."""
        filled = (old[:, :, wire.BLOB] == 0).sum(axis=0).tolist()
        for name, gaps in zip(fields, filled, strict=True):
            self.lacking[name] -= gaps
            self.gaps -= gaps

    def remove(self, table: Table, slots: Slots) -> None:
        """Count the removal of these rows, which are still in the table."""
        if self.gaps:
            for name, count in zip(self.lacking, table.cells.count(slots), strict=True):
                gaps = len(slots) - count
                self.lacking[name] -= gaps
                self.missed[name] += gaps
                self.gaps -= gaps

    def remove_all(self) -> None:
        for name, gaps in self.lacking.items():
            self.lacking[name] = 0
            self.missed[name] += gaps
        self.gaps = 0


class Partition:
    """One partition's schema, row table, groups and tasks."""

    def __init__(
        self, name: str, blobs: BlobRefCounts, usage: Usage, bookkeeping: Usage, last_group: int
    ) -> None:
        self.name = name
        self.blobs = blobs
        self.usage = usage
        self.bookkeeping = bookkeeping
        self.readers = 0  # calls of `get` and `checkpoint` that are under way
        self.groups = GroupRegistry(last_group)
        self.dropped = DroppedRows(blobs, usage, bookkeeping)
        self.reset()

    def reset(self) -> None:
        """Reset all but the partition's name, usage, bookkeeping, readers and groups."""
        for _ in self.dropped.empty():
            pass
        self.schema = Schema()
        self.table = Table()
        self.coverage = FieldCoverage()
        self.ids_by_key: dict[str, int] = {}
        """Has cleared rows too, until their work ends. Look keys up with `ids_of`."""

        self.version = 0
        self.tasks: dict[wire.TaskKey, Task] = {}
        self.archives: dict[str, EpochArchive] = {}  # by task. Its latest epochs stay in `tasks`.
        self.rate_limits: dict[wire.TaskKey, str] = {}
        """For each task that limits the rate of puts now, why they wait. Empty if they need not."""

        self.freed = 0
        self.discarded = 0  # rows of groups that their producers dropped
        self.sealed = False
        self.sealed_by: set[str] = set()
        self.error: str | None = None

    def __str__(self) -> str:
        return f"partition {self.name!r}"

    def estimate_bookkeeping(self) -> None:
        """Bring `bookkeeping` up to date. `BookkeepingLimiter` does so when it needs the figure."""
        groups = max(len(self.groups.sized), len(self.groups.waiting))
        estimate = rows_bytes(self.table, len(self.ids_by_key), groups)
        self.bookkeeping.hold(estimate - self.bookkeeping.held)

    # Queries

    @property
    def oldest_allowed(self) -> int:
        """The oldest version that is not stale."""
        limit = self.schema.declared.max_staleness
        return 0 if limit is None else max(self.version - limit, 0)

    @property
    def admission_slots(self) -> int | None:
        """How many groups may be under way at once, or None if there is no bound."""
        declared = self.schema.declared
        per_version = declared.groups_per_version
        return per_version and per_version * ((declared.max_staleness or 0) + 1)

    @property
    def admits_groups(self) -> bool:
        return self.admission_slots is None or self.groups.slots_taken < self.admission_slots

    @property
    def held_back_by(self) -> wire.TaskKey | None:
        """A task whose rate limit makes new rows wait."""
        return next((task for task, reason in self.rate_limits.items() if reason), None)

    @property
    def retries(self) -> bool:
        return self.schema.declared.on_stale == "retry"

    def is_trainer(self, task: Task) -> bool:
        """Whether admission and `on_stale` count this task's steps."""
        return self.schema.declared.is_trainer(task.key[1], grouped=task.grouped)

    def epochs(self, name: str) -> list[Task]:
        """The active epochs of a task, the one most recently begun last."""
        return [task for task in self.tasks.values() if task.key[1] == name]

    def archived(self, key: wire.TaskKey) -> ArchivedEpoch | None:
        archive = self.archives.get(key[1])
        return archive.get(key[2]) if archive else None

    def resolve(self, wanted: Iterable[str]) -> tuple[str, ...] | None:
        """The fields that these names select, or None while one of them selects nothing."""
        selected = list(map(self.table.leaves, wanted))
        if not all(selected):
            return None
        return tuple(dict.fromkeys(name for names in selected for name in names))

    def unknown(self, wanted: Iterable[str]) -> list[str]:
        """Those of these names that select no field."""
        return [name for name in wanted if not self.table.leaves(name)]

    def ids_of(self, keys: Collection[str]) -> dict[str, int]:
        """The id for each of these keys that a row has."""
        known = self.ids_by_key
        if known.keys().isdisjoint(keys):
            return {}
        ids = {key: known[key] for key in keys if key in known}
        _, found = self.table.search(np.fromiter(ids.values(), np.int64))
        return dict(compress(ids.items(), found.tolist()))

    def groups_at(self, slots: Slots) -> set[GroupRecord]:
        return set(filter(None, self.table.values("group", slots) or ()))

    def tagged(self, slots: Slots, names: Iterable[str]) -> Mask:
        """Which of these rows have all these tags."""
        needed = set(names)
        encoded = self.table.values("tags", slots) or [None] * len(slots)
        return np.array([tags and needed <= msgpack.decode(tags).keys() for tags in encoded], bool)

    def oldest_versions(self, slots: Slots) -> Ids:
        """Each row's version, or that of the oldest row of its group."""
        versions = self.table.column("version", np.int64)[slots]
        if groups := self.table.values("group", slots):
            pairs = zip(groups, versions.tolist(), strict=True)
            return np.array([group.oldest if group else own for group, own in pairs], np.int64)
        return versions

    def stale(self, slots: Slots) -> Mask:
        return self.oldest_versions(slots) < self.oldest_allowed

    def row_metadata(self, slots: Slots) -> wire.RowMetadata:
        table = self.table
        groups = table.values("group", slots)
        return wire.RowMetadata(
            table.ids[slots].tobytes(),
            table.values("key", slots),
            table.values("tags", slots),
            groups and [group and group.key for group in groups],
            table.values("version", slots),
            group_ids=groups and [group and group.id for group in groups],
        )

    def layout(self, names: Iterable[str], cells: wire.Cells, generation: int) -> wire.Layout:
        """Where to read these cells, for values of the types of a generation of the schema."""
        schema, blobs = self.schema, self.blobs.named_in(cells)
        if not (schema.widenings or self.table.optional):
            fields = {name: schema.fields[name] for name in names}
            return wire.Layout(len(cells), fields, cells.tobytes(), blobs)
        fields = {name: schema.field_in(generation, name) for name in names}
        mixed = {}
        for index, (name, wanted) in enumerate(fields.items()):
            if found := self._mixed(name, wanted, cells[:, index, wire.BLOB], blobs):
                mixed[name] = found
        return wire.Layout(len(cells), fields, cells.tobytes(), blobs, mixed)

    def _mixed(
        self, name: str, wanted: Field, numbers: NDArray[Any], blobs: Mapping[int, str]
    ) -> wire.MixedField | None:
        """Describe a field's values in these blobs, unless all are stored as they are wanted."""
        schema, stored = self.schema, {}
        if any(name in types for types in schema.widenings):
            for number in set(numbers.tolist()):
                record = self.blobs.record(blobs.get(number, ""))
                if record and (earlier := schema.field_in(record.generation, name)) != wanted:
                    stored[number] = earlier
        if not stored and (name not in self.table.optional or numbers.all()):
            return None
        inference = schema.inferred.get(name)
        return wire.MixedField(stored, bool(inference and inference.has_tensors))

    # Writing

    def change_fields(self, fields: dict[str, Field], inferred: dict[str, Inference]) -> None:
        """Give the schema the types of a write, which has new fields or widens some."""
        schema, table = self.schema, self.table
        if not fields.keys() <= schema.fields.keys():
            table.add_fields(fields)
            self.coverage.add_fields(fields, table.rows)
        widened = schema.widened_by(fields)
        for name, old in widened.items():
            if old.kind == "dense" and fields[name].kind == "ragged":  # samplers read its lengths
                table.cells.set_size(name, old.shape[fields[name].axis])
        others = {name: each for name, each in schema.inferred.items() if name not in fields}
        self.schema = replace(
            schema,
            fields=schema.fields | fields,
            inferred=others | inferred,
            widenings=(*schema.widenings, widened) if widened else schema.widenings,
        )
        if table.optional != self.schema.optional:
            table.optional = self.schema.optional
            for task in self.tasks.values():
                if task.changes:
                    task.changes.updated.append(table.ids[table.live()])

    def make_optional(self, names: Iterable[str]) -> None:
        """Widen fields to objects, which are None in every row that lacks them."""
        inferred = {}
        for name in names:
            old = self.schema.inferred.get(name)
            has_tensors = old.has_tensors if old else self.schema.fields[name] != OBJECTS
            inferred[name] = Inference("arrays" if has_tensors else "values", optional=True)
        self.change_fields(dict.fromkeys(inferred, OBJECTS), inferred)

    def write(self, fact: facts.RowsWritten, first_id: int) -> int:
        """Apply a write, giving new rows ids from `first_id` on. Returns how many were new."""
        cells, row, generation = fact.cells, 0, self.schema.generation
        for blob in fact.blobs:
            nbytes, rows = blob.nbytes, blob.rows
            extent, references = blob.offset + nbytes, rows * len(fact.fields)
            number = self.blobs.add(blob.name, nbytes, extent, generation, self.usage, references)
            cells[row : row + rows, :, wire.BLOB] = number
            row += rows
        if fact.shared:
            for values in fact.shared:
                self._share(fact, values)
        if fact.grouping and type(fact.grouping) is int:
            group = self.groups.running[fact.grouping]
            if group.reserved:
                self.reserve_for(group, max(group.reserved - _bytes_written(fact), 0))
        if fact.ids is None:
            self._append(first_id, fact)
            return fact.rows

        new = (fact.ids == facts.NEW).nonzero()[0].tolist()
        old = (fact.ids >= 0).nonzero()[0].tolist()
        if old:
            self._update(self.table.slots_of(fact.ids[old]), _select_rows(fact, old))
        if new:
            self._append(first_id, _select_rows(fact, new))
        if len(new) + len(old) < fact.rows:
            self.blobs.unpin(cells[fact.ids == facts.SKIP])
        return len(new)

    def _share(self, fact: facts.RowsWritten, values: wire.SharedValues) -> None:
        """Point a write's cells of some fields at their shared values, and not its rows' blobs."""
        blobs, names = self.blobs, list(fact.fields)
        columns = [names.index(name) for name in values.fields]
        earlier = blobs.record(values.blob)
        generation = earlier.generation if earlier else self.schema.generation
        nbytes, references = values.nbytes, fact.rows * len(columns)
        number = blobs.add(values.blob, nbytes, nbytes, generation, self.usage, references)
        if fact.blobs:
            blobs.unpin(fact.cells[:, columns])
        fact.cells[:, columns, wire.BLOB] = number
        if values.of_group and isinstance(fact.grouping, int):
            self._pin_for(self.groups.running[fact.grouping], number)

    def _append(self, first_id: int, fact: facts.RowsWritten) -> None:
        table, rows = self.table, fact.rows
        table.append(first_id, fact.fields, fact.cells)
        self.coverage.append(rows, fact.fields)
        if fact.keys:
            self.ids_by_key.update(zip(fact.keys, range(first_id, first_id + rows), strict=True))
            table.set_appended("key", rows, fact.keys)
            self.usage.hold(wire.metadata_bytes(fact.keys))
        if fact.tags:
            table.set_appended("tags", rows, fact.tags)
            self.usage.hold(wire.metadata_bytes(fact.tags))
        if version := self.version if fact.version is None else fact.version:
            table.set_appended("version", rows, version)
        if fact.grouping:
            groups = self._groups_of(fact.grouping, rows)
            table.set_appended("group", rows, groups)
            late, versions = [], version if isinstance(version, list) else [version] * rows
            for id, group in enumerate(groups, first_id):
                if group is None:
                    late.append(id)
                else:
                    self.groups.add_row(group, id, versions[id - first_id])
            self.regroup(filter(None, groups))
            self._discard(late)
            if late and isinstance(fact.grouping, wire.FixedGroups):
                self.dropped.name_groups({id: fact.grouping.keys[id - first_id] for id in late})

    def _groups_of(self, grouping: wire.Grouping, rows: int) -> list[GroupRecord | None]:
        """Each row's group, or None for a late row of a group that was dropped."""
        groups = self.groups
        if isinstance(grouping, int):
            return [groups.running[grouping]] * rows
        return [
            None
            if key in groups.dropped
            else groups.sized.get(key) or groups.create(key, grouping.size)
            for key in grouping.keys
        ]

    def _update(self, slots: Slots, fact: facts.RowsWritten) -> None:
        table = self.table
        old, new = table.cells_at(slots, fact.fields), fact.cells
        self.coverage.overwrite(fact.fields, old)
        if fact.absent is not None:
            kept = (fact.absent & (old[..., wire.BLOB] != 0))[..., None]
            old, new = np.where(kept, new, old), np.where(kept, old, new)
        self.blobs.unpin(old)
        table.cells.write(slots, fact.fields, new, table.rows)
        if fact.tags:
            column = table.column("tags", object)
            before = column[slots].tolist()
            column[slots] = after = list(map(merge_tags, before, fact.tags))
            self.usage.hold(wire.metadata_bytes(after) - wire.metadata_bytes(before))
        if fact.version is not None and not fact.keeps_versions:
            versions = table.column("version", np.int64)
            versions[slots] = fact.version
            for group in (groups := self.groups_at(slots)):
                group.oldest = int(versions[table.slots_of(np.array(group.ids))].min())
            self.groups.review(groups)
            self.regroup(groups)
        ids = table.ids[slots]
        for task in self.tasks.values():
            if task.changes:
                task.changes.updated.append(ids)
                if fact.tags:
                    task.changes.retagged.append(ids)

    # Groups

    def release_group(self, group: GroupRecord) -> None:
        """Give up what a group holds for as long as it is open."""
        if group.pinned_blob or group.reserved:
            self._pin_for(group, 0)
            self.reserve_for(group, 0)

    def reserve_for(self, group: GroupRecord, nbytes: int) -> None:
        """Set the room that an open group has reserved."""
        self.usage.reserve_unclaimed(nbytes - group.reserved)
        group.reserved = nbytes

    def _pin_for(self, group: GroupRecord, blob: int) -> None:
        """Have an open group keep this blob, or none, in place of the one that it kept."""
        if blob:
            self.blobs.retain(np.array([blob]))
        if group.pinned_blob:
            self.blobs.release(np.array([group.pinned_blob]))
        group.pinned_blob = blob

    def regroup(self, groups: Iterable[GroupRecord]) -> None:
        """Have every task look at these groups again."""
        changed = dict.fromkeys(groups)
        self.groups.note_changed(changed)
        for task in self.tasks.values():
            if task.changes:
                task.changes.regrouped.update(changed)

    def invalidate(self, groups: Iterable[GroupRecord]) -> None:
        """Mark groups as broken. Tasks that sample groups drop them; others still see the rows."""
        ordered = sorted(groups, key=lambda group: group.id)
        for group in ordered:
            self.groups.invalidate(group)
        self.regroup(ordered)

    def set_version(self, version: int) -> None:
        """Set the version, and free the admission slots of started groups.

        Under "wait" a version frees only its own number of slots. Steps that ran ahead of it have
        used the room of the next version, which groups that are admitted now could not have too.
        """
        declared, rise, self.version = self.schema.declared, version - self.version, version
        is_counted = declared.on_stale == "wait" and rise
        self.groups.free_started(rise * (declared.groups_per_version or 0) if is_counted else None)
        self.groups.review(self.groups.with_prompt.values())

    def abandon(self, slots: Slots) -> None:
        """Mark rows that a task gave up on, so that their groups stop waiting for fields."""
        if groups := self.groups_at(slots):
            self.table.column("abandoned", bool)[slots] = True
            self.regroup(sorted(groups, key=lambda group: group.id))

    def drop(self, group: GroupRecord, error: str | None = None) -> None:
        """Remove a group's rows for every task, since its producer will make them again."""
        group.discarded = True
        self.invalidate([group])
        self._discard(group.ids, error)

    def _discard(self, ids: list[int], error: str | None = None) -> None:
        """Remove rows, and count them as dropped for each task that has not had them."""
        if ids:
            slots = self.table.slots_of(np.array(ids, np.int64))
            self.discarded += len(slots)
            for task in self.tasks.values():
                task.spared += int((task.states[slots] >= LEASED).sum())
            self.note_dropped(slots, wire.DropInfo(None, "incomplete", error))
            self.remove(slots)

    # Epochs

    def archive_epoch(self, key: wire.TaskKey, warning: str) -> None:
        task = self.tasks.pop(key)
        if task.count(SETTLED):
            settled = self.table.column(_archived_column(key[1]), bool)
            settled[: self.table.end][task.states[: self.table.end] == SETTLED] = True
        archive = self.archives.setdefault(key[1], EpochArchive())
        archive.add(key[2], ArchivedEpoch.of(task, warning))
        task.drop_columns()

    def reopen_epoch(self, key: wire.TaskKey) -> None:
        """Make an archived epoch active. It counts as the latest only once it is configured."""
        self.tasks = {key: self.archives[key[1]].take(key[2]).task(key, self.table)} | self.tasks

    def keep_archived_rows(self, name: str) -> None:
        """Free no row because an archived epoch has settled it, since the task is going back."""
        self.table.drop_column(_archived_column(name))

    # Removing

    def note_dropped(self, slots: Slots, drop: wire.DropInfo, epoch: int = 0) -> None:
        """Record why these rows were dropped, if the partition keeps dropped rows."""
        if limit := self.schema.declared.keep_dropped:
            self.dropped.note(self.table.ids[slots], drop, epoch, limit)

    def remove(self, slots: Slots) -> None:
        if self.dropped:
            self.dropped.add_copies(self.table, slots)
        self._release(self.table, slots, self.ids_by_key)
        self._unlist(slots)

    def _unlist(self, slots: Slots) -> None:
        """Take rows out of the table and of all counts, but free nothing of theirs."""
        table = self.table
        for task in self.tasks.values():
            task.forget(slots)
        self.coverage.remove(table, slots)
        if groups := table.values("group", slots):
            self.groups.remove_rows(filter(None, groups))
            self.regroup(group for group in groups if group and group.live)
            table.columns["group"][slots] = None
        table.remove(slots)

    def _release(self, table: Table, slots: Slots, ids_by_key: dict[str, int]) -> None:
        """Free the blobs, keys and tags of rows that leave, or have left."""
        self.blobs.release(table.cells.blobs(slots))
        columns = table.columns
        if "key" in columns:
            keys, ids = columns["key"][slots].tolist(), table.ids[slots].tolist()
            for key, id in zip(keys, ids, strict=True):
                if ids_by_key.get(key) == id:  # or else a later row has it
                    del ids_by_key[key]
        for name in ("key", "tags"):
            if name in columns:
                self.usage.hold(-wire.metadata_bytes(columns[name][slots].tolist()))
                columns[name][slots] = None

    def clear(self, ids: Ids) -> SlicedWork:
        """Remove these rows. They use capacity until the returned work ends."""
        table = self.table
        slots, old, ids_by_key = table.slots_of(ids), table.without_sparse_cells(), self.ids_by_key
        self.invalidate(self.groups_at(slots))
        self.blobs.unpin(table.cells.sparse_entries(slots).cells)
        self._unlist(slots)

        def release() -> SlicedWork:
            for part in slices(len(slots)):
                self._release(old, slots[part], ids_by_key)
                yield

        return chain(release(), self.dropped.clear(ids))

    def empty(self) -> SlicedWork:
        """Remove every row in constant time. They use capacity until the returned work ends."""
        groups = self._groups_in_use()
        self.invalidate(
            group for group in groups if group.live or self.groups.sized.get(group.key) is group
        )
        for group in groups:
            group.live = 0
        for task in self.tasks.values():
            task.forget_all()
        self.coverage.remove_all()
        ids_by_key, self.ids_by_key = self.ids_by_key, {}
        forgetting = self.groups.forget_all()
        rows = self._release_rows(self.table.take_all(), ids_by_key)
        return chain(forgetting, rows, self.dropped.empty())

    def _groups_in_use(self) -> set[GroupRecord]:
        """The groups that are reachable other than through their own rows."""
        groups = {*self.groups.running.values(), *self.groups.started}
        for task in self.tasks.values():
            groups.update(task.changes.regrouped if task.changes else ())
            for step in task.steps.values():
                groups.update(filter(None, step.groups or ()))
        return groups

    def _release_rows(self, old: Table, ids_by_key: dict[str, int]) -> SlicedWork:
        for part in slices(old.end):
            slots = old.alive[part].nonzero()[0] + part.start
            self._release(old, slots, ids_by_key)
            if "group" in old.columns:
                old.columns["group"][part] = None
            yield

    def free_settled(self, slots: Slots) -> None:
        """Remove those of these rows that every declared task has settled, in some epoch."""
        if not self.schema.declared.tasks:
            return
        for name in self.schema.declared.tasks:
            settled = [task.states[slots] == SETTLED for task in self.epochs(name)]
            if not settled:
                return
            if name in self.archives and _archived_column(name) in self.table.columns:
                settled.append(self.table.columns[_archived_column(name)][slots] != 0)
            slots = slots[reduce(np.logical_or, settled)]
        if len(slots):
            self.freed += len(slots)
            self.remove(slots)


def _archived_column(task: str) -> str:
    """The name of the column that marks the rows which a task's archived epochs have settled."""
    return f"settled by {task}"


def _bytes_written(fact: facts.RowsWritten) -> int:
    values = sum(each.nbytes for each in (*fact.blobs, *(fact.shared or ())))
    return values + wire.metadata_bytes([*(fact.keys or ()), *(fact.tags or ())])


def _select_rows(fact: facts.RowsWritten, rows: list[int]) -> facts.RowsWritten:
    grouping, version = fact.grouping, fact.version
    if isinstance(grouping, wire.FixedGroups):
        grouping = wire.FixedGroups([grouping.keys[row] for row in rows], grouping.size)
    return replace(
        fact,
        rows=len(rows),
        cells=fact.cells[rows],
        keys=fact.keys and [fact.keys[row] for row in rows],
        tags=fact.tags and [fact.tags[row] for row in rows],
        grouping=grouping,
        version=[version[row] for row in rows] if isinstance(version, list) else version,
        absent=None if fact.absent is None else fact.absent[rows],
    )


def merge_tags(old: bytes | None, new: bytes | None) -> bytes | None:
    if old is None or new is None:
        return old or new
    return msgpack.encode(msgpack.decode(old) | msgpack.decode(new))
