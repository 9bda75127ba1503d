"""A client's view of a queue's units, which the controller keeps current over a WebSocket."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import TypeVar

import aiohttp
from msgspec import msgpack

from tqasync import http
from tqasync.address import Address
from tqasync.backends.memory.local import LocalLink
from tqasync.backends.memory.protocol import Listing, UnitInfo
from tqasync.backends.memory.remote import RemoteLink
from tqasync.background import Tasks
from tqasync.errors import DataLost, Disconnected
from tqasync.gate import Gate
from tqasync.protocols import Read, Site

T = TypeVar("T")

# A dead unit is reported gone within these pauses, and a short outage is over.
_PAUSES = (0.05, 0.25, 1.0, 2.0)


class Route:
    """The way to the controller's own unit, which lasts as long as the queue."""

    def __init__(self, unit: str, remote: RemoteLink, local: LocalLink | None) -> None:
        self.unit = unit
        self.remote = remote
        self.is_local = local is not None
        self._link = local or remote

    async def put(self, buffers: Sequence[memoryview], overdraw: bool) -> str:
        return await self._link.put(buffers, overdraw)

    async def get(self, reads: Sequence[Read]) -> None:
        await self._link.get(reads)

    async def aclose(self) -> None:
        link, self._link = self._link, self.remote  # so that a closed queue maps no memory
        await link.aclose()
        await self.remote.aclose()


class AttachedRoute(Route):
    """The way to a unit that may go. Its calls then raise `DataLost`, even if its host is mute."""

    def __init__(self, unit: str, remote: RemoteLink, local: LocalLink | None) -> None:
        super().__init__(unit, remote, local)
        self._gate = Gate()

    async def put(self, buffers: Sequence[memoryview], overdraw: bool) -> str:
        try:
            return await self._gate.run(self._link.put, buffers, overdraw)
        except Disconnected:
            # Not sent again, since it may have landed; but the unit may be about to be gone.
            await self._gate.run(asyncio.sleep, sum(_PAUSES))
            raise

    async def get(self, reads: Sequence[Read]) -> None:
        await self._gate.run(_patiently, lambda: self._link.get(reads))

    async def aclose(self) -> None:
        self._gate.close(gone(self.unit))
        await self._gate.wait_until_empty()
        await super().aclose()


async def _patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    for pause in _PAUSES:
        with suppress(Disconnected):
            return await attempt()
        await asyncio.sleep(pause)
    return await attempt()


def gone(unit: str) -> DataLost:
    return DataLost(f"storage unit {unit} has stopped, and its memory is gone")


class Directory:
    """The site's options are `address`, `shared_memory` and `connect_timeout`."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._address = Address.parse(site.options["address"])
        self._session = http.open_session(site.options["connect_timeout"])
        self._tasks = Tasks()
        self._closing = Tasks()
        self._updating = asyncio.Lock()
        self._news: aiohttp.ClientWebSocketResponse | None = None
        self._version = -1
        self._turn = random.SystemRandom().randrange(1 << 16)
        self.routes: dict[str, Route] = {}
        """By unit. The controller's own comes first."""

    async def open(self) -> None:
        with http.failures_named(self._address):
            news = self._news = await self._session.ws_connect(
                self._address.url("/units"),
                headers=self._address.headers,
                timeout=aiohttp.ClientWSTimeout(ws_close=0),
            )
        if not await self._hear(news):
            await self.refresh()
        self._tasks.start(self._follow(news))

    async def refresh(self) -> None:
        async with http.post(self._session, self._address, "/units") as response:
            listing = await response.read()
        await self._update(listing)

    async def route_to(self, unit: str) -> Route:
        if unit not in self.routes:
            await self.refresh()  # word of a row can overtake word of its unit
        if unit not in self.routes:
            raise gone(unit)
        return self.routes[unit]

    def for_writing(self) -> list[Route]:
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

    async def _follow(self, news: aiohttp.ClientWebSocketResponse) -> None:
        # If this socket is cut, `refresh` still finds the units that are needed.
        while await self._hear(news):
            pass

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
            for unit in self.routes.keys() - {info.id for info in listing.units}:
                self._closing.start(self.routes.pop(unit).aclose())
            for info in listing.units:
                if info.id not in self.routes:
                    self.routes[info.id] = await self._reach(info)
            self._version = listing.version

    async def _reach(self, info: UnitInfo) -> Route:
        options, writer, token = self._site.options, self._site.writer, self._address.token
        local = None
        if options["shared_memory"]:
            with suppress(TimeoutError):
                async with asyncio.timeout(options["connect_timeout"] if self.routes else None):
                    local = await LocalLink.open(info, token, writer)
        if not self.routes:
            return Route(info.id, RemoteLink(self._session, self._address, writer), local)
        address = Address(info.host, info.port, token)
        return AttachedRoute(info.id, RemoteLink(self._session, address, writer), local)
