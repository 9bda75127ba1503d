"""Gives a column one field across chunks, files and sources, and merges chunks by those fields.

The field is inferred from all of the values, so that no chunk decides it by chance. The order of
types is that of `put`: int64, float32, float64, objects. No integer is ever rounded, and bools
beside numbers are objects, so that `true` never comes as 1.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tqasync import _checks as checks
from tqasync._codec.columns import NumberColumn, ObjectColumn, RaggedColumn, StackedColumn
from tqasync._schema import OBJECTS, Field, bits_of
from tqasync.errors import ConfigError
from tqasync.sources._base import Chunk, Indices

_FLOAT32_EXACT, _FLOAT64_EXACT = 2**24, 2**53  # each holds every integer up to this one
_MOST_AXES = 64  # NumPy's limit

# Placeholders for dtypes, which indexes store. Where nothing else joins them, they become int64.
_UNSEEN = "unseen"  # the contents of empty lists
_SMALL = "small"  # integers that float32 would hold
_MEDIUM = "medium"  # integers that float64 would hold

_INTEGERS_BY_BITS = {24: _SMALL, 53: _MEDIUM, 64: "int64"}
_WIDE_INTEGERS = {"int64", "uint64"}


def infer_field(values: Sequence[Any], depth: int = 0) -> Field | None:
    """The field for these Python values. None if there are arrays among them, which need none."""
    kinds = set(map(type, values))
    if any(hasattr(kind, "dtype") for kind in kinds):
        return None
    if kinds == {list}:
        return _infer_list_field(values, depth + 1) if depth < _MOST_AXES else OBJECTS
    if not kinds or kinds == {bool}:
        return Field("dense", "bool" if kinds else _UNSEEN)
    if not kinds <= {int, float}:
        return OBJECTS
    largest = max(map(abs, values))
    if float not in kinds:
        fits = largest < 2**63 or -(2**63) <= min(values) <= max(values) < 2**63
        return Field("dense", _INTEGERS_BY_BITS[bits_of(largest)]) if fits else OBJECTS
    if largest <= _FLOAT32_EXACT or not any(_FLOAT32_EXACT < abs(x) < math.inf for x in values):
        return Field("dense", "float32")
    return OBJECTS if any(map(_is_large_integer, values)) else Field("dense", "float64")


def _infer_list_field(lists: Sequence[list[Any]], depth: int) -> Field | None:
    # Each list counts once, or one that holds itself twice would double at every level.
    items = list(chain.from_iterable(dict(zip(map(id, lists), lists, strict=True)).values()))
    inner = infer_field(items, depth)
    if inner is None or inner == OBJECTS:
        return inner
    if inner.kind == "dense":
        return Field("ragged", inner.dtype, (-1,))
    lengths = set(map(len, items))
    if len(lengths) > 1 or lengths == {0}:
        return OBJECTS
    return Field("ragged", inner.dtype, (-1, *lengths, *inner.shape[1:]))


def _is_large_integer(value: Any) -> bool:
    return type(value) is int and abs(value) > _FLOAT64_EXACT


def has_wide_integers(field: Field) -> bool:
    return field.dtype in _WIDE_INTEGERS


def is_exact_in_float64(integers: NDArray[Any]) -> bool:
    return not integers.size or max(-int(integers.min()), int(integers.max())) <= _FLOAT64_EXACT


def join_fields(
    fields: Iterable[Field], *, fits_float64: Callable[[], bool] = lambda: False
) -> Field:
    """The narrowest field that holds the values of all these.

    Where 64-bit integers meet floats, that is objects, unless `fits_float64` finds that none of the
    integers is beyond 2**53. It is called only then.
    """
    distinct = set(fields)
    if len(distinct) == 1:
        return distinct.pop()
    if OBJECTS in distinct or len({bool(field.shape) for field in distinct}) > 1:
        return OBJECTS
    seen = [field for field in distinct if field.dtype != _UNSEEN] or distinct
    if len(tails := {field.shape[1:] for field in seen}) > 1:
        return OBJECTS
    if (dtype := _join_dtypes({field.dtype for field in seen}, fits_float64)) is None:
        return OBJECTS
    if len({field.shape for field in distinct}) > 1:
        return Field("ragged", dtype, (-1, *tails.pop()))
    first = distinct.pop()
    return Field(first.kind, dtype, first.shape)


def _join_dtypes(names: set[str], fits_float64: Callable[[], bool]) -> str | None:
    if len(names) == 1:
        return names.pop()
    if names == {_SMALL, _MEDIUM}:
        return _MEDIUM
    floating = any("float" in name or "complex" in name for name in names)
    known = ["float32" if floating and name == _SMALL else _resolve(name) for name in names]
    if "bool" in known or not all(name in np.sctypeDict for name in known):
        return None
    dtype = np.result_type(*known)
    if not floating:
        return None if dtype.kind == "f" else dtype.name  # uint64 beside signed integers
    return dtype.name if names.isdisjoint(_WIDE_INTEGERS) or fits_float64() else None


def _resolve(dtype: str) -> str:
    return "int64" if dtype in (_UNSEEN, _SMALL, _MEDIUM) else dtype


def column_of(values: list[Any], field: Field) -> list[Any]:
    """Python values as a column that `put` stores in this field."""
    if field == OBJECTS:
        return ObjectColumn(values)
    dtype = _resolve(field.dtype)
    return NumberColumn(_floats(values) if "float" in dtype else values, field, dtype)


def _floats(values: list[Any]) -> list[Any]:
    return [value if type(value) is float else _as_float(value) for value in values]


def _as_float(value: Any) -> Any:
    if type(value) is list:
        return _floats(value)
    # An index of the first release may say float64 for any integers. `put` then widens the field.
    return value if _is_large_integer(value) else float(value)


def join_columns(
    tables: Sequence[Mapping[str, Field]],
    *,
    fits_float64: Callable[[str], bool] = lambda name: False,
) -> dict[str, Field]:
    """Join the fields of several files. A column that some lack holds objects, and is None there.

    `fits_float64` is as for `join_fields`, and is given the column's name.
    """
    return {
        name: join_fields(
            (table.get(name, OBJECTS) for table in tables), fits_float64=partial(fits_float64, name)
        )
        for name in dict.fromkeys(chain.from_iterable(tables))
    }


def check_field_names(fields: Iterable[str] | None) -> list[str] | None:
    """Check a reader's `fields` argument, and drop repeated names."""
    if fields is None:
        return None
    names = [checks.name("a field", name) for name in checks.list_of("fields", fields)]
    if not names:
        raise ConfigError("fields is empty: name at least one, or leave it out to read all")
    return list(dict.fromkeys(names))


# Merging chunks from several sources or files


class Form(NamedTuple):
    """How a column is given: as NumPy's arrays, as Python's values, or as a dataset made it."""

    style: Literal["arrays", "values", "untouched"]
    field: Field


Forms: TypeAlias = dict[str, set[Form]]
"""For each column, all the forms that it has in some chunks."""

_OBJECTS_FORM = Form("values", OBJECTS)


def forms_of(chunks: Sequence[Chunk]) -> Forms:
    """The forms of these chunks' columns. A chunk that lacks a column counts as giving objects."""
    names = dict.fromkeys(chain.from_iterable(chunk.columns for chunk in chunks))
    return {
        name: {form for chunk in chunks for form in _forms_of_column(chunk.columns.get(name))}
        for name in names
    }


def merge(
    chunks: Sequence[Chunk], indices: Sequence[Indices], sampled: Forms | None = None
) -> Chunk:
    """Merge chunks, with each chunk's rows at its `indices`. A column that one lacks is None there.

    A merged column holds these rows, and also any that have the `sampled` forms.
    """
    order = np.concatenate(indices).argsort().tolist()
    sampled, merged = sampled or forms_of(chunks), {}
    for name in dict.fromkeys(chain(sampled, *(chunk.columns for chunk in chunks))):
        columns = [
            chunk.columns[name] if name in chunk.columns else ObjectColumn([None] * chunk.rows)
            for chunk in chunks
        ]
        form = _common_form(columns, sampled.get(name, {_OBJECTS_FORM}))
        merged[name] = _merge_column(columns, order, form)
    return Chunk(merged, None, len(order), any(chunk.provisional for chunk in chunks))


def _common_form(columns: list[Any], sampled: set[Form]) -> Form:
    """The form that holds these columns, and any that have the `sampled` forms."""
    if (
        all(type(column) in (list, StackedColumn) for column in columns)
        and all(form.style == "untouched" for form in sampled)
        and len({form.field.dtype for form in sampled} - {_UNSEEN}) <= 1
    ):
        return Form("untouched", OBJECTS)  # `put` infers the field, and widens it
    forms = sampled.union(*map(_forms_of_column, columns))

    def fits_float64() -> bool:
        if any(style == "values" and field.dtype == "int64" for style, field in forms):
            return False  # a scan has found larger ones
        return not any(map(_has_large_integers, columns))

    field = join_fields((form.field for form in forms), fits_float64=fits_float64)
    are_arrays = field != OBJECTS and all(form.style == "arrays" for form in forms)
    return Form("arrays" if are_arrays else "values", field)


def _merge_column(columns: list[Any], order: list[int], form: Form) -> Any:
    style, field = form
    if style == "arrays" and field.kind == "dense":
        return np.concatenate(columns, dtype=field.dtype)[order]
    if (
        style == "arrays"
        and order == sorted(order)
        and all(type(column) is RaggedColumn for column in columns)
    ):
        return RaggedColumn.joined(columns, field.dtype)
    if style == "values":
        columns = [_values(column, field) for column in columns]
    rows = list(chain.from_iterable(columns))
    rows = [rows[index] for index in order]
    if style == "arrays":
        return RaggedColumn.of(rows, field.dtype)
    if style == "values":
        return column_of(rows, field)
    return StackedColumn(rows, columns[0].axis) if type(columns[0]) is StackedColumn else rows


def _values(column: Any, field: Field) -> Any:
    """A column's rows as values of a field. Objects may be a dataset's own tensors."""
    if isinstance(column, NumberColumn) or (field == OBJECTS and isinstance(column, list)):
        return column
    return _to_lists(column)


def _to_lists(value: Any) -> Any:
    """The value with Python's numbers and lists in place of any arrays."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list) and not set(map(type, value)) <= {bool, int, float}:
        return list(map(_to_lists, value))
    return value


def _has_large_integers(value: Any) -> bool:
    """Whether a column or a row has an integer that float64 may not hold."""
    if isinstance(value, RaggedColumn):
        value = value.values
    if isinstance(value, np.ndarray):
        return value.dtype.name in _WIDE_INTEGERS and not is_exact_in_float64(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        return any(map(_has_large_integers, value))
    return _is_large_integer(value)


def _forms_of_column(column: Any) -> set[Form]:
    if column is None or isinstance(column, ObjectColumn):
        return {_OBJECTS_FORM}
    if isinstance(column, NumberColumn):
        return {Form("values", column.field)}
    if isinstance(column, np.ndarray):
        return {_array_form(column.dtype, column.shape[1:])}
    if isinstance(column, RaggedColumn):
        return {_array_form(column.values.dtype, (-1, *column.values.shape[1:]))}
    if field := infer_field(column):
        return {Form("untouched", field)}
    return {Form("untouched", _field_of_row(row)) for row in column}


@lru_cache(256)  # NumPy takes microseconds to name a dtype
def _array_form(dtype: np.dtype[Any], shape: tuple[int, ...]) -> Form:
    return Form("arrays", Field("ragged" if -1 in shape else "dense", dtype.name, shape))


def _field_of_row(row: Any) -> Field:
    if not hasattr(row, "dtype"):
        if field := infer_field([row]):
            return field
        try:
            row = np.asarray(row)  # a list of arrays, or of NumPy's numbers
        except (ValueError, TypeError, RuntimeError):
            return OBJECTS
    dtype = str(row.dtype).removeprefix("torch.")
    if not dtype.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
        return OBJECTS
    if not row.ndim:
        return Field("dense", dtype)
    return Field("ragged", _UNSEEN if row.shape == (0,) else dtype, (-1, *row.shape[1:]))
