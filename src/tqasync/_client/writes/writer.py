"""Encodes a write, stores its bytes, and commits it. Until the commit nobody can see a row."""

import asyncio
import copy
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeAlias

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._async.threads import ThreadPool
from tqasync._client.connection import Call, Connection
from tqasync._client.fetch.storage import StorageClient, Watchdog
from tqasync._client.writes.arguments import WriteRequest
from tqasync._client.writes.batcher import PutBatcher
from tqasync._client.writes.encoders import EncoderCache
from tqasync._codec.column_encoder import WriteKind
from tqasync._codec.cuda_streams import call_on_streams, current_streams, side_streams
from tqasync._codec.encode import Encoded, Encoder
from tqasync._codec.estimates import THREAD_COST, encoding_cost, least_bytes
from tqasync._codec.inputs import MANY_ROWS
from tqasync._codec.layout import BlobPlan, add_checksums, lay_out
from tqasync._codec.optional_keys import fit_nesting
from tqasync._sizes import never_fits
from tqasync._wire import Reserved, WriteHeader
from tqasync.errors import Disconnected, Error, SchemaError
from tqasync.meta import BatchMeta

_SMALL = 256 << 10  # a write up to this is stored before it has room, and takes one round trip
_UNRESERVED = 16 << 20  # and a client has at most this much stored that way
_MAX_BLOB = 32 << 20
_MAX_SHARED_BLOB = 4 << 20
_MIN_BLOB = 1 << 10
_INLINE_CHECKSUM_BYTES = 4 << 20  # more would hold up the event loop
_CONCURRENT_BLOBS = 4
_WAIT = "storage to take a write"

_Send: TypeAlias = Callable[[list[wire.StoredBlob]], Call[wire.WriteReply]]
"""Sends the commit of a write, given its stored blobs."""


@dataclass(eq=False)
class _ActiveWrite:
    """A write under way, for which the automatic ack of its rows waits."""

    partition: str
    rows: Sequence[int] | Sequence[str]
    finished: asyncio.Event = field(default_factory=asyncio.Event)
    error: Exception | None = None


@dataclass
class _StorageGone(Exception):
    """Storage became unreachable before anything was committed.

    If it was the controller's own unit, a restart brings another.
    """

    error: Disconnected


@dataclass
class RowWriter:
    """Carries out a client's puts and updates."""

    _connection: Connection
    _storage: StorageClient
    encoders: EncoderCache
    _watchdog: Watchdog
    _threads: ThreadPool

    def __post_init__(self) -> None:
        self.tasks = TaskSet()  # the batches and uploads, which may outlive their writes
        self._uploads = _Uploads(self._connection, self._storage, self.tasks)
        self._batcher = PutBatcher(self._send, _SMALL, self.tasks)
        self._writes = 0  # that are being stored or committed
        self._unreserved = 0
        self._active: set[_ActiveWrite] = set()
        self._order = asyncio.Lock()
        self._ordered = 0  # writes that hold that lock or wait for it

    @contextmanager
    def deferring_acks(self, partition: str, rows: Sequence[int] | Sequence[str]) -> Iterator[None]:
        """Hold back automatic acks of these rows, given by id or by key."""
        write = _ActiveWrite(partition, rows)
        self._active.add(write)
        try:
            yield
        except Exception as error:
            write.error = error
            raise
        finally:
            self._active.remove(write)
            write.finished.set()

    def active_writes_on(self, metas: Sequence[BatchMeta]) -> list[_ActiveWrite]:
        """The writes on these rows that are under way."""
        if not self._active:
            return []
        rows = {row for meta in metas for row in (*meta.ids, *meta.keys)}
        writes = (write for write in self._active if write.partition == metas[0].partition)
        return [write for write in writes if not rows.isdisjoint(write.rows)]

    async def write(self, request: WriteRequest) -> wire.Written:
        """Encode a write for the cached schema and send it; again, if that schema proves stale."""
        connection, partition = self._connection, request.partition
        connection.check()
        reply: wire.WriteReply
        given = request.columns
        needs_none: tuple[str, ...] = ()
        while True:
            encoder = self.encoders.get(partition)
            schema, run = encoder.schema, connection.run
            try:
                if not (encoded := encoder.encode_fast(given)):
                    request.columns = fit_nesting(given, schema)
                    encoded = await self._encode(request, encoder, needs_none)
            except SchemaError:
                reply = await connection.request(request.timeout, wire.Describe, partition)
                if reply.schema.revision == schema.revision:
                    raise
            else:
                if self._ordered and (request.keys or request.ids) and not request.cuda_streams:
                    async with self._in_order():  # since it may replace their values
                        pass
                self._writes += 1
                try:
                    if self._writes == 1 or not (batched := self._batcher.add(request, encoded)):
                        reply = await self._send(request, encoded)
                    elif isinstance(outcome := await batched, bool):
                        reply = await self._batcher.send_alone(request, encoded, refused=outcome)
                    else:
                        reply = outcome
                except _StorageGone as gone:
                    if not await connection.has_restarted(run):
                        raise gone.error from None
                    reply = wire.Described(0, schema)
                finally:
                    self._writes -= 1
                if type(reply) is wire.Described and reply.needs_none:
                    needs_none += reply.needs_none
                elif type(reply) is wire.Described and reply.schema.revision == schema.revision:
                    # The unit that held the blobs has gone. The next attempt reports a failure.
                    with suppress(Disconnected):
                        await self._storage.refresh_units()
            if reply.schema is not None:
                self.encoders.learn(partition, reply.schema)
            if isinstance(reply, wire.Written):
                return reply

    async def _encode(
        self, request: WriteRequest, encoder: Encoder, needs_none: tuple[str, ...]
    ) -> Encoded:
        """Encode a write by the slow path, on a thread if that would hold up the event loop.

        A copy from a GPU may, at any size, since it waits for the kernels before it.
        """
        only_adds = request.ids is None and request.keys is None
        kind = WriteKind(request.batch_id is not None, request.provisional, only_adds, needs_none)
        is_small = encoding_cost(request.columns, encoder.schema) < THREAD_COST
        if request.cuda_streams is None:  # before any await, in which another task may change them
            request.cuda_streams = current_streams(request.columns) if is_small else side_streams()
        streams = request.cuda_streams
        encode = partial(encoder.encode, request.columns, kind)
        if is_small and not streams:
            return encode()
        if is_small:
            async with self._in_order():
                return await self._threads.run(call_on_streams, streams, encode)
        least = await self._threads.run(least_bytes, request.columns, encoder.schema)
        total = self._connection.welcome.capacity
        if least > min(encoder.schema.declared.capacity or total, total):
            await self._refuse_if_too_large(request)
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

    async def _refuse_if_too_large(self, request: WriteRequest) -> None:
        """Raise `Full` before a write is copied, if today's capacity and types cannot take it."""
        reply = await self._connection.request(request.timeout, wire.Describe, request.partition)
        nbytes = await self._threads.run(least_bytes, request.columns, reply.schema)
        is_plain = (request.ids, request.keys, request.consumes, request.batch_id) == (None,) * 4
        may_overdraw = not is_plain or isinstance(request.grouping, int)
        if nbytes > reply.capacity * (2 if may_overdraw else 1):
            raise never_fits(request.partition, nbytes, reply.capacity)

    async def _send(self, request: WriteRequest, encoded: Encoded) -> wire.WriteReply:
        """Commit an encoded write. A large one reserves its room first."""
        connection, nbytes, schema = self._connection, encoded.nbytes, encoded.schema
        request.nbytes = nbytes
        if request.keys or request.tags:
            request.nbytes += wire.metadata_bytes([*(request.keys or ()), *(request.tags or ())])
        header = WriteHeader(
            request.partition,
            request.rows,
            request.nbytes,
            schema.revision,
            {name: column.field for name, column in encoded.columns.items()},
            request.ids,
            request.keys,
            request.consumes,
            request.grouping,
            request.version,
            request.batch_id,
            request.origin,
            encoded.inferred,
            request.absent or encoded.absent,
            encoded.no_default if encoded.absent else (),
            None if request.ids is None else connection.lineage,
        )
        # While a write waits for room at its commit, the controller holds its cells.
        size = max(nbytes, 4 * wire.CELL_WORDS * request.rows * len(header.fields))
        if size <= _SMALL and self._unreserved + size <= _UNRESERVED:
            self._unreserved += size
            try:
                return await self._commit(request, encoded, header, None)
            finally:
                self._unreserved -= size

        wait = request.timeout if request.waits else 0.0
        reply = await connection.request(request.timeout, wire.Reserve, header, wait)
        if not isinstance(reply, Reserved):
            return reply
        try:
            return await self._commit(request, encoded, header, reply)
        except BaseException:
            connection.notify(wire.Cancel(reply.id))
            raise

    async def _commit(
        self, request: WriteRequest, encoded: Encoded, header: WriteHeader, room: Reserved | None
    ) -> wire.WriteReply:
        """Lay the rows out in blobs, store those, and send the controller the commit.

        `room` is the write's reservation, if it has made one.
        """
        connection, storage, rows = self._connection, self._storage, request.rows
        total = connection.welcome.capacity
        capacity = room.capacity if room else min(encoded.schema.declared.capacity or total, total)
        # Rows that outlive their neighbours must not keep much of the capacity from being freed.
        blob_bytes = max(_MIN_BLOB, min(_MAX_BLOB, capacity // 64))
        if connection.welcome.spill:  # and a blob is in memory whole or not at all
            blob_bytes = min(blob_bytes, max(_MIN_BLOB, total // 8))
        if rows < MANY_ROWS:
            plans, cells = lay_out(encoded, rows, blob_bytes)
        else:
            plans, cells = await self._threads.run(lay_out, encoded, rows, blob_bytes)
        only = plans[0] if len(plans) == 1 else None
        timeout, tags, room_id = request.timeout, request.tags, room.id if room else None

        def send(blobs: list[wire.StoredBlob]) -> Call[wire.WriteReply]:
            if request.before_commit:
                request.before_commit()
            wait = timeout if request.waits else 0.0
            return connection.send(timeout, wire.Write, header, blobs, cells, tags, room_id, wait)

        # All values of a blob are of one generation, and a write that widens a field starts one.
        is_shared = storage.shares_blobs and not (encoded.changes_schema and encoded.widens)
        if is_shared and only and only.nbytes <= _SMALL:
            add_checksums(encoded, rows, cells)
            return await self._commit_in_shared_blob(request, only, cells, blob_bytes, send)
        if only and (at_once := storage.put_now(only.buffers)):
            blobs, checked = [wire.StoredBlob(at_once, only.nbytes, rows)], storage.checks(at_once)
        else:
            try:
                blobs = await self._watchdog.watch(self._uploads.store(plans), _WAIT, timeout)
            except Disconnected as error:
                raise _StorageGone(error) from None
            checked = all(storage.checks(blob.name) for blob in blobs)
        try:
            if not checked and header.nbytes < _INLINE_CHECKSUM_BYTES:
                add_checksums(encoded, rows, cells)
            elif not checked:
                await self._threads.run(add_checksums, encoded, rows, cells)
            call = send(blobs)
        except BaseException:
            self._uploads.discard([blob.name for blob in blobs], sent=False)
            raise
        storage.unreported -= len(blobs)
        return await call.result()

    async def _commit_in_shared_blob(
        self, request: WriteRequest, plan: BlobPlan, cells: bytearray, limit: int, send: _Send
    ) -> wire.WriteReply:
        """Store a small write in a blob of at most `limit` bytes, with others, and commit it."""
        data = b"".join(plan.buffers)  # a copy, since the upload goes on if this write is cancelled
        blob, offset = self._uploads.join(request.partition, data, min(limit, _MAX_SHARED_BLOB))
        try:
            name = await self._watchdog.watch(blob.stored(), _WAIT, request.timeout)
            wire.unpack_cells(cells, plan.rows, -1)[..., wire.OFFSET] += offset
            call = send([wire.StoredBlob(name, plan.nbytes, plan.rows, shared=True, offset=offset)])
            blob.sent = True
            return await call.result()
        finally:
            self._uploads.leave(blob)


@dataclass(slots=True, eq=False)
class _SharedBlob:
    """The bytes of some writes to one partition, so that its rows alone keep the blob alive.

    A blob takes writes until its upload starts, so a lone write waits for nobody. Only the bytes
    are stored together. Each write is then committed, refused or withdrawn by itself, and the
    controller keeps the blob at least until the last write has left it.
    """

    partition: str
    parts: list[memoryview] = field(default_factory=list)
    nbytes: int = 0
    writes: int = 0
    sent: bool = False
    outcome: str | Exception | None = None
    finished: asyncio.Event = field(default_factory=asyncio.Event)

    async def stored(self) -> str:
        """Wait for the upload, and return the blob's name."""
        await self.finished.wait()
        if isinstance(self.outcome, Exception):
            raise copy.copy(self.outcome) if isinstance(self.outcome, Error) else self.outcome
        assert self.outcome is not None
        return self.outcome


class _Uploads:
    """Stores the blobs of writes, and discards those of a write that fails.

    A blob's name is known only when its upload ends, so an upload outlives a failed or cancelled
    write.
    """

    def __init__(self, connection: Connection, storage: StorageClient, tasks: TaskSet) -> None:
        self._connection = connection
        self._storage = storage
        self._tasks = tasks
        self._filling: dict[str, _SharedBlob] = {}
        self._queued: deque[_SharedBlob] = deque()
        self._uploaders = 0

    async def store(self, plans: list[BlobPlan]) -> list[wire.StoredBlob]:
        todo = deque(enumerate(plans))
        stored: dict[int, wire.StoredBlob] = {}

        async def work() -> None:
            while todo:
                self._connection.check()
                index, plan = todo.popleft()
                name = await self._storage.put(plan.buffers)
                stored[index] = wire.StoredBlob(name, plan.nbytes, plan.rows)

        async def undo(workers: list[asyncio.Task[None]]) -> None:
            await asyncio.gather(*workers, return_exceptions=True)
            self.discard([blob.name for blob in stored.values()], sent=False)

        if not plans or (len(plans) == 1 and self._storage.undoes_puts):
            await work()
            return list(stored.values())
        workers = [self._tasks.start(work()) for _ in plans[:_CONCURRENT_BLOBS]]
        try:
            done, _ = await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
            for worker in done:
                worker.result()
        except BaseException:
            todo.clear()
            self._tasks.start(undo(workers))
            raise
        return [stored[index] for index in range(len(plans))]

    def discard(self, blobs: list[str], sent: bool) -> None:
        """Give up blobs that no further write will name.

        If a write was `sent`, it may have committed them, and only the controller may delete them.
        """
        if not self._connection.error:
            self._connection.notify(wire.Discard(blobs))
            self._storage.unreported -= len(blobs)
        elif blobs and not sent:
            self._tasks.start(self._delete(blobs))

    async def _delete(self, blobs: list[str]) -> None:
        with suppress(Exception):  # the write has raised already, and nobody is left to tell
            await self._storage.delete(blobs)

    # Shared blobs, for storage on which a blob is costly

    def join(self, partition: str, data: bytes, limit: int) -> tuple[_SharedBlob, int]:
        """Add `data` to a shared blob of at most `limit` bytes, and return it and the offset.

        `leave` must follow.
        """
        blob = self._filling.get(partition)
        if blob is None or blob.nbytes + len(data) > limit:
            blob = self._filling[partition] = _SharedBlob(partition)
            self._queued.append(blob)
            if self._uploaders < _CONCURRENT_BLOBS:
                self._uploaders += 1
                self._tasks.start(self._upload_shared())
        blob.parts.append(memoryview(data))
        blob.nbytes += len(data)
        blob.writes += 1
        return blob, blob.nbytes - len(data)

    def leave(self, blob: _SharedBlob) -> None:
        blob.writes -= 1
        self._discard_if_unused(blob)

    async def _upload_shared(self) -> None:
        while self._queued:
            blob = self._queued.popleft()
            if self._filling.get(blob.partition) is blob:
                del self._filling[blob.partition]
            if blob.writes:
                try:
                    blob.outcome = await self._storage.put(blob.parts)
                except Exception as error:  # noqa: BLE001 - each write raises it
                    blob.outcome = error
                blob.parts = []
                blob.finished.set()
                self._discard_if_unused(blob)
        self._uploaders -= 1

    def _discard_if_unused(self, blob: _SharedBlob) -> None:
        if not blob.writes and isinstance(blob.outcome, str):
            self.discard([blob.outcome], blob.sent)
