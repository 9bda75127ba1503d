"""The control socket: greets a client, then hands its messages to the core."""

import logging
from contextlib import suppress

import msgspec
from aiohttp import WSCloseCode, WSMsgType, web
from msgspec import msgpack

from tqasync import wire
from tqasync.controller.core import Core
from tqasync.errors import ConfigError, Disconnected, Error

logger = logging.getLogger(__name__)


def control_route(core: Core, welcome: wire.Welcome) -> web.RouteDef:
    async def handle(request: web.Request) -> web.WebSocketResponse:
        socket = web.WebSocketResponse(max_msg_size=0, compress=False, timeout=0.5)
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
        hello = msgpack.decode(first.data, type=wire.Hello)
        if refusal := _objection(core, hello):
            await socket.send_bytes(msgpack.encode(wire.Refusal(wire.Failure.of(refusal))))
        else:
            await socket.send_bytes(msgpack.encode(welcome))
            await core.serve(hello, socket)

    return web.get("/control", handle)


def _objection(core: Core, hello: wire.Hello) -> Error | None:
    if hello.version != wire.VERSION:
        return ConfigError(
            f"the controller speaks protocol {wire.VERSION} and this client {hello.version}: "
            "install the same release of tqasync for both"
        )
    if core.stopped.done():
        return Disconnected(f"the controller has stopped: {core.stopped.result()}")
    if hello.resume and not core.knows(hello.session):
        return Disconnected(
            "the connection was down for longer than the controller's `grace`, and this "
            "client's rows were given back; connect again"
        )
    return None
