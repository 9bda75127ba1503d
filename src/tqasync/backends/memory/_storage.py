"""The `Storage` for `memory://`: keeps a connection to each unit, and routes blobs among them."""

import asyncio
import logging
import random
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import aiohttp
from msgspec import msgpack

from tqasync._async.tasks import CloseGuard, TaskSet, for_each, shielded
from tqasync._hosting import SPILL, MappedSpans, Spill, UnitInfo
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.channel import Channel
from tqasync._net.outages import SHORT_SECONDS, OutagePolicy, suggested_policy
from tqasync._plugins import open_storage
from tqasync._settings import Settings
from tqasync._wire import Welcome
from tqasync.backends.memory._in_band import InBandLink
from tqasync.backends.memory._local_link import LocalLink
from tqasync.backends.memory._protocol import Listing
from tqasync.backends.memory._remote_link import RemoteLink
from tqasync.backends.memory._views import ViewSpecs
from tqasync.errors import DataLost, Disconnected, Error, Full
from tqasync.protocols import Read, Site, Span, View, unit_of

logger = logging.getLogger("tqasync.client.storage")

_SPILLED = f"{SPILL}-"
_CONCURRENT_UNITS = 8
_REDIAL_DELAY = 0.05
_REPORT_SECONDS = 4.0
"""How much later than a client the controller may find that a unit is gone."""


@dataclass
class UnitClient:
    """The connection to the controller's own unit, which lasts as long as the controller.

    It uses shared memory if the unit is on this host, and the network otherwise.
    """

    unit: str
    remote: RemoteLink
    local: LocalLink | None
    in_band: InBandLink | None = None
    """Only for the controller's own unit, in a client that has a session and no `local`."""

    async def put(self, buffers: Sequence[memoryview], overcommit: bool) -> str:
        return await (self.local or self.remote).put(buffers, overcommit)

    async def get(self, reads: Sequence[Read]) -> None:
        if in_band := self.in_band:
            if in_band.holds(reads[0].blob) and in_band.get_now(
                [(into, [(blob, offset, len(into))]) for blob, offset, into in reads]
            ):
                return
            in_band.subscribe()
        await (self.local or self.remote).get(reads)

    async def view(self, wanted: ViewSpecs) -> list[View | None]:
        return await self.local.view(wanted) if self.local else [None] * len(wanted)

    async def aclose(self) -> None:
        local, self.local = self.local, None  # so that a closed queue maps no memory
        if local:
            await local.aclose()
        await self.remote.aclose()


@dataclass
class AttachedUnitClient(UnitClient):
    """The connection to a unit that may leave the queue.

    Calls then raise `DataLost`, even if the unit's host does not answer.
    """

    _guard: CloseGuard = field(default_factory=CloseGuard)

    async def put(self, buffers: Sequence[memoryview], overcommit: bool) -> str:
        try:
            return await self._guard.run((self.local or self.remote).put, buffers, overcommit)
        except Disconnected:
            if self.local:  # its process has ended, and the controller will soon say so
                await self._guard.run(asyncio.sleep, _REPORT_SECONDS)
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

    The site's options are `address`, `shared_memory`, `connect_timeout` and `outage_policy`.
    """

    def __init__(self, site: Site) -> None:
        self._site = site
        self._address = Address.parse(site.options["address"])
        self._session = http.open_session(site.options["connect_timeout"])
        policy: OutagePolicy | None = site.options.get("outage_policy")
        self._policy = replace(policy) if policy else OutagePolicy.fixed(SHORT_SECONDS)
        self._dialer = http.Dialer(self._session, self._address, close_timeout=0)
        self._tasks = TaskSet()
        self._closing = TaskSet()
        self._updating = asyncio.Lock()
        self._socket: aiohttp.ClientWebSocketResponse | None = None
        self._channel: Channel[Any] | None = None
        self._version = -1
        self._rotation = random.SystemRandom().randrange(1 << 16)
        self.clients: dict[str, UnitClient] = {}
        """By unit. The controller's own comes first."""

    async def open(self) -> None:
        self._socket = await self._dialer.dial("/units", None, policy=self._policy)
        if not await self._receive_listing(self._socket):
            await self.refresh()
        self._tasks.start(self._follow_listings(self._socket))

    def use_channel(self, channel: Channel[Any]) -> None:
        """Reach the controller's own unit in band too, unless it is mapped."""
        self._channel, own = channel, next(iter(self.clients.values()))
        own.in_band = None if own.local else InBandLink(own.unit, channel)

    async def refresh(self) -> None:
        """Fetch the current listing, without waiting for the controller to push it."""
        await self._policy.run(self._fetch_listing)

    async def _fetch_listing(self, connect_within: float | None) -> None:
        async with http.post(
            self._session, self._address, "/units", None, connect_within
        ) as response:
            listing = await response.read()
        await self._update(listing)

    async def client_for(self, unit: str) -> UnitClient:
        if unit not in self.clients:
            await self.refresh()  # a row can arrive before its unit's listing
        if unit not in self.clients:
            raise unit_gone(unit)
        return self.clients[unit]

    async def put(self, client: UnitClient, buffers: Sequence[memoryview], overcommit: bool) -> str:
        """Store a blob in one unit. Raises `DataLost` if the unit turns out to have left."""
        try:
            return await client.put(buffers, overcommit)
        except Disconnected:
            with suppress(Disconnected):
                await self._fetch_listing(connect_within=1)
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
        # Once this has given up, `refresh` still finds the units that are needed.
        with suppress(Error):
            while True:
                while await self._receive_listing(socket):
                    pass
                await socket.close()
                await asyncio.sleep(_REDIAL_DELAY)  # a stopping controller accepts, and hangs up
                socket = self._socket = await self._dialer.redial("/units", self._policy)

    async def _receive_listing(self, socket: aiohttp.ClientWebSocketResponse) -> bool:
        """Apply the next listing that the controller pushes. False if the socket has closed."""
        if (frame := await socket.receive()).type is not aiohttp.WSMsgType.BINARY:
            if frame.type is aiohttp.WSMsgType.CLOSE:  # the controller stops, and its units with it
                self._policy.shorten(SHORT_SECONDS)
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
                if self._channel:
                    self.use_channel(self._channel)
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
            try:
                async with asyncio.timeout(None if is_own else options["connect_timeout"]):
                    local = await LocalLink.open(info, token, writer)
            except OSError as error:
                logger.warning(
                    "the memory of storage unit %s cannot be mapped (%s), so this client uses "
                    "TCP, which is slower; set shared_memory=False if that is intended",
                    *(info.id, str(error) or "it did not answer within `connect_timeout`"),
                )
        address, extra = (self._address, 0.0) if is_own else (info.address(token), _REPORT_SECONDS)
        remote = RemoteLink(self._session, address, writer, self._policy, extra)
        return (UnitClient if is_own else AttachedUnitClient)(info.id, remote, local)


class MemoryStorage:
    """Spreads blobs over a queue's units, this host's first, and then over the spill."""

    def __init__(self, directory: UnitDirectory, spill: Spill | None) -> None:
        self._directory = directory
        self._spill = spill
        self.undoes_puts = spill is None
        """Whether a cancelled put removes its blob, so that it need not be left to finish."""

    def checks(self, blob: str) -> bool:
        """Whether `get` itself notices damage to this blob, so that its cells need no checksums."""
        return not blob.startswith(_SPILLED)

    @property
    def local_units(self) -> tuple[str, ...]:
        return tuple(unit for unit, client in self._directory.clients.items() if client.local)

    async def refresh_units(self) -> None:
        """Fetch the current list of units."""
        await self._directory.refresh()

    def use_channel(self, channel: Channel[Any]) -> None:
        self._directory.use_channel(channel)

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
        clients = self._directory.clients
        for client in clients.values():
            if client.local and (name := client.local.put_now(buffers)):
                return name
            if client.in_band and len(clients) == 1:  # else its unit is the last in `write_order`
                return client.in_band.put_now(buffers, overcommit=self._spill is None)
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
        """Whether the first blob is mapped or was pushed, so that `get_now` is worth a try."""
        return self._link_holding(next(iter(blobs), "")) is not None

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]]) -> bool:
        """Fill each target with its spans, end to end, if one link has them all in this process."""
        for _, spans in targets:
            if spans:
                link = self._link_holding(spans[0][0])
                return link is not None and link.get_now(targets)
        return False

    def map_spans(self, spans: Sequence[Span]) -> MappedSpans | None:
        """The spans in place, if all lie in one unit of this host."""
        client = self._directory.clients.get(unit_of(spans[0][0])) if spans else None
        return client.local.map_spans(spans) if client and client.local else None

    async def view(self, wanted: ViewSpecs) -> list[View | None]:
        """Each view that is wanted, or None where its spans must be copied by `get`."""
        views: list[View | None] = [None] * len(wanted)
        for local in [client for client in self._directory.clients.values() if client.local]:
            left = [((), 1) if view else spec for spec, view in zip(wanted, views, strict=True)]
            with suppress(DataLost, Disconnected):  # `get` will find out what is lost
                views = [old or new for old, new in zip(views, await local.view(left), strict=True)]
        return views

    def _link_holding(self, blob: str) -> LocalLink | InBandLink | None:
        if (client := self._directory.clients.get(unit_of(blob))) is None:
            return None
        return client.in_band if client.in_band and client.in_band.holds(blob) else client.local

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
    policy = settings.reconnect_policy(suggested_policy(welcome))
    return {
        "address": controller.reveal(),
        "shared_memory": settings.shared_memory,
        "connect_timeout": settings.connect_timeout,
        "outage_policy": replace(policy, least=max(policy.least, SHORT_SECONDS)),
        "spill": welcome.spill,
        "spill_options": options,
    }
