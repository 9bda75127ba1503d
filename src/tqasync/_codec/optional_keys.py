"""Builds the columns of keys that only some rows have, or under which only some rows nest keys.

A field cannot also hold fields. So where a key is None in some rows and a dict in others, either
the dicts become the values of one field, or the None stands for each of the nested fields.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Final

import torch

from tqasync._codec.columns import ObjectColumn, OptionalColumn, StackedColumn
from tqasync._schema import OBJECTS, Schema, field_path, parents_of

ABSENT: Final = object()
"""Stands for the value of a row that lacks a key."""


def column_of_rows(values: Sequence[Any]) -> list[Any]:
    """The column for the values that the rows of a lazy stack have under one key."""
    if absent := [row for row, value in enumerate(values) if value is ABSENT]:
        return OptionalColumn((None if value is ABSENT else value for value in values), absent)
    has_tensors = all(isinstance(value, torch.Tensor) for value in values)
    return StackedColumn(values) if has_tensors else ObjectColumn(values)


def present_rows(column: OptionalColumn) -> list[Any]:
    """The column of those rows that have the key."""
    return column_of_rows([value for value in _rows_of(column) if value is not ABSENT])


def fit_nesting(columns: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Rearrange columns so that they nest as the schema's fields do, where no value changes."""
    if columns.keys() <= schema.fields.keys():
        return columns
    names, nested, fitted = schema.fields | columns, defaultdict(list), dict(columns)
    for name in names:
        if parent := next(filter(names.__contains__, parents_of(name)), None):
            nested[parent].append(name)
    for parent, children in nested.items():
        written = (columns[name] for name in children if name in columns)
        if not all(isinstance(column, ObjectColumn | StackedColumn) for column in written):
            continue
        if schema.fields.keys().isdisjoint(children):
            may_hold_dicts = (
                schema.fields.get(parent, OBJECTS) == OBJECTS or parent in schema.inferred
            )
            if may_hold_dicts and _are_exclusive(columns, parent, children):
                _gather_dicts(fitted, parent, children)
        elif isinstance(own := columns[parent], list) and all(value is None for value in own):
            _spread_none(fitted, parent, children)
    return fitted


def _are_exclusive(columns: dict[str, Any], parent: str, children: list[str]) -> bool:
    """Whether no row has both a value under a key and keys nested in it. A mapping may."""
    names = {parent, *children} & columns.keys()
    outer = (columns[other] for name in names for other in parents_of(name) if other in names)
    return all(isinstance(column, OptionalColumn) and column.absent for column in outer)


def _gather_dicts(columns: dict[str, Any], parent: str, children: list[str]) -> None:
    """Replace nested columns by one of dicts, which also has the values of the key itself."""
    rows, depth = len(columns[children[0]]), len(field_path(parent))
    trees: dict[int, dict[str, Any]] = {}
    for name in children:
        *path, key = field_path(name)[depth:]
        for row, value in enumerate(_rows_of(columns.pop(name))):
            if value is not ABSENT:
                branch = trees.setdefault(row, {})
                for part in path:
                    branch = branch.setdefault(part, {})
                branch[key] = value
    own = _rows_of(columns[parent]) if parent in columns else [ABSENT] * rows
    columns[parent] = column_of_rows([trees.get(row, own[row]) for row in range(rows)])


def _spread_none(columns: dict[str, Any], parent: str, children: list[str]) -> None:
    """Replace a column of None by a None in each of the fields that are nested in it."""
    own = _rows_of(columns.pop(parent))
    for name in children:
        values = _rows_of(columns[name]) if name in columns else own
        pairs = zip(values, own, strict=True)
        columns[name] = column_of_rows([outer if each is ABSENT else each for each, outer in pairs])


def _rows_of(column: list[Any]) -> list[Any]:
    """A column's values, with `ABSENT` for each row that lacks its key."""
    values = list(column)
    for row in column.absent if isinstance(column, OptionalColumn) else ():
        values[row] = ABSENT
    return values
