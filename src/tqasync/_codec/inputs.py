"""Reads what users pass as `data` into named columns of equal length."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_non_tensor, is_tensor_collection

from tqasync._codec.columns import NumberColumn, ObjectColumn, RaggedColumn
from tqasync._schema import are_flat, field_name, show_field
from tqasync.errors import ConfigError, SchemaError

Data: TypeAlias = TensorDictBase | Mapping[Any, Any]

_TYPED = (NumberColumn, ObjectColumn, RaggedColumn)


def columns_of(data: Data | None) -> tuple[dict[str, Any], int | None]:
    """The columns by flat name, and their number of rows, which is None without columns."""
    columns: dict[str, Any] = {}
    if data is None:
        return columns, None
    if type(data) in (dict, TensorDict) and (rows := _rows_of_tensors(flat := dict(data.items()))):
        return flat, rows
    if not (isinstance(data, Mapping) or is_tensor_collection(data)):
        raise SchemaError(
            f"data must be a TensorDict or a mapping of columns, not a {type(data).__name__}: "
            "pass {'field': [one value per row]}"
        )
    _flatten(data, (), columns)
    lengths = set(map(len, columns.values()))
    if len(lengths) > 1:
        counts = ", ".join(f"{show_field(name)} has {len(col)}" for name, col in columns.items())
        raise SchemaError(f"columns must have the same length, one value per row, but {counts}")
    return columns, lengths.pop() if lengths else None


def _rows_of_tensors(columns: dict[Any, Any]) -> int:
    """The length of plain tensors of one length under flat names, the usual case; else 0."""
    rows = None
    for column in columns.values():
        # A tensor's `len` is written in Python, and costs several times more than its shape.
        if type(column) is not torch.Tensor or column.is_nested or not (shape := column.shape):
            return 0
        if rows is None:
            rows = shape[0]
        elif rows != shape[0]:
            return 0
    return rows if rows and are_flat(columns) else 0


def _flatten(data: Any, path: tuple[Any, ...], columns: dict[str, Any]) -> None:
    for key, column in data.items():
        try:
            name = field_name((*path, key) if path else key)
        except ConfigError as error:
            raise SchemaError(str(error)) from None
        if name in columns:
            raise SchemaError(f"field {show_field(name)} is given twice")
        kind = type(column)
        if (
            kind is list
            or (kind is torch.Tensor and column.ndim and not column.is_nested)
            or isinstance(column, _TYPED)
        ):
            columns[name] = column
        elif is_non_tensor(column):
            columns[name] = (
                ObjectColumn(column.tolist()) if column.batch_dims else _refuse(name, column)
            )
        elif isinstance(column, Mapping) or is_tensor_collection(column):
            _flatten(column, (*path, key), columns)
        else:
            columns[name] = _as_column(name, column)


def _as_column(name: str, column: Any) -> Any:
    if isinstance(column, torch.Tensor) and column.dim():
        strided_nest = column.is_nested and column.layout != torch.jagged
        return list(column.unbind()) if strided_nest else column
    if isinstance(column, np.ndarray) and column.ndim:
        if column.dtype.kind in "biufc":
            return column
        return column.tolist() if column.dtype.kind in "OUST" else ObjectColumn(column)
    if isinstance(column, Sequence) and not isinstance(column, str | bytes | bytearray):
        return list(column)
    return _refuse(name, column)


def _refuse(name: str, column: Any) -> Any:
    raise SchemaError(
        f"field {show_field(name)} is a single {type(column).__name__}, not a column: "
        "give one value per row, and wrap a single row in a list"
    )
