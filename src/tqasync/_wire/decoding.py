"""Reading bytes that another process sent."""

from typing import TypeVar

import msgspec
from msgspec import msgpack

T = TypeVar("T")


def decode(decoder: msgpack.Decoder[T], data: bytes) -> T:
    """Raises `msgspec.DecodeError` for every kind of bad input, which msgspec alone does not."""
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise msgspec.DecodeError(f"malformed MessagePack ({type(error).__name__})") from None


def decode_as(kind: type[T], data: bytes) -> T:
    return decode(msgpack.Decoder(kind), data)
