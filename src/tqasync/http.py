"""How tqasync's processes call one another over HTTP."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp

from tqasync import errors
from tqasync.address import Address
from tqasync.sockets import guard

BUFFER_SIZE = 4 << 20

STATUSES: dict[type[errors.Error], int] = {
    errors.ConfigError: 400,
    errors.Unauthorized: 401,
    errors.DataLost: 410,
    errors.Disconnected: 503,
    errors.Full: 507,
}


def open_session(connect_timeout: float) -> aiohttp.ClientSession:
    """A session whose requests may take as long as their bytes need."""

    def make_socket(info: tuple[Any, ...]) -> socket.socket:
        sock = socket.socket(*info[:3])
        guard(sock)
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
    with failures_named(address):
        async with session.post(address.url(path), data=body, headers=address.headers) as response:
            if not response.ok:
                kinds = {status: kind for kind, status in STATUSES.items()}
                raise kinds.get(response.status, errors.Disconnected)(await response.text())
            yield response


@contextmanager
def failures_named(address: Address) -> Iterator[None]:
    try:
        yield
    except errors.Error:
        raise
    except (aiohttp.ClientError, OSError) as error:
        raise errors.Disconnected(
            f"the storage unit at {address.endpoint} cannot be reached "
            f"({type(error).__name__}): check that it runs, and its --advertise-host"
        ) from None
