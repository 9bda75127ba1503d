"""Converts Arrow columns to those that `put` takes, with no Python loop over rows of numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from tqasync._codec.columns import ObjectColumn, RaggedColumn
from tqasync._schema import OBJECTS, Field
from tqasync.sources._base import Chunk


def field_of(kind: Any) -> Field:
    """The field for values of this Arrow type, if none of them is null."""
    if types.is_dictionary(kind):
        return field_of(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        # Arrow's and Ray's tensors are flat lists, whose type has the shape in which they lie.
        stored, shape = field_of(kind.storage_type), tuple(getattr(kind, "shape", None) or ())
        is_tensor = shape and None not in shape and len(stored.shape) == 1
        return Field("dense", stored.dtype, shape) if is_tensor else stored
    if types.is_boolean(kind):
        return Field("dense", "bool")
    if types.is_floating(kind):
        return Field("dense", f"float{kind.bit_width}")
    if types.is_integer(kind):
        return Field("dense", str(kind))
    if _is_list(kind) and (inner := field_of(kind.value_type)).kind == "dense":
        if types.is_fixed_size_list(kind):
            return Field("dense", inner.dtype, (kind.list_size, *inner.shape))
        return Field("ragged", inner.dtype, (-1, *inner.shape))
    return OBJECTS


def has_nulls(array: Any) -> bool:
    """Whether the array has a null, at any depth of its lists."""
    if isinstance(array, pa.ChunkedArray):
        return any(map(has_nulls, array.chunks))
    array = _unwrap(array)
    return bool(array.null_count) or (_is_list(array.type) and has_nulls(array.flatten()))


def fields_of(table: Any) -> dict[str, Field]:
    """The field of each column. A column with nulls holds objects, since a tensor cannot."""
    fields = {column.name: field_of(column.type) for column in table.schema}
    return {
        name: OBJECTS if field == OBJECTS or has_nulls(table[name]) else field
        for name, field in fields.items()
    }


def chunk_of(table: Any, fields: Mapping[str, Field]) -> Chunk:
    """A copy of a table or a record batch, which a transform may change."""
    columns = {name: _to_column(table[name], field) for name, field in fields.items()}
    return Chunk(columns, None, table.num_rows)


def _to_column(array: Any, field: Field) -> Any:
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    array = _unwrap(array)
    if field == OBJECTS:
        plain = _plain_type(array.type)
        return ObjectColumn((array if plain == array.type else array.cast(plain)).to_pylist())
    values = _flat_numbers(array, field.dtype)
    if field.kind == "dense":
        return values.reshape(len(array), *field.shape)
    if types.is_fixed_size_list(array.type):
        offsets = np.arange(len(array) + 1) * array.type.list_size
    else:
        offsets = _flat_numbers(array.offsets, "int64")
        offsets -= offsets[0]
    return RaggedColumn(values.reshape(offsets[-1], *field.shape[1:]), offsets)


def _flat_numbers(array: Any, dtype: str) -> NDArray[Any]:
    """A flat copy of the numbers in an array, whose lists may be nested."""
    while _is_list(array.type):
        array = _unwrap(array.flatten())
    if not len(array):
        return np.empty(0, dtype)
    # Arrow's own `to_numpy` imports pandas, which takes longer than many batches do.
    data, first = array.buffers()[1], array.offset
    if types.is_boolean(array.type):
        bits = np.frombuffer(data, np.uint8)[first // 8 : (first + len(array) + 7) // 8]
        return np.unpackbits(bits, bitorder="little")[first % 8 :][: len(array)].astype(dtype)
    stored = np.dtype(field_of(array.type).dtype)
    return np.frombuffer(data, stored, len(array), first * stored.itemsize).astype(dtype)


def index_array(rows: NDArray[np.int64]) -> Any:
    """Row indices as an Arrow array for `take`, made without importing pandas."""
    return pa.Array.from_buffers(pa.int64(), len(rows), [None, pa.py_buffer(rows.astype(np.int64))])


def _unwrap(array: Any) -> Any:
    """The array without its extension type or dictionary encoding."""
    if isinstance(array, pa.ExtensionArray):
        return _unwrap(array.storage)
    return array.dictionary_decode() if isinstance(array, pa.DictionaryArray) else array


def _is_list(kind: Any) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind))


def _plain_type(kind: Any) -> Any:
    """The type with text for dates and decimals, which as Python's objects would need pickle."""
    if types.is_duration(kind):
        return pa.int64()
    if types.is_decimal(kind) or (types.is_temporal(kind) and not types.is_interval(kind)):
        return pa.string()
    if types.is_struct(kind):
        return pa.struct([part.with_type(_plain_type(part.type)) for part in kind])
    if _is_list(kind) and (inner := _plain_type(kind.value_type)) != kind.value_type:
        return pa.large_list(inner)
    return kind
