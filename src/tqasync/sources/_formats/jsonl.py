"""JSON Lines files as a source, and the index of each file."""

import gzip
import io
import json
import shutil
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tqasync._schema import OBJECTS, Field
from tqasync.errors import SchemaError
from tqasync.sources._base import Chunk, IndexedSource, Indices
from tqasync.sources._cache import CacheEntry, Folder, IndexCache
from tqasync.sources._fields import (
    check_field_names,
    column_of,
    infer_field,
    join_columns,
    join_fields,
)
from tqasync.sources._files import File, Locations, Options, find, map_file, show_files
from tqasync.sources._indexing import route_rows

_ITER_ROWS = 64

_EXTENT = np.dtype([("start", "<i8"), ("size", "<u4"), ("line", "<u4")])
_BLANK = b" \t\r\n\f\v\xef\xbb\xbf"  # with the bytes of a byte-order mark
_GZIP = b"\x1f\x8b"
_BATCH_BYTES = 1 << 18


def jsonl(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> "Jsonl":
    """A source of the rows in JSON Lines files: one for each line that is not blank.

    The files must be UTF-8, may be gzipped, and may have any name. Their first use, `len` included,
    checks and indexes them.

    Args:
        path: A path, a glob, an fsspec URL, or a list of them. A glob's files are read in name
            order.
        fields: The keys to read. Without them, all lines must have the same keys.
        cache_dir: The folder for indexes, and for copies of gzipped and remote files. By default
            `TQASYNC_CACHE_DIR`, or else `tqasync` in the user's cache folder.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, or no file matches. At first use: the cache folder cannot
            be written.
        SchemaError: At first use: a line is no JSON object or lacks a key, or a gzip file is
            damaged.
        DataLost: At any use: a file has changed or gone since this call.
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
            fields = join_columns([fields for _, rows, fields in found if rows])
            self._summary = np.cumsum([0, *(rows for _, rows, _ in found)]), fields
        return self._summary

    def __repr__(self) -> str:
        return f"jsonl({show_files([part.file for part in self._parts])})"


class JsonlIndex:
    """The index of one file: where each row lies, and the field that each key needs.

    `keys` are those to read. None stands for all, which every line must then have.
    """

    def __init__(self, file: File, keys: list[str] | None, cache: IndexCache) -> None:
        self.file = file
        self._keys = keys
        self._cache = cache
        self._entry: CacheEntry | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return JsonlIndex, (self.file, self._keys, self._cache)  # another host has its own entry

    def summary(self) -> tuple[int, dict[str, Field]]:
        """The number of rows, and the field of each key."""
        metadata = self._index().metadata
        return metadata["rows"], msgspec.convert(metadata["fields"], dict[str, Field])

    def records(self, rows: Indices) -> list[Any]:
        index = self._index()
        if index.metadata["copied"]:
            text = map_file(index.folder / "text").data
        else:
            text = map_file(self.file.on_disk(self._cache)).data
        extents = map_file(index.folder / "places").view(_EXTENT)[rows].tolist()
        return [_parse(text[start : start + size]) for start, size, _ in extents]

    def line_of(self, row: int) -> int:
        return int(map_file(self._index().folder / "places").view(_EXTENT)["line"][row])

    def _index(self) -> CacheEntry:
        if self._entry is None or not self._entry.folder.exists():
            self._entry = self._cache.entry(
                "jsonl", [self.file.identity(), self._keys], self._build
            )
        return self._entry

    def _build(self, folder: Path) -> dict[str, Any]:
        copy = self._unpack(folder / "text")
        rows = 0
        fields: dict[str, Field] = {}
        with (folder / "places").open("wb") as out:
            for extents, records in self._batches(copy or Path(self.file.url)):
                out.write(np.array(extents, _EXTENT).tobytes())
                rows += len(records)
                for key in self._keys or fields or records[0]:
                    field = infer_field([record[key] for record in records]) or OBJECTS
                    fields[key] = join_fields([fields.get(key, field), field])
        self.file.check()
        return {"rows": rows, "fields": msgspec.to_builtins(fields), "copied": copy is not None}

    def _unpack(self, copy: Path) -> Path | None:
        """Make a plain local copy of a gzipped or remote file, for quick random access.

        Returns None for a file that needs no copy.
        """
        with self.file.open() as file:
            packed = file.read(len(_GZIP)) == _GZIP
        if self.file.is_local and not packed:
            return None
        with self.file.open() as file, copy.open("wb") as out:
            try:
                shutil.copyfileobj(gzip.open(file) if packed else file, out, _BATCH_BYTES)  # noqa: SIM115
            except (EOFError, gzip.BadGzipFile, zlib.error) as error:
                raise SchemaError(f"{self.file}: a damaged gzip file ({error})") from None
        return copy

    def _batches(self, path: Path) -> Iterator[tuple[list[tuple[int, int, int]], list[Any]]]:
        """Parse and check every line, and yield batches of extents with their records."""
        extents, records, filled = [], [], 0
        first: tuple[int, dict[str, Any]] | None = None
        for start, number, line in _lines_of(path):
            record = self._record(number, line)
            first = first or (number, record)
            self._require_keys(number, record, self._keys or first[1])
            if not self._keys and len(record) > len(first[1]):
                self._require_keys(*first, record, since=number)
            extents.append((start, len(line), number))
            records.append(record)
            if (filled := filled + len(line)) >= _BATCH_BYTES:
                yield extents, records
                extents, records, filled = [], [], 0
        if records:
            yield extents, records

    def _record(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            record = _parse(line)
        except UnicodeDecodeError:
            problem = "not UTF-8; save the file as UTF-8"
        except json.JSONDecodeError as error:
            problem = (
                f"not JSON ({error.msg}: column {error.colno}); "
                "each line must hold one whole object"
            )
        except (ValueError, RecursionError) as error:
            problem = f"not readable as JSON ({error})"
        else:
            if type(record) is dict and record:
                return record
            problem = f'expected an object such as {{"text": "..."}}, not {record!r:.40}'
        raise SchemaError(f"{self.file}:{number}: {problem}")

    def _require_keys(self, number: int, record: dict[str, Any], keys: Any, since: int = 0) -> None:
        for key in keys:
            if key not in record:
                raise SchemaError(
                    f"{self.file}:{number}: no key {key!r}; its keys are {list(record)}"
                    + (f", but line {since} has it" if since else "")
                    + ("" if self._keys else ". To read only some keys, list them in `fields=`")
                )


def _lines_of(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The start, number and bytes of each line that is not blank."""
    start = 0
    # Latin-1 keeps a character a byte, while the wrapper finds line ends of every kind.
    with io.TextIOWrapper(path.open("rb"), "latin-1", newline="") as file:
        for number, text in enumerate(file, 1):
            if (line := text.encode("latin-1")).lstrip(_BLANK):
                yield start, number, line
            start += len(line)


def _parse(line: bytes | memoryview) -> Any:
    try:
        return msgspec.json.decode(line)
    except ValueError:
        # Slower, but it reads the NaN that Python writes, and tells the column of a fault.
        return json.loads(str(line, "utf-8-sig").rstrip())
