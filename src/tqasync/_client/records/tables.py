"""Lays rows out as a table, for a record or a dump: their fields, and then their metadata."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from tqasync._client.records.arrays import BINARY, TEXT, Arrays
from tqasync._codec.previews import as_json
from tqasync._schema import dotted
from tqasync.meta import BatchMeta

_DICTIONARY_BYTES = 256 << 20


class ColumnNames(NamedTuple):
    """The columns that hold one field."""

    plain: str
    exact: str | None


def row_columns(metas: Sequence[BatchMeta]) -> dict[str, pa.Array]:
    """The columns of the metadata that every row has."""

    def values(name: str) -> list[Any]:
        return [value for meta in metas for value in getattr(meta, name)]

    return {
        "id": pa.array(values("ids"), pa.int64()),
        "key": pa.array(values("keys"), TEXT),
        "tags": pa.array(list(map(as_json, values("tags"))), TEXT),
        "group": _labels(values("groups")),
        "group_id": pa.array(values("group_ids"), pa.int64()),
        "version": pa.array(values("versions"), pa.int64()),
    }


def _labels(groups: list[str | int | None]) -> pa.Array:
    """Groups' labels as integers if all are, and otherwise as text."""
    if {type(label) for label in groups if label is not None} == {int}:
        with suppress(OverflowError):
            return pa.array(groups, pa.int64())
    return pa.array([None if label is None else str(label) for label in groups], TEXT)


def build_table(
    fields: Mapping[str, Arrays], metadata: Mapping[str, pa.Array]
) -> tuple[pa.Table, dict[str, ColumnNames]]:
    """Return the table, and the names of each field's columns.

    A flat field always has its own name. Any other column gives way to it, by leading underscores.
    """
    taken = {name for name in fields if dotted(name) == name}

    def take(name: str) -> str:
        taken.add(name := unused_name(name, taken))
        return name

    others = {take(name): array for name, array in metadata.items()}
    columns, names = {}, {}
    for field, (plain, exact) in fields.items():
        name = field if dotted(field) == field else take(dotted(field))
        columns[name], exact_name = plain, None
        if exact is not None:
            others[exact_name := take(f"_exact.{name}")] = exact
        names[field] = ColumnNames(name, exact_name)
    return pa.table(columns | others), names


def unused_name(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name = f"_{name}"
    return name


def open_writer(sink: Any, schema: pa.Schema) -> pq.ParquetWriter:
    """Open a Parquet writer that spends little CPU, since it runs beside a trainer.

    So nothing is compressed. But a dictionary stores a value that rows share once.
    """
    return pq.ParquetWriter(
        sink,
        schema,
        compression="none",
        use_dictionary=[column.name for column in schema if column.type in (TEXT, BINARY)],
        dictionary_pagesize_limit=_DICTIONARY_BYTES,
        write_statistics=False,
    )
