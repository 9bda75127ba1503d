"""Batches small puts that start in one iteration of the event loop into one write.

A write costs far more than a row does, in the producer, the controller and the consumer alike. A
batch never waits for room. If it is refused, for that or any reason, each put is sent alone, so
that none fails for another's fault. A put with no other under way is never held back.
"""

import asyncio
import copy
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeAlias

from tqasync._async.tasks import TaskSet
from tqasync._client.writes.arguments import WriteRequest
from tqasync._codec.column_encoder import EncodedColumn
from tqasync._codec.encode import Encoded
from tqasync._wire import FixedGroups, Reply, WriteReply, Written
from tqasync.errors import Disconnected, Error

Send: TypeAlias = Callable[[WriteRequest, Encoded], Awaitable[WriteReply]]
PutOutcome: TypeAlias = asyncio.Future[Written | bool]
"""One put's rows of the batch's reply, or a bool if the put must be sent alone.

The bool is True if the batch held other puts, and so was refused or called off.
"""

_MAX_ROWS = 256


class _PutCancelled(Exception):
    """A put of the batch was cancelled. Its rows must not land after its caller's next write."""


class _PutBatch:
    """Puts that will be sent as one write."""

    def __init__(self) -> None:
        self.nbytes = self.rows = 0
        self.puts: list[tuple[WriteRequest, PutOutcome]] = []
        self.payloads: list[Encoded] = []
        self.keys: dict[str, None] = {}

    def merge(self) -> tuple[WriteRequest, Encoded]:
        """Return the one write that stands for all the puts."""
        puts = [put for put, _ in self.puts]
        first, template = puts[0], self.payloads[0]
        merged = WriteRequest(first.partition, {}, self.rows, None, list(self.keys) or None)
        merged.timeout, merged.version = first.timeout, first.version
        merged.waits, merged.before_commit = False, self.raise_if_cancelled
        if any(put.tags for put in puts):
            merged.tags = [tags for put in puts for tags in put.tags or [None] * put.rows]
        if isinstance(first.grouping, FixedGroups):
            groupings = [put.grouping for put in puts if isinstance(put.grouping, FixedGroups)]
            keys = [key for grouping in groupings for key in grouping.keys]
            merged.grouping = FixedGroups(keys, first.grouping.size)
        columns = {name: self._merge_column(name) for name in template.columns}
        return merged, Encoded(template.form, columns, self.rows, self.nbytes)

    def _merge_column(self, name: str) -> EncodedColumn:
        """Join one column of all the puts.

        The bytes stay the callers' own: if a put is cancelled, `raise_if_cancelled` stops the
        commit.
        """
        parts = [payload.columns[name] for payload in self.payloads]
        buffers = [buffer for part in parts for buffer in part.buffers]
        if len(buffers) != self.rows:
            buffers = [memoryview(b"".join(buffers))]
        sizes = [size for part in parts for size in part.sizes or ()]
        return EncodedColumn(parts[0].field, buffers, sizes or None)

    def raise_if_cancelled(self) -> None:
        for _, outcome in self.puts:
            if outcome.done():
                raise _PutCancelled

    def distribute(self, reply: Reply | None) -> None:
        """Give each put its rows of the reply, or else tell it to be sent alone."""
        metadata = reply.row_metadata if isinstance(reply, Written) else None
        # Late rows of a dropped group have no metadata.
        kept = set(metadata.keys or ()) if metadata else None
        start = 0
        for put, outcome in self.puts:
            rows = put.rows if kept is None else len(kept.intersection(put.keys or ()))
            stop = start + rows
            part: Written | bool = len(self.puts) > 1
            if isinstance(reply, Written):
                own = metadata.between(start, stop) if metadata else None
                part = Written(0, reply.first + start, own, reply.schema, reply.version)
            if not outcome.done():
                outcome.set_result(part)
            start = stop


class PutBatcher:
    """Collects compatible puts, and sends each batch in the event loop's next iteration."""

    def __init__(self, send: Send, limit: int, tasks: TaskSet) -> None:
        """`limit` is the most bytes that a batch takes."""
        self._send = send
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._forming: dict[Hashable, _PutBatch] = {}
        self._tasks = tasks
        self._refused: Counter[str] = Counter()  # by partition: puts that are being sent alone

    def add(self, put: WriteRequest, encoded: Encoded) -> PutOutcome | None:
        """Add a put to a batch, or return None if it cannot be batched.

        Only a put that brings a few rows means the same as a part of a larger one.
        """
        rows, nbytes, keys, grouping = put.rows, encoded.nbytes, put.keys, put.grouping
        if (
            not 0 < 2 * rows <= _MAX_ROWS
            or 2 * nbytes > self._limit
            or (put.ids, put.consumes, put.batch_id) != (None, None, None)
            or isinstance(grouping, int)
            or put.absent
            or encoded.absent
            or self._refused.get(put.partition)
            or not encoded.form.schema.revision  # the partition is unknown, and may refuse them all
        ):
            return None
        kind = (encoded.form, put.version, put.timeout, grouping.size if grouping else 0, not keys)
        batch = self._forming.get(kind)
        if (
            batch is None
            or batch.nbytes + nbytes > self._limit
            or batch.rows + rows > _MAX_ROWS
            or (keys and not batch.keys.keys().isdisjoint(keys))
        ):
            batch = self._forming[kind] = _PutBatch()
            self._tasks.start(self._flush(kind, batch))
        if keys:
            batch.keys.update(dict.fromkeys(keys))
        batch.rows += rows
        batch.nbytes += nbytes
        batch.payloads.append(encoded)
        batch.puts.append((put, outcome := self._loop.create_future()))
        return outcome

    async def send_alone(self, put: WriteRequest, encoded: Encoded, refused: bool) -> WriteReply:
        """Send a put that its batch did not commit.

        While `refused` puts wait for room, their partition gets no batches, which would only be
        refused too.
        """
        self._refused[put.partition] += refused
        try:
            return await self._send(put, encoded)
        finally:
            self._refused[put.partition] -= refused
            if not self._refused[put.partition]:
                del self._refused[put.partition]

    async def _flush(self, kind: Hashable, batch: _PutBatch) -> None:
        if self._forming.get(kind) is batch:
            del self._forming[kind]
        reply = None
        try:
            if len(batch.puts) > 1:
                batch.raise_if_cancelled()
                reply = await self._send(*batch.merge())
        except _PutCancelled:
            pass  # the others are sent alone
        except Exception as error:  # noqa: BLE001 - its puts raise it, or meet it again alone
            if isinstance(error, Disconnected) or not isinstance(error, Error):
                # It may have been committed, so it must not be sent again.
                for _, outcome in batch.puts:
                    if not outcome.done():
                        outcome.set_exception(copy.copy(error))
        finally:
            batch.distribute(reply)
