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

from tqasync import wire
from tqasync.background import Tasks
from tqasync.client.writing.change import Change
from tqasync.codec.encode import Column
from tqasync.errors import Disconnected, Error
from tqasync.schema import Schema

Send: TypeAlias = Callable[[Change, dict[str, Column], Schema], Awaitable[wire.Reply]]

_MOST_ROWS = 256


class _Deserted(Exception):
    """A put was cancelled. Its rows must not land behind what its caller does next."""


class _Convoy:
    """It holds copies of its puts' bytes, since an upload goes on if one of them is cancelled."""

    def __init__(self, first: Change, columns: dict[str, Column], schema: Schema) -> None:
        self.schema = schema
        self.nbytes = self.rows = 0
        self.riders: list[tuple[Change, asyncio.Future[wire.Written | None]]] = []
        self.keys: dict[str, None] = {}
        self._first = first
        self._parts = [(it.field, bytearray(), list[int]()) for it in columns.values()]

    def add(
        self, change: Change, columns: dict[str, Column]
    ) -> asyncio.Future[wire.Written | None]:
        for (_, data, sizes), column in zip(self._parts, columns.values(), strict=True):
            for buffer in column.buffers:
                data += buffer
            sizes += column.sizes or ()
        if change.keys:
            self.keys.update(dict.fromkeys(change.keys))
        self.rows += change.rows
        outcome: asyncio.Future[wire.Written | None] = asyncio.get_running_loop().create_future()
        self.riders.append((change, outcome))
        return outcome

    def as_one(self) -> tuple[Change, dict[str, Column]]:
        first, changes = self._first, [change for change, _ in self.riders]
        whole = Change(
            first.partition, {}, self.rows, None, list(self.keys) or None,
            timeout=first.timeout, version=first.version, waits=False, last_call=self.call_roll,
        )  # fmt: skip
        if any(it.tags for it in changes):
            whole.tags = [tags for it in changes for tags in it.tags or [None] * it.rows]
        if isinstance(first.grouping, wire.Sized):
            groupings = [it.grouping for it in changes if isinstance(it.grouping, wire.Sized)]
            keys = [key for grouping in groupings for key in grouping.keys]
            whole.grouping = wire.Sized(keys, first.grouping.size)
        columns = {
            name: Column(field, [memoryview(data)], sizes or None)
            for name, (field, data, sizes) in zip(first.columns, self._parts, strict=True)
        }
        return whole, columns

    def call_roll(self) -> None:
        if any(outcome.done() for _, outcome in self.riders):
            raise _Deserted

    def arrive(self, reply: wire.Reply | None) -> None:
        labelled = isinstance(reply, wire.Written) and reply.labels
        # Late rows of a dropped group have no labels.
        kept = set(labelled.keys or ()) if labelled else None
        start = 0
        for change, outcome in self.riders:
            rows = change.rows if kept is None else len(kept.intersection(change.keys or ()))
            stop, part = start + rows, None
            if isinstance(reply, wire.Written):
                labels = reply.labels and reply.labels.between(start, stop)
                part = wire.Written(0, reply.first + start, labels, reply.schema, reply.version)
            if not outcome.done():
                outcome.set_result(part)
            start = stop


class Convoys:
    def __init__(self, send: Send, limit: int) -> None:
        """`limit` is the most bytes that a convoy takes."""
        self._send = send
        self._limit = limit
        self._forming: dict[Hashable, _Convoy] = {}
        self._tasks = Tasks()
        self._under_way = 0
        self._refused: Counter[str] = Counter()  # by partition: puts that now go alone

    async def send(self, change: Change, columns: dict[str, Column], schema: Schema) -> wire.Reply:
        self._under_way += 1
        try:
            if self._under_way == 1 or (seat := self._board(change, columns, schema)) is None:
                return await self._send(change, columns, schema)
            return await seat or await self._go_alone(change, columns, schema)
        finally:
            self._under_way -= 1

    async def drain(self) -> None:
        await self._tasks.drain()

    async def _go_alone(
        self, change: Change, columns: dict[str, Column], schema: Schema
    ) -> wire.Reply:
        """While these wait for room, another convoy would only be stored and refused too."""
        self._refused[change.partition] += 1
        try:
            return await self._send(change, columns, schema)
        finally:
            self._refused -= {change.partition: 1}

    def _board(
        self, change: Change, columns: dict[str, Column], schema: Schema
    ) -> asyncio.Future[wire.Written | None] | None:
        nbytes = sum([column.nbytes for column in columns.values()])
        if (
            not _is_plain(change)
            or 2 * nbytes > self._limit
            or change.partition in self._refused
            or not columns.keys() <= schema.fields.keys()
        ):
            return None
        size = change.grouping.size if isinstance(change.grouping, wire.Sized) else 0
        kind = (change.partition, schema.revision, change.version, change.timeout, size)
        key = (*kind, not change.keys, *columns)
        convoy = self._forming.get(key)
        if (
            convoy is None
            or convoy.nbytes + nbytes > self._limit
            or convoy.rows + change.rows > _MOST_ROWS
            or not convoy.keys.keys().isdisjoint(change.keys or ())
        ):
            convoy = self._forming[key] = _Convoy(change, columns, schema)
            self._tasks.start(self._depart(key, convoy))
        convoy.nbytes += nbytes
        return convoy.add(change, columns)

    async def _depart(self, key: Hashable, convoy: _Convoy) -> None:
        if self._forming.get(key) is convoy:
            del self._forming[key]
        reply = None
        try:
            if len(convoy.riders) > 1:
                convoy.call_roll()
                reply = await self._send(*convoy.as_one(), convoy.schema)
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


def _is_plain(change: Change) -> bool:
    """Whether it only brings a few rows, and so means the same as a part of a larger put."""
    return (
        0 < 2 * change.rows <= _MOST_ROWS
        and (change.ids, change.consumes, change.turn) == (None, None, None)
        and not isinstance(change.grouping, int)
    )
