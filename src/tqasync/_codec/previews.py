"""Shows stored objects as JSON, for tools that cannot decode them. Nothing is unpickled."""

from typing import Any, NamedTuple

import numpy as np
from msgspec import json, msgpack

from tqasync._codec.attachments import attachment_at, end_of_attachments
from tqasync._codec.objects import Ext

_NOT_TEXT = 0xFF


class Preview(NamedTuple):
    """A stored object as a string, as bytes, or as JSON."""

    value: str | bytes | None
    is_exact: bool
    """Whether `value` is the object itself."""


class _AttachedBytes:
    def __init__(self, offset: int, size: int) -> None:
        self.offset, self.size = offset, size

    def __str__(self) -> str:
        return f"<{self.size} bytes>"


def preview(stored: memoryview) -> Preview:
    """Preview one value that `ObjectCodec` has encoded."""
    if not stored or stored[0] != _NOT_TEXT:
        try:
            return Preview(str(stored, "utf-8"), is_exact=True)
        except UnicodeDecodeError:  # it has surrogates
            return Preview(str(stored, "utf-8", "replace"), is_exact=False)
    end = end_of_attachments(stored)
    value = _unpack(stored[end or 1 :])
    if isinstance(value, _AttachedBytes):
        value = bytes(attachment_at(stored[:end], value.offset, value.size))
    if value is None or isinstance(value, bytes):
        return Preview(value, is_exact=True)
    return Preview(as_json(value), is_exact=False)


def as_json(value: Any) -> str:
    """A value as JSON, or as Python shows it if JSON cannot hold it."""
    try:
        return json.encode(value, enc_hook=str).decode()
    except (TypeError, ValueError, RecursionError):
        return ascii(value)


def _unpack(data: memoryview) -> Any:
    return msgpack.decode(data, ext_hook=_describe)


def _describe(code: int, data: memoryview) -> Any:
    """The plain value of an extension, or else a few words on what it holds."""
    match code:
        case Ext.TUPLE | Ext.SET | Ext.FROZENSET | Ext.PAIRS:
            return _unpack(data)
        case Ext.BIG_INT | Ext.COMPLEX | Ext.ATTACHMENT:
            return _unpack(data)
        case Ext.SURROGATES:
            return str(data, "utf-8", "replace")
        case Ext.ATTACHED_BYTES:
            return _AttachedBytes(*_unpack(data))
        case Ext.BYTEARRAY:
            return f"<{len(data)} bytes>"
        case Ext.OBJECT_ARRAY:
            return _unpack(data)[1]
        case Ext.IMAGE:
            return "<{} image of {}x{}>".format(*_unpack(data)[:3])
        case Ext.TENSOR:
            return "<{} tensor of shape {}>".format(*_unpack(data)[:2])
        case Ext.ARRAY | Ext.NUMPY_SCALAR:
            dtype, shape, content = _unpack(data)
            if not shape and np.dtype(dtype).kind in "biuf":
                return np.frombuffer(content, dtype).item()
            return f"<{np.dtype(dtype)} array of shape {shape}>"
    return "<pickle>"
