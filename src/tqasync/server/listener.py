"""An HTTP server on which every route needs the token."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tqasync import http
from tqasync.address import Address
from tqasync.errors import ConfigError, Error, Unauthorized
from tqasync.settings import Settings
from tqasync.sockets import guard


def bind(settings: Settings, token: str) -> tuple[socket.socket, Address]:
    """A listening socket, and the address under which others reach it."""
    host, port = settings.host, settings.port
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another host or port"
        ) from None
    guard(sock)
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
    return sock, Address(settings.advertise_host or host, sock.getsockname()[1], token)


@asynccontextmanager
async def serving(
    sock: socket.socket, address: Address, routes: Iterable[web.RouteDef]
) -> AsyncIterator[None]:
    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.transport:
            guard(request.transport)
        try:
            if not address.admits(request.headers.get("Authorization", "")):
                raise Unauthorized("the token was refused: use the controller's whole address")
            return await handler(request)
        except Error as error:
            return web.Response(status=http.STATUSES.get(type(error), 500), text=str(error))
        except (msgspec.DecodeError, ConnectionError) as error:
            return web.Response(status=400, text=f"the request is incomplete: {error}")

    app = web.Application(middlewares=[gate])
    app.add_routes(routes)
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=0.5, read_bufsize=http.BUFFER_SIZE
    )
    await runner.setup()
    try:
        await web.SockSite(runner, sock, backlog=socket.SOMAXCONN).start()
        yield
    finally:
        # Asyncio leaks a socket that it has accepted, and not yet wrapped, when its server closes.
        asyncio.get_running_loop().remove_reader(sock.fileno())
        await asyncio.sleep(0)
        await runner.cleanup()
