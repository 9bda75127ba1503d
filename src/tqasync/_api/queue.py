"""`Queue`: every call that a client can make."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, Self

import msgspec
from tensordict import TensorDict

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._client.buffered import Writer, Writers
from tqasync._client.context import ClientContext, is_failure, target_ids
from tqasync._client.put import Group, put
from tqasync._client.streaming.options import StreamOptions, fillers, takes_arguments_of
from tqasync._client.streaming.stream import Stream
from tqasync._client.writes.arguments import (
    Tags,
    Versions,
    build_request,
    checked_keys,
    declared_types,
    group_key,
    put_request,
)
from tqasync._client.writes.outputs import forget_steps_in_hand, lineage_in_hand
from tqasync._client.writes.shared_values import Shared
from tqasync._codec.inputs import MANY_ROWS, Data
from tqasync._codec.nesting import NestingError, check_nesting
from tqasync._codec.tags import to_builtin
from tqasync._feeds.feed import Feed, FeedOptions
from tqasync._net.address import Address
from tqasync._schema import FieldKey, field_name
from tqasync._settings import StrPath
from tqasync._sizes import parse_size
from tqasync.errors import ConfigError, DataLost, Timeout
from tqasync.meta import BatchMeta, Drop
from tqasync.status import Status


class Queue:
    """A connection to a controller. Get one from `tqasync.open` or `tqasync.connect`.

    Any number of tasks of one event loop may use it at once. Every call is safe to cancel: a
    cancelled call has taken effect whole or not at all, and the queue stays usable.

    Every call but `aclose` takes a `timeout` in seconds, and None waits without limit. Beside the
    errors that each call lists, any may raise these.

    Raises:
        ConfigError: An argument is wrong, or the call exceeds one of the controller's limits.
        Disconnected: The queue is closed, the controller or the storage cannot be reached, or the
            controller is silent for a few seconds past `timeout`. The call has then taken effect
            whole or not at all.
    """

    def __init__(self, client: ClientContext, address: Address) -> None:
        self._client = client
        client.has_queue = True
        self._address = address
        self._request = client.connection.request
        self._encoder_of = client.writes.encoders.get
        self._writers = Writers(client)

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

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._client.aclose(lost=is_failure(error))

    async def aclose(self) -> None:
        """Give back what open streams hold, and disconnect. An embedded controller stops.

        Cancelling this call does not interrupt the closing.
        """
        await self._client.aclose(lost=False)

    async def declare(
        self,
        partition: str,
        *,
        tasks: Iterable[str] | None = None,
        ragged: Iterable[FieldKey] | Mapping[Any, int] | None = None,
        dtypes: Mapping[Any, Any] | None = None,
        producers: int | None = None,
        capacity: int | str | None = None,
        max_staleness: int | None = None,
        groups_per_version: int | None = None,
        on_stale: Literal["drop", "retry", "wait"] | None = None,
        paced_by: str | None = None,
        keep_dropped: int | None = None,
        timeout: float | None = None,
    ) -> None:
        """Say how a partition will be used. Later calls may repeat this and add to it.

        A cancelled call has declared all or nothing, and can be repeated.

        Args:
            partition: The partition's name.
            tasks: All tasks that read it. A row is freed once each has acked or dropped it.
            ragged: The fields whose rows vary in length, or a mapping from each to the axis of a
                row that varies, which may count from the end.
            dtypes: A mapping from fields to torch dtypes, or to `object`.
            producers: How many distinct names must `seal` it.
            capacity: A bound on its bytes, such as "64MB", within the queue's capacity.
            max_staleness: No step starts with a row that is more versions old than this.
            groups_per_version: How many groups `group` admits for each version.
            on_stale: "drop", the default, drops a stale group. "retry" also delivers its prompt
                again. "wait" has steps take, and wait for, the groups that would go stale.
            paced_by: The task that trains on the groups, if others sample groups too. Admission
                and `on_stale` count its steps.
            keep_dropped: Keep so many of the latest dropped rows for `find`, in room that no write
                needs.
            timeout: Seconds to wait for the controller.

        Raises:
            ConfigError: The call contradicts an earlier one.
            SchemaError: `ragged` or `dtypes` does not fit a field that the partition already has.
        """
        names = {checks.name("a task", task) for task in checks.list_of("tasks", tasks or ())}
        declaration = msgspec.structs.replace(
            declared_types(ragged, dtypes),
            tasks=tuple(sorted(names)),
            producers=checks.integer_or_none("producers", producers),
            capacity=None if capacity is None else parse_size(capacity),
            max_staleness=checks.integer_or_none("max_staleness", max_staleness, least=0),
            groups_per_version=checks.integer_or_none("groups_per_version", groups_per_version),
            on_stale=checks.one_of("on_stale", on_stale, ("drop", "retry", "wait", None)),
            paced_by=None if paced_by is None else checks.name("paced_by", paced_by),
            keep_dropped=checks.integer_or_none("keep_dropped", keep_dropped, least=0) or None,
        )
        name = _partition(partition)
        reply = await self._request(timeout, wire.Declare, name, declaration)
        self._client.writes.encoders.learn(name, reply.schema)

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
        version: Versions | None = None,
        shared: Shared | None = None,
    ) -> BatchMeta:
        """Add rows, all or none, waiting for room if need be, and return their `BatchMeta`.

        The tensors are yours again once this returns. A cancelled put has happened whole or not at
        all: give `keys` to make a retry idempotent.

        Args:
            partition: The partition's name. It appears on first use.
            data: A TensorDict, or a mapping from fields to columns with one value for each row.
            keys: A name for each row. A row whose key exists is updated.
            tags: A dict of plain values for each row.
            consumes: Streamed rows, which are acked in the same atomic step.
            timeout: Seconds to wait for room and for storage.
            groups: The key of each row's group.
            group_size: The number of rows at which such a group is complete.
            version: That of the policy that made the rows, or one for each; by default the
                partition's current one.
            shared: A value for each of some fields, which every row has. It is stored and sent
                once, and reads back as if each row had been put with `[value]`.

        Raises:
            SchemaError: The data is no table, repeats a key, has a field that is shared, or does
                not fit the partition's fields or its group's size.
            Sealed: The partition takes no more rows.
            Full: There is no room, and waiting would not make any.
            Timeout: The time ran out. Nothing was written.
            LeaseLost: The rows of `consumes` are no longer leased. Nothing was written.
        """
        request = put_request(
            partition, data, keys, tags, timeout, groups, group_size, version, shared,
            self._encoder_of,
        )  # fmt: skip
        if consumes is None:
            request.lineage = lineage_in_hand(self._client.connection)
        return await put(self._client, request, consumes)

    def writer(
        self, partition: str, *, buffer_size: int | str = "16MB", timeout: float | None = None
    ) -> Writer:
        """Return a writer, which buffers puts: `async with tq.writer(...) as writer`.

        Its `put` returns once the rows are copied, and they are committed in the background. A
        clean exit waits for that. An exception or a cancellation commits those that have room.

        Args:
            partition: The partition's name. It appears on first use.
            buffer_size: The memory, such as "64MB", from which on a put waits for earlier ones.
            timeout: Seconds that a write may wait for room and for storage, before it is refused.
        """
        size, limit = parse_size(buffer_size), checks.seconds("timeout", timeout)
        return Writer(self._writers, _partition(partition), size, limit)

    def group(
        self,
        partition: str,
        key: str | int,
        *,
        consumes: BatchMeta | None = None,
        timeout: float | None = None,
        deadline: float | None = None,
        shared: Shared | None = None,
        reserve: int | str | None = None,
    ) -> Group:
        """Return a group of any size: `async with tq.group(...) as group: await group.put(...)`.

        An exception or a cancellation in the block drops the group's rows, and gives back those of
        `consumes`. So does a cancellation during the wait to enter.

        Args:
            partition: The partition's name.
            key: A label. Each entry is a new group, even with the same key.
            consumes: Streamed rows, which are acked when the block completes the group.
            timeout: Seconds to wait, on entering, for room and for admission.
            deadline: Seconds from admission after which the controller drops the group, and takes
                its prompt back. An `async` block is cancelled then.
            shared: A value for each of some fields, which every row of the group has. It is copied
                on entering, and stored and sent once, however many puts the group makes.
            reserve: Enter only with this much room, such as "50MB". It is kept for its puts.

        Raises:
            Full: On entering, if `reserve` is over the capacity, or no room for it will come.
            Timeout: On entering, if the time ran out. From the block, if its deadline passed.
            LeaseLost: From the block, if `drop_group` or a `lease_timeout` has ended the group.
            Sealed: On entering or in the block, if the partition is sealed.
        """
        limit = checks.seconds("timeout", timeout)
        deadline = checks.positive_seconds("deadline", deadline)
        name, label = _partition(partition), group_key(key)
        room = 0 if reserve is None else parse_size(reserve)
        return Group(self._client, name, label, consumes, limit, deadline, shared, room)

    async def drop_group(
        self, partition: str, key: str | int, *, timeout: float | None = None
    ) -> None:
        """Give up a group, from any client. Its rows are removed.

        A group of a known size also loses the rows that follow. Each `group` block that is running
        under this key gives its prompt back, and raises `LeaseLost` at its next put or its exit.
        A cancelled call has dropped the whole group or none of it.

        Args:
            partition: The partition's name.
            key: The group's key, as in `put(groups=...)` or `group`.
            timeout: Seconds to wait for the controller.
        """
        await self._request(timeout, wire.DropGroup, _partition(partition), group_key(key))

    async def set_version(
        self, partition: str, version: int, *, timeout: float | None = None
    ) -> None:
        """Say that the policy has reached a version.

        Repeating the call is harmless, after a cancellation too.

        Args:
            partition: The partition's name.
            version: The new version, from 0.
            timeout: Seconds to wait for the controller.

        Raises:
            ConfigError: The version goes back further than a lagging rank could.
            LeaseLost: The caller's step is from before a `restore(replace=True)`.
        """
        number = checks.integer("version", version, least=0)
        lineage = lineage_in_hand(self._client.connection)
        await self._request(timeout, wire.SetVersion, _partition(partition), number, lineage)
        self._writers.note_version(partition, number)

    async def wait_version(
        self, partition: str, version: int, *, timeout: float | None = None
    ) -> int:
        """Return the partition's version, once it is high enough. Cancelling changes nothing.

        Args:
            partition: The partition's name.
            version: The lowest version to return.
            timeout: Seconds to wait.

        Raises:
            Sealed: The partition was sealed first.
            LeaseLost: A `restore(replace=True)` lowered the version meanwhile.
            Timeout: The time ran out.
        """
        limit = checks.seconds("timeout", timeout)
        number = checks.integer("version", version, least=0)
        reply = await self._request(limit, wire.WaitVersion, _partition(partition), number, limit)
        self._writers.note_version(partition, reply.version)
        return reply.version

    async def update(
        self,
        meta: BatchMeta,
        data: Data | None = None,
        *,
        tags: Tags | None = None,
        timeout: float | None = None,
    ) -> None:
        """Add or replace fields of some rows, and merge tags into theirs.

        It never waits for room. Padding, and rows that have been cleared or freed, are passed
        over. A cancelled update has happened whole or not at all.

        Args:
            meta: The rows.
            data: A TensorDict, or a mapping from fields to columns with one value for each row.
            tags: A dict of plain values for each row.
            timeout: Seconds to wait for storage and for the controller.

        Raises:
            SchemaError: The data does not fit these rows, or the partition's fields.
            NotFound: `meta` is of another queue, or from before a restore.
            Full: The queue would hold over twice its capacity.
            LeaseLost: A deadline, `drop_group` or `lease_timeout` has taken these streamed rows
                back. Nothing was written.
            Timeout: The time ran out. Nothing was written.
        """
        writes, partition = self._client.writes, self._client.check_meta(meta).partition
        write = build_request(
            partition, data, tags, None, timeout, len(meta), self._encoder_of(partition)
        )
        write.ids = target_ids(meta)
        if lease_ref := meta._lease_ref:
            write.origin, write.origin_step = lease_ref.task, lease_ref.step
        # A restore may come during the upload.
        write.before_commit = lambda: self._client.check_meta(meta)
        with writes.deferring_acks(partition, meta.ids):
            await writes.write(write)

    @takes_arguments_of(StreamOptions)
    def stream(self, options: StreamOptions) -> Stream:
        """Return a stream that yields each row of a partition once for a task.

        Nothing is sent until the stream is entered or iterated. `Stream` gives the errors that come
        then, and says when a step is acked. Cancelling a wait for a batch leaves it usable.

        Args:
            partition: The partition's name.
            task: The task that this consumer joins.
            fields: The fields to read. A row is ready once it has them all.
            batch_size: Rows in a step, for each data-parallel rank; groups, with sampler="group".
            micro_batch_size: Yield a step in parts of this size, which must divide `batch_size`.
            rank: This consumer's `Rank`. Consumers without one compete for rows.
            epoch: Each epoch independently reads all rows that are still kept.
            sampler: "fifo", "shuffle", "group", "priority" or a plugin's name.
            sampler_options: The sampler's keyword arguments, as plain values.
            tail: Whether to "keep", "pad" or "drop" a short last step.
            ack: With "auto" a step is acked when the next is asked for; with "manual", by you.
            ack_lag: Delay automatic acks by this many batches.
            prefetch: Steps to fetch ahead. Small steps of a quick loop are fetched further.
            max_steps: End the stream after so many steps.
            max_wait: Accept a short step after waiting so many seconds.
            timeout: Raise `Timeout` after waiting so many seconds for a batch.
            pad: A mapping from ragged fields to numbers. Each comes dense, padded with its number.
            device: Move batches there while they are prefetched.
            pin_memory: Read into pinned memory.
            max_unacked: The most rows that may be yielded and not yet acked.
            max_deliveries: Drop a row once so many deliveries of it have gone unacked.
            balance: A field by whose lengths a step is divided, or a tag with each row's cost.
            max_tokens: The most tokens of that field, or the highest cost, in a micro-batch.
            totals: Tags to sum over each mini-step, for `meta.totals`.
            mini_batches: Into how many mini-steps each pass over a rank's share is split.
            passes: How often a share is yielded, shuffled anew, before its step is acked.
            align: `balance` and `max_tokens` count each row rounded up to a multiple of this.
            record: A folder or a URL to which each step is written as Parquet, for `replay`.
            progress: Show a progress bar.
            copy: With False, large fields come as views of shared memory where possible.
            lease_timeout: Take back rows that are unacked after so many seconds. Not with `rank`.
        """
        return Stream(self._client, options)

    @takes_arguments_of(FeedOptions)
    def feed(self, options: FeedOptions) -> Feed:
        """Return a feed, which fills a partition and seals it: `async with tq.feed(...) as feed`.

        Workers read, transform and put batches, as far as the consumers' pace allows. Leaving the
        block, by a cancellation too, stops them. If rows were still to come, or if the source or
        the transform fails, consumers and `Feed.wait` raise `ProducerFailed`.

        Args:
            partition: The partition's name.
            source: A sequence or iterable of rows, a dataset or files; see docs/sources.md.
            tasks: Declares the partition's tasks. With none, rows are never freed.
            batch_size: Rows that a worker reads, transforms and puts at a time.
            transform: Maps a dict of columns to anything that `put` takes. It may be async. A class
                is instantiated once for each worker, with `(worker_id, device)`.
            workers: Where the work runs: `Collocated()`, `Processes(n)` or `Remote(n)`.
            epochs: How often the source is read. None never ends.
            shuffle: Read in an order that depends only on the source, `seed` and the epoch.
            seed: Seeds the shuffle, and worker processes.
            ordered: Keep the source's order. With False, a slow batch delays no other.
            key: Callers with the same partition and key share one feed.
            timeout: Seconds to read and transform one batch.
            max_restarts: How many dead workers are replaced in total.
            ahead: The most rows that are read before the slowest task has acked them, unless that
                task needs more for a step. With None, only the workers' `buffer_size` bounds them.
            dtypes: Declares the dtypes of fields, as `declare` does.
            ragged: Declares the fields whose rows vary in length, as `declare` does.
        """
        return Feed(self._client, self._address, options)

    async def ack(self, meta: BatchMeta, *, timeout: float | None = None) -> None:
        """Be done with streamed rows. Acking again is harmless, after a cancellation too.

        Args:
            meta: Rows that a stream yielded, or a slice of them.
            timeout: Seconds to wait for the controller.

        Raises:
            ConfigError: `meta` did not come from a stream.
            LeaseLost: The rows are no longer leased, and will be delivered again.
        """
        await self._client.settle(meta, release=False, timeout=timeout)

    async def release(
        self,
        meta: BatchMeta,
        *,
        error: str | BaseException | None = None,
        timeout: float | None = None,
    ) -> None:
        """Give streamed rows back, to be delivered again.

        A cancelled call has given back all or none.

        Args:
            meta: Rows that a stream yielded, or a slice of them.
            error: Why. Rows that now reach `max_deliveries` have its text in `meta.drops`.
            timeout: Seconds to wait for the controller.

        Raises:
            ConfigError: `meta` did not come from a stream.
        """
        await self._client.settle(meta, release=True, timeout=timeout, error=error)

    async def find(
        self,
        partition: str,
        *,
        keys: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        fields: Sequence[FieldKey] | None = None,
        lost: bool = False,
        dropped: bool = False,
        limit: int | None = None,
        timeout: float | None = None,
    ) -> BatchMeta:
        """Name rows without consuming them. Cancelling changes nothing.

        Args:
            partition: The partition's name.
            keys: The rows to name, in this order. By default all, in the order of their puts.
            where: Keep the rows whose tags have these values.
            fields: Keep the rows that have these fields.
            lost: Keep the rows with a field in a memory unit that is gone.
            dropped: Look among the rows that `keep_dropped` keeps, in the order of their drops.
                `meta.drops` then says why each was dropped. A key names its latest such row.
            limit: Keep the first so many.
            timeout: Seconds to wait for the controller.

        Raises:
            NotFound: One of `keys` names no row.
            ConfigError: With `dropped`, if the partition is not declared with `keep_dropped`.
        """
        found = await self._request(
            timeout,
            wire.Find,
            _partition(partition),
            checked_keys(keys),
            _wanted_tags(where),
            _field_names(fields),
            bool(lost),
            checks.integer_or_none("limit", limit),
            bool(dropped),
        )
        drops = tuple(Drop(drop.task, drop.reason, drop.error) for drop in found.drops)
        origin, rows = self._client.connection.origin_of(found.lineage), found.row_metadata
        return self._client.build_meta(partition, rows, found.fields, drops=drops, origin=origin)

    async def get(
        self,
        meta: BatchMeta,
        fields: Sequence[FieldKey] | None = None,
        *,
        pad: Mapping[Any, Any] | None = None,
        timeout: float | None = None,
    ) -> TensorDict:
        """Read rows as they are now, without consuming them. Cancelling changes nothing.

        Args:
            meta: The rows.
            fields: The fields to read, by default every field that all the rows have.
            pad: A mapping from ragged fields to numbers. Each comes dense, padded with its number.
            timeout: Seconds to wait for the controller, and for storage.

        Raises:
            NotFound: A row or a field is missing, or `meta` is of another queue.
            DataLost: Storage no longer holds the bytes.
            Timeout: Storage did not answer in time.
        """
        timeout, names = checks.seconds("timeout", timeout), _field_names(fields)
        client, connection = self._client, self._client.connection
        if not client.check_meta(meta):
            return TensorDict({}, batch_size=[0])
        partition, rows = meta.partition, wire.RowMetadata(wire.pack_ids(meta.ids), list(meta.keys))
        lineage = connection.lineage
        while True:
            located = await self._request(timeout, wire.Locate, partition, rows.ids, names, lineage)
            run = connection.run
            try:
                filled = fillers(pad, list(located.layout.fields))
                read = client.reader.read(partition, located.layout, rows, [len(meta)], pad=filled)
                return (await client.watchdog.watch(read, "storage to answer a read", timeout))[0]
            except DataLost:
                if not await connection.has_restarted(run):  # a restart drops the reader's blobs
                    raise
            finally:
                connection.notify(wire.Cancel(located.id))

    async def seal(
        self,
        partition: str,
        *,
        producer: str | None = None,
        error: str | BaseException | None = None,
        force: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Say that no more rows will come, so that streams end once they have had the rest.

        Waiting puts raise `Sealed`. Repeating the call is harmless, after a cancellation too.
        Without `error` or `force`, it first waits for the rows that this queue's writers buffer
        for the partition. If those are refused, it raises that error and seals nothing.

        Args:
            partition: The partition's name.
            producer: Who is done. A partition declared with `producers=n` takes n distinct names.
            error: Seal at once, and have consumers raise `ProducerFailed` with this text.
            force: Seal at once, whichever producers are missing.
            timeout: Seconds to wait for the controller.

        Raises:
            ConfigError: The partition has several producers, and the call names none.
        """
        if isinstance(error, BaseException):
            error = f"{type(error).__name__}: {error}"
        name, reason = (None if value is None else str(value) for value in (producer, error))
        if error is None and not force:
            await self._writers.flush(partition, checks.seconds("timeout", timeout))
        await self._request(timeout, wire.Seal, _partition(partition), name, reason, bool(force))

    async def clear(self, target: str | BatchMeta, /, *, timeout: float | None = None) -> None:
        """Remove rows. Steps that are already formed still deliver them.

        A cancelled call has removed all or none, and their bytes are freed all the same.

        Args:
            target: The rows, or a partition's name for all of its rows.
            timeout: Seconds to wait for the bytes to be freed. Running out raises no `Timeout`.

        Raises:
            NotFound: `target` is a `BatchMeta` of another queue, or from before a restore.
        """
        if isinstance(target, BatchMeta):
            many = len(target) >= MANY_ROWS
            ids = await self._client.threads.run(target_ids, target) if many else target_ids(target)
            partition = self._client.check_meta(target).partition
        else:
            partition, ids = _partition(target), None
        connection = self._client.connection
        lineage = None if ids is None else connection.lineage
        seconds, nbytes = checks.seconds("timeout", timeout), len(ids or b"")
        call = await connection.send_rows(seconds, nbytes, wire.Clear, partition, ids, lineage)
        await self._reclaim(partition, await call.result(), timeout)

    async def delete(self, partition: str, *, timeout: float | None = None) -> None:
        """Remove a partition with its schema, seal and tasks. Its streams raise `NotFound`.

        A cancelled call has removed all or nothing, and the bytes are freed all the same.

        Args:
            partition: The partition's name.
            timeout: Seconds to wait for the bytes to be freed. Running out raises no `Timeout`.
        """
        removed = await self._request(timeout, wire.Delete, _partition(partition))
        await self._reclaim(partition, removed, timeout)
        self._client.writes.encoders.forget(partition)

    async def status(self, *, timeout: float | None = None) -> Status:
        """Return a snapshot of every partition and task, with a diagnosis of what holds them up.

        Cancelling changes nothing.

        Args:
            timeout: Seconds to wait for the controller.
        """
        return (await self._request(timeout, wire.GetStatus)).status

    async def checkpoint(
        self,
        url: StrPath,
        *,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Copy the whole queue, as it is now, while traffic goes on.

        The copy replaces an earlier one there only once it is complete, so a call that fails or is
        cancelled leaves one whole checkpoint, if there was one.

        Args:
            url: A folder, or an fsspec URL.
            storage_options: fsspec's options for that URL, unless they are the queue's own.
            timeout: Seconds that each wait may take: for the controller, for storage or for `url`.

        Raises:
            DataLost: The queue has lost rows: clear them first.
            Timeout: The time ran out.
        """
        await self._client.checkpoints.save(url, storage_options, timeout)

    async def restore(
        self,
        url: StrPath,
        *,
        replace: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        timeout: float | None = None,
    ) -> None:
        """Load a checkpoint into this queue. Waiting streams go on, with the restored rows.

        Rows that had been delivered and not acked are delivered again. A cancelled call has
        restored all or nothing.

        Args:
            url: The folder or URL that `checkpoint` was given.
            replace: Discard all that the queue holds. Its clients' work under way ends with
                `LeaseLost`, and they go on from the checkpoint. Every rank of a job may call it.
            storage_options: fsspec's options for that URL, unless they are the queue's own.
            timeout: Seconds that each wait may take: for the controller, for storage or for `url`.

        Raises:
            ConfigError: The queue holds rows, and `replace` is not given.
            NotFound: There is no checkpoint at `url`.
            DataLost: The checkpoint is damaged.
            Full: The rows do not fit the queue's capacity.
            Timeout: The time ran out.
        """
        if not isinstance(replace, bool):
            raise ConfigError(f"replace must be True or False, not {replace!r:.60}")
        await self._client.checkpoints.restore(url, storage_options, timeout, replace=replace)
        if replace:
            forget_steps_in_hand(self._client.connection)

    async def _reclaim(self, partition: str, removed: wire.Removed, timeout: float | None) -> None:
        """Wait up to `timeout` for the bytes of removed rows to be freed."""
        if not removed.reclaimed:
            with suppress(Timeout):  # raising it would suggest that nothing was removed
                seconds = checks.seconds("timeout", timeout)
                await self._request(timeout, wire.Reclaim, seconds, partition)


def _partition(name: str) -> str:
    return checks.name("partition", name)


def _field_names(fields: Sequence[FieldKey] | None) -> tuple[str, ...] | None:
    return None if fields is None else tuple(map(field_name, checks.list_of("fields", fields)))


def _wanted_tags(where: Mapping[str, Any] | None) -> dict[str, Any]:
    """Return `where`, with its values as a put would have stored them."""
    try:
        check_nesting(where)
        stored = msgspec.msgpack.decode(msgspec.msgpack.encode(where or {}, enc_hook=to_builtin))
        return msgspec.convert(stored, dict[str, Any])
    except NestingError as error:
        raise ConfigError(f"where {error}") from None
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ConfigError(f"where must map tag names to plain values: {error}") from None
