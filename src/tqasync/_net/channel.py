"""Messages in order and exactly once, over a WebSocket that may be cut and replaced.

Both ends number what they send, and keep it until the other has confirmed it. A frame is
`[number of its first message, count of messages received, messages]`. A new socket starts again
at the oldest unconfirmed message, and the receiver skips what it has seen.

What is sent in answer to a frame is written at once. Whatever else is sent in one iteration of the
event loop shares a frame, up to a size.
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
_OVERHEAD = 80  # bytes that keeping a message takes


def max_frame_size(limits: Limits) -> int:
    return limits.max_message_size + _FRAME + 64


@dataclass(slots=True)
class _SocketState:
    """A socket, and how many messages have been written to it or to those before it."""

    socket: Socket
    sent: int
    writer: asyncio.Task[None] | None = None  # only while the socket is full, or closing


class Channel(Generic[Incoming]):
    """One end of the message stream. `exchange` attaches it to each successive socket."""

    def __init__(self, incoming: Any, *, confirm_after_commit: bool = False) -> None:
        """With `confirm_after_commit`, messages are confirmed only by `confirm_committed`."""
        self._confirm_after_commit = confirm_after_commit
        self._committed = 0
        self._decoder = msgpack.Decoder(tuple[int, int, list[incoming]])
        self._loop = asyncio.get_running_loop()
        self._state: _SocketState | None = None
        self._replying = self._write_scheduled = False
        self._outbox: list[Raw] = []
        self._confirmed = 0
        self._received = 0
        self._finishing = False
        self.backlog = 0
        """The memory taken by messages that the other end has not confirmed."""

    def send(self, messages: Iterable[Message], limits: Limits | None = None) -> None:
        """Queue messages, and write them at once if they answer a frame.

        This may write to the socket, so only the running loop may call it.
        """
        for message in messages:
            data = msgpack.encode(message)
            if limits and len(data) > limits.max_message_size:
                what = f"a message takes {len(data)} bytes"
                raise limits.too_large("max_message_size", what, "name fewer rows at a time")
            self._enqueue(data)
        if self._replying and not self._write_scheduled:
            self._write()
        else:
            self._write_soon()

    def send_soon(self, message: Message) -> None:
        """Queue a message that nobody waits for, so that it can share a frame."""
        self._enqueue(msgpack.encode(message))
        self._write_soon()

    def send_threadsafe(self, message: Message) -> None:
        """`send_soon`, for other threads and finalizers. The message's order is fixed at once."""
        self._enqueue(msgpack.encode(message))
        with suppress(RuntimeError):  # the loop is closed, and the socket with it
            self._loop.call_soon_threadsafe(self._write_soon)

    def _enqueue(self, data: bytes) -> None:
        self._outbox.append(Raw(data))
        self.backlog += len(data) + _OVERHEAD

    def _confirm(self, count: int) -> None:
        """Drop the kept messages up to the first `count`, which the other end has received."""
        for data in self._outbox[: (newly_confirmed := count - self._confirmed)]:
            self.backlog -= len(data) + _OVERHEAD
        del self._outbox[:newly_confirmed]
        self._confirmed = count

    def confirm_committed(self) -> None:
        """Allow all messages so far to be confirmed, since their effects are now durable."""
        self._committed = self._received

    def unconfirmed(self, outgoing: Any) -> list[Message]:
        """The sent messages that the other end has not confirmed, decoded as `outgoing`."""
        return list(map(msgpack.Decoder(outgoing).decode, self._outbox[:]))

    def reset(self, messages: list[Message], replaced: int) -> None:
        """Restart the numbering for a new peer process.

        `messages` take the place of the oldest `replaced` unconfirmed ones.
        """
        self._confirm(self._confirmed + replaced)
        encoded = [Raw(msgpack.encode(message)) for message in messages]
        self._outbox[:0] = encoded
        self.backlog += sum(map(len, encoded)) + _OVERHEAD * len(encoded)
        self._confirmed = self._received = 0

    def finish(self) -> None:
        """Close the socket once all that was sent has been written to it."""
        self._finishing = True
        self._write_soon()

    async def exchange(self, socket: Socket, deliver: Callable[[list[Incoming]], None]) -> bool:
        """Exchange messages until the socket closes. True if the other end closed it on purpose."""
        state = self._state = _SocketState(socket, self._confirmed)
        try:
            self._write()
            while (frame := await socket.receive()).type is WSMsgType.BINARY:
                first, confirmed, messages = decode(self._decoder, frame.data)
                newly_confirmed = confirmed - self._confirmed
                if not (0 <= first <= self._received and 0 <= newly_confirmed <= len(self._outbox)):
                    raise DecodeError("a frame skips messages, or confirms some never sent")
                self._confirm(confirmed)
                del messages[: self._received - first]
                self._received += len(messages)
                self._replying = True
                deliver(messages)
                del frame, messages  # a large one must not stay while the socket is quiet
            if self._finishing and state.writer:
                await asyncio.wait([state.writer])
            return frame.type is WSMsgType.CLOSE
        finally:
            if self._state is state:
                self._state = None
            if state.writer:
                state.writer.cancel()
                await asyncio.wait([state.writer])

    def _write_soon(self) -> None:
        if self._state and not self._write_scheduled:
            self._write_scheduled = True
            with suppress(RuntimeError):  # the loop is closed, and the socket with it
                self._loop.call_soon(self._write_scheduled_frames)

    def _write_scheduled_frames(self) -> None:
        self._write_scheduled = False
        self._write()

    def _write(self) -> None:
        # One writer at a time: aiohttp fails all concurrent senders when one is cancelled.
        state = self._state
        if state and (state.writer is None or state.writer.done()):
            self._replying = False
            if self._finishing:
                state.writer = asyncio.create_task(self._write_and_close(state))
            else:
                state.writer = eager_task(self._write_frames(state))

    async def _write_frames(self, state: _SocketState) -> None:
        try:
            while messages := self._frame_from(first := max(state.sent, self._confirmed)):
                state.sent = first + len(messages)
                received = self._committed if self._confirm_after_commit else self._received
                await state.socket.send_bytes(msgpack.encode((first, received, messages)))
        except ConnectionError:
            pass  # `exchange` notices too
        if self._finishing:
            self._write_soon()

    async def _write_and_close(self, state: _SocketState) -> None:
        await self._write_frames(state)
        if self._state is state:
            self._state = None
        with suppress(ConnectionError):
            await state.socket.close()

    def _frame_from(self, first: int) -> list[Raw]:
        start = stop = first - self._confirmed
        size = 0
        while stop < len(self._outbox) and size < _FRAME:
            size += len(self._outbox[stop])
            stop += 1
        return self._outbox[start:stop]
