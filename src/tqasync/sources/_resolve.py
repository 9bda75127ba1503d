"""Turns whatever a user passes as a source into an `IndexedSource` or a `SequentialSource`."""

import os
import sys
import uuid
import weakref
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from typing import Any

from tqasync._checks import require_pyarrow
from tqasync._formatting import abbreviate
from tqasync.errors import ConfigError
from tqasync.sources._base import IndexedSource, SequentialSource
from tqasync.sources._files import File, Locations, find, find_each, matches, name_of
from tqasync.sources._formats.arrow import arrow
from tqasync.sources._formats.csv import csv
from tqasync.sources._formats.decoding import unzipped
from tqasync.sources._formats.json import json
from tqasync.sources._formats.jsonl import jsonl
from tqasync.sources._formats.megatron import megatron
from tqasync.sources._formats.parquet import parquet
from tqasync.sources._formats.text import text
from tqasync.sources._records import IterableSource, SequenceSource
from tqasync.sources._saved_dataset import select_shards
from tqasync.sources._suffixes import compression_of, format_of

READERS: dict[str, Callable[..., IndexedSource]] = {
    reader.__name__: reader for reader in (jsonl, json, csv, text, parquet, arrow, megatron)
}
"""The function that makes a source of each format's files."""

_STORES: dict[int, str] = {}  # by the `id` of a table that is alive


def as_source(source: Any) -> IndexedSource | SequentialSource:
    """Wrap a path, dataset, sequence or iterable as a source. It may block on files."""
    if isinstance(source, IndexedSource | SequentialSource):
        return source
    if _names_files(source):
        name, files = detect_format(source)
        return READERS[name](files)
    if (dataset := _of_library(source)) is not None:
        if isinstance(dataset, IndexedSource):
            dataset._store = _store_of(source)
        return dataset
    if _is_a(source, "torch.utils.data", "IterableDataset"):
        return IterableSource(source)
    if isinstance(source, Mapping):
        advice = _advice_for_mapping(source)
    elif (
        hasattr(source, "__len__") and hasattr(source, "__getitem__") and type(source) is not bytes
    ):
        return SequenceSource(source)
    elif isinstance(source, Iterable | AsyncIterable) and type(source) is not bytes:
        return IterableSource(source)
    elif callable(source):
        advice = "call it, and pass what it returns"
    else:
        advice = "pass a sequence or an iterable of dicts, a dataset, or the path of a file"
    raise ConfigError(f"a {type(source).__name__} is not a source: {advice}")


def as_indexed(source: Any, user: str) -> IndexedSource:
    """`as_source`, for a caller that needs random access. `user` names that caller in the error."""
    found = as_source(source)
    if not isinstance(found, IndexedSource):
        raise ConfigError(
            f"{user} needs rows that it can count and index, but {found!r} gives them only in "
            "turn: pass a list, a map-style dataset or a file"
        )
    return found


def _advice_for_mapping(source: Mapping[Any, Any]) -> str:
    if _is_a(source, "tensordict", "TensorDictBase"):
        return "pass its rows, `data.unbind(0)`, or `put` it"
    keys = list(map(repr, source))
    return (
        "if it holds columns, pass its rows, `[dict(zip(data, row)) for row in "
        "zip(*data.values(), strict=True)]`; if it holds sources, pass one of its values "
        f"({abbreviate(keys, len(keys))})"
    )


def _of_library(source: Any) -> IndexedSource | SequentialSource | None:
    """The source for another library's dataset or table. Each of these imports pyarrow."""
    if _is_a(source, "datasets", "Dataset"):
        from tqasync.sources._datasets import hugging_face

        return hugging_face(source)
    if _is_a(source, "datasets", "IterableDataset"):
        from tqasync.sources._datasets import IterableHuggingFace

        return IterableHuggingFace(source)
    if _is_a(source, "ray.data", "Dataset"):
        from tqasync.sources._ray_data import RayData

        return RayData(source)
    if _is_a(source, "pyarrow", "Table") or _is_a(source, "pyarrow", "RecordBatch"):
        from tqasync.sources._arrow.tables import TableSource

        return TableSource(source)
    if _is_a(source, "pandas", "DataFrame"):
        require_pyarrow("a DataFrame")
        from tqasync.sources._data_frame import DataFrameSource

        return DataFrameSource(source)
    return None


def _store_of(table: object) -> str:
    """A name for a table. Unlike its `id`, no later object gets it, and a source may outlive it."""
    if id(table) not in _STORES:
        weakref.finalize(table, _STORES.pop, id(table), None)
    return _STORES.setdefault(id(table), uuid.uuid4().hex)


def _names_files(source: Any) -> bool:
    several = isinstance(source, list | tuple) and source
    return isinstance(source[0] if several else source, str | os.PathLike)


def detect_format(where: Locations) -> tuple[str, Locations]:
    """The one format of these files, and the files to pass to its reader."""
    files = find_each(where, _files_at)
    if not files:  # a saved dataset that has no shards
        return "arrow", where
    formats = {_format_of(file): file for file in files}
    if "json" in formats:
        formats.pop("jsonl", None)  # its reader takes both
    if len(formats) > 1:
        names = " and ".join(map(repr, formats.values()))
        raise ConfigError(f"{names} differ in their format: a source reads files of one format")
    return next(iter(formats)), files


def _files_at(url: str) -> list[File]:
    found = matches(url, None) or matches(f"{url}.idx", None)
    return [
        unzipped(file) if _is_bare_zip(name_of(file)) else file
        for file in found or find(url, None, select_shards)
    ]


def _is_bare_zip(name: str) -> bool:
    """Whether this names a zip archive, and leaves it to the file inside to tell the format."""
    return compression_of(name) == "zip" and not format_of(name)


def _format_of(file: File) -> str:
    if name := format_of(name_of(file)):
        return name
    raise ConfigError(
        f"the name of {file} does not tell its format: name one of {', '.join(READERS)}, "
        "as in `tqasync.sources.jsonl(path)`"
    )


def _is_a(source: Any, module: str, name: str) -> bool:
    """`isinstance` without an import: a class that was never imported has no instances."""
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(source, kind)
