"""The control WebSocket: checks a client's `Hello`, then hands the socket to the driver."""

import logging
import re
from contextlib import suppress

from aiohttp import WSCloseCode, web
from msgspec import DecodeError, msgpack

from tqasync import _wire as wire
from tqasync._controller.driver import ControllerDriver
from tqasync._limits import Limits
from tqasync._net.channel import max_frame_size
from tqasync._net.frames import FrameSocket
from tqasync._net.silence import PeerWatch, watch_peer
from tqasync._settings import Settings
from tqasync.errors import ConfigError, Disconnected, Error

logger = logging.getLogger("tqasync.server.control")

# A session's id starts the names of its blobs, which backends make paths and key patterns of.
_SESSION_ID = re.compile("[A-Za-z0-9]{1,63}")


def control_route(
    driver: ControllerDriver, welcome: wire.Welcome, settings: Settings
) -> web.RouteDef:
    max_size = max_frame_size(welcome.limits)

    async def handle(request: web.Request) -> web.WebSocketResponse:
        websocket = web.WebSocketResponse(max_msg_size=max_size, compress=False, timeout=0.5)
        await websocket.prepare(request)
        with suppress(ConnectionError):
            try:
                await serve(
                    FrameSocket(websocket, request.transport, max_size), watch_peer(request)
                )
            except DecodeError as error:
                logger.warning("closed a connection from %s: %s", request.remote, error)
                await websocket.close(code=WSCloseCode.UNSUPPORTED_DATA)  # so that it is not resent
        return websocket

    async def serve(socket: FrameSocket, watch: PeerWatch) -> None:
        try:
            hello = wire.decode_as(wire.Hello, await socket.receive())
            if refusal := _check_hello(driver, hello, welcome.limits):
                socket.send(msgpack.encode(wire.Refusal(wire.ErrorInfo.of(refusal))))
            else:
                grace = settings.grace_policy(hello.process_id)
                await driver.serve(hello, welcome, socket, watch, grace)
        finally:
            socket.discard_frames()

    return web.get("/control", handle)


def _check_hello(driver: ControllerDriver, hello: wire.Hello, limits: Limits) -> Error | None:
    """The error with which to refuse this client, or None to accept it."""
    if hello.version != wire.VERSION:
        return ConfigError(
            f"the controller speaks protocol {wire.VERSION} and this client {hello.version}: "
            "install the same release of tqasync for both"
        )
    if not _SESSION_ID.fullmatch(hello.session):
        return ConfigError("a greeting is malformed: a session's id is letters and digits")
    if not hello.resume and driver.clients >= limits.max_connections:
        return limits.too_many(
            "max_connections", "too many clients are connected", "close queues no longer used"
        )
    if driver.stopped.done():
        return Disconnected(f"the controller has stopped: {driver.stopped.result()}")
    if hello.resume and not driver.knows(hello.session):
        driver.collect_orphans(hello.session)
        return Disconnected(
            "the connection was down for longer than the controller's `grace`, and this "
            "client's rows were given back; connect again"
        )
    return None
