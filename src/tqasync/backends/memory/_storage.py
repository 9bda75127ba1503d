"""The backend for `memory://`, whose `Storage` routes each blob to a unit or to the spill."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tqasync._async.tasks import for_each, shielded
from tqasync._hosting import SPILL, Spill
from tqasync._net.address import Address
from tqasync._plugins import open_storage
from tqasync._settings import Settings
from tqasync._wire import Welcome
from tqasync.backends.memory._directory import UnitDirectory
from tqasync.backends.memory._local_link import LocalLink
from tqasync.backends.memory._remote_link import RemoteLink
from tqasync.backends.memory._views import ViewSpecs
from tqasync.errors import DataLost, Disconnected, Full
from tqasync.protocols import Read, Site, Span, View, unit_of

_CONCURRENT_UNITS = 8


class MemoryStorage:
    """Spreads blobs over a queue's units, this host's first, and then over the spill."""

    def __init__(self, directory: UnitDirectory, spill: Spill | None) -> None:
        self._directory = directory
        self._spill = spill
        self.undoes_puts = spill is None
        """Whether a cancelled put removes its blob, so that it need not be left to finish."""

    def checks(self, blob: str) -> bool:
        """Whether `get` itself notices damage to this blob, so that its cells need no checksums."""
        return unit_of(blob) != SPILL

    @property
    def local_units(self) -> tuple[str, ...]:
        return tuple(unit for unit, client in self._directory.clients.items() if client.local)

    async def refresh_units(self) -> None:
        """Fetch the current list of units."""
        await self._directory.refresh()

    async def put(self, buffers: Sequence[memoryview]) -> str:
        if self._spill or len(self._directory.clients) > 1:
            with suppress(Full):
                return await self._put_in_memory(buffers, overcommit=False)
        if self._spill:
            return await self._spill.put(buffers)
        # The controller enforces the capacity, and lets work under way exceed it.
        return await self._put_in_memory(buffers, overcommit=True)

    def put_now(self, buffers: Sequence[memoryview]) -> str | None:
        """`put` without waiting, if a slab that this client already holds has room."""
        for client in self._directory.clients.values():
            if client.local and (name := client.local.put_now(buffers)):
                return name
        return None

    async def _put_in_memory(self, buffers: Sequence[memoryview], *, overcommit: bool) -> str:
        *others, last = self._directory.write_order()
        for client in others:
            with suppress(Full, DataLost):
                return await self._directory.put(client, buffers, overcommit)
        try:
            return await self._directory.put(last, buffers, overcommit)
        except DataLost:
            if last.unit in self._directory.clients:
                raise
        return await self._put_in_memory(buffers, overcommit=overcommit)

    async def get(self, reads: Sequence[Read]) -> None:
        units = {blob: unit_of(blob) for blob in {read.blob for read in reads}}
        by_unit: dict[str, list[Read]] = {unit: [] for unit in units.values()}
        for read in reads:
            by_unit[units[read.blob]].append(read)

        async def get_from(unit: str) -> None:
            spill = self._spill if unit == SPILL else None
            await (spill or await self._directory.client_for(unit)).get(by_unit[unit])

        await for_each(by_unit, get_from, limit=_CONCURRENT_UNITS)

    def maps(self, blobs: Iterable[str]) -> bool:
        """Whether the first blob is in a mapped unit, so that `get_now` is worth a try."""
        return self._local_link(blobs) is not None

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        """Fill each target with its spans, end to end, if one mapped unit holds them all."""
        link = self._local_link(spans[0][0] for _, spans in targets if spans)
        return link is not None and link.get_now(targets)

    async def view(self, wanted: ViewSpecs) -> list[View | None]:
        """Each view that is wanted, or None where its spans must be copied by `get`."""
        views: list[View | None] = [None] * len(wanted)
        for local in [client for client in self._directory.clients.values() if client.local]:
            left = [((), 1) if view else spec for spec, view in zip(wanted, views, strict=True)]
            with suppress(DataLost, Disconnected):  # `get` will find out what is lost
                views = [old or new for old, new in zip(views, await local.view(left), strict=True)]
        return views

    def _local_link(self, blobs: Iterable[str]) -> LocalLink | None:
        client = self._directory.clients.get(unit_of(next(iter(blobs), "")))
        return client.local if client else None

    async def delete(self, blobs: Sequence[str]) -> None:
        # The spill comes first, since it outlasts the controller.
        if self._spill:
            await self._spill.delete([blob for blob in blobs if unit_of(blob) == SPILL])
        for unit, link in (await self._remote_links()).items():
            if held := [blob for blob in blobs if unit_of(blob) == unit]:
                await link.delete(held)

    async def list(self, writer: str | None = None) -> Sequence[str]:
        links = await self._remote_links()
        blobs = [blob for link in links.values() for blob in await link.list(writer)]
        return [*blobs, *await self._spill.list(writer)] if self._spill else blobs

    async def aclose(self) -> None:
        try:
            await self._directory.aclose()
        finally:
            if self._spill:
                await self._spill.aclose()

    async def _remote_links(self) -> dict[str, RemoteLink]:
        await self._directory.refresh()
        return {unit: client.remote for unit, client in self._directory.clients.items()}


async def open_memory(site: Site) -> MemoryStorage:
    """Open a client's site, whose options come from `client_options`."""
    directory, spill = UnitDirectory(site), None
    try:
        await directory.open()
        if url := site.options.get("spill"):
            options = site.options["spill_options"]
            spill = Spill(await open_storage(replace(site, url=url, options=options)))
    except BaseException:
        await shielded(directory.aclose())
        raise
    return MemoryStorage(directory, spill)


def client_options(
    controller: Address, welcome: Welcome, settings: Settings, options: dict[str, Any]
) -> dict[str, Any]:
    """The options of a client's `Site`. The user's own `options` are for the spill."""
    return {
        "address": controller.reveal(),
        "shared_memory": settings.shared_memory,
        "connect_timeout": settings.connect_timeout,
        "reconnect_timeout": settings.reconnect_seconds(welcome.restart_timeout),
        "spill": welcome.spill,
        "spill_options": options,
    }
