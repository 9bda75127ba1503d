"""Converts rows to and from NumPy arrays and strings, which the peers move fastest."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorStack, TensorDict

# An array for a dense field, values and offsets for a ragged one, or a list of strings or of
# dicts of arrays.
Column = Any
Message = dict[str, Column]


def pack(rows: TensorDict, export: Callable[[torch.Tensor], Any] = torch.Tensor.numpy) -> Message:
    def packed(column: Any) -> Column:
        if not isinstance(column, torch.Tensor):
            return _converted(column.tolist(), export)
        if column.is_nested:
            return export(column.values()), export(column.offsets())  # type: ignore[attr-defined]
        return export(column)

    return {field: packed(column) for field, column in rows.items()}


def unpack(
    messages: Sequence[Message], rows: int, adopt: Callable[[Any], torch.Tensor] = torch.as_tensor
) -> TensorDict:
    """One batch, from a message that holds all its rows, or from one message for each."""

    def unpacked(first: Column, *others: Column) -> object:
        if others:
            return _joined([first, *others])
        if isinstance(first, list):
            return NonTensorStack(*_converted(first, adopt))
        if isinstance(first, tuple):
            return torch.nested.nested_tensor_from_jagged(*map(adopt, first))
        return adopt(first)

    columns = {field: unpacked(*(message[field] for message in messages)) for field in messages[0]}
    return TensorDict(columns, [rows])


def _converted(objects: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Strings as they are, or dicts with each value converted."""
    if isinstance(objects[0], str):
        return objects
    return [{name: convert(value) for name, value in row.items()} for row in objects]


def _joined(cells: list[np.ndarray]) -> torch.Tensor:
    values = torch.from_numpy(np.concatenate(cells, axis=-1))
    if values.ndim == 1:
        return values
    offsets = torch.from_numpy(np.cumsum([0, *(cell.size for cell in cells)]))
    return torch.nested.nested_tensor_from_jagged(values[0], offsets)
