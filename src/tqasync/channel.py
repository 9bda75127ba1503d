"""Messages in order and exactly once, over a WebSocket that may be cut and replaced.

Both ends number what they send, and keep it until the other has confirmed it. A frame is
`[number of its first message, count of messages received, messages]`. A new socket starts again
at the oldest unconfirmed message, and the receiver skips what it has seen. Everything sent in one
turn of the event loop shares a frame, up to a size.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, TypeAlias, TypeVar

from aiohttp import ClientWebSocketResponse, WSMsgType, web
from msgspec import DecodeError, Raw, msgpack

from tqasync.limits import Limits
from tqasync.wire import Message, decode

Incoming = TypeVar("Incoming", bound=Message)
Socket: TypeAlias = ClientWebSocketResponse | web.WebSocketResponse

_FRAME = 1 << 20  # small messages share a frame up to this, so that no frame takes long to handle
_OVERHEAD = 80  # of keeping a message


def largest_frame(limits: Limits) -> int:
    return limits.max_message_size + _FRAME + 64


class Channel(Generic[Incoming]):
    def __init__(self, incoming: Any, *, cautious: bool = False) -> None:
        """A `cautious` end confirms only the messages for which it has called `vouch`."""
        self._cautious = cautious
        self._vouched = 0
        self._decoder = msgpack.Decoder(tuple[int, int, list[incoming]])
        self._loop = asyncio.get_running_loop()
        self._wake = asyncio.Event()
        self._outbox: list[Raw] = []
        self._confirmed = 0
        self._received = 0
        self._finishing = False
        self.backlog = 0
        """The memory taken by messages that the other end has not confirmed."""

    def send(self, message: Message, limits: Limits | None = None) -> None:
        data = msgpack.encode(message)
        if limits and len(data) > limits.max_message_size:
            what = f"a message takes {len(data)} bytes"
            raise limits.too_large("max_message_size", what, "name fewer rows at a time")
        self._keep(data)
        self._wake.set()

    def send_from_anywhere(self, message: Message) -> None:
        """`send`, for other threads and for finalizers. The message takes its place at once."""
        self._keep(msgpack.encode(message))
        with suppress(RuntimeError):  # the loop is closed, and the socket with it
            self._loop.call_soon_threadsafe(self._wake.set)

    def _keep(self, data: bytes) -> None:
        self._outbox.append(Raw(data))
        self.backlog += len(data) + _OVERHEAD

    def _confirm(self, count: int) -> None:
        gone = self._outbox[: count - self._confirmed]
        del self._outbox[: len(gone)]
        self.backlog -= sum(map(len, gone)) + _OVERHEAD * len(gone)
        self._confirmed = count

    def vouch(self) -> None:
        """What all messages so far have caused would outlast this process."""
        self._vouched = self._received

    def unconfirmed(self, outgoing: Any) -> list[Message]:
        return list(map(msgpack.Decoder(outgoing).decode, self._outbox[:]))

    def start_over(self, messages: list[Message], replaced: int) -> None:
        """The other end is a new process. It gets these in place of so many unconfirmed ones."""
        self._confirm(self._confirmed + replaced)
        again = [Raw(msgpack.encode(message)) for message in messages]
        self._outbox[:0] = again
        self.backlog += sum(map(len, again)) + _OVERHEAD * len(again)
        self._confirmed = self._received = 0

    def finish(self) -> None:
        """Close the socket once all that was sent has been written to it."""
        self._finishing = True
        self._wake.set()

    async def carry(self, socket: Socket, deliver: Callable[[list[Incoming]], None]) -> None:
        """Exchange messages until the socket closes."""
        writer = asyncio.create_task(self._write(socket))
        try:
            while (frame := await socket.receive()).type is WSMsgType.BINARY:
                first, confirmed, messages = decode(self._decoder, frame.data)
                news = confirmed - self._confirmed
                if not (0 <= first <= self._received and 0 <= news <= len(self._outbox)):
                    raise DecodeError("a frame skips messages, or confirms some never sent")
                self._confirm(confirmed)
                del messages[: self._received - first]
                self._received += len(messages)
                deliver(messages)
                del frame, messages  # a large one must not stay while the socket is quiet
            if self._finishing:
                await asyncio.wait([writer])
        finally:
            writer.cancel()
            await asyncio.wait([writer])

    def _frame_from(self, start: int) -> list[Raw]:
        stop, size = start, 0
        while stop < len(self._outbox) and size < _FRAME:
            size += len(self._outbox[stop])
            stop += 1
        return self._outbox[start:stop]

    async def _write(self, socket: Socket) -> None:
        # The only sender: aiohttp fails all concurrent senders when one is cancelled.
        sent = self._confirmed
        with suppress(ConnectionError):
            while True:
                self._wake.clear()
                first = max(sent, self._confirmed)
                if messages := self._frame_from(first - self._confirmed):
                    sent = first + len(messages)
                    received = self._vouched if self._cautious else self._received
                    await socket.send_bytes(msgpack.encode((first, received, messages)))
                elif self._finishing:
                    await socket.close()
                    return
                else:
                    await self._wake.wait()
