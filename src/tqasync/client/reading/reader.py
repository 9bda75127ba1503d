"""Fetches rows from storage into batches that own their memory."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeVar

import numpy as np
from anyio import to_thread
from tensordict import TensorDict

from tqasync import wire
from tqasync.client.storage import Access
from tqasync.codec.decode import Gather, misfits
from tqasync.codec.objects import ObjectCodec
from tqasync.errors import DataLost, Error, Full
from tqasync.phrases import show_rows
from tqasync.protocols import Read, Storage

T = TypeVar("T")

_INLINE = 4 << 20
_CONCURRENT_PROBES = 32


async def off_loop(work: Callable[[], T], nbytes: int) -> T:
    """Do work on a thread if it is large enough to hold up the event loop."""
    if nbytes < _INLINE:
        return work()
    return await to_thread.run_sync(work, abandon_on_cancel=True)


class Reader:
    def __init__(self, storage: Storage | Access, objects: ObjectCodec) -> None:
        self._storage = storage
        self._objects = objects
        self._checks: Callable[[str], bool] = getattr(storage, "checks", lambda blob: False)

    async def read(
        self,
        partition: str,
        layout: wire.Layout,
        labels: wire.Labels,
        batches: Sequence[int],
        *,
        pad: Mapping[str, Any],
        pinned: bool = False,
    ) -> list[TensorDict]:
        """Read the rows, cut into batches of these sizes."""
        cells = wire.unpack_cells(layout.cells, layout.rows, len(layout.fields))
        spans = list(pairwise([0, *accumulate(batches)]))
        try:
            return await self._read(partition, layout, labels, cells, spans, pad, pinned)
        except Error:
            raise
        except Exception as error:
            # Looking for the cause only now spares every sound read the search.
            if rows := misfits(layout, cells):
                raise _data_lost(partition, labels, rows, "their sizes make no sense") from error
            if isinstance(error, MemoryError):
                raise Full(
                    f"this process has no memory for {layout.rows} rows of partition "
                    f"{partition!r} ({error}): read fewer at a time"
                ) from error
            raise

    async def _read(
        self,
        partition: str,
        layout: wire.Layout,
        labels: wire.Labels,
        cells: wire.Cells,
        spans: list[tuple[int, int]],
        pad: Mapping[str, Any],
        pinned: bool,
    ) -> list[TensorDict]:
        gathers = [Gather(layout, cells[start:stop], pinned=pinned) for start, stop in spans]
        reads = [read for gather in gathers for read in gather.reads]
        try:
            await self._storage.get(reads)
        except DataLost as error:
            # If every blob can be read after all, the buffers are filled by now.
            if lost := await self._lost_blobs(reads):
                rows = await self._lost_rows(layout, cells, lost)
                raise _data_lost(partition, labels, rows, str(error)) from error

        def rows_where(find: Callable[[Gather], set[int]]) -> list[int]:
            pairs = zip(spans, gathers, strict=True)
            return sorted(start + row for (start, _), it in pairs for row in find(it))

        def build() -> list[TensorDict]:
            if rows := rows_where(Gather.damaged_rows):
                raise _data_lost(partition, labels, rows, "the bytes fail their checksum")
            try:
                return [gather.build(self._objects, pad) for gather in gathers]
            except DataLost as error:
                rows = rows_where(lambda gather: gather.undecodable_rows(self._objects))
                raise _data_lost(partition, labels, rows, str(error)) from error

        return await off_loop(build, sum([gather.nbytes for gather in gathers]))

    async def _lost_blobs(self, reads: list[Read]) -> set[str]:
        by_blob: dict[str, list[Read]] = {}
        for read in reads:
            by_blob.setdefault(read.blob, []).append(read)
        return {blob for blob, its in by_blob.items() if await self._fails(its)}

    async def _lost_rows(self, layout: wire.Layout, cells: wire.Cells, lost: set[str]) -> list[int]:
        """The caller is told to clear these, and a blob may have lost just one of its parts."""
        numbers = [number for number, name in layout.blobs.items() if name in lost]
        suspects: list[int] = np.flatnonzero(
            np.isin(cells[..., wire.BLOB], numbers).any(axis=1)
        ).tolist()
        if all(map(self._checks, lost)):  # such blobs are lost whole
            return suspects
        rows: list[int] = []
        for first in range(0, len(suspects), _CONCURRENT_PROBES):
            some = suspects[first : first + _CONCURRENT_PROBES]
            alone = [Gather(layout, cells[row : row + 1], pinned=False) for row in some]
            probes = [self._fails(gather.reads) for gather in alone]
            outcomes = await asyncio.gather(*probes, return_exceptions=True)
            for row, gather, fails in zip(some, alone, outcomes, strict=True):
                if isinstance(fails, BaseException):
                    raise fails
                if fails or list(gather.damaged_rows()):
                    rows.append(row)
        return rows or suspects

    async def _fails(self, reads: Sequence[Read]) -> bool:
        try:
            await self._storage.get(reads)
        except DataLost:
            return True
        return False


def _data_lost(partition: str, labels: wire.Labels, rows: list[int], cause: str) -> DataLost:
    all_ids = wire.unpack_ids(labels.ids).tolist()
    keys_by_id = {all_ids[row]: labels.keys[row] if labels.keys else None for row in rows}
    ids, keys = list(keys_by_id), list(keys_by_id.values())
    return DataLost(
        f"storage has lost {show_rows(ids, keys)} of partition {partition!r} ({cause}): "
        "clear these rows, or put them again",
        ids=ids,
        keys=keys,
    )
