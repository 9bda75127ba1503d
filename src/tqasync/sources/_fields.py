"""Gives a column one field across chunks, files and sources, and merges chunks by those fields.

The field is inferred from all of the values, so that no chunk decides it by chance.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from tqasync import _checks as checks
from tqasync._codec.columns import NumberColumn, ObjectColumn, RaggedColumn
from tqasync._schema import OBJECTS, Field
from tqasync.errors import ConfigError, SchemaError
from tqasync.sources._base import Chunk, Indices

_EXACT = 2**24  # float32 holds every integer up to this one
# Two placeholders for dtypes. Where nothing else joins them, they become int64.
_SMALL = "small"  # integers that float32 would hold
_UNSEEN = "unseen"  # the contents of empty lists


def infer_field(values: Sequence[Any]) -> Field | None:
    """The field for these Python values. None if there are arrays among them, which need none."""
    kinds = set(map(type, values))
    if any(hasattr(kind, "dtype") for kind in kinds):
        return None
    if kinds == {list}:
        return _infer_list_field(values)
    if not kinds or kinds == {bool}:
        return Field("dense", "bool" if kinds else _UNSEEN)
    if not kinds <= {int, float}:
        return OBJECTS
    small = max(map(abs, values)) <= _EXACT or not any(_EXACT < abs(x) < math.inf for x in values)
    if small:
        return Field("dense", "float32" if float in kinds else _SMALL)
    if not all(-(2**63) <= value < 2**63 for value in values if type(value) is int):
        return OBJECTS
    return Field("dense", "float64" if float in kinds else "int64")


def _infer_list_field(lists: Sequence[list[Any]]) -> Field | None:
    items = list(chain.from_iterable(lists))
    inner = infer_field(items)
    if inner is None or inner == OBJECTS:
        return inner
    if inner.kind == "dense":
        return Field("ragged", inner.dtype, (-1,))
    lengths = set(map(len, items))
    if len(lengths) > 1 or lengths == {0}:
        return OBJECTS
    return Field("ragged", inner.dtype, (-1, *lengths, *inner.shape[1:]))


def join_fields(fields: Iterable[Field]) -> Field:
    """The narrowest field that holds the values of all these."""
    return reduce(_join, fields)


def _join(one: Field, other: Field) -> Field:
    if one == other:
        return one
    if OBJECTS in (one, other) or bool(one.shape) != bool(other.shape):
        return OBJECTS
    if _UNSEEN in (one.dtype, other.dtype):
        seen = other if one.dtype == _UNSEEN else one
        return Field("ragged", seen.dtype, (-1, *seen.shape[1:]))
    dtype = _join_dtypes(one.dtype, other.dtype)
    if dtype is None or one.shape[1:] != other.shape[1:]:
        return OBJECTS
    if one.shape == other.shape:
        return Field(one.kind, dtype, one.shape)
    return Field("ragged", dtype, (-1, *one.shape[1:]))


def _join_dtypes(*names: str) -> str | None:
    if len(set(names)) == 1:
        return names[0]
    floating = any("float" in name for name in names)
    known = [("float32" if floating else "int64") if name == _SMALL else name for name in names]
    if "bool" in known or not all(hasattr(np, name) for name in known):
        return None
    dtype = np.result_type(*known)
    return None if dtype.kind == "f" and not floating else dtype.name


def column_of(values: list[Any], field: Field) -> list[Any]:
    """Python values as a column that `put` stores in this field."""
    if field == OBJECTS:
        return ObjectColumn(values)
    dtype = "int64" if field.dtype in (_SMALL, _UNSEEN) else field.dtype
    return NumberColumn(_floats(values) if "float" in dtype else values, field, dtype)


def _floats(values: list[Any]) -> list[Any]:
    return [_floats(value) if type(value) is list else float(value) for value in values]


def join_columns(
    tables: Sequence[Mapping[str, Field]], owners: Sequence[object]
) -> dict[str, Field]:
    """Join the fields of several files or sources, which must have the same names."""
    for table, owner in zip(tables, owners, strict=True):
        if table.keys() != tables[0].keys():
            raise SchemaError(
                f"{owner} has the columns {list(table)}, but {owners[0]} has {list(tables[0])}: "
                "give them the same, or choose a file's with `fields=`"
            )
    names = tables[0] if tables else ()
    return {name: join_fields(table[name] for table in tables) for name in names}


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


def forms_of(samples: Sequence[Chunk], owners: Sequence[object]) -> dict[str, Form]:
    """Forms that hold the rows of all the sources from which these samples come."""
    tables = [{name: _form_of(col) for name, col in sample.columns.items()} for sample in samples]
    fields = [{name: form.field for name, form in table.items()} for table in tables]
    forms = {}
    for name, field in join_columns(fields, owners).items():
        styles = {table[name].style for table in tables}
        if styles == {"untouched"} and len({table[name].dtype for table in fields}) == 1:
            forms[name] = Form("untouched", field)
        else:
            forms[name] = Form(
                "arrays" if styles == {"arrays"} and field != OBJECTS else "values", field
            )
    return forms


def merge(
    chunks: Sequence[Chunk], indices: Sequence[Indices], forms: dict[str, Form] | None = None
) -> Chunk:
    """Merge chunks, with each chunk's rows at its `indices`. Without `forms`, all must be alike."""
    order = np.concatenate(indices).argsort().tolist()
    forms = forms or {name: _form_of(column) for name, column in chunks[0].columns.items()}
    columns = {
        name: _merge_column([chunk.columns[name] for chunk in chunks], order, form)
        for name, form in forms.items()
    }
    return Chunk(columns, None, len(order), any(chunk.provisional for chunk in chunks))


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
    rows = [row for column in columns for row in (_values(column) if style == "values" else column)]
    rows = [rows[index] for index in order]
    if style == "arrays":
        return RaggedColumn.of(rows, field.dtype)
    return column_of(rows, field) if style == "values" else rows


def _values(column: Any) -> Any:
    if isinstance(column, ObjectColumn | NumberColumn):
        return column
    return [row.tolist() if hasattr(row, "tolist") else row for row in column]


def _form_of(column: Any) -> Form:
    if isinstance(column, np.ndarray):
        return Form("arrays", Field("dense", column.dtype.name, column.shape[1:]))
    if isinstance(column, RaggedColumn):
        values = column.values
        return Form("arrays", Field("ragged", values.dtype.name, (-1, *values.shape[1:])))
    if isinstance(column, ObjectColumn | NumberColumn):
        return Form("values", column.field if isinstance(column, NumberColumn) else OBJECTS)
    return Form("untouched", infer_field(column) or _field_of_array(column[0]))


def _field_of_array(row: Any) -> Field:
    if not hasattr(row, "dtype"):  # a list of arrays or of NumPy's numbers
        return infer_field([_values(row)]) or OBJECTS
    dtype = str(row.dtype).removeprefix("torch.")
    if not dtype.startswith(("bool", "int", "uint", "float", "bfloat", "complex")):
        return OBJECTS
    return Field("ragged", dtype, (-1, *row.shape[1:])) if row.ndim else Field("dense", dtype)
