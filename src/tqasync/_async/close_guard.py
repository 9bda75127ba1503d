"""Closes a resource safely while calls are still using it."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

from tqasync.errors import Error

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class CloseGuard:
    """Runs calls until it is closed. Those under way are then cancelled, and raise its error.

    Each call runs under a timeout that only `close` sets off, which is cheaper than anyio's scope.
    """

    def __init__(self) -> None:
        self.error: Error | None = None
        self._active: set[asyncio.Timeout] = set()
        self._empty = asyncio.Event()

    async def run(self, call: Callable[[*Ts], Awaitable[T]], *arguments: *Ts) -> T:
        if self.error is None:
            scope = asyncio.timeout(None)
            try:
                async with scope:
                    self._active.add(scope)
                    return await call(*arguments)
            except TimeoutError:
                if not scope.expired():
                    raise
            finally:
                self._active.discard(scope)
                if self.error and not self._active:
                    self._empty.set()
        assert self.error is not None
        raise copy.copy(self.error)

    def close(self, error: Error) -> None:
        if self.error is None:
            self.error = error
            for scope in self._active:
                scope.reschedule(asyncio.get_running_loop().time())

    async def wait_until_empty(self) -> None:
        """After `close`, wait until no call can touch the resource any more."""
        if self._active:
            await self._empty.wait()
