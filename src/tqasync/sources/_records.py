"""Turns rows that are dicts into columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqasync.errors import SchemaError
from tqasync.sources._base import Chunk


def chunk_of(
    records: Sequence[Any], numbers: Iterable[int], source: object, model: Any = None
) -> Chunk:
    """An error names a row by its number in `source`. `model` has the keys that all need."""
    first = records[0] if model is None else model
    for number, record in zip(numbers, records, strict=True):
        if not isinstance(record, Mapping):
            raise SchemaError(
                f"row {number} of {source!r} is a {type(record).__name__}: a row must be a dict, "
                "such as {'text': ...}"
            )
        if not record:
            raise SchemaError(f"row {number} of {source!r} is empty: a row needs at least one key")
        if record.keys() != first.keys():
            raise SchemaError(
                f"row {number} of {source!r} has the keys {list(record)}, where other rows have "
                f"{list(first)}: give every row the same"
            )
    return Chunk({name: [record[name] for record in records] for name in first}, None, len(records))
