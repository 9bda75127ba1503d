"""Decoders for the tensor types of Arrow, Ray and Hugging Face."""

from collections.abc import Sequence
from math import prod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tqasync._codec.columns import RaggedColumn
from tqasync._schema import OBJECTS, Field, show_shape
from tqasync.sources._arrow.arrays import flatten, has_nulls, numbers_of, offsets_of, unwrap
from tqasync.sources._arrow.decoders import Decoder, Numbers
from tqasync.sources._indexing import Indices

Shape: TypeAlias = tuple[int, ...]


class Tensor(Decoder):
    """Tensors, as NumPy arrays, or as nested lists if they hold anything but numbers.

    `shape` is the stored one, with -1 on each axis that may vary. Axis i of a tensor is the stored
    axis `permutation[i]`. The field may have several ragged axes, until a scan narrows it.
    """

    is_plain = False

    def __init__(
        self,
        storage: Decoder,
        item: Decoder,
        shape: Shape,
        permutation: Sequence[int] | None = None,
    ) -> None:
        self.children = [storage]
        self._item = item
        self._shape = shape
        self._axes = list(permutation or range(len(shape)))
        if item.field.kind == "dense" and not item.field.shape:
            logical = tuple(shape[axis] for axis in self._axes)
            self.field = Field("ragged" if -1 in shape else "dense", item.field.dtype, logical)

    def shapes(self, array: Any) -> set[Shape]:
        """The distinct shapes of rows that have no nulls."""
        shapes, _ = self._split(unwrap(array))
        return set(map(tuple, shapes[:, self._axes].tolist()))

    def numbers(self, array: Any, dtype: str) -> Numbers:
        shapes, items = self._split(unwrap(array))
        flat = np.asarray(self._item.numbers(items, dtype))
        if self.field.kind == "dense":
            stored = flat.reshape(len(shapes), *self._shape)
            return np.ascontiguousarray(stored.transpose(0, *(axis + 1 for axis in self._axes)))
        if -1 not in self._shape[1:] and self._axes == sorted(self._axes):
            offsets = np.append(0, shapes[:, 0].cumsum())
            return RaggedColumn(flat.reshape(offsets[-1], *self._shape[1:]), offsets)
        return self._arrays(shapes, flat)

    def _values(self, array: Any) -> list[Any]:
        if array.null_count:
            rows = iter(self._values(array.drop_null()))
            return [next(rows) if valid else None for valid in array.is_valid().to_pylist()]
        if self.field == OBJECTS or has_nulls(array):
            return self._lists(array)
        shapes, items = self._split(array)
        return self._arrays(shapes, np.asarray(self._item.numbers(items, self.field.dtype)))

    def _lists(self, array: Any) -> list[Any]:
        shapes, items = self._split(array)
        flat = np.fromiter(self._item.values(items), object, len(items))
        return [row.tolist() for row in self._arrays(shapes, flat)]

    def _arrays(self, shapes: Indices, flat: NDArray[Any]) -> list[NDArray[Any]]:
        stops = shapes.prod(axis=1).cumsum().tolist()
        return [
            np.asarray(
                flat[stop - prod(shape) : stop].reshape(shape).transpose(self._axes), order="C"
            )
            for shape, stop in zip(shapes.tolist(), stops, strict=True)
        ]

    def _split(self, array: Any) -> tuple[Indices, Any]:
        """The stored shape of each row, and the items of all rows as one array."""
        raise NotImplementedError

    def _items(self, lists: Any, lengths: int | Indices) -> Any:
        """The items of lists that must have these lengths."""
        if lists.null_count or (np.diff(offsets_of(lists)) != lengths).any():
            raise ValueError(f"a tensor does not have its shape, {show_shape(self._shape)}")
        return unwrap(flatten(lists))


class FlatTensor(Tensor):
    """Tensors of one shape, each stored as a flat list: Arrow's and Ray's."""

    def _split(self, array: Any) -> tuple[Indices, Any]:
        shapes = np.full((len(array), len(self._shape)), self._shape, np.int64)
        return shapes, self._items(array, prod(self._shape))


class VariableTensor(Tensor):
    """Tensors that are each stored as a struct of flat `data` and a `shape`: Arrow's and Ray's."""

    def _split(self, array: Any) -> tuple[Indices, Any]:
        sizes = self._items(array.field("shape"), len(self._shape))
        shapes = numbers_of(sizes, "int64").reshape(len(array), len(self._shape))
        return shapes, self._items(array.field("data"), shapes.prod(axis=1))


class NestedTensor(Tensor):
    """Tensors that are stored as nested lists, whose first axis may vary: Hugging Face's."""

    def _split(self, array: Any) -> tuple[Indices, Any]:
        shapes = np.full((len(array), len(self._shape)), self._shape, np.int64)
        if self._shape[0] < 0:
            shapes[:, 0] = np.diff(offsets_of(array))
        items = self._items(array, shapes[:, 0])
        for size in self._shape[1:]:
            items = self._items(items, size)
        return shapes, items

    def _lists(self, array: Any) -> list[Any]:
        return self.children[0].values(array)
