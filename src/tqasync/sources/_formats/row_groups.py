"""Decodes Parquet a small piece at a time, since one row group may be a whole large file."""

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tqasync._schema import OBJECTS, Field
from tqasync.errors import SchemaError
from tqasync.sources import _arrow as arrow
from tqasync.sources._base import Chunk, Indices, Reordering
from tqasync.sources._cache import IndexCache
from tqasync.sources._fields import join_columns, merge
from tqasync.sources._files import File
from tqasync.sources._indexing import Permutation, Windowed, derive_seed, route_rows

_PIECE_BYTES = 2 << 20
_PIECE_ROWS = 8192
_BUFFER_BYTES = 1 << 20
_INTERLEAVED = 4  # the row groups that a shuffle reads at once
_WINDOW_PIECES = 16  # and the pieces whose rows it mixes
_CACHED_PIECES = 4  # pieces, for threads that ask a little out of order


class _Group(NamedTuple):
    """One row group: the index of its file, its number in that file, and its rows."""

    file: int
    number: int
    rows: int
    step: int
    """The rows of a piece."""


class _Cursor(NamedTuple):
    """An open reader of a row group, and the piece that it decodes next."""

    piece: int
    batches: Iterator[Any]


class RowGroups:
    """The row groups of some files, cut into pieces. Only the layout is pickled."""

    def __init__(self, files: list[File], names: list[str] | None, cache: IndexCache) -> None:
        self._files = files
        self._groups: list[_Group] = []
        self._room = _CACHED_PIECES
        tables = []
        for index, file in enumerate(files):
            reader = _open(file)
            tables.append(_fields_of(file, reader, names, cache))
            self._groups += _groups_of(index, reader.metadata, tables[-1])
        self._fields = join_columns(tables)
        counts = [-(-group.rows // group.step) for group in self._groups]
        self._first_piece = np.cumsum([0, *counts])
        self._group_of = np.repeat(np.arange(len(counts)), counts)
        sizes = [min(g.step, g.rows - at) for g in self._groups for at in range(0, g.rows, g.step)]
        self.starts: Indices = np.cumsum([0, *sizes])
        self._held = _Held()

    def read(self, rows: Indices) -> Chunk:
        if self._held.pid != os.getpid():  # a fork's lock may be held, and its files are shared
            self._held = _Held()
        parts, order = [], []
        with self._held.lock:
            for piece, indices, within in route_rows(self.starts, rows):
                batch = self._piece(piece)
                if (np.diff(within) == 1).all():
                    parts.append(batch.slice(within[0], len(within)))
                else:
                    parts.append(batch.take(arrow.index_array(within)))
                order.append(indices)
        if len(parts) == 1:
            return arrow.chunk_of(parts[0], self._fields)
        # Files may differ in their types, so the parts are joined as columns and not as Arrow.
        return merge([arrow.chunk_of(part, self._fields) for part in parts], order)

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        """A shuffle that takes row groups at random, a few at once, each from start to end."""
        self._room = _CACHED_PIECES + _WINDOW_PIECES * 2
        edges = self.starts.clip(start, stop) - start
        pieces = np.flatnonzero(np.diff(edges))
        groups = self._group_of[pieces]
        rank = Permutation(len(self._groups), derive_seed(seed, -1))(groups)
        first = self._first_piece[groups]
        progress = (pieces - first + 0.5) / (self._first_piece[groups + 1] - first)
        pieces = pieces[np.lexsort((rank, progress, rank // _INTERLEAVED))]
        return Windowed(edges[pieces], np.diff(edges)[pieces], _WINDOW_PIECES, seed)

    def _piece(self, piece: int) -> Any:
        """A decoded piece: from the cache, or by reading its row group up to that piece."""
        pieces, cursors = self._held.pieces, self._held.cursors
        if piece in pieces:
            pieces.move_to_end(piece)
            return pieces[piece]
        group = int(self._group_of[piece])
        file = self._files[self._groups[group].file]
        cursor = cursors.pop(group, None)
        if cursor is None or cursor.piece > piece:
            cursor = _Cursor(int(self._first_piece[group]), self._batches(self._groups[group]))
        if file.is_local:
            file.check()
        for number in range(cursor.piece, piece + 1):
            pieces[number] = _next_batch(
                file, cursor.batches, self.starts[number + 1] - self.starts[number]
            )
            pieces.move_to_end(number)
            _evict(pieces, self._room)
        if piece + 1 < self._first_piece[group + 1]:
            cursors[group] = _Cursor(piece + 1, cursor.batches)
            _evict(cursors, _INTERLEAVED * 2)
        return pieces[piece]

    def _batches(self, group: _Group) -> Iterator[Any]:
        footers = self._held.footers
        # A reader has one batch size, so each cursor has a reader of its own.
        reader = _open(self._files[group.file], footers.pop(group.file, None))
        footers[group.file] = reader.metadata
        _evict(footers, _INTERLEAVED)
        batches: Iterator[Any] = reader.iter_batches(
            group.step, [group.number], list(self._fields), use_threads=False
        )
        return batches


class _Held:
    """One process's LRU caches of pieces, cursors and footers. A copy starts empty."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.pieces: OrderedDict[int, Any] = OrderedDict()
        self.cursors: OrderedDict[int, _Cursor] = OrderedDict()
        self.footers: OrderedDict[int, Any] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, ()


def _evict(cache: OrderedDict[int, Any], capacity: int) -> None:
    while len(cache) > capacity:
        cache.popitem(last=False)


@contextmanager
def _parquet_errors(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise SchemaError(f"{file} cannot be read as Parquet: {error}") from None


def _open(file: File, footer: Any = None) -> Any:
    file.check()
    with _parquet_errors(file):
        source = pa.OSFile(file.url) if file.is_local else file.open()
        return pq.ParquetFile(source, metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _next_batch(file: File, batches: Iterator[Any], rows: int) -> Any:
    with _parquet_errors(file):
        batch = next(batches, None)
    if batch is None or batch.num_rows != rows:
        raise SchemaError(f"{file} is damaged: a row group lacks rows that its footer counts")
    return batch


def _leaves(group: Any, names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The footer's entries for these columns. A nested one has an entry for each of its leaves."""
    for leaf in map(group.column, range(group.num_columns)):
        paths = accumulate(leaf.path_in_schema.split("."), "{}.{}".format)
        yield from ((path, leaf) for path in paths if path in names)


def _groups_of(file: int, footer: Any, fields: dict[str, Field]) -> Iterator[_Group]:
    for number in range(footer.num_row_groups):
        if rows := (group := footer.row_group(number)).num_rows:
            leaves = _leaves(group, fields)
            size = sum(max(leaf.total_uncompressed_size, 8 * leaf.num_values) for _, leaf in leaves)
            step = min(_PIECE_ROWS, rows * _PIECE_BYTES // max(size, 1))
            yield _Group(file, number, rows, max(step, 1))


def _fields_of(
    file: File, reader: Any, names: list[str] | None, cache: IndexCache
) -> dict[str, Field]:
    """The field of each chosen column of a file. A column with nulls holds objects."""
    schema, footer = reader.schema_arrow, reader.metadata
    for name in names or ():
        if name not in schema.names:
            raise SchemaError(f"{file} has no column {name!r}; its columns are {schema.names}")
    fields = {name: arrow.field_of(schema.field(name).type) for name in names or schema.names}
    numeric = {name for name, field in fields.items() if field != OBJECTS}
    # A footer may not count nulls, or count empty lists among them. Then only reading tells.
    doubtful = {
        name
        for number in range(footer.num_row_groups)
        for name, leaf in _leaves(footer.row_group(number), numeric)
        if leaf.num_values and (leaf.statistics is None or leaf.statistics.null_count != 0)
    }
    if doubtful:
        columns = sorted(doubtful)
        entry = cache.entry(
            "parquet", [file.identity(), columns], lambda _: _find_nulls(reader, columns)
        )
        fields |= dict.fromkeys(entry.metadata["nulls"], OBJECTS)
    return fields


def _find_nulls(reader: Any, names: list[str]) -> dict[str, list[str]]:
    def has_nulls(name: str) -> bool:
        batches = reader.iter_batches(1024, columns=[name], use_threads=False)
        return any(arrow.has_nulls(batch[name]) for batch in batches)

    return {"nulls": list(filter(has_nulls, names))}
