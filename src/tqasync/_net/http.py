"""The HTTP and WebSocket client that tqasync's processes share, and its errors."""

import asyncio
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeAlias, TypedDict

import aiohttp
from aiohttp import ClientWebSocketResponse as WebSocket
from aiohttp.connector import Connection
from msgspec import DecodeError

from tqasync._async.tasks import shielded
from tqasync._net.address import Address
from tqasync._net.outages import OutagePolicy, Unreachable
from tqasync._net.processes import has_exited
from tqasync._net.silence import PeerWatch, PeerWatches
from tqasync._net.sockets import register_socket
from tqasync.errors import ConfigError, DataLost, Disconnected, Error, Full, Unauthorized

BUFFER_SIZE = 4 << 20

STATUSES: dict[type[Error], int] = {
    ConfigError: 400,
    Unauthorized: 401,
    DataLost: 410,
    Disconnected: 503,
    Full: 507,
}

CERTIFICATE_ERRORS = (aiohttp.ServerFingerprintMismatch, aiohttp.ClientConnectorCertificateError)

Handshake: TypeAlias = Callable[[WebSocket], Awaitable[object]]
"""The first exchange on a new socket. An `Error` that it raises is final."""

_peer_watch: ContextVar[PeerWatch | None] = ContextVar("peer_watch", default=None)
"""The watch of the connection that this task's latest request used. aiohttp's errors name none."""

_transport: ContextVar[asyncio.Transport | None] = ContextVar("transport", default=None)
"""The transport of that connection, which aiohttp's WebSocket does not show."""


def current_transport() -> asyncio.Transport | None:
    """The transport of this task's latest request. A body's generator gets that of its own."""
    return _transport.get()


class Credentials(TypedDict):
    headers: dict[str, str]
    ssl: aiohttp.Fingerprint | bool


def credentials(address: Address) -> Credentials:
    """The arguments of every request. The token is sent only once the certificate has passed."""
    return Credentials(
        headers=address.headers, ssl=_pin(address.fingerprint) if address.fingerprint else True
    )


@lru_cache(maxsize=4096)
def _pin(fingerprint: str) -> aiohttp.Fingerprint:
    """One `Fingerprint` per certificate: aiohttp reuses a connection only for the same object."""
    return aiohttp.Fingerprint(bytes.fromhex(fingerprint))


def certificate_error(address: Address) -> Unauthorized:
    return Unauthorized(
        f"the certificate at {address.endpoint} is not one to trust, so the token was not sent: "
        "use the whole address of this run, which ends with the certificate's fingerprint"
    )


def _make_socket(info: tuple[Any, ...]) -> socket.socket:
    sock = socket.socket(*info[:3])
    register_socket(sock)
    return sock


class _WatchingConnector(aiohttp.TCPConnector):
    """Has each connection aborted if its peer's host falls silent."""

    def __init__(self) -> None:
        super().__init__(socket_factory=_make_socket)
        self._watches = PeerWatches()

    async def connect(self, *args: Any, **kwargs: Any) -> Connection:
        _peer_watch.set(None)
        connection = await super().connect(*args, **kwargs)
        _peer_watch.set(self._watches.watch(connection.transport))
        _transport.set(connection.transport)
        return connection


def open_session(connect_timeout: float) -> aiohttp.ClientSession:
    """A session whose requests may take as long as their bytes need, while the host answers."""
    return aiohttp.ClientSession(
        connector=_WatchingConnector(),
        timeout=aiohttp.ClientTimeout(sock_connect=connect_timeout),
        read_bufsize=BUFFER_SIZE,
    )


@asynccontextmanager
async def post(
    session: aiohttp.ClientSession,
    address: Address,
    path: str,
    body: Any = None,
    connect_within: float | None = None,
    length: int | None = None,
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Make a request, and turn its failures into tqasync's. aiohttp never resends a POST.

    `connect_within` can shorten the session's timeout for connecting. `length` is that of a
    streamed body, which spares both ends the copies of a chunked one.
    """
    timeout = session.timeout
    if connect_within and connect_within < (timeout.sock_connect or 0):
        timeout = aiohttp.ClientTimeout(sock_connect=connect_within)
    with translate_errors(address, timeout.sock_connect or 0):
        url, how = address.url(path), credentials(address)
        if length is not None:
            how["headers"] = how["headers"] | {"Content-Length": str(length)}
        async with session.post(url, data=body, timeout=timeout, **how) as response:
            if not response.ok:
                kinds = {status: kind for kind, status in STATUSES.items()}
                raise kinds.get(response.status, Disconnected)(await response.text())
            yield response


@contextmanager
def translate_errors(address: Address, connect_timeout: float = 0.0) -> Iterator[None]:
    """Raise a failure to reach a unit as `Unreachable`, or a bad certificate as `Unauthorized`."""
    try:
        yield
    except Error:
        raise
    except CERTIFICATE_ERRORS:
        raise certificate_error(address) from None
    except (aiohttp.ClientError, OSError, DecodeError) as error:
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            silent_for = connect_timeout
        else:
            silent_for = watch.silent_for if (watch := _peer_watch.get()) else 0.0
        raise Unreachable(
            f"the storage unit at {address.endpoint} cannot be reached "
            f"({type(error).__name__}): check that it runs, and its --advertise-host"
        ).after(silent_for) from None


def no_controller(address: Address, reason: str = "") -> Disconnected:
    return Disconnected(
        f"no controller answers at {address}{reason and f' ({reason})'}: "
        "check that it is running and that the address is its current one"
    )


def token_refused(address: Address) -> Unauthorized:
    return Unauthorized(
        f"the controller at {address} refused the token: use its whole address, "
        "as its Queue or the address file of this run has it"
    )


@dataclass
class Dialer:
    """Opens WebSockets to one controller."""

    session: aiohttp.ClientSession
    address: Address
    close_timeout: float
    """How long closing a socket waits for the controller's answer."""

    bad_request: str = ""
    """What it means if the controller answers HTTP 400, on a route that can."""

    transport: asyncio.Transport | None = field(default=None, init=False)
    """That of the latest socket."""

    _watch: PeerWatch = field(default_factory=PeerWatch, init=False)  # of that transport

    async def dial(
        self,
        path: str,
        timeout: float | None,
        handshake: Handshake | None = None,
        policy: OutagePolicy | None = None,
        warn: Callable[[float], object] | None = None,
    ) -> WebSocket:
        """Open a first socket. With a `policy`, retry unless the controller is known to be gone."""
        attempt = partial(self._open, path, handshake=handshake)
        try:
            try:
                return await attempt(timeout)
            except Unreachable as error:
                if policy is None or has_exited(policy.process):
                    raise
                return await policy.retry(attempt, error.silent_for, warn)
        except Unreachable as error:
            raise no_controller(self.address, str(error)) from None

    async def redial(
        self,
        path: str,
        policy: OutagePolicy,
        handshake: Handshake | None = None,
        warn: Callable[[float], object] | None = None,
    ) -> WebSocket:
        """Replace a failed socket. Once `policy` gives up, raise the last `Unreachable`."""
        attempt = partial(self._open, path, handshake=handshake)
        return await policy.retry(attempt, self._watch.silent_for, warn)

    async def _open(
        self, path: str, timeout: float | None, handshake: Handshake | None
    ) -> WebSocket:
        start = time.monotonic()
        try:
            async with asyncio.timeout(timeout):
                websocket = await self.session.ws_connect(
                    self.address.url(path),
                    **credentials(self.address),
                    max_msg_size=0,
                    timeout=aiohttp.ClientWSTimeout(ws_close=self.close_timeout),
                )
                self._watch, self.transport = _peer_watch.get() or PeerWatch(), _transport.get()
                try:
                    if handshake:
                        await handshake(websocket)
                except BaseException:
                    await shielded(websocket.close())
                    raise
        except Error:
            raise
        except aiohttp.WSServerHandshakeError as error:
            if error.status == STATUSES[Unauthorized]:
                raise token_refused(self.address) from None
            if error.status == STATUSES[ConfigError] and self.bad_request:
                raise ConfigError(self.bad_request) from None
            raise Unreachable(f"another server answered with HTTP {error.status}") from None
        except CERTIFICATE_ERRORS:
            raise certificate_error(self.address) from None
        except DecodeError:
            raise Unreachable("another server or release answered") from None
        except TimeoutError:
            waited = min(time.monotonic() - start, timeout or math.inf)
            raise Unreachable(f"silent for {waited:.3g} s").after(waited) from None
        except (aiohttp.ClientError, OSError, aiohttp.WSMessageTypeError) as error:
            number = (error.errno or 0) if isinstance(error, OSError) else 0
            reason = os.strerror(number) if number > 0 else type(error).__name__
            raise Unreachable(reason) from None
        return websocket
