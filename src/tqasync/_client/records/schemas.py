"""Lets a record whose parts differ in their columns be read as one table.

A reader of a folder takes the schema of its first file, and casts the others to that. So a file
that sorts first, and has no rows, gives each column a type that holds all its values.
"""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from tqasync._client.records.arrays import BINARY, TEXT
from tqasync._client.records.folder import Folder, Part
from tqasync._client.records.parts import PartReader, write_part
from tqasync._client.records.tables import unused_name
from tqasync._codec.previews import as_json

SCHEMA_FILE = "0-schema.parquet"

_TYPED = "_typed."


def unify_schemas(folder: Folder, *, rewrite: bool) -> None:
    """Write the schema file, if the parts need one.

    With `rewrite`, also give text to the parts whose numbers no reader would cast to text.
    """
    done: set[str] = set()
    # Another rank may do the same meanwhile. Whichever writes last then lists all the parts.
    while len(by_schema := _parts_by_schema(folder)) > 1 and by_schema.keys() != done:
        done = set(by_schema)
        types: dict[str, pa.DataType] = {}
        schemas = {
            key: _first_types(PartReader(folder, parts[0])) for key, parts in by_schema.items()
        }
        for own in schemas.values():
            for name, kind in own.items():
                types[name] = _common_type(types.get(name, kind), kind)
        for key, own in schemas.items() if rewrite else ():
            if names := [name for name in own if not _is_cast(own[name], types[name])]:
                for part in by_schema[key]:
                    _add_text(folder, part, names)
        sink = pa.BufferOutputStream()
        pq.write_table(pa.schema(types).empty_table(), sink)
        folder.write(SCHEMA_FILE, memoryview(sink.getvalue()))


def _parts_by_schema(folder: Folder) -> dict[str, list[Part]]:
    by_schema: dict[str, list[Part]] = {}
    for parts in folder.streams().values():
        for part in parts:
            by_schema.setdefault(part.schema, []).append(part)
    return by_schema


def _first_types(reader: PartReader) -> dict[str, pa.DataType]:
    """The type of each column as the part was first written, before any `_add_text`."""
    types = {column.name: column.type for column in reader.schema}
    for place in reader.index.fields.values():
        if place.text:
            types[place.text] = types.pop(place.column)
    return types


def _common_type(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    if one == other or pa.types.is_null(other):
        return one
    if pa.types.is_null(one):
        return other
    if pa.types.is_large_list(one) and pa.types.is_large_list(other):
        inner = _common_type(one.value_type, other.value_type)
        return TEXT if inner == TEXT else pa.large_list(inner)
    if pa.types.is_primitive(one) and pa.types.is_primitive(other):
        return pa.from_numpy_dtype(np.promote_types(_numpy_type(one), _numpy_type(other)))
    return BINARY if BINARY in (one, other) else TEXT


def _numpy_type(kind: pa.DataType) -> np.dtype[np.generic]:
    dtype: np.dtype[np.generic] = pa.array([], kind).to_numpy(zero_copy_only=False).dtype
    return dtype


def _is_cast(own: pa.DataType, common: pa.DataType) -> bool:
    """Whether a reader casts a column of one type to the common one."""
    if common not in (TEXT, BINARY) or own in (TEXT, BINARY):
        return True
    return bool(common == TEXT and pa.types.is_primitive(own))


def _add_text(folder: Folder, part: Part, names: list[str]) -> None:
    """Give these columns of a part their values as JSON, and move the numbers to new columns."""
    reader = PartReader(folder, part)
    table, fields = reader.table(), dict(reader.index.fields)
    for field, place in fields.items():
        if (name := place.column) in names:
            numbers, moved = table.column(name), unused_name(_TYPED + name, table.column_names)
            text = pa.array(list(map(as_json, numbers.to_pylist())), TEXT)
            table = table.set_column(table.column_names.index(name), name, text)
            table = table.append_column(moved, numbers)
            fields[field] = replace(place, column=moved, text=name)
    if fields != reader.index.fields:
        write_part(folder, table, replace(reader.index, fields=fields))
