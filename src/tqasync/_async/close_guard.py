"""Lets a resource be closed under the calls that are using it."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

from tqasync.errors import Error

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class CloseGuard:
    """Calls pass until it closes. Those under way are then cancelled, and raise a named error."""

    def __init__(self) -> None:
        self.error: Error | None = None
        self._inside: set[asyncio.Timeout] = set()
        self._empty = asyncio.Event()

    async def run(self, call: Callable[[*Ts], Awaitable[T]], *arguments: *Ts) -> T:
        if self.error is None:
            limit = asyncio.timeout(None)
            try:
                async with limit:
                    self._inside.add(limit)
                    return await call(*arguments)
            except TimeoutError:
                if not limit.expired():
                    raise
            finally:
                self._inside.discard(limit)
                if self.error and not self._inside:
                    self._empty.set()
        assert self.error is not None
        raise copy.copy(self.error)

    def close(self, error: Error) -> None:
        if self.error is None:
            self.error = error
            for limit in self._inside:
                limit.reschedule(asyncio.get_running_loop().time())

    async def wait_until_empty(self) -> None:
        """After `close`: from the moment this returns, no call touches the resource."""
        if self._inside:
            await self._empty.wait()
