"""Converts Python numbers to arrays, and arrays to other dtypes where no number changes."""

import struct
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tqasync._codec.tensors import ARRAYS, Array, bytes_of, name_of, torch_dtype
from tqasync._schema import bits_of

NUMBER = (bool, int, float, complex, np.number, np.bool_)

_DOUBLES: dict[str, type] = {"float64": np.float64, "complex128": np.complex128}
_DEFAULT_DTYPES = {"b": "bool", "i": "int64", "u": "uint64", "f": "float32", "c": "complex64"}
_PACKED: dict[str, tuple[str, set[type]]] = {  # `struct`'s code, and the types that it is given
    "bool": ("?", {bool}),
    "int64": ("q", {int, np.int64}),
    "float32": ("f", {int, float, np.float32}),
    "float64": ("d", {int, float, np.float32, np.float64}),
}
PACKED_DTYPES = _PACKED.keys()
_FLOAT64_EXACT = np.float64(2**53)  # every integer below this is a float64
_MOST_AXES = 64  # NumPy's limit


def as_numbers(values: Sequence[Any]) -> NDArray[Any] | None:
    """The values as one array of numbers, or None if they are anything else."""
    leaf = _first_leaf(values)
    if not isinstance(leaf, NUMBER) and (type(leaf) is not list or leaf):
        return None
    try:
        array = np.array(values)
    except (ValueError, TypeError, RuntimeError):
        return None
    name = name_of(array.dtype)
    if name == "object" or (array.size > 1 and _rounds_an_integer(values, array)):
        return None
    return array.view(name) if name == "uint64" else array  # torch refuses NumPy's ulonglong


def _first_leaf(values: Any) -> Any:
    """The first item that is no list, or else a list: an empty one, or one nested too deeply."""
    for _ in range(_MOST_AXES):
        if not (isinstance(values, list) and values):
            break
        values = values[0]
    return [] if isinstance(values, list) and not values else values


def _rounds_an_integer(values: Sequence[Any], array: NDArray[Any]) -> bool:
    """Whether the array holds a large integer as a float.

    NumPy makes floats of integers that stand beside a float, or that share no integer dtype.
    """
    if array.dtype.kind not in "fc" or not (large := np.abs(array) >= _FLOAT64_EXACT).any():
        return False
    return any(isinstance(number, int | np.integer) for number in np.array(values, object)[large])


def number_types(values: Sequence[Any]) -> set[type]:
    """The types of the numbers in nested lists. An array counts as Python's, unless of doubles."""
    found: set[type] = set()
    while kinds := set(map(type, values)):
        found.update(kind for kind in kinds if issubclass(kind, NUMBER))
        if kinds <= found:
            break
        if kinds != {list}:
            arrays = (each for each in values if isinstance(each, ARRAYS) and 0 not in each.shape)
            found.update(_DOUBLES.get(name_of(array.dtype), float) for array in arrays)
            values = [each for each in values if isinstance(each, list | tuple)]
        values = list(chain.from_iterable(values))
    return found


def has_doubles(types: set[type]) -> bool:
    """Whether some numbers were given 64 bits of precision. Python's floats have no choice."""
    return not types.isdisjoint(_DOUBLES.values())


def natural_dtype(types: set[type], arrays: Sequence[Any]) -> str | None:
    """The first choice of dtype for arrays made from numbers of these types, or None if empty.

    NumPy's numbers keep their dtype. Beside Python's, only its doubles overrule torch's default.
    """
    dtypes = {array.dtype for array in arrays if array.size}
    if not dtypes:
        return None
    dtype = np.result_type(*dtypes)
    if dtype.kind == "f" and all(other.kind != "f" for other in dtypes):
        dtype = np.dtype(np.uint64)
    is_numpy = has_doubles(types) or all(issubclass(kind, np.generic) for kind in types)
    return name_of(dtype) if is_numpy else _DEFAULT_DTYPES[dtype.kind]


def wider_dtypes(*dtypes: str) -> tuple[str, ...]:
    """The usual dtypes for numbers of all these, the narrowest first."""
    if any("complex" in dtype for dtype in dtypes):
        return "complex64", "complex128"
    return ("float32", "float64") if any("float" in dtype for dtype in dtypes) else ("int64",)


def cast(array: Array, dtype: str) -> Array | None:
    """The array in this dtype, or None if that would change a number."""
    if dtype == name_of(array.dtype):
        return array
    if 0 in array.shape:
        return torch.empty(array.shape, dtype=torch_dtype(dtype), device="cpu")
    if (source := _to_numpy(array)) is None or (pair := _convert(source, dtype)) is None:
        return None
    converted, held = pair
    with np.errstate(all="ignore"):
        # Comparing two dtypes may round, and converting back may wrap around, but never both.
        back = (held if source.dtype.kind == "c" else held.real).astype(source.dtype)
        same = ((held == source) & (back == source)) | ((held != held) & (source != source))
    return converted if same.all() else None


def round_to(array: NDArray[Any], dtype: str, values: Any) -> Array | None:
    """`cast` for an array of Python's `values`, whose floats may be rounded but not overflow."""
    if array.dtype.kind not in "fc" or dtype == name_of(array.dtype):
        return cast(array, dtype)
    largest, exact = _range_of(dtype)
    if not largest:
        return cast(array, dtype)
    if (pair := _convert(array, dtype)) is None:
        return None
    converted, held = pair
    sizes = np.abs(array)
    if sizes.max(initial=0).item() <= exact:
        return converted
    finite = np.isfinite(array)
    if sizes[finite].max(initial=0).item() > largest or (np.isfinite(held) != finite).any():
        return None
    rounded = array[finite & (held != array)].real
    if not (rounded == np.floor(rounded)).any():
        return converted
    integers = as_numbers(list(_integers_in(values)))
    return None if integers is None or cast(integers, dtype) is None else converted


def pack_numbers(numbers: list[Any], shape: tuple[int, ...], dtype: str, bits: int) -> bytes | None:
    """Numbers as one of `PACKED_DTYPES`, several times faster than through an array.

    `shape` is that of each item of the list. Returns None unless the numbers plainly fit: as
    int64, integers within `bits`, or any if that is 0.
    """
    for size in shape:
        if not ({list}.issuperset(map(type, numbers)) and {size}.issuperset(map(len, numbers))):
            return None
        numbers = list(chain.from_iterable(numbers))
    code, kinds = _PACKED[dtype]
    if not (types := set(map(type, numbers))) <= kinds:
        return None
    try:
        data = struct.pack(f"={len(numbers)}{code}", *numbers)
    except (struct.error, OverflowError):
        return None
    if "float" in dtype and int in types:
        bits = 24 if dtype == "float32" else 53  # past which it may have rounded an integer
    return None if bits and data and not _largest(np.frombuffer(data, code)) < 2**bits else data


def _largest(array: NDArray[Any]) -> Any:
    """The largest magnitude in an array. `min` and `max` are far slower on a short one."""
    return max(-array.item(array.argmin()), array.item(array.argmax()))


def integer_bits(arrays: Sequence[Array]) -> int:
    """A bound on the size of some integers: the 24 bits of a float32, 53, or else 64."""
    largest = 0
    for array in arrays:
        if (numbers := _to_numpy(array)) is not None and numbers.size:
            largest = max(largest, _largest(numbers))
    return bits_of(largest)


@cache
def _range_of(name: str) -> tuple[float, float]:
    """A float dtype's largest number, and up to where it has every integer. Zeros for others."""
    dtype = torch_dtype(name)
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0, 0
    limits = torch.finfo(dtype)
    return limits.max, min(2 / limits.eps, limits.max)


def _convert(array: NDArray[Any], dtype: str) -> tuple[Array, NDArray[Any]] | None:
    """The array in this dtype, and the numbers that it then holds. None if it cannot convert."""
    if array.dtype.kind == "c" and "complex" not in dtype:
        return None
    if dtype in np.sctypeDict:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype)
        return converted, converted
    try:
        tensor = torch.from_numpy(array.astype(array.dtype.name)).to(torch_dtype(dtype))
    except NotImplementedError:  # a dtype that torch can only store, such as int4
        return None
    held = _to_numpy(tensor)
    return None if held is None else (tensor, held)


def _to_numpy(array: Array) -> NDArray[Any] | None:
    """The same numbers for NumPy, in a wider dtype where it lacks theirs. None if torch cannot."""
    if isinstance(array, np.ndarray):
        return array
    if name_of(array.dtype) not in np.sctypeDict:
        try:
            array = array.to(torch.complex64 if array.is_complex() else torch.float32)
        except (NotImplementedError, RuntimeError):
            return None
    return np.frombuffer(bytes_of(array), name_of(array.dtype)).reshape(array.shape)


def _integers_in(values: Any) -> Iterator[Any]:
    if isinstance(values, ARRAYS):
        values = values.tolist()
    if isinstance(values, list | tuple):
        for value in values:
            yield from _integers_in(value)
    elif isinstance(values, int | np.integer):
        yield values
