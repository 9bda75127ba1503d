"""Attaches storage units to a queue: the controller's registry, and each unit's socket to it."""

import asyncio
import logging
from contextlib import closing, suppress
from functools import partial
from typing import Any

from aiohttp import ClientSession, ClientWebSocketResponse, WSMessageTypeError, WSMsgType, web
from msgspec import DecodeError, msgpack

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._hosting import HostContext, UnitInfo
from tqasync._net.address import Address
from tqasync._net.channel import Channel
from tqasync._net.http import Dialer, open_session
from tqasync._net.outages import OutagePolicy
from tqasync._net.silence import watch_peer
from tqasync._net.sockets import ResetDetector
from tqasync._settings import Settings
from tqasync.backends.memory._protocol import Listing
from tqasync.backends.memory._remote_link import RemoteLink
from tqasync.backends.memory._unit_server import UnitServer
from tqasync.errors import ConfigError, Disconnected, Error

logger = logging.getLogger("tqasync.server.registry")

_ATTACH_REPLY = msgpack.Decoder(wire.ErrorInfo | OutagePolicy)
"""A refusal, or how long the controller suggests that the unit reconnects."""

_REACH_TIMEOUT = 5
_PROBE_INTERVAL = 0.1
_MAX_CLOSE_REASON = 123  # what a WebSocket's last frame holds


class UnitRegistry:
    """The `Host` for `memory://`: serves the controller's own unit, and tracks the attached ones.

    It pushes each change of the list to every client. A unit whose socket is cut has the
    controller's grace to reconnect.
    """

    def __init__(self, context: HostContext) -> None:
        self._context = context
        self._settings = context.settings
        self._stopped = context.stopped
        self._own = UnitServer(context.address, context.settings)
        context.start_collecting(self._own.info.id, self._own)
        self._session = open_session(context.settings.connect_timeout)
        self._attached: dict[str, web.WebSocketResponse | None] = {}  # each unit's latest socket
        self._listing = Listing(context.run << 32, [])  # newer than any of the last run
        self._subscribers: set[asyncio.Event] = set()
        self._tasks = TaskSet()
        for unit in context.last_units:  # they are listed before they have reconnected
            context.start_collecting(unit.id, self._link_to(unit))
            self._attached[unit.id] = None
        self._publish([self._own.info, *context.last_units])

    def start(self) -> None:
        """Drop each of the last run's units that is not back within the restart timeout."""
        for unit in self._context.last_units:
            self._tasks.start(self._await_return(unit))

    async def _await_return(self, unit: UnitInfo) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(self._settings.restart_timeout):
                await _until_dead(unit)
        if unit.id in self._attached and self._attached[unit.id] is None:
            await self._drop(unit, "it did not return to the restarted controller")

    def routes(self) -> list[web.RouteDef]:
        return [
            *self._own.routes(),
            web.post("/units", self._get_listing),
            web.get("/units", self._push_listings),
            web.get("/attach", self._attach),
        ]

    def serve_in_band(self, session: str, channel: Channel[Any]) -> None:
        self._own.serve_in_band(session, channel)

    async def stop(self) -> None:
        """Close every socket, which stops the units."""
        self._own.stop()
        await self._tasks.cancel()

    async def aclose(self) -> None:
        async with self._session:
            await self.stop()

    def _link_to(self, unit: UnitInfo) -> RemoteLink:
        address = unit.address(self._context.address.token)
        return RemoteLink(self._session, address, "", self._settings.grace_policy())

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
        refusal: Error | None = None
        if "resume" not in request.query:
            if not (refusal := await self._check_unit(unit)):
                self._context.start_collecting(unit.id, self._link_to(unit))
                self._publish([*self._listing.units, unit])
        elif unit.id not in self._attached or self._stopped.done():
            refusal = Disconnected("the unit was cut off for longer than the controller's `grace`")
        if refusal:
            return await _refuse(socket, refusal)
        await self._serve_unit(unit, socket, request)
        return socket

    async def _check_unit(self, unit: UnitInfo) -> Error | None:
        """The error with which to refuse a new unit, or None to accept it."""
        if unit.version != wire.VERSION:
            return ConfigError("install the same release of tqasync for the unit as the controller")
        if self._own.info.fingerprint and not unit.fingerprint:
            return ConfigError("this queue uses TLS, so its units must: give tls_cert and tls_key")
        with suppress(Error, TimeoutError):
            async with asyncio.timeout(_REACH_TIMEOUT):
                if await self._link_to(unit).describe() == unit:
                    if any(other.id == unit.id for other in self._listing.units):
                        return ConfigError(f"unit {unit.id} is attached already")
                    stopped = self._stopped.done()
                    return Disconnected("the controller has stopped") if stopped else None
        return ConfigError(
            f"the controller cannot reach this unit at {unit.address('').endpoint}: give --host "
            "and --advertise-host an address that every host of the queue can reach"
        )

    async def _serve_unit(
        self, unit: UnitInfo, socket: web.WebSocketResponse, request: web.Request
    ) -> None:
        """Keep a unit listed until it leaves, dies, or stays cut off beyond the grace."""
        self._attached[unit.id], reason = socket, None
        watch, detector = watch_peer(request), ResetDetector(request.transport)
        watch.on_change = partial(self._note_silence, unit, socket)
        self._note_silence(unit, socket, 0)
        try:
            with suppress(ConnectionError):
                await socket.send_bytes(msgpack.encode(self._context.reconnect_policy))
            reason = await self._until_closed(socket)
            if reason is None and not self._stopped.done():
                grace = self._settings.grace_policy().limit(watch.silent_for)
                # A network that resets connections refuses new ones too, which then proves nothing.
                end = asyncio.sleep(grace) if detector.was_reset else _until_dead(unit)
                waiting = self._tasks.start(end)
                await asyncio.wait([waiting], timeout=grace)
                waiting.cancel()
        finally:
            if self._attached.get(unit.id) is socket:
                await self._drop(unit, reason or "it died, or lost its connection")
        if self._stopped.done():
            why = self._stopped.result().encode("ascii", "replace")
            await socket.close(message=why[:_MAX_CLOSE_REASON])

    def _note_silence(self, unit: UnitInfo, socket: web.WebSocketResponse, seconds: float) -> None:
        if self._attached.get(unit.id) is socket:
            self._context.note_silence(unit.id, seconds)

    async def _drop(self, unit: UnitInfo, reason: str) -> None:
        del self._attached[unit.id]
        self._publish([other for other in self._listing.units if other.id != unit.id])
        if not self._stopped.done():
            logger.warning(
                "storage unit %s at %s has left, as %s; any rows that it held are lost",
                *(unit.id, unit.address("").endpoint, reason),
            )
        await self._context.stop_collecting(unit.id)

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

    def _publish(self, units: list[UnitInfo]) -> None:
        """Make this the list of units, and tell the controller and the clients."""
        self._listing = Listing(self._listing.version + 1, units)
        self._context.set_units(units)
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


class UnitAttachment:
    """A unit's socket to the registry of its controller, which is redialled when it is cut."""

    websocket: ClientWebSocketResponse
    unit: UnitInfo
    ended: asyncio.Task[str | None]
    """Done once the controller is gone: the reason that it gave, or None if it died or was cut."""

    def __init__(self, session: ClientSession, controller: Address, settings: Settings) -> None:
        no_units = f"the queue at {controller} takes no units: its storage is not memory://"
        self._dialer = Dialer(session, controller, settings.connect_timeout, bad_request=no_units)
        self._settings = settings
        self._tasks = TaskSet()
        self._leaving = False
        self.close_reason = "it was closed"
        """What the controller is told when this unit leaves."""

    async def dial(self) -> None:
        self.websocket = await self._dialer.dial("/attach", self._settings.connect_timeout)

    async def attach(self, unit: UnitInfo) -> None:
        """Join the queue with a unit that is serving already."""
        self.unit = unit
        try:
            suggested = await self._handshake(self.websocket)
        except WSMessageTypeError:
            raise Disconnected(f"the controller at {self._dialer.address} has stopped") from None
        policy = self._settings.reconnect_policy(suggested)
        self.ended = self._tasks.start(self._stay_attached(policy))

    async def aclose(self) -> None:
        self._leaving = True
        try:
            await self.websocket.close(message=self.close_reason.encode())
        finally:
            await self._tasks.cancel()

    async def _handshake(self, websocket: ClientWebSocketResponse) -> OutagePolicy:
        """Send the unit's info. Return the controller's suggested policy, or raise its refusal."""
        self.websocket = websocket
        with suppress(ConnectionError):  # the answer will say so
            await websocket.send_bytes(msgpack.encode(self.unit))
        reply: wire.ErrorInfo | OutagePolicy = _ATTACH_REPLY.decode(await websocket.receive_bytes())
        if isinstance(reply, wire.ErrorInfo):
            raise reply.error()
        return reply

    async def _stay_attached(self, policy: OutagePolicy) -> str | None:
        while (last := await self.websocket.receive()).type is not WSMsgType.CLOSE:
            if self._leaving:
                return None
            await self.websocket.close()
            try:
                await self._dialer.redial("/attach?resume=1", policy, self._handshake)
            except Error:
                return None
        return last.extra or "it gave no reason"
