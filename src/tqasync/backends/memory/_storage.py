"""The `Storage` that clients of the memory backend hold: all the units, and then the spill."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from tqasync._async.concurrency import for_each
from tqasync._async.tasks import shielded
from tqasync._wire import unit_of
from tqasync.backends.memory._directory import UnitDirectory
from tqasync.backends.memory._local_link import LocalLink
from tqasync.backends.memory._remote_link import RemoteLink
from tqasync.backends.memory._spill import SPILL, Spill
from tqasync.backends.memory._views import View, Wanted
from tqasync.errors import DataLost, Disconnected, Full
from tqasync.protocols import Read, Site, Span

_CONCURRENT_UNITS = 8


class MemoryStorage:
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
        return tuple(unit for unit, route in self._directory.routes.items() if route.is_local)

    async def refresh(self) -> None:
        """Learn now which units there are."""
        await self._directory.refresh()

    async def put(self, buffers: Sequence[memoryview]) -> str:
        if self._spill or len(self._directory.routes) > 1:
            with suppress(Full):
                return await self._put_in_memory(buffers, overdraw=False)
        if self._spill:
            return await self._spill.put(buffers)
        # The controller has the last word on room, and lets work under way exceed the capacity.
        return await self._put_in_memory(buffers, overdraw=True)

    def put_now(self, buffers: Sequence[memoryview]) -> str | None:
        """`put`, if a slab that this client already holds has room. That needs no waiting."""
        for route in self._directory.routes.values():
            if name := route.put_now(buffers):
                return name
        return None

    async def _put_in_memory(self, buffers: Sequence[memoryview], *, overdraw: bool) -> str:
        *others, last = self._directory.for_writing()
        for route in others:
            with suppress(Full, DataLost):
                return await self._directory.put(route, buffers, overdraw)
        try:
            return await self._directory.put(last, buffers, overdraw)
        except DataLost:
            if last.unit in self._directory.routes:
                raise
        return await self._put_in_memory(buffers, overdraw=overdraw)

    async def get(self, reads: Sequence[Read]) -> None:
        units = {blob: unit_of(blob) for blob in {read.blob for read in reads}}
        by_unit: dict[str, list[Read]] = {unit: [] for unit in units.values()}
        for read in reads:
            by_unit[units[read.blob]].append(read)

        async def get_from(unit: str) -> None:
            spill = self._spill if unit == SPILL else None
            await (spill or await self._directory.route_to(unit)).get(by_unit[unit])

        await for_each(by_unit, get_from, limit=_CONCURRENT_UNITS)

    def maps(self, blobs: Iterable[str]) -> bool:
        """Whether `get_now` is worth a try, going by the first of these."""
        return self._mapping(blobs) is not None

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        """Fill each target with its spans, end to end, if one mapped unit holds them all."""
        link = self._mapping(spans[0][0] for _, spans in targets if spans)
        return link is not None and link.get_now(targets)

    async def view(self, wanted: Wanted) -> list[View | None]:
        """Each view that is wanted, or None where its spans must be copied by `get`."""
        views: list[View | None] = [None] * len(wanted)
        for route in [it for it in self._directory.routes.values() if it.is_local]:
            left = [((), 1) if view else it for it, view in zip(wanted, views, strict=True)]
            with suppress(DataLost, Disconnected):  # `get` will find out what is lost
                views = [old or new for old, new in zip(views, await route.view(left), strict=True)]
        return views

    def _mapping(self, blobs: Iterable[str]) -> LocalLink | None:
        route = self._directory.routes.get(unit_of(next(iter(blobs), "")))
        return route.local if route else None

    async def delete(self, blobs: Sequence[str]) -> None:
        # The spill comes first, since it outlasts the controller.
        if self._spill:
            await self._spill.delete([blob for blob in blobs if unit_of(blob) == SPILL])
        for unit, link in (await self._links()).items():
            if its := [blob for blob in blobs if unit_of(blob) == unit]:
                await link.delete(its)

    async def list(self, writer: str | None = None) -> Sequence[str]:
        links = await self._links()
        blobs = [blob for link in links.values() for blob in await link.list(writer)]
        return [*blobs, *await self._spill.list(writer)] if self._spill else blobs

    async def aclose(self) -> None:
        try:
            await self._directory.aclose()
        finally:
            if self._spill:
                await self._spill.aclose()

    async def _links(self) -> dict[str, RemoteLink]:
        await self._directory.refresh()
        return {unit: route.remote for unit, route in self._directory.routes.items()}


async def open_memory(site: Site) -> MemoryStorage:
    """The options come from the client: those of `UnitDirectory`, `spill` and `spill_options`."""
    directory, spill = UnitDirectory(site), None
    try:
        await directory.open()
        if url := site.options.get("spill"):
            spill = await Spill.open(site, url, site.options["spill_options"])
    except BaseException:
        await shielded(directory.aclose())
        raise
    return MemoryStorage(directory, spill)
