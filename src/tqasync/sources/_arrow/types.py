"""Chooses the decoder for an Arrow type, and knows the extension types.

An extension type is a class only in a process that has imported its library. In any other, its name
and parameters are in the metadata of its Arrow field. Both give the same decoder.
"""

import json
import pickletools
import re
from collections.abc import Callable
from typing import Any, NamedTuple
from uuid import UUID

import pyarrow as pa
from pyarrow import types

from tqasync._schema import Field
from tqasync.sources._arrow.arrays import dtype_of, is_list
from tqasync.sources._arrow.decoders import (
    Cast,
    Converted,
    Decoder,
    List,
    Map,
    Number,
    Struct,
    Union,
)
from tqasync.sources._arrow.tensors import FlatTensor, NestedTensor, VariableTensor
from tqasync.sources._pickled import Pickle

_INTERVAL_PARTS = ("months", "days", "nanoseconds")


class _Extension(NamedTuple):
    """An extension type's storage type, with the decoder for that, and its parameters."""

    kind: Any
    storage: Decoder
    metadata: bytes


class Unknown(Converted):
    """An extension type that is not understood, and so comes as it is stored."""

    def __init__(self, name: str, storage: Decoder) -> None:
        super().__init__(storage, lambda value: value)
        self.name = name
        self.field = storage.field

    def numbers(self, array: Any, dtype: str) -> Any:
        return self.children[0].numbers(array, dtype)


class RayObjects(Converted):
    """Ray's Python objects, which stay pickled here."""

    def __init__(self, storage: Decoder) -> None:
        super().__init__(storage, Pickle)


class _Bool8(Converted):
    """Booleans that are stored as bytes."""

    field = Field("dense", "bool")

    def __init__(self, storage: Decoder) -> None:
        super().__init__(storage, bool)


def decoder_of(column: Any) -> Decoder:
    """The decoder for an Arrow field."""
    metadata = column.metadata or {}
    name = metadata.get(b"ARROW:extension:name")
    if name is None or isinstance(column.type, pa.BaseExtensionType):
        return _decoder_of_type(column.type)
    parameters = metadata.get(b"ARROW:extension:metadata", b"")
    return _decoder_of_extension(name.decode(errors="replace"), column.type, parameters)


def _decoder_of_type(kind: Any) -> Decoder:
    if dtype := dtype_of(kind):
        return Number(dtype)
    if is_list(kind):
        size = kind.list_size if types.is_fixed_size_list(kind) else -1
        return List(decoder_of(kind.value_field), size)
    if types.is_struct(kind):
        return Struct(*map(decoder_of, kind))
    if isinstance(kind, pa.BaseExtensionType):
        return _decoder_of_extension(kind.extension_name, kind.storage_type, _metadata_of(kind))
    if types.is_dictionary(kind):
        return _decoder_of_type(kind.value_type)
    if types.is_run_end_encoded(kind):
        return decoder_of(kind.field(1))
    if types.is_map(kind):
        return Map(decoder_of(kind.key_field), decoder_of(kind.item_field))
    if types.is_union(kind):
        return Union(*map(decoder_of, kind))
    if types.is_duration(kind):
        return Cast(pa.int64())
    if types.is_interval(kind):
        return Converted(Decoder(), lambda parts: dict(zip(_INTERVAL_PARTS, parts, strict=True)))
    return Cast(pa.string()) if types.is_decimal(kind) or types.is_temporal(kind) else Decoder()


def _metadata_of(kind: Any) -> bytes:
    """The parameters of an extension type that this process has a class for."""
    if isinstance(kind, pa.ExtensionType):
        return bytes(kind.__arrow_ext_serialize__())
    if isinstance(kind, pa.FixedShapeTensorType):
        return json.dumps({"shape": kind.shape, "permutation": kind.permutation}).encode()
    # pyarrow has no class for Arrow's variable-shape tensor, and only prints its permutation.
    found = re.search(r"permutation=(\[[\d, ]*\])", str(kind))
    return f'{{"permutation": {found[1]}}}'.encode() if found else b""


def _decoder_of_extension(name: str, kind: Any, metadata: bytes) -> Decoder:
    storage = _decoder_of_type(kind)
    try:
        return _EXTENSIONS[name](_Extension(kind, storage, metadata))
    except (LookupError, ValueError, TypeError, AttributeError, ImportError):
        # Also a known name whose storage or parameters are not as that name promises.
        return Unknown(name, storage)


def _fixed_shape_tensor(extension: _Extension) -> Decoder:
    parameters = json.loads(extension.metadata)
    item, shape = decoder_of(extension.kind.value_field), tuple(parameters["shape"])
    return FlatTensor(extension.storage, item, shape, parameters.get("permutation"))


def _variable_shape_tensor(extension: _Extension) -> Decoder:
    permutation = json.loads(extension.metadata or "{}").get("permutation")
    item = decoder_of(extension.kind["data"].type.value_field)
    shape = (-1,) * extension.kind["shape"].type.list_size
    return VariableTensor(extension.storage, item, shape, permutation)


def _ray_tensor(extension: _Extension) -> Decoder:
    shape = _ray_integers(extension.metadata)
    return FlatTensor(extension.storage, _ray_item(extension.kind), shape)


def _ray_variable_tensor(extension: _Extension) -> Decoder:
    (axes,), item = _ray_integers(extension.metadata), _ray_item(extension.kind["data"].type)
    return VariableTensor(extension.storage, item, (-1,) * axes)


def _ray_integers(metadata: bytes) -> tuple[int, ...]:
    """The shape or rank of a Ray tensor. Ray 2.49 to 2.54 pickled it, which is only scanned."""
    if metadata.startswith(b"\x80"):
        opcodes = pickletools.genops(metadata)
        return tuple(int(value or 0) for op, value, _ in opcodes if op.name.startswith("BININT"))
    value = json.loads(metadata)
    return tuple(value) if isinstance(value, list) else (value,)


def _ray_item(lists: Any) -> Decoder:
    if types.is_fixed_size_binary(lists.value_type):  # the bytes of a NumPy string
        return Converted(Decoder(), lambda data: data.decode("utf-32-le").rstrip("\0"))
    return decoder_of(lists.value_field)


def _hugging_face_array(extension: _Extension) -> Decoder:
    sizes, _ = json.loads(extension.metadata)
    item = extension.storage
    for _ in sizes:
        (item,) = item.children
    shape = tuple(-1 if size is None else size for size in sizes)
    return NestedTensor(extension.storage, item, shape)


def _period(extension: _Extension) -> Decoder:
    from pandas import Period

    frequency = json.loads(extension.metadata)["freq"]
    return Converted(extension.storage, lambda n: str(Period(ordinal=n, freq=frequency)))


def _interval(extension: _Extension) -> Decoder:
    closed = json.loads(extension.metadata)["closed"]
    return Converted(extension.storage, lambda ends: ends | {"closed": closed})


_EXTENSIONS: dict[str, Callable[[_Extension], Decoder]] = {
    "arrow.bool8": lambda extension: _Bool8(extension.storage),
    "arrow.fixed_shape_tensor": _fixed_shape_tensor,
    "arrow.json": lambda extension: Converted(extension.storage, json.loads),
    "arrow.uuid": lambda extension: Converted(
        extension.storage, lambda data: str(UUID(bytes=data))
    ),
    "arrow.variable_shape_tensor": _variable_shape_tensor,
    "pandas.interval": _interval,
    "pandas.period": _period,
    "ray.data.arrow_pickled_object": lambda extension: RayObjects(extension.storage),
    "ray.data.arrow_tensor": _ray_tensor,
    "ray.data.arrow_tensor_v2": _ray_tensor,
    "ray.data.arrow_variable_shaped_tensor": _ray_variable_tensor,
    **{
        f"datasets.features.features.Array{axes}DExtensionType": _hugging_face_array
        for axes in range(2, 6)
    },
}
