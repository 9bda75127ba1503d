"""Runs work concurrently, and ends all of it before returning, so no buffer is touched later."""

import asyncio
from collections.abc import Collection
from typing import Any

import anyio

from tqasync._async.tasks import for_each

__all__ = ["for_each", "wait_shielded"]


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
