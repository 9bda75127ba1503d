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
from functools import partial
from itertools import filterfalse
from struct import Struct
from typing import Any, Generic, TypeVar

from msgspec import DecodeError, Raw, msgpack
from xxhash import xxh3_64_intdigest

from tqasync._limits import Limits
from tqasync._net.frames import Frame, FrameSocket
from tqasync._wire import Message, decode

Incoming = TypeVar("Incoming", bound=Message)

_FRAME = 1 << 20  # small messages share a frame up to this, so that no frame takes long to handle
_OVERHEAD = 80  # bytes that keeping a message takes
_PAYLOAD = Struct(">BI")  # MessagePack's header of a binary value
_BINARY = 0xC6
_DIGEST_SIZE = 8
_BLANK_PREFIX = bytes(_PAYLOAD.size + _DIGEST_SIZE)


def max_frame_size(limits: Limits) -> int:
    return limits.max_message_size + _FRAME + 64


class _DamagedPayload(Exception):
    """The socket must be closed, so that the next one brings the payload again."""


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
        self._socket: FrameSocket | None = None
        self._sent = 0  # how many messages have been written to that socket, or confirmed before it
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
                raise limits.too_long_a_message(len(data))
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
        """Write all that is queued now, and say whether the kernel has taken it all."""
        self._write()
        return self._socket is not None and self._socket.has_written_all() and self._is_all_sent()

    def _is_all_sent(self) -> bool:
        return self._sent >= self.confirmed + len(self._outbox)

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
        Unconfirmed payloads go before those, since some may be meant for the new process already.
        """
        unconfirmed = self._outbox[:]  # another thread may add more
        messages = rewrite(_messages_in(unconfirmed, outgoing))
        self._confirm(self.confirmed + len(unconfirmed))
        encoded = [*filter(_is_payload, unconfirmed), *map(Raw, map(msgpack.encode, messages))]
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

    async def exchange(
        self, socket: FrameSocket, deliver: Callable[[list[Incoming]], None]
    ) -> bool:
        """Exchange messages until the socket closes. True if the other end closed it on purpose.

        `deliver` is called from the event loop, once for all the frames that arrive together.
        """
        self._socket, self._sent, socket.on_drain = socket, self.confirmed, self._write
        try:
            self._write()
            return await socket.read(partial(self._receive, deliver))
        except _DamagedPayload:
            return False
        finally:
            if self._socket is socket:
                self._socket = None

    def _receive(self, deliver: Callable[[list[Incoming]], None], frames: list[Frame]) -> None:
        arrived: list[Incoming] = []
        try:
            for frame in frames:
                first, confirmed, messages = decode(self._decoder, frame)
                newly_confirmed = confirmed - self.confirmed
                if not (0 <= first <= self._received and 0 <= newly_confirmed <= len(self._outbox)):
                    raise DecodeError("a frame skips messages, or confirms some never sent")
                if newly_confirmed:
                    self._confirm(confirmed)
                del messages[: self._received - first]
                has_payloads = memoryview in map(type, messages)
                arrived += self._take_payloads(messages) if has_payloads else messages
                self._received += len(messages)
        finally:  # the frames before a bad one count as received
            self._replying = True
            deliver(arrived)

    def _take_payloads(self, items: list[Any]) -> list[Incoming]:
        """Give a frame's payloads to `on_payload` if all are intact, and return its messages."""
        payloads = [each for each in items if type(each) is memoryview]
        for data in payloads:
            if xxh3_64_intdigest(data[_DIGEST_SIZE:]) != int.from_bytes(data[:_DIGEST_SIZE]):
                if self._damaged_at == self._received:
                    raise DecodeError("a payload has failed its checksum twice")
                self._damaged_at = self._received
                raise _DamagedPayload
        if self.on_payload:
            for data in payloads:
                self.on_payload(data[_DIGEST_SIZE:])
        return [each for each in items if type(each) is not memoryview]

    def _write_soon(self) -> None:
        if self._socket and not self._write_scheduled:
            self._write_scheduled = True
            with suppress(RuntimeError):  # the loop is closed, and the socket with it
                self._loop.call_soon(self._write_scheduled_frames)

    def _write_scheduled_frames(self) -> None:
        self._write_scheduled = False
        self._write()

    def _write(self) -> None:
        if (socket := self._socket) is None:
            return
        while not socket.is_full:
            first = max(self._sent, self.confirmed)
            if not (items := self._frame_from(first - self.confirmed)):
                if self._finishing:
                    self._socket = None
                    socket.close_soon()
                return
            self._sent, self._replying = first + len(items), False
            received = self._committed if self._confirm_after_commit else self._received
            socket.send(msgpack.encode((first, received, items)))

    def _frame_from(self, start: int) -> list[Raw]:
        """What fits in a frame, from this index of the outbox on. A larger message goes alone."""
        outbox = self._outbox
        if self.backlog <= _FRAME or start >= len(outbox):
            return outbox[start:]
        stop, size = start + 1, len(outbox[start])
        while stop < len(outbox) and (size := size + len(outbox[stop])) <= _FRAME:
            stop += 1
        return outbox[start:stop]


def _messages_in(queued: list[Raw], outgoing: Any) -> list[Message]:
    return list(map(msgpack.Decoder(outgoing).decode, filterfalse(_is_payload, queued)))


def _is_payload(queued: Raw) -> bool:
    return memoryview(queued)[0] == _BINARY
