"""Messages in order and exactly once, over a WebSocket that may be cut and replaced.

Both ends number what they send, and keep it until the other has confirmed it. A frame is
`[number of its first message, count of messages received, messages]`. A new socket starts again
at the oldest unconfirmed message, and the receiver skips what it has seen.

What is sent in answer to a frame is written at once. Whatever else is sent in one turn of the event
loop shares a frame, up to a size.
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from aiohttp import ClientWebSocketResponse, WSMsgType, web
from msgspec import DecodeError, Raw, msgpack

from tqasync._async.tasks import eager_task
from tqasync._limits import Limits
from tqasync._wire import Message, decode

Incoming = TypeVar("Incoming", bound=Message)
Socket: TypeAlias = ClientWebSocketResponse | web.WebSocketResponse

_FRAME = 1 << 20  # small messages share a frame up to this, so that no frame takes long to handle
_OVERHEAD = 80  # of keeping a message


def largest_frame(limits: Limits) -> int:
    return limits.max_message_size + _FRAME + 64


@dataclass(slots=True)
class _Line:
    """A socket, and how many messages have been written to it or to those before it."""

    socket: Socket
    sent: int
    writer: asyncio.Task[None] | None = None  # only while the socket is full, or closing


class Channel(Generic[Incoming]):
    def __init__(self, incoming: Any, *, confirm_after_commit: bool = False) -> None:
        """A `cautious` end confirms only the messages for which it has called `vouch`."""
        self._confirm_after_commit = confirm_after_commit
        self._committed = 0
        self._decoder = msgpack.Decoder(tuple[int, int, list[incoming]])
        self._loop = asyncio.get_running_loop()
        self._line: _Line | None = None
        self._heard = self._due = False
        self._outbox: list[Raw] = []
        self._confirmed = 0
        self._received = 0
        self._finishing = False
        self.backlog = 0
        """The memory taken by messages that the other end has not confirmed."""

    def send(self, messages: Iterable[Message], limits: Limits | None = None) -> None:
        """This may write to the socket, so only the running loop may call it."""
        for message in messages:
            data = msgpack.encode(message)
            if limits and len(data) > limits.max_message_size:
                what = f"a message takes {len(data)} bytes"
                raise limits.too_large("max_message_size", what, "name fewer rows at a time")
            self._keep(data)
        if self._heard and not self._due:
            self._write()
        else:
            self._write_soon()

    def send_soon(self, message: Message) -> None:
        """For a message that nobody waits for, and that may as well share a frame."""
        self._keep(msgpack.encode(message))
        self._write_soon()

    def send_from_anywhere(self, message: Message) -> None:
        """`send_soon`, for other threads and finalizers. The message takes its place at once."""
        self._keep(msgpack.encode(message))
        with suppress(RuntimeError):  # the loop is closed, and the socket with it
            self._loop.call_soon_threadsafe(self._write_soon)

    def _keep(self, data: bytes) -> None:
        self._outbox.append(Raw(data))
        self.backlog += len(data) + _OVERHEAD

    def _confirm(self, count: int) -> None:
        for data in self._outbox[: (news := count - self._confirmed)]:
            self.backlog -= len(data) + _OVERHEAD
        del self._outbox[:news]
        self._confirmed = count

    def confirm_committed(self) -> None:
        """What all messages so far have caused would outlast this process."""
        self._committed = self._received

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
        self._write_soon()

    async def exchange(self, socket: Socket, deliver: Callable[[list[Incoming]], None]) -> None:
        """Exchange messages until the socket closes."""
        line = self._line = _Line(socket, self._confirmed)
        try:
            self._write()
            while (frame := await socket.receive()).type is WSMsgType.BINARY:
                first, confirmed, messages = decode(self._decoder, frame.data)
                news = confirmed - self._confirmed
                if not (0 <= first <= self._received and 0 <= news <= len(self._outbox)):
                    raise DecodeError("a frame skips messages, or confirms some never sent")
                self._confirm(confirmed)
                del messages[: self._received - first]
                self._received += len(messages)
                self._heard = True
                deliver(messages)
                del frame, messages  # a large one must not stay while the socket is quiet
            if self._finishing and line.writer:
                await asyncio.wait([line.writer])
        finally:
            if self._line is line:
                self._line = None
            if line.writer:
                line.writer.cancel()
                await asyncio.wait([line.writer])

    def _write_soon(self) -> None:
        if self._line and not self._due:
            self._due = True
            with suppress(RuntimeError):  # the loop is closed, and the socket with it
                self._loop.call_soon(self._write_what_is_due)

    def _write_what_is_due(self) -> None:
        self._due = False
        self._write()

    def _write(self) -> None:
        # One writer at a time: aiohttp fails all concurrent senders when one is cancelled.
        line = self._line
        if line and (line.writer is None or line.writer.done()):
            self._heard = False
            if self._finishing:
                line.writer = asyncio.create_task(self._write_and_close(line))
            else:
                line.writer = eager_task(self._write_frames(line))

    async def _write_frames(self, line: _Line) -> None:
        try:
            while messages := self._frame_from(first := max(line.sent, self._confirmed)):
                line.sent = first + len(messages)
                received = self._committed if self._confirm_after_commit else self._received
                await line.socket.send_bytes(msgpack.encode((first, received, messages)))
        except ConnectionError:
            pass  # `carry` notices too
        if self._finishing:
            self._write_soon()

    async def _write_and_close(self, line: _Line) -> None:
        await self._write_frames(line)
        if self._line is line:
            self._line = None
        with suppress(ConnectionError):
            await line.socket.close()

    def _frame_from(self, first: int) -> list[Raw]:
        start = stop = first - self._confirmed
        size = 0
        while stop < len(self._outbox) and size < _FRAME:
            size += len(self._outbox[stop])
            stop += 1
        return self._outbox[start:stop]
