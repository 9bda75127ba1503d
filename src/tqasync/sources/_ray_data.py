"""Ray datasets as sources, read through their blocks."""

from collections.abc import AsyncGenerator, Generator, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tqasync._async.threads import iterate_in_thread
from tqasync._codec.columns import OptionalColumn
from tqasync._ray_compat import batch_row_numbers, copy_dataset
from tqasync._schema import OBJECTS, Field
from tqasync.sources._arrow import columns
from tqasync.sources._arrow.tables import ChunkedTable
from tqasync.sources._base import Chunk, Indices, SequentialSource
from tqasync.sources._fields import has_wide_integers, merge
from tqasync.sources._indexing import route_rows
from tqasync.sources._records import SHUFFLE_ROWS

_NAME = "the Ray dataset"


class RayData(SequentialSource):
    """A Ray dataset, read in order or in that of Ray's local shuffle buffer.

    Ray chooses the rows of each batch, but does not join them: where blocks differ in their types,
    it would refuse them or round integers.
    """

    repeatable = True

    def __init__(self, dataset: Any, seed: int | None = None) -> None:
        self._dataset = dataset
        self._seed = seed

    def chunks(self, size: int) -> AsyncGenerator[Chunk, None]:
        return iterate_in_thread(self._chunks(size))

    def shuffled(self, seed: int) -> SequentialSource:
        return RayData(self._dataset, seed)

    def _chunks(self, size: int) -> Generator[Chunk, None, None]:
        # A copy, so that the order is kept without a change to the user's own settings.
        dataset = copy_dataset(self._dataset)
        dataset.context.execution_options.preserve_order = True
        blocks = _Blocks()
        sizes = map(blocks.add, dataset.iter_batches(batch_size=None, batch_format="pyarrow"))
        shuffle = None if self._seed is None else (SHUFFLE_ROWS, self._seed % 2**32)
        yield from map(blocks.take, batch_row_numbers(sizes, size, shuffle))

    def __repr__(self) -> str:
        return _NAME


class _Blocks:
    """The blocks of one pass that have rows left, and the types of all its blocks so far."""

    def __init__(self) -> None:
        self._tables: dict[int, ChunkedTable] = {}  # by the number of their first row
        self._left: dict[int, int] = {}
        self._rows = 0
        self._patterns: dict[str, Field] = {}
        self._optional: set[str] = set()  # the columns that some block lacks
        self._large: set[str] = set()  # those with an integer that float64 may not hold
        self._warned: set[tuple[str, str]] = set()

    def add(self, block: Any) -> int:
        """Add the next block, and return the number of its rows."""
        table = ChunkedTable(block, _NAME)
        if table.rows:
            columns.warn_of_unknown_types(table.schema, _NAME, self._warned)
            if self._rows:
                self._optional |= self._patterns.keys() ^ table.schema.names
            for name, pattern in table.infer_patterns().items():
                self._widen(table, name, pattern)
            self._tables[self._rows], self._left[self._rows] = table, table.rows
            self._rows += table.rows
        return table.rows

    def take(self, rows: Indices) -> Chunk:
        """Read these rows of the pass, each for the only time."""
        fields, starts = dict(self._fields()), list(self._tables)
        chunks, order = [], []
        for block, indices, within in route_rows(np.array(starts), rows):
            start = starts[block]
            chunks.append(self._tables[start].read(within, fields))
            order.append(indices)
            self._left[start] -= len(within)
            if not self._left[start]:
                del self._tables[start], self._left[start]
        chunk = chunks[0] if len(chunks) == 1 else merge(chunks, order)
        for name in filter(self._optional.__contains__, fields):
            chunk.columns[name] = OptionalColumn(chunk.columns.get(name, [None] * chunk.rows))
        return replace(chunk, provisional=True)

    def _widen(self, table: ChunkedTable, name: str, pattern: Field) -> None:
        """Join a column's pattern in this block with that of the earlier ones."""
        column, arrays = table.schema.field(name), table.arrays(name)
        if has_wide_integers(pattern) and not columns.fits_float64(column, arrays):
            self._large.add(name)
        both = [self._patterns.get(name, pattern), pattern]
        dtypes = {one.dtype for one in both if one not in (OBJECTS, columns.EMPTY_LISTS)}
        if len(dtypes) > 1 and "bool" in dtypes:  # which widens to a number, as in `put`
            (number,) = dtypes - {"bool"}
            both = [Field(one.kind, number, one.shape) for one in both]
        self._patterns[name] = columns.join_patterns(both, lambda: name not in self._large)

    def _fields(self) -> Iterator[tuple[str, Field]]:
        for name, pattern in self._patterns.items():
            if name in self._optional:
                yield name, OBJECTS
            elif pattern == columns.EMPTY_LISTS:  # which `put` leaves open to any type
                yield name, Field("ragged", "int64", (-1,))
            else:
                yield name, columns.field_of(pattern)
