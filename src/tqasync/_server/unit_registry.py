"""The controller's list of storage units: attaches them, drops them, and tells clients."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import closing, suppress

from aiohttp import ClientSession, WSMsgType, web
from msgspec import DecodeError, msgpack

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._controller.driver import ControllerDriver
from tqasync._controller.gc import BlobCollectors
from tqasync._net.address import Address
from tqasync._server.state_dir import StateDir
from tqasync.backends.memory._protocol import Listing, UnitInfo
from tqasync.backends.memory._remote_link import RemoteLink
from tqasync.backends.memory._storage import SPILL
from tqasync.errors import ConfigError, Disconnected, Error

logger = logging.getLogger("tqasync.server.registry")

_REACH_TIMEOUT = 5
_PROBE_INTERVAL = 0.1
_MAX_CLOSE_REASON = 123  # what a WebSocket's last frame holds


class UnitRegistry:
    """Tracks the attached units, and pushes each change of the list to every client.

    A unit whose socket is cut has `grace` seconds to reconnect.
    """

    def __init__(
        self,
        own: UnitInfo,
        driver: ControllerDriver,
        collectors: BlobCollectors,
        session: ClientSession,
        token: str,
        grace: float,
        state: StateDir,
    ) -> None:
        self._session = session
        self._grace = grace
        self._attached: dict[str, web.WebSocketResponse | None] = {}  # each unit's latest socket
        self._driver = driver
        self._collectors = collectors
        self._token = token
        self._state = state
        self._restart_timeout: float | None = None
        self._listing = Listing(state.identity.run << 32, [own])  # newer than any of the last run
        self._subscribers: set[asyncio.Event] = set()
        self._tasks = TaskSet()

    @property
    def units(self) -> list[UnitInfo]:
        return self._listing.units

    def restore_units(self) -> None:
        """List the last run's units, before they have reconnected."""
        for unit in self._state.identity.units:
            self._collectors.add(unit.id, RemoteLink(self._session, unit.address(self._token), ""))
            self._attached[unit.id] = None
        self._publish([*self._listing.units, *self._state.identity.units])

    def start_return_timers(self, restart_timeout: float | None) -> None:
        """Drop each restored unit that is not back within the timeout. This may write state."""
        self._restart_timeout = restart_timeout
        for unit in self._state.identity.units:
            self._tasks.start(self._await_return(unit))

    async def _await_return(self, unit: UnitInfo) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._restart_timeout):
                await _until_dead(unit)
        if unit.id in self._attached and self._attached[unit.id] is None:
            await self._drop(unit, "it did not return to the restarted controller")

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/units", self._get_listing),
            web.get("/units", self._push_listings),
            web.get("/attach", self._attach),
        ]

    async def aclose(self) -> None:
        """Close every socket, which stops the units."""
        await self._tasks.cancel()

    async def _get_listing(self, request: web.Request) -> web.Response:
        return web.Response(body=msgpack.encode(self._listing))

    async def _push_listings(self, request: web.Request) -> web.WebSocketResponse:
        socket, changed = web.WebSocketResponse(compress=False, timeout=0), asyncio.Event()
        await socket.prepare(request)

        async def push() -> None:
            with suppress(ConnectionError):
                while True:
                    changed.clear()
                    await socket.send_bytes(msgpack.encode(self._listing))
                    await changed.wait()

        self._subscribers.add(changed)
        pushing = self._tasks.start(push())
        try:
            await self._until_closed(socket)
        finally:
            self._subscribers.remove(changed)
            pushing.cancel()
        return socket

    async def _attach(self, request: web.Request) -> web.WebSocketResponse:
        # A unit's close is answered only once it is off the list.
        socket = web.WebSocketResponse(compress=False, timeout=0, autoclose=False)
        await socket.prepare(request)
        if (first := await socket.receive()).type is not WSMsgType.BINARY:
            return socket
        try:
            unit = wire.decode_as(UnitInfo, first.data)
        except DecodeError as error:
            return await _refuse(socket, ConfigError(f"a unit's greeting is malformed: {error}"))
        address = unit.address(self._token)
        link = RemoteLink(self._session, address, writer="")
        refusal: Error | None = None
        if "resume" not in request.query:
            if not (refusal := await self._check_unit(unit, link, address)):
                self._collectors.add(unit.id, link)
                self._publish([*self._listing.units, unit])
        elif unit.id not in self._attached or self._driver.stopped.done():
            refusal = Disconnected("the unit was cut off for longer than the controller's `grace`")
        if refusal:
            return await _refuse(socket, refusal)
        await self._serve_unit(unit, socket)
        return socket

    async def _check_unit(self, unit: UnitInfo, link: RemoteLink, address: Address) -> Error | None:
        """The error with which to refuse a new unit, or None to accept it."""
        if unit.version != wire.VERSION:
            return ConfigError("install the same release of tqasync for the unit as the controller")
        if self._listing.units[0].fingerprint and not unit.fingerprint:
            return ConfigError("this queue uses TLS, so its units must: give tls_cert and tls_key")
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_REACH_TIMEOUT):
                if await link.describe() == unit:
                    if any(other.id == unit.id for other in self._listing.units):
                        return ConfigError(f"unit {unit.id} is attached already")
                    stopped = self._driver.stopped.done()
                    return Disconnected("the controller has stopped") if stopped else None
        return ConfigError(
            f"the controller cannot reach this unit at {address.endpoint}: give --host and "
            "--advertise-host an address that every host of the queue can reach"
        )

    async def _serve_unit(self, unit: UnitInfo, socket: web.WebSocketResponse) -> None:
        """Keep a unit listed until it leaves, dies, or stays cut off beyond the grace."""
        self._attached[unit.id], reason = socket, None
        try:
            with suppress(ConnectionError):
                await socket.send_bytes(msgpack.encode(self._restart_timeout))
            reason = await self._until_closed(socket)
            if reason is None and not self._driver.stopped.done():
                dead = self._tasks.start(_until_dead(unit))
                await asyncio.wait([dead], timeout=self._grace)
                dead.cancel()
        finally:
            if self._attached.get(unit.id) is socket:
                await self._drop(unit, reason or "it died, or lost its connection")
        if self._driver.stopped.done():
            why = self._driver.stopped.result().encode("ascii", "replace")
            await socket.close(message=why[:_MAX_CLOSE_REASON])

    async def _drop(self, unit: UnitInfo, reason: str) -> None:
        del self._attached[unit.id]
        self._publish([other for other in self._listing.units if other.id != unit.id])
        if not self._driver.stopped.done():
            logger.warning(
                "storage unit %s at %s has left, as %s; any rows that it held are lost",
                *(unit.id, unit.address("").endpoint, reason),
            )
        await self._collectors.forget(unit.id)

    async def _until_closed(self, socket: web.WebSocketResponse) -> str | None:
        """Wait for a socket to close. Returns the reason, or None if it was cut.

        The other end sends nothing more, so any frame is the end.
        """
        end = self._tasks.start(socket.receive())
        await asyncio.wait([end])
        if end.cancelled():
            return "the controller hung up"
        last = end.result()
        return last.extra or "it was closed" if last.type is WSMsgType.CLOSE else None

    def _publish(self, units: Sequence[UnitInfo]) -> None:
        """Make this the list of units: journal it, and tell the driver and the clients."""
        self._listing = Listing(self._listing.version + 1, list(units))
        own, *attached = units
        if attached != self._state.identity.units:
            try:
                self._state.save_units(attached)
            except Error as error:
                self._driver.fail(f"it could not write its journal: {error}")
        self._driver.set_units({unit.id: unit.capacity for unit in attached}, [own.id, SPILL])
        for changed in self._subscribers:
            changed.set()


async def _refuse(socket: web.WebSocketResponse, refusal: Error) -> web.WebSocketResponse:
    with suppress(ConnectionError):
        await socket.send_bytes(msgpack.encode(wire.ErrorInfo.of(refusal)))
    return socket


async def _until_dead(unit: UnitInfo) -> None:
    """Return once a unit's port refuses connections.

    This cuts short a killed unit's grace, during which clients would go on writing to its memory.
    """
    while True:
        try:
            reader, writer = await asyncio.open_connection(unit.host, unit.port)
            with closing(writer):
                await reader.read()
        except ConnectionRefusedError:
            return
        except OSError:
            pass
        await asyncio.sleep(_PROBE_INTERVAL)


async def refuse_units(request: web.Request) -> web.Response:
    raise ConfigError("only a queue with storage memory:// takes units")
