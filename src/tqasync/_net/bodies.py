"""Moves a large HTTP body straight between its buffers and the socket, past aiohttp's copies.

aiohttp still opens the connection, frames the message, does all waiting, and reports failures. The
socket is used directly only while aiohttp holds no byte that must come first.
Under TLS it never is.

aiohttp's parser must count a whole body to find the end of its message. So it is fed a zero for
each byte that was read past it, and the zeros are skipped whenever it gives them back.
"""

import asyncio
import os
import platform
import re
import socket
import sys
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Self, TypeAlias, cast

from aiohttp import StreamReader

from tqasync._net.sockets import socket_of

Observer: TypeAlias = Callable[[memoryview], object]
"""Is shown each part of a body in order, while that is in the CPU's cache."""

_WRITE_BYTES = 512 << 10
_WRITE_BUFFERS = 1024  # the most that `writev` takes
_READ_BYTES = 1 << 20
_MIN_DIRECT_READ = 64 << 10
_CALLS_PER_TURN = 4  # after which the event loop may do other work
_ZEROS = bytes(256 << 10)

# Earlier kernels may never wake a reader whose low-water mark is over its window.
_KERNEL = [int(number) for number in re.findall(r"\d+", platform.release())[:2]]
_HAS_LOW_WATER_MARK = sys.platform == "linux" and _KERNEL >= [5, 15]


async def write_body(
    buffers: Iterable[memoryview], transport: asyncio.Transport | None, observe: Observer
) -> AsyncIterator[memoryview]:
    """Write the buffers to the socket, and yield whatever aiohttp must write instead.

    The message must have a Content-Length. A buffer under 512 KiB has been written or copied before
    the next wait, so its memory may then be reused.
    """
    for index, (parts, size) in enumerate(_writes_of(buffers)):
        for part in parts:
            observe(part)
        sent = 0
        # aiohttp sends the headers with the first bytes that it is given.
        if index and transport and (sock := _plain_socket(transport)):
            with suppress(OSError):  # it is full, or aiohttp will find that it has failed
                sent = 0 if transport.get_write_buffer_size() else os.writev(sock.fileno(), parts)
        if sent < size:
            yield memoryview(b"".join(parts))[sent:]
        elif not index % (2 * _CALLS_PER_TURN):
            await asyncio.sleep(0)


def _writes_of(buffers: Iterable[memoryview]) -> Iterator[tuple[list[memoryview], int]]:
    """Cut large buffers and group small ones, so that each write is worth its system call."""
    parts: list[memoryview] = []
    size = 0
    for buffer in buffers:
        while True:
            part = buffer if len(buffer) <= _WRITE_BYTES else buffer[:_WRITE_BYTES]
            parts.append(part)
            size += len(part)
            if size >= _WRITE_BYTES or len(parts) == _WRITE_BUFFERS:
                yield parts, size
                parts, size = [], 0
            if part is buffer:
                break
            buffer = buffer[_WRITE_BYTES:]
    if parts:
        yield parts, size


class BodyReader:
    """Reads one body into buffers. Use it in a `with` block, which restores the socket."""

    def __init__(
        self, body: StreamReader, length: int, transport: asyncio.Transport | None
    ) -> None:
        """`length` is the message's Content-Length. Without a transport, aiohttp reads it all."""
        self._body = body
        self._length = length
        self._transport = transport
        self._chunk = memoryview(b"")  # which aiohttp has given, and no buffer has taken
        self._taken = 0  # how many bytes aiohttp has given, zeros included
        self._owed = 0  # how many zeros it has yet to give back
        self._low_water_mark = 1

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._set_low_water_mark(1)

    async def fill(self, buffers: Sequence[memoryview], observe: Observer | None = None) -> bool:
        """Fill the buffers with the next bytes. False if the body ends first."""
        calls = 0
        for buffer in buffers:
            while buffer:
                if not self._chunk and (count := self._read_directly(buffer)):
                    calls += 1
                elif self._chunk or await self._receive_chunk():
                    count = min(len(buffer), len(self._chunk))
                    buffer[:count], self._chunk = self._chunk[:count], self._chunk[count:]
                else:
                    return False
                if observe:
                    observe(buffer[:count])
                buffer = buffer[count:]
                if calls == _CALLS_PER_TURN:
                    calls = 0
                    await asyncio.sleep(0)
        return True

    async def _receive_chunk(self) -> bool:
        """Wait for aiohttp's next chunk. False if the body has ended."""
        body = self._body
        # Waking for every packet would cost both ends more than the copy does.
        is_long = self._length - body.total_bytes > 2 * _READ_BYTES
        self._set_low_water_mark(_READ_BYTES if is_long and _HAS_LOW_WATER_MARK else 1)
        data, is_boundary = await body.readchunk()
        self._take(data)
        # The body of a request that has none reports a boundary for ever.
        return bool(data) or (is_boundary and not body.at_eof())

    def _take(self, data: bytes) -> None:
        """Make these bytes from aiohttp the current chunk, without the zeros that it owes."""
        zeros = min(self._owed, len(data))
        self._chunk = memoryview(data)[zeros:]
        self._taken += len(data)
        self._owed -= zeros

    def _read_directly(self, buffer: memoryview) -> int:
        """Read into a buffer what the socket has of the body now, and return how much that was."""
        body, transport = self._body, self._transport
        wanted = min(len(buffer), _READ_BYTES, self._length - self._taken)
        holds_bytes = self._owed or self._taken != body.total_bytes
        if wanted < _MIN_DIRECT_READ or holds_bytes or body.exception():
            return 0
        if not (transport and (sock := _plain_socket(transport)) and transport.is_reading()):
            return 0
        try:
            count = os.readv(sock.fileno(), [buffer[:wanted]])
        except OSError:  # it is empty, or aiohttp will find that it has ended
            return 0
        protocol = cast(asyncio.Protocol, transport.get_protocol())
        self._owed = count
        for start in range(0, count, len(_ZEROS)):
            protocol.data_received(_ZEROS[: count - start])
            self._take(body.read_nowait())
        return count

    def _set_low_water_mark(self, nbytes: int) -> None:
        """Have the socket count as readable only once it holds this much."""
        if nbytes != self._low_water_mark and self._transport:
            self._low_water_mark = nbytes
            if sock := _plain_socket(self._transport):
                with suppress(OSError):
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, nbytes)


def _plain_socket(transport: asyncio.Transport) -> socket.socket | None:
    """A transport's socket, unless that is closing or encrypted."""
    if transport.is_closing() or transport.get_extra_info("sslcontext"):
        return None
    return socket_of(transport)
