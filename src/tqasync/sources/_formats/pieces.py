"""Reads Parquet and Arrow files a small piece at a time, since one group of rows may be a file."""

import os
import threading
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping, Set
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, pairwise
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from tqasync._codec.columns import ObjectColumn
from tqasync._schema import OBJECTS, Field
from tqasync.errors import Error, SchemaError
from tqasync.sources._arrow import columns
from tqasync.sources._arrow.arrays import has_nulls, int64_array, select
from tqasync.sources._arrow.range_index import RangeIndex, range_index_of, warn_of_lost_index
from tqasync.sources._base import Chunk, Indices, Reordering
from tqasync.sources._cache import IndexCache
from tqasync.sources._fields import (
    column_of,
    has_wide_integers,
    infer_field,
    is_exact_in_float64,
    merge,
)
from tqasync.sources._files import File, partition_columns, show_files
from tqasync.sources._indexing import Permutation, Windowed, derive_seed, is_range, route_rows

PIECE_BYTES = 2 << 20
_PIECE_ROWS = 8192
INTERLEAVED = 4  # the groups that a shuffle reads at once
_WINDOW_PIECES = 16  # and the pieces whose rows it mixes
_CACHED_PIECES = 4  # pieces, for threads that ask a little out of order
_RANGE_INDEX = Field("dense", "int64")


class RowGroup(NamedTuple):
    """Rows that can be decoded only from their start, such as a row group."""

    file: int
    """The index of its file."""

    start: int
    """Where the format finds it in that file."""

    rows: int
    step: int
    """The rows of a piece."""

    skip: int = 0
    """The rows at `start` that belong to earlier groups."""


class FileMetadata(ABC):
    """What one file's metadata tells of it. It is kept only until the fields are known."""

    schema: Any
    rows: int

    @abstractmethod
    def groups(self, file: int, names: Collection[str]) -> Iterator[RowGroup]:
        """The groups of the file that has this index, with pieces sized for these columns."""

    @abstractmethod
    def may_have_nulls(self, names: Collection[str]) -> set[str]:
        """Those of these columns for which the metadata does not rule out a null."""

    @abstractmethod
    def arrays(self, name: str) -> Iterator[Any]:
        """Read a column from start to end."""


class Piece(NamedTuple):
    """Some decoded rows of the file that has this index."""

    file: int
    batch: Any
    convert: columns.Converter


class _Cursor(NamedTuple):
    """An open reader of a group, and the piece that it decodes next."""

    piece: int
    batches: Iterator[Any]


class PieceReader(ABC):
    """The groups of some files, cut into pieces. Only their layout is pickled."""

    format: str
    """The format's name, for messages and for entries of the index cache."""

    # Older pickles lack these:
    _partitions: Mapping[str, list[Any]] = MappingProxyType({})
    _range_indexes: Mapping[int, RangeIndex] = MappingProxyType({})  # by the number of a group

    def __init__(
        self, files: list[File], names: list[str] | None, cache: IndexCache, text: Set[str]
    ) -> None:
        self._files = files
        self._groups: list[RowGroup] = []
        self._room = _CACHED_PIECES
        self._held = PieceCache()
        self._partitions = partition_columns(files, text)
        self._fields = self._read_layout(names, cache)
        counts = [-(-group.rows // group.step) for group in self._groups]
        self._first_piece = np.cumsum([0, *counts])
        self._group_of = np.repeat(np.arange(len(counts)), counts)
        sizes = [min(g.step, g.rows - at) for g in self._groups for at in range(0, g.rows, g.step)]
        self.starts: Indices = np.cumsum([0, *sizes])

    @abstractmethod
    def _metadata(self, file: int) -> FileMetadata:
        """Read the metadata of the file that has this index."""

    @abstractmethod
    def _batches(self, group: RowGroup) -> Iterator[Any]:
        """Decode the pieces of a group, with those of the source's columns that its file has.

        The iterator is cached, so it must not refer to this reader: a cycle would keep files open.
        """

    def read(self, rows: Indices) -> Chunk:
        if self._held.pid != os.getpid():  # a fork's lock may be held, and its files are shared
            self._held = PieceCache()
        if is_range(rows) and (chunk := self._read_range(int(rows[0]), len(rows))):
            return chunk
        chunks, order = [], []
        for number, indices, within in route_rows(self.starts, rows):
            piece = self._piece(number)
            chunks.append(self._chunk(piece, select(piece.batch, within), len(within)))
            order.append(indices)
        # Files may differ in their types, so the parts are joined as columns and not as Arrow.
        return chunks[0] if len(chunks) == 1 else merge(chunks, order)

    def file_starts(self) -> Indices:
        """The row at which each file starts, followed by the total."""
        rows = np.zeros(len(self._files) + 1, np.int64)
        for group in self._groups:
            rows[group.file + 1] += group.rows
        return rows.cumsum()

    def order(self, seed: int, start: int, stop: int) -> Reordering:
        """A shuffle that takes groups at random, a few at once, each from start to end."""
        self._room = _CACHED_PIECES + _WINDOW_PIECES * 2
        edges = self.starts.clip(start, stop) - start
        pieces = np.flatnonzero(np.diff(edges))
        groups = self._group_of[pieces]
        rank = Permutation(len(self._groups), derive_seed(seed, -1))(groups)
        first = self._first_piece[groups]
        progress = (pieces - first + 0.5) / (self._first_piece[groups + 1] - first)
        pieces = pieces[np.lexsort((rank, progress, rank // INTERLEAVED))]
        return Windowed(edges[pieces], np.diff(edges)[pieces], _WINDOW_PIECES, seed)

    # Reading

    def _read_range(self, start: int, rows: int) -> Chunk | None:
        """Read neighbouring rows with one copy, or return None if their pieces need a merge."""
        first, last = (self.starts.searchsorted([start, start + rows - 1], "right") - 1).tolist()
        piece = self._piece(first)
        parts = [piece.batch.slice(start - self.starts[first], rows)]
        if first == last:
            return self._chunk(piece, parts[0], rows)
        if self._groups[self._group_of[last]].file != piece.file or not piece.convert.joins_chunks:
            return None
        for number in range(first + 1, last + 1):
            parts.append(self._piece(number).batch.slice(0, start + rows - self.starts[number]))
        return self._chunk(piece, pa.Table.from_batches(parts), rows)

    def _chunk(self, piece: Piece, part: Any, rows: int) -> Chunk:
        """Convert a part of a piece. A column that its file lacks is its folder's, or else None."""
        own = piece.convert(part)
        if len(own) == len(self._fields):
            return Chunk(own, None, rows)
        for name in self._fields.keys() - own.keys():
            if name in self._partitions:
                value = self._partitions[name][piece.file]
                own[name] = column_of([value] * rows, self._fields[name])
            else:
                own[name] = ObjectColumn([None] * rows)
        return Chunk({name: own[name] for name in self._fields}, None, rows)

    def _piece(self, number: int) -> Piece:
        """A decoded piece, from the cache if it is there."""
        with self._held.lock:
            if number not in (pieces := self._held.pieces):
                self._decode_up_to(number)
            pieces.move_to_end(number)
            return pieces[number]

    def _decode_up_to(self, piece: int) -> None:
        """Read a piece's group as far as that piece, into the cache."""
        pieces, cursors = self._held.pieces, self._held.cursors
        group = int(self._group_of[piece])
        index = self._groups[group].file
        file = self._files[index]
        cursor = cursors.pop(group, None)
        if cursor is None or cursor.piece > piece:
            with self._format_errors(file):
                cursor = _Cursor(int(self._first_piece[group]), self._batches(self._groups[group]))
        if file.is_local:
            file.check()
        for number in range(cursor.piece, piece + 1):
            rows = self.starts[number + 1] - self.starts[number]
            batch = self._next_batch(file, cursor.batches, rows)
            if range_index := self._range_indexes.get(group):
                skipped = self.starts[number] - self.starts[self._first_piece[group]]
                values = range_index.values[skipped : skipped + rows]
                column = int64_array(np.arange(values.start, values.stop, values.step))
                batch = batch.append_column(range_index.name, column)
            convert = columns.Converter(batch.schema, self._fields, file)
            pieces[number] = Piece(index, batch, convert)
            pieces.move_to_end(number)
            evict(pieces, self._room)
        if piece + 1 < self._first_piece[group + 1]:
            cursors[group] = _Cursor(piece + 1, cursor.batches)
            evict(cursors, INTERLEAVED * 2)

    def _next_batch(self, file: File, batches: Iterator[Any], rows: int) -> Any:
        with self._format_errors(file):
            batch = next(batches, None)
        if batch is None or batch.num_rows != rows:
            raise SchemaError(f"{file} is damaged: it lacks rows that its metadata counts")
        return batch

    @contextmanager
    def _format_errors(self, file: File) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            raise SchemaError(f"{file} cannot be read as {self.format}: {error}") from None

    # Layout and fields

    def _read_layout(self, names: list[str] | None, cache: IndexCache) -> dict[str, Field]:
        """Find the groups of all files, and return the field of each chosen column."""
        known: dict[str, None] = {}
        patterns: dict[int, dict[str, Field]] = {}  # of the files that have rows
        warned: set[tuple[str, str]] = set()
        range_indexes: dict[int, RangeIndex] = {}
        lost: dict[str, File] = {}  # for each RangeIndex, the first file that has only some rows
        for index, file in enumerate(self._files):
            with self._format_errors(file):
                metadata = self._metadata(index)
                known |= dict.fromkeys(metadata.schema.names)
                own = [column for column in metadata.schema if not names or column.name in names]
                chosen = {column.name for column in own}
                columns.check_names(metadata.schema, chosen, file)
                columns.warn_of_unknown_types(own, file, warned)
                if not metadata.rows:
                    continue
                patterns[index] = self._patterns_in(file, metadata, own, cache)
                groups = list(metadata.groups(index, chosen))
                range_index = range_index_of(metadata.schema, names)
                if range_index and len(range_index.values) != metadata.rows:
                    lost.setdefault(range_index.name, file)
                elif range_index:
                    known[range_index.name] = None
                    patterns[index][range_index.name] = _RANGE_INDEX
                    range_indexes |= enumerate(_cut(range_index, groups), len(self._groups))
                self._groups += groups
        self._range_indexes = range_indexes
        for name, file in lost.items():
            warn_of_lost_index(name, file)
        known |= dict.fromkeys(self._partitions)
        for name in names or ():
            if name not in known and self._files:
                verb = "has" if len(self._files) == 1 else "have"
                raise SchemaError(
                    f"{show_files(self._files)} {verb} no column {name!r}, but only {[*known]}"
                )
        return {name: self._join(name, patterns, cache) for name in names or known}

    def _patterns_in(
        self, file: File, metadata: FileMetadata, chosen: list[Any], cache: IndexCache
    ) -> dict[str, Field]:
        """The patterns of a file's chosen Arrow fields. What takes a scan is cached."""
        patterns = {column.name: columns.pattern_of(column) for column in chosen}
        numeric = {name for name, pattern in patterns.items() if pattern != OBJECTS}
        if doubtful := sorted(metadata.may_have_nulls(numeric)):

            def find_nulls() -> dict[str, list[str]]:
                return {"nulls": [n for n in doubtful if any(map(has_nulls, metadata.arrays(n)))]}

            found = _cached(cache, self.format.lower(), file, doubtful, find_nulls)
            patterns |= dict.fromkeys(found["nulls"], OBJECTS)
        for column in chosen:
            if columns.needs_shapes(pattern := patterns[name := column.name]):
                scan = partial(columns.common_shape_of, column, metadata.arrays(name), file)
                shape = _cached(cache, "shape", file, [name], scan)
                patterns[name] = Field("ragged", pattern.dtype, tuple(shape))
        return patterns

    def _join(self, name: str, patterns: dict[int, dict[str, Field]], cache: IndexCache) -> Field:
        """A column's field, from its pattern in each file or else from that file's folder."""
        own = {index: found[name] for index, found in patterns.items() if name in found}
        lacking = patterns.keys() - own.keys()
        folders = []
        if lacking:
            values = self._partitions.get(name) or [None] * len(self._files)
            folders = [infer_field([values[index] for index in lacking]) or OBJECTS]

        def fits_float64() -> bool:
            wide = [index for index, pattern in own.items() if has_wide_integers(pattern)]
            return not any(map(has_wide_integers, folders)) and all(
                self._fits_float64(index, name, cache) for index in wide
            )

        found = [*own.values(), *folders] or [OBJECTS]
        return columns.field_of(columns.join_patterns(found, fits_float64))

    def _fits_float64(self, index: int, name: str, cache: IndexCache) -> bool:
        def scan() -> bool:
            metadata = self._metadata(index)
            if range_index := range_index_of(metadata.schema, [name]):
                return is_exact_in_float64(np.array([range_index.values[n] for n in (0, -1)]))
            return columns.fits_float64(metadata.schema.field(name), metadata.arrays(name))

        with self._format_errors(file := self._files[index]):
            return bool(_cached(cache, "integers", file, [name], scan))


class PieceCache:
    """One process's LRU caches of pieces, cursors and footers. A copy starts empty."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.pieces: OrderedDict[int, Piece] = OrderedDict()
        self.cursors: OrderedDict[int, _Cursor] = OrderedDict()
        self.footers: OrderedDict[int, Any] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return PieceCache, ()


def piece_rows(rows: int, size: int) -> int:
    """The rows of a piece, in a group that has so many rows and bytes."""
    return max(min(_PIECE_ROWS, rows * PIECE_BYTES // max(size, 1)), 1)


def evict(cache: OrderedDict[int, Any], capacity: int) -> None:
    while len(cache) > capacity:
        cache.popitem(last=False)


def _cut(index: RangeIndex, groups: list[RowGroup]) -> Iterator[RangeIndex]:
    """The part of a file's RangeIndex that each of its groups has."""
    for start, stop in pairwise(accumulate((group.rows for group in groups), initial=0)):
        yield RangeIndex(index.name, index.values[start:stop])


def _cached(
    cache: IndexCache, kind: str, file: File, names: list[str], scan: Callable[[], Any]
) -> Any:
    """What a scan of these columns of a file finds, as JSON."""
    return cache.entry(kind, [file.identity(), names], lambda _: scan()).metadata
