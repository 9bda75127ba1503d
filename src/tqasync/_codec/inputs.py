"""Reads what users pass as `data` into columns, and tells whether encoding them needs a thread."""

from collections.abc import Mapping, Sequence
from typing import Any, Final, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase, is_non_tensor, is_tensor_collection

from tqasync._codec.columns import NumberColumn, ObjectColumn, RaggedColumn
from tqasync._schema import are_flat, field_name, show_field
from tqasync.errors import ConfigError, SchemaError
from tqasync.meta import BatchMeta

Data: TypeAlias = TensorDictBase | Mapping[Any, Any]

_TYPED = (NumberColumn, ObjectColumn, RaggedColumn)

MANY_ROWS: Final = 1 << 16
"""From this many rows on, any Python loop over them holds up the event loop."""

# Costs, in the bytes that could be copied in the same time:
_THREAD_COST = 16 << 20
_ROW_COST = 8 << 10  # of a list
_NUMBER_COST = 256

_HOST_TYPES = (int, float, str, bytes, type(None), range, np.generic, BatchMeta)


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
            if not column.batch_dims:
                raise _not_a_column(name, column)
            columns[name] = ObjectColumn(column.tolist())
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
    raise _not_a_column(name, column)


def _not_a_column(name: str, column: Any) -> SchemaError:
    return SchemaError(
        f"field {show_field(name)} is a single {type(column).__name__}, not a column: "
        "give one value per row, and wrap a single row in a list"
    )


def needs_thread(columns: dict[str, Any]) -> bool:
    """Whether encoding these columns would hold up the event loop, and a thread can do it."""
    return sum(map(_encode_cost, columns.values())) >= _THREAD_COST and not _on_a_side_stream()


def _encode_cost(values: Any) -> int:
    """Estimate the cost of encoding a column. The first row of a list stands for the others."""
    if not isinstance(values, list) or not values:
        return _copy_cost(values)
    first = values[0]
    if isinstance(first, int | float):
        return len(values) * _NUMBER_COST
    within = len(first) * _NUMBER_COST if isinstance(first, list) else _copy_cost(first)
    return len(values) * (_ROW_COST + within)


def _copy_cost(value: Any) -> int:
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return 0 if value.is_cpu and value.is_contiguous() else value.nbytes
    if isinstance(value, np.ndarray):
        return 0 if value.flags.c_contiguous else value.nbytes
    return len(value) if isinstance(value, str | bytes) else 0


def wait_for_current_stream(values: Any) -> None:
    """Wait for this thread's CUDA stream, so that another thread may read the values' tensors."""
    if _on_a_side_stream() and _may_hold_cuda_tensors(values):
        torch.cuda.current_stream().synchronize()


def _may_hold_cuda_tensors(values: Any) -> bool:
    """Search containers for a CUDA tensor. An object of an unknown type counts as one."""
    pending = [values]
    seen: dict[int, Any] = {}  # a container may contain itself
    while pending:
        value = pending.pop()
        if isinstance(value, _HOST_TYPES) or id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            if value.is_cuda:
                return True
        elif isinstance(value, np.ndarray):
            pending.extend(value.flat if value.dtype == object else ())
        elif is_non_tensor(value):
            pending.append(value.tolist())
        elif isinstance(value, Mapping | TensorDictBase):
            pending.extend(value.values())
        elif isinstance(value, list | tuple | set):
            pending.extend(value)
        else:
            return True
    return False


def _on_a_side_stream() -> bool:
    """Whether this thread's CUDA stream is not the default one.

    Another thread's copy would not wait for the kernels that this one has launched.
    """
    cuda: Any = torch.cuda
    return bool(cuda.is_initialized() and cuda.current_stream() != cuda.default_stream())
