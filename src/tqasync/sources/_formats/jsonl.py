"""JSON Lines files as a source."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from tqasync._schema import Field
from tqasync.sources._base import Chunk, IndexedSource, Indices
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import check_field_names, column_of, join_columns
from tqasync.sources._files import File, Locations, Options, find, show_files
from tqasync.sources._formats.jsonl_index import JsonlIndex
from tqasync.sources._indexing import route_rows

_ITER_ROWS = 64


def jsonl(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> "Jsonl":
    """The rows of files that hold one JSON object a line, gzipped or not, whatever their names.

    `fields` are the keys to read. Without them, all lines must have the same keys.
    """
    return Jsonl(find(path, storage_options), check_field_names(fields), IndexCache(cache_dir))


class Jsonl(IndexedSource):
    """The source that `jsonl` returns: the rows of its files, one file after another."""

    def __init__(self, files: list[File], keys: list[str] | None, cache: IndexCache) -> None:
        self._parts = [JsonlIndex(file, keys, cache) for file in files]
        self._summary: tuple[Indices, dict[str, Field]] | None = None

    def __len__(self) -> int:
        return int(self._summarise()[0][-1])

    def read(self, rows: Indices) -> Chunk:
        starts, fields = self._summarise()
        records: list[Any] = [None] * len(rows)
        for part, indices, within in route_rows(starts, rows):
            found = self._parts[part].records(within)
            for index, record in zip(indices.tolist(), found, strict=True):
                records[index] = record
        columns = {
            key: column_of([record[key] for record in records], field)
            for key, field in fields.items()
        }
        return Chunk(columns, None, len(rows))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _ITER_ROWS):
            columns = self.read(np.arange(start, min(start + _ITER_ROWS, len(self)))).columns
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))

    def where(self, t: int) -> str:
        """`file:line` of row `t`, for a message about it."""
        part, _, within = next(route_rows(self._summarise()[0], np.array([range(len(self))[t]])))
        return f"{self._parts[part].file}:{self._parts[part].line_of(within[0])}"

    def _summarise(self) -> tuple[Indices, dict[str, Field]]:
        """The row at which each file starts, followed by the total; and the joined fields."""
        if self._summary is None:
            found = [(part, *part.summary()) for part in self._parts]
            filled = [(fields, f"{part.file}:{part.line_of(0)}") for part, n, fields in found if n]
            fields = join_columns([pair[0] for pair in filled], [pair[1] for pair in filled])
            self._summary = np.cumsum([0, *(rows for _, rows, _ in found)]), fields
        return self._summary

    def __repr__(self) -> str:
        return f"jsonl({show_files([part.file for part in self._parts])})"
