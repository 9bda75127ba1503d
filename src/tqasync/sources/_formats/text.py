"""Plain text files as a source."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tqasync._schema import OBJECTS
from tqasync.sources._base import Indices
from tqasync.sources._cache import Folder, IndexCache
from tqasync.sources._fields import check_field_names
from tqasync.sources._files import Locations, Options, find
from tqasync.sources._formats.decoding import check_encoding
from tqasync.sources._formats.lines import IndexWriter, LineIndex, LineSource, lines_of
from tqasync.sources._indexing import is_range


def text(
    path: Locations,
    *,
    fields: Iterable[str] | None = None,
    encoding: str | None = None,
    cache_dir: Folder = None,
    storage_options: Options = None,
) -> LineSource:
    """A source of the lines in text files, without their line ends, in the column `text`.

    Blank lines are rows too, but for those that end a file. The files may be compressed, and may
    have any name. Their first use, `len` included, checks and indexes them.

    Args:
        path: A path, a folder, a glob, an fsspec URL, or a list of them.
        fields: The columns to read, of `text` and those that `key=value` folders give.
        encoding: The files' encoding, if it is not UTF-8.
        cache_dir: As for `jsonl`.
        storage_options: Arguments for the fsspec file system of a URL.

    Raises:
        ConfigError: An argument is wrong, or no file matches. At first use: the cache folder cannot
            be written.
        SchemaError: At first use: a file is damaged, or is not in the encoding.
        DataLost: At any use: a file has changed or gone since this call.
    """
    cache, encoding = IndexCache(cache_dir), check_encoding(encoding)
    parts = [TextIndex(file, cache, encoding) for file in find(path, storage_options)]
    return Text(parts, check_field_names(fields))


class _Block(NamedTuple):
    """The decoded rows from `start` to `stop` of the file that has this index."""

    part: int
    start: int
    stop: int
    columns: dict[str, list[Any]]


class Text(LineSource):
    """The source that `text` returns. It decodes one block ahead of reads that follow each other.

    A batch of short lines takes less time to decode than its file takes to open.
    """

    _block = _Block(-1, 0, 0, {})
    _read_end = (-1, 0)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_block"}

    def _read_part(self, part: int, rows: Indices) -> dict[str, list[Any]]:
        start = rows.item(0)
        stop, index, block = start + len(rows), self._parts[part], self._block
        follows, self._read_end = self._read_end == (part, start), (part, stop)
        if not (follows and is_range(rows)):
            return super()._read_part(part, rows)
        if block.part == part and block.start <= start and stop <= block.stop:
            index.check()
        else:
            end = max(stop, index.block_end(start))
            columns = super()._read_part(part, np.arange(start, end))
            block = self._block = _Block(part, start, end, columns)
        within = slice(start - block.start, stop - block.start)
        return {name: values[within] for name, values in block.columns.items()}


class TextIndex(LineIndex):
    """The index of a text file, whose lines are its rows."""

    kind = "text"

    def columns(self, rows: Indices, names: Sequence[str]) -> dict[str, list[Any]]:
        lines = self._read(rows).decode()
        if "\r" in lines:
            lines = lines.replace("\r\n", "\n").replace("\r", "\n")
        return {name: lines.split("\n") for name in names}

    def _scan(self, path: Path, writer: IndexWriter) -> None:
        rows = 0  # up to the last line that is not blank
        for data, extents in lines_of(path):
            if not data.isascii():
                data.decode()
            if size := len(data.rstrip()):
                starts = extents["start"]
                rows = writer.summary.rows + int(starts.searchsorted(starts[0] + size))
            writer.add(extents, {"text": OBJECTS})
        writer.truncate(rows)
