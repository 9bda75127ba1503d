"""The messages between a storage unit and its clients.

On its host, over a Unix socket: the client sends a `GREETING` and gets the arena's descriptor.
Then each `REQUEST` gets a `REPLY`, except that `Op.LOCATE` sends and gets a run of `ADDRESS`es.
From elsewhere: a `SmallPut` or a `SmallGet` on a WebSocket that stays open, and anything larger
over HTTP. A body, like the answer to a `SmallGet`, is the bytes and then their 64-bit XXH3.
"""

import asyncio
import hmac
import socket
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from enum import IntEnum
from struct import Struct
from typing import Annotated, TypeAlias

import msgspec
from aiohttp import StreamReader
from xxhash import xxh3_64

from tqasync._hosting import UnitInfo
from tqasync._net.bodies import BodyReader, write_body
from tqasync.backends.memory._arena import LARGE

GREETING = Struct("32s64p")  # the key, the writer
REQUEST = Struct("<QQQ")  # an Op; a size and whether to overcommit, or an offset and a stamp
REPLY = Struct("<QQQQ")  # an offset, a size (0: no room), a stamp, the first frame to collapse
ADDRESS = Struct("<QQ")  # an offset and a stamp
MAX_LOCATED = 1024  # blobs in one request, so that it and its reply fit in a socket's buffer
DIGEST_SIZE = 8
MAX_SMALL_GET = 2 << 20
MAX_SMALL_REQUEST = LARGE + (64 << 10)

_Natural: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Spans: TypeAlias = list[tuple[str, _Natural, _Natural]]


class Op(IntEnum):
    SLAB = 1  # also releases the client's previous slab
    BLOB = 2
    FREE = 3
    VIEW = 4  # of a blob that the client has locked
    LOCATE = 5  # this many blobs, which may have been moved


class Listing(msgspec.Struct, frozen=True):
    """A queue's units, the controller's own first. Each change gives a higher version."""

    version: int = msgspec.field(name="version")
    units: list[UnitInfo] = msgspec.field(name="units")


class SmallPut(msgspec.Struct, tag="put", array_like=True):
    """Store a blob of up to `LARGE` bytes. The answer is its name."""

    writer: Annotated[str, msgspec.Meta(min_length=1)]
    key: str
    overcommit: bool
    data: memoryview
    digest: bytes


class SmallGet(msgspec.Struct, tag="get", array_like=True):
    """Read up to `MAX_SMALL_GET` bytes."""

    spans: Spans


def local_key(token: str, socket_name: str) -> bytes:
    """The key for a unit's Unix socket, derived from the token.

    The token itself is not sent, since on another host any process could listen on that name.
    """
    return hmac.digest(token.encode(), socket_name.encode(), "sha256")


async def receive_exactly(sock: socket.socket, size: int) -> bytes:
    """Read this many bytes. Raises `ConnectionError` if the other end closes first."""
    data = b""
    while len(data) < size:
        if not (part := await asyncio.get_running_loop().sock_recv(sock, size - len(data))):
            raise ConnectionError("the socket has closed")
        data += part
    return data


async def with_digest(
    buffers: Iterable[memoryview],
    transport: asyncio.Transport | None = None,
    is_intact: Callable[[], bool] = lambda: True,
) -> AsyncIterator[memoryview | bytes]:
    """Stream the buffers as an HTTP body, followed by their digest.

    What goes straight to the `transport` is not yielded. Unless the buffers are intact at the end,
    the digest is a wrong one.
    """
    digest = xxh3_64()
    async for piece in write_body(buffers, transport, digest.update):
        yield piece
    yield digest.digest() if is_intact() else bytes(byte ^ 1 for byte in digest.digest())


async def receive(
    body: StreamReader,
    length: int | None,
    transport: asyncio.Transport | None,
    buffers: Sequence[memoryview],
) -> bool:
    """Fill the buffers from a body, and say whether it was whole and matched its digest.

    `length` is the message's Content-Length, and `transport` its connection.
    """
    is_as_sent = length == sum(map(len, buffers)) + DIGEST_SIZE  # a proxy may have compressed it
    digest, expected = xxh3_64(), memoryview(bytearray(DIGEST_SIZE))
    with BodyReader(body, length or 0, transport if is_as_sent else None) as reader:
        is_whole = await reader.fill(buffers, digest.update) and await reader.fill([expected])
    return is_whole and digest.digest() == expected
