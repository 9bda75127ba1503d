"""Converts between stored columns and Arrow's arrays, with no loop in Python over numbers."""

from contextlib import suppress
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from tqasync._codec.column_encoder import item_bytes
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.previews import preview
from tqasync._codec.stored_columns import StoredColumn
from tqasync._codec.tensors import flat_tensor
from tqasync._schema import OBJECTS, Field

TEXT, BINARY = pa.large_string(), pa.large_binary()

_LARGE_GRID_NUMBERS = 1 << 16
_COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}


class Arrays(NamedTuple):
    """A field's rows in Arrow."""

    plain: pa.Array
    exact: pa.Array | None = None
    """The stored bytes of the objects that `plain` only describes, and null for the others."""


def to_arrow(
    column: StoredColumn, objects_as: pa.DataType | None = None, *, is_typed: bool = False
) -> Arrays:
    """Convert a column. Its objects are `BINARY` if all are bytes, unless `objects_as` says.

    Empty rows fix no type, so a column of only those holds lists of nulls, unless it `is_typed`.
    """
    field = column.field
    if field.kind == "object":
        return _objects_to_arrow(column, objects_as)
    if (dtype := _number_type(field)) is None or _is_large_grid(field):
        return Arrays(_of_buffers(BINARY, column))
    if field.dtype == "bfloat16":  # which is the upper half of a float32
        numbers = (column.array.view(np.uint16).astype(np.uint32) << 16).view(dtype)
    else:
        numbers = column.array.view(dtype)
    shape = _shape_of(field)
    if field.kind == "ragged" and field.axis:
        others = [size for size in shape if size >= 0]
        rows = np.split(numbers.reshape(sum(column.sizes), *others), np.cumsum(column.sizes[:-1]))
        numbers = np.concatenate([np.moveaxis(row, 0, field.axis).ravel() for row in rows])
    is_open = field.shape == (-1,) and not (numbers.size or is_typed)
    array = pa.nulls(0) if is_open else pa.array(numbers)
    for depth in reversed(range(len(shape))):
        array = pa.LargeListArray.from_arrays(_offsets(shape, depth, column.sizes), array)
    return Arrays(array)


def from_arrow(field: Field, sizes: list[int], arrays: Arrays) -> StoredColumn:
    """The inverse of `to_arrow`."""
    array = arrays.plain
    if field.kind == "object":
        return _objects_from_arrow(arrays)
    if (dtype := _number_type(field)) is None or array.type == BINARY:
        return StoredColumn.of(field, sizes, array.to_pylist())
    if not sum(sizes) * item_bytes(field):
        return StoredColumn(field, sizes, flat_tensor(memoryview(b""), torch.uint8))
    shape = _shape_of(field)
    for _ in shape:
        array = array.flatten()
    numbers = array.to_numpy(zero_copy_only=False).view(dtype)
    if field.dtype == "bfloat16":
        numbers = (numbers.view(np.uint32) >> 16).astype(np.uint16)
    rows = [numbers]
    if field.kind == "ragged" and field.axis:
        bounds = pairwise(np.cumsum([0, *sizes]) * -prod(shape))
        rows = [numbers[start:stop].reshape(shape) for start, stop in bounds]
        rows = [np.moveaxis(row, field.axis, 0).ravel() for row in rows]
    return StoredColumn.of(field, sizes, [row.view(np.uint8) for row in rows])


def _number_type(field: Field) -> np.dtype[Any] | None:
    """The type of a tensor field's numbers in Parquet. None if it has none, as for float8."""
    name = "float32" if field.dtype == "bfloat16" else _COMPLEX_PARTS.get(field.dtype, field.dtype)
    return np.dtype(name) if name in np.sctypeDict else None


def _is_large_grid(field: Field) -> bool:
    """Whether rows are like images, which as lists take many times the CPU and the memory."""
    return len(field.shape) > 1 and abs(prod(field.shape)) >= _LARGE_GRID_NUMBERS


def _shape_of(field: Field) -> tuple[int, ...]:
    """The shape of a row's numbers, where a complex one is a pair."""
    return (*field.shape, 2) if field.dtype in _COMPLEX_PARTS else field.shape


def _offsets(shape: tuple[int, ...], depth: int, sizes: list[int]) -> NDArray[np.int64]:
    """The offsets of the lists that are one axis of the rows, which have these ragged sizes."""
    outer = abs(prod(shape[:depth]))
    if shape[depth] < 0:
        return np.concatenate([[0], np.repeat(np.array(sizes, np.int64), outer).cumsum()]).astype(
            np.int64
        )
    lists = outer * (sum(sizes) if -1 in shape[:depth] else len(sizes))
    return np.arange(lists + 1, dtype=np.int64) * shape[depth]


def _of_buffers(kind: pa.DataType, column: StoredColumn) -> pa.Array:
    buffers = [None, pa.py_buffer(column.bounds), pa.py_buffer(column.array)]
    return pa.Array.from_buffers(kind, len(column.sizes), buffers)


def _objects_to_arrow(column: StoredColumn, kind: pa.DataType | None) -> Arrays:
    if kind != BINARY:
        with suppress(pa.ArrowInvalid):  # any object but a string is no UTF-8
            (strings := _of_buffers(TEXT, column)).validate(full=True)
            return Arrays(strings)
    data = column.array.data
    stored = [data[start:stop] for start, stop in pairwise(column.bounds.tolist())]
    previews = list(map(preview, stored))
    types = {type(value) for value, _ in previews if value is not None}
    kind = kind or (BINARY if types == {bytes} else TEXT)
    plain, exact = [], []
    for own, (value, is_exact) in zip(stored, previews, strict=True):
        is_other = value is not None and isinstance(value, bytes) != (kind == BINARY)
        plain.append(f"<{len(value)} bytes>" if is_other and isinstance(value, bytes) else value)
        exact.append(own if is_other or not is_exact else None)
    needs_exact = any(own is not None for own in exact)
    return Arrays(pa.array(plain, kind), pa.array(exact, BINARY) if needs_exact else None)


def _objects_from_arrow(arrays: Arrays) -> StoredColumn:
    plain, encode = arrays.plain.to_pylist(), ObjectCodec(allow_pickle=False).encode
    exact = [None] * len(plain) if arrays.exact is None else arrays.exact.to_pylist()
    pairs = zip(plain, exact, strict=True)
    stored = [b"".join(encode(value)) if own is None else own for value, own in pairs]
    return StoredColumn.of(OBJECTS, list(map(len, stored)), stored)
