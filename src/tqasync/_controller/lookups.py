"""Answers the requests that look up rows, and change nothing durable."""

from collections.abc import Iterable

import numpy as np
from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger, Partition, Slots
from tqasync._controller.state.bookkeeping import read_bytes
from tqasync._controller.state.dropped import metadata_of
from tqasync._controller.state.table import Table
from tqasync._formatting import abbreviate, show_count, show_rows
from tqasync._schema import show_field
from tqasync.errors import ConfigError, NotFound

_FEW_ROWS = 1024  # up to which looking at a repeated row again is quicker than finding repeats


def find(ledger: Ledger, session: Session, request: wire.Find) -> wire.Found:
    partition = ledger.partitions.get(request.partition)
    if request.dropped:
        return _find_dropped(partition, session, request, ledger.lineage)
    known = partition.ids_of(request.keys or ()) if partition else {}
    if missing := [key for key in request.keys or () if key not in known]:
        raise NotFound(
            f"partition {request.partition!r} has no row with key "
            f"{abbreviate(map(repr, missing), len(missing))}: it was never put, "
            "or was freed or cleared",
            keys=missing,
        )
    if partition is None:
        return wire.Found(request.id, wire.RowMetadata(b""), ())

    table = partition.table
    if request.keys is None:
        slots = table.live()
    else:
        slots = table.slots_of(np.array([known[key] for key in request.keys], np.int64))
    slots, fields = _filter(partition, table, slots, request)
    return wire.Found(request.id, partition.row_metadata(slots), fields, lineage=ledger.lineage)


def _find_dropped(
    partition: Partition | None, session: Session, request: wire.Find, lineage: int
) -> wire.Found:
    if partition is None or not partition.schema.declared.keep_dropped:
        raise ConfigError(
            f"partition {request.partition!r} keeps no dropped rows: call "
            f"declare({request.partition!r}, keep_dropped=N) before any is dropped"
        )
    _warn_if_trimmed(partition, session)
    is_filtered = request.where or request.lost or (request.keys, request.fields) != (None, None)
    ids = partition.dropped.ids()[: None if is_filtered else request.limit]
    table = partition.dropped.gather(ids, partition.table)
    slots = np.arange(len(ids))
    if request.keys is not None:
        latest = dict(zip(table.values("key", slots) or (), slots.tolist(), strict=False))
        if missing := [key for key in request.keys if key not in latest]:
            raise NotFound(
                f"{partition} keeps no dropped row with key "
                f"{abbreviate(map(repr, missing), len(missing))}: it was not dropped, was "
                "cleared, or has given way to later rows",
                keys=missing,
            )
        slots = np.array([latest[key] for key in request.keys], np.intp)
    slots, fields = _filter(partition, table, slots, request)
    drops = partition.dropped.drops(ids[slots])
    return wire.Found(request.id, metadata_of(table, slots), fields, drops, lineage)


def _warn_if_trimmed(partition: Partition, session: Session) -> None:
    """Tell a caller who gets fewer rows than `keep_dropped` that writes took the room of others."""
    dropped, wanted = partition.dropped, partition.schema.declared.keep_dropped or 0
    if dropped.trimmed and len(dropped) < wanted:
        text = (
            f"{partition} has keep_dropped={wanted:,}, but keeps {show_count(len(dropped), 'row')}"
            f": writes have taken the room of {dropped.trimmed:,} more. To keep them, raise "
            "`capacity`, or keep producers from filling it, as `groups_per_version` does"
        )
        session.send(wire.Notice(text))
        dropped.trimmed = 0


def _filter(
    partition: Partition, table: Table, slots: Slots, request: wire.Find
) -> tuple[Slots, tuple[str, ...]]:
    """Those of these rows that pass a request's filters, and the fields that they all have."""
    if request.lost:
        slots = slots[table.cells.using(slots, partition.blobs.lost())]
    if request.where:
        wanted = request.where.items()
        tags = table.values("tags", slots) or [None] * len(slots)
        matches = [data and wanted <= msgpack.decode(data).items() for data in tags]
        slots = slots[np.array(matches, bool)]
    if request.fields is None:
        fields = _common_fields(table, slots[: request.limit])
    elif (resolved := partition.resolve(request.fields)) is None:
        fields, slots = request.fields, slots[:0]
    else:
        fields, slots = resolved, slots[table.having(slots, resolved)]
    return slots[: request.limit], fields


def find_deleted(ledger: Ledger, session: Session, request: wire.FindDeleted) -> wire.FoundDeleted:
    gone = [name for name in request.partitions if name not in ledger.partitions]
    return wire.FoundDeleted(request.id, gone)


def locate(ledger: Ledger, session: Session, request: wire.Locate) -> wire.Located:
    """Find the cells of rows, and pin their blobs until the client releases the request."""
    partition = ledger.partitions.get(request.partition)
    if partition is None:
        raise NotFound(f"partition {request.partition!r} was deleted, with its rows")
    table, ids = partition.table, wire.unpack_ids(request.ids)
    slots, found = table.search(ids)
    absent, keeps_dropped = ids[~found].tolist(), partition.schema.declared.keep_dropped
    if gone := partition.dropped.unknown(absent):
        raise NotFound(
            f"{partition} no longer has {show_rows(gone, [None] * len(gone))}: "
            "rows go when they are cleared, or acked by every declared task"
            + (", and dropped ones give way to later rows" if keeps_dropped else ""),
            ids=gone,
        )
    if absent:
        table = partition.dropped.gather(np.unique(ids), table)
        slots = table.slots_of(ids)
    distinct = slots if len(slots) <= _FEW_ROWS else np.unique(slots)
    if request.fields is None:
        fields = _common_fields(table, distinct)
    else:
        fields = _present_fields(partition, table, distinct, request.fields)
    bookkeeping, nbytes = ledger.bookkeeping, read_bytes(len(slots), len(fields))
    if nbytes > bookkeeping.ceiling:
        size = f"{show_count(len(slots), 'row')} of {show_count(len(fields), 'field')}"
        what, remedy = f"a get of {size} from {partition}", "get fewer rows or fields at a time"
        raise ConfigError(bookkeeping.too_large(what, nbytes, bookkeeping.ceiling, remedy))
    cells = table.cells_at(slots, fields)

    def unpin() -> None:
        partition.readers -= 1
        ledger.blobs.unpin(cells)

    partition.readers += 1
    ledger.blobs.pin(cells)
    session.holds[request.id] = unpin
    return wire.Located(request.id, partition.layout(fields, cells, partition.schema.generation))


def _common_fields(table: Table, slots: Slots) -> tuple[str, ...]:
    counts = zip(table.fields, table.cells.count(slots), strict=True)
    return tuple(name for name, count in counts if count == len(slots) or name in table.optional)


def _present_fields(
    partition: Partition, table: Table, slots: Slots, wanted: Iterable[str]
) -> tuple[str, ...]:
    known = partition.schema.fields
    for name in wanted:
        fields = partition.resolve([name])
        if fields is None:
            raise NotFound(
                f"{partition} has no field {show_field(name)}; "
                f"its fields are {abbreviate(map(show_field, known), len(known)) or 'none'}"
            )
        if len(lacking := slots[~table.having(slots, fields)]):
            ids, keys = table.names(lacking)
            raise NotFound(
                f"{show_rows(ids, keys)} of {partition} lack field {show_field(name)}; "
                "find(..., fields=[...]) keeps the rows that have it",
                ids=ids,
                keys=keys,
            )
    return partition.resolve(wanted) or ()
