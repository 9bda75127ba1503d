"""The control socket: greets a client, then hands its messages to the core."""

import logging
import re
from contextlib import suppress

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web
from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._controller.driver import ControllerDriver
from tqasync._limits import Limits
from tqasync._net.channel import largest_frame
from tqasync.errors import ConfigError, Disconnected, Error

logger = logging.getLogger("tqasync.server.control")

# A session's id starts the names of its blobs, which backends make paths and key patterns of.
_SESSION = re.compile("[A-Za-z0-9]{1,63}")


def control_route(core: ControllerDriver, welcome: wire.Welcome) -> web.RouteDef:
    async def handle(request: web.Request) -> web.WebSocketResponse:
        largest = largest_frame(welcome.limits)
        socket = web.WebSocketResponse(max_msg_size=largest, compress=False, timeout=0.5)
        await socket.prepare(request)
        with suppress(ConnectionError):
            try:
                await converse(socket)
            except msgspec.DecodeError as error:
                logger.warning("closed a connection from %s: %s", request.remote, error)
                await socket.close(code=WSCloseCode.UNSUPPORTED_DATA)  # so that it is not resent
        return socket

    async def converse(socket: web.WebSocketResponse) -> None:
        first = await socket.receive()
        if first.type is not WSMsgType.BINARY:
            return
        hello = wire.decode_as(wire.Hello, first.data)
        if refusal := _objection(core, hello, welcome.limits):
            await socket.send_bytes(msgpack.encode(wire.Refusal(wire.ErrorInfo.of(refusal))))
        else:
            await core.serve(hello, welcome, socket)

    return web.get("/control", handle)


def _objection(core: ControllerDriver, hello: wire.Hello, limits: Limits) -> Error | None:
    if hello.version != wire.VERSION:
        return ConfigError(
            f"the controller speaks protocol {wire.VERSION} and this client {hello.version}: "
            "install the same release of tqasync for both"
        )
    if not _SESSION.fullmatch(hello.session):
        return ConfigError("a greeting is malformed: a session's id is letters and digits")
    if not hello.resume and core.clients >= limits.max_connections:
        return limits.too_many(
            "max_connections", "too many clients are connected", "close queues no longer used"
        )
    if core.stopped.done():
        return Disconnected(f"the controller has stopped: {core.stopped.result()}")
    if hello.resume and not core.knows(hello.session):
        core.tidy_after(hello.session)
        return Disconnected(
            "the connection was down for longer than the controller's `grace`, and this "
            "client's rows were given back; connect again"
        )
    return None
