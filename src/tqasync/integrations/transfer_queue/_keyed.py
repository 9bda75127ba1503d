"""TransferQueue's `kv_` functions, blocking and async. They go straight to the queue.

Each checks and encodes its arguments in the caller's thread, and does its I/O on the connection's.
"""

import logging
from typing import Any

from tensordict import TensorDict, TensorDictBase

from tqasync._codec.cuda_streams import wait_on_side_streams
from tqasync._formatting import abbreviate
from tqasync.integrations.transfer_queue import _encoding as encoding
from tqasync.integrations.transfer_queue._connection import PendingCall, ShimConnection, call_pair
from tqasync.integrations.transfer_queue._encoding import Column, Parser, native_key
from tqasync.integrations.transfer_queue._index_service import IndexService
from tqasync.integrations.transfer_queue._lifecycle import attached_connection
from tqasync.integrations.transfer_queue.keyed_meta import KVBatchMeta, check_unique, key_list
from tqasync.integrations.transfer_queue.store import Write

logger = logging.getLogger("tqasync.integrations.transfer_queue.keyed")


def _kv_put(
    key: str,
    partition_id: str,
    fields: TensorDict | dict[str, Any] | None = None,
    tag: dict[str, Any] | None = None,
    data_parser: Parser | None = None,
) -> PendingCall[KVBatchMeta]:
    """Add or replace fields of one row, and merge `tag` into its tags."""
    if fields is None and tag is None:
        raise ValueError("kv_put needs fields or a tag")
    conn, keys = attached_connection(), key_list([key])
    if fields is None or isinstance(fields, dict):
        packed = encoding.pack_row(fields, data_parser) if fields else {}
    elif isinstance(fields, TensorDictBase):
        packed = encoding.pack(fields, 1, data_parser)
    else:
        raise ValueError(f"fields must be a dict or a TensorDict, not {type(fields).__name__}")
    wait_on_side_streams(tag)
    return conn, _put(conn, keys, partition_id, packed, [tag or {}])


def _kv_batch_put(
    keys: list[str],
    partition_id: str,
    fields: TensorDict | None = None,
    tags: list[dict[str, Any]] | None = None,
    data_parser: Parser | None = None,
) -> PendingCall[KVBatchMeta]:
    """As `kv_put`, for a row per key. All are written, or none."""
    if fields is None and tags is None:
        raise ValueError("kv_batch_put needs fields or tags")
    if fields is not None and fields.batch_size[0] != len(keys):
        raise ValueError(f"there are {len(keys)} keys, but fields has {fields.batch_size[0]} rows")
    conn, keys = attached_connection(), key_list(keys)
    if tags is not None and len(tags) != len(keys):
        raise ValueError(f"there are {len(keys)} keys, but {len(tags)} tags")
    check_unique("keys", keys)
    packed = {} if fields is None else encoding.pack(fields, len(keys), data_parser)
    wait_on_side_streams(tags)
    return conn, _put(conn, keys, partition_id, packed, tags or [{}] * len(keys))


def _kv_batch_get(
    keys: list[str] | str, partition_id: str, select_fields: list[str] | str | None = None
) -> PendingCall[TensorDict]:
    """Read rows in the order of `keys`, less missing keys and fields that some row lacks."""
    conn = attached_connection()
    return conn, _get(conn, key_list(keys), partition_id, _field_list(select_fields))


def _kv_batch_get_by_meta(
    meta: KVBatchMeta, select_fields: list[str] | str | None = None
) -> PendingCall[TensorDict]:
    """As `kv_batch_get`, for the meta's keys and, by default, its fields."""
    if meta.partition_id is None:
        raise ValueError("this KVBatchMeta has no partition_id")
    wanted = _field_list(select_fields)
    if wanted is not None and (meta.fields is None or not set(wanted) <= set(meta.fields)):
        raise ValueError(f"{wanted} are not all among the meta's fields, {meta.fields}")
    return _kv_batch_get(meta.keys, meta.partition_id, meta.fields if wanted is None else wanted)


def _kv_list(partition_id: str | None = None) -> PendingCall[dict[str, dict[str, Any]]]:
    """List the tags of every keyed row, by partition and then by key, oldest first."""
    conn = attached_connection()
    return conn, conn.store.listing(partition_id)


def _kv_clear(keys: list[str] | str, partition_id: str) -> PendingCall[None]:
    """Remove these rows. Missing keys are ignored."""
    conn = attached_connection()
    return conn, _clear(conn, key_list(keys), partition_id)


kv_put, async_kv_put = call_pair(_kv_put)
kv_batch_put, async_kv_batch_put = call_pair(_kv_batch_put)
kv_batch_get, async_kv_batch_get = call_pair(_kv_batch_get)
kv_batch_get_by_meta, async_kv_batch_get_by_meta = call_pair(_kv_batch_get_by_meta)
kv_list, async_kv_list = call_pair(_kv_list)
kv_clear, async_kv_clear = call_pair(_kv_clear)


async def _put(
    conn: ShimConnection,
    keys: list[str],
    partition: str,
    packed: dict[str, Column],
    tags: list[dict[Any, Any]],
) -> KVBatchMeta:
    native_tags = list(map(encoding.encode_tag, tags))
    write = Write(partition, list(map(native_key, keys)), packed, native_tags)
    written = await conn.batcher.put(write)
    for stored, given in zip(written.tags, tags, strict=True):
        stored.update(given or {})  # the caller gets its own values back, not their conversions
    return KVBatchMeta(keys, written.tags, partition, written.fields)


async def _get(
    conn: ShimConnection, keys: list[str], partition: str, wanted: list[str] | None
) -> TensorDict:
    rows = await conn.store.find(partition, list(map(native_key, keys)))
    if len(rows) < len(keys):
        found = set(rows.keys)
        missing = [repr(key) for key in keys if native_key(key) not in found]
        problem = f"partition {partition!r} has no key {abbreviate(missing, len(missing))}"
        if not rows:
            raise ValueError(f"keys or partition were not found: {problem}")
        logger.warning("%s: the result has only the other rows", problem)
    if not (fields := set(encoding.fields_among(rows.fields))):
        raise ValueError(f"these rows of {partition!r} are not ready: no field is in all of them")
    if not (chosen := sorted(fields if wanted is None else fields.intersection(wanted))):
        return TensorDict({}, batch_size=[0])
    return await conn.store.read(rows, chosen)


async def _clear(conn: ShimConnection, keys: list[str], partition: str) -> None:
    if conn.info.reservation > 1:  # these rows must use up reserved indexes first
        await conn.rpc(IndexService.index_new_rows, partition)
    if rows := await conn.store.find(partition, list(map(native_key, keys))):
        await conn.store.queue.clear(rows)


def _field_list(fields: list[str] | str | None) -> list[str] | None:
    return [fields] if isinstance(fields, str) else fields
