"""Estimates the time and the bytes that encoding a write will take, without copying anything."""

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

_NUMBERS = {bool, int, float}
_CONTAINERS = {dict, list, tuple}


def encoding_cost(columns: dict[str, Any], schema: Schema) -> int:
    """Estimate the cost of encoding. A list's first row stands for all but its largest array."""
    total = 0
    for name, values in columns.items():
        if not isinstance(values, list) or not values:
            total += _copy_cost(values, schema.fields.get(name))
        elif type(first := values[0]) in _NUMBERS:
            total += len(values) * _NUMBER_COST
        else:
            items = len(first) if isinstance(first, list) else 0
            total += len(values) * (_ROW_COST + items * _NUMBER_COST)
            if total >= THREAD_COST:  # and a closer look would itself hold up the event loop
                return total
            if not (items and type(first[0]) in _NUMBERS):
                field = schema.fields.get(name)
                total += len(values) * _copy_cost(first, field)
                if len(values) > 1 and (first is None or isinstance(first, ARRAYS)):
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
            itemsize = 1  # it may widen to fewer bytes, as from empty rows or to objects
        total += _least_bytes(list(values) if isinstance(values, list) else values, itemsize)
    return total


def least_object_bytes(value: Any) -> int:
    """A lower bound on the bytes that a value takes in a field of objects."""
    return _least_bytes(value, None)


def _array_bytes(value: Any) -> int:
    try:
        return value.nbytes if type(value) in ARRAYS else 0
    except RuntimeError:  # a sparse tensor
        return 0


def _copy_cost(value: Any, field: Field | None) -> int:
    """The bytes that encoding a value copies, to make it contiguous or to convert it."""
    if type(value) in _CONTAINERS or not isinstance(value, ARRAYS):
        return _least_bytes(value, None)
    if isinstance(value, np.ndarray):
        in_place = value.flags.c_contiguous
    elif value.layout == torch.strided and not value.is_nested:
        in_place = value.is_cpu and value.is_contiguous()
    else:
        return 0
    return 0 if in_place and (not field or field.dtype == name_of(value.dtype)) else value.nbytes


def _least_bytes(value: Any, itemsize: int | None) -> int:
    """A lower bound on a value's bytes. `itemsize` is that of its field, if that is numeric.

    A container that is met twice counts once, since it may hold itself.
    """
    total, pending, seen = 0, [value], set()
    for item in pending:
        kind = type(item)
        if kind is str or kind is bytes:
            total += len(item)
        elif kind in _CONTAINERS:
            if kind is list and item and type(item[0]) in _NUMBERS:
                total += len(item)
            elif id(item) not in seen:
                seen.add(id(item))
                pending += item.values() if kind is dict else item
        elif kind in _NUMBERS or item is None:
            continue
        elif isinstance(item, ARRAYS) and not (isinstance(item, torch.Tensor) and item.is_nested):
            own = 1 if name_of(item.dtype) == "object" else item.itemsize
            total += prod(item.shape) * (itemsize or own)
        elif is_image(item):
            total += least_image_bytes(item)
    return total
