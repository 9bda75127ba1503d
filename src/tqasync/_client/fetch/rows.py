"""`FetchedRows`: the bytes of some rows, from which any number of batches can be made."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._async.threads import ThreadPool
from tqasync._codec.decode import ColumnRead
from tqasync._codec.stored_columns import StoredColumns, columns_of


class FetchedRows:
    """Holds rows as storage gave them. Each batch gets a copy, which its user may change."""

    def __init__(
        self,
        partition: str,
        layout: wire.Layout,
        metadata: wire.RowMetadata,
        column_reads: Sequence[ColumnRead],
    ) -> None:
        """`column_reads` are those of all the layout's rows, and have been filled."""
        self.partition = partition
        self.metadata = metadata
        self._layout = layout
        self._column_reads = column_reads
        self._matrices: dict[str, np.ndarray] = {}  # the bytes of each dense field, by row
        self._values: dict[str, dict[int, memoryview]] = {}  # and of the other fields
        for column in column_reads:
            if column.field.kind == "dense" and not column.part:
                flat = np.frombuffer(column.memory, np.uint8, column.nbytes)
                self._matrices[column.name] = flat.reshape(layout.rows, len(flat) // layout.rows)
            else:
                values = zip(column.rows(), column.values(), strict=True)
                self._values.setdefault(column.name, {}).update(values)

    async def columns(self, threads: ThreadPool) -> StoredColumns:
        """The rows by column, in memory that no batch shares."""
        if any(column.part for column in self._column_reads):  # which have to be copied
            return await threads.run(columns_of, self._column_reads)
        return columns_of(self._column_reads)

    def layout_of(self, rows: list[int]) -> wire.Layout:
        """The layout of the rows with these indices."""
        layout = self._layout
        cells = wire.unpack_cells(layout.cells, layout.rows, len(layout.fields))
        return replace(layout, rows=len(rows), cells=cells[rows].tobytes())

    def fill(self, column: ColumnRead, rows: list[int]) -> None:
        """Carry out a read of the batch that has the rows with these indices."""
        if not column.nbytes:
            return
        if (matrix := self._matrices.get(column.name)) is not None:
            target = np.frombuffer(column.memory, np.uint8, column.nbytes).reshape(len(rows), -1)
            matrix.take(rows, axis=0, out=target, mode="clip")  # "raise" would copy twice
            return
        values, memory, end = self._values[column.name], column.memory, 0
        for row in column.rows():
            value = values[rows[row]]
            start, end = end, end + len(value)
            memory[start:end] = value
