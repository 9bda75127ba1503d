"""The HTTP client that tqasync's processes share: credentials, sessions and error codes."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import lru_cache
from typing import Any, TypedDict

import aiohttp
from msgspec import DecodeError

from tqasync import errors
from tqasync._net.address import Address
from tqasync._net.sockets import register_socket

BUFFER_SIZE = 4 << 20

STATUSES: dict[type[errors.Error], int] = {
    errors.ConfigError: 400,
    errors.Unauthorized: 401,
    errors.DataLost: 410,
    errors.Disconnected: 503,
    errors.Full: 507,
}

CERTIFICATE_ERRORS = (aiohttp.ServerFingerprintMismatch, aiohttp.ClientConnectorCertificateError)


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


def certificate_error(address: Address) -> errors.Unauthorized:
    return errors.Unauthorized(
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
                raise kinds.get(response.status, errors.Disconnected)(await response.text())
            yield response


@contextmanager
def translate_errors(address: Address) -> Iterator[None]:
    """Raise a failure to reach a unit as `Disconnected`, or a bad certificate as `Unauthorized`."""
    try:
        yield
    except errors.Error:
        raise
    except CERTIFICATE_ERRORS:
        raise certificate_error(address) from None
    except (aiohttp.ClientError, OSError, DecodeError) as error:
        raise errors.Disconnected(
            f"the storage unit at {address.endpoint} cannot be reached "
            f"({type(error).__name__}): check that it runs, and its --advertise-host"
        ) from None
