"""MessagePack with NumPy arrays. Nothing that it decodes can run code."""

import math
import secrets
import struct
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, Self, TypeVar, get_args

import numpy as np
from msgspec import Raw, msgpack
from numpy.typing import NDArray

T = TypeVar("T")

_ARRAY = 1
_PLAIN_KINDS = "biuf"
_LIST32, _BIN32, _EXT32 = b"\xdd", b"\xc6", b"\xc9"
_LENGTH = struct.Struct(">I")


class Deferred:
    """A large value that is encoded lazily, piece by piece, and only once."""

    def __init__(self, pieces: Iterable[bytes]) -> None:
        self.pieces = pieces

    @classmethod
    def array(
        cls, dtype: np.dtype[Any], shape: tuple[int, ...], parts: Iterable[NDArray[Any]]
    ) -> Self:
        header = _array_header(dtype, shape)
        length = _LENGTH.pack(len(header) + math.prod(shape) * dtype.itemsize)
        start = b"".join([_EXT32, length, bytes([_ARRAY]), header])
        return cls(chain([start], (part.tobytes() for part in parts)))

    @classmethod
    def items(cls, count: int, parts: Iterable[list[Any]]) -> Self:
        return cls(chain([_LIST32 + _LENGTH.pack(count)], map(_without_header, parts)))

    @classmethod
    def binary(cls, count: int, parts: Iterable[bytes]) -> Self:
        return cls(chain([_BIN32 + _LENGTH.pack(count)], parts))


def encode(value: object) -> bytes:
    return msgpack.encode(value, enc_hook=_pack)


def encode_in_pieces(value: object) -> Iterator[bytes]:
    """Encode all but the `Deferred`s at once, so that the rest may change when this returns."""
    marker, deferred = msgpack.Ext(0, secrets.token_bytes(16)), list[Deferred]()

    def pack(item: object) -> object:
        if not isinstance(item, Deferred):
            return _pack(item)
        deferred.append(item)
        return marker

    first, *others = msgpack.encode(value, enc_hook=pack).split(msgpack.encode(marker))
    rest = (chain(item.pieces, [after]) for item, after in zip(deferred, others, strict=True))
    return chain([first], chain.from_iterable(rest))


def decode(kind: type[T], data: bytes) -> T:
    """Decode a value of this type. Raises ValueError or TypeError for any other bytes."""
    try:
        return msgpack.decode(data, type=kind, ext_hook=_unpack, dec_hook=_expect_array)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _pack(value: object) -> object:
    if isinstance(value, Deferred):
        return Raw(b"".join(value.pieces))
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in _PLAIN_KINDS:
        raise TypeError(f"a {type(value).__name__} cannot be stored")
    header = _array_header(value.dtype, value.shape)
    return msgpack.Ext(_ARRAY, b"".join([header, np.ascontiguousarray(value).data]))


def _array_header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    header = msgpack.encode((dtype.str, shape))
    return bytes([len(header)]) + header


def _without_header(items: list[Any]) -> bytes:
    return encode(items)[1 if len(items) < 1 << 4 else 3 if len(items) < 1 << 16 else 5 :]


def _unpack(code: int, data: memoryview) -> object:
    if code != _ARRAY or not data:
        raise ValueError(f"extension {code} is not an array")
    start = 1 + data[0]
    name, shape = msgpack.decode(data[1:start], type=tuple[str, tuple[int, ...]])
    if len(name) != 3 or name[0] not in "<>|" or name[1] not in _PLAIN_KINDS:
        raise ValueError(f"{name!r:.20} is not a dtype of plain numbers")
    return np.frombuffer(data[start:], name).reshape(shape).copy()


def _expect_array(kind: Any, value: object) -> object:
    (scalar,) = get_args(get_args(kind)[-1])
    if not isinstance(value, np.ndarray) or scalar not in (Any, value.dtype.type):
        raise TypeError(f"expected an array of {getattr(scalar, '__name__', 'numbers')}")
    return value
