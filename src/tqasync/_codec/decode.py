"""Decodes the columns of a batch, once they are read, into a TensorDict."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from tensordict import NonTensorData, NonTensorStack, TensorDict

from tqasync._codec.column_reads import ColumnRead
from tqasync._codec.jagged import JaggedOffsets
from tqasync._codec.numbers import as_numbers, fit
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensors import torch_dtype
from tqasync._schema import field_key, is_within, show_field
from tqasync._wire import BLOB, SIZE, Cells, Layout
from tqasync.errors import ConfigError, DataLost

_MAX_ITEMS = 2**44  # in one value: no memory holds them


def decode(
    column_reads: Sequence[ColumnRead], rows: int, objects: ObjectCodec, pad: Mapping[str, Any]
) -> TensorDict:
    """Build a batch's TensorDict. Ragged fields are jagged, unless `pad` has a value for them."""
    tree: dict[Any, Any] = {}
    shared: dict[tuple[int, ...], JaggedOffsets] = {}
    for column in column_reads:
        name, field = column.name, column.field
        try:
            if field.kind == "dense":
                value: Any = _flat(column).view(rows, *field.shape)
            elif field.kind == "object":
                value = _objects(column, objects)
            elif pad and (pad_value := _pad_value(name, pad)) is not None:
                value = _padded(column, pad_value)
            else:
                value = _jagged(column, shared)
        except ConfigError as error:
            raise ConfigError(f"field {show_field(name)} {error}") from error.__cause__
        except NotImplementedError:
            raise ConfigError(
                f"field {show_field(name)} is {field.dtype}, whose items torch cannot move: "
                "put it viewed as torch.uint8"
            ) from None
        branch, key = tree, field_key(name)
        if not isinstance(key, str):
            *parents, key = key
            for parent in parents:
                branch = branch.setdefault(parent, {})
        branch[key] = value
    # Every value has these rows, and asking a jagged tensor its shape costs as much as making it.
    return TensorDict._new_unsafe(tree, batch_size=torch.Size((rows,)))


def effort(column_reads: Sequence[ColumnRead], pad: Mapping[str, Any]) -> int:
    """The bytes that checking and decoding go through. Most tensors are only wrapped."""
    return sum(
        column.nbytes
        for column in column_reads
        if column.field.kind == "object"
        or (column.field.kind == "ragged" and (pad or column.field.axis))
        or column.is_checked
    )


def undecodable_rows(column: ColumnRead, objects: ObjectCodec) -> list[int]:
    """The rows with an object whose bytes are no value. For when `decode` has failed."""
    rows = []
    for row, value in enumerate(column.values() if column.field.kind == "object" else ()):
        try:
            objects.decode(value)
        except DataLost:
            rows.append(row)
    return rows


def misfits(layout: Layout, cells: Cells) -> list[int]:
    """The rows with a cell that no value of its field could have. For when a read has failed."""
    wrong = ~np.isin(cells[..., BLOB], list(layout.blobs))
    for index, field in enumerate(layout.fields.values()):
        sizes, width = cells[:, index, SIZE], abs(prod(filter(None, field.shape)))
        wrong[:, index] |= sizes * float(width) > _MAX_ITEMS
        if field.kind == "dense":
            wrong[:, index] |= sizes != 1
    rows: list[int] = np.flatnonzero(wrong.any(axis=1)).tolist()
    return rows


def _flat(column: ColumnRead) -> torch.Tensor:
    if column.pinned is not None:
        return column.pinned
    dtype = torch_dtype(column.field.dtype)
    if not column.nbytes:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.frombuffer(column.memory, dtype=dtype)


def _objects(column: ColumnRead, objects: ObjectCodec) -> NonTensorStack:
    # The stack wraps a string faster than we can, but may take other values for its own kind.
    decoded = map(objects.decode, column.values())
    items = [obj if type(obj) is str else NonTensorData(data=obj) for obj in decoded]
    return NonTensorStack(*items)


def _pad_value(name: str, pad: Mapping[str, Any]) -> Any:
    """The pad value for a field, or else for the nearest field that it is nested in."""
    named = [key for key in pad if key == name or is_within(name, key)]
    return pad[max(named, key=len)] if named else None


def _concatenated_rows(column: ColumnRead) -> torch.Tensor:
    flat, field = _flat(column), column.field
    if len(field.shape) == 1:
        return flat
    values = flat.view(sum(column.sizes), *(size for size in field.shape if size >= 0))
    return values.movedim(0, field.axis) if field.axis else values


def _jagged(column: ColumnRead, shared: dict[tuple[int, ...], JaggedOffsets]) -> torch.Tensor:
    key, axis, values = tuple(column.sizes), column.field.axis, _concatenated_rows(column)
    offsets = shared.get(key) or shared.setdefault(key, JaggedOffsets.of(key))
    return offsets.jagged(values.contiguous() if axis else values, axis + 1)


def _padded(column: ColumnRead, value: Any) -> torch.Tensor:
    field, sizes = column.field, column.sizes
    shape = [len(sizes), *(max(sizes) if size < 0 else size for size in field.shape)]
    number = as_numbers([value])
    pad_value = None if number is None else fit(number, field.dtype)
    if pad_value is None:
        raise ConfigError(f"is {field.dtype}, so it cannot be padded with {value!r}")
    padded = torch.as_tensor(pad_value).expand(shape).clone(memory_format=torch.contiguous_format)
    rows = _concatenated_rows(column).split_with_sizes(sizes, field.axis)
    for target, row in zip(padded, rows, strict=True):
        target.narrow(field.axis, 0, row.shape[field.axis]).copy_(row)
    return padded
