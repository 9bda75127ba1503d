"""Reads a column as arrays of numbers, whichever form it has, and arranges those for storage."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from tqasync._codec.columns import RaggedColumn
from tqasync._codec.numbers import NUMBER, as_numbers, cast, natural_dtype, number_types, round_to
from tqasync._codec.tensors import ARRAYS, Array, check_plain, is_masked, name_of, torch_dtype
from tqasync._schema import with_ragged_axis
from tqasync.errors import SchemaError

Shape: TypeAlias = tuple[int, ...]

_EMPTY = (0,)  # the shape of `[]` and `torch.tensor([])`, which tells nothing of other axes


class Arranged(NamedTuple):
    """A column as it is stored: each row's ragged axis comes first."""

    shape: Shape
    """That of a row, with -1 on the ragged axis."""

    arrays: Sequence[Array]
    """One for all rows, or one for each."""

    sizes: list[int] | None


class NumericColumn:
    """Rows of numbers, with one array for each. Subclasses have one for all."""

    __slots__ = ("arrays", "lists", "shapes")

    def __init__(self, arrays: Sequence[Array], lists: Sequence[Any] | None = None) -> None:
        self.arrays = arrays
        self.lists = lists
        """Python's values, from which each array was made."""

        self.shapes: set[Shape] = {tuple(array.shape) for array in arrays}

    @property
    def axis(self) -> int | None:
        """The ragged axis of a new field for these rows, or None for a dense one."""
        return None if self.shapes == {()} else 0

    def dtypes(self) -> list[str]:
        """The dtypes that the numbers came in, the widest first. None if there are no numbers."""
        if self.lists is not None:
            return list(filter(None, [natural_dtype(number_types(self.lists), self.arrays)]))
        found = {name_of(array.dtype) for array in self.arrays if 0 not in array.shape}
        return sorted(found, key=_width, reverse=True)

    def cast(self, arrays: Sequence[Any], dtype: str, *, exact: bool) -> list[Array] | None:
        """Its arranged arrays in this dtype, or None if a number would change.

        Unless `exact`, Python's floats may be rounded.
        """
        converted = []
        for index, array in enumerate(arrays):
            if self.lists is None or exact:
                result = cast(array, dtype)
            else:
                result = round_to(array, dtype, self.lists[index])
            if result is None:
                return None
            converted.append(result)
        return converted

    def arrange(self, axis: int | None) -> Arranged | None:
        """Arrange the rows as ragged on this axis, or as dense. None if they vary otherwise."""
        if axis is None:
            uniform = len(self.shapes) == 1
            return Arranged(next(iter(self.shapes)), self.arrays, None) if uniform else None
        shapes = self.shapes - {_EMPTY}
        if not shapes:
            return _no_numbers(axis, len(self.arrays), self.arrays[0])
        axes = len(next(iter(shapes)))
        if not -axes <= axis < axes or any(len(shape) != axes for shape in shapes):
            return None
        axis %= axes
        patterns = {with_ragged_axis(shape, axis) for shape in shapes}
        if len(patterns) > 1:
            return None
        rows = self.arrays
        if axis:
            rows = [row if row.ndim == 1 else _to_front(row, axis) for row in rows]
        return Arranged(patterns.pop(), rows, [row.shape[0] for row in rows])


class _Block(NumericColumn):
    """Rows of one shape, as one array whose first axis counts them."""

    __slots__ = ()

    def __init__(self, array: Array, lists: Sequence[Any] | None = None) -> None:
        self.arrays, self.lists, self.shapes = [array], lists, {tuple(array.shape[1:])}

    @property
    def axis(self) -> None:
        return None

    def arrange(self, axis: int | None) -> Arranged | None:
        (array,), (shape,) = self.arrays, self.shapes
        if axis is None:
            return Arranged(shape, self.arrays, None)
        if shape == _EMPTY:
            return _no_numbers(axis, array.shape[0], array)
        if not -len(shape) <= axis < len(shape):
            return None
        axis %= len(shape)
        sizes = [shape[axis]] * array.shape[0]
        return Arranged(with_ragged_axis(shape, axis), [_to_front(array, axis, 1)], sizes)


class _Packed(NumericColumn):
    """Ragged rows that lie end to end, on the first axis of one array."""

    __slots__ = ("_sizes",)

    def __init__(self, values: Array, offsets: Any, shape: Shape) -> None:
        self.arrays, self.lists = [values[offsets[0] : offsets[-1]]], None
        self.shapes, self._sizes = {shape}, np.diff(offsets).tolist()

    @property
    def axis(self) -> int:
        return next(iter(self.shapes)).index(-1)

    def arrange(self, axis: int | None) -> Arranged | None:
        (values,), (shape,), own = self.arrays, self.shapes, self.axis
        if axis in (own, own - len(shape)):
            return Arranged(shape, self.arrays, self._sizes)
        bounds = pairwise(accumulate(self._sizes, initial=0))
        rows = [_move(values[start:stop], 0, own) for start, stop in bounds]
        return NumericColumn(rows).arrange(axis)


def numeric_column(values: Any) -> NumericColumn | None:
    """Read a column as numbers, or return None if it holds anything else."""
    if isinstance(values, list):
        return _from_list(values)
    if isinstance(values, RaggedColumn):
        return _Packed(values.values, values.offsets, (-1, *values.values.shape[1:]))
    if isinstance(values, torch.Tensor) and values.is_nested:
        return _from_jagged(values)
    if isinstance(values, torch.Tensor):
        check_plain(values)
    elif name_of(values.dtype) == "object":
        usual = "complex128" if values.dtype.kind == "c" else "float64"
        advice = f"put the result of its astype({usual!r})"
        raise SchemaError(f"is an array of {values.dtype}, which torch lacks: {advice}")
    return _Block(values)


def _from_jagged(jagged: Any) -> NumericColumn:
    shape = tuple(size if isinstance(size, int) else -1 for size in jagged.shape[1:])
    axis = shape.index(-1)
    if jagged.lengths() is not None:  # a view with gaps between its rows
        rows = jagged.detach().unbind()
        offsets = np.cumsum([0, *(row.shape[axis] for row in rows)])
        return _Packed(_to_front(torch.cat(rows, axis), axis), offsets, shape)
    return _Packed(_to_front(jagged.values(), axis), jagged.offsets().cpu().numpy(), shape)


def _from_list(values: list[Any]) -> NumericColumn | None:
    """Read arrays, numbers or lists of numbers. Beside those, an array counts as its numbers."""
    kinds = set(map(type, values))
    if not all(issubclass(kind, (*NUMBER, list, *ARRAYS)) for kind in kinds):
        return None
    given = values
    if any(issubclass(kind, ARRAYS) for kind in kinds):
        if any(isinstance(row, torch.Tensor) and row.is_nested for row in values):
            return None
        if not kinds <= {list, *ARRAYS} and any(map(is_masked, values)):
            return None
        if all(issubclass(kind, ARRAYS) for kind in kinds):
            dtypes = map(name_of, {row.dtype for row in values})
            is_plain = not any(dtype.startswith(("object", "qint", "quint")) for dtype in dtypes)
            return NumericColumn(values) if is_plain else None
        values = [row.tolist() if isinstance(row, ARRAYS) else row for row in values]
    if isinstance(values[0], NUMBER):
        array = as_numbers(values)
        return None if array is None else _Block(array, [given])
    arrays = []
    for row in values:
        if type(row) is not list or (array := as_numbers(row)) is None:
            return None
        arrays.append(array)
    return NumericColumn(arrays, given)


def varying_axes(shapes: set[Shape]) -> list[int] | None:
    """The axes on which shapes differ or are ragged; None if they differ in their number."""
    if len(set(map(len, shapes))) > 1:
        shapes = shapes - {_EMPTY}
        fits_empty_rows = len(set(map(len, shapes))) == 1 and () not in shapes
        return (varying_axes(shapes) or [0]) if fits_empty_rows else None
    sizes_by_axis = enumerate(map(set, zip(*shapes, strict=True)))
    return [axis for axis, sizes in sizes_by_axis if len(sizes) > 1 or -1 in sizes]


def _no_numbers(axis: int, rows: int, array: Array) -> Arranged:
    """Arrange empty rows, with the fewest axes that have this one."""
    others = (0,) * (axis if axis >= 0 else -axis - 1)
    return Arranged((*others, -1) if axis >= 0 else (-1, *others), [array], [0] * rows)


def _width(dtype: str) -> tuple[bool, bool, bool, int, str]:
    return "complex" in dtype, "float" in dtype, "int" in dtype, torch_dtype(dtype).itemsize, dtype


def _to_front(array: Array, axis: int, skip: int = 0) -> Array:
    """Move a row's ragged axis to its front. `skip` counts the axes before a row's own."""
    return _move(array, axis + skip, skip) if axis else array


def _move(array: Array, source: int, destination: int) -> Array:
    if isinstance(array, np.ndarray):
        return np.moveaxis(array, source, destination)
    return array.movedim(source, destination)
