"""Stores a write's bytes, then commits them. Until the commit nobody can see a row."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from tqasync import _wire as wire
from tqasync._async.tasks import ThreadPool
from tqasync._client.connection import SLACK, Connection
from tqasync._client.fetch.reader import off_loop
from tqasync._client.fetch.storage import StorageClient, Watchdog
from tqasync._client.writes.batcher import PutBatcher
from tqasync._client.writes.blob_packer import BlobPacker
from tqasync._client.writes.request import WriteRequest
from tqasync._client.writes.uploads import Uploads
from tqasync._codec.cost import MANY_ROWS, is_for_a_thread
from tqasync._codec.encode import Encoded, Encoder
from tqasync._codec.layout import add_checksums, lay_out
from tqasync._codec.objects import ObjectCodec
from tqasync._schema import Schema
from tqasync.errors import Disconnected, SchemaError
from tqasync.meta import BatchMeta

_SMALL = 256 << 10  # a write up to this is stored before it has room, and takes one round trip
_UNRESERVED = 16 << 20  # and a client has at most this much stored that way
_LARGEST_BLOB = 32 << 20
_LARGEST_SHARED_BLOB = 4 << 20
_SMALLEST_BLOB = 1 << 10
_OUTCOMES = (wire.Written, wire.Described)
_WAIT = "storage to take a write"


@dataclass(eq=False)
class _UnderWay:
    partition: str
    rows: Sequence[int] | Sequence[str]
    over: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


@dataclass
class _StorageGone(Exception):
    """Nothing was committed. If the controller's own unit is meant, a restart brings another."""

    error: Disconnected


class RowWriter:
    def __init__(
        self,
        connection: Connection,
        storage: StorageClient,
        objects: ObjectCodec,
        watch: Watchdog,
        threads: ThreadPool,
    ) -> None:
        self._connection = connection
        self._storage = storage
        self._objects = objects
        self._watch = watch
        self._threads = threads
        self._uploads = Uploads(connection, storage)
        self._sharing = BlobPacker(storage.put, self._uploads.let_go)
        self._batcher = PutBatcher(self._send, _SMALL)
        self._encoders: dict[str, Encoder] = {}
        self._writes = 0  # that are being stored or committed
        self._unreserved = 0
        self._under_way: set[_UnderWay] = set()

    @contextmanager
    def touching(self, partition: str, rows: Sequence[int] | Sequence[str]) -> Iterator[None]:
        """Hold back automatic acks of these rows, given by id or by key."""
        write = _UnderWay(partition, rows)
        self._under_way.add(write)
        try:
            yield
        except Exception as error:
            write.error = error
            raise
        finally:
            self._under_way.remove(write)
            write.over.set()

    def writes_on(self, metas: Sequence[BatchMeta]) -> list[_UnderWay]:
        """The writes on these rows that are under way."""
        if not self._under_way:
            return []
        rows = {row for meta in metas for row in (*meta.ids, *meta.keys)}
        writes = (write for write in self._under_way if write.partition == metas[0].partition)
        return [write for write in writes if not rows.isdisjoint(write.rows)]

    def learn(self, partition: str, schema: Schema) -> None:
        self._encoders[partition] = Encoder(partition, schema, self._objects)

    def forget(self, partition: str) -> None:
        self._encoders.pop(partition, None)

    async def tidy_up(self) -> None:
        """With no controller to collect them, give uploads a moment to end and be deleted."""
        if self._connection.error:
            with suppress(TimeoutError):
                async with asyncio.timeout(SLACK):
                    await self.drain()

    async def drain(self) -> None:
        """Wait for the end of the uploads that outlive their writes."""
        await self._batcher.drain()
        await self._sharing.drain()
        await self._uploads.drain()

    async def write(self, change: WriteRequest) -> wire.Written:
        """Encode for the schema last seen, and again whenever that turns out to be old."""
        connection, partition = self._connection, change.partition
        connection.check()
        while True:
            encoder = self._encoders.get(partition) or Encoder(partition, Schema(), self._objects)
            schema, run = encoder.schema, connection.run
            try:
                encoded = encoder.encode_at_once(change.columns) or (
                    await self._threads.run(encoder.encode, change.columns)
                    if is_for_a_thread(change.columns)
                    else encoder.encode(change.columns)
                )
            except SchemaError:
                describe = wire.Describe(connection.new_id(), partition)
                reply = await connection.call(describe, change.timeout)
                if isinstance(reply, wire.Described) and reply.schema.revision == schema.revision:
                    raise
            else:
                self._writes += 1
                try:
                    if self._writes == 1 or not (rank_id := self._batcher.board(change, encoded)):
                        reply = await self._send(change, encoded)
                    elif isinstance(outcome := await rank_id, bool):
                        reply = await self._batcher.go_alone(change, encoded, refused=outcome)
                    else:
                        reply = outcome
                except _StorageGone as gone:
                    if not await connection.has_restarted(run):
                        raise gone.error from None
                    reply = wire.Described(0, schema)
                finally:
                    self._writes -= 1
                if type(reply) is wire.Described and reply.schema.revision == schema.revision:
                    await self._find_units()  # the one that held the blobs has gone
            assert isinstance(reply, _OUTCOMES)
            if reply.schema is not None:
                self.learn(partition, reply.schema)
            if isinstance(reply, wire.Written):
                return reply

    async def _find_units(self) -> None:
        if self._storage.refresh:
            with suppress(Disconnected):  # the next attempt will say so
                await self._storage.refresh()

    async def _send(self, change: WriteRequest, encoded: Encoded) -> wire.Reply:
        connection, nbytes, schema = self._connection, encoded.nbytes, encoded.schema
        change.nbytes = nbytes
        if change.keys or change.tags:
            change.nbytes += wire.metadata_bytes(change.keys or ()) + wire.metadata_bytes(
                change.tags or ()
            )
        header = wire.WriteHeader(
            change.partition,
            change.rows,
            change.nbytes,
            schema.revision,
            {name: column.field for name, column in encoded.columns.items()},
            change.ids,
            change.keys,
            change.consumes,
            change.grouping,
            change.version,
            change.batch_id,
            change.origin,
        )
        if nbytes <= _SMALL and self._unreserved + nbytes <= _UNRESERVED:
            self._unreserved += nbytes
            try:
                shared = connection.welcome.capacity
                capacity = min(schema.declared.capacity or shared, shared)
                return await self._commit(change, encoded, header, capacity, None)
            finally:
                self._unreserved -= nbytes

        reserve = wire.Reserve(connection.new_id(), header, change.timeout if change.waits else 0.0)
        reply = await connection.call(reserve, change.timeout)
        if not isinstance(reply, wire.Reserved):
            return reply
        try:
            return await self._commit(change, encoded, header, reply.capacity, reserve.id)
        except BaseException:
            connection.tell(wire.Cancel(reserve.id))
            raise

    async def _commit(
        self,
        change: WriteRequest,
        encoded: Encoded,
        header: wire.WriteHeader,
        capacity: int,
        reservation: int | None,
    ) -> wire.Reply:
        connection, storage, rows = self._connection, self._storage, change.rows
        # Rows that outlive their neighbours must not keep much of the capacity from being freed.
        grain = max(_SMALLEST_BLOB, min(_LARGEST_BLOB, capacity // 64))
        if connection.welcome.spill:  # and a blob is in memory whole or not at all
            grain = min(grain, max(_SMALLEST_BLOB, connection.welcome.capacity // 8))
        if rows < MANY_ROWS:
            drafts, cells = lay_out(encoded, rows, grain)
        else:
            drafts, cells = await self._threads.run(lay_out, encoded, rows, grain)
        only = drafts[0] if len(drafts) == 1 else None

        def send(blobs: list[wire.StoredBlob]) -> tuple[int, asyncio.Future[wire.Reply]]:
            if change.last_call:
                change.last_call()
            wait = change.timeout if change.waits else 0.0
            write = wire.Write(
                connection.new_id(), header, blobs, cells, change.tags, reservation, wait
            )
            return write.id, connection.request(write, change.timeout)

        if storage.shares_blobs and only and only.nbytes <= _SMALL:
            add_checksums(encoded, rows, cells)
            limit = min(grain, _LARGEST_SHARED_BLOB)
            # A copy, since the upload goes on if this write is cancelled.
            bundle, offset = self._sharing.join(change.partition, b"".join(only.buffers), limit)
            try:
                name = await self._watch.over(bundle.stored(), _WAIT, change.timeout)
                wire.unpack_cells(cells, rows, len(header.fields))[..., wire.OFFSET] += offset
                sent = send([wire.StoredBlob(name, only.nbytes, rows, shared=True, offset=offset)])
                bundle.sent = True
                return await connection.result(*sent)
            finally:
                self._sharing.leave(bundle)

        if only and (at_once := storage.put_now(only.buffers)):
            blobs, checked = [wire.StoredBlob(at_once, only.nbytes, rows)], storage.checks(at_once)
        else:
            try:
                blobs = await self._watch.over(self._uploads.store(drafts), _WAIT, change.timeout)
            except Disconnected as error:
                raise _StorageGone(error) from None
            checked = all(storage.checks(blob.name) for blob in blobs)
        try:
            if not checked:
                checksums = partial(add_checksums, encoded, rows, cells)
                await off_loop(self._threads, checksums, header.nbytes)
            sent = send(blobs)
        except BaseException:
            self._uploads.let_go([blob.name for blob in blobs], sent=False)
            raise
        storage.account_for(len(blobs))
        return await connection.result(*sent)
