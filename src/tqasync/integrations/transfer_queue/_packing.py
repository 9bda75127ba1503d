"""Turns the data of a put into columns, in the caller's thread."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any, TypeAlias

import torch
from tensordict import NonTensorData

from tqasync.integrations.transfer_queue._columns import Column, rows_of

Parser: TypeAlias = Callable[[Any], Any]


def pack(data: Any, rows: int, parser: Parser | None) -> dict[str, Column]:
    """`data` maps fields to columns, as a TensorDict does."""
    columns = dict(data.items())
    if parser is not None:
        columns = _parse(columns, parser)
    packed = {_checked(field): Column.of(column) for field, column in columns.items()}
    for field, column in packed.items():
        if len(column.sizes) != rows:
            kind = ValueError if parser is None else RuntimeError
            raise kind(f"field {field!r} has {len(column.sizes)} values for {rows} rows")
    return packed


def pack_row(row: Mapping[str, Any], parser: Parser | None) -> dict[str, Column]:
    values = {field: it.data if type(it) is NonTensorData else it for field, it in row.items()}
    for field, value in values.items():
        if isinstance(value, torch.Tensor) and value.is_nested:
            raise ValueError(f"field {field!r} is a nested tensor: put batches with kv_batch_put")
    if parser is None:
        return {_checked(field): Column.of_row(value) for field, value in values.items()}
    batch = {field: it[None] if torch.is_tensor(it) else [it] for field, it in values.items()}
    return pack(batch, 1, parser)


def _checked(field: Any) -> str:
    if not isinstance(field, str):
        raise TypeError(f"a field's name must be a string, not {field!r}")
    return field


def _parse(columns: dict[str, Any], parser: Parser) -> dict[str, Any]:
    # A parser may work in place, and the data is still the caller's.
    copies = {field: _copy(column) for field, column in columns.items()}
    try:
        parsed = parser(copies)
    except Exception as error:
        raise RuntimeError(f"data_parser failed: {type(error).__name__}: {error}") from error
    if not isinstance(parsed, dict) or parsed.keys() != columns.keys():
        raise RuntimeError(f"data_parser must return a dict with the fields {list(columns)}")
    return parsed


def _copy(column: Any) -> Any:
    if isinstance(column, torch.Tensor) and not column.is_nested:
        return column.detach().clone()
    return [it.detach().clone() if torch.is_tensor(it) else deepcopy(it) for it in rows_of(column)]
