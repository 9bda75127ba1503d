"""Encodes a write's columns for a partition's schema, plain arrays and strings by a fast path."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from msgspec import Struct

from tqasync._codec.column_encoder import ColumnEncoder, EncodedColumn, WriteKind
from tqasync._codec.columns import OptionalColumn
from tqasync._codec.objects import ObjectCodec, utf8_of
from tqasync._codec.tensors import ARRAYS, torch_dtype
from tqasync._schema import OBJECTS, Field, Inference, Schema, parents_of, show_field
from tqasync.errors import SchemaError

_FEW_ROWS = 256  # more could hold up the event loop
_FEW_CHARACTERS = 1 << 20

_Dtypes: TypeAlias = tuple[torch.dtype | None, np.dtype[Any] | None]
"""A field's dtype in torch and in NumPy, or None in a library that lacks it."""


class Encoded(Struct):
    """The encoded columns of a write, and the schema that they were checked against."""

    columns: dict[str, EncodedColumn]
    nbytes: int
    schema: Schema
    inferred: dict[str, Inference]
    changes_schema: bool = False
    absent: dict[str, list[int]] | None = None
    """For each field, the rows that lack its key and may already have a value."""

    @property
    def no_default(self) -> tuple[str, ...]:
        """The fields that have no None for their `absent` rows, since they hold numbers."""
        return tuple(name for name in self.absent or () if self.columns[name].field != OBJECTS)

    @property
    def widens(self) -> bool:
        fields = {name: column.field for name, column in self.columns.items()}
        return bool(self.schema.widened_by(fields))


class _FastPathSpec(NamedTuple):
    """What a column must match to go into a field without conversion."""

    field: Field
    dtypes: _Dtypes
    ragged: bool
    shape: tuple[int, ...]  # after the axis of rows, and the ragged one
    inference: Inference | None


class Encoder:
    """Encodes writes for one revision of a partition's schema."""

    def __init__(self, partition: str, schema: Schema, objects: ObjectCodec) -> None:
        self.schema = schema
        self._partition = partition
        self._objects = objects
        self._columns: dict[str, ColumnEncoder] = {}
        self._specs: dict[str, _FastPathSpec] = {}

    def encode_fast(self, columns: dict[str, Any]) -> Encoded | None:
        """`encode` if every column takes the fast path, which is quick at any size; else None."""
        encoded, nbytes, specs, schema = {}, 0, self._specs, self.schema
        for name in columns:  # first, or `encode` would cast the columns before this one again
            if name not in specs:
                return None
        for name, values in columns.items():
            if (column := _encode_fast(values, specs[name])) is None:
                return None
            encoded[name] = column
            nbytes += sum(map(len, column.buffers))
        return Encoded(encoded, nbytes, schema, schema.inferred and schema.inferred_among(columns))

    def encode(self, columns: dict[str, Any], kind: WriteKind) -> Encoded:
        encoded, nbytes, fields, inferred, absent = {}, 0, {}, {}, {}
        if not columns.keys() <= self.schema.fields.keys():
            self._check_nesting(columns)
        for name, values in columns.items():
            try:
                spec = self._specs.get(name)
                column = _encode_fast(values, spec) or self._encode_slow(name, values, kind)
            except SchemaError as error:
                raise self._error(name, str(error), kind) from error.__cause__
            encoded[name], fields[name] = column, column.field
            if column.inference:
                inferred[name] = column.inference
            if type(values) is OptionalColumn and values.absent and not kind.only_adds:
                absent[name] = values.absent
            for buffer in column.buffers:
                nbytes += len(buffer)
        changes_schema = not self.schema.has(fields, inferred)
        return Encoded(encoded, nbytes, self.schema, inferred, changes_schema, absent or None)

    def _encode_slow(self, name: str, values: Any, kind: WriteKind) -> EncodedColumn:
        """Encode a column by the slow path, and note whether its like can take the fast one."""
        schema, known = self.schema, self.schema.fields.get(name)
        if (encoder := self._columns.get(name)) is None:
            encoder = ColumnEncoder(name, self._partition, schema, self._objects)
            if known:
                self._columns[name] = encoder
        column = encoder.encode(values, kind)
        first, inference = values[0] if type(values) is list else values, column.inference
        if column.field != known or inference != schema.inferred.get(name):
            return column
        if known == OBJECTS and type(first) is str:
            self._specs[name] = _FastPathSpec(OBJECTS, (None, None), False, (), inference)
        elif known != OBJECTS and type(first) in ARRAYS:
            ragged = known.kind == "ragged"
            # Other rows could change an inference that is empty, or that bounds their integers.
            is_final = not inference or (inference.basis != "empty" and inference.bits in (0, 64))
            if is_final and -1 not in known.shape[1:]:
                numpy_dtype = np.dtype(known.dtype) if known.dtype in np.sctypeDict else None
                dtypes, tail = (torch_dtype(known.dtype), numpy_dtype), known.shape[ragged:]
                self._specs[name] = _FastPathSpec(known, dtypes, ragged, tail, inference)
        return column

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


def _encode_fast(values: Any, spec: _FastPathSpec | None) -> EncodedColumn | None:
    """Encode an array, or a short list of arrays or strings, that matches `spec`. Else None."""
    if spec is None:
        return None
    field, dtypes, ragged, tail, inference = spec
    if type(values) is list and len(values) <= _FEW_ROWS:
        if field is OBJECTS:
            return _encode_strings_fast(values, inference)
        return _encode_rows_fast(values, spec) if ragged else None
    data, shape = _view_of(values, dtypes)
    if data is None or len(shape) <= ragged or shape[1 + ragged :] != tail:
        return None
    return EncodedColumn(field, [data], [shape[1]] * shape[0] if ragged else None, inference)


def _encode_rows_fast(rows: list[Any], spec: _FastPathSpec) -> EncodedColumn | None:
    buffers, sizes = [], []
    for row in rows:
        data, shape = _view_of(row, spec.dtypes)
        if data is None or not shape or shape[1:] != spec.shape:
            return None
        buffers.append(data)
        sizes.append(shape[0])
    return EncodedColumn(spec.field, buffers, sizes, spec.inference)


def _encode_strings_fast(rows: list[Any], inference: Inference | None) -> EncodedColumn | None:
    if set(map(type, rows)) != {str} or sum(map(len, rows)) > _FEW_CHARACTERS:
        return None
    buffers = list(map(utf8_of, rows))
    return EncodedColumn(OBJECTS, buffers, list(map(len, buffers)), inference)


def _view_of(array: Any, dtypes: _Dtypes) -> tuple[memoryview | None, tuple[int, ...]]:
    """The bytes and shape of a plain, contiguous array of this dtype. Other values have None."""
    try:
        if type(array) is torch.Tensor and array.dtype is dtypes[0]:
            view = array.numpy().data
        elif type(array) is np.ndarray and array.dtype is dtypes[1]:
            view = array.data
        else:
            return None, ()
        return view.cast("B"), view.shape or ()
    except (TypeError, RuntimeError):
        return None, ()
