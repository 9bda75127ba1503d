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
    """Only its end tells a blob's name, so an upload outlives a failed or cancelled write."""

    def __init__(self, connection: Connection, storage: StorageClient) -> None:
        self._connection = connection
        self._storage = storage
        self._tasks = TaskSet()

    async def store(self, drafts: list[BlobPlan]) -> list[wire.StoredBlob]:
        todo = deque(enumerate(drafts))
        stored: dict[int, wire.StoredBlob] = {}

        async def work() -> None:
            while todo:
                self._connection.check()
                index, draft = todo.popleft()
                name = await self._storage.put(draft.buffers)
                stored[index] = wire.StoredBlob(name, draft.nbytes, draft.rows)

        async def undo(workers: list[asyncio.Task[None]]) -> None:
            await asyncio.gather(*workers, return_exceptions=True)
            self.let_go([blob.name for blob in stored.values()], sent=False)

        if not drafts or (len(drafts) == 1 and self._storage.undoes_puts):
            await work()
            return list(stored.values())
        workers = [self._tasks.start(work()) for _ in drafts[:_CONCURRENT_BLOBS]]
        try:
            done, _ = await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
            for worker in done:
                worker.result()
        except BaseException:
            todo.clear()
            self._tasks.start(undo(workers))
            raise
        return [stored[index] for index in range(len(drafts))]

    def let_go(self, blobs: list[str], sent: bool) -> None:
        """No further write will name these. One that was `sent` may have committed them."""
        if not self._connection.error:
            self._connection.tell(wire.Discard(blobs))
            self._storage.account_for(len(blobs))
        elif blobs and not sent:
            self._tasks.start(self._delete(blobs))

    async def drain(self) -> None:
        await self._tasks.drain()

    async def _delete(self, blobs: list[str]) -> None:
        with suppress(Exception):  # the write has raised already, and nobody is left to tell
            await self._storage.delete(blobs)
