"""Merges chunks from several sources or files, whose columns may come in different forms."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tqasync._codec.columns import NumberColumn, ObjectColumn, RaggedColumn
from tqasync._schema import OBJECTS, Field
from tqasync.sources._base import Chunk, Indices
from tqasync.sources._fields import column_of, infer_field, join_columns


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
    return Chunk(columns, None, len(order))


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
