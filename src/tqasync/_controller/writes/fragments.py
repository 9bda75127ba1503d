"""Reassembles a large request, which comes in fragments so that it holds up no smaller one.

Nothing of it takes effect until it is whole. After a restart, its client sends it in one piece.
"""

from msgspec import DecodeError, msgpack

from tqasync import _wire as wire
from tqasync._controller.sessions import Session
from tqasync._controller.validation import malformed
from tqasync._limits import Limits

_LARGE_REQUESTS: msgpack.Decoder[wire.Write | wire.Clear] = msgpack.Decoder(wire.Write | wire.Clear)


def add(limits: Limits, session: Session, fragment: wire.Fragment) -> None:
    """Keep a fragment, unless those before it went to an earlier controller."""
    if fragment.offset != len(session.fragments):
        session.fragments = bytearray()
    if fragment.offset == len(session.fragments):
        if (size := fragment.offset + len(fragment.data)) > limits.max_message_size:
            session.fragments = bytearray()
            raise limits.too_long_a_message(size)
        session.fragments += fragment.data


def reassemble(session: Session, id: int) -> wire.Write | wire.Clear:
    """Take the request that a session's fragments make up, which must have this id."""
    data, session.fragments = session.fragments, bytearray()
    try:
        request = wire.decode(_LARGE_REQUESTS, memoryview(data))
    except DecodeError as error:
        raise malformed(f"its fragments cannot be read ({error})") from None
    if request.id != id:
        raise malformed("its fragments are those of another")
    return request
