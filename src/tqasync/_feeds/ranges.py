"""Cuts an indexed source into the ranges of rows that a feed's batches have."""

from collections.abc import AsyncGenerator

from anyio import to_thread

from tqasync.sources._base import IndexedSource

_LOOK_AHEAD = 1024  # batches


async def batch_ranges(
    source: IndexedSource, rows: int | None, size: int, skip: int
) -> AsyncGenerator[range, None]:
    """Yield one epoch's batches of an indexed source, whose end may be found on the way."""
    start, end = skip * size, rows or 0
    while True:
        if rows is None:
            end = await to_thread.run_sync(source.reach, start + _LOOK_AHEAD * size)
        if start >= end:
            return
        for first in range(start, end, size):
            yield range(first, min(first + size, end))
        start = end
