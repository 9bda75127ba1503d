"""Encodes a write's columns: infers each field, checks it against the schema, finds its bytes."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec import Struct

from tqasync._codec.columns import NumberColumn, ObjectColumn, RaggedColumn
from tqasync._codec.numbers import NUMBER, as_numbers, fit, natural_dtype, widest_dtype
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensors import Array, bytes_of, name_of, torch_dtype
from tqasync._schema import OBJECTS, Field, Schema, is_within, show_field
from tqasync.errors import SchemaError

_ARRAYS = (torch.Tensor, np.ndarray)


def item_bytes(field: Field) -> int:
    """The bytes of one item that a cell's size counts: a dense row, or a slice of a ragged one."""
    if field.kind == "object":
        return 1
    return abs(prod(field.shape)) * torch_dtype(field.dtype).itemsize


class EncodedColumn(Struct):
    """A column's bytes: one buffer for all rows, or one for each. `sizes` is None if dense."""

    field: Field
    buffers: list[memoryview]
    sizes: list[int] | None

    def cut(self, bounds: Sequence[int]) -> list[list[memoryview]]:
        """The bytes of the rows between each bound and the next."""
        if len(self.buffers) != 1:
            return [self.buffers[start:stop] for start, stop in pairwise(bounds)]
        if self.sizes is not None:
            starts = [0, *accumulate(self.sizes)]
            bounds = [starts[row] for row in bounds]
        whole, width = self.buffers[0], item_bytes(self.field)
        return [[whole[start * width : stop * width]] for start, stop in pairwise(bounds)]


class Encoded(Struct):
    """The encoded columns of a write, and the schema that they were checked against."""

    columns: dict[str, EncodedColumn]
    nbytes: int
    schema: Schema


class _FastPathSpec(NamedTuple):
    """What a plain tensor must match to go into a field without conversion."""

    field: Field
    dtype: torch.dtype
    ragged: bool
    shape: tuple[int, ...]  # after the axis of rows, and the ragged one


class Encoder:
    """Encodes writes for one revision of a partition's schema."""

    def __init__(self, partition: str, schema: Schema, objects: ObjectCodec) -> None:
        self.schema = schema
        self._partition = partition
        self._objects = objects
        self._specs: dict[str, _FastPathSpec] = {}

    def encode_fast(self, columns: dict[str, Any]) -> Encoded | None:
        """`encode` if every column takes the fast path, which is quick at any size; else None."""
        encoded, nbytes, specs = {}, 0, self._specs
        for name in columns:  # first, or `encode` would cast the columns before this one again
            if name not in specs:
                return None
        for name, values in columns.items():
            if (column := _encode_fast(values, specs[name])) is None:
                return None
            encoded[name] = column
            nbytes += len(column.buffers[0])
        return Encoded(encoded, nbytes, self.schema)

    def encode(self, columns: dict[str, Any]) -> Encoded:
        encoded, nbytes = {}, 0
        for name, values in columns.items():
            try:
                spec = self._specs.get(name)
                column = _encode_fast(values, spec) or self._encode_slow(name, columns)
            except SchemaError as error:
                raise SchemaError(
                    f"field {show_field(name)} of partition {self._partition!r} {error}"
                ) from error.__cause__
            encoded[name] = column
            for buffer in column.buffers:
                nbytes += len(buffer)
        return Encoded(encoded, nbytes, self.schema)

    def _encode_slow(self, name: str, columns: dict[str, Any]) -> EncodedColumn:
        """Encode a column by the slow path, and note whether its like can take the fast one."""
        schema, values = self.schema, columns[name]
        known = schema.fields.get(name)
        if known is None:
            _check_nesting(name, [*schema.fields, *columns])
        if schema.declared.dtypes.get(name) == "object" and not isinstance(values, list):
            values = list(values.unbind() if isinstance(values, torch.Tensor) else values)
        column = _ColumnEncoder(name, self._partition, schema, self._objects).encode(values)
        if known and known.kind != "object" and type(values) is torch.Tensor:
            ragged = known.kind == "ragged"
            if not ragged or schema.declared.ragged.get(name) == 0:
                self._specs[name] = _FastPathSpec(known, values.dtype, ragged, known.shape[ragged:])
        return column


def _encode_fast(values: Any, spec: _FastPathSpec | None) -> EncodedColumn | None:
    """Encode a tensor that matches `spec`, with no copy. Returns None for anything else."""
    if spec is None or type(values) is not torch.Tensor:
        return None
    field, dtype, ragged, tail = spec
    try:
        view = values.numpy().data
        data, shape = view.cast("B"), view.shape or ()
    except (TypeError, RuntimeError):
        return None
    if values.dtype is not dtype or len(shape) <= ragged or shape[1 + ragged :] != tail:
        return None
    return EncodedColumn(field, [data], [shape[1]] * shape[0] if ragged else None)


def _check_nesting(name: str, others: list[str]) -> None:
    for other in others:
        if is_within(name, other) or is_within(other, name):
            raise SchemaError(f"clashes with {show_field(other)}: a field cannot hold fields too")


class _ColumnEncoder:
    """Encodes one column. Its errors are the end of a sentence that starts with the field."""

    __slots__ = ("_axis", "_dtype", "_known", "_name", "_objects", "_partition", "_shape")

    def __init__(self, name: str, partition: str, schema: Schema, objects: ObjectCodec) -> None:
        self._name = name
        self._partition = partition
        self._objects = objects
        self._known = known = schema.fields.get(name)
        self._dtype = known.dtype if known else schema.declared.dtypes.get(name)
        self._shape = known.shape if known else None
        self._axis = schema.declared.ragged.get(name)

    def encode(self, values: Any) -> EncodedColumn:
        if isinstance(values, NumberColumn) and self._known is None:
            self._dtype, self._shape = self._dtype or values.dtype, values.field.shape
        if isinstance(values, RaggedColumn):
            column = self._from_ragged(values)
        elif isinstance(values, list):
            column = self._from_list(values)
        elif isinstance(values, torch.Tensor) and values.is_nested:
            column = self._from_jagged(values)
        else:
            column = self._from_array(values)
        field = column.field
        if self._known:
            matches = field == self._known
        else:
            on_axis = self._axis is None or field.shape[self._axis :][:1] == (-1,)
            matches = on_axis and self._dtype in (None, field.dtype)
        if not matches:
            raise self._mismatch_error(field)
        return column

    def _from_list(self, values: list[Any]) -> EncodedColumn:
        column = None
        if self._dtype != "object" and not (type(values) is ObjectColumn and self._dtype is None):
            if isinstance(values[0], _ARRAYS):
                column = self._from_arrays(values)
            column = column or self._from_plain(values)
        if column is None:
            buffers = list(map(self._objects.encode, values))
            column = EncodedColumn(OBJECTS, buffers, list(map(len, buffers)))
        return column

    def _from_plain(self, values: list[Any]) -> EncodedColumn | None:
        """Encode numbers, or lists of them. An array anywhere among them counts as its numbers."""
        kinds = set(map(type, values))
        if not all(issubclass(kind, (*NUMBER, list, *_ARRAYS)) for kind in kinds):
            return None
        if any(issubclass(kind, _ARRAYS) for kind in kinds):
            if all(issubclass(kind, _ARRAYS) for kind in kinds):
                return None
            values = [row.tolist() if isinstance(row, _ARRAYS) else row for row in values]
        if isinstance(values[0], NUMBER):
            fitted = self._from_numbers([values])
            return self._from_array(fitted[0]) if fitted else None
        fitted = self._from_numbers(values) if all(type(row) is list for row in values) else None
        return self._from_rows(fitted) if fitted else None

    def _from_numbers(self, lists: list[list[Any]]) -> list[Array] | None:
        """Convert each list to an array of the field's dtype, or return None for objects."""
        arrays = [array for values in lists if (array := as_numbers(values)) is not None]
        if len(arrays) < len(lists):
            return None
        dtype = self._dtype or natural_dtype(lists, arrays)
        if dtype is None:
            raise SchemaError(
                "starts with empty lists, which tell no dtype: call "
                f"declare({self._partition!r}, dtypes={{{show_field(self._name)}: ...}}) first, "
                "with a torch dtype or `object`"
            )
        fitted = [cast for array in arrays if (cast := fit(array, dtype)) is not None]
        if len(fitted) < len(arrays):
            widest = name_of(widest_dtype(arrays))
            if any(fit(array, widest) is None for array in arrays):
                return None
            raise SchemaError(
                f"is {dtype}, which these numbers do not fit. To keep them, start the partition "
                f"with {self._declare_hint(Field('dense', widest))}"
            )
        # An empty list does not tell the sizes of its other axes.
        model = next((row.shape for row in fitted if len(row)), self._shape)
        return [row if len(row) or not model else row.reshape(0, *model[1:]) for row in fitted]

    def _from_arrays(self, rows: list[Any]) -> EncodedColumn | None:
        first = rows[0]
        for row in rows:
            if not isinstance(row, _ARRAYS) or name_of(row.dtype) == "object":
                return None
            if row.dtype != first.dtype and name_of(row.dtype) != name_of(first.dtype):
                raise SchemaError(f"mixes {first.dtype} and {row.dtype}: cast its rows to one")
        if any(row.ndim for row in rows):
            return self._from_rows(rows)
        return EncodedColumn(Field("dense", name_of(first.dtype)), list(map(bytes_of, rows)), None)

    def _from_rows(self, rows: Sequence[Array]) -> EncodedColumn:
        known = self._known
        axis = known.axis if known and known.kind == "ragged" else self._axis or 0
        shapes = [tuple(row.shape) for row in rows]
        patterns = {(*shape[:axis], -1, *shape[axis + 1 :]) for shape in shapes}
        if len(patterns) > 1 or min(map(len, shapes)) <= axis:
            raise self._shape_error(shapes, axis)
        buffers = [bytes_of(_to_front(row, axis)) for row in rows]
        field = Field("ragged", name_of(rows[0].dtype), patterns.pop())
        return EncodedColumn(field, buffers, [shape[axis] for shape in shapes])

    def _from_array(self, array: Array) -> EncodedColumn:
        dtype, shape, axis = name_of(array.dtype), tuple(array.shape[1:]), self._axis
        if dtype == "object":
            raise SchemaError(f"is an array of {array.dtype}, which torch lacks: cast it")
        if axis is None or axis >= len(shape):
            return EncodedColumn(Field("dense", dtype, shape), [bytes_of(array)], None)
        field = Field("ragged", dtype, (*shape[:axis], -1, *shape[axis + 1 :]))
        data = bytes_of(_to_front(array, axis, 1))
        return EncodedColumn(field, [data], [shape[axis]] * len(array))

    def _from_ragged(self, rows: RaggedColumn) -> EncodedColumn:
        if self._axis or (self._shape and self._shape[0] != -1):
            return self._from_rows(list(rows))
        values, offsets = rows.values[rows.offsets[0] : rows.offsets[-1]], rows.offsets
        field = Field("ragged", name_of(values.dtype), (-1, *values.shape[1:]))
        return EncodedColumn(field, [bytes_of(values)], np.diff(offsets).tolist())

    def _from_jagged(self, jagged: Any) -> EncodedColumn:
        shape = tuple(size if isinstance(size, int) else -1 for size in jagged.shape[1:])
        field = Field("ragged", name_of(jagged.dtype), shape)
        if jagged.lengths() is not None:  # a view with gaps between its rows
            rows = [_to_front(row, field.axis) for row in jagged.detach().unbind()]
            return EncodedColumn(field, list(map(bytes_of, rows)), list(map(len, rows)))
        offsets = jagged.offsets().cpu().numpy()
        values = _to_front(jagged.values(), field.axis)[offsets[0] : offsets[-1]]
        return EncodedColumn(field, [bytes_of(values)], np.diff(offsets).tolist())

    # Error messages

    def _declare_hint(self, field: Field, *, ragged: int | None = None) -> str:
        """The text of a `declare` call under which the partition would take this field."""
        name = show_field(self._name)
        dtype = "object" if field.kind == "object" else f"torch.{field.dtype}"
        axis = field.axis if field.kind == "ragged" else ragged
        shape = "" if axis is None else f"ragged={{{name}: {axis}}}, " if axis else None
        shape = f"ragged=[{name}], " if shape is None else shape
        return f"declare({self._partition!r}, {shape}dtypes={{{name}: {dtype}}})"

    def _mismatch_error(self, given: Field) -> SchemaError:
        known = self._known
        if known is None:
            axis = "" if self._axis is None else f" ragged on axis {self._axis}"
            return SchemaError(
                f"is declared{axis} with dtype {self._dtype or 'open'}, but this write has "
                f"{given}. Convert it, or start the partition with {self._declare_hint(given)}"
            )
        axes = _varying_axes([known.shape, given.shape])
        if "object" in (known.kind, given.kind) or axes is None or len(axes) > 1:
            accepting = self._declare_hint(OBJECTS)
        else:
            accepting = self._declare_hint(given, ragged=axes[0] if axes else None)
        return SchemaError(
            f"holds {known}, but this write has {given}. "
            f"Convert it, or start the partition with {accepting}"
        )

    def _shape_error(self, shapes: list[tuple[int, ...]], axis: int) -> SchemaError:
        axes = _varying_axes(shapes)
        name = show_field(self._name)
        option = f"ragged={{{name}: {axes[0]}}}" if axes and len(axes) == 1 else None
        return SchemaError(
            f"may vary only on axis {axis}, but has rows of shapes {sorted(set(shapes))[:4]}. "
            f"Start the partition with declare({self._partition!r}, "
            f"{option or f'dtypes={{{name}: object}}'})"
        )


def _varying_axes(shapes: list[tuple[int, ...]]) -> list[int] | None:
    """The axes on which shapes differ or are ragged; None if they differ in their number."""
    if len(set(map(len, shapes))) > 1:
        return None
    sizes_by_axis = enumerate(map(set, zip(*shapes, strict=True)))
    return [axis for axis, sizes in sizes_by_axis if len(sizes) > 1 or -1 in sizes]


def _to_front(array: Array, axis: int, skip: int = 0) -> Array:
    """Move a row's ragged axis to its front. `skip` counts the axes before a row's own."""
    if not axis:
        return array
    if isinstance(array, np.ndarray):
        return np.moveaxis(array, axis + skip, skip)
    return array.movedim(axis + skip, skip)
