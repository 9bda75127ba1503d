"""Infers the fields of Arrow columns, and converts rows to the columns that `put` takes.

A column's *pattern* is a `Field` whose shape has -1 on every axis that varies. The patterns of
several files or blocks are joined, and `field_of` then makes a field of the result.
"""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from tqasync._codec.columns import ObjectColumn, RaggedColumn, StackedColumn
from tqasync._schema import OBJECTS, Field, with_ragged_axis
from tqasync.errors import SchemaError
from tqasync.sources._arrow.arrays import has_nulls, is_list
from tqasync.sources._arrow.decoders import Decoder, List, Number, Numbers
from tqasync.sources._arrow.tensors import Shape, Tensor
from tqasync.sources._arrow.types import RayObjects, Unknown, decoder_of
from tqasync.sources._fields import is_exact_in_float64, join_fields
from tqasync.sources._pickled import Pickled

logger = logging.getLogger("tqasync.sources.tables")

EMPTY_LISTS = Field("ragged", "unseen", (-1,))
"""The pattern of a column whose lists are all empty, so that Arrow has no type for their items."""

_DATA_ERRORS = (ValueError, pa.ArrowException)


# Patterns


def check_names(schema: Any, names: Collection[str], owner: object) -> None:
    """Refuse a schema in which one of these names has several columns."""
    for name, count in Counter(schema.names).items():
        if count > 1 and name in names:
            raise SchemaError(f"{owner} has {count} columns named {name!r}: rename them")


def warn_of_unknown_types(
    columns: Iterable[Any], owner: object, warned: set[tuple[str, str]]
) -> None:
    """Warn of each extension type in these Arrow fields that is not understood, nor in `warned`."""
    for column in columns:
        for decoder in decoder_of(column).walk():
            if isinstance(decoder, Unknown) and (column.name, decoder.name) not in warned:
                warned.add((column.name, decoder.name))
                logger.warning(
                    "column %r of %s has the unknown Arrow extension type %r, so its values come "
                    "as they are stored",
                    column.name,
                    owner,
                    decoder.name,
                )


def pattern_of(column: Any) -> Field:
    """The pattern that an Arrow field's type allows, if no row has a null."""
    if is_list(column.type) and types.is_null(column.type.value_type):
        return EMPTY_LISTS
    return decoder_of(column).field


def infer_pattern(column: Any, arrays: Callable[[], Iterable[Any]], owner: object) -> Field:
    """The pattern of an Arrow field with these rows. A null makes objects: a tensor has none."""
    pattern = pattern_of(column)
    if pattern == OBJECTS or any(map(has_nulls, arrays())):
        return OBJECTS
    if needs_shapes(pattern):
        return Field("ragged", pattern.dtype, common_shape_of(column, arrays(), owner))
    return pattern


def needs_shapes(pattern: Field) -> bool:
    """Whether only the rows of a column tell on which axes they vary."""
    return pattern.shape.count(-1) > 1


def common_shape_of(column: Any, arrays: Iterable[Any], owner: object) -> Shape:
    """The shape of variable-shape tensors that have no nulls, with -1 where they differ."""
    decoder = next(part for part in decoder_of(column).walk() if isinstance(part, Tensor))
    try:
        shapes = {_common_shape(decoder.shapes(array)) for array in arrays if len(array)}
    except _DATA_ERRORS as error:
        raise _unreadable(column.name, owner, error) from None
    return _common_shape(shapes or [decoder.field.shape])


def fits_float64(column: Any, arrays: Iterable[Any]) -> bool:
    """Whether float64 holds every number of an Arrow field whose pattern has wide integers."""
    decoder = decoder_of(column)
    for array in arrays:
        numbers = decoder.numbers(array, decoder.field.dtype)
        whole = numbers.values if isinstance(numbers, RaggedColumn) else numbers
        if not all(map(is_exact_in_float64, whole if isinstance(whole, list) else [whole])):
            return False
    return True


def join_patterns(patterns: Iterable[Field], fits_float64: Callable[[], bool]) -> Field:
    """The narrowest pattern that holds the rows of all these, with no integer rounded."""
    distinct = set(patterns)
    if len(distinct) == 1:
        return distinct.pop()
    typed = distinct - {EMPTY_LISTS}
    shapes = {pattern.shape for pattern in typed}
    if OBJECTS in typed or len(set(map(len, shapes))) > 1:
        return OBJECTS
    shape = _common_shape(shapes)
    if EMPTY_LISTS in distinct:
        if not shape:
            return OBJECTS
        shape = with_ragged_axis(shape, 0)
    items = join_fields({Field("dense", one.dtype) for one in typed}, fits_float64=fits_float64)
    if items == OBJECTS:
        return OBJECTS
    is_dense = -1 not in shape and all(pattern.kind == "dense" for pattern in distinct)
    return Field("dense" if is_dense else "ragged", items.dtype, shape)


def field_of(pattern: Field) -> Field:
    """The field for a pattern. Rows that vary on several axes are objects, each an array."""
    if pattern == EMPTY_LISTS or needs_shapes(pattern):
        return OBJECTS
    if pattern.kind == "ragged" and -1 not in pattern.shape:  # their type says that they may vary
        return Field("ragged", pattern.dtype, with_ragged_axis(pattern.shape, 0))
    return pattern


def _common_shape(shapes: Iterable[Shape]) -> Shape:
    return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes, strict=True))


# Conversion


class Converter:
    """Converts tables of one schema to copies of the columns that they have among `fields`."""

    def __init__(self, schema: Any, fields: Mapping[str, Field], owner: object) -> None:
        """`owner` names the tables in errors."""
        positions = {name: position for position, name in enumerate(schema.names)}
        self._owner = owner
        self._columns = [
            (name, position, decoder_of(schema.field(position)), field)
            for name, field in fields.items()
            if (position := positions.get(name)) is not None
        ]

    @cached_property
    def joins_chunks(self) -> bool:
        """Whether it converts a table of chunks without having Arrow concatenate any.

        That would take a second copy, and fails from 2 GiB on.
        """
        return all(
            field.kind == "object" or {*map(type, decoder.walk())} <= {List, Number}
            for _, _, decoder, field in self._columns
        )

    def __call__(self, table: Any) -> dict[str, Any]:
        found = {}
        for name, position, decoder, field in self._columns:
            try:
                found[name] = _convert(decoder, table.column(position), field)
            except _DATA_ERRORS as error:
                raise _unreadable(name, self._owner, error) from None
        return found


def column_of_arrays(rows: Numbers, field: Field) -> Any:
    """Rows of numbers in the field's dtype, as a column that `put` stores in that field."""
    if field.kind == "dense" or type(rows) is RaggedColumn:
        return rows
    if field.axis:
        return StackedColumn(rows, field.axis)
    if not isinstance(rows, np.ndarray):
        return RaggedColumn.of(rows, field.dtype)
    count, length, *rest = rows.shape
    return RaggedColumn(rows.reshape(count * length, *rest), np.arange(count + 1) * length)


def _convert(decoder: Decoder, array: Any, field: Field) -> Any:
    if field.kind == "object":
        return ObjectColumn(_values(decoder, array))
    if decoder.field.kind == "object":  # empty lists, whose type comes from other rows
        items = np.empty((0, *field.shape[1:]), field.dtype)
        return RaggedColumn(items, np.zeros(len(array) + 1, np.int64))
    return column_of_arrays(decoder.numbers(array, field.dtype), field)


def _values(decoder: Decoder, array: Any) -> list[Any]:
    rows = decoder.values(array)
    if decoder.is_plain or not any(isinstance(part, RayObjects) for part in decoder.walk()):
        return rows
    return [None if row is None else Pickled(row) for row in rows]


def _unreadable(name: str, owner: object, error: Exception) -> SchemaError:
    return SchemaError(f"column {name!r} of {owner} cannot be read: {error}")
