"""Reads and writes rows by key, through the public calls of a `Queue` and never the actor."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from tensordict import TensorDict

import tqasync
from tqasync._async.tasks import TaskSet
from tqasync.integrations.transfer_queue import _encoding as encoding
from tqasync.integrations.transfer_queue._encoding import Column, Headers, header_name, values_name
from tqasync.samplers.tag_value import TagValue

MAX_SMALL_BYTES = 256 << 10
_MAX_ROUND_BYTES = 8 << 20
_MAX_MATCHES = 4096  # rows that one wait for a tag takes note of

_TAG_SAMPLER = "tag_value"
SAMPLERS = {_TAG_SAMPLER: TagValue}
"""The samplers that the queue needs beside the built-in ones. Checkpoints store their names."""


class StorageKeyNotFoundError(KeyError):
    """A row was cleared, or lacks a field, by the time that it is read."""


@dataclass(slots=True)
class Write:
    """A keyed put, ready for the queue."""

    partition: str
    keys: list[str]
    columns: dict[str, Column]
    tags: list[dict[str, Any]]


@dataclass(slots=True)
class PutResult:
    """The result of a put: its rows' tags, and the fields that all of the rows now have."""

    tags: list[dict[Any, Any]]
    fields: list[str]


class Store:
    """Wraps a `Queue`: converts fields and tags, and enforces `total_storage_size`."""

    def __init__(self, queue: tqasync.Queue, row_limit: int | None) -> None:
        self.queue = queue
        self._row_limit = row_limit

    async def find(
        self, partition: str, keys: Sequence[str], fields: Sequence[str] | None = None
    ) -> tqasync.BatchMeta:
        """Find the rows of these keys that have these native fields. Missing keys are skipped."""
        while True:
            try:
                return await self.queue.find(partition, keys=keys, fields=fields)
            except tqasync.NotFound as error:
                if not (missing := set(error.keys).intersection(keys)):
                    raise
                keys = [key for key in keys if key not in missing]

    async def partitions(self) -> list[str]:
        return list((await self.queue.status()).partitions)

    async def all_rows(self, partition: str) -> tqasync.BatchMeta | None:
        """Every row of a partition, or None if there is no such partition."""
        rows = await self.queue.find(partition)
        return rows if rows or partition in await self.partitions() else None

    async def listing(self, partition: str | None) -> dict[str, dict[str, Any]]:
        """The tags of every keyed row, by partition and then by the user's key."""
        listed = {}
        for name in await self.partitions() if partition is None else [partition]:
            if (rows := await self.all_rows(name)) is not None:
                tags = dict(zip(rows.keys, encoding.user_tags(rows.tags), strict=True))
                keys = encoding.native_keys(rows)
                if len(keys) < len(rows) or (keys and min(keys)[0] == encoding.SPECIAL_PREFIX):
                    tags = {encoding.user_key(key): tag for key, tag in tags.items()}
                    tags.pop(None, None)
                listed[name] = tags
        return listed  # type: ignore[return-value]

    async def wait_for_tag(
        self, partition: str, tag: str, values: list[str], timeout: float | None
    ) -> bool:
        """Wait for a row whose tag has one of these values, and which ended no earlier wait.

        The queue's task remembers the earlier rows, so a change between two waits is not missed.
        """
        stream = self.queue.stream(
            partition,
            task=f"wait for {tag} in {values}",
            fields=[],
            batch_size=_MAX_MATCHES,
            sampler=_TAG_SAMPLER,
            sampler_options={"tag": tag, "values": values},
            max_steps=1,
            timeout=timeout,
        )
        try:
            async with stream:
                await anext(stream)
        except (tqasync.Timeout, tqasync.NotFound):
            return False
        except StopAsyncIteration:
            raise tqasync.Sealed(
                f"partition {partition!r} is sealed, and no row is left whose {tag!r} could change"
            ) from None
        return True

    async def put(self, write: Write) -> tqasync.BatchMeta:
        if write.columns:
            await self._check_row_limit(write.partition, write.keys)
        table = encoding.native_table(write.columns)
        tags = write.tags if any(write.tags) else None
        return await self.queue.put(write.partition, table, keys=write.keys, tags=tags)

    async def update(
        self, rows: tqasync.BatchMeta, data: Mapping[str, Column], tags: Sequence[Mapping[Any, Any]]
    ) -> None:
        """Add these fields, and leave each row with exactly these tags."""
        if data:
            await self._check_row_limit(rows.partition, encoding.native_keys(rows))
        changes = [
            encoding.encode_tag(new, old.keys() - new.keys())
            for old, new in zip(encoding.user_tags(rows.tags), tags, strict=True)
        ]
        if data or any(changes):
            table = encoding.native_table(data)
            await self.queue.update(rows, table, tags=changes if any(changes) else None)

    async def read(self, rows: tqasync.BatchMeta, fields: Sequence[str]) -> TensorDict:
        """Read fields as a batch."""
        raw, offsets = await self._get(rows, fields), dict[bytes, Any]()
        batch = {field: encoding.read_column(field, *raw[field], offsets) for field in fields}
        return TensorDict(batch, batch_size=[len(rows)])

    async def read_rows(
        self, rows: tqasync.BatchMeta, fields: Sequence[str]
    ) -> dict[str, list[Any]]:
        """Read fields as lists, with a value for each row."""
        raw = await self._get(rows, fields)
        return {field: encoding.read_rows(*raw[field]) for field in fields}

    async def headers(self, rows: tqasync.BatchMeta, fields: Sequence[str]) -> list[Headers]:
        """Read the fields' headers without their values."""
        if not fields:
            return []
        batch = await self.queue.get(rows, [header_name(field) for field in fields])
        return [batch.get(header_name(field)).numpy() for field in fields]

    async def _get(
        self, rows: tqasync.BatchMeta, fields: Sequence[str]
    ) -> dict[str, tuple[Any, Headers]]:
        names = [name(field) for field in fields for name in (values_name, header_name)]
        try:
            batch = await self.queue.get(rows, names)
        except tqasync.NotFound as error:
            raise StorageKeyNotFoundError(f"these rows cannot be read: {error}") from error
        return {
            field: (batch.get(values_name(field)), batch.get(header_name(field)).numpy())
            for field in fields
        }

    async def _check_row_limit(self, partition: str, keys: Sequence[str]) -> None:
        """Raise if giving these keys data would exceed `total_storage_size`."""
        if (limit := self._row_limit) is None:
            return
        partitions = (await self.queue.status()).partitions
        markers = [status.fields.get(encoding.STORED) for status in partitions.values()]
        stored = sum([marker.rows for marker in markers if marker])
        if stored + len(keys) <= limit:
            return
        new = len(keys) - len(await self.find(partition, keys, [encoding.STORED]))
        if new and stored + new > limit:
            raise RuntimeError(
                f"Storage capacity exceeded: {stored} rows are stored, this put adds {new}, and "
                f"total_storage_size is {limit}. Clear rows that are done with, or raise it"
            )


class _PendingPut(NamedTuple):
    write: Write
    nbytes: int
    reply: asyncio.Future[PutResult]


class KeyedPutBatcher:
    """Sends small puts in rounds, each with the puts that came during the round before.

    No put is delayed to fill a batch. The queue batches concurrent writes too, but only once each
    is encoded. Puts batched here also share the encoding, and the look-up of the fields that their
    rows had before, which together cost three times as much.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[_PendingPut] = []
        self._tasks = TaskSet()
        self._busy = False

    async def put(self, write: Write) -> PutResult:
        nbytes = sum([sum(column.sizes) for column in write.columns.values()])
        if nbytes > MAX_SMALL_BYTES:
            return (await self._put(write, [len(write.keys)]))[0]
        reply: asyncio.Future[PutResult] = asyncio.get_running_loop().create_future()
        self._waiting.append(_PendingPut(write, nbytes, reply))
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

    def _next_round(self) -> list[list[_PendingPut]]:
        """Sort the waiting calls into batches. Calls on one key take a round each, in order."""
        calls, self._waiting = self._waiting, []
        batches: dict[tuple[str, ...], list[_PendingPut]] = {}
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

    async def _put_batch(self, calls: Sequence[_PendingPut]) -> None:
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

    async def _put(self, write: Write, counts: list[int]) -> list[PutResult]:
        """Make one put for calls with these numbers of rows, and return each call's result."""
        spans = list(pairwise([0, *accumulate(counts)]))
        earlier = await self._earlier_fields(write, spans)
        tags = encoding.user_tags((await self._store.put(write)).tags)
        return [
            PutResult(tags[start:stop], sorted({*fields, *write.columns}))
            for (start, stop), fields in zip(spans, earlier, strict=True)
        ]

    async def _earlier_fields(self, write: Write, spans: list[tuple[int, int]]) -> list[list[str]]:
        """For each span of keys, the fields that all of its rows have before this write."""
        store, new = self._store, set[str | None]()
        try:
            rows = await store.queue.find(write.partition, keys=write.keys)
            if len(spans) == 1:
                return [encoding.fields_among(rows.fields)]
        except tqasync.NotFound as error:
            new.update(error.keys)

        async def common_fields(keys: list[str]) -> list[str]:
            rows = await store.find(write.partition, keys)
            return encoding.fields_among(rows.fields) if len(rows) == len(keys) else []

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
