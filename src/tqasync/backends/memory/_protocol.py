"""The messages between a storage unit and its clients.

On its host, over a Unix socket: the client sends a `GREETING` and gets the arena's descriptor.
Then each `REQUEST` gets a `REPLY`, except that `Op.LOCATE` sends and gets a run of `ADDRESS`es.
From elsewhere: a `SmallPut` or a `SmallGet` on a WebSocket that stays open, and anything larger
over HTTP. A body, like the answer to a `SmallGet`, is the bytes and then their 64-bit XXH3.
"""

import asyncio
import hmac
import socket
from collections.abc import AsyncIterator, Iterable, Iterator
from enum import IntEnum
from struct import Struct
from typing import Annotated, TypeAlias

import msgspec
from aiohttp import StreamReader
from xxhash import xxh3_64

from tqasync._hosting import UnitInfo
from tqasync.backends.memory._arena import LARGE

GREETING = Struct("32s64p")  # the key, the writer
REQUEST = Struct("<QQQ")  # an Op; a size and whether to overcommit, or an offset and a stamp
REPLY = Struct("<QQQQ")  # an offset, a size (0: no room), a stamp, the first frame to collapse
ADDRESS = Struct("<QQ")  # an offset and a stamp
MAX_LOCATED = 1024  # blobs in one request, so that it and its reply fit in a socket's buffer
DIGEST_SIZE = 8
MAX_SMALL_GET = 2 << 20
MAX_SMALL_REQUEST = LARGE + (64 << 10)
_PIECE = 1 << 20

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


async def with_digest(buffers: Iterable[memoryview]) -> AsyncIterator[memoryview | bytes]:
    """Stream the buffers as an HTTP body, followed by their digest."""
    digest = xxh3_64()
    for piece in _pieces(buffers):
        digest.update(piece)
        yield piece
    yield digest.digest()


def _pieces(buffers: Iterable[memoryview]) -> Iterator[memoryview | bytes]:
    """Cut large buffers and join small ones, so that each write is worth its system call.

    A small buffer is copied before the next piece is yielded, so its blob may then be moved.
    """
    small: list[memoryview] = []
    size = 0
    for buffer in buffers:
        if len(buffer) <= LARGE:
            small.append(buffer)
            size += len(buffer)
            if size < _PIECE // 2:
                continue
        if small:
            yield b"".join(small)
            small, size = [], 0
        if len(buffer) > LARGE:
            yield from (buffer[at : at + _PIECE] for at in range(0, len(buffer), _PIECE))
    if small:
        yield b"".join(small)


async def receive(body: StreamReader, buffers: Iterable[memoryview]) -> bool:
    """Fill the buffers from a body, and say whether it was whole and matched its digest."""
    digest, expected = xxh3_64(), bytearray(DIGEST_SIZE)
    trailer, chunk = memoryview(expected), memoryview(b"")
    for buffer in (*buffers, trailer):
        filled = 0
        while filled < len(buffer):
            if not chunk:
                data, boundary = await body.readchunk()
                # The body of a request that has none reports a boundary for ever.
                if not data and (not boundary or body.at_eof()):
                    return False
                chunk = memoryview(data)
            part, chunk = chunk[: len(buffer) - filled], chunk[len(buffer) - filled :]
            buffer[filled : filled + len(part)] = part
            filled += len(part)
            if buffer is not trailer:
                digest.update(part)
    return digest.digest() == expected
