"""Deletes the blobs that nothing refers to. No request ever waits for this."""

import asyncio
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from tqasync.background import Tasks
from tqasync.errors import Error

logger = logging.getLogger(__name__)


class Sweepable(Protocol):
    """The part of `Storage` that the controller uses. It never touches a payload."""

    async def delete(self, blobs: Sequence[str]) -> None: ...

    async def list(self, writer: str | None = None) -> Sequence[str]: ...

    async def aclose(self) -> None: ...


class Sweeper:
    def __init__(self, storage: Sweepable, in_use: Callable[[str], bool]) -> None:
        self._storage = storage
        self._in_use = in_use
        self._tasks = Tasks()
        self._due: list[str] = []
        self._deleting: asyncio.Task[None] | None = None

    def delete(self, blobs: Iterable[str]) -> None:
        self._due += blobs
        if self._deleting is None or self._deleting.done():
            self._deleting = self._tasks.start(self._delete())

    def collect(self, writer: str) -> None:
        """Delete what a departed writer stored and never committed."""
        self._tasks.start(self._collect(writer))

    async def _delete(self) -> None:
        while self._due:
            blobs, self._due = self._due, []
            try:
                await self._storage.delete(blobs)
            except Error as error:
                logger.warning("%d blobs stay until the next deletion: %s", len(blobs), error)
                self._due += blobs
                return

    async def _collect(self, writer: str) -> None:
        try:
            blobs = await self._storage.list(writer)
        except Error as error:
            logger.warning("a client's uncommitted blobs stay until the queue closes: %s", error)
        else:
            self.delete([blob for blob in blobs if not self._in_use(blob)])

    async def aclose(self) -> None:
        """Remove all that the queue has stored."""
        await self._tasks.cancel()
        try:
            await self._storage.delete(await self._storage.list())
        except Error as error:
            logger.warning("the queue's blobs could not be removed: %s", error)
        finally:
            await self._storage.aclose()
