"""Runs a feed or a manager on a thread and a connection of its own.

The owner may block its own loop: in a training step, a collective or a `StreamingDataLoader`. Were
feeding to stop then, a rank that waits for a batch could hold up the very rank that feeds it.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

from tqasync import _wire as wire
from tqasync._async.portal import LoopThread, UserLoop
from tqasync._async.tasks import TaskSet, shielded
from tqasync._client.context import ClientContext
from tqasync._feeds.pool import ResolvedSource, WorkerPool
from tqasync._net.address import Address
from tqasync.errors import Error

T = TypeVar("T")


class FeedRuntime:
    """The thread, connection and worker pools behind one `Feed` or `DatasetManager`.

    The controller takes the end of this session to mean that the owner has left.
    """

    client: ClientContext
    """The runtime's own client, once it has connected."""

    def __init__(self, owner: ClientContext, address: Address) -> None:
        """The runtime closes with `owner` at the latest. Other hosts can reach `address`."""
        self._owner = owner
        self.started = False
        self.tasks = TaskSet()
        self._address = address
        self._pools: list[WorkerPool] = []
        self._disconnect = AsyncExitStack()
        self._closing: asyncio.Task[None] | None = None

    async def start(self, opening: Callable[[], Awaitable[T]]) -> T:
        """Start the thread, connect, and run `opening` there. If either fails, close."""
        self._owner.connection.check()
        self._user_loop = UserLoop()
        self._thread = LoopThread("tqasync-feed")
        self.started = True
        self._owner_exit = self._owner.exit_stack.push_async_exit(AsyncExitStack())
        self._owner_exit.push_async_callback(self.aclose)

        async def connect_and_open() -> T:
            owner = self._owner
            self.client = await ClientContext.connect(owner.connection.address, owner.settings)
            self._disconnect.push_async_callback(self.client.aclose, lost=False)
            return await opening()

        async def run_owned() -> T:
            return await self.tasks.start(connect_and_open())

        try:
            return await self._thread.run(run_owned())
        except BaseException:
            await self.aclose()
            raise

    async def follow_assignments(
        self, catalog: str, run: Callable[[wire.FeedAssignment], Coroutine[Any, Any, None]]
    ) -> None:
        """On the runtime's thread: keep a task running for each assignment of this session."""
        connection = self.client.connection
        running: dict[str, asyncio.Task[None]] = {}
        with suppress(Error):  # the controller is gone, which every rank finds for itself
            while True:
                runs = frozenset(running)
                reply = await connection.request(None, wire.WatchAssignments, catalog, runs)
                wanted = {assignment.position.run: assignment for assignment in reply.assignments}
                for name in running.keys() - wanted.keys():
                    running.pop(name).cancel()
                for name in wanted.keys() - running.keys():
                    running[name] = self.tasks.start(run(wanted[name]))

    def new_pool(self, resolved: ResolvedSource) -> WorkerPool:
        pool = WorkerPool(resolved, self.client, self._address, self._user_loop)
        self._pools.append(pool)
        return pool

    async def aclose(self) -> None:
        if self.started:
            self._closing = self._closing or asyncio.create_task(self._close())
            await shielded(self._closing)

    async def _close(self) -> None:
        self._owner_exit.pop_all()
        try:
            await self._thread.run(self._stop_feeding())
            await self._user_loop.drain()
        finally:
            self._thread.stop()

    async def _stop_feeding(self) -> None:
        await self.tasks.cancel()
        async with self._disconnect:
            await asyncio.gather(*[pool.aclose() for pool in self._pools])
