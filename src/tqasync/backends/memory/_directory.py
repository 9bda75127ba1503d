"""A client's list of the storage units, and its connection to each."""

import asyncio
import random
from collections.abc import Sequence
from contextlib import suppress

import aiohttp
from msgspec import msgpack

from tqasync._async.retry import retry
from tqasync._async.tasks import CloseGuard, TaskSet
from tqasync._hosting import UnitInfo
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.websocket import Dialer
from tqasync.backends.memory._local_link import LocalLink
from tqasync.backends.memory._protocol import Listing
from tqasync.backends.memory._remote_link import RETRY_DELAYS, RemoteLink
from tqasync.backends.memory._views import ViewSpecs
from tqasync.errors import DataLost, Disconnected, Error
from tqasync.protocols import Read, Site, View


class UnitClient:
    """The connection to the controller's own unit, which lasts as long as the controller.

    It uses shared memory if the unit is on this host, and HTTP otherwise.
    """

    def __init__(self, unit: str, remote: RemoteLink, local: LocalLink | None) -> None:
        self.unit = unit
        self.remote = remote
        self.local = local

    async def put(self, buffers: Sequence[memoryview], overcommit: bool) -> str:
        return await (self.local or self.remote).put(buffers, overcommit)

    async def get(self, reads: Sequence[Read]) -> None:
        await (self.local or self.remote).get(reads)

    async def view(self, wanted: ViewSpecs) -> list[View | None]:
        return await self.local.view(wanted) if self.local else [None] * len(wanted)

    async def aclose(self) -> None:
        local, self.local = self.local, None  # so that a closed queue maps no memory
        if local:
            await local.aclose()
        await self.remote.aclose()


class AttachedUnitClient(UnitClient):
    """The connection to a unit that may leave the queue.

    Calls then raise `DataLost`, even if the unit's host does not answer.
    """

    def __init__(self, unit: str, remote: RemoteLink, local: LocalLink | None) -> None:
        super().__init__(unit, remote, local)
        self._guard = CloseGuard()

    async def put(self, buffers: Sequence[memoryview], overcommit: bool) -> str:
        try:
            return await self._guard.run((self.local or self.remote).put, buffers, overcommit)
        except Disconnected:
            if self.local:  # its process has ended, and the controller will soon say so
                await self._guard.run(asyncio.sleep, sum(RETRY_DELAYS))
            raise

    async def get(self, reads: Sequence[Read]) -> None:
        await self._guard.run((self.local or self.remote).get, reads)

    async def view(self, wanted: ViewSpecs) -> list[View | None]:
        return await self._guard.run(super().view, wanted)

    async def aclose(self) -> None:
        self._guard.close(unit_gone(self.unit))
        await self._guard.wait_until_empty()
        await super().aclose()


def unit_gone(unit: str) -> DataLost:
    return DataLost(f"storage unit {unit} has stopped, and its memory is gone")


class UnitDirectory:
    """Keeps a `UnitClient` for each unit that the controller lists over a WebSocket.

    The site's options are `address`, `shared_memory`, `connect_timeout`, `reconnect_timeout`.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._address = Address.parse(site.options["address"])
        self._session = http.open_session(site.options["connect_timeout"])
        self._dialer = Dialer(self._session, self._address, close_timeout=0)
        self._tasks = TaskSet()
        self._closing = TaskSet()
        self._updating = asyncio.Lock()
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._version = -1
        self._rotation = random.SystemRandom().randrange(1 << 16)
        self.clients: dict[str, UnitClient] = {}
        """By unit. The controller's own comes first."""

    async def open(self) -> None:
        self._socket = await self._dialer.dial("/units", timeout=None)
        if not await self._receive_listing(self._socket):
            await self.refresh()
        self._tasks.start(self._follow_listings(self._socket))

    async def refresh(self) -> None:
        """Fetch the current listing, without waiting for the controller to push it."""
        async with http.post(self._session, self._address, "/units") as response:
            listing = await response.read()
        await self._update(listing)

    async def client_for(self, unit: str) -> UnitClient:
        if unit not in self.clients:
            await retry(self.refresh, RETRY_DELAYS)  # a row can arrive before its unit's listing
        if unit not in self.clients:
            raise unit_gone(unit)
        return self.clients[unit]

    async def put(self, client: UnitClient, buffers: Sequence[memoryview], overcommit: bool) -> str:
        """Store a blob in one unit. Raises `DataLost` if the unit turns out to have left."""
        try:
            return await client.put(buffers, overcommit)
        except Disconnected:
            with suppress(Disconnected):
                await self.refresh()
            if client.unit in self.clients:
                raise
        raise unit_gone(client.unit)

    def write_order(self) -> list[UnitClient]:
        """This host's units, then the others round-robin, and last a controller on another host."""
        own, *attached = self.clients.values()
        if not attached:
            return [own]
        self._rotation = (self._rotation + 1) % len(attached)
        attached = attached[self._rotation :] + attached[: self._rotation]
        return sorted([*attached, own], key=lambda client: not client.local)

    async def aclose(self) -> None:
        await self._tasks.cancel()
        await self._closing.drain()
        for client in list(self.clients.values()):
            await client.aclose()
        if self._socket:
            await self._socket.close()
        await self._session.close()

    async def _follow_listings(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        seconds = self._site.options.get("reconnect_timeout", 0) + sum(RETRY_DELAYS)
        # Once this has given up, `refresh` still finds the units that are needed.
        with suppress(Error):
            while True:
                while await self._receive_listing(socket):
                    pass
                await socket.close()
                await asyncio.sleep(RETRY_DELAYS[0])  # a stopping controller accepts, and hangs up
                socket = self._socket = await self._dialer.redial("/units", seconds)

    async def _receive_listing(self, socket: aiohttp.ClientWebSocketResponse) -> bool:
        """Apply the next listing that the controller pushes. False if the socket has closed."""
        if (frame := await socket.receive()).type is not aiohttp.WSMsgType.BINARY:
            return False
        await self._update(frame.data)
        return True

    async def _update(self, data: bytes) -> None:
        """Open and close clients to match a listing, unless a newer one was applied."""
        listing = msgpack.decode(data, type=Listing)
        async with self._updating:
            if listing.version <= self._version:
                return
            own, *attached = listing.units
            if own.id not in self.clients:  # at first, and after a restart of the controller
                self.clients = {own.id: await self._open_client(own, is_own=True), **self.clients}
            for unit in self.clients.keys() - {info.id for info in listing.units}:
                self._closing.start(self.clients.pop(unit).aclose())
            for info in attached:
                if info.id not in self.clients:
                    self.clients[info.id] = await self._open_client(info, is_own=False)
            self._version = listing.version

    async def _open_client(self, info: UnitInfo, *, is_own: bool) -> UnitClient:
        options, writer, token = self._site.options, self._site.writer, self._address.token
        local = None
        if options["shared_memory"]:
            with suppress(TimeoutError):
                async with asyncio.timeout(None if is_own else options["connect_timeout"]):
                    local = await LocalLink.open(info, token, writer)
        remote = RemoteLink(self._session, self._address if is_own else info.address(token), writer)
        return (UnitClient if is_own else AttachedUnitClient)(info.id, remote, local)
