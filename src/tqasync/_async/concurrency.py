"""Runs work concurrently, and ends all of it before returning, so no buffer is touched later."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Any, TypeVar

import anyio

T = TypeVar("T")


async def for_each(
    items: Iterable[T], work: Callable[[T], Awaitable[object]], *, limit: int
) -> None:
    """Work on `limit` items at a time. The first error stops the rest, and is raised bare."""
    waiting = deque(items)

    async def worker() -> None:
        while waiting:
            await work(waiting.popleft())

    if len(waiting) <= 1:
        await worker()
        return
    workers = [asyncio.create_task(worker()) for _ in range(min(limit, len(waiting)))]
    try:
        done, _ = await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        waiting.clear()
        for task in workers:
            task.cancel()
        await wait_shielded(workers)
    for task in done:
        task.result()


async def wait_shielded(futures: Collection[asyncio.Future[Any]]) -> None:
    """Wait until all are done. A cancellation in the meantime is raised only then."""
    cancellation = None
    # The shield holds off anyio's cancel scopes, and the loop holds off `Task.cancel`.
    with anyio.CancelScope(shield=True):
        while not all(future.done() for future in futures):
            try:
                await asyncio.wait(futures)
            except asyncio.CancelledError as error:
                cancellation = error
    for future in futures:
        if not future.cancelled():
            future.exception()  # keeps asyncio from logging the errors that lost the race
    if cancellation:
        raise cancellation
