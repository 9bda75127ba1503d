"""`Queue`: every call that a client can make."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, Self, TypeVar

from tensordict import TensorDict

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._api.arguments import declaration_of, field_names, wanted_tags
from tqasync._client.context import ClientContext, is_failure, target_ids
from tqasync._client.streaming.arguments import takes_arguments_of
from tqasync._client.streaming.options import StreamOptions, fillers
from tqasync._client.streaming.stream import Stream
from tqasync._client.writes.arguments import (
    Tags,
    build_request,
    checked_keys,
    fixed_groups,
    group_key,
)
from tqasync._client.writes.put import Group, put
from tqasync._codec.inputs import MANY_ROWS, Data
from tqasync._feeds.feed import Feed, FeedOptions
from tqasync._net.address import Address
from tqasync._schema import FieldKey
from tqasync.errors import DataLost, Timeout
from tqasync.meta import BatchMeta
from tqasync.status import Status

R = TypeVar("R", bound=wire.Reply)


class Queue:
    """A connection to a controller. Get one from `tqasync.open` or `tqasync.connect`.

    Any number of tasks of one event loop may use it at once, and every call is safe to cancel: a
    cancelled write has happened whole or not at all.

    Every call takes a `timeout`. If the controller itself is silent for that long and a few seconds
    more, the call raises `Disconnected`.
    """

    def __init__(self, client: ClientContext, address: Address) -> None:
        self._client = client
        self._address = address

    def __repr__(self) -> str:
        return f"<Queue at {self._address}>"

    @property
    def address(self) -> str:
        """What other processes pass to `connect`. It holds the token, so keep it out of logs."""
        return self._address.reveal()

    @property
    def page_url(self) -> str:
        """A link to the live page. It holds the token too."""
        return self._address.page_url()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._client.aclose(lost=is_failure(error))

    async def aclose(self) -> None:
        """Give back what open streams hold, and disconnect. An embedded controller stops."""
        await self._client.aclose(lost=False)

    async def declare(
        self,
        partition: str,
        *,
        tasks: Iterable[str] | None = None,
        ragged: Iterable[FieldKey] | Mapping[FieldKey, int] | None = None,
        dtypes: Mapping[FieldKey, Any] | None = None,
        producers: int | None = None,
        capacity: int | str | None = None,
        max_staleness: int | None = None,
        groups_per_version: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Say how a partition will be used. Later calls may repeat this and add to it.

        `tasks` are all that read it: a row is freed once each has acked or dropped it. `ragged`
        lists fields whose rows vary in length, or maps each to the axis on which they do.
        `dtypes` maps fields to torch dtypes, or to `object`. `producers` is how many names must
        `seal` it. `capacity` bounds its bytes, within the queue's. No step starts with a row more
        than `max_staleness` versions old, and `groups_per_version` paces `group` to match.
        """
        declaration = declaration_of(
            tasks, ragged, dtypes, producers, capacity, max_staleness, groups_per_version
        )
        name = _partition(partition)
        reply = await self._call(timeout, wire.Described, wire.Declare, name, declaration)
        self._client.writer.learn(name, reply.schema)

    async def put(
        self,
        partition: str,
        data: Data | None = None,
        *,
        keys: Sequence[str] | None = None,
        tags: Tags | None = None,
        consumes: BatchMeta | None = None,
        timeout: float | None = None,
        groups: Sequence[str | int] | None = None,
        group_size: int | None = None,
        version: int | None = None,
    ) -> BatchMeta:
        """Add rows, all or none, waiting for room if need be. Rows whose keys exist are updated.

        `consumes` acks those streamed rows in the same atomic step; if they are no longer leased,
        this raises `LeaseLost` and writes nothing. The tensors are yours again once this returns.

        `groups` names each row's group, which is complete at `group_size` rows. `version` is that
        of the policy that made the rows, by default the partition's current one.
        """
        grouping = fixed_groups(groups, group_size)
        return await put(
            self._client, _partition(partition), data, keys=keys, tags=tags, consumes=consumes,
            timeout=timeout, version=version, grouping=grouping,
        )  # fmt: skip

    def group(
        self,
        partition: str,
        key: str | int,
        *,
        consumes: BatchMeta | None = None,
        timeout: float | None = None,
    ) -> Group:
        """A group of any size: `async with tq.group(...) as group: await group.put(...)`.

        Each entry is a new group, which `key` only labels. `timeout` bounds the wait to enter.
        """
        limit = checks.seconds("timeout", timeout)
        return Group(self._client, _partition(partition), group_key(key), consumes, limit)

    async def drop_group(
        self, partition: str, key: str | int, *, timeout: float | None = None
    ) -> None:
        """Give up a group of a known size. Its rows are removed, and so are any that follow."""
        await self._call(timeout, wire.Done, wire.DropGroup, _partition(partition), group_key(key))

    async def set_version(
        self, partition: str, version: int, *, timeout: float | None = None
    ) -> None:
        """Say that the policy has reached this version. Repeating that is harmless."""
        number = checks.integer("version", version, least=0)
        await self._call(timeout, wire.Done, wire.SetVersion, _partition(partition), number)

    async def wait_version(
        self, partition: str, version: int, *, timeout: float | None = None
    ) -> int:
        """Return the current version, once it is at least this. A seal raises `Sealed`."""
        connection, limit = self._client.connection, checks.seconds("timeout", timeout)
        number = checks.integer("version", version, least=0)
        request = wire.WaitVersion(connection.new_id(), _partition(partition), number, limit)
        reply = await connection.call(request, limit)
        assert isinstance(reply, wire.Version)
        return reply.version

    async def update(
        self,
        meta: BatchMeta,
        data: Data | None = None,
        *,
        tags: Tags | None = None,
        timeout: float | None = None,
    ) -> None:
        """Add or replace fields of these rows, and merge tags into theirs.

        It never waits for room. Padding, and rows that have been cleared, are passed over.
        """
        writer = self._client.writer
        write = build_request(
            self._client.check_meta(meta).partition, data, tags, None, timeout, len(meta)
        )
        write.ids = target_ids(meta)
        write.origin = meta._lease_ref.task if meta._lease_ref else None
        # A restore may come during the upload.
        write.before_commit = lambda: self._client.check_meta(meta)
        with writer.deferring_acks(meta.partition, meta.ids):
            await writer.write(write)

    @takes_arguments_of(StreamOptions)
    def stream(self, options: StreamOptions) -> Stream:
        """Receive each row of a partition once for this `task`, as soon as it has `fields`.

        `batch_size` is per data-parallel rank, and is yielded in parts of `micro_batch_size`.
        Consumers without a `rank` compete for rows. docs/interface.md describes every argument.
        """
        return Stream(self._client, options)

    @takes_arguments_of(FeedOptions)
    def feed(self, options: FeedOptions) -> Feed:
        """Fill a partition from a source, and seal it: `async with tq.feed(...) as feed`.

        Workers read `batch_size` rows at a time, pass them through `transform` and put them, as
        far as the consumers' pace allows. docs/feeds.md describes every argument.
        """
        return Feed(self._client, self._address, options)

    async def ack(self, meta: BatchMeta, *, timeout: float | None = None) -> None:
        """Be done with these streamed rows. Acking twice is harmless."""
        await self._client.settle(meta, release=False, timeout=timeout)

    async def release(self, meta: BatchMeta, *, timeout: float | None = None) -> None:
        """Give these streamed rows back, to be delivered again."""
        await self._client.settle(meta, release=True, timeout=timeout)

    async def find(
        self,
        partition: str,
        *,
        keys: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        fields: Sequence[FieldKey] | None = None,
        lost: bool = False,
        limit: int | None = None,
        timeout: float | None = None,
    ) -> BatchMeta:
        """Name rows without consuming them: in the order of `keys`, or else of their puts.

        `where` keeps the rows whose tags have these values, and `fields` those that have them.
        `lost` keeps those with a field in a memory unit that is gone. `limit` keeps the first few.
        """
        found = await self._call(
            timeout,
            wire.Found,
            wire.Find,
            _partition(partition),
            checked_keys(keys),
            wanted_tags(where),
            field_names(fields),
            bool(lost),
            checks.integer_or_none("limit", limit),
        )
        return self._client.build_meta(partition, found.row_metadata, found.fields)

    async def get(
        self,
        meta: BatchMeta,
        fields: Sequence[FieldKey] | None = None,
        *,
        pad: Mapping[FieldKey, Any] | None = None,
        timeout: float | None = None,
    ) -> TensorDict:
        """Read these rows as they are now: `fields`, or else every field that all of them have."""
        timeout, names = checks.seconds("timeout", timeout), field_names(fields)
        client, connection = self._client, self._client.connection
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
                if not await connection.has_restarted(run):  # a restart drops the reader's blobs
                    raise
            finally:
                connection.notify(wire.Cancel(locate.id))

    async def seal(
        self,
        partition: str,
        *,
        producer: str | None = None,
        error: str | BaseException | None = None,
        force: bool = False,
        timeout: float | None = None,
    ) -> None:
        """No more rows will come, so streams end once they have had the rest.

        A partition declared with `producers=n` takes n distinct `producer` names, or `force`.
        With `error`, its consumers raise `ProducerFailed`.
        """
        if isinstance(error, BaseException):
            error = f"{type(error).__name__}: {error}"
        name, reason = (None if value is None else str(value) for value in (producer, error))
        await self._call(
            timeout, wire.Done, wire.Seal, _partition(partition), name, reason, bool(force)
        )

    async def clear(self, target: str | BatchMeta, /, *, timeout: float | None = None) -> None:
        """Remove these rows, or all of a partition's. Steps already formed still deliver them."""
        if isinstance(target, BatchMeta):
            many = len(target) >= MANY_ROWS
            ids = await self._client.threads.run(target_ids, target) if many else target_ids(target)
            await self._remove(timeout, wire.Clear, self._client.check_meta(target).partition, ids)
        else:
            await self._remove(timeout, wire.Clear, _partition(target))

    async def delete(self, partition: str, *, timeout: float | None = None) -> None:
        """Remove a partition with its schema, seal and tasks. Its streams raise `NotFound`."""
        await self._remove(timeout, wire.Delete, _partition(partition))
        self._client.writer.forget(partition)

    async def status(self, *, timeout: float | None = None) -> Status:
        """A snapshot of every partition and task, with a diagnosis of what holds them up."""
        return (await self._call(timeout, wire.StatusReply, wire.GetStatus)).status

    async def checkpoint(
        self,
        url: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copy the whole queue, as it is now, to a folder or an fsspec URL. Traffic goes on.

        The copy replaces an earlier one there once it is complete, and not before.
        """
        await self._client.checkpoints.save(url, storage_options, timeout)

    async def restore(
        self,
        url: str | os.PathLike[str],
        *,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Load a checkpoint into this queue, which must hold no rows. Waiting streams go on.

        Rows that had been delivered and not acked are delivered again.
        """
        await self._client.checkpoints.restore(url, storage_options, timeout)

    async def _remove(
        self, timeout: float | None, kind: type[wire.RpcRequest], *arguments: Any
    ) -> None:
        """Send a clear or a delete, and wait up to `timeout` for the bytes to be freed."""
        if not (await self._call(timeout, wire.Removed, kind, *arguments)).reclaimed:
            with suppress(Timeout):  # raising it would suggest that nothing was removed
                limit = checks.seconds("timeout", timeout)
                await self._call(limit, wire.Done, wire.Reclaim, limit)

    async def _call(
        self, timeout: float | None, expected: type[R], kind: type[wire.RpcRequest], *arguments: Any
    ) -> R:
        """Send a request of this `kind`, and return its reply, which is an `expected`."""
        connection = self._client.connection
        limit = checks.seconds("timeout", timeout)
        reply = await connection.call(kind(connection.new_id(), *arguments), limit)
        assert isinstance(reply, expected)
        return reply


def _partition(name: str) -> str:
    return checks.name("partition", name)
