"""Copies a put's columns, so that its caller may change them before they are encoded.

The values are copied, and not their encoding: that depends on a schema which may change before the
commit, and a refused row goes back to its caller as it was given.
"""

import copy
import math
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tqasync._codec.columns import RaggedColumn
from tqasync._codec.nesting import Ancestors, NestingError, descend
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensors import allocate, bytes_of, check_plain
from tqasync._codec.torch_private import JaggedOffsets
from tqasync._schema import show_field
from tqasync.errors import SchemaError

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
            if (array := _view_of(values)) is not None:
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
        if (array := _view_of(tensor)) is not None:
            return torch.from_numpy(self._array(array))
        check_plain(tensor)
        self._count(tensor.nbytes + _ARRAY_BYTES)
        flat, memory = allocate(tensor.numel(), tensor.dtype, pinned=False)
        memory[:] = bytes_of(tensor)
        return flat.view(tensor.shape)

    def _jagged(self, jagged: Any) -> torch.Tensor:
        axis = [isinstance(size, int) for size in jagged.shape[1:]].index(False)
        if jagged.lengths() is None:
            offsets = jagged.offsets().tolist()
            values = jagged.values().narrow(axis, offsets[0], offsets[-1] - offsets[0])
            sizes = [stop - start for start, stop in pairwise(offsets)]
        else:  # a view with gaps between its rows
            rows = jagged.detach().unbind()
            values, sizes = torch.cat(rows, axis), [row.shape[axis] for row in rows]
        bounds = torch.from_numpy(np.cumsum([0, *sizes]))
        return JaggedOffsets(bounds, min(sizes), max(sizes)).jagged(self._tensor(values), axis + 1)

    def _object(self, value: Any) -> Any:
        """Copy a value as a reader would get it, which works for all that can be stored."""
        pieces = self._objects.encode(value)
        self._count(sum(map(len, pieces)) + _ARRAY_BYTES)
        return self._objects.decode(memoryview(bytearray().join(pieces)))

    def _count(self, nbytes: int) -> None:
        self.nbytes += nbytes
        if self.nbytes > self._limit:
            raise TooLarge


def _view_of(tensor: torch.Tensor) -> NDArray[Any] | None:
    try:
        return tensor.numpy()
    except (TypeError, RuntimeError):  # not plain, on a device, in a graph, or unknown to NumPy
        return None


def with_tensors(columns: dict[str, Any], tensors: list[str]) -> dict[str, Any]:
    """A `ColumnCopier`'s copies, with its `tensors` as tensors again."""
    return columns | {name: torch.from_numpy(columns[name]) for name in tensors}
