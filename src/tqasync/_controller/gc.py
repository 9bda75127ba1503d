"""Deletes the blobs that nothing refers to. No request ever waits for this."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from itertools import filterfalse, groupby
from typing import Literal, Protocol

from tqasync._async.retry import exponential_backoff
from tqasync._async.tasks import TaskSet
from tqasync._wire import unit_of
from tqasync.errors import Error

logger = logging.getLogger("tqasync.controller.sweeper")


Leaves = Literal["none", "used", "all"]


class BlobDeleter(Protocol):
    """The part of `Storage` that the controller uses. It never touches a payload."""

    async def delete(self, blobs: Sequence[str]) -> None: ...

    async def list(self, writer: str | None = None) -> Sequence[str]: ...

    async def aclose(self) -> None: ...


class BlobCollector:
    def __init__(
        self, storage: BlobDeleter, in_use: Callable[[str], bool], patience: float
    ) -> None:
        self.storage = storage
        self._in_use = in_use
        self._patience = patience
        self._tasks = TaskSet()
        self.due: list[str] = []
        self.untidy: dict[str, asyncio.Task[None]] = {}
        self._deleting: asyncio.Task[None] | None = None

    def delete(self, blobs: Iterable[str]) -> None:
        self.due += blobs
        if self._deleting is None or self._deleting.done():
            self._deleting = self._tasks.start(_insist("delete blobs", self._delete))

    def collect(self, writer: str) -> None:
        """Delete what a departed writer stored and never committed."""
        if earlier := self.untidy.get(writer):
            earlier.cancel()
        self.untidy[writer] = self._tasks.start(self._collect(writer))

    async def _delete(self) -> None:
        while blobs := self.due[:]:
            await self.storage.delete(blobs)
            del self.due[: len(blobs)]

    async def _collect(self, writer: str) -> None:
        """One that is only cut off goes on storing, until it is refused or its patience ends."""
        for delay in (0, self._patience):
            await asyncio.sleep(delay)
            await _insist("look for a departed client's blobs", partial(self._look, writer))
        del self.untidy[writer]

    async def _look(self, writer: str) -> None:
        self.delete(filterfalse(self._in_use, await self.storage.list(writer)))

    async def stop(self) -> None:
        await self._tasks.cancel()

    async def aclose(self, leaves: Leaves) -> None:
        await self.stop()
        try:
            if leaves != "all":
                spared = self._in_use if leaves == "used" else lambda blob: False
                await self.storage.delete(list(filterfalse(spared, await self.storage.list())))
        except Exception as error:  # noqa: BLE001 - a plugin can raise anything
            logger.warning("the queue's blobs could not be removed: %s", _reason(error))
        finally:
            await self.storage.aclose()


async def _insist(what: str, attempt: Callable[[], Awaitable[None]]) -> None:
    """Try until it works, since a full store may take no put that could prompt another sweep."""
    for failures, pause in enumerate(exponential_backoff(0.05, longest=5.0)):
        try:
            await attempt()
            return
        except Exception as error:  # noqa: BLE001 - a plugin can raise anything
            if not failures:
                logger.warning("could not %s, and will keep trying: %s", what, _reason(error))
        await asyncio.sleep(pause)


def _reason(error: Exception) -> str:
    """The text of a foreign exception could show a password."""
    return str(error) if isinstance(error, Error) else f"the backend raised {type(error).__name__}"


class BlobCollectors:
    """A sweeper for each place that holds blobs, so that a slow one holds up no other."""

    EVERYTHING = ""
    """In place of a unit's id: a backend that holds all the blobs."""

    def __init__(self, in_use: Callable[[str], bool], patience: float) -> None:
        """`patience` is how long clients try to reconnect."""
        self._in_use = in_use
        self._patience = patience
        self._by_unit: dict[str, BlobCollector] = {}
        self.leaves: Leaves = "none"
        """Which blobs stay in storage after `aclose`."""

    async def stored(self) -> list[str]:
        return [blob for it in self._by_unit.values() for blob in await it.storage.list()]

    def backlog(self) -> tuple[list[str], list[str]]:
        """The blobs that are yet to be deleted, and the writers yet to be tidied up after."""
        collectors = self._by_unit.values()
        untidy = {writer for it in collectors for writer in it.untidy}
        return [blob for it in collectors for blob in it.due], list(untidy)

    def add(self, unit: str, storage: BlobDeleter) -> None:
        self._by_unit[unit] = BlobCollector(storage, self._in_use, self._patience)

    async def forget(self, unit: str) -> None:
        """The unit is gone, and its blobs with it."""
        if collector := self._by_unit.pop(unit, None):
            await collector.stop()

    def delete(self, blobs: Iterable[str]) -> None:
        if collector := self._by_unit.get(self.EVERYTHING):
            collector.delete(blobs)
            return
        for unit, its in groupby(blobs, unit_of):
            if collector := self._by_unit.get(unit):
                collector.delete(its)

    def collect(self, writer: str) -> None:
        for collector in self._by_unit.values():
            collector.collect(writer)

    async def aclose(self) -> None:
        async with AsyncExitStack() as stack:
            while self._by_unit:
                stack.push_async_callback(self._by_unit.popitem()[1].aclose, self.leaves)
