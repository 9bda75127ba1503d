"""Estimates the time and the bytes that encoding a write will take, without copying anything."""

from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np
import torch

from tqasync._codec.images import is_image, least_image_bytes
from tqasync._codec.tensors import ARRAYS, name_of, torch_dtype
from tqasync._schema import Field, Schema

# Costs, in the bytes that could be copied in the same time:
THREAD_COST = 16 << 20
_ROW_COST = 8 << 10  # of a list
_NUMBER_COST = 256


def encoding_cost(columns: dict[str, Any], schema: Schema) -> int:
    """Estimate the cost of encoding. A list's first row stands for all but its largest array."""
    total = 0
    for name, values in columns.items():
        if not isinstance(values, list) or not values:
            total += _copy_cost(values, schema.fields.get(name))
        elif isinstance(first := values[0], int | float):
            total += len(values) * _NUMBER_COST
        else:
            items = len(first) if isinstance(first, list) else 0
            total += len(values) * (_ROW_COST + items * _NUMBER_COST)
            if total >= THREAD_COST:  # and a closer look would itself hold up the event loop
                return total
            if not (items and isinstance(first[0], int | float)):
                field = schema.fields.get(name)
                total += len(values) * _copy_cost(first, field)
                if len(values) > 1 and type(first) is not str:
                    total += _copy_cost(max(values, key=_array_bytes), field)
    return total


def least_bytes(columns: dict[str, Any], schema: Schema) -> int:
    """A lower bound on the bytes that the columns take."""
    total = 0
    for name, values in columns.items():
        known = schema.fields.get(name)
        dtype = known.dtype if known else schema.declared.dtypes.get(name, "object")
        itemsize = None if dtype == "object" else torch_dtype(dtype).itemsize
        if itemsize and name in schema.inferred:
            itemsize = min(itemsize, 4)  # int64 may become float32
        total += sum(_least_bytes(leaf, itemsize) for leaf in _leaves(values))
    return total


def _array_bytes(value: Any) -> int:
    try:
        return value.nbytes if type(value) in ARRAYS else 0
    except RuntimeError:  # a sparse tensor
        return 0


def _copy_cost(value: Any, field: Field | None) -> int:
    """The bytes that encoding a value copies, to make it contiguous or to convert it."""
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        in_place = value.is_cpu and value.is_contiguous()
    elif isinstance(value, np.ndarray):
        in_place = value.flags.c_contiguous
    else:
        return sum(_least_bytes(leaf, None) for leaf in _leaves(value))
    return 0 if in_place and (not field or field.dtype == name_of(value.dtype)) else value.nbytes


def _leaves(value: Any) -> Iterator[Any]:
    """The values inside dicts, lists and tuples. A list that starts with a number stays whole.

    A container that is met twice counts once, since it may hold itself.
    """
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        is_numeric = isinstance(value, list) and value and isinstance(value[0], int | float)
        if is_numeric or not isinstance(value, dict | list | tuple):
            yield value
        elif id(value) not in seen:
            seen.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)


def _least_bytes(value: Any, itemsize: int | None) -> int:
    """`itemsize` is that of the value's field, if it has a numeric dtype already."""
    if isinstance(value, str | bytes | list):
        return len(value)
    if isinstance(value, ARRAYS) and not (isinstance(value, torch.Tensor) and value.is_nested):
        own = 1 if name_of(value.dtype) == "object" else value.itemsize
        return prod(value.shape) * (itemsize or own)
    return least_image_bytes(value) if is_image(value) else 0
