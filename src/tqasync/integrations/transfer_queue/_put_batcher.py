"""Batches small concurrent keyed puts into one put of the queue.

The queue batches concurrent writes too, but only once each is encoded. Puts batched here also
share the encoding, and the look-up of the fields that their rows had before, which together cost
three times as much.
"""

import asyncio
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import tqasync
from tqasync._async.tasks import TaskSet
from tqasync.integrations.transfer_queue._encoding import Column, decode_tags, fields_among
from tqasync.integrations.transfer_queue.store import Store, Write, Written

_MAX_SMALL_BYTES = 256 << 10
_MAX_ROUND_BYTES = 8 << 20


class _Call(NamedTuple):
    write: Write
    nbytes: int
    reply: asyncio.Future[Written]


class KeyedPutBatcher:
    """Sends small puts in rounds, each with the puts that came during the round before.

    No put is delayed to fill a batch.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[_Call] = []
        self._tasks = TaskSet()
        self._busy = False

    async def put(self, write: Write) -> Written:
        nbytes = sum([sum(column.sizes) for column in write.columns.values()])
        if nbytes > _MAX_SMALL_BYTES:
            return (await self._put(write, [len(write.keys)]))[0]
        reply: asyncio.Future[Written] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Call(write, nbytes, reply))
        if not self._busy:
            self._busy = True
            self._tasks.start(self._run())
        return await reply

    async def _run(self) -> None:
        try:
            while self._waiting:
                await asyncio.gather(*map(self._put_batch, self._next_round()))
        finally:
            self._busy = False

    def _next_round(self) -> list[list[_Call]]:
        """Sort the waiting calls into batches. Calls on one key take a round each, in order."""
        calls, self._waiting = self._waiting, []
        batches: dict[tuple[str, ...], list[_Call]] = {}
        taken: dict[str, set[str]] = {}
        nbytes = 0
        for call in calls:
            write = call.write
            if call.reply.cancelled():
                continue
            keys = taken.setdefault(write.partition, set())
            if nbytes < _MAX_ROUND_BYTES and keys.isdisjoint(write.keys):
                batches.setdefault((write.partition, *write.columns), []).append(call)
                nbytes += call.nbytes
            else:
                self._waiting.append(call)
            keys.update(write.keys)
        return list(batches.values())

    async def _put_batch(self, calls: Sequence[_Call]) -> None:
        """Put a batch and answer its calls. If the queue refuses it, retry each call alone."""
        # A cancelled caller may be changing its tensors by now.
        if not (calls := [call for call in calls if not call.reply.cancelled()]):
            return
        writes = [call.write for call in calls]
        try:
            results = await self._put(_merge_writes(writes), [len(write.keys) for write in writes])
        except Exception as error:  # noqa: BLE001 - it is raised in the callers
            if len(calls) > 1 and not isinstance(error, tqasync.Disconnected):
                for call in calls:  # nothing was written, and one call must not fail another
                    await self._put_batch([call])
                return
            for *_, reply in calls:
                if not reply.done():
                    reply.set_exception(error)
        else:
            for (*_, reply), result in zip(calls, results, strict=True):
                if not reply.done():
                    reply.set_result(result)

    async def _put(self, write: Write, counts: list[int]) -> list[Written]:
        """Make one put for calls with these numbers of rows, and return each call's result."""
        spans = list(pairwise([0, *accumulate(counts)]))
        earlier = await self._earlier_fields(write, spans)
        tags = decode_tags((await self._store.put(write)).tags)
        return [
            Written(tags[start:stop], sorted({*fields, *write.columns}))
            for (start, stop), fields in zip(spans, earlier, strict=True)
        ]

    async def _earlier_fields(self, write: Write, spans: list[tuple[int, int]]) -> list[list[str]]:
        """For each span of keys, the fields that all of its rows have before this write."""
        store, new = self._store, set[str | None]()
        try:
            rows = await store.queue.find(write.partition, keys=write.keys)
            if len(spans) == 1:
                return [fields_among(rows.fields)]
        except tqasync.NotFound as error:
            new.update(error.keys)

        async def common_fields(keys: list[str]) -> list[str]:
            rows = await store.find(write.partition, keys)
            return fields_among(rows.fields) if len(rows) == len(keys) else []

        old = [span for span in spans if new.isdisjoint(write.keys[slice(*span)])]
        found = await asyncio.gather(*[common_fields(write.keys[slice(*span)]) for span in old])
        by_span = dict(zip(old, found, strict=True))
        return [by_span.get(span, []) for span in spans]


def _merge_writes(writes: Sequence[Write]) -> Write:
    first = writes[0]
    return Write(
        first.partition,
        [key for write in writes for key in write.keys],
        {field: Column.join([write.columns[field] for write in writes]) for field in first.columns},
        [tag for write in writes for tag in write.tags],
    )
