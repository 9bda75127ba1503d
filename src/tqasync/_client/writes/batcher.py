"""Joins small puts that start in one turn of the event loop into one write.

A write costs far more than a row does, in the producer, the controller and the consumer alike. A
convoy never waits for room. If it is refused, for that or any reason, each put goes on alone, so
none meets another's fault. A put with no other under way is never held back.
"""

import asyncio
import copy
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import TypeAlias

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._client.writes.request import WriteRequest
from tqasync._codec.encode import Encoded, EncodedColumn
from tqasync.errors import Disconnected, Error

Send: TypeAlias = Callable[[WriteRequest, Encoded], Awaitable[wire.Reply]]
Seat: TypeAlias = asyncio.Future[wire.Written | bool]
"""Gives a put's part of the reply. If it must go on alone, it gives whether it had company."""

_MOST_ROWS = 256


class _Deserted(Exception):
    """A put was cancelled. Its rows must not land behind what its caller does next."""


class _PutBatch:
    def __init__(self) -> None:
        self.nbytes = self.rows = 0
        self.riders: list[tuple[WriteRequest, Seat]] = []
        self.loads: list[Encoded] = []
        self.keys: dict[str, None] = {}

    def as_one(self) -> tuple[WriteRequest, Encoded]:
        changes = [change for change, _ in self.riders]
        first, model = changes[0], self.loads[0]
        whole = WriteRequest(
            first.partition, {}, self.rows, None, list(self.keys) or None,
            timeout=first.timeout, version=first.version, waits=False, last_call=self.call_roll,
        )  # fmt: skip
        if any(it.tags for it in changes):
            whole.tags = [tags for it in changes for tags in it.tags or [None] * it.rows]
        if isinstance(first.grouping, wire.FixedGroups):
            groupings = [it.grouping for it in changes if isinstance(it.grouping, wire.FixedGroups)]
            keys = [key for grouping in groupings for key in grouping.keys]
            whole.grouping = wire.FixedGroups(keys, first.grouping.size)
        columns = {name: self._joined(name) for name in model.columns}
        return whole, Encoded(columns, self.nbytes, model.schema)

    def _joined(self, name: str) -> EncodedColumn:
        """The bytes stay the riders' own: if one is cancelled, `call_roll` stops the commit."""
        parts = [load.columns[name] for load in self.loads]
        buffers = [buffer for part in parts for buffer in part.buffers]
        if len(buffers) != self.rows:
            buffers = [memoryview(b"".join(buffers))]
        sizes = [size for part in parts for size in part.sizes or ()]
        return EncodedColumn(parts[0].field, buffers, sizes or None)

    def call_roll(self) -> None:
        for _, outcome in self.riders:
            if outcome.done():
                raise _Deserted

    def arrive(self, reply: wire.Reply | None) -> None:
        labelled = isinstance(reply, wire.Written) and reply.row_metadata
        # Late rows of a dropped group have no labels.
        kept = set(labelled.keys or ()) if labelled else None
        start = 0
        for change, outcome in self.riders:
            rows = change.rows if kept is None else len(kept.intersection(change.keys or ()))
            stop = start + rows
            part: wire.Written | bool = len(self.riders) > 1
            if isinstance(reply, wire.Written):
                row_metadata = reply.row_metadata and reply.row_metadata.between(start, stop)
                part = wire.Written(
                    0, reply.first + start, row_metadata, reply.schema, reply.version
                )
            if not outcome.done():
                outcome.set_result(part)
            start = stop


class PutBatcher:
    def __init__(self, send: Send, limit: int) -> None:
        """`limit` is the most bytes that a convoy takes."""
        self._send = send
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._forming: dict[Hashable, _PutBatch] = {}
        self._tasks = TaskSet()
        self._refused: Counter[str] = Counter()  # by partition: puts that now go alone

    def board(self, change: WriteRequest, encoded: Encoded) -> Seat | None:
        """Only a put that brings a few rows means the same as a part of a larger one."""
        rows, nbytes, keys, grouping = change.rows, encoded.nbytes, change.keys, change.grouping
        if (
            not 0 < 2 * rows <= _MOST_ROWS
            or 2 * nbytes > self._limit
            or (change.ids, change.consumes, change.batch_id) != (None, None, None)
            or isinstance(grouping, int)
            or self._refused.get(change.partition)
            or not encoded.schema.revision  # the partition is unknown, and may refuse them all
        ):
            return None
        size, schema = grouping.size if grouping else 0, encoded.schema
        params = (change.partition, schema.revision, change.version, change.timeout, size, not keys)
        kind: tuple[Hashable, ...] = (*params, *encoded.columns)
        if not encoded.columns.keys() <= schema.fields.keys():  # new fields must agree in type
            kind += tuple([column.field for column in encoded.columns.values()])
        convoy = self._forming.get(kind)
        if (
            convoy is None
            or convoy.nbytes + nbytes > self._limit
            or convoy.rows + rows > _MOST_ROWS
            or (keys and not convoy.keys.keys().isdisjoint(keys))
        ):
            convoy = self._forming[kind] = _PutBatch()
            self._tasks.start(self._depart(kind, convoy))
        if keys:
            convoy.keys.update(dict.fromkeys(keys))
        convoy.rows += rows
        convoy.nbytes += nbytes
        convoy.loads.append(encoded)
        convoy.riders.append((change, seat := self._loop.create_future()))
        return seat

    async def go_alone(
        self, change: WriteRequest, encoded: Encoded, *, refused: bool
    ) -> wire.Reply:
        """While refused puts wait for room, another convoy would only be refused too."""
        self._refused[change.partition] += refused
        try:
            return await self._send(change, encoded)
        finally:
            self._refused[change.partition] -= refused
            if not self._refused[change.partition]:
                del self._refused[change.partition]

    async def drain(self) -> None:
        await self._tasks.drain()

    async def _depart(self, kind: Hashable, convoy: _PutBatch) -> None:
        if self._forming.get(kind) is convoy:
            del self._forming[kind]
        reply = None
        try:
            if len(convoy.riders) > 1:
                convoy.call_roll()
                reply = await self._send(*convoy.as_one())
        except _Deserted:
            pass  # the others go on alone
        except Exception as error:  # noqa: BLE001 - its puts raise it, or meet it again alone
            if isinstance(error, Disconnected) or not isinstance(error, Error):
                # It may have been committed, so it must not be sent again.
                for _, outcome in convoy.riders:
                    if not outcome.done():
                        outcome.set_exception(copy.copy(error))
        finally:
            convoy.arrive(reply)
