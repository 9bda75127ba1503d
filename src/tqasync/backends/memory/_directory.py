"""A client's view of a queue's units, which the controller keeps current over a WebSocket."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress

import aiohttp
from msgspec import msgpack

from tqasync._async.close_guard import CloseGuard
from tqasync._async.retry import exponential_backoff
from tqasync._async.tasks import TaskSet
from tqasync._net import http
from tqasync._net.address import Address
from tqasync.backends.memory._local_link import LocalLink
from tqasync.backends.memory._protocol import Listing, UnitInfo
from tqasync.backends.memory._remote_link import PAUSES, RemoteLink, patiently
from tqasync.backends.memory._views import View, Wanted
from tqasync.errors import DataLost, Disconnected
from tqasync.protocols import Read, Site


class UnitClient:
    """The way to the controller's own unit, which lasts as long as the controller."""

    def __init__(self, unit: str, remote: RemoteLink, local: LocalLink | None) -> None:
        self.unit = unit
        self.remote = remote
        self.is_local = local is not None
        self._link = local or remote

    @property
    def local(self) -> LocalLink | None:
        return self._link if isinstance(self._link, LocalLink) else None

    async def put(self, buffers: Sequence[memoryview], overdraw: bool) -> str:
        return await self._link.put(buffers, overdraw)

    def put_now(self, buffers: Sequence[memoryview]) -> str | None:
        return self.local.put_now(buffers) if self.local else None

    async def get(self, reads: Sequence[Read]) -> None:
        await self._link.get(reads)

    async def view(self, wanted: Wanted) -> list[View | None]:
        return await self.local.view(wanted) if self.local else [None] * len(wanted)

    async def aclose(self) -> None:
        link, self._link = self._link, self.remote  # so that a closed queue maps no memory
        await link.aclose()
        await self.remote.aclose()


class AttachedUnitClient(UnitClient):
    """The way to a unit that may go. Its calls then raise `DataLost`, even if its host is mute."""

    def __init__(self, unit: str, remote: RemoteLink, local: LocalLink | None) -> None:
        super().__init__(unit, remote, local)
        self._gate = CloseGuard()

    async def put(self, buffers: Sequence[memoryview], overdraw: bool) -> str:
        try:
            return await self._gate.run(self._link.put, buffers, overdraw)
        except Disconnected:
            if self.is_local:  # its process has ended, of which the controller's word is due
                await self._gate.run(asyncio.sleep, sum(PAUSES))
            raise

    async def get(self, reads: Sequence[Read]) -> None:
        await self._gate.run(self._link.get, reads)

    async def view(self, wanted: Wanted) -> list[View | None]:
        return await self._gate.run(super().view, wanted)

    async def aclose(self) -> None:
        self._gate.close(gone(self.unit))
        await self._gate.wait_until_empty()
        await super().aclose()


def gone(unit: str) -> DataLost:
    return DataLost(f"storage unit {unit} has stopped, and its memory is gone")


class UnitDirectory:
    """The site's options are `address`, `shared_memory`, `connect_timeout`, `reconnect_timeout`."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._address = Address.parse(site.options["address"])
        self._session = http.open_session(site.options["connect_timeout"])
        self._tasks = TaskSet()
        self._closing = TaskSet()
        self._updating = asyncio.Lock()
        self._news: aiohttp.ClientWebSocketResponse | None = None
        self._version = -1
        self._turn = random.SystemRandom().randrange(1 << 16)
        self.routes: dict[str, UnitClient] = {}
        """By unit. The controller's own comes first."""

    async def open(self) -> None:
        news = await self._dial()
        if not await self._hear(news):
            await self.refresh()
        self._tasks.start(self._follow(news))

    async def refresh(self) -> None:
        async with http.post(self._session, self._address, "/units") as response:
            listing = await response.read()
        await self._update(listing)

    async def route_to(self, unit: str) -> UnitClient:
        if unit not in self.routes:
            await patiently(self.refresh)  # word of a row can overtake word of its unit
        if unit not in self.routes:
            raise gone(unit)
        return self.routes[unit]

    async def put(self, route: UnitClient, buffers: Sequence[memoryview], overdraw: bool) -> str:
        """Raises `DataLost` if the unit turns out to have gone."""
        try:
            return await route.put(buffers, overdraw)
        except Disconnected:
            with suppress(Disconnected):
                await self.refresh()
            if route.unit in self.routes:
                raise
        raise gone(route.unit)

    def for_writing(self) -> list[UnitClient]:
        """This host's units, then the others in turn, and last a controller on another host."""
        home, *attached = self.routes.values()
        if not attached:
            return [home]
        self._turn = (self._turn + 1) % len(attached)
        attached = attached[self._turn :] + attached[: self._turn]
        return sorted([*attached, home], key=lambda route: not route.is_local)

    async def aclose(self) -> None:
        await self._tasks.cancel()
        await self._closing.drain()
        for route in list(self.routes.values()):
            await route.aclose()
        if self._news:
            await self._news.close()
        await self._session.close()

    async def _dial(self) -> aiohttp.ClientWebSocketResponse:
        with http.failures_named(self._address):
            self._news = await self._session.ws_connect(
                self._address.url("/units"),
                **http.credentials(self._address),
                timeout=aiohttp.ClientWSTimeout(ws_close=0),
            )
        return self._news

    async def _follow(self, news: aiohttp.ClientWebSocketResponse) -> None:
        # Once this has given up, `refresh` still finds the units that are needed.
        with suppress(TimeoutError):
            while True:
                while await self._hear(news):
                    pass
                await news.close()
                news = await self._redial()

    async def _redial(self) -> aiohttp.ClientWebSocketResponse:
        waits = exponential_backoff(PAUSES[0])
        async with asyncio.timeout(self._site.options.get("reconnect_timeout", 0) + sum(PAUSES)):
            while True:
                await asyncio.sleep(next(waits))
                with suppress(Disconnected):
                    return await self._dial()

    async def _hear(self, news: aiohttp.ClientWebSocketResponse) -> bool:
        if (frame := await news.receive()).type is not aiohttp.WSMsgType.BINARY:
            return False
        await self._update(frame.data)
        return True

    async def _update(self, data: bytes) -> None:
        listing = msgpack.decode(data, type=Listing)
        async with self._updating:
            if listing.version <= self._version:
                return
            own, *attached = listing.units
            if own.id not in self.routes:  # at first, and after a restart of the controller
                self.routes = {own.id: await self._reach(own, is_own=True), **self.routes}
            for unit in self.routes.keys() - {info.id for info in listing.units}:
                self._closing.start(self.routes.pop(unit).aclose())
            for info in attached:
                if info.id not in self.routes:
                    self.routes[info.id] = await self._reach(info, is_own=False)
            self._version = listing.version

    async def _reach(self, info: UnitInfo, *, is_own: bool) -> UnitClient:
        options, writer, token = self._site.options, self._site.writer, self._address.token
        local = None
        if options["shared_memory"]:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if is_own else options["connect_timeout"]):
                    local = await LocalLink.open(info, token, writer)
        if is_own:
            return UnitClient(info.id, RemoteLink(self._session, self._address, writer), local)
        return AttachedUnitClient(
            info.id, RemoteLink(self._session, info.address(token), writer), local
        )
