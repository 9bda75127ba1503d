"""Arrow tables in memory as sources."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from tqasync._schema import Field
from tqasync.sources._arrow import columns
from tqasync.sources._arrow.arrays import select
from tqasync.sources._arrow.range_index import range_index_of, warn_of_lost_index
from tqasync.sources._base import Chunk, IndexedSource, Indices
from tqasync.sources._fields import merge
from tqasync.sources._indexing import route_rows


class ChunkedTable:
    """The record batches of a table, which give any rows without being joined first."""

    def __init__(self, table: Any, owner: str) -> None:
        """`owner` names the table in messages."""
        columns.check_names(table.schema, table.schema.names, owner)
        self.schema = table.schema
        self.rows: int = table.num_rows
        self._owner = owner
        self._batches = [batch for batch in table.to_batches() if batch.num_rows]
        self._starts = np.cumsum([0, *(batch.num_rows for batch in self._batches)])

    def infer_patterns(self) -> dict[str, Field]:
        """The pattern of each column."""
        return {
            column.name: columns.infer_pattern(
                column, partial(self.arrays, column.name), self._owner
            )
            for column in self.schema
        }

    def arrays(self, name: str) -> Iterator[Any]:
        return (batch[name] for batch in self._batches)

    def read(self, rows: Indices, fields: Mapping[str, Field]) -> Chunk:
        """Read these rows of the columns that the table has among `fields`."""
        convert = columns.Converter(self.schema, fields, self._owner)
        parts, order = [], []
        for batch, indices, within in route_rows(self._starts, rows):
            parts.append(select(self._batches[batch], within))
            order.append(indices)
        if len(parts) > 1:
            # Converting once is much faster, but the parts may overflow one dictionary or array.
            with suppress(pa.ArrowException, ValueError):
                (joined,) = pa.Table.from_batches(parts).combine_chunks().to_batches()
                parts = [select(joined, np.concatenate(order).argsort())]
        chunks = [Chunk(convert(part), None, part.num_rows) for part in parts]
        return chunks[0] if len(chunks) == 1 else merge(chunks, order)

    def __reduce__(self) -> tuple[Any, ...]:
        # Arrow's own pickle holds all that a slice was cut from, and needs each type's library.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.schema) as writer:
            for batch in self._batches:
                writer.write_batch(batch)
        return _load, (sink.getvalue(), self._owner)


def _load(stream: Any, owner: str) -> ChunkedTable:
    return ChunkedTable(pa.ipc.open_stream(stream).read_all(), owner)


class TableSource(IndexedSource):
    """An Arrow table or record batch."""

    def __init__(self, table: Any, owner: str = "the Arrow table") -> None:
        self._owner = owner
        self._table = ChunkedTable(
            pa.table(table) if isinstance(table, pa.RecordBatch) else table, owner
        )
        patterns = self._table.infer_patterns()
        self._fields = {name: columns.field_of(pattern) for name, pattern in patterns.items()}
        columns.warn_of_unknown_types(table.schema, owner, set())
        if index := range_index_of(table.schema):  # which outlasts a sort, so it may be stale
            warn_of_lost_index(index.name, owner)

    def __len__(self) -> int:
        return self._table.rows

    def read(self, rows: Indices) -> Chunk:
        return self._table.read(rows, self._fields)

    def __repr__(self) -> str:
        return self._owner
