"""Encodes one column of a write: chooses its field's type, or widens it, and finds its bytes.

A field that was declared, or first put as tensors, is strict: it takes what converts without loss.
Any other has an `Inference`, and takes the narrowest type that holds its values and the new ones.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace

from tqasync._codec.columns import (
    NumberColumn,
    ObjectColumn,
    OptionalColumn,
    RaggedColumn,
    StackedColumn,
)
from tqasync._codec.numbers import (
    PACKED_DTYPES,
    has_doubles,
    integer_bits,
    number_types,
    pack_numbers,
    wider_dtypes,
)
from tqasync._codec.numeric_columns import Arranged, NumericColumn, numeric_column, varying_axes
from tqasync._codec.objects import ObjectCodec, utf8_of
from tqasync._codec.optional_keys import present_rows
from tqasync._codec.tensors import Array, bytes_of, name_of, torch_dtype
from tqasync._schema import (
    OBJECTS,
    Basis,
    Field,
    Inference,
    Schema,
    holds,
    show_field,
    show_shape,
    with_ragged_axis,
)
from tqasync.errors import SchemaError

_EMPTY = Inference("empty")
_NOTHING = memoryview(b"")
_MOST_SCANNED = 1 << 16  # integers of one array. A scan of more would slow a feed by a tenth.


def item_bytes(field: Field) -> int:
    """The bytes of one item that a cell's size counts: a dense row, or a slice of a ragged one."""
    if field.kind == "object":
        return 1
    return abs(prod(field.shape)) * torch_dtype(field.dtype).itemsize


class EncodedColumn(Struct, gc=False):
    """A column's bytes: one buffer for all rows, or one for each. `sizes` is None if dense.

    An object with attachments takes several buffers.
    """

    field: Field
    buffers: list[memoryview]
    sizes: list[int] | None
    inference: Inference | None = None

    def cut(self, bounds: Sequence[int]) -> list[list[memoryview]]:
        """The bytes of the rows between each bound and the next."""
        if len(self.buffers) != 1:
            if self.sizes is not None and len(self.buffers) > len(self.sizes):
                firsts = _first_buffers(self.buffers, self.sizes)
                bounds = [firsts[row] for row in bounds]
            return [self.buffers[start:stop] for start, stop in pairwise(bounds)]
        if self.sizes is not None:
            starts = [0, *accumulate(self.sizes)]
            bounds = [starts[row] for row in bounds]
        whole, width = self.buffers[0], item_bytes(self.field)
        return [[whole[start * width : stop * width]] for start, stop in pairwise(bounds)]

    def with_absent(self, absent: Collection[int], rows: int) -> Self:
        """Spread the column over so many rows, of which the `absent` ones take no bytes."""
        own = [row for row in range(rows) if row not in absent]
        pieces, own_sizes = self.cut(range(len(own) + 1)), self.sizes or [1] * len(own)
        buffers, sizes = [_NOTHING] * rows, [0] * rows
        for row, (data,), size in zip(own, pieces, own_sizes, strict=True):
            buffers[row], sizes[row] = data, size
        return replace(self, buffers=buffers, sizes=sizes)


def _first_buffers(buffers: list[memoryview], sizes: list[int]) -> list[int]:
    """The index of the first buffer of each object that has these sizes, and then their number."""
    firsts, index = [0], 0
    for size in sizes:
        left = size - len(buffers[index])
        while left:
            left -= len(buffers[index := index + 1])
        firsts.append(index := index + 1)
    return firsts


class WriteKind(NamedTuple):
    """What makes a write, as far as that bears on its types and on advice."""

    from_feed: bool = False
    provisional: bool = False
    """Whether its arrays have types that a feed's later batches may lack."""

    only_adds: bool = True
    """Whether all its rows are new. Rows that a stage has yet to reach must not count as None."""

    needs_none: Collection[str] = ()
    """The fields that some row lacks both in the write and in the queue."""


class ColumnEncoder:
    """Encodes the columns of one field, for one revision of the schema.

    Its errors are the end of a sentence that starts with the field.
    """

    def __init__(self, name: str, partition: str, schema: Schema, objects: ObjectCodec) -> None:
        self._name = name
        self._partition = partition
        self._objects = objects
        self._declared_dtype = schema.declared.dtypes.get(name)
        self._declared_axis = schema.declared.ragged.get(name)
        self._known, self._inference = schema.fields.get(name), schema.inferred.get(name)
        self._placeholder = None
        """The type of a field that has had only empty rows, which fix neither dtype nor shape."""

        if self._inference == _EMPTY:
            self._placeholder, self._known, self._inference = self._known, None, None
        elif self._declared_dtype and self._known != OBJECTS:
            self._inference = None

    def encode(self, values: Any, kind: WriteKind) -> EncodedColumn:
        known, inference = self._known, self._inference
        if known == OBJECTS:
            return self._encode_objects(values, kind)
        if type(values) is list and known and (packed := self._pack(values, known)):
            return packed
        may_keep = known and not kind.only_adds and self._name not in kind.needs_none
        if may_keep and isinstance(values, OptionalColumn) and values.absent:
            present = self.encode(present_rows(values), kind)
            if present.field != OBJECTS:  # the absent rows keep their numbers, and need no None
                return present.with_absent(set(values.absent), len(values))
        if self._declared_axis is not None and isinstance(values, ObjectColumn):
            values = list(values)  # since its field cannot hold objects
        dtype = known.dtype if known and not inference else self._declared_dtype
        is_open = not (known or dtype) and self._declared_axis is None
        wants_objects = is_open and isinstance(values, ObjectColumn)
        if dtype == "object" or wants_objects:
            numbers = None
        elif numbers := numeric_column(values):
            if encoded := self._encode_numbers(values, numbers, kind):
                return encoded
            if not self._may_be_objects(values, numbers, kind):
                raise self._refusal(numbers, kind)
        if dtype not in (None, "object") or self._declared_axis is not None:
            raise self._refusal(numbers, kind)
        return self._encode_objects(values, kind)

    # Numbers

    def _pack(self, values: list[Any], field: Field) -> EncodedColumn | None:
        """The fast path, for Python's numbers or lists that leave their field as it is."""
        if field.dtype not in PACKED_DTYPES or field.shape[:1] not in ((), (-1,)):
            return None
        is_ragged, inference, buffers = field.kind == "ragged", self._inference, []
        bits, tail = inference.bits if inference else 0, field.shape[1:]
        for row in values if is_ragged else [values]:
            data = pack_numbers(row, tail, field.dtype, bits) if type(row) is list else None
            if data is None:
                return None
            buffers.append(memoryview(data))
        return EncodedColumn(field, buffers, [*map(len, values)] if is_ragged else None, inference)

    def _encode_numbers(
        self, values: Any, numbers: NumericColumn, kind: WriteKind
    ) -> EncodedColumn | None:
        """Encode numbers in the narrowest type that the field may have, or return None."""
        known, inference = self._known, self._inference
        if (arranged := self._arrange(values, numbers)) is None:
            return None
        shape, arrays, sizes = arranged
        if sizes is not None and not any(sizes):
            if known and known.kind == "ragged":
                return EncodedColumn(known, [_NOTHING], sizes, inference)
            if not known:
                return EncodedColumn(self._empty_field(values, arranged), [_NOTHING], sizes, _EMPTY)
        elif known and known.kind == "ragged" and shape != known.shape:
            return None

        basis = self._basis(values, numbers, kind)
        is_unscanned = basis == "arrays" and _has_long_int64_row(numbers)
        for dtype in self._dtypes(values, numbers, basis):
            if is_unscanned and "int" not in dtype and not self._declared_dtype:
                continue  # as if these integers had come first
            is_exact = bool(self._inference) and not _may_round(values, numbers, dtype, basis)
            if (converted := numbers.cast(arrays, dtype, exact=is_exact)) is not None:
                field = Field("dense" if sizes is None else "ragged", dtype, shape)
                inference = self._inference_after(basis, dtype, None if is_unscanned else converted)
                return EncodedColumn(field, list(map(bytes_of, converted)), sizes, inference)
        return None

    def _basis(self, values: Any, numbers: NumericColumn, kind: WriteKind) -> Basis | None:
        """What the field's type is inferred from, or None if it is strict."""
        if self._known:
            return self._inference.basis if self._inference else None
        if numbers.lists is not None:
            return "values"
        if kind.provisional and not isinstance(values, torch.Tensor):
            return "arrays" if isinstance(values, list) else "values"
        return "stacked" if isinstance(values, StackedColumn) else None

    def _empty_field(self, values: Any, arranged: Arranged) -> Field:
        """The type that a field has while all its rows are empty."""
        old, dtype, axis = self._placeholder, self._declared_dtype, self._declared_axis
        if old and dtype in (None, old.dtype) and (axis is None or old.is_ragged_on(axis)):
            return old
        if isinstance(values, NumberColumn) and not axis:
            return Field("ragged", dtype or values.dtype, values.field.shape)
        has_lists = isinstance(values, list) and any(isinstance(row, list) for row in values)
        own = "int64" if has_lists else name_of(arranged.arrays[0].dtype)
        return Field("ragged", dtype or own, arranged.shape)

    def _arrange(self, values: Any, numbers: NumericColumn) -> Arranged | None:
        """Arrange the rows for the field, which may become ragged if it was inferred as dense."""
        known = self._known
        if known is None:
            return numbers.arrange(self._first_axis(values, numbers))
        if known.kind == "ragged":
            return numbers.arrange(known.axis)
        if (dense := numbers.arrange(None)) and dense.shape == known.shape:
            return dense
        axes = varying_axes({known.shape, *numbers.shapes})
        if not (self._inference and axes and len(axes) == 1):
            return None
        ragged = numbers.arrange(axes[0])
        if ragged and not any(ragged.sizes or ()):
            return ragged._replace(shape=with_ragged_axis(known.shape, axes[0]))
        return ragged

    def _first_axis(self, values: Any, numbers: NumericColumn) -> int | None:
        """The ragged axis of a field that has had no numbers yet, or None if it is dense."""
        if self._declared_axis is not None:
            return self._declared_axis
        axis, shape = numbers.axis, min(numbers.shapes)
        if isinstance(values, StackedColumn):
            empty_axes = [index for index, size in enumerate(shape) if not size]
            axis = values.axis or next(iter(varying_axes(numbers.shapes) or empty_axes), None)
        if axis is None and (empty := self._placeholder):
            return empty.axis if len(empty.shape) == len(shape) else 0
        return axis

    def _dtypes(self, values: Any, numbers: NumericColumn, basis: Basis | None) -> Iterator[str]:
        """The dtypes that the field may have after this write, the best first."""
        known, inference = self._known, self._inference
        if known and inference and basis != "stacked":
            yield from _widening_dtypes(known.dtype, inference.bits, values, numbers)
        elif fixed := known.dtype if known else self._declared_dtype:
            yield fixed
        else:
            own = _own_dtypes(values, numbers) or [name_of(numbers.arrays[0].dtype)]
            yield from own
            yield from wider_dtypes(*own) if basis in ("values", "arrays") else ()

    def _inference_after(
        self, basis: Basis | None, dtype: str, arrays: list[Array] | None
    ) -> Inference | None:
        """The field's inference once it has these arrays. Without them, any integer may come."""
        if basis is None or self._declared_dtype:
            return None
        if "int" not in dtype or basis == "stacked":
            return Inference(basis)
        bits = self._inference.bits if self._inference else 0
        if arrays is None or bits == 64:
            return Inference(basis, 64)
        return Inference(basis, max(bits, integer_bits(arrays)))

    # Objects

    def _may_be_objects(self, values: Any, numbers: NumericColumn, kind: WriteKind) -> bool:
        """Whether numbers that fit no numeric type of the field may make it one of objects."""
        known, basis = self._known, self._basis(values, numbers, kind)
        if basis == "stacked":  # whose dtype is strict
            dtypes = [known.dtype] if known else numbers.dtypes()
            return any(numbers.cast(numbers.arrays, dtype, exact=False) for dtype in dtypes)
        return basis is not None or (self._placeholder is not None and numbers.shapes == {()})

    def _encode_objects(self, values: Any, kind: WriteKind) -> EncodedColumn:
        old = self._inference
        is_optional = kind.only_adds and isinstance(values, OptionalColumn)
        inference = None
        if is_optional or (old and (old.optional or old.has_tensors)):
            basis = old.basis if old else "values"
            inference = Inference(basis, optional=is_optional or bool(old and old.optional))
        is_inferred = kind.provisional and not self._declared_dtype
        if isinstance(values, torch.Tensor):
            values = values.unbind()
        elif is_inferred and isinstance(values, np.ndarray | RaggedColumn):
            values = values.tolist()  # as the source gives a batch that has a null
        if isinstance(values, list) and set(map(type, values)) == {str}:
            buffers = utf8_of(values)
            return EncodedColumn(OBJECTS, buffers, list(map(len, buffers)), inference)
        buffers, sizes = [], []
        for pieces in map(self._objects.encode, values):
            buffers += pieces
            sizes.append(sum(map(len, pieces)))
        return EncodedColumn(OBJECTS, buffers, sizes, inference)

    # Refusals

    def _refusal(self, numbers: NumericColumn | None, kind: WriteKind) -> SchemaError:
        """The error for a column that does not fit, with the arguments under which it would."""
        known, dtype, axis = self._known, self._declared_dtype, self._declared_axis
        if known:
            rule = f"holds {known}"
        elif dtype or axis is not None:
            parts = [f"as {dtype}"] * bool(dtype) + [f"ragged on axis {axis}"] * (axis is not None)
            rule = f"is declared {' and '.join(parts)}"
        else:
            rule = "takes rows of one dtype that vary only on axis 0"
        given = "objects"
        if numbers:
            shapes = " and ".join(sorted(map(show_shape, numbers.shapes))[:4])
            given = f"{' and '.join(numbers.dtypes()) or 'empty'} rows of shape {shapes}"
        arguments, otherwise = self._arguments_for(numbers, known), ""
        if known and numbers and (dense := _as_if_dense(known, numbers)):
            arguments = self._arguments_for(numbers, dense)
            objects = f"`dtypes={{{show_field(self._name)}: object}}`"
            otherwise = f". If its rows vary on axis {known.axis} too, give only {objects}"
        if kind.from_feed:
            quoted = " and ".join(f"`{argument}`" for argument in arguments)
            advice = f"Convert it in the transform, or give the feed or ExecutionOptions {quoted}"
        else:
            call = f"declare({self._partition!r}, {', '.join(arguments)})"
            advice = f"Convert it, or start the partition with {call}"
        return SchemaError(f"{rule}, but this write has {given}. {advice}{otherwise}")

    def _arguments_for(self, numbers: NumericColumn | None, known: Field | None) -> list[str]:
        """The `ragged` and `dtypes` that would take both a field's rows and these."""
        name = show_field(self._name)
        objects = [f"dtypes={{{name}: object}}"]
        if numbers is None:
            return objects
        axes = varying_axes({*numbers.shapes, *([known.shape] if known else ())})
        own = numbers.dtypes() or ["int64"]
        choices = [*own, *wider_dtypes(*own)]
        if known and 0 not in known.shape:
            # Nothing bounds a strict field's integers, and no float holds more than 53 bits.
            bits = min(8 * torch_dtype(known.dtype).itemsize, 53)
            choices = [known.dtype, *_holding(known.dtype, bits, own)]
        fitting = (each for each in choices if numbers.cast(numbers.arrays, each, exact=False))
        if axes is None or len(axes) > 1 or (dtype := next(fitting, None)) is None:
            return objects
        if not axes and not known and numbers.axis is not None:
            axes = [numbers.axis]
        ragged = [f"ragged={{{name}: {axis}}}" for axis in axes]
        return [*ragged, f"dtypes={{{name}: torch.{dtype}}}"]


def _has_long_int64_row(numbers: NumericColumn) -> bool:
    """Whether a row has so many integers that they count as 64 bits wide, without a look."""
    return max(map(prod, numbers.shapes)) > _MOST_SCANNED and any(
        prod(array.shape) > _MOST_SCANNED and name_of(array.dtype) == "int64"
        for array in numbers.arrays
    )


def _own_dtypes(values: Any, numbers: NumericColumn) -> list[str]:
    """The dtypes that a column would give a new field. There are none if it has no numbers."""
    if isinstance(values, NumberColumn) and any(0 not in array.shape for array in numbers.arrays):
        return [values.dtype]
    return numbers.dtypes()


def _widening_dtypes(known: str, bits: int, values: Any, numbers: NumericColumn) -> Iterator[str]:
    """The dtypes that an inferred field may have after it takes a column, the best first.

    A wider type of number widens the field even if its value would fit, as `1.0` would in int64.
    Otherwise the order of the writes would decide the dtype.
    """
    if {name_of(array.dtype) for array in numbers.arrays} == {known}:  # which needs no closer look
        yield known
    own = _own_dtypes(values, numbers)
    if all(holds(known, dtype, bits=1) for dtype in own):  # the cast checks the integers' size
        yield known
    if not isinstance(values, ObjectColumn):
        yield from _holding(known, bits, own)
        yield known  # rather than objects, where no dtype holds both


def _may_round(values: Any, numbers: NumericColumn, dtype: str, basis: Basis | None) -> bool:
    """Whether a field that could widen may instead round a column's floats to this dtype."""
    if isinstance(values, ObjectColumn):
        return False
    if isinstance(values, NumberColumn) and values.dtype == "float64":
        return False
    if basis == "stacked":  # whose dtype is strict
        return True
    return dtype in ("float32", "complex64") and not has_doubles(number_types(numbers.lists or ()))


def _as_if_dense(known: Field, numbers: NumericColumn) -> Field | None:
    """A ragged field's type had its rows been as long as these, if these vary on another axis.

    A list of tensors of shape (3, n) is ragged on axis 0, until a second n shows the mistake.
    """
    shapes = numbers.shapes
    if known.kind != "ragged" or {len(shape) for shape in shapes} != {len(known.shape)}:
        return None
    length = max(shape[known.axis] for shape in shapes)
    shape = tuple(length if size < 0 else size for size in known.shape)
    axes = varying_axes({shape, *shapes}) or []
    return Field("dense", known.dtype, shape) if len(axes) == 1 and known.axis not in axes else None


def _holding(known: str, bits: int, own: list[str]) -> list[str]:
    """The dtypes that hold a field's numbers, and perhaps those of some others."""
    return [dtype for dtype in (*own, *wider_dtypes(known, *own)) if holds(dtype, known, bits)]
