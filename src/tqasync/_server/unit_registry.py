"""The controller's list of storage units. A unit whose socket is cut has a grace to return."""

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
from tqasync.backends.memory._spill import SPILL
from tqasync.errors import ConfigError, Disconnected, Error

logger = logging.getLogger("tqasync.server.registry")

_REACH_SECONDS = 5
_KNOCK_PAUSE = 0.1
_LONGEST_FAREWELL = 123  # what a WebSocket's last frame holds


class UnitRegistry:
    def __init__(
        self,
        own: UnitInfo,
        core: ControllerDriver,
        collectors: BlobCollectors,
        session: ClientSession,
        token: str,
        grace: float,
        state: StateDir,
    ) -> None:
        self._session = session
        self._grace = grace
        self._attached: dict[str, web.WebSocketResponse | None] = {}  # each unit's latest socket
        self._core = core
        self._collectors = collectors
        self._token = token
        self._state = state
        self._patience: float | None = None
        self._listing = Listing(state.identity.run << 32, [own])  # newer than any of the last run
        self._followers: set[asyncio.Event] = set()
        self._sockets = TaskSet()

    @property
    def units(self) -> list[UnitInfo]:
        return self._listing.units

    def recall(self) -> None:
        """List the last run's units."""
        for unit in self._state.identity.units:
            self._collectors.add(unit.id, RemoteLink(self._session, unit.address(self._token), ""))
            self._attached[unit.id] = None
        self._publish([*self._listing.units, *self._state.identity.units])

    def expect(self, restart_timeout: float | None) -> None:
        """They keep their rows if they are back within so many seconds. This may write state."""
        self._patience = restart_timeout
        for unit in self._state.identity.units:
            self._sockets.start(self._await_return(unit))

    async def _await_return(self, unit: UnitInfo) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._patience):
                await _until_dead(unit)
        if unit.id in self._attached and self._attached[unit.id] is None:
            await self._drop(unit, "it did not return to the restarted controller")

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/units", self._show),
            web.get("/units", self._follow),
            web.get("/attach", self._attach),
        ]

    async def aclose(self) -> None:
        """Hang up, which stops the units."""
        await self._sockets.cancel()

    async def _show(self, request: web.Request) -> web.Response:
        return web.Response(body=msgpack.encode(self._listing))

    async def _follow(self, request: web.Request) -> web.WebSocketResponse:
        socket, changed = web.WebSocketResponse(compress=False, timeout=0), asyncio.Event()
        await socket.prepare(request)

        async def tell() -> None:
            with suppress(ConnectionError):
                while True:
                    changed.clear()
                    await socket.send_bytes(msgpack.encode(self._listing))
                    await changed.wait()

        self._followers.add(changed)
        telling = self._sockets.start(tell())
        try:
            await self._until_closed(socket)
        finally:
            self._followers.remove(changed)
            telling.cancel()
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
            if not (refusal := await self._objection(unit, link, address)):
                self._collectors.add(unit.id, link)
                self._publish([*self._listing.units, unit])
        elif unit.id not in self._attached or self._core.stopped.done():
            refusal = Disconnected("the unit was cut off for longer than the controller's `grace`")
        if refusal:
            return await _refuse(socket, refusal)
        await self._keep(unit, socket)
        return socket

    async def _objection(self, unit: UnitInfo, link: RemoteLink, address: Address) -> Error | None:
        if unit.version != wire.VERSION:
            return ConfigError("install the same release of tqasync for the unit as the controller")
        if self._listing.units[0].fingerprint and not unit.fingerprint:
            return ConfigError("this queue uses TLS, so its units must: give tls_cert and tls_key")
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_REACH_SECONDS):
                if await link.describe() == unit:
                    if any(it.id == unit.id for it in self._listing.units):
                        return ConfigError(f"unit {unit.id} is attached already")
                    stopped = self._core.stopped.done()
                    return Disconnected("the controller has stopped") if stopped else None
        return ConfigError(
            f"the controller cannot reach this unit at {address.endpoint}: give --host and "
            "--advertise-host an address that every host of the queue can reach"
        )

    async def _keep(self, unit: UnitInfo, socket: web.WebSocketResponse) -> None:
        self._attached[unit.id], reason = socket, None
        try:
            with suppress(ConnectionError):
                await socket.send_bytes(msgpack.encode(self._patience))
            reason = await self._until_closed(socket)
            if reason is None and not self._core.stopped.done():
                dead = self._sockets.start(_until_dead(unit))
                await asyncio.wait([dead], timeout=self._grace)
                dead.cancel()
        finally:
            if self._attached.get(unit.id) is socket:
                await self._drop(unit, reason or "it died, or lost its connection")
        if self._core.stopped.done():
            why = self._core.stopped.result().encode("ascii", "replace")
            await socket.close(message=why[:_LONGEST_FAREWELL])

    async def _drop(self, unit: UnitInfo, reason: str) -> None:
        del self._attached[unit.id]
        self._publish([it for it in self._listing.units if it.id != unit.id])
        if not self._core.stopped.done():
            logger.warning(
                "storage unit %s at %s has left, as %s; any rows that it held are lost",
                *(unit.id, unit.address("").endpoint, reason),
            )
        await self._collectors.forget(unit.id)

    async def _until_closed(self, socket: web.WebSocketResponse) -> str | None:
        """The other end says nothing more, so whatever comes is the end: its reason, or a cut."""
        end = self._sockets.start(socket.receive())
        await asyncio.wait([end])
        if end.cancelled():
            return "the controller hung up"
        last = end.result()
        return last.extra or "it was closed" if last.type is WSMsgType.CLOSE else None

    def _publish(self, units: Sequence[UnitInfo]) -> None:
        self._listing = Listing(self._listing.version + 1, list(units))
        own, *attached = units
        if attached != self._state.identity.units:
            try:
                self._state.remember(attached)
            except Error as error:
                self._core.fail(f"it could not write its journal: {error}")
        self._core.set_units({unit.id: unit.capacity for unit in attached}, [own.id, SPILL])
        for changed in self._followers:
            changed.set()


async def _refuse(socket: web.WebSocketResponse, refusal: Error) -> web.WebSocketResponse:
    with suppress(ConnectionError):
        await socket.send_bytes(msgpack.encode(wire.ErrorInfo.of(refusal)))
    return socket


async def _until_dead(unit: UnitInfo) -> None:
    """Ends a killed unit's grace, during which clients would go on writing to its memory."""
    while True:
        try:
            reader, writer = await asyncio.open_connection(unit.host, unit.port)
            with closing(writer):
                await reader.read()
        except ConnectionRefusedError:
            return
        except OSError:
            pass
        await asyncio.sleep(_KNOCK_PAUSE)


async def no_units(request: web.Request) -> web.Response:
    raise ConfigError("only a queue with storage memory:// takes units")
