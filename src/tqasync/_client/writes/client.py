"""Encodes a write, stores its bytes, and commits it. Until the commit nobody can see a row."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._async.threads import ThreadPool
from tqasync._client.connection import Call, Connection
from tqasync._client.fetch.storage import StorageClient, Watchdog
from tqasync._client.writes.arguments import WriteRequest
from tqasync._client.writes.batcher import PutBatcher
from tqasync._client.writes.shared_values import SharedPart, split_shared
from tqasync._client.writes.uploads import Uploads
from tqasync._codec.column_encoder import WriteKind
from tqasync._codec.cuda_streams import call_on_streams, current_streams, side_streams
from tqasync._codec.encode import Encoded, Encoder
from tqasync._codec.estimates import THREAD_COST, encoding_cost, least_bytes
from tqasync._codec.inputs import MANY_ROWS
from tqasync._codec.layout import BlobPlan, add_checksums, lay_out
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.optional_keys import fit_nesting
from tqasync._schema import Schema
from tqasync._sizes import never_fits
from tqasync._wire import Reserved, WriteHeader
from tqasync.errors import Disconnected, Error, SchemaError
from tqasync.meta import BatchMeta

_SMALL = 256 << 10  # a write up to this is stored before it has room, and takes one round trip
_UNRESERVED = 16 << 20  # and a client has at most this much stored that way
_MAX_BLOB = 32 << 20
_MAX_SHARED_BLOB = 4 << 20
_MIN_BLOB = 1 << 10
_CELL_BYTES = 4 * wire.CELL_WORDS
_INLINE_CHECKSUM_BYTES = 4 << 20  # more would hold up the event loop
_FIRST_SWEEP = 32  # encoders
_NAMES_AT_ONCE = 1024
_WAIT = "storage to take a write"

_Commit: TypeAlias = Callable[
    [WriteRequest, Encoded, WriteHeader, Reserved | None], Awaitable[wire.WriteReply]
]


class _ActiveWrite:
    """A write under way. Inside its `with` block, the automatic ack of its rows waits."""

    error: Exception | None = None

    def __init__(
        self, active: set["_ActiveWrite"], partition: str, rows: Sequence[int] | Sequence[str]
    ) -> None:
        self._active = active
        self.partition = partition
        self.rows = rows
        self.finished = asyncio.Event()

    def __enter__(self) -> None:
        self._active.add(self)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception):
            self.error = error
        self._active.remove(self)
        self.finished.set()


@dataclass
class _StorageGone(Exception):
    """Storage became unreachable before anything was committed.

    If it was the controller's own unit, a restart brings another.
    """

    error: Disconnected


@dataclass
class WriteClient:
    """Carries out a client's puts and updates."""

    _connection: Connection
    _storage: StorageClient
    encoders: "EncoderCache"
    _watchdog: Watchdog
    _threads: ThreadPool

    def __post_init__(self) -> None:
        self.tasks = TaskSet()  # the batches and uploads, which may outlive their writes
        self._uploads = Uploads(self._connection, self._storage, self.tasks)
        self._batcher = PutBatcher(self.send, _SMALL, self.tasks)
        self._under_way = 0  # writes that are being stored or committed
        self._unreserved = 0
        self._active: set[_ActiveWrite] = set()
        self._order = asyncio.Lock()
        self._ordered = 0  # writes that hold that lock or wait for it

    def deferring_acks(self, partition: str, rows: Sequence[int] | Sequence[str]) -> _ActiveWrite:
        """Return a context that holds back automatic acks of these rows, given by id or by key."""
        return _ActiveWrite(self._active, partition, rows)

    def active_writes_on(self, metas: Sequence[BatchMeta]) -> list[_ActiveWrite]:
        """The writes on these rows that are under way."""
        if not self._active:
            return []
        rows = {row for meta in metas for row in (*meta.ids, *meta.keys)}
        writes = (write for write in self._active if write.partition == metas[0].partition)
        return [write for write in writes if not rows.isdisjoint(write.rows)]

    async def write(self, request: WriteRequest) -> wire.Written:
        """Encode a write for the cached schema and send it; again, if that schema proves stale."""
        self._connection.check()
        while True:
            encoded = request.encoded or self.encode_now(request) or await self.encode(request)
            if self._ordered and (request.keys or request.ids) and not request.cuda_streams:
                async with self._in_order():  # since it may replace their values
                    pass
            self._under_way += 1
            try:
                if self._under_way == 1 or not (batched := self._batcher.add(request, encoded)):
                    reply = await self.send(request, encoded)
                elif isinstance(outcome := await batched, bool):
                    reply = await self._batcher.send_alone(request, encoded, refused=outcome)
                else:
                    reply = outcome
            finally:
                self._under_way -= 1
            if isinstance(reply, wire.Written):
                request.encoded = encoded
                return reply
            request.encoded = None

    # Encoding

    def encode_now(self, request: WriteRequest) -> Encoded | None:
        """Encode a write whose columns already have their fields' types, or else return None."""
        return self.encoders.get(request.partition).encode_now(request.columns, request.rows)

    async def encode(self, request: WriteRequest) -> Encoded:
        """Encode any write. It raises `SchemaError` only if today's schema refuses the write."""
        partition = request.partition
        while True:
            encoder = self.encoders.get(partition)
            try:
                return await self._convert(request, encoder)
            except SchemaError:
                reply = await self._connection.request(request.timeout, wire.Describe, partition)
                if reply.schema.revision == encoder.schema.revision:
                    raise
            self.encoders.learn(partition, reply.schema)

    async def _convert(self, request: WriteRequest, encoder: Encoder) -> Encoded:
        """Encode a write for one schema, on a thread if that would hold up the event loop.

        A copy from a GPU may, at any size, since it waits for the kernels before it.
        """
        schema, from_feed = encoder.schema, request.batch_id is not None
        columns = fit_nesting(request.columns, schema)
        only_adds = request.ids is None and request.keys is None
        kind = WriteKind(from_feed, request.provisional, only_adds, request.needs_none)
        is_small = encoding_cost(columns, schema) < THREAD_COST
        if request.cuda_streams is None:  # before any await, in which another task may change them
            request.cuda_streams = current_streams(columns) if is_small else side_streams()
        streams = request.cuda_streams
        encode = partial(encoder.encode, columns, request.rows, kind)
        if is_small and not streams:
            return encode()
        if is_small:
            async with self._in_order():
                return await self._threads.run(call_on_streams, streams, encode)
        if await self._threads.run(least_bytes, columns, schema) > self.capacity_of(schema):
            await self.refuse_if_too_large(request, columns)
        return await self._threads.run(call_on_streams, streams, encode)

    @asynccontextmanager
    async def _in_order(self) -> AsyncIterator[None]:
        """Wait for the earlier small writes that copy from a GPU, so that the later one wins."""
        self._ordered += 1
        try:
            async with self._order:
                yield
        finally:
            self._ordered -= 1

    def capacity_of(self, schema: Schema) -> int:
        """The most bytes that a partition with this schema holds."""
        total = self._connection.welcome.capacity
        return min(schema.declared.capacity or total, total)

    async def refuse_if_too_large(self, request: WriteRequest, columns: dict[str, object]) -> None:
        """Raise `Full` before a write is copied, if today's capacity and types cannot take it."""
        reply = await self._connection.request(request.timeout, wire.Describe, request.partition)
        nbytes = await self._threads.run(least_bytes, columns, reply.schema)
        is_plain = (request.ids, request.keys, request.consumes, request.batch_id) == (None,) * 4
        may_overdraw = not is_plain or isinstance(request.grouping, int)
        if nbytes > reply.capacity * (2 if may_overdraw else 1):
            raise never_fits(request.partition, nbytes, reply.capacity)

    # Storing and committing

    async def send(self, request: WriteRequest, encoded: Encoded) -> wire.WriteReply:
        """Store and commit an encoded write. A large one reserves its room first.

        After a `Described` nothing is written, and the write must be encoded and sent again.
        """
        connection, form = self._connection, encoded.form
        commit: _Commit = self._commit
        if request.shared:
            encoded, parts = split_shared(encoded, request.shared)
            commit = partial(self._commit_with_shared_values, parts)
        request.nbytes = encoded.nbytes
        if request.keys or request.tags:
            request.nbytes += wire.metadata_bytes([*(request.keys or ()), *(request.tags or ())])
        header = WriteHeader(
            request.partition,
            request.rows,
            request.nbytes,
            form.schema.revision,
            form.fields,
            request.ids,
            request.keys,
            request.consumes,
            request.grouping,
            request.version,
            request.batch_id,
            request.origin,
            form.inferred,
            request.absent or encoded.absent,
            encoded.no_default if encoded.absent else (),
            request.lineage if request.ids is None else connection.lineage,
            request.version_is_default,
            request.origin_step,
            request.caller,
        )
        # While a write waits for room at its commit, the controller holds its cells.
        size = max(encoded.nbytes, _CELL_BYTES * request.rows * len(form.fields))
        run = connection.run
        try:
            if size > _SMALL or self._unreserved + size > _UNRESERVED or request.reserves:
                reply = await self._reserve_and_commit(commit, request, encoded, header)
            else:
                self._unreserved += size
                try:
                    reply = await commit(request, encoded, header, None)
                finally:
                    self._unreserved -= size
        except _StorageGone as gone:
            if not await connection.has_restarted(run):
                raise gone.error from None
            reply = wire.Described(0, form.schema)
        if reply.schema is not None:
            self.encoders.learn(request.partition, reply.schema)
            if isinstance(reply, wire.Described):
                request.needs_none += reply.needs_none
                if not reply.needs_none and reply.schema.revision == form.schema.revision:
                    # The unit that held the blobs has gone. The next attempt reports a failure.
                    with suppress(Disconnected):
                        await self._storage.refresh_units()
        return reply

    async def _reserve_and_commit(
        self, commit: _Commit, request: WriteRequest, encoded: Encoded, header: WriteHeader
    ) -> wire.WriteReply:
        wait = request.timeout if request.waits else 0.0
        reply = await self._connection.request(request.timeout, wire.Reserve, header, wait)
        if not isinstance(reply, Reserved):
            return reply
        if header.lineage is None:  # a restore during the upload must refuse it
            header = replace(header, lineage=reply.lineage)
        try:
            return await commit(request, encoded, header, reply)
        except BaseException:
            self._connection.notify(wire.Cancel(reply.id))
            raise

    async def _commit(
        self, request: WriteRequest, encoded: Encoded, header: WriteHeader, room: Reserved | None
    ) -> wire.WriteReply:
        """Lay the rows out in blobs, store those, and send the controller the commit.

        `room` is the write's reservation, if it has made one.
        """
        storage, rows = self._storage, request.rows
        grain = self._blob_bytes(encoded.form.schema, room) if rows > 1 else _MIN_BLOB
        if rows < MANY_ROWS:
            plans, cells = lay_out(encoded, grain)
        else:
            plans, cells = await self._threads.run(lay_out, encoded, grain)
        only = plans[0] if len(plans) == 1 else None
        # All values of a blob are of one generation, and a write that widens a field starts one.
        if storage.shares_blobs and only and only.nbytes <= _SMALL and not encoded.form.widens:
            return await self._commit_in_shared_blob(request, encoded, header, room, only, cells)
        if only and (at_once := storage.put_now(only.buffers)):
            blobs, checked = [wire.StoredBlob(at_once, only.nbytes, rows)], storage.checks(at_once)
        else:
            blobs = await self._upload(plans, request.timeout)
            checked = all(storage.checks(blob.name) for blob in blobs)
        try:
            if not checked and header.nbytes < _INLINE_CHECKSUM_BYTES:
                add_checksums(encoded, cells)
            elif not checked:
                await self._threads.run(add_checksums, encoded, cells)
            call = await self._send_commit(request, header, room, blobs, cells)
        except BaseException:
            self._uploads.discard([blob.name for blob in blobs], sent=False)
            raise
        storage.unreported -= len(blobs)
        return await call.result()

    async def _upload(self, plans: list[BlobPlan], timeout: float | None) -> list[wire.StoredBlob]:
        try:
            return await self._watchdog.watch(self._uploads.store(plans), _WAIT, timeout)
        except Disconnected as error:
            raise _StorageGone(error) from None

    async def _commit_with_shared_values(
        self,
        parts: list[SharedPart],
        request: WriteRequest,
        encoded: Encoded,
        header: WriteHeader,
        room: Reserved | None,
    ) -> wire.WriteReply:
        """Store those of a write's shared values that are not stored yet, and then `_commit`."""
        storage, new, reply = self._storage, list[str](), None
        request.shared_values = None
        try:
            for part in (part for part in parts if part.stored is None):
                (plan,), cells = lay_out(part.encoded, _MIN_BLOB)
                if name := storage.put_now(plan.buffers):
                    blob = wire.StoredBlob(name, plan.nbytes, 1)
                else:
                    (blob,) = await self._upload([plan], request.timeout)
                new.append(blob.name)
                if not storage.checks(blob.name):
                    await self._threads.run(add_checksums, part.encoded, cells)
                part.note_stored(blob, cells)
            request.shared_values = [part.stored for part in parts if part.stored]
            reply = await self._commit(request, encoded, header, room)
        finally:
            if isinstance(reply, wire.Written):
                storage.unreported -= len(new)
            elif new:
                self._uploads.discard(new, sent=request.shared_values is not None)
        for part in parts:
            part.note_reply(reply)
        return reply

    async def _commit_in_shared_blob(
        self,
        request: WriteRequest,
        encoded: Encoded,
        header: WriteHeader,
        room: Reserved | None,
        plan: BlobPlan,
        cells: bytearray,
    ) -> wire.WriteReply:
        """Store a small write in one blob with others, and commit it."""
        add_checksums(encoded, cells)
        data = b"".join(plan.buffers)  # a copy, since the upload goes on if this write is cancelled
        limit = min(self._blob_bytes(encoded.form.schema, room), _MAX_SHARED_BLOB)
        blob, offset = self._uploads.join(request.partition, data, limit)
        try:
            name = await self._watchdog.watch(blob.stored(), _WAIT, request.timeout)
            wire.unpack_cells(cells, plan.rows, -1)[..., wire.OFFSET] += offset
            part = wire.StoredBlob(name, plan.nbytes, plan.rows, shared=True, offset=offset)
            call = await self._send_commit(request, header, room, [part], cells)
            blob.sent = True
            return await call.result()
        finally:
            self._uploads.leave(blob)

    def _send_commit(
        self,
        request: WriteRequest,
        header: WriteHeader,
        room: Reserved | None,
        blobs: list[wire.StoredBlob],
        cells: bytearray,
    ) -> Awaitable[Call[wire.WriteReply]]:
        if request.before_commit:
            request.before_commit()
        timeout, tags, room_id = request.timeout, request.tags, room.id if room else None
        wait = timeout if request.waits else 0.0
        return self._connection.send_rows(
            timeout, len(cells), wire.Write, header, blobs, cells, tags, room_id, wait,
            request.shared_values,
        )  # fmt: skip

    def _blob_bytes(self, schema: Schema, room: Reserved | None) -> int:
        """The size at which to cut a write into blobs."""
        welcome = self._connection.welcome
        capacity = room.capacity if room else self.capacity_of(schema)
        # Rows that outlive their neighbours must not keep much of the capacity from being freed.
        nbytes = min(_MAX_BLOB, capacity // 64)
        if welcome.spill:  # and a blob is in memory whole or not at all
            nbytes = min(nbytes, welcome.capacity // 8)
        return max(nbytes, _MIN_BLOB)


class EncoderCache:
    """The encoders for the schemas that a client last saw.

    Nobody tells a client of a partition that another has deleted. So each time that the cache has
    doubled, it asks which of its partitions are gone.
    """

    def __init__(self, connection: Connection, objects: ObjectCodec, tasks: TaskSet) -> None:
        self._connection = connection
        self._objects = objects
        self._tasks = tasks
        self._encoders: dict[str, Encoder] = {}
        self._next_sweep: int | None = _FIRST_SWEEP  # None during one

    def get(self, partition: str) -> Encoder:
        """The partition's encoder, or else one for a partition that has no fields yet."""
        return self._encoders.get(partition) or Encoder(partition, Schema(), self._objects)

    def learn(self, partition: str, schema: Schema) -> None:
        """Cache a partition's schema, to encode its next writes for."""
        if (known := self._encoders.get(partition)) and known.schema == schema:
            return  # and keep its forms
        self._encoders[partition] = Encoder(partition, schema, self._objects)
        if self._next_sweep is not None and len(self._encoders) >= self._next_sweep:
            self._next_sweep = None
            self._tasks.start(self._sweep(list(self._encoders)))

    def forget(self, partition: str) -> None:
        self._encoders.pop(partition, None)

    async def _sweep(self, names: list[str]) -> None:
        """Forget the deleted ones of these partitions. A mistake costs one write a round trip."""
        with suppress(Error):  # the client's own calls report a lost controller
            for start in range(0, len(names), _NAMES_AT_ONCE):
                some = names[start : start + _NAMES_AT_ONCE]
                reply = await self._connection.request(None, wire.FindDeleted, some)
                for name in reply.partitions:
                    self.forget(name)
        self._next_sweep = max(2 * len(self._encoders), _FIRST_SWEEP)
