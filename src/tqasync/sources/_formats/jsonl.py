"""JSON Lines files as a source."""

import json
from collections.abc import Iterable, Sequence
from itertools import chain, compress, islice, repeat
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from tqasync._schema import OBJECTS, Field
from tqasync.errors import SchemaError
from tqasync.sources._base import Indices
from tqasync.sources._cache import CacheEntry, Folder, IndexCache
from tqasync.sources._fields import check_field_names, infer_field
from tqasync.sources._files import File, Locations, Options, find
from tqasync.sources._formats.decoding import check_encoding
from tqasync.sources._formats.lines import FileSummary, IndexWriter, LineIndex, LineSource, lines_of
from tqasync.sources._indexing import route_rows

BLANK = b" \t\r\n\f\v\xef\xbb\xbf"  # with the bytes of a byte-order mark
RECORD = msgspec.json.Decoder(dict)

_NAMES_KEPT = 100


def jsonl(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    encoding: str | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> "Jsonl":
    """A source of the rows in JSON Lines files: one for each line that is not blank.

    A key that a line lacks is None there. The files may be compressed, and may have any name. Their
    first use, `len` included, checks and indexes them.

    Args:
        path: A path, a folder, a glob, an fsspec URL, or a list of them. The files of a folder or
            a glob are read in name order.
        fields: The keys to read. By default, all that any line has.
        encoding: The files' encoding, if it is not UTF-8.
        cache_dir: The folder for indexes, and for plain copies of files that need one. By default
            `TQASYNC_CACHE_DIR`, or else `tqasync` in the user's cache folder.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, or no file matches. At first use: the cache folder cannot
            be written.
        SchemaError: At first use: a line is no JSON object, no line has one of `fields`, or a file
            is damaged or is not in the encoding.
        DataLost: At any use: a file has changed or gone since this call.
    """
    keys, cache = check_field_names(fields), IndexCache(cache_dir)
    encoding = check_encoding(encoding)
    parts = [JsonlIndex(file, keys, cache, encoding) for file in find(path, storage_options)]
    return Jsonl(parts, keys)


class Jsonl(LineSource):
    """The source that `jsonl` and `json` return, which can tell the line of a row."""

    def where(self, t: int) -> str:
        """`file:line` of row `t`, for a message about it; in a JSON document, `file: row N`."""
        rows = np.array([range(len(self))[t]])
        part, _, (row,) = next(route_rows(self._summarize().starts, rows))
        file, line = self._parts[part].file, self._parts[part].line_of(row)
        return f"{file}:{line}" if line else f"{file}: row {row}"


class JsonlIndex(LineIndex):
    """The index of a JSON Lines file. `keys` are those to read, and None stands for all."""

    kind = "jsonl"
    _advice = "; for a file that is one JSON document, use `tqasync.sources.json(path)`"

    def __init__(
        self, file: File, keys: list[str] | None, cache: IndexCache, encoding: str | None = None
    ) -> None:
        super().__init__(file, cache, encoding, [keys])
        self._keys = keys

    def columns(self, rows: Indices, names: Sequence[str]) -> dict[str, list[Any]]:
        try:
            records = RECORD.decode_lines(self._read(rows))
        except ValueError:
            records = list(map(parse, self._read_each(rows)))
        return {name: _values(records, name) for name in names}

    def _entry(self) -> CacheEntry:
        return self._released_entry() or super()._entry()

    def _released_entry(self) -> CacheEntry | None:
        """The entry of kind `jsonl` that an earlier release built, if its types still hold.

        That release did not note whether float64 would round a column's integers.
        """
        entry = self._cache.find("jsonl", [self.file.identity(), self._keys])
        if entry is None or self._encoding:
            return None
        fields = msgspec.convert(entry.metadata, FileSummary).fields
        return None if {field.dtype for field in fields.values()} & {"int64", "float64"} else entry

    def _scan(self, path: Path, writer: IndexWriter) -> None:
        for block in lines_of(path):
            not_empty = block.extents["size"] > 0
            lines, extents = list(compress(block.split(), not_empty.data)), block.extents[not_empty]
            try:
                records = list(map(RECORD.decode, lines))
            except (ValueError, RecursionError):
                filled = [bool(line.lstrip(BLANK)) for line in lines]
                extents = extents[filled]
                records = list(map(self._record, compress(lines, filled), extents["line"].tolist()))
            writer.add(extents, self._fields_of(records, writer.summary))

    def _record(self, line: bytes, number: int) -> dict[str, Any]:
        try:
            record = parse(line)
        except UnicodeDecodeError:
            raise
        except json.JSONDecodeError as error:
            problem = f"not JSON ({error.msg}: column {error.colno}); a line must be one object"
        except (ValueError, RecursionError) as error:
            problem = f"not readable as JSON ({error})"
        else:
            if type(record) is dict:
                return record
            problem = describe_non_object(record)
        may_be_document = number == 1 and line.lstrip(BLANK).startswith((b"[", b"{"))
        raise SchemaError(f"{self.file}:{number}: {problem}{self._advice * may_be_document}")

    def _fields_of(self, records: list[dict[str, Any]], summary: FileSummary) -> dict[str, Field]:
        """The fields that these rows need, for the chosen keys that any of them has."""
        names = dict.fromkeys(chain.from_iterable(records))
        summary.names = summary.names or list(islice(names, _NAMES_KEPT))
        return {
            name: OBJECTS
            if summary.fields.get(name) == OBJECTS
            else infer_field(_values(records, name)) or OBJECTS
            for name in self._keys or names
            if name in names
        }


def _values(records: list[dict[str, Any]], key: str) -> list[Any]:
    return list(map(dict.get, records, repeat(key)))


def describe_non_object(value: Any) -> str:
    return f'expected an object such as {{"text": "..."}}, not {value!r:.40}'


def parse(data: bytes | memoryview | msgspec.Raw) -> Any:
    """One JSON value."""
    try:
        return msgspec.json.decode(data)
    except ValueError:
        # Slower, but it reads the NaN that Python writes, and tells the column of a fault.
        return json.loads(str(data, "utf-8-sig").rstrip())
