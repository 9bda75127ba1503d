"""Messages in order and exactly once, over a WebSocket that may be cut and replaced.

Both ends number what they send, and keep it until the other has confirmed it. A frame is
`[number of its first message, count of messages received, messages]`. A new socket starts again
at the oldest unconfirmed message, and the receiver skips what it has seen. Everything sent in one
turn of the event loop shares a frame.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeAlias, TypeVar

from aiohttp import ClientWebSocketResponse, WSMsgType, web
from msgspec import Raw, msgpack

from tqasync.wire import Message

Incoming = TypeVar("Incoming", bound=Message)
Socket: TypeAlias = ClientWebSocketResponse | web.WebSocketResponse


class Channel(Generic[Incoming]):
    def __init__(self, incoming: Any) -> None:
        self._decoder = msgpack.Decoder(tuple[int, int, list[incoming]])
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._outbox: list[Raw] = []
        self._confirmed = 0
        self._received = 0
        self._finishing = False

    def send(self, message: Message) -> None:
        self._outbox.append(Raw(msgpack.encode(message)))
        self._wake.set()

    def send_from_anywhere(self, message: Message) -> None:
        """`send`, for other threads and for finalizers. The message takes its place at once."""
        self._outbox.append(Raw(msgpack.encode(message)))
        with suppress(RuntimeError):  # the loop is closed, and the socket with it
            self._loop.call_soon_threadsafe(self._wake.set)

    def finish(self) -> None:
        """Close the socket once all that was sent has been written to it."""
        self._finishing = True
        self._wake.set()

    async def carry(self, socket: Socket, deliver: Callable[[list[Incoming]], None]) -> None:
        """Exchange messages until the socket closes."""
        writer = asyncio.create_task(self._write(socket))
        try:
            while (frame := await socket.receive()).type is WSMsgType.BINARY:
                first, confirmed, messages = self._decoder.decode(frame.data)
                del self._outbox[: confirmed - self._confirmed]
                self._confirmed = confirmed
                del messages[: self._received - first]
                self._received += len(messages)
                deliver(messages)
                del frame, messages  # a large one must not stay while the socket is quiet
        finally:
            if not self._finishing:
                writer.cancel()
            await asyncio.wait([writer])

    async def _write(self, socket: Socket) -> None:
        # The only sender: aiohttp fails all concurrent senders when one is cancelled.
        sent = self._confirmed
        with suppress(ConnectionError):
            while True:
                self._wake.clear()
                first = max(sent, self._confirmed)
                if messages := self._outbox[first - self._confirmed :]:
                    sent = first + len(messages)
                    await socket.send_bytes(msgpack.encode((first, self._received, messages)))
                elif self._finishing:
                    await socket.close()
                    return
                else:
                    await self._wake.wait()
