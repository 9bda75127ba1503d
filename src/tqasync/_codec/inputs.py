"""Reads what users pass as `data` into columns."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby
from typing import Any, Final, TypeAlias, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import (
    LazyStackedTensorDict,
    NonTensorData,
    TensorDict,
    TensorDictBase,
    is_non_tensor,
    is_tensor_collection,
)

from tqasync._codec.columns import (
    NumberColumn,
    ObjectColumn,
    OptionalColumn,
    RaggedColumn,
    StackedColumn,
)
from tqasync._codec.nesting import MAX_DEPTH, TOO_DEEP, Ancestors, NestingError, descend
from tqasync._codec.optional_keys import ABSENT, column_of_rows
from tqasync._codec.series import check_aligned, column_of_series, is_series
from tqasync._codec.tensordict_private import tensordict_of
from tqasync._codec.tensors import is_masked
from tqasync._schema import are_flat, field_name, field_path, show_field
from tqasync.errors import ConfigError, SchemaError

logger = logging.getLogger("tqasync.codec.inputs")

Data: TypeAlias = TensorDictBase | Mapping[Any, Any]

_TYPED = (NumberColumn, ObjectColumn, RaggedColumn, StackedColumn)

_WHOLE_ARRAY = "each row gets the whole array"

PLAIN_TABLES: Final = (dict, TensorDict)
"""The types of data whose `items` are their columns, with nothing to convert."""

MANY_ROWS: Final = 1 << 16
"""From this many rows on, any Python loop over them holds up the event loop."""


def columns_of(data: Data | None) -> tuple[dict[str, Any], int | None]:
    """The columns by flat name, and their number of rows, which is None without columns."""
    if data is None:
        return {}, None
    if type(data) in PLAIN_TABLES and (rows := _rows_of_plain(flat := dict(data.items()))):
        return flat, rows
    if not (isinstance(data, Mapping) or is_tensor_collection(data)):
        raise SchemaError(
            f"data must be a TensorDict or a mapping of columns, not a {type(data).__name__}: "
            "pass {'field': [one value per row]}"
        )
    columns: dict[str, Any] = {}
    series: dict[str, Any] = {}
    _flatten(data, (), (), columns, series)
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        counts = ", ".join(f"{show_field(name)} has {len(col)}" for name, col in columns.items())
        raise SchemaError(f"columns must have the same length, one value per row, but {counts}")
    if series:
        check_aligned(series)
    return columns, lengths.pop() if lengths else None


def _rows_of_plain(columns: dict[Any, Any]) -> int:
    """The length of lists and plain arrays of one length under flat names, as is usual; else 0."""
    rows = 0
    for column in columns.values():
        kind = type(column)
        # A tensor's `len` is written in Python, and costs several times more than its shape.
        if kind is torch.Tensor and not column.is_nested and (shape := column.shape):
            length = shape[0]
        elif kind is list or (kind is np.ndarray and column.ndim and column.dtype.kind in "biufc"):
            length = len(column)
        else:
            return 0
        if not length or (rows and length != rows):
            return 0
        rows = length
    return rows if are_flat(columns) else 0


def _flatten(
    data: Any,
    path: tuple[str, ...],
    ancestors: Ancestors,
    columns: dict[str, Any],
    series: dict[str, Any],
) -> None:
    """Add each column under its flat name to `columns`, and each of pandas' also to `series`."""
    try:
        inner = descend(data, ancestors)
    except NestingError as error:
        raise SchemaError(f"field {path[0]!r:.80} {error}") from None
    is_lazy = type(data) not in PLAIN_TABLES and _is_lazy_stack(data)
    items: Any = _stacked_columns(data) if is_lazy else data
    for key, column in items.items():
        try:
            name = field_name((*path, key) if path else key)
        except ConfigError as error:
            raise SchemaError(str(error)) from None
        if len(parts := field_path(name)) > MAX_DEPTH:
            raise SchemaError(f"field {parts[0]!r:.80} {TOO_DEEP}")
        if name in columns:
            raise SchemaError(f"field {show_field(name)} is given twice")
        kind = type(column)
        if (
            kind is list
            or (kind is torch.Tensor and column.ndim and not column.is_nested)
            or isinstance(column, _TYPED)
        ):
            columns[name] = column
        elif kind in PLAIN_TABLES:
            _flatten(column, parts, inner, columns, series)
        elif is_non_tensor(column):
            if not column.batch_dims:
                raise _not_a_column(name, column)
            columns[name] = non_tensor_rows(name, column)
        elif isinstance(column, Mapping) or is_tensor_collection(column):
            _flatten(column, parts, inner, columns, series)
        elif is_series(column):
            columns[name], series[name] = column_of_series(column), column
        else:
            columns[name] = _as_column(name, column)


def _is_lazy_stack(data: Any) -> bool:
    return is_tensor_collection(data) and isinstance(tensordict_of(data), LazyStackedTensorDict)


def _stacked_columns(stack: Any) -> dict[Any, list[Any]]:
    """Read a lazy stack row by row. As a whole it hides the keys that only some rows have."""
    rows = [dict(_leaves(row, ())) for row in stack.unbind(0)]
    columns: dict[Any, list[Any]] = {}
    for key in {key: None for row in rows for key in row}:
        values = [row.get(key, ABSENT) for row in rows]
        column = columns[key] = column_of_rows(values)
        if not isinstance(column, StackedColumn):
            column[:] = map(_unwrap, column)
    return columns or dict(stack.items())


def _leaves(row: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    items = _stacked_columns(row) if is_uneven_stack(row) else row
    for key, value in items.items():
        if is_tensor_collection(value) and not is_non_tensor(value):
            yield from _leaves(value, (*path, key))
        else:
            yield (*path, key), list(value) if isinstance(value, list) else value


def is_uneven_stack(data: Any) -> bool:
    """Whether this is a lazy stack whose rows differ in their keys, or in their tensors' types."""
    return _is_lazy_stack(data) and any(map(_is_uneven, _stacked_columns(data).values()))


def _is_uneven(column: Any) -> bool:
    if isinstance(column, StackedColumn):
        return len({(row.shape, row.dtype) for row in column}) > 1
    has_tensors = isinstance(column, ObjectColumn) and any(map(torch.is_tensor, column))
    return has_tensors or isinstance(column, OptionalColumn)


def _unwrap(value: Any) -> Any:
    return value.tolist() if is_non_tensor(value) else value


def non_tensor_rows(name: str, column: Any) -> Any:
    """The value of each row. A TensorDict wraps a Series, or an array of objects, as one value.

    It never indexes that value, and a shuffled batch looks like any other, so this warns.
    """
    array: Any = column.data if isinstance(column, NonTensorData) else None
    if _is_object_array(array) or is_series(array):
        if len(array) == column.batch_size[0]:
            if len(array) > 1:
                _warn_of_array(name, "its values are in the wrong rows if the batch was shuffled")
            return column_of_series(array) if is_series(array) else ObjectColumn(array.tolist())
        _warn_of_array(name, _WHOLE_ARRAY)
    rows = ObjectColumn(column.tolist())
    if np.ndarray in set(map(type, rows)):
        for _, (first, *others) in groupby(rows, id):  # as concatenated batches have it
            if others and _is_object_array(first) and len(first) == 1 + len(others):
                _warn_of_array(name, _WHOLE_ARRAY)
    return rows


def _is_object_array(value: Any) -> TypeGuard[NDArray[Any]]:
    """Whether a value is a NumPy array whose items, strings included, are stored as objects."""
    return isinstance(value, np.ndarray) and value.ndim > 0 and value.dtype.kind in "OUST"


@lru_cache(1024)  # once for each field
def _warn_of_array(name: str, outcome: str) -> None:
    logger.warning(
        "field %s is a NumPy array of strings or objects, or a Series, which a TensorDict does not "
        "index, so %s: build the TensorDict with `NonTensorStack(*array.tolist())` instead",
        show_field(name),
        outcome,
    )


def _as_column(name: str, column: Any) -> Any:
    if isinstance(column, torch.Tensor) and column.dim():
        strided_nest = column.is_nested and column.layout != torch.jagged
        return list(column.unbind()) if strided_nest else column
    if isinstance(column, np.ndarray) and column.ndim:
        if is_masked(column):
            return ObjectColumn(column.tolist())  # with None for what is masked
        if column.dtype.kind in "biufc":
            return column
        return ObjectColumn(column.tolist() if _is_object_array(column) else column)
    if isinstance(column, Sequence) and not isinstance(column, str | bytes | bytearray):
        return list(column)
    raise _not_a_column(name, column)


def _not_a_column(name: str, column: Any) -> SchemaError:
    return SchemaError(
        f"field {show_field(name)} is a single {type(column).__name__}, not a column: "
        "give a list, tensor or array with one value per row, and wrap a single row in a list"
    )
