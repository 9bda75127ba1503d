"""Joins small puts into one write: those of a writer's buffer, and those that run concurrently.

A write costs far more than a row does, in the producer, the controller and the consumer alike. A
batch never waits for room. If it is refused, for that or any reason, its puts are sent alone, so
that none fails for another's fault.
"""

import asyncio
import copy
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from itertools import chain
from typing import TypeAlias

from msgspec.structs import replace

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

MAX_ROWS = 256


def may_batch(put: WriteRequest, encoded: Encoded) -> bool:
    """Whether a write just brings rows, and so means the same as a part of a larger one."""
    return not (
        not put.rows
        or put.ids is not None
        or put.consumes
        or put.batch_id
        or put.reserves
        or put.shared
        or put.absent
        or encoded.absent
        or isinstance(put.grouping, int)
        or not encoded.form.schema.revision  # the partition is unknown, and may refuse them all
    )


def options_of(put: WriteRequest) -> Hashable:
    """What the puts of one batch have in common, beside their form."""
    group_size = put.grouping.size if type(put.grouping) is FixedGroups else 0
    version = "each" if isinstance(put.version, list) else put.version
    return (
        version, put.version_is_default, put.timeout, group_size, not put.keys, not put.shared,
        put.lineage,
    )  # fmt: skip


def merge_encoded(payloads: list[Encoded]) -> Encoded:
    """Join the columns of some writes of one form. The bytes are still theirs."""
    form, rows = payloads[0].form, sum([payload.rows for payload in payloads])
    columns = {}
    for name, field in form.fields.items():
        parts = [payload.columns[name] for payload in payloads]
        buffers = list(chain.from_iterable([part.buffers for part in parts]))
        if len(buffers) != rows:
            buffers = [memoryview(b"".join(buffers))]
        sizes = list(chain.from_iterable([part.sizes or () for part in parts]))
        columns[name] = EncodedColumn(field, buffers, sizes or None)
    return Encoded(form, columns, rows, sum([payload.nbytes for payload in payloads]))


class PutBatch:
    """Puts with the same options, which will be sent as one write of at most `max_bytes`."""

    def __init__(self, max_bytes: int) -> None:
        self.puts: list[WriteRequest] = []
        self._max_bytes = max_bytes
        self._nbytes = self.rows = 0
        self._keys: dict[str, None] = {}

    def add(self, put: WriteRequest, nbytes: int) -> bool:
        """Add a put, or return False if it does not fit or repeats a key."""
        nbytes, rows = self._nbytes + nbytes, self.rows + put.rows
        if nbytes > self._max_bytes or rows > MAX_ROWS:
            return False
        if keys := put.keys:
            if not self._keys.keys().isdisjoint(keys):
                return False
            self._keys.update(dict.fromkeys(keys))
        self._nbytes, self.rows = nbytes, rows
        self.puts.append(put)
        return True

    def merge(self) -> WriteRequest:
        """Return the one write that stands for all the puts, but for its columns."""
        puts, keys = self.puts, list(self._keys) or None
        merged = replace(puts[0], columns={}, rows=self.rows, keys=keys, waits=False)
        if any(put.tags for put in puts):
            merged.tags = [tags for put in puts for tags in put.tags or [None] * put.rows]
        if isinstance(merged.version, list):
            versions = [put.version for put in puts if isinstance(put.version, list)]
            merged.version = list(chain.from_iterable(versions))
        if isinstance(merged.grouping, FixedGroups):
            groupings = [put.grouping for put in puts if isinstance(put.grouping, FixedGroups)]
            groups = [key for grouping in groupings for key in grouping.keys]
            merged.grouping = FixedGroups(groups, merged.grouping.size)
        return merged


class _PutCancelled(Exception):
    """A put of the batch was cancelled. Its rows must not land after its caller's next write."""


class _AwaitedBatch(PutBatch):
    """A batch of puts whose callers wait, and may change their tensors once they are cancelled."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(max_bytes)
        self.payloads: list[Encoded] = []
        self.outcomes: list[PutOutcome] = []

    def raise_if_cancelled(self) -> None:
        if any(map(asyncio.Future.done, self.outcomes)):
            raise _PutCancelled

    def distribute(self, reply: Reply | None) -> None:
        """Give each put its rows of the reply, or else tell it to be sent alone."""
        metadata = reply.row_metadata if isinstance(reply, Written) else None
        # Late rows of a dropped group have no metadata.
        kept = set(metadata.keys or ()) if metadata else None
        start = 0
        for put, outcome in zip(self.puts, self.outcomes, strict=True):
            rows = put.rows if kept is None else len(kept.intersection(put.keys or ()))
            stop = start + rows
            if isinstance(reply, Written):
                own = metadata.between(start, stop) if metadata else None
                first, ids = reply.first + start, reply.group_ids and reply.group_ids[start:stop]
                part: Written | bool = Written(
                    0, first, own, None, reply.version, ids, reply.lineage
                )
            else:
                part = len(self.puts) > 1
            if not outcome.done():
                outcome.set_result(part)
            start = stop


class PutBatcher:
    """Batches the puts that start in one iteration of the event loop, and sends them in the next.

    A put with no other under way never comes here, and so is never held back.
    """

    def __init__(self, send: Send, limit: int, tasks: TaskSet) -> None:
        """`limit` is the most bytes that a batch takes."""
        self._send = send
        self._limit = limit
        self._loop = asyncio.get_running_loop()
        self._forming: dict[Hashable, _AwaitedBatch] = {}
        self._tasks = tasks
        self._refused: Counter[str] = Counter()  # by partition: puts that are being sent alone

    def add(self, put: WriteRequest, encoded: Encoded) -> PutOutcome | None:
        """Add a put to a batch, or return None if it cannot be batched."""
        if (
            2 * put.rows > MAX_ROWS
            or 2 * encoded.nbytes > self._limit
            or (self._refused and self._refused[put.partition])
            or not may_batch(put, encoded)
        ):
            return None
        batch = self._forming.get(kind := (encoded.form, options_of(put)))
        if batch is None or not batch.add(put, encoded.nbytes):
            batch = self._forming[kind] = _AwaitedBatch(self._limit)
            batch.add(put, encoded.nbytes)
            self._tasks.start(self._flush(kind, batch))
        batch.payloads.append(encoded)
        batch.outcomes.append(outcome := self._loop.create_future())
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

    async def _flush(self, kind: Hashable, batch: _AwaitedBatch) -> None:
        if self._forming.get(kind) is batch:
            del self._forming[kind]
        reply = None
        try:
            if len(batch.puts) > 1:
                batch.raise_if_cancelled()
                merged = batch.merge()
                merged.before_commit = batch.raise_if_cancelled
                reply = await self._send(merged, merge_encoded(batch.payloads))
        except _PutCancelled:
            pass  # the others are sent alone
        except Exception as error:  # noqa: BLE001 - its puts raise it, or meet it again alone
            if isinstance(error, Disconnected) or not isinstance(error, Error):
                # It may have been committed, so it must not be sent again.
                for outcome in batch.outcomes:
                    if not outcome.done():
                        outcome.set_exception(copy.copy(error))
        finally:
            batch.distribute(reply)
