"""Infers one field for all values of a column, so that no chunk decides it by chance."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import chain
from typing import Any

import numpy as np

from tqasync import _checks as checks
from tqasync._codec.columns import NumberColumn, ObjectColumn
from tqasync._schema import OBJECTS, Field
from tqasync.errors import ConfigError, SchemaError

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
