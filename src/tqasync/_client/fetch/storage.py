"""Wraps a `Storage` for a client, and times out or warns of calls that are slow."""

import asyncio
import logging
from collections.abc import Awaitable, Sequence
from typing import TypeVar

from tqasync import protocols
from tqasync._async.tasks import CloseGuard, shielded, with_timeout
from tqasync._client.connection import SLACK, Connection
from tqasync._hosting import MappedSpans, SupportsInBand, SupportsMappedSpans, find_hosted
from tqasync._net.address import Address
from tqasync._plugins import open_storage, supports
from tqasync._settings import Settings
from tqasync.errors import Disconnected, Timeout
from tqasync.protocols import Read, Site, Span, Storage, SupportsSharedBlobs, View

logger = logging.getLogger("tqasync.client.storage")

T = TypeVar("T")


async def connect_with_storage(
    address: Address, settings: Settings, *, wait: bool = True
) -> tuple[Connection, Site, Storage]:
    """Connect to a controller, and open its storage. If either fails, nothing stays open."""
    connection = Connection(address, settings)
    try:
        await connection.open(wait=wait)
        site = site_for(connection, settings)
        storage = await open_storage(site, settings.warn_after)
        if supports(storage, SupportsInBand):
            storage.use_channel(connection.channel)
        return connection, site, storage
    except BaseException:
        await shielded(connection.aclose(lost=False, no_orphans=True))
        raise


def site_for(connection: Connection, settings: Settings) -> Site:
    """The controller's storage, under this client's own `storage_options` where it has any."""
    welcome = connection.welcome
    options = welcome.storage_options | settings.storage_options
    if backend := find_hosted(welcome.storage):
        options = backend.client_options(connection.address, welcome, settings, options)
    url, session = welcome.storage, connection.session
    return Site(url=url, queue=welcome.queue, writer=session, options=options, fsync=welcome.fsync)


class StorageClient:
    """A client's calls to storage. Closing cancels the calls that are under way.

    It has every optional ability, and declines the calls of those that the storage lacks.
    It counts the blobs that the controller has not been told of, since those may become orphans.
    """

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._close_guard = CloseGuard()
        self.unreported = 0
        """Puts that have returned no name, or whose name the controller has not been sent."""

        self.shares_blobs = supports(storage, SupportsSharedBlobs) and storage.shares_blobs
        self.undoes_puts = supports(storage, protocols.SupportsPutUndo) and storage.undoes_puts
        self.checks = storage.checks if supports(storage, protocols.SupportsChecks) else _decline
        self.maps = storage.maps if supports(storage, protocols.SupportsGetNow) else _decline
        self._get_now = storage.get_now if supports(storage, protocols.SupportsGetNow) else _decline
        self._put_now = storage.put_now if supports(storage, protocols.SupportsPutNow) else None
        self._view = storage.view if supports(storage, protocols.SupportsViews) else None

    @property
    def local_units(self) -> tuple[str, ...]:
        storage = self._storage
        return storage.local_units if supports(storage, protocols.SupportsLocalUnits) else ()

    async def refresh_units(self) -> None:
        if supports(self._storage, protocols.SupportsUnitRefresh):
            await self._storage.refresh_units()

    def put_now(self, buffers: Sequence[memoryview]) -> str | None:
        """Store a blob if that takes no waiting, which spares it every guard of a wait."""
        name = self._put_now(buffers) if self._put_now and not self._close_guard.error else None
        self.unreported += name is not None
        return name

    async def put(self, buffers: Sequence[memoryview]) -> str:
        self.unreported += 1
        return await self._close_guard.run(self._storage.put, buffers)

    async def get(self, reads: Sequence[Read]) -> None:
        await self._close_guard.run(self._storage.get, reads)

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        """Fill each target with its spans if that takes no waiting, and say whether it did."""
        return not self._close_guard.error and self._get_now(targets)

    def map_spans(self, spans: Sequence[Span]) -> MappedSpans | None:
        """Return the spans where they lie, or None if they must be copied."""
        storage = self._storage
        if supports(storage, SupportsMappedSpans) and not self._close_guard.error:
            return storage.map_spans(spans)
        return None

    async def view(self, wanted: Sequence[tuple[Sequence[Span], int]]) -> Sequence[View | None]:
        """Return each wanted view, or None where the storage cannot make it."""
        if self._view:
            return await self._close_guard.run(self._view, wanted)
        return [None] * len(wanted)

    async def delete(self, blobs: Sequence[str]) -> None:
        await self._close_guard.run(self._storage.delete, blobs)

    async def aclose(self) -> None:
        self._close_guard.close(Disconnected("this queue is closed"))
        await self._close_guard.wait_until_empty()
        await self._storage.aclose()


def _decline(_: object) -> bool:
    return False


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
            limit = timeout + SLACK
            text = "timed out after {:.3g} s: still waiting for {}"
            return await with_timeout(work, limit, lambda: Timeout(text.format(limit, what)))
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
