"""Reads the footers and row groups of Parquet files."""

from collections.abc import Collection, Iterator
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from tqasync.sources._files import File
from tqasync.sources._formats.pieces import (
    INTERLEAVED,
    FileMetadata,
    PieceReader,
    RowGroup,
    evict,
    piece_rows,
)

_BUFFER_BYTES = 1 << 20
_SCAN_ROWS = 1024


class RowGroups(PieceReader):
    """The row groups of Parquet files. A group's `start` is its number in its file."""

    format = "Parquet"

    def _metadata(self, file: int) -> FileMetadata:
        return _Footer(_open(self._files[file]))

    def _batches(self, group: RowGroup) -> Iterator[Any]:
        footers = self._held.footers
        # A reader has one batch size, so each cursor has a reader of its own.
        reader = _open(self._files[group.file], footers.pop(group.file, None))
        footers[group.file] = reader.metadata
        evict(footers, INTERLEAVED)
        batches: Iterator[Any] = reader.iter_batches(
            group.step, [group.start], list(self._fields), use_threads=False
        )
        return batches


class _Footer(FileMetadata):
    """The metadata of a Parquet file."""

    def __init__(self, reader: Any) -> None:
        self._reader = reader
        self._footer = reader.metadata
        self.schema, self.rows = reader.schema_arrow, reader.metadata.num_rows

    def groups(self, file: int, names: Collection[str]) -> Iterator[RowGroup]:
        for number in range(self._footer.num_row_groups):
            if rows := (group := self._footer.row_group(number)).num_rows:
                size = sum(
                    max(leaf.total_uncompressed_size, 8 * leaf.num_values)
                    for _, leaf in _leaves(group, names)
                )
                yield RowGroup(file, number, rows, piece_rows(rows, size))

    def may_have_nulls(self, names: Collection[str]) -> set[str]:
        # A footer may not count nulls, or count empty lists among them.
        return {
            name
            for number in range(self._footer.num_row_groups)
            for name, leaf in _leaves(self._footer.row_group(number), names)
            if leaf.num_values and (leaf.statistics is None or leaf.statistics.null_count != 0)
        }

    def arrays(self, name: str) -> Iterator[Any]:
        for batch in self._reader.iter_batches(_SCAN_ROWS, columns=[name], use_threads=False):
            yield batch[name]


def _open(file: File, footer: Any = None) -> Any:
    file.check()
    source = pa.OSFile(file.url) if file.is_local else file.open()
    return pq.ParquetFile(source, metadata=footer, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _leaves(group: Any, names: Collection[str]) -> Iterator[tuple[str, Any]]:
    """The footer's entries for these columns. A nested one has an entry for each of its leaves."""
    for leaf in map(group.column, range(group.num_columns)):
        paths = accumulate(leaf.path_in_schema.split("."), "{}.{}".format)
        yield from ((path, leaf) for path in paths if path in names)
