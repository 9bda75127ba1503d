"""`BufferSender`: commits a writer's buffered puts in order, as many at a time as have gathered.

One write is under way at a time, and it never waits for room. If it is refused, the oldest put goes
alone, as a plain put would, and the batches double from there. So the first put that cannot be
written fails the writer, and none before it is refused for its fault.
"""

import asyncio
from contextlib import suppress

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._client.connection import Connection
from tqasync._client.writes.arguments import WriteRequest
from tqasync._client.writes.batcher import MAX_ROWS, PutBatch, may_batch, merge_encoded, options_of
from tqasync._client.writes.buffer import BufferedPut, WriteBuffer
from tqasync._client.writes.client import WriteClient
from tqasync._codec.copies import join_columns
from tqasync._codec.encode import Encoded
from tqasync.errors import Abandoned, Disconnected, Error, Timeout

_MAX_BYTES = 4 << 20  # of one write, as the buffer counts them


class BufferSender:
    """Empties one `WriteBuffer`, and keeps its version up to date. It lives on one event loop."""

    def __init__(
        self, connection: Connection, writes: WriteClient, partition: str, size: int
    ) -> None:
        self._connection = connection
        self._writes = writes
        self._has_puts = asyncio.Event()
        self._limit = MAX_ROWS
        self._waits = True  # for room
        self._rows_in_doubt = 0  # those of a commit that has been sent, and not answered
        self._may_be_waiting = False
        self.buffer = WriteBuffer(partition, size, self._wake)

    async def start(self, timeout: float | None) -> None:
        """Learn the partition's version, and begin to send."""
        request = self._connection.request(timeout, wire.WatchVersion, self.buffer.partition, None)
        self.buffer.version = version = (await request).version
        self._watching = asyncio.create_task(self._watch_version(version))
        self._sending = asyncio.create_task(self._send_all())

    async def stop(self) -> None:
        """Close the buffer, and commit those of its puts that need not wait for room."""
        self.buffer.close()
        self._watching.cancel()
        self._waits = False
        self._has_puts.set()
        if self._may_be_waiting:  # and has sent no commit, so that nothing is in doubt
            self._may_be_waiting = False
            self._sending.cancel()
            self._sending = asyncio.create_task(self._send_after(self._sending))
        await asyncio.wait([self._sending, self._watching])

    def _wake(self) -> None:
        self._connection.loop.call_soon_threadsafe(self._has_puts.set)

    async def _watch_version(self, known: int) -> None:
        buffer, request = self.buffer, self._connection.request
        with suppress(Error):  # the next write reports a lost controller
            while True:
                version = (await request(None, wire.WatchVersion, buffer.partition, known)).version
                buffer.note_version(version, is_reset=version < known)
                known = version

    async def _send_after(self, cancelled: asyncio.Task[None]) -> None:
        await asyncio.wait([cancelled])
        await self._send_all()

    async def _send_all(self) -> None:
        buffer = self.buffer
        while True:
            if puts := buffer.oldest(self._limit):
                try:
                    buffer.remove(await self._send_some(puts))
                except Abandoned:
                    buffer.abandon_oldest()
                except Exception as error:  # noqa: BLE001 - the writer's next call raises it
                    buffer.fail(self._refusal(error))
                    return
            elif self._waits:
                await self._has_puts.wait()
                self._has_puts.clear()
            else:
                return

    async def _send_some(self, puts: list[BufferedPut]) -> int:
        """Commit the first of these puts, and return how many that were."""
        self._rows_in_doubt = 0
        batch = _batch_of(puts)
        if not (encoded := self._encode_together(batch)):
            payloads = await self._encode_each(puts[: len(batch.puts)])
            if not payloads:
                return await self._send_alone(puts[0])
            batch, encoded = _batch_of(puts[: len(payloads)]), merge_encoded(payloads)
        if await self._send_batch(batch.merge(), encoded):
            self._limit = min(2 * self._limit, MAX_ROWS)
            return len(batch.puts)
        self._limit = 2
        return await self._send_alone(puts[0])

    def _encode_together(self, batch: PutBatch) -> Encoded | None:
        """Encode a batch as one table, if none of its values needs converting."""
        if not batch.puts or not (columns := join_columns([put.columns for put in batch.puts])):
            return None
        encoded = self._writes.encoders.get(self.buffer.partition).encode_now(columns, batch.rows)
        return encoded if encoded and may_batch(batch.puts[0], encoded) else None

    async def _encode_each(self, puts: list[BufferedPut]) -> list[Encoded]:
        """Encode the first puts one by one, for as long as they have one form."""
        writes = self._writes
        payloads: list[Encoded] = []
        with suppress(Error):  # a put meets that again once it is the oldest, and goes alone
            for put in puts:
                encoded = writes.encode_now(put.request) or await writes.encode(put.as_given())
                has_form = not payloads or encoded.form is payloads[0].form
                if not (has_form and may_batch(put.request, encoded)):
                    break
                payloads.append(encoded)
        return payloads

    async def _send_batch(self, request: WriteRequest, encoded: Encoded) -> bool:
        """Commit a batch, or return False if it is refused."""

        def note_commit() -> None:
            self._rows_in_doubt = request.rows

        request.before_commit = note_commit
        try:
            return isinstance(await self._writes.send(request, encoded), wire.Written)
        except Disconnected:
            raise
        except Error:
            return False

    async def _send_alone(self, put: BufferedPut) -> int:
        """Commit one put, once there is room. It reserves that, so its wait is safe to cancel."""
        request = replace(put.as_given(), waits=self._waits, reserves=True)

        def note_commit() -> None:
            self._rows_in_doubt = request.rows
            self._may_be_waiting = request.waits = False  # should it have to be sent again

        request.before_commit = note_commit
        self._rows_in_doubt, self._may_be_waiting = 0, self._waits
        try:
            await self._writes.write(request)
        except Timeout:
            if self._rows_in_doubt and self._waits:
                return 0
            raise
        finally:
            self._may_be_waiting = False
        return 1

    def _refusal(self, error: Exception) -> Error:
        """The error that the writer raises, which says whether any rows are in doubt."""
        if isinstance(error, Timeout) and not self._waits:
            return Timeout(f"a closed writer does not wait, so its write {error}")
        if isinstance(error, Error) and not isinstance(error, Disconnected):
            return error
        text = str(error) if isinstance(error, Error) else f"the write failed with {error!r}"
        if rows := self._rows_in_doubt:
            text += f". The first {rows} may have been committed all the same"
        refusal = Disconnected(text)
        refusal.__cause__ = error
        return refusal


def _batch_of(puts: list[BufferedPut]) -> PutBatch:
    """The batch of as many of the first puts as have the same fields and options, if any fits."""
    batch, first = PutBatch(_MAX_BYTES), puts[0].request
    fields, options = first.columns.keys(), options_of(first)
    for put in puts:
        request = put.request
        is_alike = request.columns.keys() == fields and options_of(request) == options
        if not (is_alike and batch.add(request, put.nbytes)):
            break
    return batch
