"""Deletes unreferenced and orphan blobs from storage. No request ever waits for this."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack
from functools import partial
from itertools import filterfalse, groupby
from typing import Literal

from tqasync._async.tasks import TaskSet, exponential_backoff, retry
from tqasync._hosting import BlobDeleter
from tqasync.errors import Error
from tqasync.protocols import unit_of

logger = logging.getLogger("tqasync.controller.sweeper")


Leaves = Literal["none", "used", "all"]
"""Which blobs a closing collector leaves in storage."""


class BlobCollector:
    """Deletes blobs from one backend or unit in the background, and retries on failure."""

    def __init__(
        self, storage: BlobDeleter, in_use: Callable[[str], bool], reconnect_timeout: float
    ) -> None:
        """`reconnect_timeout` is how long clients try to reconnect."""
        self.storage = storage
        self._in_use = in_use
        self._reconnect_timeout = reconnect_timeout
        self._tasks = TaskSet()
        self.due: list[str] = []
        self.orphan_writers: dict[str, asyncio.Task[None]] = {}
        self._has_due = asyncio.Event()
        self._deleting: asyncio.Task[None] | None = None

    def delete(self, blobs: Iterable[str]) -> None:
        self.due += blobs
        self._has_due.set()
        if self._deleting is None or self._deleting.done():
            self._deleting = self._tasks.start(self._keep_deleting())

    def collect(self, writer: str) -> None:
        """Delete a departed writer's orphan blobs."""
        if earlier := self.orphan_writers.get(writer):
            earlier.cancel()
        self.orphan_writers[writer] = self._tasks.start(self._collect(writer))

    async def _keep_deleting(self) -> None:
        while await self._has_due.wait():
            self._has_due.clear()
            await _retry_forever("delete blobs", self._delete)

    async def _delete(self) -> None:
        while blobs := self.due[:]:
            await self.storage.delete(blobs)
            del self.due[: len(blobs)]

    async def _collect(self, writer: str) -> None:
        """Look for orphan blobs now, and again after the reconnect timeout.

        A writer that is only cut off goes on storing, until it is refused or stops reconnecting.
        """
        for delay in (0, self._reconnect_timeout):
            await asyncio.sleep(delay)
            attempt = partial(self._delete_orphans, writer)
            await _retry_forever("look for a departed client's blobs", attempt)
        del self.orphan_writers[writer]

    async def _delete_orphans(self, writer: str) -> None:
        self.delete(filterfalse(self._in_use, await self.storage.list(writer)))

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def aclose(self, leaves: Leaves) -> None:
        """Stop, delete the blobs that `leaves` does not spare, and close the storage."""
        await self.stop()
        try:
            if leaves != "all":
                spared = self._in_use if leaves == "used" else lambda blob: False
                await self.storage.delete(list(filterfalse(spared, await self.storage.list())))
        except Exception as error:  # noqa: BLE001 - a plugin can raise anything
            logger.warning("the queue's blobs could not be removed: %s", _reason(error))
        finally:
            await self.storage.aclose()


async def _retry_forever(what: str, attempt: Callable[[], Awaitable[None]]) -> None:
    """Retry until success, since a full store may take no put that would prompt another try."""

    def warn(error: Exception) -> None:
        logger.warning("could not %s, and will keep trying: %s", what, _reason(error))

    # A plugin can raise anything.
    await retry(attempt, exponential_backoff(0.05, longest=5.0), on=Exception, warn=warn)


def _reason(error: Exception) -> str:
    """Describe an error without a foreign exception's text, which could show a password."""
    return str(error) if isinstance(error, Error) else f"the backend raised {type(error).__name__}"


class BlobCollectors(dict[str, BlobCollector]):
    """One collector for each unit or backend, by id, so that a slow one holds up no other."""

    EVERYTHING = ""
    """In place of a unit's id: a backend that holds all the blobs."""

    leaves: Leaves = "none"

    async def stored(self) -> list[str]:
        return [blob for collector in self.values() for blob in await collector.storage.list()]

    def backlog(self) -> tuple[list[str], list[str]]:
        """The blobs yet to be deleted, and the writers whose orphan blobs are yet to be found."""
        writers = {writer for collector in self.values() for writer in collector.orphan_writers}
        return [blob for collector in self.values() for blob in collector.due], list(writers)

    async def forget(self, unit: str) -> None:
        """Stop collecting on a unit that is gone, and whose blobs went with it."""
        if collector := self.pop(unit, None):
            await collector.stop()

    def delete(self, blobs: Iterable[str]) -> None:
        if collector := self.get(self.EVERYTHING):
            collector.delete(blobs)
            return
        for unit, names in groupby(blobs, unit_of):
            if collector := self.get(unit):
                collector.delete(names)

    def collect(self, writer: str) -> None:
        for collector in self.values():
            collector.collect(writer)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            while self:
                stack.push_async_callback(self.popitem()[1].aclose, self.leaves)
