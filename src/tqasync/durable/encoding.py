"""MessagePack with NumPy arrays. Nothing that it decodes can run code."""

from typing import Any, Generic, TypeVar, get_args

import numpy as np
from msgspec import msgpack

T = TypeVar("T")

_ARRAY = 1
_PLAIN_KINDS = "biuf"


def encode(value: object) -> bytes:
    return msgpack.encode(value, enc_hook=_pack)


class Decoder(Generic[T]):
    """Raises ValueError or TypeError, where the bytes are not a value of its type."""

    def __init__(self, kind: Any) -> None:
        self._decoder = msgpack.Decoder(kind, ext_hook=_unpack, dec_hook=_expect_array)

    def decode(self, data: bytes) -> T:
        try:
            value: T = self._decoder.decode(data)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        return value


def _pack(value: object) -> object:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.kind not in _PLAIN_KINDS:
        raise TypeError(f"a {type(value).__name__} cannot be stored")
    header = msgpack.encode((value.dtype.str, value.shape))
    return msgpack.Ext(_ARRAY, b"".join([bytes([len(header)]), header, value.tobytes()]))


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
