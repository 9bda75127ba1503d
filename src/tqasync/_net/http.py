"""The HTTP and WebSocket client that tqasync's processes share, and its errors."""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeAlias, TypedDict

import aiohttp
from aiohttp import ClientWebSocketResponse as WebSocket
from msgspec import DecodeError

from tqasync._async.tasks import exponential_backoff, retry, shielded
from tqasync._net.address import Address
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


def open_session(connect_timeout: float) -> aiohttp.ClientSession:
    """A session whose requests may take as long as their bytes need."""

    def make_socket(info: tuple[Any, ...]) -> socket.socket:
        sock = socket.socket(*info[:3])
        register_socket(sock)
        return sock

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=make_socket),
        timeout=aiohttp.ClientTimeout(sock_connect=connect_timeout),
        read_bufsize=BUFFER_SIZE,
    )


@asynccontextmanager
async def post(
    session: aiohttp.ClientSession, address: Address, path: str, body: Any = None
) -> AsyncIterator[aiohttp.ClientResponse]:
    """Make a request, and turn its failures into tqasync's. aiohttp never resends a POST."""
    with translate_errors(address):
        async with session.post(address.url(path), data=body, **credentials(address)) as response:
            if not response.ok:
                kinds = {status: kind for kind, status in STATUSES.items()}
                raise kinds.get(response.status, Disconnected)(await response.text())
            yield response


@contextmanager
def translate_errors(address: Address) -> Iterator[None]:
    """Raise a failure to reach a unit as `Disconnected`, or a bad certificate as `Unauthorized`."""
    try:
        yield
    except Error:
        raise
    except CERTIFICATE_ERRORS:
        raise certificate_error(address) from None
    except (aiohttp.ClientError, OSError, DecodeError) as error:
        raise Disconnected(
            f"the storage unit at {address.endpoint} cannot be reached "
            f"({type(error).__name__}): check that it runs, and its --advertise-host"
        ) from None


class _Unreachable(Disconnected):
    """A dial failed in a way that a retry may cure."""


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


@dataclass(frozen=True)
class Dialer:
    """Opens WebSockets to one controller."""

    session: aiohttp.ClientSession
    address: Address
    close_timeout: float
    """How long closing a socket waits for the controller's answer."""

    bad_request: str = ""
    """What it means if the controller answers HTTP 400, on a route that can."""

    async def dial(
        self, path: str, timeout: float | None, handshake: Handshake | None = None
    ) -> WebSocket:
        """Open a socket, in one attempt."""
        try:
            return await self._open(path, timeout, handshake)
        except _Unreachable as error:
            raise no_controller(self.address, str(error)) from None

    async def redial(
        self,
        path: str,
        seconds: float,
        handshake: Handshake | None = None,
        warn: Callable[[Exception], object] | None = None,
    ) -> WebSocket:
        """Open a socket, retrying for `seconds`. Then raise `Disconnected`, with the last cause."""
        deadline = time.monotonic() + seconds
        return await retry(
            lambda: self._open(path, max(deadline - time.monotonic(), 1), handshake),
            exponential_backoff(deadline=deadline),
            on=_Unreachable,
            warn=warn,
        )

    async def _open(
        self, path: str, timeout: float | None, handshake: Handshake | None
    ) -> WebSocket:
        try:
            async with asyncio.timeout(timeout):
                websocket = await self.session.ws_connect(
                    self.address.url(path),
                    **credentials(self.address),
                    max_msg_size=0,
                    timeout=aiohttp.ClientWSTimeout(ws_close=self.close_timeout),
                )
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
            raise _Unreachable(f"another server answered with HTTP {error.status}") from None
        except CERTIFICATE_ERRORS:
            raise certificate_error(self.address) from None
        except DecodeError:
            raise _Unreachable("another server or release answered") from None
        except TimeoutError:
            raise _Unreachable(f"silent for {timeout:.3g} s" if timeout else "silent") from None
        except (aiohttp.ClientError, OSError, aiohttp.WSMessageTypeError) as error:
            number = (error.errno or 0) if isinstance(error, OSError) else 0
            reason = os.strerror(number) if number > 0 else type(error).__name__
            raise _Unreachable(reason) from None
        return websocket
