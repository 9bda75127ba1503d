"""A pandas DataFrame as a source."""

import datetime
import logging
from collections.abc import Iterator
from decimal import Decimal
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa

from tqasync._schema import OBJECTS, Field
from tqasync.errors import SchemaError
from tqasync.sources._arrow import columns
from tqasync.sources._arrow.tables import TableSource
from tqasync.sources._base import Chunk, IndexedSource, Indices
from tqasync.sources._fields import column_of, infer_field, is_exact_in_float64

logger = logging.getLogger("tqasync.sources.tables")

_NAME = "the DataFrame"
_AS_TEXT = (datetime.date, datetime.time, Decimal, UUID)  # as Arrow's are


class DataFrameSource(IndexedSource):
    """A DataFrame. Its typed columns are read as Arrow, and those of objects as Python's values."""

    def __init__(self, frame: Any) -> None:
        self._rows = len(frame)
        self._names: list[str] = []
        self._cells: dict[str, _Cells] = {}
        typed = {}
        for name, series in [*_index_columns(frame), *_columns(frame)]:
            if name in self._names:
                raise SchemaError(
                    f"{_NAME} has two columns or index levels named {name!r}: rename one"
                )
            self._names.append(name)
            if (array := _to_arrow(series)) is None:
                self._cells[name] = _Cells(series)
            else:
                typed[name] = array
        self._typed = TableSource(pa.table(typed), _NAME) if typed else None

    def __len__(self) -> int:
        return self._rows

    def read(self, rows: Indices) -> Chunk:
        found = self._typed.read(rows).columns if self._typed else {}
        found |= {name: cells.read(rows) for name, cells in self._cells.items()}
        return Chunk({name: found[name] for name in self._names}, None, len(rows))

    def __repr__(self) -> str:
        return _NAME


class _Cells:
    """A column of Python objects, in which whatever pandas counts as missing is None."""

    def __init__(self, series: Any) -> None:
        self._values: list[Any] = [
            None if is_missing else str(value) if isinstance(value, _AS_TEXT) else value
            for value, is_missing in zip(series.tolist(), series.isna().tolist(), strict=True)
        ]
        self._has_arrays = bool(self._values) and all(map(_is_numeric_array, self._values))
        self._field = self._field_of_arrays() if self._has_arrays else self._field_of_values()

    def read(self, rows: Indices) -> Any:
        values, field = [self._values[row] for row in rows.tolist()], self._field
        if field is None:
            return values
        if self._has_arrays and field != OBJECTS:
            # `np.array([])` is an empty row of any field, but lacks that field's other axes.
            shaped = (
                row.reshape(0, *field.shape[1:]) if row.shape == (0,) else row for row in values
            )
            arrays = [row.astype(field.dtype) for row in shaped]
            return columns.column_of_arrays(arrays, field)
        return column_of(values, field)

    def _field_of_values(self) -> Field | None:
        """The field for lists of numbers, None for tensors, and objects for all else."""
        if all(type(value).__module__ == "torch" for value in self._values):
            return None
        is_lists = all(type(value) is list for value in self._values)
        return (is_lists and infer_field(self._values)) or OBJECTS

    def _field_of_arrays(self) -> Field:
        patterns = {
            columns.EMPTY_LISTS if row.shape == (0,) else Field("ragged", row.dtype.name, row.shape)
            for row in self._values
        }
        integers = (row for row in self._values if row.dtype.kind in "iu")
        pattern = columns.join_patterns(patterns, lambda: all(map(is_exact_in_float64, integers)))
        return columns.field_of(pattern)


def _is_numeric_array(value: Any) -> bool:
    return type(value) is np.ndarray and value.ndim > 0 and value.dtype.kind in "biufc"


def _to_arrow(series: Any) -> Any:
    """A column as an Arrow array, or None if it holds objects or Arrow has no type for it."""
    if isinstance(series.dtype, pd.SparseDtype):
        series = series.sparse.to_dense()
    if series.dtype == object:
        return None
    # NaN is a float that a tensor holds. In any other dtype it marks a missing value.
    is_float = isinstance(series.dtype, np.dtype) and series.dtype.kind == "f"
    try:
        return pa.array(series, from_pandas=not is_float)
    except (pa.ArrowException, ValueError):  # such as complex numbers, or mixed categories
        return None


def _columns(frame: Any) -> Iterator[tuple[str, Any]]:
    return ((_name_of(label), series) for label, series in frame.items())


def _index_columns(frame: Any) -> Iterator[tuple[str, Any]]:
    """The levels of the index, named as by `reset_index`, unless it only numbers the rows."""
    index = frame.index
    if index.names == [None] and (index.dtype.kind in "iu" or not len(index)):
        if len(index) and not index.equals(pd.RangeIndex(len(index))):
            logger.warning(
                "the DataFrame's index has no name, so it is taken for row numbers and left out: "
                "keep it with reset_index(), or drop it with reset_index(drop=True)"
            )
        return
    own = dict(_columns(frame))
    for level, label in enumerate(index.names):
        unnamed = "index" if index.nlevels == 1 and "index" not in own else f"level_{level}"
        name = unnamed if label is None else _name_of(label)
        series = pd.Series(index.get_level_values(level))
        if name not in own or not series.equals(own[name].reset_index(drop=True)):
            yield name, series


def _name_of(label: Any) -> str:
    """A label as a field's name. The levels of a MultiIndex are joined by dots."""
    return ".".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)
