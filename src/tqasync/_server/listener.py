"""The HTTP server of a controller or a unit: binding, TLS, and the check of the token."""

import asyncio
import hashlib
import ipaddress
import logging
import re
import socket
import ssl
from collections.abc import AsyncIterator, Container, Iterable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from weakref import WeakSet

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.silence import PEER_WATCHES, PeerWatches, watch_peer
from tqasync._net.sockets import register_socket
from tqasync._settings import Settings
from tqasync.errors import ConfigError, Error, Unauthorized

logger = logging.getLogger("tqasync.server.listener")

_AUTH_TIMEOUT = 60.0
_SHUTDOWN_SECONDS = 0.5  # in which a request may finish

_PEM = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)


def _load_certificate(settings: Settings) -> tuple[ssl.SSLContext | None, str | None]:
    """The context with which to serve TLS, and the certificate's SHA-256. Without TLS, Nones."""
    cert, key = settings.tls_cert, settings.tls_key
    if cert is None:
        if key is not None:
            raise ConfigError("tls_key needs its certificate: set tls_cert too")
        return None, None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(cert, key, password="")  # or OpenSSL would ask the terminal
        leaf, *_ = _PEM.findall(cert.read_text(errors="replace"))
        return context, hashlib.sha256(ssl.PEM_cert_to_DER_cert(leaf)).hexdigest()
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"cannot use tls_cert={cert} with tls_key={key} ({error}): give a certificate "
            "and its key as PEM files, the key without a password"
        ) from None


def bind(settings: Settings, token: str) -> tuple[socket.socket, Address]:
    """A listening socket, and the address under which others reach it."""
    host, port = settings.host, settings.port
    tls, fingerprint = _load_certificate(settings)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        sock = socket.create_server(
            (host, port),
            family=family,
            backlog=socket.SOMAXCONN,
            dualstack_ipv6=family == socket.AF_INET6 and socket.has_dualstack_ipv6(),
        )
    except OSError as error:
        raise ConfigError(
            f"cannot listen on {host}:{port} ({error.strerror}): choose another host or port"
        ) from None
    register_socket(sock)
    bound, port, *_ = sock.getsockname()
    if tls is None and not ipaddress.ip_address(bound).is_loopback:
        logger.warning(
            "listening on %s without TLS, so the token and the rows cross the network in the "
            "clear: set tls_cert and tls_key (--tls-cert and --tls-key), unless you trust this "
            "network",
            Address(bound, port, "").endpoint,
        )
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_unspecified:
            host = socket.gethostname()
    return sock, Address(settings.advertise_host or host, port, token, tls is not None, fingerprint)


class _AuthDeadlines:
    """Closes connections that do not show the token in time, so that they free a descriptor."""

    def __init__(self) -> None:
        self._timers: dict[web.RequestHandler, asyncio.TimerHandle] = {}

    def add(self, connection: web.RequestHandler) -> web.RequestHandler:
        loop = asyncio.get_running_loop()
        self._timers[connection] = loop.call_later(_AUTH_TIMEOUT, self._expire, connection)
        return connection

    def cancel(self, connection: web.RequestHandler) -> None:
        if timer := self._timers.pop(connection, None):
            timer.cancel()

    def cancel_all(self) -> None:
        while self._timers:
            self._timers.popitem()[1].cancel()

    def _expire(self, connection: web.RequestHandler) -> None:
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
    """Serve the routes on `sock` for the block's duration. All but `public` need the token."""
    loop, deadlines = asyncio.get_running_loop(), _AuthDeadlines()
    (tls, _), limits = _load_certificate(settings), settings.limits
    transports: WeakSet[asyncio.Transport] = WeakSet()
    handlers: WeakSet[asyncio.Task[None]] = WeakSet()

    @web.middleware
    async def authenticate(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.transport:
            register_socket(request.transport)
            watch_peer(request)
            transports.add(request.transport)
        if task := asyncio.current_task():
            handlers.add(task)
        try:
            if address.authorizes(request.headers.get("Authorization", "")):
                deadlines.cancel(request.protocol)
            elif request.path not in public:
                raise Unauthorized("the token was refused: use the controller's whole address")
            return await handler(request)
        except Error as error:
            return web.Response(status=http.STATUSES.get(type(error), 500), text=str(error))
        except web.HTTPRequestEntityTooLarge:
            refusal = limits.too_large("max_message_size", "a request is long", "split it")
            return web.Response(status=http.STATUSES[ConfigError], text=str(refusal))
        except (msgspec.DecodeError, ConnectionError) as error:
            return web.Response(status=400, text=f"the request is incomplete: {error}")

    app = web.Application(middlewares=[authenticate], client_max_size=limits.max_message_size)
    app[PEER_WATCHES] = PeerWatches()
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, read_bufsize=http.BUFFER_SIZE)
    await runner.setup()
    make_handler = runner.server
    assert make_handler is not None
    async with AsyncExitStack() as stack:
        stack.push_async_callback(_abort, transports)
        stack.push_async_callback(_shut_down, runner, handlers)
        stack.callback(deadlines.cancel_all)
        server = await loop.create_server(
            lambda: deadlines.add(make_handler()), sock=sock, backlog=socket.SOMAXCONN, ssl=tls
        )
        stack.callback(server.close)
        try:
            yield
        finally:
            # A server that closes leaks the sockets that it has accepted and not yet wrapped.
            loop.remove_reader(sock.fileno())
            await asyncio.sleep(0)


async def _shut_down(runner: web.AppRunner, handlers: Iterable[asyncio.Task[None]]) -> None:
    """Stop a server, and cancel the handlers that do not finish soon.

    aiohttp's `shutdown_timeout` fails a handler that ends in the iteration in which it runs out.
    """

    def cancel_handlers() -> None:
        for task in list(handlers):
            task.cancel()

    timer = asyncio.get_running_loop().call_later(_SHUTDOWN_SECONDS, cancel_handlers)
    try:
        await runner.cleanup()
    finally:
        timer.cancel()


async def _abort(transports: Iterable[asyncio.Transport]) -> None:
    """Abort the transports. A plain close waits for the peer to read, which a stopped one won't."""
    for transport in list(transports):
        with suppress(AttributeError):  # from one that has closed
            transport.abort()
    await asyncio.sleep(0)
