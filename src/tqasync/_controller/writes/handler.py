"""Handles `put` and `update`: checks a write, finds room for it, and commits it as one fact."""

from collections import ChainMap, Counter
from dataclasses import dataclass, field
from functools import partial

import numpy as np
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.feed_interface import Feeds
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger, facts
from tqasync._controller.state.bookkeeping import write_bytes
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.partition import Partition, merge_tags
from tqasync._controller.state.table import Mask
from tqasync._controller.validation import check_header, oversized_tags
from tqasync._controller.writes.capacity import CapacityLimiter, ReserveOrWrite, RoomRequest
from tqasync._controller.writes.overdrafts import Overdrafts
from tqasync._schema import Inference, Schema, show_field
from tqasync.errors import ConfigError, NotFound, SchemaError, Sealed
from tqasync.protocols import Ids


@dataclass(frozen=True, slots=True)
class _Reservation:
    """Room that is held for a write. Calling it gives the room up."""

    partition: Partition
    nbytes: int
    bookkeeping: int
    covered: int  # the bytes that the `reserve` of the write's group holds already
    group: GroupRecord | None
    claims: Counter[GroupRecord]

    def take(self) -> None:
        self._count(1)

    def __call__(self) -> None:
        self._count(-1)

    def _count(self, sign: int) -> None:
        self.partition.usage.reserve(sign * self.nbytes)
        self.partition.bookkeeping.reserve(sign * self.bookkeeping)
        if self.group and self.covered:
            self.partition.usage.reserve_unclaimed(-sign * self.covered)
            if claimed := self.claims.pop(self.group, 0) + sign * self.covered:
                self.claims[self.group] = claimed


@dataclass
class WriteHandler:
    """Takes reservations and writes from arrival to commit."""

    _ledger: Ledger
    _schedulers: Schedulers
    _limiter: CapacityLimiter
    _feeds: Feeds
    _overdrafts: Overdrafts
    _claims: Counter[GroupRecord] = field(default_factory=Counter)
    """How much of each open group's `reserve` is taken by its puts that are being stored."""

    def request(self, session: Session, request: ReserveOrWrite) -> None:
        """Answer a reservation or a write, or park it until it may proceed.

        If this raises an `Error`, the caller must call `Ledger.discard_write`.
        """
        ledger, header, reserved = self._ledger, request.header, False
        write = request if type(request) is wire.Write else None
        for blob in write.blobs if write else ():
            if blob.shared and blob.name not in ledger.blobs.kept_for:
                ledger.apply(facts.BlobShared(session.id, blob.name))
        if header.batch_id:
            retry = partial(self.request, session, request)
            if self._feeds.holds_back(session, request, retry):
                return
        if write and write.reservation is not None:
            room = session.holds.get(write.reservation)
            if isinstance(room, _Reservation):
                reserved = room.nbytes >= header.nbytes and room.bookkeeping >= write_bytes(header)
                session.release_hold(write.reservation)
        partition = ledger.partitions.get(header.partition)
        if partition is None and header.ids is not None:
            self._skip(session, request)  # updating cleared rows does nothing
            return
        if type(group := header.grouping) is int and (
            partition is None or group < partition.groups.first_id
        ):
            raise NotFound(f"partition {header.partition!r} was deleted, and this group with it")
        partition = partition or ledger.ensure(header.partition)
        overtaking = not reserved and self._limiter.must_queue(header)
        if not self._attempt(session, request, partition, reserved, overtaking):
            waiting = RoomRequest(session, partition, header)
            attempt = partial(self._attempt, session, request, partition, waiting=waiting)
            forget = partial(self._overdrafts.forget, waiting)
            self._overdrafts.watch(waiting, self._limiter.park(session, request, attempt, forget))

    def describe(self, session: Session, request: wire.Describe) -> wire.Described:
        if (partition := self._ledger.partitions.get(request.partition)) is None:
            return wire.Described(request.id, Schema(), self._limiter.capacity)
        return wire.Described(request.id, partition.schema, self._limiter.capacity_of(partition))

    def discard(self, session: Session, request: wire.Discard) -> None:
        self._ledger.apply(facts.BlobsDiscarded(request.blobs))

    def _attempt(
        self,
        session: Session,
        request: ReserveOrWrite,
        partition: Partition,
        reserved: bool = False,
        overtaking: bool = False,
        waiting: RoomRequest | None = None,
    ) -> bool:
        """Answer the request and return True, or return False if it must wait for room."""
        header, batch_id, schema = request.header, request.header.batch_id, partition.schema
        if batch_id and self._feeds.is_repeat(partition.name, batch_id):
            return self._skip(session, request)
        changes_schema = not schema.has(header.fields, header.inferred)
        is_stale = changes_schema and header.revision != schema.revision
        write = request if type(request) is wire.Write else None
        if is_stale or (write and self._must_be_stored_again(write, partition)):
            return self._skip(session, request, wire.Described(request.id, schema))
        if changes_schema:  # which may be another one than it was checked against on arrival
            check_header(self._ledger, request)
        if header.consumes:
            self._schedulers.check(header.consumes)
        ids = None if header.ids is None and header.keys is None else _targets(partition, header)
        adds_rows = header.rows > 0 if ids is None else bool((ids == facts.NEW).any())
        if header.ids is not None:
            if header.origin and header.origin_step is not None and self._ledger.fences:
                what = "cannot be updated, and nothing was written"
                self._schedulers.check_fence(header.origin, header.origin_step, header.ids, what)
            if not np.any(ids != facts.SKIP):
                # Its rows are gone, so it needs no room and fixes no field.
                return self._skip(session, request)
        if adds_rows and partition.sealed:
            raise Sealed(f"{partition} is sealed and takes no new rows; put them in another one")
        if header.no_default and (needs_none := _fields_needing_none(partition, header, ids)):
            reply = wire.Described(request.id, schema, needs_none=needs_none)
            return self._skip(session, request, reply)
        if batch_id:
            self._feeds.check_fields(partition, batch_id, header.fields)
        needed, group = header, None
        if header.grouping is not None:
            self._schedulers.prompts.check_put(partition, header)
            _check_groups(partition, header, ids)
            if isinstance(header.grouping, int):
                group = partition.groups.running[header.grouping]
                if group.reserved and (unclaimed := group.reserved - self._claims[group]) > 0:
                    needed = replace(header, nbytes=max(header.nbytes - unclaimed, 0))
        if not reserved and (header.nbytes or header.rows):
            urgent = batch_id and self._feeds.is_urgent(partition, batch_id, header.nbytes)
            may_wait = adds_rows and not (group or urgent or (waiting and waiting.may_overdraw))
            has_room = self._limiter.has_room(partition, needed, adds_rows=may_wait)
            if self._limiter.earmarks and may_wait and has_room and header.nbytes:
                has_room = not self._limiter.is_earmarked(partition, header)
            if not has_room or (overtaking and may_wait and header.nbytes):
                return False

        if write:
            written = self._commit(session, write, partition, ids)
            if partition.schema.widenings is not schema.widenings:
                _report_widening(session, partition, schema)
            session.send(written)
        else:
            nbytes, covered = header.nbytes, header.nbytes - needed.nbytes
            room = _Reservation(
                partition, nbytes, write_bytes(header), covered, group, self._claims
            )
            room.take()
            session.holds[request.id] = room
            capacity = self._limiter.capacity_of(partition)
            session.send(wire.Reserved(request.id, capacity, self._ledger.lineage))
        return True

    def _commit(
        self, session: Session, write: wire.Write, partition: Partition, ids: Ids | None
    ) -> wire.Written:
        """Apply a write, consume its input rows, and build the reply."""
        header, first = write.header, self._ledger.next_row
        version = header.version
        if header.version_is_default and isinstance(version, int):  # a deletion may have reset it
            version = min(version, partition.version)
        if write.tags:
            self._schedulers.check_tags(partition.name, write.tags)
            if ids is not None:
                self._check_merged_tags(partition, ids, write.tags)
        if header.rows:
            if write.shared:
                cells = _cells_with_shared(write, write.shared)
            else:
                cells = wire.unpack_cells(write.cells, header.rows, len(header.fields))
            self._ledger.apply(
                facts.RowsWritten(
                    partition.name, header.rows, ids, header.fields, write.blobs, cells,
                    header.keys, write.tags, header.grouping, version, header.inferred,
                    _absent_cells(header) if header.absent else None, header.version_is_default,
                    write.shared,
                )
            )  # fmt: skip
        if header.batch_id:
            added = self._ledger.next_row - first
            self._feeds.record_commit(partition, header.batch_id, added, header.fields)
        row_metadata = group_ids = None
        if ids is not None and header.keys:
            given = np.where(ids == facts.NEW, first + (ids == facts.NEW).cumsum() - 1, ids)
            row_metadata = partition.row_metadata(partition.table.slots_of(given))
        elif header.grouping and type(header.grouping) is wire.FixedGroups:
            groups = map(partition.groups.sized.get, header.grouping.keys)
            group_ids = [group.id if group else None for group in groups]
        if header.consumes:
            self._schedulers.prompts.hold_for_put(session, partition, header)
            self._schedulers.consume(header.consumes)
        schema = partition.schema if partition.schema.revision != header.revision else None
        version = version if type(version) is int else partition.version
        lineage = self._ledger.lineage
        return wire.Written(write.id, first, row_metadata, schema, version, group_ids, lineage)

    def _check_merged_tags(self, partition: Partition, ids: Ids, tags: list[bytes | None]) -> None:
        """Refuse an update that is within the limit on tags, but would take a row beyond it."""
        limits, rows = self._ledger.limits, (ids >= 0).nonzero()[0]
        before = partition.table.values("tags", partition.table.slots_of(ids[rows])) or ()
        for row, old in zip(rows.tolist(), before, strict=False):
            if wire.metadata_bytes([old, tags[row]]) > limits.max_tag_size:
                size = wire.metadata_bytes([merge_tags(old, tags[row])])
                if size > limits.max_tag_size:
                    raise oversized_tags(limits, row, size)

    def _must_be_stored_again(self, write: wire.Write, partition: Partition) -> bool:
        """Whether a blob is on a dead unit, or shared with a deleted partition or older types."""
        blobs, schema = self._ledger.blobs, partition.schema
        for blob in write.blobs:
            if blobs.is_lost(blob.name):
                return True
            if blob.shared and (record := blobs.record(blob.name)):
                generation = schema.generation + bool(schema.widened_by(write.header.fields))
                if record.usage is not partition.usage or record.generation != generation:
                    return True
        if write.shared:
            return not all(_is_usable(partition, write.header, each) for each in write.shared)
        return False

    def _skip(
        self, session: Session, request: ReserveOrWrite, reply: wire.Reply | None = None
    ) -> bool:
        """Answer a request without committing it, by default as if it had no rows. Returns True."""
        self._ledger.discard_write(request)
        session.send(reply or wire.Written(request.id, 0))
        return True


def _report_widening(session: Session, partition: Partition, before: Schema) -> None:
    """Have the writer log each field that it widened, unless that had only empty rows."""
    for name, old in ChainMap(*partition.schema.widenings[before.generation :]).items():
        if before.inferred.get(name) != Inference("empty"):
            new = partition.schema.fields[name]
            text = f"field {show_field(name)} of {partition} widens from {old} to {new}"
            session.send(wire.Notice(f"{text}: steps formed from now on have that type"))


def _targets(partition: Partition, header: wire.WriteHeader) -> Ids | None:
    """The id of the row that each row of a write changes, NEW or SKIP; None if all are new."""
    if header.ids is not None:
        ids = wire.unpack_ids(header.ids)
        return np.where(partition.table.search(ids)[1], ids, facts.SKIP)
    if header.keys is None or not (known := partition.ids_of(header.keys)):
        return None
    return np.array([known.get(key, facts.NEW) for key in header.keys], np.int64)


def _is_usable(partition: Partition, header: wire.WriteHeader, values: wire.SharedValues) -> bool:
    """Whether shared values are still stored, for this partition and with the write's types."""
    if partition.blobs.is_lost(values.blob):
        return False
    record, schema = partition.blobs.record(values.blob), partition.schema
    if values.is_new or record is None:
        return values.is_new
    return record.usage is partition.usage and all(
        name in schema.fields and schema.field_in(record.generation, name) == header.fields[name]
        for name in values.fields
    )


def _cells_with_shared(write: wire.Write, shared: list[wire.SharedValues]) -> wire.Cells:
    """All the cells of a write: its rows' own, and those of its shared values in every row."""
    rows, columns = write.header.rows, {name: at for at, name in enumerate(write.header.fields)}
    cells = np.empty((rows, len(columns), wire.CELL_WORDS), np.uint32)
    for values in shared:
        indexes = [columns.pop(name) for name in values.fields]
        cells[:, indexes] = wire.unpack_cells(values.cells, 1, len(indexes))
    cells[:, list(columns.values())] = wire.unpack_cells(write.cells, rows, len(columns))
    return cells


def _absent_cells(header: wire.WriteHeader) -> Mask:
    absent = np.zeros((header.rows, len(header.fields)), bool)
    for index, name in enumerate(header.fields):
        absent[(header.absent or {}).get(name, []), index] = True
    return absent


def _fields_needing_none(
    partition: Partition, header: wire.WriteHeader, ids: Ids | None
) -> tuple[str, ...]:
    """The fields in which a write has no value for a row that has none to keep."""
    if ids is None:
        return header.no_default
    table, needs_none = partition.table, []
    for name in header.no_default:
        targets = ids[(header.absent or {})[name]]
        slots = table.slots_of(targets[targets >= 0])
        if (
            name not in table.fields
            or facts.NEW in targets
            or not table.having(slots, [name]).all()
        ):
            needs_none.append(name)
    return tuple(needs_none)


def _check_groups(partition: Partition, header: wire.WriteHeader, ids: Ids | None) -> None:
    groups, grouping = partition.groups, header.grouping
    if isinstance(grouping, wire.FixedGroups):
        keys, targets = grouping.keys, [groups.sized.get(key) for key in grouping.keys]
    elif grouping in groups.running:
        keys, targets = [], [groups.running[grouping]] * header.rows
    else:
        raise ConfigError(f"this group of {partition} is over: put rows inside its `with` block")
    if ids is not None:
        old = (ids >= 0).nonzero()[0].tolist()
        held = partition.table.values("group", partition.table.slots_of(ids[old]))
        for row, group in zip(old, held or [None] * len(old), strict=True):
            if group is None or group is not targets[row]:
                raise SchemaError(
                    f"key {(header.keys or ())[row]!r} of {partition} names a row outside this "
                    "group, and rows cannot change groups: use a new key, or clear the row"
                )
        keys = [key for key, id in zip(keys, ids, strict=False) if id == facts.NEW]
    counts = dict.fromkeys(keys, 1)
    for key, count in (counts if len(counts) == len(keys) else Counter(keys)).items():
        assert isinstance(grouping, wire.FixedGroups)
        group = groups.sized.get(key)
        if group and group.size != grouping.size:
            raise SchemaError(
                f"group {key!r} of {partition} has group_size={group.size}, not "
                f"{grouping.size}: give every put of a group the same size"
            )
        if (total := count + (len(group.ids) if group else 0)) > grouping.size:
            raise SchemaError(
                f"group {key!r} of {partition} would have {total} rows, but its group_size is "
                f"{grouping.size}: give each group a key of its own"
            )
