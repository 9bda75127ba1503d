"""Checks the arguments of a put or an update, and describes the rows that a put has made."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, TypeAlias

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._client.context import ClientContext
from tqasync._client.writes.request import WriteRequest
from tqasync._codec.cost import MANY_ROWS
from tqasync._codec.inputs import Data, columns_of
from tqasync._codec.tags import decode_tags, encode_tags
from tqasync._schema import field_keys
from tqasync.errors import ConfigError, SchemaError
from tqasync.meta import BatchMeta

Tags: TypeAlias = Sequence[Mapping[str, Any] | None]


async def put(
    client: ClientContext,
    partition: str,
    data: Data | None,
    *,
    keys: Sequence[str] | None,
    tags: Tags | None,
    version: int | None,
    grouping: wire.Grouping | None,
    consumes: BatchMeta | None = None,
    timeout: float | None = None,
    key: wire.GroupKey | None = None,
) -> BatchMeta:
    """Write rows, and return their meta. `key` is that of an entered `Group`."""
    request = build_request(
        partition, data, tags, None if keys is None else _unique_keys(keys), timeout
    )
    rows = request.rows
    groups = tuple(grouping.keys) if type(grouping) is wire.FixedGroups else (key,) * rows
    if len(groups) != rows:
        raise SchemaError(f"groups needs a key for each of {rows} rows, but has {len(groups)}")
    request.grouping = grouping
    if version is not None:
        request.version = checks.integer("version", version, least=0)
    if request.keys or consumes is not None:
        written = await _write_deferring_acks(client, request, consumes)
    else:
        written = await client.writer.write(request)
    if rows < MANY_ROWS:
        return _meta_of(client, request, written, groups)
    return await client.threads.run(_meta_of, client, request, written, groups)


def _meta_of(
    client: ClientContext,
    request: WriteRequest,
    written: wire.Written,
    groups: tuple[wire.GroupKey | None, ...],
) -> BatchMeta:
    partition, rows = request.partition, request.rows
    if written.row_metadata:
        return client.build_meta(partition, written.row_metadata, request.columns)
    return BatchMeta(
        partition,
        tuple(range(written.first, written.first + rows)),
        tuple(request.keys) if request.keys else (None,) * rows,
        decode_tags(request.tags, rows),
        (False,) * rows,
        field_keys(request.columns),
        groups,
        (written.version,) * rows,
        _queue=client.connection.origin,
    )


async def _write_deferring_acks(
    client: ClientContext, request: WriteRequest, consumes: BatchMeta | None
) -> wire.Written:
    """Write, and hold back the automatic ack of streamed rows that the put may touch."""
    writer = client.writer
    request.consumes = None if consumes is None else client.lease_ref(consumes)
    with (
        writer.deferring_acks(request.partition, request.keys) if request.keys else nullcontext(),
        writer.deferring_acks(consumes.partition, consumes.ids) if consumes else nullcontext(),
    ):
        return await writer.write(request)


def fixed_groups(groups: Sequence[str | int] | None, size: int | None) -> wire.FixedGroups | None:
    """Check the `groups` and `group_size` of a put."""
    if groups is None and size is None:
        return None
    if groups is None or size is None:
        raise ConfigError("groups and group_size go together; for an unknown size, use tq.group")
    keys = [group_key(key) for key in checks.list_of("groups", groups)]
    return wire.FixedGroups(keys, checks.integer("group_size", size))


def group_key(key: Any) -> wire.GroupKey:
    what = "a group's key"
    if hasattr(key, "__index__"):
        return checks.integer(what, key, least=-(2**63))
    return checks.name(what, key)


def checked_keys(keys: Sequence[str] | None) -> list[str] | None:
    if keys is None:
        return None
    return [checks.name("a key", key) for key in checks.list_of("keys", keys)]


def _unique_keys(keys: Sequence[str]) -> list[str] | None:
    names = checked_keys(keys)
    if names and len(set(names)) < len(names):
        key, count = Counter(names).most_common(1)[0]
        raise SchemaError(
            f"key {key!r} is repeated {count} times in one put: give each row its own"
        )
    return names


def build_request(
    partition: str,
    data: Data | None,
    tags: Tags | None,
    keys: list[str] | None,
    timeout: float | None,
    rows: int | None = None,
) -> WriteRequest:
    """Build a write, and check that data, tags, keys and updated `rows` agree in number."""
    if tags is not None and (isinstance(tags, Mapping | str) or not isinstance(tags, Iterable)):
        raise SchemaError("tags must be a list with one dict per row")
    columns, length = columns_of(data)
    limit = None if timeout is None else checks.seconds("timeout", timeout)
    if length and tags is None and keys is None and rows is None:
        return WriteRequest(partition, columns, length, None, timeout=limit)
    encoded = None if tags is None else encode_tags(tags)
    counts = {
        "meta": rows,
        "data": length,
        "keys": None if keys is None else len(keys),
        "tags": None if encoded is None else len(encoded),
    }
    agreed = set(counts.values()) - {None}
    if len(agreed) != 1:
        listed = ", ".join(f"{what} has {n}" for what, n in counts.items() if n is not None)
        raise SchemaError(
            f"a write to partition {partition!r} needs one entry per row everywhere, but {listed}"
            if agreed
            else f"a put to partition {partition!r} needs data, keys or tags"
        )
    count = agreed.pop() or 0
    return WriteRequest(partition, columns if count else {}, count, encoded, keys, timeout=limit)
