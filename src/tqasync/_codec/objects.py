"""Encodes Python values as bytes, such that equal values of the same types come back.

A string is its UTF-8. Anything else is 0xFF, which UTF-8 never holds, and then MessagePack, with an
extension for each type that MessagePack would change or refuse. What is left needs pickle.
"""

import ctypes
import logging
import pickle
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from msgspec import msgpack

from tqasync._codec.images import ImageParts, has_other_frames, image_of, is_image, parts_of
from tqasync._codec.nesting import TOO_DEEP, Ancestors, NestingError, descend
from tqasync._codec.tensors import ARRAYS, Array, allocate, bytes_of, name_of, torch_dtype
from tqasync.errors import ConfigError, DataLost, Error, SchemaError

logger = logging.getLogger("tqasync.codec.objects")

_MAX_BYTES = 2**32  # of one value, whose size a cell holds in 32 bits
_MIN_VIEW_LENGTH = 16 << 10

# Part of CPython's stable ABI. For an ASCII string it points at the string's own bytes.
_address_of_utf8 = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyUnicode_AsUTF8AndSize", ctypes.pythonapi)
)


class Ext(IntEnum):
    """The MessagePack extension codes, which are stored in blobs."""

    TUPLE = 1
    SET = 2
    FROZENSET = 3
    BYTEARRAY = 4
    BIG_INT = 5
    COMPLEX = 6
    SURROGATES = 7
    TENSOR = 8
    ARRAY = 9
    NUMPY_SCALAR = 10
    OBJECT_ARRAY = 11
    PAIRS = 12
    PICKLE = 13
    IMAGE = 14


_ONE_FRAME = (
    "an image has several frames, and only its current one is stored: "
    "put ImageSequence.all_frames(image) to keep them all"
)
_NOT_TEXT = 0xFF
_CONTAINERS: dict[type, Ext] = {tuple: Ext.TUPLE, set: Ext.SET, frozenset: Ext.FROZENSET}
_CONTAINER_OF: dict[int, type] = {code: kind for kind, code in _CONTAINERS.items()}


class ObjectCodec:
    """Encodes and decodes the values of object fields, using pickle only if `allow_pickle`."""

    def __init__(self, *, allow_pickle: bool) -> None:
        self._allow_pickle = allow_pickle
        self._unpack = msgpack.Decoder(ext_hook=self._decode_ext).decode
        self._pack_into = msgpack.Encoder().encode_into
        self._has_warned = False

    def encode(self, value: Any) -> memoryview:
        if type(value) is str:
            return utf8_of(value)
        data = bytearray([_NOT_TEXT])
        try:
            self._pack_into(self._to_msgpack(value, ()), data, 1)
        except (NestingError, RecursionError) as error:
            refusal = SchemaError(str(error) if isinstance(error, NestingError) else TOO_DEEP)
            if not self._allow_pickle:
                raise refusal from None
            try:
                self._pack_into(self._pickle(value), data, 1)
            except SchemaError:
                raise refusal from None
        return memoryview(data)

    def decode(self, data: memoryview) -> Any:
        """Decode one value. Raises `DataLost` for bytes that `encode` did not make."""
        try:
            if data and data[0] == _NOT_TEXT:
                return self._unpack(data[1:])
            return str(data, "utf-8", "surrogatepass")
        except (Error, MemoryError):
            raise
        except Exception as error:  # msgspec, NumPy and torch each have their own
            raise DataLost(f"the bytes are no value: {error!r:.200}") from error

    def _to_msgpack(self, value: Any, ancestors: Ancestors) -> Any:
        """The value in types that MessagePack keeps unchanged, with extensions for the rest."""
        kind = type(value)
        if kind is str:
            return value if value.isascii() else _escape_surrogates(value)
        if value is None or kind in (float, bool, bytes):
            return value
        if kind is int:
            if -(2**63) <= value < 2**64:
                return value
            return self._ext(Ext.BIG_INT, hex(value), ())
        # A loop takes one frame of Python's stack for each level, where a comprehension takes two.
        if kind is list:
            inner, items = descend(value, ancestors), []
            for item in value:
                items.append(self._to_msgpack(item, inner))
            return items
        if kind is dict:
            inner, entries = descend(value, ancestors), {}
            for key in value:
                if type(key) is not str or not key.isascii():
                    return self._ext(Ext.PAIRS, list(map(list, value.items())), inner)
            for key, item in value.items():
                entries[key] = self._to_msgpack(item, inner)
            return entries
        if kind in _CONTAINERS:
            return self._ext(_CONTAINERS[kind], list(value), descend(value, ancestors))
        if kind is bytearray:
            return msgpack.Ext(Ext.BYTEARRAY.value, value)
        if kind is complex:
            return self._ext(Ext.COMPLEX, [value.real, value.imag], ())
        if isinstance(value, ARRAYS) and _is_too_large(value):
            raise SchemaError(
                "holds 4 GiB or more in one object: give its arrays fields of their own"
            )
        if isinstance(value, torch.Tensor):
            parts = [name_of(value.dtype), list(value.shape), bytes_of(value)]
            return msgpack.Ext(Ext.TENSOR.value, msgpack.encode(parts))
        if kind is np.ndarray and value.dtype == object:
            parts = [list(value.shape), value.ravel().tolist()]
            return self._ext(Ext.OBJECT_ARRAY, parts, descend(value, ancestors))
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
            code = Ext.ARRAY if kind is np.ndarray else Ext.NUMPY_SCALAR
            array = np.asarray(value)
            return self._ext(code, [array.dtype.str, list(array.shape), array.tobytes()], ())
        if is_image(value):
            image = list(parts_of(value))
            if not self._has_warned and has_other_frames(value):
                self._has_warned = True
                logger.warning(_ONE_FRAME)
            return self._ext(Ext.IMAGE, image, descend(value, ancestors))
        return self._pickle(value)

    def _ext(self, code: Ext, value: Any, ancestors: Ancestors) -> msgpack.Ext:
        return msgpack.Ext(code.value, msgpack.encode(self._to_msgpack(value, ancestors)))

    def _pickle(self, value: Any) -> msgpack.Ext:
        what = f"a {type(value).__module__}.{type(value).__qualname__}"
        if not self._allow_pickle:
            raise SchemaError(
                f"holds {what}, which needs pickle: use plain values, or pass "
                "`allow_pickle=True` to the writer and to every reader"
            )
        try:
            return msgpack.Ext(Ext.PICKLE.value, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            raise SchemaError(f"holds {what} that cannot be pickled: {error}") from error

    def _unpickle(self, data: memoryview) -> Any:
        if not self._allow_pickle:
            raise ConfigError("holds pickled values: pass `allow_pickle=True` to read them")
        try:
            return pickle.loads(data)
        except Exception as error:  # most likely this process lacks a class, and nothing is lost
            raise ConfigError(f"holds a value that cannot be unpickled here: {error!r}") from error

    def _decode_ext(self, code: int, data: memoryview) -> Any:
        match code:
            case Ext.PICKLE:
                return self._unpickle(data)
            case Ext.BYTEARRAY:
                return bytearray(data)
            case Ext.SURROGATES:
                return str(data, "utf-8", "surrogatepass")
        value = self._unpack(data)
        match code:
            case Ext.TUPLE | Ext.SET | Ext.FROZENSET:
                return _CONTAINER_OF[code](value)
            case Ext.PAIRS:
                return dict(value)
            case Ext.BIG_INT:
                return int(value, 16)
            case Ext.COMPLEX:
                return complex(*value)
            case Ext.TENSOR:
                dtype, shape, content = torch_dtype(value[0]), value[1], value[2]
                tensor, memory = allocate(len(content) // dtype.itemsize, dtype, pinned=False)
                memory[:] = content
                return tensor.view(shape)
            case Ext.ARRAY | Ext.NUMPY_SCALAR:
                array = np.frombuffer(value[2], value[0]).reshape(value[1]).copy()
                return array if code == Ext.ARRAY else array[()]
            case Ext.OBJECT_ARRAY:
                return np.fromiter(value[1], object).reshape(value[0])
            case Ext.IMAGE:
                return image_of(ImageParts(*value))
        raise ConfigError("was written by a newer release of tqasync: upgrade this one")


def _is_too_large(array: Array) -> bool:
    """Whether no blob can hold an array. If it is expanded, a copy could exhaust the memory."""
    items = array.size if isinstance(array, np.ndarray) else array.numel()
    return items * array.dtype.itemsize >= _MAX_BYTES


def _escape_surrogates(value: str) -> str | msgpack.Ext:
    try:
        value.encode()
    except UnicodeEncodeError:
        return msgpack.Ext(Ext.SURROGATES.value, value.encode("utf-8", "surrogatepass"))
    return value


class _StringBuffer(ctypes.Array[ctypes.c_ubyte]):
    """A string's bytes and whatever follows them. A view keeps this, and so the string, alive."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 46  # ctypes would make a class for each length

    __slots__ = ("text",)  # each object that outlives a row brings a full collection nearer
    text: str


def utf8_of(text: str) -> memoryview:
    """A string's UTF-8, without a copy where CPython already holds it that way.

    A put holds all its values at once, and copying them into fresh pages would dominate it.
    """
    if len(text) >= _MIN_VIEW_LENGTH and text.isascii():
        buffer = _StringBuffer.from_address(_address_of_utf8(text, None))
        buffer.text = text
        return memoryview(buffer).cast("B")[: len(text)].toreadonly()
    return memoryview(text.encode("utf-8", "surrogatepass"))
