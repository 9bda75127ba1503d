"""Finds the named RangeIndex of a DataFrame, which pandas saves as metadata and not as a column."""

import logging
from typing import Any, NamedTuple

logger = logging.getLogger("tqasync.sources.tables")


class RangeIndex(NamedTuple):
    """The name of an index, and its value in each row."""

    name: str
    values: range


def range_index_of(schema: Any, names: list[str] | None = None) -> RangeIndex | None:
    """The named RangeIndex in a schema's metadata, if it is among `names` and is no column."""
    # A Hugging Face dataset keeps pandas' metadata while its rows move, and has no such column.
    if b"huggingface" in (schema.metadata or {}):
        return None
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["kind"] == "range" and index["name"] is not None:
            values = range(index["start"], index["stop"], index["step"])
            name = str(index["name"])
            if name not in schema.names and (names is None or name in names):
                return RangeIndex(name, values)
    return None


def warn_of_lost_index(name: str, owner: object) -> None:
    logger.warning(
        "%s lacks the index %r of the DataFrame that it was made from: call reset_index() on that "
        "frame first",
        owner,
        name,
    )
