"""What the text formats share: an index of where each row lies, and the source that reads by it.

A row is a run of bytes in a plain local file. That is the user's own file where it can be, and
otherwise a copy in the index cache: decompressed, decoded, or converted to a JSON value a row.
"""

import codecs
import copy
import io
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import IO, Any, ClassVar, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from tqasync._formatting import abbreviate
from tqasync._schema import OBJECTS, Field
from tqasync.errors import SchemaError
from tqasync.sources._base import Chunk, IndexedSource, Indices
from tqasync.sources._cache import CacheEntry, IndexCache
from tqasync.sources._fields import column_of, infer_field, join_columns
from tqasync.sources._files import File, map_file, partition_columns, show_files
from tqasync.sources._fingerprint import Fingerprinter
from tqasync.sources._formats.decoding import encoding_advice, plain_path
from tqasync.sources._indexing import is_range, route_rows
from tqasync.sources._numbers import numbers_or_none
from tqasync.sources._shares import Extent, file_extents

logger = logging.getLogger("tqasync.sources.files")

BLOCK_BYTES = 1 << 18
"""About how much of a file is indexed at a time."""

_EXTENT = np.dtype([("start", "<i8"), ("size", "<u4"), ("line", "<u4")])
_LF, _CR = b"\n\r"
_MOST_READ_BYTES = 1 << 30  # one call stops short of 2 GB
_BLOCK_ROWS = 4096
_ITER_ROWS = 256
_SHOWN_WARNINGS = 3


class FileSummary(msgspec.Struct, omit_defaults=True):
    """What indexing found in one file."""

    rows: int
    fields: dict[str, Field]
    copied: bool
    """Whether the rows lie in the cache entry's `text`, and not in the file itself."""

    names: list[str] = []
    """The columns of the first rows, chosen or not. For CSV, that of each cell, or ""."""

    numbers: list[str] = []
    """The CSV columns whose cells are plain numbers or empty, and not all empty."""

    texts: list[str] = []
    """The CSV columns that have any other cell."""

    warnings: list[str] = []


class Lines(NamedTuple):
    """Whole lines of a file, and the extent of each without its line end."""

    data: bytes
    extents: NDArray[np.void]

    def split(self) -> list[bytes]:
        """Each line with its line end."""
        if b"\r" in self.data:
            return self.data.splitlines(keepends=True)
        return io.BytesIO(self.data).readlines()  # three times as fast


def lines_of(path: Path) -> Iterator[Lines]:
    """A file's lines, a block at a time. LF, CRLF and CR end one; a byte-order mark is skipped."""
    with path.open("rb") as file:
        start = len(codecs.BOM_UTF8) if file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8 else 0
        line, size = 1, BLOCK_BYTES
        while data := os.pread(file.fileno(), size, start):
            if len(data) == size:  # a final CR may be half of a CRLF
                end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
                if not end:
                    size *= 2
                    continue
                data = data[:end]
            starts, sizes = _line_spans(data)
            yield Lines(data, _extents(start + starts, sizes, line + np.arange(len(sizes))))
            start, line, size = start + len(data), line + len(sizes), BLOCK_BYTES


def _first_line_not_utf8(path: Path) -> int | None:
    for data, extents in lines_of(path):
        try:
            data.decode()
        except UnicodeDecodeError as error:
            return int(extents["line"][len(data[: error.end].splitlines()) - 1])
    return None


def _line_spans(data: bytes) -> tuple[Indices, Indices]:
    """The start of each line, and its size without the line end."""
    codes = np.frombuffer(data if data.endswith((b"\n", b"\r")) else data + b"\n", np.uint8)
    if b"\r" in data:
        breaks = np.flatnonzero((codes == _LF) | (codes == _CR))
        crlf = (np.diff(breaks) == 1) & (codes[breaks[:-1]] == _CR) & (codes[breaks[1:]] == _LF)
        stops, ends = breaks[np.append(True, ~crlf)], breaks[np.append(~crlf, True)]
    else:
        stops = ends = np.flatnonzero(codes == _LF)
    starts = np.append(0, ends[:-1] + 1)
    return starts, stops - starts


def _extents(starts: Indices, sizes: Indices, lines: Indices | int) -> NDArray[np.void]:
    extents = np.empty(len(sizes), _EXTENT)
    extents["start"], extents["size"], extents["line"] = starts, sizes, lines
    return extents


class IndexWriter:
    """Takes the rows that a format finds in a file, and collects its summary."""

    def __init__(self, folder: Path, files: ExitStack) -> None:
        self.summary = FileSummary(0, {}, copied=False)
        self.converted = folder / "converted"
        self._files = files
        self._places = files.enter_context((folder / "places").open("wb"))
        self._copy: IO[bytes] | None = None

    def add(self, extents: NDArray[np.void], fields: Mapping[str, Field]) -> None:
        """Add rows that are read where they lie, with the fields that these rows need."""
        if len(extents):
            tables = [self.summary.fields, fields] if self.summary.rows else [fields]
            self.summary.fields = join_columns(tables)
            self.summary.rows += len(extents)
            self._places.write(extents.data)

    def add_converted(
        self, data: bytes, fields: Mapping[str, Field], sizes: Indices | None = None
    ) -> None:
        """Add rows to a copy. Each is followed by LF, and is one line unless it has a size."""
        self._copy = self._copy or self._files.enter_context(self.converted.open("wb"))
        sizes = _line_spans(data)[1] if sizes is None else sizes
        self.add(_extents(self._copy.tell() + (sizes + 1).cumsum() - sizes - 1, sizes, 0), fields)
        self._copy.write(data)

    def truncate(self, rows: int) -> None:
        """Keep only the first rows."""
        self.summary.rows = rows
        self._places.truncate(rows * _EXTENT.itemsize)


class LineIndex(ABC):
    """The index of one file, which is built in the cache at first use.

    `settings` are the arguments, besides the encoding, that change what the index holds.
    """

    kind: ClassVar[str]

    def __init__(
        self, file: File, cache: IndexCache, encoding: str | None, settings: Any = None
    ) -> None:
        self.file = file
        self._cache = cache
        self._encoding = encoding
        self._settings = settings
        self._loaded: tuple[Path, FileSummary] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_loaded": None}  # another host has its own entry

    @abstractmethod
    def columns(self, rows: Indices, names: Sequence[str]) -> dict[str, list[Any]]:
        """The values of these rows, for names that are among the file's fields."""

    @abstractmethod
    def _scan(self, path: Path, writer: IndexWriter) -> None:
        """Check all of the file, whose plain text is at `path`, and add its rows to `writer`.

        Raises `UnicodeDecodeError` if that is not UTF-8.
        """

    def summary(self) -> FileSummary:
        return (self._loaded or self._load())[1]

    def line_of(self, row: int) -> int:
        return int(map_file(self._load()[0] / "places").view(_EXTENT)["line"][row])

    def check(self) -> None:
        """Raise `DataLost` if the rows lie in the user's own file, and that has changed."""
        if not self.summary().copied:
            self.file.check()

    def block_end(self, first: int) -> int:
        """The end of the rows from `first` on that start within one block, up to a few thousand."""
        width = _EXTENT.itemsize
        extents = _read_range(self._paths()[0], first * width, _BLOCK_ROWS * width)
        starts = np.frombuffer(extents, _EXTENT)["start"]
        return first + int(starts.searchsorted(starts[0] + BLOCK_BYTES))

    def _read(self, rows: Indices) -> bytes:
        """The bytes of these rows, with line ends and perhaps blank lines between them."""
        if not is_range(rows):
            return b"\n".join(self._read_each(rows))
        first, width = rows.item(0), _EXTENT.itemsize
        places, text = self._paths()
        extents = np.frombuffer(_read_range(places, first * width, len(rows) * width), _EXTENT)
        (start, _, _), (last, size, _) = extents.item(0), extents.item(-1)
        return _read_range(text, start, last + size - start)

    def _read_each(self, rows: Indices) -> list[memoryview]:
        places, text = self._paths()
        extents, data = map_file(places).view(_EXTENT)[rows], map_file(text).data
        starts, stops = extents["start"], extents["start"] + extents["size"]
        return list(map(data.__getitem__, map(slice, starts.tolist(), stops.tolist())))

    def _paths(self) -> tuple[str, str]:
        """The files of the extents and of the rows."""
        folder, summary = self._load()
        self.check()
        return f"{folder}/places", f"{folder}/text" if summary.copied else self.file.url

    def _load(self) -> tuple[Path, FileSummary]:
        if self._loaded is None or not os.path.exists(self._loaded[0]):
            folder, metadata = self._entry()
            self._loaded = folder, msgspec.convert(metadata, FileSummary)
        return self._loaded

    def _entry(self) -> CacheEntry:
        key = [self.kind, self.file.identity(), self._encoding, self._settings]
        return self._cache.entry("lines", key, self._build)

    def _build(self, folder: Path) -> Any:
        text = folder / "text"
        path = plain_path(self.file, self._encoding, text)
        try:
            with ExitStack() as files:
                self._scan(path, writer := IndexWriter(folder, files))
        except UnicodeDecodeError:
            line, advice = _first_line_not_utf8(path), encoding_advice(_read_range(str(path), 0, 4))
            raise SchemaError(f"{self.file}:{line}: not UTF-8; {advice}") from None
        if writer.converted.exists():
            writer.converted.replace(text)
        self.file.check()
        writer.summary.copied = text.exists()
        return msgspec.to_builtins(writer.summary)


def _read_range(path: str, start: int, size: int) -> bytes:
    """Cheaper than a mapping or a file object, which matters to a batch of short rows."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        offsets = range(start, start + size, _MOST_READ_BYTES)
        return b"".join(
            [os.pread(descriptor, min(start + size - at, _MOST_READ_BYTES), at) for at in offsets]
        )
    finally:
        os.close(descriptor)


class _SourceSummary(NamedTuple):
    """What a source knows of all its files together."""

    starts: Indices
    """The row at which each file starts, followed by the total."""

    fields: dict[str, Field]
    partitions: dict[str, list[Any]]
    numbers: frozenset[str]
    """The columns whose text is read as numbers."""


class LineSource(IndexedSource):
    """The rows of text files, one file after another. `names` are the columns to read, or all."""

    # Defaults for the pickles of an earlier release.
    _names: list[str] | None = None
    _known: _SourceSummary | None = None
    _text: Set[str] = frozenset()

    def __init__(self, parts: Sequence[LineIndex], names: list[str] | None) -> None:
        self._parts = parts
        self._names = names

    def __len__(self) -> int:
        return int(self._summarize().starts[-1])

    def read(self, rows: Indices) -> Chunk:
        whole = self._summarize()
        columns = self._read_part(0, rows) if len(self._parts) == 1 else self._read_parts(rows)
        typed = {name: column_of(columns[name], field) for name, field in whole.fields.items()}
        return Chunk(typed, None, len(rows))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), _ITER_ROWS):
            columns = self.read(np.arange(start, min(start + _ITER_ROWS, len(self)))).columns
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))

    def with_text(self, names: Set[str]) -> IndexedSource:
        source = copy.copy(self)
        source._text = names
        if self._known:  # which has given its warnings
            source._known = source._join([part.summary() for part in self._parts])
        return source

    def extents(self, start: int, stop: int) -> list[Extent]:
        urls = (part.file.url for part in self._parts)
        return file_extents(urls, self._summarize().starts, start, stop)

    def fingerprint(self, into: Fingerprinter) -> None:
        into.add_files([part.file for part in self._parts])

    def _read_parts(self, rows: Indices) -> dict[str, list[Any]]:
        parts, indices, within = zip(*route_rows(self._summarize().starts, rows), strict=True)
        tables = list(map(self._read_part, parts, within))
        columns = tables[0]
        if len(tables) > 1:
            order = np.concatenate(indices).argsort().tolist()
            for name in columns:
                values = list(chain.from_iterable(table[name] for table in tables))
                columns[name] = list(map(values.__getitem__, order))
        return columns

    def _read_part(self, part: int, rows: Indices) -> dict[str, list[Any]]:
        whole, index = self._summarize(), self._parts[part]
        own = index.summary().fields
        columns = index.columns(rows, [name for name in whole.fields if name in own])
        for name in whole.numbers.intersection(columns):
            columns[name] = numbers_or_none(columns[name])
        for name in whole.fields.keys() - columns.keys():
            value = whole.partitions[name][part] if name in whole.partitions else None
            columns[name] = [value] * len(rows)
        return columns

    def _summarize(self) -> _SourceSummary:
        if self._known is None:
            found = [part.summary() for part in self._parts]
            self._known = self._join(found)
            self._warn(found)
        return self._known

    def _join(self, found: list[FileSummary]) -> _SourceSummary:
        partitions = partition_columns([part.file for part in self._parts], self._text)
        tables = [
            summary.fields
            | dict.fromkeys(self._text & set(summary.numbers), OBJECTS)
            | {
                key: infer_field([values[part]]) or OBJECTS
                for key, values in partitions.items()
                if key not in summary.fields
            }
            for part, summary in enumerate(found)
            if summary.rows
        ]
        fields = self._choose(join_columns(tables), found) if tables else {}
        numbers = {name for summary in found for name in summary.numbers}
        numbers.difference_update(self._text, *(summary.texts for summary in found))
        starts = np.cumsum([0, *(summary.rows for summary in found)])
        return _SourceSummary(starts, fields, partitions, frozenset(numbers))

    def _choose(self, fields: dict[str, Field], found: list[FileSummary]) -> dict[str, Field]:
        for name in self._names or ():
            if name not in fields:
                known = dict.fromkeys(
                    filter(None, chain(*(summary.names for summary in found), fields))
                )
                raise SchemaError(
                    f"no row of {self!r} has {name!r}: "
                    f"choose `fields=` among {abbreviate(map(repr, known), len(known), 20)}"
                )
        if not fields:
            raise SchemaError(f"all rows of {self!r} are empty: a row needs at least one key")
        return {name: fields[name] for name in self._names or fields}

    def _warn(self, found: list[FileSummary]) -> None:
        warnings = [
            f"{part.file}{warning}"
            for part, summary in zip(self._parts, found, strict=True)
            for warning in summary.warnings
        ]
        for warning in warnings[:_SHOWN_WARNINGS]:
            logger.warning("%s", warning)
        if len(warnings) > _SHOWN_WARNINGS:
            logger.warning("%r has %d more such warnings", self, len(warnings) - _SHOWN_WARNINGS)

    def __repr__(self) -> str:
        return f"{self._parts[0].kind}({show_files([part.file for part in self._parts])})"
