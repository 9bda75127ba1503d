"""Decodes Parquet a small piece at a time, since one row group may be a whole large file."""

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tqasync._schema import Field
from tqasync.errors import SchemaError
from tqasync.sources import _arrow as arrow
from tqasync.sources._base import Chunk, Order, Rows
from tqasync.sources._cache import IndexCache
from tqasync.sources._fields import OBJECTS, join_columns
from tqasync.sources._files import File
from tqasync.sources._merging import merge
from tqasync.sources._permutation import Permutation, Windowed, derive
from tqasync.sources._routing import located

_PIECE_BYTES = 2 << 20
_PIECE_ROWS = 8192
_BUFFER = 1 << 20
_SIDE_BY_SIDE = 4  # the row groups that a shuffle reads at once
_WINDOW = 16  # and the pieces whose rows it mixes
_KEPT = 4  # pieces, for threads that ask a little out of order


class _Group(NamedTuple):
    file: int
    number: int
    rows: int
    step: int
    """The rows of a piece."""


class _Cursor(NamedTuple):
    piece: int
    batches: Iterator[Any]


class RowGroups:
    """The row groups of some files, cut into pieces. Only the layout is pickled."""

    def __init__(self, files: list[File], names: list[str] | None, cache: IndexCache) -> None:
        self._files = files
        self._groups: list[_Group] = []
        self._room = _KEPT
        tables = []
        for index, file in enumerate(files):
            reader = _open(file)
            tables.append(_fields_of(file, reader, names, cache))
            self._groups += _groups_of(index, reader.metadata, tables[-1])
        self._fields = join_columns(tables, files)
        counts = [-(-group.rows // group.step) for group in self._groups]
        self._first_piece = np.cumsum([0, *counts])
        self._group_of = np.repeat(np.arange(len(counts)), counts)
        sizes = [min(g.step, g.rows - at) for g in self._groups for at in range(0, g.rows, g.step)]
        self.starts: Rows = np.cumsum([0, *sizes])
        self._held = _Held()

    def read(self, rows: Rows) -> Chunk:
        if self._held.pid != os.getpid():  # a fork's lock may be held, and its files are shared
            self._held = _Held()
        parts, order = [], []
        with self._held.lock:
            for piece, places, within in located(self.starts, rows):
                batch = self._piece(piece)
                if (np.diff(within) == 1).all():
                    parts.append(batch.slice(within[0], len(within)))
                else:
                    parts.append(batch.take(arrow.indices(within)))
                order.append(places)
        if len(parts) == 1:
            return arrow.chunk_of(parts[0], self._fields)
        # Files may differ in their types, so the parts are joined as columns and not as Arrow.
        return merge([arrow.chunk_of(part, self._fields) for part in parts], order)

    def order(self, seed: int, start: int, stop: int) -> Order:
        """Row groups in a random order, a few side by side, and each from its start to its end."""
        self._room = _KEPT + _WINDOW * 2
        edges = self.starts.clip(start, stop) - start
        pieces = np.flatnonzero(np.diff(edges))
        groups = self._group_of[pieces]
        rank = Permutation(len(self._groups), derive(seed, -1))(groups)
        first = self._first_piece[groups]
        progress = (pieces - first + 0.5) / (self._first_piece[groups + 1] - first)
        pieces = pieces[np.lexsort((rank, progress, rank // _SIDE_BY_SIDE))]
        return Windowed(edges[pieces], np.diff(edges)[pieces], _WINDOW, seed)

    def _piece(self, piece: int) -> Any:
        kept, cursors = self._held.pieces, self._held.cursors
        if piece in kept:
            kept.move_to_end(piece)
            return kept[piece]
        group = int(self._group_of[piece])
        file = self._files[self._groups[group].file]
        cursor = cursors.pop(group, None)
        if cursor is None or cursor.piece > piece:
            cursor = _Cursor(int(self._first_piece[group]), self._batches(self._groups[group]))
        if file.is_local:
            file.check()
        for number in range(cursor.piece, piece + 1):
            kept[number] = _next(
                file, cursor.batches, self.starts[number + 1] - self.starts[number]
            )
            kept.move_to_end(number)
            _trim(kept, self._room)
        if piece + 1 < self._first_piece[group + 1]:
            cursors[group] = _Cursor(piece + 1, cursor.batches)
            _trim(cursors, _SIDE_BY_SIDE * 2)
        return kept[piece]

    def _batches(self, group: _Group) -> Iterator[Any]:
        footers = self._held.footers
        # A reader has one batch size, so each cursor has a reader of its own.
        reader = _open(self._files[group.file], footers.pop(group.file, None))
        footers[group.file] = reader.metadata
        _trim(footers, _SIDE_BY_SIDE)
        batches: Iterator[Any] = reader.iter_batches(
            group.step, [group.number], list(self._fields), use_threads=False
        )
        return batches


class _Held:
    """What one process has open or decoded, oldest first. A copy starts empty."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.lock = threading.Lock()
        self.pieces: OrderedDict[int, Any] = OrderedDict()
        self.cursors: OrderedDict[int, _Cursor] = OrderedDict()
        self.footers: OrderedDict[int, Any] = OrderedDict()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Held, ()


def _trim(held: OrderedDict[int, Any], room: int) -> None:
    while len(held) > room:
        held.popitem(last=False)


def _open(file: File, footer: Any = None) -> Any:
    file.check()
    try:
        source = pa.OSFile(file.url) if file.is_local else file.open()
        return pq.ParquetFile(source, metadata=footer, buffer_size=_BUFFER, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise SchemaError(f"{file} cannot be read as Parquet: {error}") from None


def _next(file: File, batches: Iterator[Any], rows: int) -> Any:
    try:
        batch = next(batches, None)
    except (pa.ArrowException, OSError) as error:
        raise SchemaError(f"{file} cannot be read as Parquet: {error}") from None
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
            size = sum(max(it.total_uncompressed_size, 8 * it.num_values) for _, it in leaves)
            step = min(_PIECE_ROWS, rows * _PIECE_BYTES // max(size, 1))
            yield _Group(file, number, rows, max(step, 1))


def _fields_of(
    file: File, reader: Any, names: list[str] | None, cache: IndexCache
) -> dict[str, Field]:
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
            "parquet", [file.identity(), columns], lambda _: _nulls(reader, columns)
        )
        fields |= dict.fromkeys(entry.facts["nulls"], OBJECTS)
    return fields


def _nulls(reader: Any, names: list[str]) -> dict[str, list[str]]:
    def has_nulls(name: str) -> bool:
        batches = reader.iter_batches(1024, columns=[name], use_threads=False)
        return any(arrow.has_nulls(batch[name]) for batch in batches)

    return {"nulls": list(filter(has_nulls, names))}
