"""JSON files as a source: an array of rows, an object that holds one, or JSON Lines."""

import codecs
from collections.abc import Iterable, Iterator
from itertools import pairwise
from json import JSONDecodeError, dumps
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Raw

from tqasync import _checks as checks
from tqasync._formatting import abbreviate
from tqasync.errors import SchemaError
from tqasync.sources._base import Indices
from tqasync.sources._cache import CacheEntry, Folder, IndexCache
from tqasync.sources._fields import check_field_names
from tqasync.sources._files import File, Locations, Options, find, map_file, name_of
from tqasync.sources._formats.decoding import check_encoding
from tqasync.sources._formats.jsonl import (
    BLANK,
    RECORD,
    Jsonl,
    JsonlIndex,
    describe_non_object,
    parse,
)
from tqasync.sources._formats.lines import BLOCK_BYTES, IndexWriter, lines_of
from tqasync.sources._suffixes import format_of

_HEAD_BYTES = 4096


def json(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    key: str | None = None,
    encoding: str | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> Jsonl:
    """A source of the rows in JSON files: the objects of an array, or the lines of JSON Lines.

    A file that is one object is one row, with a warning. A key that a row lacks is None there. The
    files may be compressed, and may have any name. Their first use, `len` included, checks and
    indexes them, which takes memory for one whole array.

    Args:
        path: A path, a folder, a glob, an fsspec URL, or a list of them.
        fields: The keys to read. By default, all that any row has.
        key: Each file is one object, and its rows are the array under this key.
        encoding: The files' encoding, if it is not UTF-8.
        cache_dir: As for `jsonl`.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, or no file matches. At first use: the cache folder cannot
            be written.
        SchemaError: At first use: a file is not JSON in the encoding or has no array under `key`, a
            row is no object, or no row has one of `fields`.
        DataLost: At any use: a file has changed or gone since this call.
    """
    keys, cache = check_field_names(fields), IndexCache(cache_dir)
    key, encoding = None if key is None else checks.name("key", key), check_encoding(encoding)
    parts = [JsonIndex(file, keys, cache, encoding, key) for file in find(path, storage_options)]
    return Jsonl(parts, keys)


class JsonIndex(JsonlIndex):
    """The index of a JSON file. The rows of a document are copied, and lines are read in place."""

    kind = "json"
    _advice = ""

    def __init__(
        self,
        file: File,
        keys: list[str] | None,
        cache: IndexCache,
        encoding: str | None,
        key: str | None,
    ) -> None:
        super().__init__(file, keys, cache, encoding)
        self._key = key
        self._settings = [keys, key]

    def _released_entry(self) -> CacheEntry | None:
        entry = None if self._key else super()._released_entry()
        return entry if entry and entry.metadata["rows"] > 1 else None  # it lacks the warning

    def _scan(self, path: Path, writer: IndexWriter) -> None:
        with path.open("rb") as file:
            is_array = file.read(_HEAD_BYTES).lstrip(BLANK).startswith(b"[")
        if is_array or self._key or not _is_json_lines(path):
            self._scan_document(path, writer, is_array)
        else:
            super()._scan(path, writer)

    def _scan_document(self, path: Path, writer: IndexWriter, is_array: bool) -> None:
        rows = self._rows_of(path, is_array, writer.summary.warnings)
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        for start, stop in _batches(sizes):
            data = b"\n".join([*rows[start:stop], b""])
            try:
                records = RECORD.decode_lines(data)
            except (ValueError, RecursionError):
                records = [self._item(rows[number], number) for number in range(start, stop)]
            writer.add_converted(data, self._fields_of(records, writer.summary), sizes[start:stop])
        is_object = len(rows) == 1 and not is_array and not self._key
        if is_object and format_of(name_of(self.file)) != "jsonl":
            writer.summary.warnings.append(
                f" is one object, and so one row. {_key_advice(rows[0])}"
            )

    def _rows_of(self, path: Path, is_array: bool, warnings: list[str]) -> list[Raw]:
        """The JSON text of each row. A file may hold several documents, as `jq` writes them."""
        data = map_file(path).data
        data = data[len(codecs.BOM_UTF8) :] if bytes(data[:3]) == codecs.BOM_UTF8 else data
        shape = list[Raw] if is_array else dict[str, Raw] if self._key else Raw
        decoder: msgspec.json.Decoder[Any] = msgspec.json.Decoder(shape)
        try:
            documents = decoder.decode_lines(data)
        except (ValueError, RecursionError):
            documents = [self._split(self._parse_document(data), is_array)]
        if is_array and self._key:
            raise SchemaError(f"{self.file} is an array, and not an object: leave out `key=`")
        if is_array and len(documents) > 1:  # each may as well be one conversation
            warnings.append(
                f" holds {len(documents)} arrays, whose objects are read in turn as rows. If an "
                'array is one row, save it within an object, such as {"messages": [...]}'
            )
        if self._key:
            documents = [self._array_in(document, self._key) for document in documents]
        elif not is_array:
            return documents
        return documents[0] if len(documents) == 1 else [row for rows in documents for row in rows]

    def _parse_document(self, data: memoryview | Raw) -> Any:
        try:
            return parse(data)
        except UnicodeDecodeError:
            raise
        except JSONDecodeError as error:
            problem = f":{error.lineno}: not JSON ({error.msg}: column {error.colno})"
        except (ValueError, RecursionError) as error:
            problem = f": not readable as JSON ({error})"
        raise SchemaError(f"{self.file}{problem}")

    def _split(self, document: Any, is_array: bool) -> Any:
        """A document that only Python can parse, in the shape that msgspec gives the others."""
        if is_array:
            return [Raw(dumps(row)) for row in document]
        if self._key and type(document) is dict:
            return {name: Raw(dumps(value)) for name, value in document.items()}
        if self._key:
            raise SchemaError(f"{self.file}: {describe_non_object(document)}")
        return Raw(dumps(document))

    def _array_in(self, document: dict[str, Raw], key: str) -> list[Raw]:
        if not _is_array(document.get(key, Raw())):
            arrays = [repr(name) for name, value in document.items() if _is_array(value)]
            raise SchemaError(
                f"{self.file} has no array under {key!r}: "
                + (
                    f"choose `key=` among {abbreviate(arrays, len(arrays))}"
                    if arrays
                    else "it has none under any key, so leave out `key=`"
                )
            )
        try:
            return msgspec.json.decode(document[key], type=list[Raw])
        except ValueError:
            return [Raw(dumps(row)) for row in self._parse_document(document[key])]

    def _item(self, row: Raw, number: int) -> dict[str, Any]:
        record = self._parse_document(row)
        if type(record) is not dict:
            raise SchemaError(f"{self.file}: row {number}: {describe_non_object(record)}")
        return record


def _is_json_lines(path: Path) -> bool:
    """Whether the first line is a whole JSON value, and another line follows it."""
    lines = (line for block in lines_of(path) for line in block.split())
    filled = (line for line in lines if line.lstrip(BLANK))
    first = next(filled, None)
    if first is None:
        return True
    if next(filled, None) is None:
        return False
    try:
        parse(first)
    except (ValueError, RecursionError):
        return False
    return True


def _is_array(value: Raw) -> bool:
    return bytes(memoryview(value)[:1]) == b"["


def _batches(sizes: Indices) -> Iterator[tuple[int, int]]:
    """Cut rows of these sizes into runs of about one block."""
    starts = np.flatnonzero(np.diff(sizes.cumsum() // BLOCK_BYTES, prepend=-1))
    return pairwise([*starts.tolist(), len(sizes)])


def _key_advice(row: Raw) -> str:
    lists = {key: value for key, value in parse(row).items() if value and type(value) is list}
    tables = [key for key, value in lists.items() if type(value[0]) is dict]
    if not tables:
        return "It holds no array of objects for `key=` to pick"
    longest = max(tables, key=lambda key: len(lists[key]))
    return f"To read the array inside it, pass `key={longest!r}`"
