"""Encodes a write's columns for a partition's schema.

A write's *form* is its partition, the schema's revision, and its fields with their types. The work
that depends only on the form is done once. Later writes only have their columns matched against it.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from msgspec import Struct
from numpy.typing import NDArray

from tqasync._codec.column_encoder import ColumnEncoder, EncodedColumn, WriteKind
from tqasync._codec.columns import ObjectColumn, OptionalColumn
from tqasync._codec.numbers import PACKED_DTYPES, pack_numbers
from tqasync._codec.objects import ObjectCodec, utf8_of
from tqasync._codec.tensors import ARRAYS
from tqasync._codec.torch_private import jagged_parts
from tqasync._schema import (
    OBJECTS,
    Field,
    Inference,
    Schema,
    are_flat,
    field_keys,
    parents_of,
    show_field,
)
from tqasync.errors import SchemaError

_MAX_FORMS = 64  # of one partition

# More than these could hold up the event loop.
_FEW_ROWS = 256
_FEW_NUMBERS = 1 << 14
_FEW_CHARACTERS = 1 << 20


class WriteForm:
    """What the writes of the same fields to one revision of a partition's schema share.

    An `Encoder` makes each form once, so forms are compared by identity.
    """

    def __init__(
        self,
        partition: str,
        schema: Schema,
        fields: dict[str, Field],
        inferred: dict[str, Inference],
    ) -> None:
        self.partition = partition
        self.schema = schema
        self.fields = fields
        self.inferred = inferred
        self.changes_schema = not schema.has(fields, inferred)
        self.widens = bool(schema.widened_by(fields))
        self.keys = field_keys(fields)
        self.is_flat = bool(fields) and are_flat(fields)


class Encoded(Struct, gc=False):
    """The encoded columns of a write."""

    form: WriteForm
    columns: dict[str, EncodedColumn]
    rows: int
    nbytes: int
    absent: dict[str, list[int]] | None = None
    """For each field, the rows that lack its key and may already have a value."""

    @property
    def no_default(self) -> tuple[str, ...]:
        """The fields that have no None for their `absent` rows, since they hold numbers."""
        return tuple(name for name in self.absent or () if self.form.fields[name] != OBJECTS)


class Encoder:
    """Encodes writes for one revision of a partition's schema."""

    def __init__(self, partition: str, schema: Schema, objects: ObjectCodec) -> None:
        self.schema = schema
        self._partition = partition
        self._objects = objects
        self._columns: dict[str, ColumnEncoder] = {}
        self._matchers: dict[str, _ColumnMatcher] = {}
        self._forms: dict[tuple[object, ...], WriteForm] = {}
        self._by_names: dict[tuple[str, ...], tuple[WriteForm, list[_ColumnMatcher]]] = {}

    def encode_now(self, columns: dict[Any, Any], rows: int = 0) -> Encoded | None:
        """Encode columns that already have their fields' types, or else return None.

        This is quick at any size, since it copies no array. Without `rows` the columns may be a
        user's own, unchecked: those that match have known names and one length.
        """
        names = tuple(columns)
        if not (known := self._by_names.get(names) or self._prepare(names)):
            return None
        form, matchers = known
        if not (rows or form.is_flat):
            return None
        encoded, nbytes = columns.copy(), 0  # which keeps their order
        for matcher in matchers:
            name = matcher.name
            column, length = matcher.encode(columns[name])
            if column is None or length != (rows := rows or length):
                matchers.remove(matcher)
                matchers.insert(0, matcher)  # so that the next such write wastes no work
                return None
            encoded[name] = column
            for buffer in column.buffers:
                nbytes += len(buffer)
        return Encoded(form, encoded, rows, nbytes)

    def encode(self, columns: dict[str, Any], rows: int, kind: WriteKind) -> Encoded:
        """Encode any columns: convert them to their fields' types, or add or widen the fields."""
        encoded, nbytes, fields, inferred, absent = {}, 0, {}, {}, {}
        if not columns.keys() <= self.schema.fields.keys():
            self._check_nesting(columns)
        for name, values in columns.items():
            matcher = self._matchers.get(name)
            try:
                matched = matcher.encode(values)[0] if matcher else None
                column = matched or self._convert(name, values, kind)
            except SchemaError as error:
                raise self._error(name, str(error), kind) from error.__cause__
            encoded[name], fields[name] = column, column.field
            if column.inference:
                inferred[name] = column.inference
            if type(values) is OptionalColumn and values.absent and not kind.only_adds:
                absent[name] = values.absent
            nbytes += sum(map(len, column.buffers))
        return Encoded(self._form(fields, inferred), encoded, rows, nbytes, absent or None)

    def _prepare(self, names: tuple[str, ...]) -> "tuple[WriteForm, list[_ColumnMatcher]] | None":
        """Prepare for writes that leave these fields as they are. None if the schema lacks one."""
        schema, matchers = self.schema, self._matchers
        for name in names:
            if type(name) is not str or name not in schema.fields:
                return None
        for name in names:
            if name not in matchers:
                matchers[name] = _ColumnMatcher(name, schema)
        if len(self._by_names) >= _MAX_FORMS:
            self._by_names.clear()
        fields = {name: schema.fields[name] for name in names}
        form = self._form(fields, schema.inferred_among(names))
        known = self._by_names[names] = form, [matchers[name] for name in names]
        return known

    def _form(self, fields: dict[str, Field], inferred: dict[str, Inference]) -> WriteForm:
        key = (*fields.items(), *inferred.items())
        if (form := self._forms.get(key)) is None:
            if len(self._forms) >= _MAX_FORMS:
                self._forms.clear()
            form = self._forms[key] = WriteForm(self._partition, self.schema, fields, inferred)
        return form

    def _convert(self, name: str, values: Any, kind: WriteKind) -> EncodedColumn:
        if (encoder := self._columns.get(name)) is None:
            encoder = ColumnEncoder(name, self._partition, self.schema, self._objects)
            if name in self.schema.fields:
                self._columns[name] = encoder
        return encoder.encode(values, kind)

    def _check_nesting(self, columns: dict[str, Any]) -> None:
        names = self.schema.fields | columns
        for name in names:
            for parent in filter(names.__contains__, parents_of(name)):
                new, other = (parent, name) if name in self.schema.fields else (name, parent)
                problem = f"clashes with {show_field(other)}: a field cannot hold fields too"
                raise self._error(new, problem, WriteKind())

    def _error(self, name: str, problem: str, kind: WriteKind) -> SchemaError:
        owner = "this feed" if kind.from_feed else f"partition {self._partition!r}"
        return SchemaError(f"field {show_field(name)} of {owner} {problem}")


class _ColumnMatcher:
    """Encodes the columns that need no conversion for one field, and cannot change its type.

    Those are a plain array, and a few rows of a jagged tensor or of a list of arrays, of Python's
    numbers or of strings.
    """

    def __init__(self, name: str, schema: Schema) -> None:
        self.name = name
        self._field = field = schema.fields[name]
        self._inference = inference = schema.inferred.get(name)
        self._holds_objects = field == OBJECTS
        self._ragged = field.kind == "ragged"
        self._shape = field.shape[self._ragged :]  # after the axis of rows, and the ragged one
        self._axes = 1 + len(field.shape)
        self._bits = inference.bits if inference else 0
        is_open = inference and (inference.basis == "empty" or name in schema.declared.dtypes)
        holds_numbers = not (self._holds_objects or is_open or -1 in self._shape)
        self._packs = holds_numbers and field.dtype in PACKED_DTYPES and not self._shape

        # The field's dtype, for the arrays that match. None matches no array.
        self._tensor_dtype = self._array_dtype = self._viewed_dtype = None
        if holds_numbers and self._bits in (0, 64):  # other integers could pass that bound
            if field.dtype.startswith(("bfloat", "float8")):  # which NumPy lacks
                self._viewed_dtype = vars(torch).get(field.dtype)
            elif field.dtype in np.sctypeDict:
                self._tensor_dtype = vars(torch).get(field.dtype)
                self._array_dtype = np.dtype(field.dtype)

    def encode(self, values: Any) -> tuple[EncodedColumn | None, int]:
        """Encode a column, and count its rows. None if it does not match."""
        try:
            if (view := self._view_of(values)) is None:
                return self._encode_rows(values)
            shape: Any = view.shape
            if len(shape) != self._axes or (
                self._shape and shape[1 + self._ragged :] != self._shape
            ):
                return None, 0
            rows = shape[0]
            sizes = [shape[1]] * rows if self._ragged else None
            return EncodedColumn(self._field, [view.cast("B")], sizes, self._inference), rows
        except (TypeError, RuntimeError):  # an array is empty, strided, sparse or conjugate
            return None, 0

    def _view_of(self, values: Any) -> memoryview | None:
        """The memory of a plain array of the field's dtype. None for any other value."""
        array: NDArray[Any]
        if type(values) is torch.Tensor and values.is_cpu:
            if values.dtype is self._tensor_dtype:
                array = (values.detach() if values.requires_grad else values).numpy()
            elif values.dtype is self._viewed_dtype:
                array = values.view(torch.int16 if values.itemsize == 2 else torch.uint8).numpy()
            else:
                return None
        elif type(values) is np.ndarray and values.dtype is self._array_dtype:
            array = values
        else:
            return None
        return array.data

    def _encode_rows(self, rows: Any) -> tuple[EncodedColumn | None, int]:
        kind = type(rows)
        if kind is not list and not (kind is ObjectColumn and self._holds_objects):
            parts = jagged_parts(rows, _FEW_ROWS) if self._ragged else None
            return self._encode_jagged(*parts) if parts else (None, 0)
        if not 0 < len(rows) <= _FEW_ROWS:
            return None, 0
        encode = self._encode_strings if self._holds_objects else self._encode_list
        return encode(rows), len(rows)

    def _encode_jagged(self, values: Any, offsets: list[int]) -> tuple[EncodedColumn | None, int]:
        view = self._view_of(values)
        if view is None or (view.shape or ())[1:] != self._shape:
            return None, 0
        sizes = [stop - start for start, stop in pairwise(offsets)]
        if offsets[0] or offsets[-1] != len(view) or min(sizes, default=-1) < 0:
            return None, 0
        return EncodedColumn(self._field, [view.cast("B")], sizes, self._inference), len(sizes)

    def _encode_list(self, rows: list[Any]) -> EncodedColumn | None:
        kind, field, inference, ragged = type(rows[0]), self._field, self._inference, self._ragged
        if not (ragged or kind in ARRAYS):
            data = self._pack(rows, _FEW_ROWS)
            return None if data is None else EncodedColumn(field, [data], None, inference)
        buffers: list[memoryview] = []
        sizes: list[int] = []
        for row in rows:
            if kind is not list and (view := self._view_of(row)) is not None:
                data, shape = view.cast("B"), view.shape or ()
            elif kind is list and type(row) is list:
                data, shape = self._pack(row, _FEW_NUMBERS // len(rows)), (len(row),)
            else:
                return None
            if data is None or len(shape) < ragged or shape[ragged:] != self._shape:
                return None
            buffers.append(data)
            sizes += shape[:ragged]
        return EncodedColumn(field, buffers, sizes or None, inference)

    def _pack(self, numbers: list[Any], most: int) -> memoryview | None:
        if not self._packs or len(numbers) > most:
            return None
        data = pack_numbers(numbers, (), self._field.dtype, self._bits)
        return None if data is None else memoryview(data)

    def _encode_strings(self, rows: list[Any]) -> EncodedColumn | None:
        if set(map(type, rows)) != {str} or sum(map(len, rows)) > _FEW_CHARACTERS:
            return None
        buffers = utf8_of(rows)
        return EncodedColumn(OBJECTS, buffers, list(map(len, buffers)), self._inference)
