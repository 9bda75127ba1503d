"""Wraps a `Storage` for a client, and times out or warns of calls that are slow."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

from tqasync._async.close_guard import CloseGuard
from tqasync._client.connection import SLACK, Connection
from tqasync._plugins import scheme_of
from tqasync._settings import Settings
from tqasync.backends.memory._views import View, ViewSpecs
from tqasync.errors import Disconnected, Timeout
from tqasync.protocols import Read, Site, Span, Storage

logger = logging.getLogger("tqasync.client.storage")

T = TypeVar("T")


def site_for(connection: Connection, settings: Settings) -> Site:
    """The controller's storage, under this client's own `storage_options` where it has any."""
    welcome = connection.welcome
    options = welcome.storage_options | settings.storage_options
    if scheme_of(welcome.storage) == "memory":
        options = {
            "address": connection.address.reveal(),
            "shared_memory": settings.shared_memory,
            "connect_timeout": settings.connect_timeout,
            "reconnect_timeout": settings.reconnect_seconds(welcome.restart_timeout),
            "spill": welcome.spill,
            "spill_options": options,
        }
    return Site(
        url=welcome.storage,
        queue=welcome.queue,
        writer=connection.session,
        options=options,
        fsync=welcome.fsync,
    )


class StorageClient:
    """A client's calls to storage. Closing cancels the calls that are under way.

    It counts the blobs that the controller has not been told of, since those may become orphans.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._close_guard = CloseGuard()
        self._unreported = 0
        self.shares_blobs: bool = getattr(storage, "shares_blobs", False)
        self.undoes_puts: bool = getattr(storage, "undoes_puts", False)
        self.refresh: Callable[[], Awaitable[None]] | None = getattr(storage, "refresh", None)
        self._put_now = getattr(storage, "put_now", lambda buffers: None)
        self.checks: Callable[[str], bool] = getattr(storage, "checks", lambda blob: False)
        self.maps: Callable[[Iterable[str]], bool] = getattr(storage, "maps", lambda blobs: False)
        self._get_now = getattr(storage, "get_now", lambda targets: False)
        self._view = getattr(storage, "view", None)

    @property
    def has_no_orphans(self) -> bool:
        """Whether every put has returned a name, and the controller has been sent each name."""
        return not self._unreported

    def mark_reported(self, blobs: int) -> None:
        """Note that the controller has been sent the names of this many blobs."""
        self._unreported -= blobs

    def put_now(self, buffers: Sequence[memoryview]) -> str | None:
        """Store a blob if that takes no waiting, which spares it every guard of a wait."""
        name: str | None = None if self._close_guard.error else self._put_now(buffers)
        self._unreported += name is not None
        return name

    async def put(self, buffers: Sequence[memoryview]) -> str:
        self._unreported += 1
        return await self._close_guard.run(self._storage.put, buffers)

    async def get(self, reads: Sequence[Read]) -> None:
        await self._close_guard.run(self._storage.get, reads)

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        """Fill each target with its spans if that takes no waiting, and say whether it did."""
        return not self._close_guard.error and self._get_now(targets)

    async def view(self, wanted: ViewSpecs) -> Sequence[View | None]:
        """Return each wanted view, or None where the storage cannot make it."""
        return (
            await self._close_guard.run(self._view, wanted) if self._view else [None] * len(wanted)
        )

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._close_guard.run(self._storage.delete, blobs)

    async def aclose(self) -> None:
        self._close_guard.close(Disconnected("this queue is closed"))
        await self._close_guard.wait_until_empty()
        await self._storage.aclose()


class Watchdog:
    """Times out, and warns of, the waits that the controller cannot see. One timer serves all."""

    def __init__(self, warn_after: float) -> None:
        self._warn_after = warn_after
        self._loop = asyncio.get_running_loop()
        self._waits: dict[object, tuple[float, str]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def watch(self, work: Awaitable[T], what: str, timeout: float | None) -> T:
        """Await `work`. It gets some slack past `timeout`, which is meant for waits, not work."""
        self._waits[work] = (self._loop.time(), what)
        if self._timer is None:
            self._timer = self._loop.call_later(self._warn_after, self._warn)
        try:
            if timeout is None:
                return await work
            try:
                async with asyncio.timeout(timeout + SLACK) as limit:
                    return await work
            except TimeoutError:
                if not limit.expired():
                    raise
            raise Timeout(f"timed out after {timeout + SLACK:.3g} s: still waiting for {what}")
        finally:
            del self._waits[work]

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _warn(self) -> None:
        self._timer = None
        if self._waits:
            since, what = next(iter(self._waits.values()))
            waited = self._loop.time() - since
            if waited >= self._warn_after:
                logger.warning("waiting for %.3g s for %s", waited, what)
            delay = self._warn_after - waited if waited < self._warn_after else waited
            self._timer = self._loop.call_later(delay, self._warn)
