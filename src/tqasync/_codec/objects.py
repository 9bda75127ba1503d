"""Encodes Python values as bytes, such that equal values of the same types come back.

A string is its UTF-8. Anything else is 0xFF, which UTF-8 never holds, and then MessagePack, with an
extension for each type that MessagePack would change or refuse. What is left needs pickle.
Large arrays, images and bytes are attachments, which encoding does not copy.
"""

import ctypes
import io
import logging
import pickle
from collections.abc import Iterable
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from numpy.typing import NDArray

from tqasync._codec.attachments import (
    MAX_VALUE_BYTES,
    MIN_ATTACHMENT_BYTES,
    TOO_LARGE,
    Attachments,
    attachment_at,
    end_of_attachments,
)
from tqasync._codec.images import ImageParts, has_other_frames, image_of, is_image, parts_of
from tqasync._codec.nesting import TOO_DEEP, Ancestors, NestingError, descend
from tqasync._codec.tensors import ARRAYS, Array, bytes_of, flat_tensor, name_of, torch_dtype
from tqasync._codec.torch_private import TensorUnpickler
from tqasync.errors import ConfigError, DataLost, Error, SchemaError

logger = logging.getLogger("tqasync.codec.objects")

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
    WITH_ATTACHMENTS = 15
    ATTACHMENT = 16
    ATTACHED_BYTES = 17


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
        self._unpacker = _Unpacker(allow_pickle, memoryview(b""))
        self._pack_into = msgpack.Encoder().encode_into
        self._has_warned = False

    def encode(self, value: Any) -> list[memoryview]:
        """Encode one value as pieces that go end to end. They may be views of its arrays."""
        if type(value) is str:
            return utf8_of((value,))
        data, attachments = bytearray([_NOT_TEXT]), Attachments()
        try:
            self._pack_into(self._to_msgpack(value, (), attachments), data, 1)
        except (NestingError, RecursionError) as error:
            refusal = SchemaError(str(error) if isinstance(error, NestingError) else TOO_DEEP)
            if not self._allow_pickle:
                raise refusal from None
            try:
                self._pack_into(self._pickle(value), data, 1)
            except SchemaError:
                raise refusal from None
            return [memoryview(data)]
        packed = memoryview(data)
        return attachments.around(packed[1:]) if attachments.pieces else [packed]

    def decode(self, data: memoryview) -> Any:
        """Decode one value. Raises `DataLost` for bytes that `encode` did not make.

        If `data` is writable, the value's large arrays are views of it.
        """
        try:
            if not data or data[0] != _NOT_TEXT:
                return str(data, "utf-8", "surrogatepass")
            if end := end_of_attachments(data):
                return _Unpacker(self._allow_pickle, data[:end]).unpack(data[end:])
            return self._unpacker.unpack(data[1:])
        except (Error, MemoryError):
            raise
        except Exception as error:  # msgspec, NumPy and torch each have their own
            raise DataLost(f"the bytes are no value: {error!r:.200}") from error

    def _to_msgpack(self, value: Any, ancestors: Ancestors, attachments: Attachments) -> Any:
        """The value in types that MessagePack keeps unchanged, with extensions for the rest."""
        kind = type(value)
        if kind is str:
            return value if value.isascii() else _escape_surrogates(value)
        if value is None or kind in (float, bool):
            return value
        if kind is int:
            return value if -(2**63) <= value < 2**64 else _ext(Ext.BIG_INT, hex(value))
        if kind is bytes:
            return _content(memoryview(value), attachments, Ext.ATTACHED_BYTES)
        # A loop takes one frame of Python's stack for each level, where a comprehension takes two.
        if kind is list:
            inner, items = descend(value, ancestors), []
            for item in value:
                items.append(self._to_msgpack(item, inner, attachments))
            return items
        if kind is dict:
            inner, entries = descend(value, ancestors), {}
            for key in value:
                if type(key) is not str or not key.isascii():
                    pairs = list(map(list, value.items()))
                    return _ext(Ext.PAIRS, self._to_msgpack(pairs, inner, attachments))
            for key, item in value.items():
                entries[key] = self._to_msgpack(item, inner, attachments)
            return entries
        if kind in _CONTAINERS:
            inner = descend(value, ancestors)
            return _ext(_CONTAINERS[kind], self._to_msgpack(list(value), inner, attachments))
        if kind is bytearray:  # not attached, since a view would keep its owner from resizing it
            return msgpack.Ext(Ext.BYTEARRAY.value, value)
        if kind is complex:
            return _ext(Ext.COMPLEX, [value.real, value.imag])
        if isinstance(value, ARRAYS) and _is_too_large(value):
            raise SchemaError(TOO_LARGE)
        if isinstance(value, torch.Tensor):
            dtype, shape = name_of(value.dtype), list(value.shape)
            return _ext(Ext.TENSOR, [dtype, shape, _content(bytes_of(value), attachments)])
        if kind is np.ndarray and value.dtype == object:
            inner, parts = descend(value, ancestors), [list(value.shape), value.ravel().tolist()]
            return _ext(Ext.OBJECT_ARRAY, self._to_msgpack(parts, inner, attachments))
        if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind not in "OVT":
            code, array = Ext.ARRAY if kind is np.ndarray else Ext.NUMPY_SCALAR, np.asarray(value)
            content = _content(_stored_bytes(array), attachments)
            return _ext(code, [array.dtype.str, list(array.shape), content])
        if is_image(value):
            return _ext(Ext.IMAGE, self._image(value, descend(value, ancestors), attachments))
        return self._pickle(value)

    def _image(self, image: Any, ancestors: Ancestors, attachments: Attachments) -> ImageParts:
        parts = parts_of(image)
        if not self._has_warned and has_other_frames(image):
            self._has_warned = True
            logger.warning(_ONE_FRAME)
        others = self._to_msgpack(list(parts._replace(pixels=b"")), ancestors, attachments)
        return ImageParts(*others)._replace(pixels=_content(memoryview(parts.pixels), attachments))

    def _pickle(self, value: Any) -> msgpack.Ext:
        what = f"a {type(value).__module__}.{type(value).__qualname__}"
        if not self._allow_pickle:
            raise SchemaError(
                f"holds {what}, which needs pickle: use plain values, or pass "
                "`allow_pickle=True` to the producer's `connect` and to every reader's"
            )
        try:
            return msgpack.Ext(Ext.PICKLE.value, pickle.dumps(value, pickle.HIGHEST_PROTOCOL))
        except Exception as error:
            raise SchemaError(f"holds {what} that cannot be pickled: {error}") from error


class _Unpacker:
    """Decodes MessagePack with our extensions, for a value that has these attachments."""

    def __init__(self, allow_pickle: bool, attached: memoryview) -> None:
        self._allow_pickle = allow_pickle
        self._attached = attached

    def unpack(self, data: memoryview) -> Any:
        # A decoder kept here would make a cycle, which holds the attachments until a collection.
        return msgpack.decode(data, ext_hook=self._decode_ext)

    def _unpickle(self, data: memoryview) -> Any:
        if not self._allow_pickle:
            raise ConfigError("holds pickled values: pass `allow_pickle=True` to read them")
        try:
            return TensorUnpickler(io.BytesIO(data)).load()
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
        value = self.unpack(data)
        match code:
            case Ext.TUPLE | Ext.SET | Ext.FROZENSET:
                return _CONTAINER_OF[code](value)
            case Ext.PAIRS:
                return dict(value)
            case Ext.BIG_INT:
                return int(value, 16)
            case Ext.COMPLEX:
                return complex(*value)
            case Ext.ATTACHMENT:
                return attachment_at(self._attached, *value)
            case Ext.ATTACHED_BYTES:
                return bytes(attachment_at(self._attached, *value))
            case Ext.TENSOR:
                dtype, shape, content = torch_dtype(value[0]), value[1], _writable(value[2])
                return flat_tensor(content, dtype).view(shape)
            case Ext.ARRAY | Ext.NUMPY_SCALAR:
                array = np.frombuffer(value[2], value[0]).reshape(value[1])
                array = array if array.flags.writeable else array.copy()
                return array if code == Ext.ARRAY else array[()]
            case Ext.OBJECT_ARRAY:
                return np.fromiter(value[1], object).reshape(value[0])
            case Ext.IMAGE:
                return image_of(ImageParts(*value))
            case Ext.WITH_ATTACHMENTS:
                raise ValueError("only a whole value can have attachments")
        raise ConfigError("was written by a newer release of tqasync: upgrade this one")


def _ext(code: Ext, value: Any) -> msgpack.Ext:
    return msgpack.Ext(code.value, msgpack.encode(value))


def _content(data: memoryview, attachments: Attachments, code: Ext = Ext.ATTACHMENT) -> Any:
    """Some bytes for MessagePack: themselves if they are few, or else where they are attached."""
    return data if len(data) < MIN_ATTACHMENT_BYTES else _ext(code, attachments.add(data))


def _stored_bytes(array: NDArray[Any]) -> memoryview:
    """An array's items in C order and in its own byte order. A view, if it is large."""
    if array.nbytes < MIN_ATTACHMENT_BYTES:
        return memoryview(array.tobytes())
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _writable(content: bytes | memoryview) -> memoryview:
    """Some bytes in place if a tensor may keep and change them, or else a copy."""
    view = memoryview(content)
    return np.frombuffer(view, np.uint8).copy().data if view.readonly else view


def _is_too_large(array: Array) -> bool:
    """Whether no blob can hold an array. If it is expanded, a copy could exhaust the memory."""
    items = array.size if isinstance(array, np.ndarray) else array.numel()
    return items * array.dtype.itemsize >= MAX_VALUE_BYTES


def _escape_surrogates(value: str) -> str | msgpack.Ext:
    try:
        value.encode()
    except UnicodeEncodeError:
        return msgpack.Ext(Ext.SURROGATES.value, value.encode("utf-8", "surrogatepass"))
    return value


class _AddressSpace(ctypes.Array[ctypes.c_ubyte]):
    """All of the process's memory. A view keeps this, and so some strings in it, alive."""

    _type_ = ctypes.c_ubyte
    _length_ = 1 << 62  # ctypes would make a class for each length

    __slots__ = ("texts",)
    texts: list[str]


def utf8_of(texts: Iterable[str]) -> list[memoryview]:
    """Each string's UTF-8, without a copy where CPython already holds it that way.

    A put holds all its values at once, and copying them into fresh pages would dominate it.
    """
    buffers: list[memoryview] = []
    viewed: list[str] = []
    for text in texts:
        if len(text) >= _MIN_VIEW_LENGTH and text.isascii():
            if not viewed:  # one owner for all, since each object brings a full collection nearer
                owner = _AddressSpace.from_address(1)  # not 0, which stands for no memory
                owner.texts, memory = viewed, memoryview(owner).cast("B").toreadonly()
            viewed.append(text)
            start = _address_of_utf8(text, None) - 1
            buffers.append(memory[start : start + len(text)])
        else:
            buffers.append(memoryview(text.encode("utf-8", "surrogatepass")))
    return buffers


def are_strings(values: Iterable[memoryview]) -> bool:
    """Whether all these stored values start as strings do."""
    return not any(value and value[0] == _NOT_TEXT for value in values)


def strings_of(values: Iterable[memoryview]) -> list[str] | None:
    """Decode stored strings. None if the bytes of one are no string."""
    try:
        return [str(value, "utf-8", "surrogatepass") for value in values]
    except UnicodeDecodeError:
        return None
