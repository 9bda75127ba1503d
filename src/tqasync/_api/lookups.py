"""Access to rows that consumes nothing: the work behind `Queue.find` and `Queue.get`."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
from msgspec import msgpack
from tensordict import TensorDict

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._client.context import ClientContext
from tqasync._client.streaming.options import fillers
from tqasync._codec.tags import plain
from tqasync._schema import FieldKey, field_name
from tqasync.errors import ConfigError, DataLost
from tqasync.meta import BatchMeta


def field_names(fields: Sequence[FieldKey] | None) -> tuple[str, ...] | None:
    return None if fields is None else tuple(map(field_name, checks.list_of("fields", fields)))


def wanted_tags(where: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `where`, with its values as a put would have stored them."""
    try:
        stored = msgpack.decode(msgpack.encode(where or {}, enc_hook=plain))
        return msgspec.convert(stored, dict[str, Any])
    except (TypeError, ValueError) as error:
        raise ConfigError(f"where must map tag names to plain values: {error}") from None


async def get(
    client: ClientContext,
    meta: BatchMeta,
    names: tuple[str, ...] | None,
    pad: Mapping[FieldKey, Any] | None,
    timeout: float | None,
) -> TensorDict:
    connection = client.connection
    if not client.check_meta(meta):
        return TensorDict({}, batch_size=[0])
    row_metadata = wire.RowMetadata(wire.pack_ids(meta.ids), list(meta.keys))
    while True:
        locate = wire.Locate(connection.new_id(), meta.partition, row_metadata.ids, names)
        located, run = await connection.call(locate, timeout), connection.run
        try:
            assert isinstance(located, wire.Located)
            pad_values = fillers(pad, list(located.layout.fields))
            read = client.reader.read(
                meta.partition, located.layout, row_metadata, [len(meta)], pad=pad_values
            )
            return (await client.watchdog.watch(read, "storage to answer a read", timeout))[0]
        except DataLost:
            if not await connection.has_restarted(run):  # a new one keeps no blob for a reader
                raise
        finally:
            connection.notify(wire.Cancel(locate.id))
