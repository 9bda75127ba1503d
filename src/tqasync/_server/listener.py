"""An HTTP server on which every route needs the token, unless it is named as public."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import AsyncIterator, Container, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from weakref import WeakSet

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.sockets import register_socket
from tqasync._server.tls import Certificate
from tqasync._settings import Settings
from tqasync.errors import ConfigError, Error, Unauthorized

logger = logging.getLogger("tqasync.server.listener")

_STRANGER_SECONDS = 60.0


def bind(settings: Settings, token: str) -> tuple[socket.socket, Address]:
    """A listening socket, and the address under which others reach it."""
    host, port, certificate = settings.host, settings.port, Certificate.load(settings)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another host or port"
        ) from None
    register_socket(sock)
    bound, port, *_ = sock.getsockname()
    if certificate is None and not ipaddress.ip_address(bound).is_loopback:
        logger.warning(
            "listening on %s without TLS, so the token and the rows cross the network in the "
            "clear: set tls_cert and tls_key, unless you trust this network",
            Address(bound, port, "").endpoint,
        )
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
    pin = certificate.fingerprint if certificate else None
    return sock, Address(settings.advertise_host or host, port, token, pin is not None, pin)


class _AuthDeadlines:
    """Connections that have yet to show the token. They may not keep a descriptor for long."""

    def __init__(self) -> None:
        self._timers: dict[web.RequestHandler, asyncio.TimerHandle] = {}

    def add(self, connection: web.RequestHandler) -> web.RequestHandler:
        loop = asyncio.get_running_loop()
        self._timers[connection] = loop.call_later(_STRANGER_SECONDS, self._expel, connection)
        return connection

    def admit(self, connection: web.RequestHandler) -> None:
        if timer := self._timers.pop(connection, None):
            timer.cancel()

    def forget(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _expel(self, connection: web.RequestHandler) -> None:
        del self._timers[connection]
        connection.force_close()


@asynccontextmanager
async def serving(
    sock: socket.socket,
    address: Address,
    routes: Iterable[web.RouteDef],
    settings: Settings,
    public: Container[str] = (),
) -> AsyncIterator[None]:
    loop, strangers = asyncio.get_running_loop(), _AuthDeadlines()
    certificate = Certificate.load(settings)
    transports: WeakSet[asyncio.Transport] = WeakSet()

    @web.middleware
    async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.transport:
            register_socket(request.transport)
            transports.add(request.transport)
        try:
            if address.admits(request.headers.get("Authorization", "")):
                strangers.admit(request.protocol)
            elif request.path not in public:
                raise Unauthorized("the token was refused: use the controller's whole address")
            return await handler(request)
        except Error as error:
            return web.Response(status=http.STATUSES.get(type(error), 500), text=str(error))
        except web.HTTPRequestEntityTooLarge:
            refusal = settings.limits.too_large("max_message_size", "a request is long", "split it")
            return web.Response(status=http.STATUSES[ConfigError], text=str(refusal))
        except (msgspec.DecodeError, ConnectionError) as error:
            return web.Response(status=400, text=f"the request is incomplete: {error}")

    app = web.Application(middlewares=[gate], client_max_size=settings.max_message_size)
    app.add_routes(routes)
    runner = web.AppRunner(
        app, access_log=None, shutdown_timeout=0.5, read_bufsize=http.BUFFER_SIZE
    )
    await runner.setup()
    connect = runner.server
    assert connect is not None
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_abort, transports)
        stack.push_async_callback(runner.cleanup)
        stack.callback(strangers.forget)
        server = await loop.create_server(
            lambda: strangers.add(connect()),
            sock=sock,
            backlog=socket.SOMAXCONN,
            ssl=certificate.context if certificate else None,
        )
        stack.callback(server.close)
        try:
            yield
        finally:
            # A server that closes leaks the sockets that it has accepted and not yet wrapped.
            loop.remove_reader(sock.fileno())
            await asyncio.sleep(0)


async def _abort(transports: Iterable[asyncio.Transport]) -> None:
    """A transport stays open until its peer has read everything, which a stopped one never does."""
    for transport in list(transports):
        with suppress(AttributeError):  # from one that has closed
            transport.abort()
    await asyncio.sleep(0)
