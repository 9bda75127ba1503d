"""Messages in order and exactly once, over a WebSocket that may be cut and replaced.

Both ends number what they send, and keep it until the other has confirmed it. A frame is
`[number of its first message, count of messages received, messages]`. A new socket starts again
at the oldest unconfirmed message, and the receiver skips what it has seen.

What is sent in answer to a frame is written at once. Whatever else is sent in one iteration of the
event loop shares a frame, up to a size, unless `flush` is called.

A *payload* is plain bytes with a checksum, numbered like a message. It goes to `on_payload`, before
the messages of its frame, so whoever gets the messages never sees it.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from struct import Struct
from typing import Any, Generic, TypeAlias, TypeVar

from aiohttp import ClientWebSocketResponse, WSMsgType, web
from msgspec import DecodeError, Raw, msgpack
from xxhash import xxh3_64_intdigest

from tqasync._async.tasks import eager_task
from tqasync._limits import Limits
from tqasync._wire import Message, decode

Incoming = TypeVar("Incoming", bound=Message)
Socket: TypeAlias = ClientWebSocketResponse | web.WebSocketResponse

_FRAME = 1 << 20  # small messages share a frame up to this, so that no frame takes long to handle
_OVERHEAD = 80  # bytes that keeping a message takes
_PAYLOAD = Struct(">BI")  # MessagePack's header of a binary value
_BINARY = 0xC6
_DIGEST_SIZE = 8
_BLANK_PREFIX = bytes(_PAYLOAD.size + _DIGEST_SIZE)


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
        self._decoder: msgpack.Decoder[tuple[int, int, list[Any]]] = msgpack.Decoder(
            tuple[int, int, list[incoming | memoryview]]
        )
        self._loop = asyncio.get_running_loop()
        self._state: _SocketState | None = None
        self._replying = self._write_scheduled = False
        self._outbox: list[Raw] = []
        self._received = 0
        self._damaged_at = -1  # how many messages had been received when a checksum last failed
        self._finishing = False
        self.confirmed = 0
        """How many of the messages and payloads sent the other end has confirmed."""

        self.backlog = 0
        """The memory taken by messages that the other end has not confirmed."""

        self.on_payload: Callable[[memoryview], None] | None = None
        """Takes each payload that arrives. It raises `DecodeError` for a malformed one."""

        self.on_send: Callable[[Sequence[Message]], None] | None = None
        """Is shown the messages of each `send`, so that it can put payloads before them."""

        self.on_finish: Callable[[], None] | None = None

    def send(self, messages: Sequence[Message], limits: Limits | None = None) -> None:
        """Queue messages, and write them at once if they answer a frame.

        This may write to the socket, so only the running loop may call it.
        """
        if self.on_send:
            self.on_send(messages)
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

    def add_payload(self, parts: Sequence[bytes | memoryview]) -> int:
        """Queue a copy of these bytes, to be written with the next message. Returns its number."""
        data = bytearray().join([_BLANK_PREFIX, *parts])
        digest = xxh3_64_intdigest(memoryview(data)[len(_BLANK_PREFIX) :])
        _PAYLOAD.pack_into(data, 0, _BINARY, len(data) - _PAYLOAD.size)
        data[_PAYLOAD.size : len(_BLANK_PREFIX)] = digest.to_bytes(_DIGEST_SIZE)
        self._enqueue(data)
        return self.confirmed + len(self._outbox) - 1

    def flush(self) -> bool:
        """Write all that is queued now. False if the socket is cut or full."""
        self._write()
        state = self._state
        return state is not None and state.sent >= self.confirmed + len(self._outbox)

    def _enqueue(self, data: bytes | bytearray) -> None:
        self._outbox.append(Raw(data))
        self.backlog += len(data) + _OVERHEAD

    def _confirm(self, count: int) -> None:
        """Drop the kept messages up to the first `count`, which the other end has received."""
        newly_confirmed = count - self.confirmed
        self.backlog -= sum(map(len, self._outbox[:newly_confirmed])) + _OVERHEAD * newly_confirmed
        del self._outbox[:newly_confirmed]
        self.confirmed = count

    def confirm_committed(self) -> None:
        """Allow all messages so far to be confirmed, since their effects are now durable."""
        self._committed = self._received

    def unconfirmed(self, outgoing: Any) -> list[Message]:
        """The sent messages that the other end has not confirmed, decoded as `outgoing`."""
        return _messages_in(self._outbox[:], outgoing)

    def reset(self, outgoing: Any, rewrite: Callable[[list[Message]], list[Message]]) -> None:
        """Restart the numbering for a new peer process.

        `rewrite` is given the unconfirmed messages, and returns those to send in their place.
        Unconfirmed payloads are dropped, since they were meant for the old process's memory.
        """
        unconfirmed = self._outbox[:]  # another thread may add more
        messages = rewrite(_messages_in(unconfirmed, outgoing))
        self._confirm(self.confirmed + len(unconfirmed))
        encoded = [Raw(msgpack.encode(message)) for message in messages]
        self._outbox[:0] = encoded
        self.backlog += sum(map(len, encoded)) + _OVERHEAD * len(encoded)
        self.confirmed = self._received = 0

    def finish(self) -> None:
        """Close the socket once all that was sent has been written to it."""
        if self.on_finish:
            self.on_finish()
        self.on_payload = self.on_send = self.on_finish = None
        self._finishing = True
        self._write_soon()

    async def exchange(self, socket: Socket, deliver: Callable[[list[Incoming]], None]) -> bool:
        """Exchange messages until the socket closes. True if the other end closed it on purpose."""
        state = self._state = _SocketState(socket, self.confirmed)
        try:
            self._write()
            while (frame := await socket.receive()).type is WSMsgType.BINARY:
                first, confirmed, messages = decode(self._decoder, frame.data)
                newly_confirmed = confirmed - self.confirmed
                if not (0 <= first <= self._received and 0 <= newly_confirmed <= len(self._outbox)):
                    raise DecodeError("a frame skips messages, or confirms some never sent")
                if newly_confirmed:
                    self._confirm(confirmed)
                del messages[: self._received - first]
                received = self._received + len(messages)
                if memoryview in map(type, messages) and not self._take_payloads(messages):
                    return False
                self._received, self._replying = received, True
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

    def _take_payloads(self, messages: list[Any]) -> bool:
        """Move a frame's payloads to `on_payload`. False, with none moved, if one is damaged.

        The socket must then be closed, so that the next one brings the frame again.
        """
        payloads = [each for each in messages if type(each) is memoryview]
        for data in payloads:
            if xxh3_64_intdigest(data[_DIGEST_SIZE:]) != int.from_bytes(data[:_DIGEST_SIZE]):
                if self._damaged_at == self._received:
                    raise DecodeError("a payload has failed its checksum twice")
                self._damaged_at = self._received
                return False
        if self.on_payload:
            for data in payloads:
                self.on_payload(data[_DIGEST_SIZE:])
        messages[:] = [each for each in messages if type(each) is not memoryview]
        return True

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
            while messages := self._frame_from(first := max(state.sent, self.confirmed)):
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
        """The messages from this number on that fit in a frame. A larger one goes alone."""
        outbox, start = self._outbox, first - self.confirmed
        if self.backlog <= _FRAME or start >= len(outbox):
            return outbox[start:]
        stop, size = start + 1, len(outbox[start])
        while stop < len(outbox) and (size := size + len(outbox[stop])) <= _FRAME:
            stop += 1
        return outbox[start:stop]


def _messages_in(queued: list[Raw], outgoing: Any) -> list[Message]:
    decoded = map(msgpack.Decoder(outgoing | memoryview).decode, queued)
    return [each for each in decoded if type(each) is not memoryview]
