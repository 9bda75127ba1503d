"""Fetches rows from storage into batches, which own their memory or are views of it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any, TypeAlias, TypeVar

import numpy as np
from tensordict import TensorDict

from tqasync import _wire as wire
from tqasync._async.tasks import ThreadPool
from tqasync._client.fetch.buffers import BufferPool
from tqasync._client.fetch.storage import StorageClient
from tqasync._codec.decode import (
    ColumnRead,
    column_reads_of,
    decode,
    decode_cost,
    rows_with_bad_cells,
    undecodable_rows,
)
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensors import allocate, torch_dtype
from tqasync._formatting import show_rows
from tqasync.backends.memory._arena import LARGE
from tqasync.errors import DataLost, Error, Full
from tqasync.protocols import Read

T = TypeVar("T")

_Plan: TypeAlias = list[tuple[range, list[ColumnRead]]]
"""The rows and the column reads of each batch."""

_INLINE_BYTES = 4 << 20
_INLINE_CELL_BYTES = 4096 * 16
_CONCURRENT_PROBES = 32


async def offload_if_large(threads: ThreadPool, work: Callable[[], T], nbytes: int) -> T:
    """Do work on a thread if it is large enough to hold up the event loop."""
    if nbytes < _INLINE_BYTES:
        return work()
    return await threads.run(work)


class BatchReader:
    """Reads the cells of a layout from storage, checks them, and decodes them into batches."""

    def __init__(
        self, storage: StorageClient, objects: ObjectCodec, buffers: BufferPool, threads: ThreadPool
    ) -> None:
        self._storage = storage
        self._objects = objects
        self._buffers = buffers
        self._threads = threads

    def read_now(
        self,
        layout: wire.Layout,
        batches: Sequence[int],
        *,
        pad: Mapping[str, Any],
        copy: bool = True,
    ) -> list[TensorDict] | None:
        """Read without a task or a wait, if the rows are few and in mapped memory. Else None."""
        if len(layout.cells) > _INLINE_CELL_BYTES or not self._storage.maps(layout.blobs.values()):
            return None
        with suppress(Exception):  # `read` will say what is wrong
            plan = _plan(layout, batches)
            column_reads = [column for _, columns in plan for column in columns]
            if sum([column.nbytes for column in column_reads]) >= _INLINE_BYTES or (
                not copy and _is_worth_a_view(column_reads)
            ):
                return None
            self._allocate(column_reads, pinned=False)
            filled = self._storage.get_now([(read.memory, read.spans) for read in column_reads])
            if filled and not any(map(ColumnRead.damaged_rows, column_reads)):
                return [decode(columns, len(rows), self._objects, pad) for rows, columns in plan]
        return None

    async def read(
        self,
        partition: str,
        layout: wire.Layout,
        row_metadata: wire.RowMetadata,
        batches: Sequence[int],
        *,
        pad: Mapping[str, Any],
        pinned: bool = False,
        copy: bool = True,
    ) -> list[TensorDict]:
        """Read the rows, cut into batches of these sizes."""
        if not pinned and (at_once := self.read_now(layout, batches, pad=pad, copy=copy)):
            return at_once
        try:
            plan = _plan(layout, batches)
            column_reads = [column for _, columns in plan for column in columns]
            reads, others = ([], column_reads) if copy or pinned else await self._view(column_reads)
            self._allocate(others, pinned=pinned)
            await self._fill(partition, layout, row_metadata, reads + _storage_reads(others))
            return await offload_if_large(
                self._threads,
                lambda: self._build(partition, row_metadata, plan, pad),
                decode_cost(column_reads, pad),
            )
        except Error:
            raise
        except Exception as error:
            # Looking for the cause only now spares every sound read the search.
            if rows := rows_with_bad_cells(layout, _cells(layout)):
                raise _data_lost(
                    partition, row_metadata, rows, "their sizes make no sense"
                ) from error
            if isinstance(error, MemoryError):
                raise Full(
                    f"this process has no memory for {layout.rows} rows of partition "
                    f"{partition!r} ({error}): read fewer at a time"
                ) from error
            raise

    async def _view(self, column_reads: list[ColumnRead]) -> tuple[list[Read], list[ColumnRead]]:
        """Map the columns that storage can make views of.

        Returns the reads that complete those views, and the other columns.
        """
        tensors = [column for column in column_reads if column.field.kind != "object"]
        others = [column for column in column_reads if column.field.kind == "object"]
        wanted = [(column.spans, torch_dtype(column.field.dtype).itemsize) for column in tensors]
        reads: list[Read] = []
        for column, view in zip(tensors, await self._storage.view(wanted), strict=True):
            if view is None:
                others.append(column)
            else:
                column.memory = view.memory
                reads += view.reads
        return reads, others

    def _allocate(self, column_reads: list[ColumnRead], *, pinned: bool) -> None:
        for column in column_reads:
            if pinned and column.field.kind != "object":
                # Torch pools this kind itself, and knows when a device has finished with it.
                dtype = torch_dtype(column.field.dtype)
                count = column.nbytes // dtype.itemsize
                column.pinned, column.memory = allocate(count, dtype, pinned=True)
            else:
                column.memory = self._buffers.take(column.nbytes)

    async def _fill(
        self, partition: str, layout: wire.Layout, row_metadata: wire.RowMetadata, reads: list[Read]
    ) -> None:
        """Carry out the reads. If blobs are lost, raise a `DataLost` that names their rows."""
        try:
            await self._storage.get(reads)
        except DataLost as error:
            # If every blob can be read after all, the buffers are filled by now.
            if lost := await self._lost_blobs(reads):
                rows = await self._lost_rows(layout, lost)
                raise _data_lost(partition, row_metadata, rows, str(error)) from error

    def _build(
        self, partition: str, row_metadata: wire.RowMetadata, plan: _Plan, pad: Mapping[str, Any]
    ) -> list[TensorDict]:
        """Verify the checksums, and decode the batches."""

        def rows_where(find: Callable[[ColumnRead], list[int]]) -> list[int]:
            return sorted({rows[at] for rows, reads in plan for read in reads for at in find(read)})

        if damaged := rows_where(ColumnRead.damaged_rows):
            raise _data_lost(partition, row_metadata, damaged, "the bytes fail their checksum")
        try:
            return [
                decode(column_reads, len(rows), self._objects, pad) for rows, column_reads in plan
            ]
        except DataLost as error:
            damaged = rows_where(lambda column: undecodable_rows(column, self._objects))
            raise _data_lost(partition, row_metadata, damaged, str(error)) from error

    async def _lost_blobs(self, reads: list[Read]) -> set[str]:
        by_blob: dict[str, list[Read]] = {}
        for read in reads:
            by_blob.setdefault(read.blob, []).append(read)
        return {blob for blob, parts in by_blob.items() if await self._is_lost(parts)}

    async def _lost_rows(self, layout: wire.Layout, lost: set[str]) -> list[int]:
        """Find exactly which rows of the `lost` blobs cannot be read.

        The caller is told to clear these rows, and a blob may have lost just one of its parts.
        """
        numbers = [number for number, name in layout.blobs.items() if name in lost]
        suspects: list[int] = np.flatnonzero(
            np.isin(_cells(layout)[..., wire.BLOB], numbers).any(axis=1)
        ).tolist()
        if all(map(self._storage.checks, lost)):  # such blobs are lost whole
            return suspects
        rows: list[int] = []
        for first in range(0, len(suspects), _CONCURRENT_PROBES):
            chunk = suspects[first : first + _CONCURRENT_PROBES]
            by_row = [column_reads_of(layout, row, row + 1) for row in chunk]
            for column_reads in by_row:
                self._allocate(column_reads, pinned=False)
            probes = [self._is_lost(_storage_reads(column_reads)) for column_reads in by_row]
            outcomes = await asyncio.gather(*probes, return_exceptions=True)
            for row, column_reads, is_lost in zip(chunk, by_row, outcomes, strict=True):
                if isinstance(is_lost, BaseException):
                    raise is_lost
                if is_lost or any(map(ColumnRead.damaged_rows, column_reads)):
                    rows.append(row)
        return rows or suspects

    async def _is_lost(self, reads: Sequence[Read]) -> bool:
        try:
            await self._storage.get(reads)
        except DataLost:
            return True
        return False


def _plan(layout: wire.Layout, batches: Sequence[int]) -> _Plan:
    bounds = pairwise(accumulate(batches, initial=0))
    return [(range(start, stop), column_reads_of(layout, start, stop)) for start, stop in bounds]


def _is_worth_a_view(column_reads: list[ColumnRead]) -> bool:
    return any(size > LARGE for column in column_reads for _, _, size in column.spans)


def _storage_reads(column_reads: list[ColumnRead]) -> list[Read]:
    return [read for column in column_reads for read in column.reads()]


def _cells(layout: wire.Layout) -> wire.Cells:
    return wire.unpack_cells(layout.cells, layout.rows, len(layout.fields))


def _data_lost(
    partition: str, row_metadata: wire.RowMetadata, rows: list[int], cause: str
) -> DataLost:
    all_ids = wire.unpack_ids(row_metadata.ids).tolist()
    keys_by_id = {
        all_ids[row]: row_metadata.keys[row] if row_metadata.keys else None for row in rows
    }
    ids, keys = list(keys_by_id), list(keys_by_id.values())
    return DataLost(
        f"storage has lost {show_rows(ids, keys)} of partition {partition!r} ({cause}): "
        "clear these rows, or put them again",
        ids=ids,
        keys=keys,
    )
