"""Stores the blobs of writes where that takes a wait, and discards those of a write that fails."""

import asyncio
import copy
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._client.connection import Connection
from tqasync._client.fetch.storage import StorageClient
from tqasync._codec.layout import BlobPlan
from tqasync.errors import Error

_CONCURRENT_BLOBS = 4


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


class Uploads:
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
