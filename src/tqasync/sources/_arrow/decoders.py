"""Decoders for Arrow's built-in types. A nested type has a tree of them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tqasync._codec.columns import RaggedColumn
from tqasync._schema import OBJECTS, Field
from tqasync.sources._arrow.arrays import chunks_of, flatten, numbers_of, offsets_of

Numbers: TypeAlias = NDArray[Any] | RaggedColumn | list[NDArray[Any]]
"""Rows of numbers: dense, ragged on their first axis, or else an array for each."""


class Decoder:
    """Converts the arrays of one Arrow type. This base class leaves that to pyarrow."""

    field: Field = OBJECTS
    """The field for its rows, if none of them has a null."""

    children: Sequence["Decoder"] = ()

    is_plain = True
    """Whether pyarrow's `to_pylist` gives the right values, which it does much faster."""

    def values(self, array: Any) -> list[Any]:
        """The rows as Python's values."""
        rows: list[Any] = []
        for chunk in chunks_of(array):
            rows += chunk.to_pylist() if self.is_plain else self._values(chunk)
        return rows

    def numbers(self, array: Any, dtype: str) -> Numbers:
        """A copy of rows that have no nulls. Only for a decoder whose field is numeric."""
        return numbers_of(array, dtype)

    def walk(self) -> Iterator["Decoder"]:
        """This decoder and all below it."""
        yield self
        for child in self.children:
            yield from child.walk()

    def _values(self, array: Any) -> list[Any]:
        raise NotImplementedError


class Number(Decoder):
    """Numbers and booleans."""

    def __init__(self, dtype: str) -> None:
        self.field = Field("dense", dtype)


class Cast(Decoder):
    """Values that Arrow casts to another type, because as Python's own they would need pickle."""

    is_plain = False

    def __init__(self, target: Any) -> None:
        self._target = target

    def _values(self, array: Any) -> list[Any]:
        return list(array.cast(self._target).to_pylist())


class Converted(Decoder):
    """Values that a function makes, each from the value that is stored. A null stays None."""

    is_plain = False

    def __init__(self, storage: Decoder, convert: Callable[[Any], Any]) -> None:
        self.children = [storage]
        self._convert = convert

    def _values(self, array: Any) -> list[Any]:
        stored = self.children[0].values(array)
        return [None if value is None else self._convert(value) for value in stored]


class Nested(Decoder):
    """The base of the types that hold others."""

    def __init__(self, *children: Decoder) -> None:
        self.children = children
        self.is_plain = all(child.is_plain for child in children)


class List(Nested):
    """Lists in any layout. `size` is their length, or -1 if that varies."""

    def __init__(self, item: Decoder, size: int) -> None:
        super().__init__(item)
        if item.field.kind == "dense":
            shape = (size, *item.field.shape)
            self.field = Field("ragged" if size < 0 else "dense", item.field.dtype, shape)

    def numbers(self, array: Any, dtype: str) -> Numbers:
        chunks = chunks_of(array)
        items = self.children[0].numbers(pa.chunked_array(map(flatten, chunks)), dtype)
        assert isinstance(items, np.ndarray)
        if self.field.kind == "dense":
            return items.reshape(len(array), *self.field.shape)
        offsets = list(map(offsets_of, chunks))
        for before, after in pairwise(offsets):
            after += before[-1]
        return RaggedColumn(items, np.concatenate([[0], *(part[1:] for part in offsets)]))

    def _values(self, array: Any) -> list[Any]:
        items = iter(self.children[0].values(flatten(array)))
        lengths = pc.list_value_length(array).to_pylist()
        return [None if length is None else list(islice(items, length)) for length in lengths]


class Struct(Nested):
    """Structs, as dicts."""

    def _values(self, array: Any) -> list[Any]:
        names = [part.name for part in array.type]
        parts = zip(self.children, array.flatten(), strict=True)
        rows = zip(*(child.values(part) for child, part in parts), strict=True)
        return _mask_nulls(array, [dict(zip(names, row, strict=True)) for row in rows])


class Map(Nested):
    """Maps, as lists of (key, value) tuples, since a key may repeat."""

    def _values(self, array: Any) -> list[Any]:
        if not len(array):
            return []
        offsets = offsets_of(array).tolist()
        entries = array.values.slice(array.offsets[0].as_py(), offsets[-1])
        parts = zip(self.children, entries.flatten(), strict=True)
        pairs = list(zip(*(child.values(part) for child, part in parts), strict=True))
        return _mask_nulls(array, [pairs[start:stop] for start, stop in pairwise(offsets)])


class Union(Nested):
    """Unions, as the value that each row has."""

    def _values(self, array: Any) -> list[Any]:
        children = dict(zip(array.type.type_codes, self.children, strict=True))
        return [
            children[row.type_code].values(pa.repeat(row.value, 1))[0] if row.is_valid else None
            for row in array
        ]


def _mask_nulls(array: Any, rows: list[Any]) -> list[Any]:
    """The rows, with None wherever the array is null."""
    if not array.null_count:
        return rows
    is_valid = array.is_valid().to_pylist()
    return [row if valid else None for row, valid in zip(rows, is_valid, strict=True)]
