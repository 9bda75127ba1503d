"""Fetches rows from storage into batches, which own their memory or are views of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from tensordict import TensorDict

from tqasync import _wire as wire
from tqasync._async.tasks import for_each
from tqasync._async.threads import ThreadPool
from tqasync._client.fetch.buffers import BufferPool
from tqasync._client.fetch.repeats import get_once
from tqasync._client.fetch.rows import FetchedRows
from tqasync._client.fetch.storage import StorageClient
from tqasync._client.fetch.strings import decode_in_place, fill_strings_first
from tqasync._codec import decode as decoding
from tqasync._codec.decode import ColumnRead, column_reads_of, decode
from tqasync._codec.jagged import JaggedBuilder
from tqasync._codec.objects import ObjectCodec
from tqasync._codec.tensors import allocate, torch_dtype, without_inference_mode
from tqasync._formatting import show_rows
from tqasync.errors import DataLost, Error, Full
from tqasync.protocols import VIEW_THRESHOLD, Read

_Plan: TypeAlias = list[tuple[range, list[ColumnRead]]]
"""The rows and the column reads of each batch."""

_INLINE_BYTES = 4 << 20
_INLINE_CELLS = 4096
_CONCURRENT_PROBES = 32


class _Rows(NamedTuple):
    """The rows of one read: where they lie, and what names them in an error."""

    partition: str
    layout: wire.Layout
    metadata: wire.RowMetadata

    @property
    def cells(self) -> wire.Cells:
        return wire.unpack_cells(self.layout.cells, self.layout.rows, len(self.layout.fields))

    def lost(self, positions: list[int], cause: str) -> DataLost:
        """The error that says that the rows at these positions cannot be read."""
        all_ids, all_keys = wire.unpack_ids(self.metadata.ids).tolist(), self.metadata.keys
        keys_by_id = {all_ids[at]: all_keys[at] if all_keys else None for at in positions}
        ids, keys = list(keys_by_id), list(keys_by_id.values())
        text = f"storage has lost {show_rows(ids, keys)} of partition {self.partition!r} ({cause})"
        return DataLost(f"{text}: clear these rows, or put them again", ids=ids, keys=keys)

    def raise_cause_of(self, error: Exception) -> None:
        """Raise the cause of a failed read, if its error does not name that and it can be found.

        Looking for that only now spares every sound read the search.
        """
        if isinstance(error, Error):
            return
        if damaged := decoding.rows_with_bad_cells(self.layout, self.cells):
            raise self.lost(damaged, "their sizes make no sense") from error
        if isinstance(error, MemoryError):
            raise Full(
                f"this process has no memory for {self.layout.rows} rows of partition "
                f"{self.partition!r} ({error}): read fewer at a time"
            ) from error


@dataclass
class BatchReader:
    """Reads the cells of a layout from storage, checks them, and decodes them into batches."""

    _storage: StorageClient
    _objects: ObjectCodec
    _buffers: BufferPool
    _threads: ThreadPool

    def __post_init__(self) -> None:
        self._jagged = JaggedBuilder()

    def build_ahead(self) -> None:
        """Do the part of the next batch's decoding that needs no rows. Call this before a wait."""
        with without_inference_mode():
            self._jagged.build_ahead()

    def read_now(
        self, layout: wire.Layout, batches: Sequence[int], *, pad: Mapping[str, Any], copy: bool
    ) -> list[TensorDict] | None:
        """Read without a task or a wait, if the rows are few and in mapped memory. Else None."""
        cells = layout.rows * len(layout.fields)
        if cells > _INLINE_CELLS or not self._storage.maps(layout.blobs.values()):
            return None
        try:
            plan = _plan(layout, batches)
            column_reads = [column for _, columns in plan for column in columns]
            large = sum([column.nbytes for column in column_reads]) >= _INLINE_BYTES
            if large or (not copy and _is_worth_a_view(column_reads)):
                return None
            self._allocate(column_reads, pinned=False)
            filled = self._storage.get_now([(read.memory, read.spans) for read in column_reads])
            if not filled or any(map(ColumnRead.damaged_rows, column_reads)):
                return None
            return self._decode(plan, pad)
        except Exception:  # noqa: BLE001 - `read` will say what is wrong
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
        """Read the rows in one call of storage, cut into batches of these sizes.

        Each batch has memory of its own, so it keeps no other batch's rows alive.
        """
        if not pinned and (now := self.read_now(layout, batches, pad=pad, copy=copy)):
            return now
        rows = _Rows(partition, layout, row_metadata)
        try:
            plan = _plan(layout, batches)
            column_reads = [column for _, columns in plan for column in columns]
            reads, others = ([], column_reads) if copy or pinned else await self._view(column_reads)
            others = await decode_in_place(self._storage, self._threads, others)
            self._allocate(others, pinned=pinned)
            await fill_strings_first(
                self._storage,
                self._threads,
                others,
                lambda columns: self._fill(rows, reads + _storage_reads(columns)),
            )
            if decoding.decode_cost(column_reads, pad) < _INLINE_BYTES:
                return self._build(rows, plan, pad)
            try:
                return await self._threads.run(self._build_large, rows, plan, pad)
            finally:
                self._buffers.release_heap_later()
        except Exception as error:
            rows.raise_cause_of(error)
            raise

    async def fetch(
        self, partition: str, layout: wire.Layout, row_metadata: wire.RowMetadata, *, copy: bool
    ) -> FetchedRows:
        """Read the rows in one call of storage and check them, for `select` to make batches of."""
        rows = _Rows(partition, layout, row_metadata)
        try:
            column_reads = column_reads_of(layout, 0, layout.rows)
            reads, others = ([], column_reads) if copy else await self._view(column_reads)
            self._allocate(others, pinned=False)
            await self._fill(rows, reads + _storage_reads(others))
            plan = [(range(layout.rows), column_reads)]
            if sum(column.nbytes for column in column_reads if column.is_checked) < _INLINE_BYTES:
                _verify(rows, plan)
            else:
                await self._threads.run(_verify, rows, plan)
            return FetchedRows(partition, layout, row_metadata, column_reads)
        except Exception as error:
            rows.raise_cause_of(error)
            raise

    async def select(
        self,
        fetched: FetchedRows,
        batches: list[list[int]],
        *,
        pad: Mapping[str, Any],
        pinned: bool = False,
    ) -> list[TensorDict]:
        """Make batches of the fetched rows with these indices, each in memory of its own."""
        indices = list(chain(*batches))
        rows = _Rows(fetched.partition, fetched.layout_of(indices), fetched.metadata.take(indices))
        plan = _plan(rows.layout, list(map(len, batches)))
        column_reads = [column for _, columns in plan for column in columns]

        def build() -> list[TensorDict]:
            for (_, columns), batch in zip(plan, batches, strict=True):
                for column in columns:
                    fetched.fill(column, batch)
            return self._build(rows, plan, pad, is_verified=True)

        try:
            self._allocate(column_reads, pinned=pinned)
            is_small = sum(column.nbytes for column in column_reads) < _INLINE_BYTES
            return build() if is_small else await self._threads.run(build)
        except MemoryError as error:
            rows.raise_cause_of(error)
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
                with without_inference_mode():
                    column.pinned, column.memory = allocate(count, dtype, pinned=True)
            else:
                column.memory = self._buffers.take(column.nbytes)

    async def _fill(self, rows: _Rows, reads: list[Read]) -> None:
        """Carry out the reads. If blobs are lost, raise a `DataLost` that names their rows."""
        try:
            await get_once(self._storage, self._threads, reads)
        except DataLost as error:
            by_blob: dict[str, list[Read]] = {}
            for read in reads:
                by_blob.setdefault(read.blob, []).append(read)
            # If every blob can be read after all, the buffers are filled by now.
            if lost := {blob for blob, parts in by_blob.items() if await self._is_lost(parts)}:
                raise rows.lost(await self._lost_positions(rows, lost), str(error)) from error

    def _build(
        self, rows: _Rows, plan: _Plan, pad: Mapping[str, Any], *, is_verified: bool = False
    ) -> list[TensorDict]:
        """Verify the checksums, and decode the batches."""
        if not is_verified:
            _verify(rows, plan)
        try:
            return self._decode(plan, pad)
        except DataLost as error:
            damaged = _rows_where(plan, lambda read: decoding.undecodable_rows(read, self._objects))
            raise rows.lost(damaged, str(error)) from error

    def _build_large(self, rows: _Rows, plan: _Plan, pad: Mapping[str, Any]) -> list[TensorDict]:
        """`_build`, after which the heap keeps the memory of the objects for the next ones."""
        batches = self._build(rows, plan, pad)
        if objects := [read for _, reads in plan for read in reads if read.field.kind == "object"]:
            largest = max(max(read.sizes) for read in objects)
            self._buffers.retain_heap(sum(read.nbytes for read in objects), largest)
        return batches

    def _decode(self, plan: _Plan, pad: Mapping[str, Any]) -> list[TensorDict]:
        objects, jagged = self._objects, self._jagged
        with without_inference_mode():
            return [decode(reads, len(span), objects, jagged, pad) for span, reads in plan]

    async def _lost_positions(self, rows: _Rows, lost: set[str]) -> list[int]:
        """Find exactly which rows of the `lost` blobs cannot be read.

        The caller is told to clear these rows, and a blob may have lost just one of its parts.
        """
        numbers = [number for number, name in rows.layout.blobs.items() if name in lost]
        in_lost_blob = np.isin(rows.cells[..., wire.BLOB], numbers).any(axis=1)
        suspects: list[int] = np.flatnonzero(in_lost_blob).tolist()
        if all(map(self._storage.checks, lost)):  # such blobs are lost whole
            return suspects
        positions: list[int] = []

        async def probe(position: int) -> None:
            column_reads = column_reads_of(rows.layout, position, position + 1)
            self._allocate(column_reads, pinned=False)
            is_lost = await self._is_lost(_storage_reads(column_reads))
            if is_lost or any(map(ColumnRead.damaged_rows, column_reads)):
                positions.append(position)

        await for_each(suspects, probe, limit=_CONCURRENT_PROBES)
        return sorted(positions) or suspects

    async def _is_lost(self, reads: Sequence[Read]) -> bool:
        try:
            await self._storage.get(reads)
        except DataLost:
            return True
        return False


def _plan(layout: wire.Layout, batches: Sequence[int]) -> _Plan:
    bounds = pairwise(accumulate(batches, initial=0))
    return [(range(start, stop), column_reads_of(layout, start, stop)) for start, stop in bounds]


def _rows_where(plan: _Plan, find: Callable[[ColumnRead], list[int]]) -> list[int]:
    return sorted({span[at] for span, reads in plan for read in reads for at in find(read)})


def _verify(rows: _Rows, plan: _Plan) -> None:
    if damaged := _rows_where(plan, ColumnRead.damaged_rows):
        raise rows.lost(damaged, "the bytes fail their checksum")


def _is_worth_a_view(column_reads: list[ColumnRead]) -> bool:
    return any(size > VIEW_THRESHOLD for read in column_reads for _, _, size in read.spans)


def _storage_reads(column_reads: list[ColumnRead]) -> list[Read]:
    return [read for column in column_reads for read in column.reads()]
