"""Converts Python numbers and lists of them to arrays, in the field's dtype if they fit it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tqasync._codec.tensors import Array, name_of, torch_dtype

NUMBER = (bool, int, float, complex, np.number, np.bool_)

_DEFAULT_DTYPES = {"b": "bool", "i": "int64", "u": "uint64", "f": "float32", "c": "complex64"}
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT64_EXACT = np.float64(2**53)  # every integer below this is a float64


def as_numbers(values: Sequence[Any]) -> NDArray[Any] | None:
    """The values as one array of numbers, or None if they are anything else."""
    leaf: Any = values
    while isinstance(leaf, list) and leaf:
        leaf = leaf[0]
    if not isinstance(leaf, (*NUMBER, list)):
        return None
    try:
        array = np.array(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    name = name_of(array.dtype)
    if name == "object" or (array.size > 1 and _rounds_an_integer(values, array)):
        return None
    return array.view(name) if name == "uint64" else array  # torch refuses NumPy's ulonglong


def _rounds_an_integer(values: Sequence[Any], array: NDArray[Any]) -> bool:
    """Whether the array holds a large integer as a float.

    NumPy makes floats of integers that stand beside a float, or that share no integer dtype.
    """
    if array.dtype.kind not in "fc" or not (large := np.abs(array) >= _FLOAT64_EXACT).any():
        return False
    return any(isinstance(number, int | np.integer) for number in np.array(values, object)[large])


def widest_dtype(arrays: Sequence[NDArray[Any]]) -> np.dtype[Any] | None:
    """The dtype that loses least of these numbers. None if there are none."""
    dtypes = {array.dtype for array in arrays if array.size}
    if not dtypes:
        return None
    dtype = np.result_type(*dtypes)
    whole = dtype.kind == "f" and all(other.kind != "f" for other in dtypes)
    return np.dtype(np.uint64) if whole else dtype


def natural_dtype(rows: Sequence[Any], arrays: Sequence[NDArray[Any]]) -> str | None:
    """The dtype of a new field: torch's defaults for Python's numbers. None if there are none."""
    dtype = widest_dtype(arrays)
    if dtype is None:
        return None
    leaf = next(row for row, array in zip(rows, arrays, strict=True) if array.size)
    while isinstance(leaf, list):
        leaf = leaf[0]
    return name_of(dtype) if isinstance(leaf, np.generic) else _DEFAULT_DTYPES[dtype.kind]


def fit(array: NDArray[Any], name: str) -> Array | None:
    """The numbers in this dtype; None if one would change by more than a float's rounding."""
    if name == name_of(array.dtype):
        return array
    one_float = array.shape == (1,) and array.dtype == np.float64  # such as a rollout's reward
    if one_float and name == "float32" and abs(array.item()) <= _FLOAT32_MAX:
        return array.astype(np.float32)
    dtype = torch_dtype(name)
    if array.dtype.kind == "c" and not dtype.is_complex:
        return None
    source = torch.from_numpy(array)
    try:
        converted = source.to(dtype)
    except NotImplementedError:  # a dtype that torch can only store, such as int4
        return None
    back = converted.to(source.dtype if not dtype.is_complex else torch.complex128).numpy()
    if array.dtype.kind in "fc" and (dtype.is_floating_point or dtype.is_complex):
        finite = np.isfinite(array)
        fits = (np.isfinite(back) == finite).all() and (
            np.abs(array[finite].real).max(initial=0) <= torch.finfo(dtype).max
        )
    else:
        fits = (back == array).all() and (dtype.is_signed or not (array < 0).any())
    return converted if fits else None
