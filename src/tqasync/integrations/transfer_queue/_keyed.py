"""The keyed calls. They go straight to the queue, and run on the link's thread."""

import logging
from typing import Any

from tensordict import TensorDict

from tqasync._formatting import abbreviate
from tqasync.integrations.transfer_queue import _objects as objects
from tqasync.integrations.transfer_queue._columns import Column, fields_among
from tqasync.integrations.transfer_queue._connection import ShimConnection
from tqasync.integrations.transfer_queue._index_service import IndexService
from tqasync.integrations.transfer_queue.keyed_meta import KVBatchMeta
from tqasync.integrations.transfer_queue.store import Write, native_key

logger = logging.getLogger("tqasync.integrations.transfer_queue.keyed")


def key_list(keys: list[str] | str) -> list[str]:
    names = [keys] if isinstance(keys, str) else keys
    if not isinstance(names, list) or not all(isinstance(key, str) for key in names):
        raise TypeError("keys must be a string or a list of strings")
    if not names:
        raise ValueError("the list of keys is empty")
    return names


async def put(
    link: ShimConnection,
    keys: list[str],
    partition: str,
    columns: dict[str, Column],
    tags: list[dict[Any, Any]],
) -> KVBatchMeta:
    native_tags = list(map(objects.to_native, tags))
    write = Write(partition, list(map(native_key, keys)), columns, native_tags)
    written = await link.joiner.put(write)
    for stored, given in zip(written.tags, tags, strict=True):
        stored.update(given or {})  # the caller gets its own values back, not their conversions
    return KVBatchMeta(keys, written.tags, partition, written.fields)


async def get(
    link: ShimConnection, keys: list[str], partition: str, wanted: list[str] | None
) -> TensorDict:
    rows = await link.store.find(partition, list(map(native_key, keys)))
    if len(rows) < len(keys):
        found = set(rows.keys)
        missing = [repr(key) for key in keys if native_key(key) not in found]
        absence = f"partition {partition!r} has no key {abbreviate(missing, len(missing))}"
        if not rows:
            raise ValueError(f"keys or partition were not found: {absence}")
        logger.warning("%s: the result has only the other rows", absence)
    if not (fields := set(fields_among(rows.fields))):
        raise ValueError(f"these rows of {partition!r} are not ready: no field is in all of them")
    if not (chosen := sorted(fields if wanted is None else fields.intersection(wanted))):
        return TensorDict({}, batch_size=[0])
    return await link.store.read(rows, chosen)


async def clear(link: ShimConnection, keys: list[str], partition: str) -> None:
    if link.info.reservation > 1:  # the actor must see these rows, to count them against it
        await link.ask(IndexService.notice, partition)
    if rows := await link.store.find(partition, list(map(native_key, keys))):
        await link.store.queue.clear(rows)
