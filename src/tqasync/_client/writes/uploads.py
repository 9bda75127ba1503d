"""Stores the blobs of a write, and sees to it that those of a failed write do not stay."""

import asyncio
from collections import deque
from contextlib import suppress

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._client.connection import Connection
from tqasync._client.fetch.storage import StorageClient
from tqasync._codec.layout import BlobPlan

_CONCURRENT_BLOBS = 4


class Uploads:
    """Stores the blobs of writes, and discards those of a write that fails.

    A blob's name is known only when its upload ends, so an upload outlives a failed or cancelled
    write.
    """

    def __init__(self, connection: Connection, storage: StorageClient) -> None:
        self._connection = connection
        self._storage = storage
        self._tasks = TaskSet()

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
            self._storage.mark_reported(len(blobs))
        elif blobs and not sent:
            self._tasks.start(self._delete(blobs))

    async def drain(self) -> None:
        await self._tasks.drain()

    async def _delete(self, blobs: list[str]) -> None:
        with suppress(Exception):  # the write has raised already, and nobody is left to tell
            await self._storage.delete(blobs)
