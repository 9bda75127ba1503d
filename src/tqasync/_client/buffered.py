"""`Writer`, which buffers a producer's puts, and the thread that commits them.

That thread has a connection of its own. On the caller's event loop, a buffered row would wait for
as long as the producer computes or blocks without yielding, which is what a rollout engine does.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Self

from tqasync._async.portal import LoopThread, inherited_error
from tqasync._async.tasks import shielded, with_timeout
from tqasync._client.context import ClientContext, is_failure
from tqasync._client.writes.arguments import Tags, Versions, WriteRequest, put_request
from tqasync._client.writes.buffer import BufferedPut, WriteBuffer
from tqasync._client.writes.outputs import forget_puts, lineage_in_hand, note_put, streams_of_caller
from tqasync._client.writes.sender import BufferSender
from tqasync._client.writes.shared_values import Shared
from tqasync._codec.copies import INLINE_COPY_BYTES, ColumnCopier, TooLarge
from tqasync._codec.cuda_streams import call_on_streams, current_streams
from tqasync._codec.inputs import Data
from tqasync._codec.objects import ObjectCodec
from tqasync._formatting import show_count
from tqasync._wire import Caller, metadata_bytes
from tqasync.errors import ConfigError, Disconnected, Error, Timeout, abandoned

logger = logging.getLogger("tqasync.client.writer")

_PUT_BYTES = 1 << 10  # that keeping a put takes, beside its values
_YIELD_INTERVAL = 0.005


class Writers:
    """The writers of one `Queue`. They share a thread and a connection, from the first one on."""

    def __init__(self, client: ClientContext) -> None:
        self.client = client
        self.objects = ObjectCodec(allow_pickle=client.settings.allow_pickle)
        self._caller_outside_loops = Caller((), client.connection.session)
        self._thread: LoopThread | None = None
        self.is_closed = False
        self._senders: dict[WriteBuffer, BufferSender] = {}
        # Only that thread changes these:
        self._own: ClientContext | None = None
        self._connecting = asyncio.Lock()

    async def open(self, partition: str, size: int, timeout: float | None) -> WriteBuffer:
        """Return a new buffer, whose puts are committed until `close` is called for it."""
        self.client.connection.check()
        if self._thread is None:
            self._thread = LoopThread("tqasync-writer")
            self.client.closers[self._close_all] = None
        opened: list[WriteBuffer] = []

        async def start() -> None:
            async with self._connecting:
                own = await self._connect()
                sender = BufferSender(own.connection, own.writes, partition, size)
                await sender.start(timeout)
                self._senders[sender.buffer] = sender
                opened.append(sender.buffer)

        try:
            await self._thread.run(start())
        except asyncio.CancelledError:
            if opened:
                await shielded(self.close(opened[0]))
            raise
        return opened[0]

    async def close(self, buffer: WriteBuffer) -> None:
        """Commit the buffer's puts as far as there is room, and fail it if any are left."""
        if self._thread and buffer in self._senders:
            await self._thread.run(self._stop(buffer))

    def note_caller(self, request: WriteRequest) -> None:
        """Give a put its caller, and its lineage: its step's, or the latest that is heard of."""
        connection, own = self.client.connection, self._own
        if (lineage := lineage_in_hand(connection)) is None:
            request.caller = self._caller_outside_loops
            request.lineage = max(connection.lineage, own.connection.lineage if own else 0)
        else:
            request.caller = Caller(streams_of_caller(), connection.session)
            request.lineage = lineage

    def note_version(self, partition: str, version: int) -> None:
        """Tell the writers at once of a version that a call of this `Queue` has set or seen."""
        for buffer in self._buffers_of(partition):
            buffer.note_version(version)

    async def flush(self, partition: str, timeout: float | None) -> None:
        """Wait for the rows that the writers buffer for a partition, before it is sealed."""
        what = (
            f"the rows that a writer buffers for partition {partition!r}, before sealing it; "
            "seal with force=True to refuse them"
        )
        for buffer in self._buffers_of(partition):
            if buffer.rows:
                written = self.client.watchdog.watch(buffer.written(buffer.position), what, None)
                await with_timeout(written, timeout, lambda: Timeout(f"timed out on {what}"))

    def _buffers_of(self, partition: str) -> list[WriteBuffer]:
        return [buffer for buffer in list(self._senders) if buffer.partition == partition]

    async def _close_all(self) -> None:
        assert self._thread is not None
        try:
            await self._thread.run(self._disconnect())
        finally:
            self._thread.stop()

    # On the thread

    async def _connect(self) -> ClientContext:
        if self.is_closed:
            raise Disconnected("this queue is closed")
        if self._own and self._own.connection.error:
            await self._own.aclose(lost=False)
            self._own = None
        if self._own is None:
            client = self.client
            self._own = await ClientContext.connect(client.connection.address, client.settings)
        return self._own

    async def _stop(self, buffer: WriteBuffer) -> None:
        if sender := self._senders.get(buffer):
            await sender.stop()
            self._senders.pop(buffer, None)

    async def _disconnect(self) -> None:
        self.is_closed = True
        async with self._connecting:
            for buffer in list(self._senders):
                await self._stop(buffer)
                buffer.fail(Disconnected("this queue is closed"))
                _warn_of_unwritten(buffer, "its queue was closed")
            if self._own:
                await self._own.aclose(lost=False)


def _warn_of_unwritten(buffer: WriteBuffer, cause: str) -> None:
    if rows := buffer.rows:
        logger.warning(
            "the writer of partition %r has not written %s, and %s: %s. "
            "Its flush() raises an error that holds them",
            buffer.partition, show_count(rows, "row"), cause, buffer.error,
        )  # fmt: skip


def _warn_of_abandoned(buffer: WriteBuffer) -> None:
    if rows := sum(put.request.rows for put in buffer.take_abandoned()):
        logger.warning(
            "the queue was taken back to a checkpoint, so the writer of partition %r has "
            "discarded %s from before that",
            buffer.partition, show_count(rows, "row"),
        )  # fmt: skip


class Writer:
    """Buffers the puts of a producer that makes rows one at a time. Get one from `Queue.writer`.

    The puts are committed in order and in the background, each as soon as the write before it is
    over. Any number of tasks may share a writer.

    The first put that is refused ends the writer. The next call raises that error, and its
    `unwritten` holds that put and all later ones. Every further `put` and `flush` raises it too.

    A writer outlasts a `restore(replace=True)`, which discards its puts. The next `flush` or the
    exit raises `LeaseLost` for those, unless a newer put has come first and logged a warning.
    """

    def __init__(self, writers: Writers, partition: str, size: int, timeout: float | None) -> None:
        self.partition = partition
        self._writers = writers
        self._size = size
        self._timeout = timeout
        self._buffer: WriteBuffer | None = None
        self._is_entered = self._is_left = False
        self._turn = asyncio.Lock()
        self._waiting = 0  # puts that hold that lock or wait for it
        self._next_yield = 0.0
        self._connection = writers.client.connection
        writes = writers.client.writes
        capacity = writes.capacity_of(writes.encoders.get(partition).schema)
        self._unchecked_bytes = max(capacity, INLINE_COPY_BYTES)
        """A larger put is copied only once the controller has said that it may fit."""

    def __repr__(self) -> str:
        return f"<Writer of partition {self.partition!r}>"

    async def __aenter__(self) -> Self:
        """Begin to take puts. Cancelling leaves nothing open.

        Raises:
            ConfigError: The writer has been entered before.
        """
        if self._is_entered:
            raise ConfigError(f"{self!r} has been entered before: call tq.writer for another")
        self._is_entered = True
        self._buffer = await self._writers.open(self.partition, self._size, self._timeout)
        return self

    async def put(
        self,
        data: Data | None = None,
        *,
        keys: Sequence[str] | None = None,
        tags: Tags | None = None,
        groups: Sequence[str | int] | None = None,
        group_size: int | None = None,
        version: Versions | None = None,
        shared: Shared | None = None,
    ) -> None:
        """Copy rows into the buffer, waiting while that is full. They are committed all or none.

        The tensors are yours again once this returns. A cancelled call has added no row.

        Args:
            data: The rows' fields, as for `Queue.put`.
            keys: A name for each row. A row whose key exists is updated.
            tags: A dict of plain values for each row.
            groups: The key of each row's group.
            group_size: The number of rows at which such a group is complete.
            version: That of the policy that made the rows, or one for each; by default the
                partition's at this call.
            shared: A value for each of some fields, which every row has. It is stored once.

        Raises:
            ConfigError: The call is outside the writer's `with` block.
            SchemaError: The data is no table, or cannot be stored. The writer stays usable.
            Full: The data is large and can never fit. The writer stays usable.
            Error: An earlier put was refused, with any error of `Queue.put`. This call's rows are
                the last of its `unwritten`.
        """
        buffer = self._open_buffer()
        request = self._request(buffer, data, keys, tags, groups, group_size, version, shared)
        streams = current_streams(request.columns)
        # A loop of puts must not starve the other tasks, nor put off its own cancellation.
        is_due_to_yield = time.monotonic() > self._next_yield
        needs_thread = bool(streams)  # to wait for a GPU, or for a large copy
        if not (self._waiting or is_due_to_yield or buffer.is_full or needs_thread):
            if put := self._copy_within(request, INLINE_COPY_BYTES):
                return self._add(buffer, put)
            needs_thread = True
        self._waiting += 1
        try:
            async with self._turn:
                if time.monotonic() > self._next_yield:
                    await asyncio.sleep(0)
                    self._next_yield = time.monotonic() + _YIELD_INTERVAL
                await buffer.room()
                put = None if needs_thread else self._copy_within(request, INLINE_COPY_BYTES)
                self._add(buffer, put or await self._copy_on_thread(request, streams))
        finally:
            self._waiting -= 1

    async def flush(self) -> None:
        """Wait until every put that has returned is committed. Cancelling leaves them buffered.

        Raises:
            ConfigError: The writer has not been entered.
            Error: A put was refused, with any error of `Queue.put`.
        """
        if (buffer := self._buffer) is None:
            raise self._outside_block()
        if not await buffer.wait(buffer.position):
            raise self._refusal(buffer)
        self._raise_if_abandoned(buffer)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Wait for the puts under way, and flush.

        After an exception, or a cancellation of that wait, the buffered rows are committed only as
        far as there is room. A warning counts the others, and `flush` raises an error with them.

        Raises:
            Error: A put was refused, and no earlier call has raised that.
        """
        buffer = self._buffer
        assert buffer is not None
        if buffer.inherited:
            return
        is_clean = False
        try:
            if not is_failure(error):
                async with self._turn:
                    self._is_left = True
                    buffer.close()
                await buffer.wait(buffer.position)
                is_clean = True
        finally:
            self._is_left = True
            await shielded(self._close(buffer, is_clean))
        if is_clean and buffer.rows:
            raise self._refusal(buffer)
        if is_clean:
            self._raise_if_abandoned(buffer)

    async def _close(self, buffer: WriteBuffer, is_clean: bool) -> None:
        await self._writers.close(buffer)
        if not (is_clean or self._writers.is_closed):  # or else closing the queue has warned
            _warn_of_unwritten(buffer, "its block was left by an exception")

    def _put_blocking(self, call: Callable[[Coroutine[Any, Any, None]], None], *given: Any) -> None:
        """`put` on the caller's own thread, which hands over to `call` only to wait."""
        buffer = self._open_buffer()
        request = self._request(buffer, *given)
        if buffer.is_full:
            call(buffer.room())
        if not (put := self._copy_within(request, self._unchecked_bytes)):
            call(self._refuse_if_too_large(request))
        self._add(buffer, put or self._copy(request))

    def _open_buffer(self) -> WriteBuffer:
        if self._buffer is None or self._is_left:
            raise self._outside_block()
        if self._buffer.inherited:
            raise inherited_error()
        return self._buffer

    def _request(
        self,
        buffer: WriteBuffer,
        data: Data | None,
        keys: Sequence[str] | None,
        tags: Tags | None,
        groups: Sequence[str | int] | None,
        group_size: int | None,
        version: Versions | None,
        shared: Shared | None,
    ) -> WriteRequest:
        request = put_request(
            self.partition, data, keys, tags, None, groups, group_size, version, shared
        )
        request.timeout, request.cuda_streams = self._timeout, []  # the copies are on the CPU
        self._writers.note_caller(request)
        if version is None:
            request.version, request.version_is_default = buffer.version, True
        return request

    def _copy(self, request: WriteRequest, limit: float = math.inf) -> BufferedPut:
        copier = ColumnCopier(self._writers.objects, limit)
        request.columns = copier.copy(request.columns)
        nbytes = copier.nbytes + _PUT_BYTES
        if request.keys or request.tags:
            nbytes += metadata_bytes([*(request.keys or ()), *(request.tags or ())])
        return BufferedPut(request, copier.tensors, nbytes)

    def _copy_within(self, request: WriteRequest, limit: int) -> BufferedPut | None:
        """Copy a put, or return None if that takes more than `limit` bytes."""
        try:
            return self._copy(request, limit)
        except TooLarge:
            return None

    async def _copy_on_thread(self, request: WriteRequest, streams: list[Any]) -> BufferedPut:
        run = partial(self._writers.client.threads.run, call_on_streams, streams)
        put: BufferedPut | None
        if not (put := await run(lambda: self._copy_within(request, self._unchecked_bytes))):
            await self._refuse_if_too_large(request)
        return put or await run(lambda: self._copy(request))

    async def _refuse_if_too_large(self, request: WriteRequest) -> None:
        """Raise `Full` for a put that can never fit. A broadcast one could exhaust the memory."""
        await self._writers.client.writes.refuse_if_too_large(request, request.columns)

    def _add(self, buffer: WriteBuffer, put: BufferedPut) -> None:
        if (put.request.lineage or 0) < self._connection.replaced_at:
            self._raise_if_abandoned(buffer, put)
        if not buffer.add(put):
            raise self._refusal(buffer, put) if buffer.error else self._outside_block()
        note_put(buffer, put.position)
        if buffer.abandoned:
            _warn_of_abandoned(buffer)

    def _raise_if_abandoned(self, buffer: WriteBuffer, *own: BufferedPut) -> None:
        """Raise `LeaseLost` with the puts that a restore has refused, if there are any."""
        if puts := [*buffer.take_abandoned(), *own]:
            rows = show_count(sum(put.request.rows for put in puts), "row")
            error = abandoned(
                f"the writer of partition {self.partition!r} has discarded {rows} from before "
                "that. This error's `unwritten` holds them, and the writer goes on"
            )
            error.unwritten = tuple(put.arguments() for put in puts)
            raise error

    def _refusal(self, buffer: WriteBuffer, *own: BufferedPut) -> Error:
        """The buffer's error, with the puts that no earlier call has handed back."""
        cause, puts = buffer.error, [*buffer.take_unwritten(), *own]
        assert cause is not None
        forget_puts(buffer)
        rows = sum(put.request.rows for put in puts)
        outcome = (
            f"this error's `unwritten` holds the {show_count(rows, 'row')} that it has not written"
            if puts
            else "an earlier error holds the rows that were not written"
        )
        text = f"the writer of partition {self.partition!r} has failed, and {outcome}: {cause}"
        error = type(cause)(text, ids=cause.ids, keys=cause.keys)
        error.unwritten = tuple(put.arguments() for put in puts)
        error.__cause__ = cause.__cause__
        return error

    def _outside_block(self) -> ConfigError:
        return ConfigError(f"{self!r} takes rows only inside its `with` block")
