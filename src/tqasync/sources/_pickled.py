"""Carries Ray's pickled objects from a source to the feed's worker, which knows `allow_pickle`.

A source does not know the settings of the queue that it feeds, so no source unpickles.
"""

import pickle
from dataclasses import dataclass, field
from typing import Any

from tqasync._codec.columns import ObjectColumn
from tqasync.errors import SchemaError
from tqasync.sources._base import Chunk


@dataclass(frozen=True, slots=True)
class Pickle:
    """The bytes of one pickled object."""

    data: bytes = field(repr=False)


@dataclass(frozen=True, slots=True)
class Pickled:
    """One row's value in a column that has a `Pickle` at some depth of its lists and dicts."""

    value: Any

    def __repr__(self) -> str:
        return "<a pickled value, which a feed loads under allow_pickle=True>"


def unpickle_columns(chunk: Chunk, *, allow_pickle: bool) -> Chunk:
    """Replace each `Pickled` in a chunk by its value, or raise `SchemaError` if that is barred."""
    for name, column in chunk.columns.items():
        if not isinstance(column, ObjectColumn) or Pickled not in set(map(type, column)):
            continue
        if not allow_pickle:
            raise SchemaError(
                f"column {name!r} holds Python objects that Ray pickled, and loading them can run "
                "any code: if you trust them, connect with `allow_pickle=True`, or else leave the "
                "column out"
            )
        column[:] = [_load(row.value) if type(row) is Pickled else row for row in column]
    return chunk


def _load(value: Any) -> Any:
    if type(value) is Pickle:
        return pickle.loads(value.data)
    if type(value) is dict:
        return {key: _load(item) for key, item in value.items()}
    return type(value)(map(_load, value)) if type(value) in (list, tuple) else value
