"""Reads the record batches of Arrow IPC files and streams, in any order.

A piece has a memory mapping of its own, so that the pages which were read never add up.
"""

from collections import deque
from collections.abc import Collection, Iterator, Set
from itertools import count
from typing import Any

import pyarrow as pa
from pyarrow import types

from tqasync.sources._base import Chunk
from tqasync.sources._cache import IndexCache
from tqasync.sources._files import File
from tqasync.sources._formats.ipc_headers import (
    FILE_MAGIC,
    BatchHeader,
    DictionaryHeader,
    read_headers,
)
from tqasync.sources._formats.pieces import (
    PIECE_BYTES,
    FileMetadata,
    Piece,
    PieceReader,
    RowGroup,
    piece_rows,
)
from tqasync.sources._images import decode_images, image_features

_JOINED_ROWS = 1000  # small record batches are read as one group, of up to so many rows


class RecordBatches(PieceReader):
    """The record batches of Arrow files."""

    format = "Arrow"

    def __init__(
        self, files: list[File], names: list[str] | None, cache: IndexCache, text: Set[str]
    ) -> None:
        self._ipc_files = [_IpcFile(file, cache) for file in files]
        super().__init__(files, names, cache, text)

    def _metadata(self, file: int) -> FileMetadata:
        return _Headers(self._ipc_files[file])

    def _batches(self, group: RowGroup) -> Iterator[Any]:
        batch = self._ipc_files[group.file].read(group, self._fields)
        return (batch.slice(start, group.step) for start in range(0, group.rows, group.step))

    def _piece(self, number: int) -> Piece:
        piece = super()._piece(number)
        if (file := self._files[piece.file]).is_local:
            file.check()  # a cached piece is still the file's own pages
        return piece

    def _chunk(self, piece: Piece, part: Any, rows: int) -> Chunk:
        chunk, file = super()._chunk(piece, part, rows), self._files[piece.file]
        for name, feature in self._ipc_files[piece.file].images.items():
            if (column := chunk.columns.get(name)) is not None:
                column[:] = decode_images(column, feature, f"column {name!r} of {file}")
        return chunk


class _IpcFile:
    """One file in either form. A group's `start` is a batch's number, or a stream's offset."""

    def __init__(self, file: File, cache: IndexCache) -> None:
        self._file = file
        self._cache = cache
        # Reading the file's metadata sets the rest.
        self.is_stream = self.is_compressed = False
        self.names: list[str] = []
        self.images: dict[str, Any] = {}
        self.schema_size = 0
        self.dictionaries: list[DictionaryHeader] = []

    def path(self) -> str:
        return str(self._file.on_disk(self._cache))

    def read(self, group: RowGroup, names: Collection[str]) -> Any:
        """A group's rows as one record batch, with at least these of the file's columns."""
        options = pa.ipc.IpcReadOptions(use_threads=False)
        chosen = [index for index, name in enumerate(self.names) if name in names]
        # Choosing columns saves decompressing the others, but makes pyarrow copy the whole batch.
        if self.is_compressed and len(chosen) < len(self.names):
            options.included_fields = chosen or [0]
        with pa.memory_map(self.path()) as mapping:
            data = mapping.read_buffer()
        if self.is_stream:
            messages = _Concatenation(data[: self.schema_size], *self._messages(data, group.start))
            batches = iter(pa.ipc.open_stream(messages, options=options))
        else:
            batches = map(pa.ipc.open_file(data, options=options).get_batch, count(group.start))
        parts, rows = [], 0
        while rows < group.skip + group.rows:
            parts.append(batch := next(batches))
            batch.validate()
            rows += batch.num_rows
        if len(parts) > 1:
            (batch,) = pa.Table.from_batches(parts).combine_chunks().to_batches()
        return batch.slice(group.skip, group.rows)

    def _messages(self, data: Any, offset: int) -> list[Any]:
        """A stream's messages from this offset on, after the dictionaries that hold there."""
        current: dict[int, list[Any]] = {}
        for header in self.dictionaries:
            if header.offset < offset:
                earlier = current.get(header.id, []) if header.is_delta else []
                current[header.id] = [*earlier, header]
        # pyarrow wants the start of every dictionary before any delta.
        headers = [parts[0] for parts in current.values()]
        headers += [delta for parts in current.values() for delta in parts[1:]]
        return [*(data.slice(header.offset, header.size) for header in headers), data[offset:]]


class _Concatenation:
    """A file that reads Arrow buffers in turn, with no copy. Each holds whole messages."""

    closed = False

    def __init__(self, *buffers: Any) -> None:
        self._buffers = deque(buffers)

    def read(self, size: int) -> Any:
        if not (size and self._buffers):
            return b""
        buffer = self._buffers.popleft()
        if size < buffer.size:
            self._buffers.appendleft(buffer[size:])
        return buffer[:size]


class _Headers(FileMetadata):
    """The metadata of an Arrow file, from its schema and the headers of its messages."""

    def __init__(self, file: _IpcFile) -> None:
        self._file = file
        self._groups: list[RowGroup] = []
        self._nulls: set[int] = set()  # the arrays of a record batch that had any
        self._open_bytes = PIECE_BYTES  # of the last group, while more batches may join it
        with pa.OSFile(file.path()) as source:
            if (magic := source.read(len(FILE_MAGIC))).startswith(b"FEA1"):
                raise ValueError("it is Feather 1: load it with pyarrow.feather, and save it again")
            file.is_stream = magic != FILE_MAGIC
            source.seek(0)
            self.schema = (pa.ipc.open_stream if file.is_stream else pa.ipc.open_file)(
                source
            ).schema
            file.schema_size = source.tell()
        file.names, file.images = self.schema.names, image_features(self.schema.metadata)
        file.dictionaries = []
        with open(file.path(), "rb") as source:
            for number, header in enumerate(read_headers(source)):
                if isinstance(header, DictionaryHeader):
                    file.dictionaries.append(header)
                    self._open_bytes = PIECE_BYTES
                    continue
                file.is_compressed |= header.is_compressed
                self._nulls.update(n for n, nulls in enumerate(header.null_counts) if nulls)
                self._add(header, header.offset if file.is_stream else number)
        self.rows = sum(group.rows for group in self._groups)

    def _add(self, batch: BatchHeader, start: int) -> None:
        """Add a record batch: to the last group if both are small, or else as groups of its own."""
        rows, step = batch.rows, piece_rows(batch.rows, batch.size)
        if not rows:
            return
        self._open_bytes += batch.size
        if (
            self._open_bytes <= PIECE_BYTES
            and (total := self._groups[-1].rows + rows) <= _JOINED_ROWS
        ):
            self._groups[-1] = self._groups[-1]._replace(rows=total, step=total)
            return
        self._open_bytes = batch.size
        if batch.is_compressed:
            self._groups.append(RowGroup(0, start, rows, step))
        else:  # whose pieces can each be read alone
            skips = range(0, rows, step)
            self._groups += (RowGroup(0, start, min(step, rows - n), step, n) for n in skips)
            if len(skips) > 1:
                self._open_bytes = PIECE_BYTES

    def groups(self, file: int, names: Collection[str]) -> Iterator[RowGroup]:
        return (group._replace(file=file) for group in self._groups)

    def may_have_nulls(self, names: Collection[str]) -> set[str]:
        arrays = [(column.name, kind) for column in self.schema for kind in _arrays_of(column.type)]
        return {
            name
            for number, (name, kind) in enumerate(arrays)
            if name in names and (number in self._nulls or types.is_dictionary(kind))
        }

    def arrays(self, name: str) -> Iterator[Any]:
        return (self._file.read(group, [name])[name] for group in self._groups)


def _arrays_of(kind: Any) -> Iterator[Any]:
    """The types of the arrays that a message holds for a column of this type."""
    while isinstance(kind, pa.BaseExtensionType):
        kind = kind.storage_type
    yield kind
    for number in range(kind.num_fields):
        yield from _arrays_of(kind.field(number).type)
