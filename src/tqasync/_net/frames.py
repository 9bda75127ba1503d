"""Reads and writes a WebSocket's binary frames in the transport's own callbacks.

aiohttp hands each frame to a task, which costs an iteration of the event loop, and drops those that
are queued when the connection ends. It still opens and closes the socket. From the first frame of
any other kind, such as a close or a proxy's ping, it also reads the rest of the stream.

A client's mask is zero. Masks guard proxies against a browser's scripts, and cost two copies.
"""

import asyncio
import errno
import os
import select
import socket
from collections.abc import Callable
from contextlib import suppress
from struct import Struct
from typing import TypeAlias, cast

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from tqasync._net.sockets import socket_of

Frame: TypeAlias = bytes | memoryview
Reader: TypeAlias = Callable[[list[Frame]], None]

_WHOLE_BINARY = 0x82
_MASKED = 0x80
_SIZE_16, _SIZE_64 = 126, 127  # in place of a size: the next 16 or 64 bits have it
_SERVER_HEADERS = Struct("!BB"), Struct("!BBH"), Struct("!BBQ")
_CLIENT_HEADERS = Struct("!BB4x"), Struct("!BBH4x"), Struct("!BBQ4x")
_READ_SIZE = 256 << 10


class FrameSocket(asyncio.Protocol):
    """Stands between a transport and aiohttp. It must be made before the first frame arrives."""

    def __init__(
        self,
        websocket: ClientWebSocketResponse | web.WebSocketResponse,
        transport: asyncio.Transport | None,
        max_size: int = 2**63,
    ) -> None:
        """`max_size` is the WebSocket's own limit on a frame, which aiohttp enforces."""
        if transport is None or transport.is_closing():
            raise ConnectionResetError
        self.websocket = websocket
        self._transport = transport
        self._is_encrypted = transport.get_extra_info("sslcontext") is not None
        self._was_reset = False  # which the kernel reports only once
        self._max_size = max_size
        is_client = not isinstance(websocket, web.WebSocketResponse)
        self._mask = _MASKED if is_client else 0
        self._headers = _CLIENT_HEADERS if is_client else _SERVER_HEADERS
        self._partial = bytearray()  # the start of a frame
        self._needed = 0  # how long that must be, before it is worth another look
        self._reader: Reader = self._queue
        self._queued: list[Frame] = []
        self._error: BaseException | None = None  # of the reader
        self._is_delegated = False  # whether aiohttp reads from here on
        self._changed = asyncio.Event()
        self._closing: asyncio.Task[bool] | None = None
        self.is_full = False
        self.on_drain: Callable[[], None] | None = None
        """Is called when the socket is no longer full."""

        self._protocol = cast(asyncio.Protocol, transport.get_protocol())
        transport.set_protocol(self)

    def send(self, data: bytes) -> None:
        """Write a frame, even if the socket is full. A closed socket ignores it."""
        size, mask = len(data), self._mask
        if size < _SIZE_16:
            header = self._headers[0].pack(_WHOLE_BINARY, mask | size)
        elif size < 1 << 16:
            header = self._headers[1].pack(_WHOLE_BINARY, mask | _SIZE_16, size)
        else:
            header = self._headers[2].pack(_WHOLE_BINARY, mask | _SIZE_64, size)
        if not (self._transport.is_closing() or (self._is_encrypted and self._check_for_reset())):
            self._transport.write(header + data)

    def _check_for_reset(self) -> bool:
        """Whether a write would fail. Under TLS that loses what the peer sent before its reset."""
        if not self._was_reset and (sock := socket_of(self._transport)):
            with suppress(OSError):
                error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
                self._was_reset = error in (errno.ECONNRESET, errno.EPIPE)  # others may pass
        return self._was_reset

    def has_written_all(self) -> bool:
        """Whether the socket is open, and the kernel has all that was sent."""
        transport = self._transport
        if self._was_reset or transport.is_closing() or transport.get_write_buffer_size():
            return False
        # A TLS transport does not count what waits in the transport beneath it.
        return not self._is_encrypted or self._is_writable()

    def _is_writable(self) -> bool:
        poll = select.poll()
        if sock := socket_of(self._transport):
            poll.register(sock, select.POLLOUT)
        return [events for _, events in poll.poll(0)] == [select.POLLOUT]

    async def receive(self) -> Frame:
        """Wait for one frame, before `read`. Raises `ConnectionError` if the socket closes."""
        while not (self._queued or self._is_delegated):
            await self._wait()
        if self._queued:
            return self._queued.pop(0)
        if (frame := await self.websocket.receive()).type is not WSMsgType.BINARY:
            raise ConnectionResetError
        return cast(bytes, frame.data)

    async def read(self, reader: Reader) -> bool:
        """Give `reader` the frames that arrive together, until the socket closes or that raises.

        Returns whether the other end closed the socket on purpose.
        """
        self._reader, queued, self._queued = reader, self._queued, []
        try:
            if queued:
                self._resume_reading()
                reader(queued)
                del queued
            while not (self._error or self._is_delegated):
                await self._wait()
            if self._error:
                raise self._error
            while (frame := await self.websocket.receive()).type is WSMsgType.BINARY:
                reader([frame.data])
                del frame  # a large one must not stay while the socket is quiet
            if self._closing:
                await asyncio.wait([self._closing])
            return frame.type is WSMsgType.CLOSE
        finally:
            self._reader, self.on_drain, self._error = _ignore, None, None
            if self._closing:
                self._closing.cancel()
                await asyncio.wait([self._closing])

    def discard_frames(self) -> None:
        """Read past all further frames, so that closing need not wait for its timeout."""
        self._reader, self._queued = _ignore, []
        self._resume_reading()

    def close_soon(self) -> None:
        """Start to close the socket, which ends `read`."""
        self._closing = self._closing or asyncio.create_task(self.websocket.close())

    async def _wait(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _queue(self, frames: list[Frame]) -> None:
        if self._queued and not self._transport.is_closing():
            self._transport.pause_reading()
        self._queued += frames
        self._changed.set()

    def _resume_reading(self) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()

    # The transport's callbacks

    def data_received(self, data: bytes | bytearray) -> None:
        if self._is_delegated:
            self._protocol.data_received(bytes(data))
            return
        if self._partial:
            self._partial += data
            if len(self._partial) < self._needed:
                return
            data, self._partial = self._partial, bytearray()
        frames, rest = self._split(memoryview(data))
        try:
            if frames:
                self._reader(frames)
        except BaseException as error:
            self._reader = _ignore
            self._error = error if isinstance(error, Exception) else asyncio.CancelledError()
            self._changed.set()
            if self._error is not error:
                raise
        if self._is_delegated:
            self._changed.set()
            self._protocol.data_received(bytes(rest))
        elif rest:
            self._partial = bytearray(rest)

    def _split(self, data: memoryview) -> tuple[list[Frame], memoryview]:
        """Return the whole frames with which `data` starts, and the rest."""
        frames: list[Frame] = []
        self._needed = 2
        while len(data) >= 2:
            size = data[1] & ~_MASKED
            mask_at = 2 if size < _SIZE_16 else 4 if size == _SIZE_16 else 10
            start = mask_at + 4 if data[1] & _MASKED else mask_at
            if len(data) < start:
                break
            if size >= _SIZE_16:
                size = int.from_bytes(data[2:mask_at])
            if data[0] != _WHOLE_BINARY or size >= self._max_size or any(data[mask_at:start]):
                self._is_delegated = True
                break
            if len(data) < start + size:
                self._needed = start + size
                break
            frames.append(data[start : start + size])
            data = data[start + size :]
        return frames, data

    def eof_received(self) -> bool | None:
        return self._protocol.eof_received()

    def pause_writing(self) -> None:
        self.is_full = True
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self.is_full = False
        self._protocol.resume_writing()
        if self.on_drain:  # a write from this callback would confuse some transports
            asyncio.get_running_loop().call_soon(self.on_drain)

    def connection_lost(self, error: Exception | None) -> None:
        if isinstance(error, ConnectionError):
            self._read_remainder()
        self._is_delegated = True
        self._changed.set()
        self._protocol.connection_lost(error)

    def _read_remainder(self) -> None:
        """Read what the peer sent before its reset, which a failed write leaves in the kernel."""
        if not self._is_encrypted and (sock := socket_of(self._transport)):
            with suppress(OSError):
                while data := os.read(sock.fileno(), _READ_SIZE):
                    self.data_received(data)


def _ignore(frames: list[Frame]) -> None:
    pass
