"""Copies a put's columns, so that its caller may change them, and joins the copies of many puts.

The values are copied, and not their encoding: that depends on a schema which may change before the
commit, and a refused row goes back to its caller as it was given.
"""

import copy
import math
import sys
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tqasync._codec.columns import RaggedColumn
from tqasync._codec.estimates import least_object_bytes
from tqasync._codec.nesting import Ancestors, NestingError, descend
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensors import allocate, bytes_of, check_plain, name_of, numpy_view
from tqasync._codec.torch_private import JaggedOffsets, jagged_parts
from tqasync._schema import show_field
from tqasync.errors import SchemaError

INLINE_COPY_BYTES = 4 << 20  # copying more would hold up the event loop

_NUMBERS = frozenset([bool, int, float])
_IMMUTABLE = (int, float, complex, type(None), np.number, np.bool_)
_ITEM_BYTES = 40  # of a Python number, and its place in a list
_ARRAY_BYTES = 256  # beside its items


class TooLarge(Exception):
    """The columns take more than the copier's limit."""


class ColumnCopier:
    """Copies the columns of one put to the CPU, and counts the memory that the copies take."""

    __slots__ = ("_limit", "_objects", "nbytes", "tensors")

    def __init__(self, objects: ObjectCodec, limit: float = math.inf) -> None:
        self._objects = objects
        self._limit = limit
        self.nbytes = 0
        self.tensors: list[str] = []
        """The columns that were tensors, and whose copies are NumPy arrays.

        A tensor takes twice as long to make and to encode, and a numeric field stores both alike.
        """

    def copy(self, columns: dict[str, Any]) -> dict[str, Any]:
        """Return the copies. Raises `TooLarge` rather than copy more than the limit."""
        copies = {}
        for name, values in columns.items():
            try:
                copies[name] = self._column(name, values)
            except SchemaError as error:
                raise SchemaError(f"field {show_field(name)} {error}") from error.__cause__
        return copies

    def _column(self, name: str, values: Any) -> Any:
        if isinstance(values, torch.Tensor):
            if (array := numpy_view(values)) is not None:
                self.tensors.append(name)
                return self._array(array)
            return self._jagged(values) if values.is_nested else self._tensor(values)
        if isinstance(values, RaggedColumn):
            return RaggedColumn(self._array(values.values), self._array(values.offsets))
        if not isinstance(values, list):
            return self._array(values)
        try:
            rows = self._list(values, ())
        except (NestingError, RecursionError):  # which the codec refuses, or pickles
            rows = list(map(self._object, values))
        if type(values) is list:
            return rows
        column = copy.copy(values)  # whose class and attributes bear on its field's type
        column[:] = rows
        return column

    def _list(self, values: list[Any], ancestors: Ancestors) -> list[Any]:
        self._count(_ITEM_BYTES * len(values))
        if _NUMBERS.issuperset(map(type, values)):
            return values[:]
        inner, items = descend(values, ancestors), []
        for value in values:
            if type(value) is list:
                value = self._list(value, inner)
            elif isinstance(value, str | bytes):
                self._count(len(value))
            elif isinstance(value, torch.Tensor):
                value = self._tensor(value)
            elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
                value = self._array(value)
            elif not isinstance(value, _IMMUTABLE):
                value = self._object(value)
            items.append(value)
        return items

    def _array(self, array: Any) -> Any:
        self._count(array.nbytes + _ARRAY_BYTES)
        return array.copy()

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        # Not `clone`, whose threads hang in a forked child.
        if (array := numpy_view(tensor)) is not None:
            return torch.from_numpy(self._array(array))
        check_plain(tensor)
        self._count(tensor.nbytes + _ARRAY_BYTES)
        flat, memory = allocate(tensor.numel(), tensor.dtype, pinned=False)
        memory[:] = bytes_of(tensor)
        return flat.view(tensor.shape)

    def _jagged(self, jagged: Any) -> torch.Tensor:
        parts = jagged_parts(jagged, sys.maxsize)
        axis = 0 if parts else [isinstance(size, int) for size in jagged.shape[1:]].index(False)
        if parts or jagged.lengths() is None:
            values, offsets = parts or (jagged.values(), jagged.offsets().tolist())
            values = values.narrow(axis, offsets[0], offsets[-1] - offsets[0])
            sizes = [stop - start for start, stop in pairwise(offsets)]
        else:  # a view with gaps between its rows
            rows = jagged.detach().unbind()
            values, sizes = torch.cat(rows, axis), [row.shape[axis] for row in rows]
        return _jagged_of(self._tensor(values), sizes, axis)

    def _object(self, value: Any) -> Any:
        """Copy a value as a reader would get it, which works for all that can be stored."""
        self._count(least := least_object_bytes(value))  # since encoding may copy its arrays
        pieces = self._objects.encode(value)
        self._count(sum(map(len, pieces)) + _ARRAY_BYTES - least)
        return self._objects.decode(memoryview(bytearray().join(pieces)))

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self._limit:
            raise TooLarge


def with_tensors(columns: dict[str, Any], tensors: list[str]) -> dict[str, Any]:
    """A `ColumnCopier`'s copies, with its `tensors` as tensors again."""
    return columns | {name: torch.from_numpy(columns[name]) for name in tensors}


def join_columns(puts: list[dict[str, Any]]) -> dict[str, Any] | None:
    """Join the copies of some puts of the same fields, converting nothing. None if they differ.

    The result means the same as the puts only where it already has its fields' types.
    """
    joined = {}
    for name in puts[0]:
        parts = [columns[name] for columns in puts]
        kinds = set(map(type, parts))
        if kinds == {list}:
            joined[name] = list(chain.from_iterable(parts))
        elif kinds == {np.ndarray} and (column := _join_arrays(parts)) is not None:
            joined[name] = column
        else:
            return None
    return joined


def _join_arrays(arrays: list[NDArray[Any]]) -> Any:
    """Join columns whose rows differ at most in their length, and are then ragged; else None."""
    dtype, shapes = arrays[0].dtype, [array.shape for array in arrays]
    tail = shapes[0][2:]
    if {(array.dtype, array.ndim) for array in arrays} != {(dtype, len(shapes[0]))}:
        return None
    if name_of(dtype) == "object" or not dtype.isnative or 0 in tail:
        return None
    if len(shapes[0]) > 2 and {shape[2:] for shape in shapes} != {tail}:
        return None
    # Not `np.concatenate`, which gives up the GIL for each array, and then waits for the producer.
    memory = bytearray().join(arrays)  # type: ignore[arg-type]
    items = np.frombuffer(memory, name_of(dtype))  # by name, as torch refuses NumPy's ulonglong
    if len(shapes[0]) == 1:
        return items
    sizes = [shape[1] for shape in shapes for _ in range(shape[0])]
    if min(sizes) == max(sizes):
        return items.reshape(len(sizes), sizes[0], *tail)
    return _jagged_of(torch.from_numpy(items.reshape(-1, *tail)), sizes, 0)


def _jagged_of(values: torch.Tensor, sizes: list[int], axis: int) -> torch.Tensor:
    offsets = torch.from_numpy(np.cumsum([0, *sizes]))
    return JaggedOffsets(offsets, min(sizes), max(sizes)).jagged(values, axis + 1)
