"""The thread and the connection on which feeding goes on.

Its owner may block its own loop: in a training step, a collective or a `StreamingDataLoader`. Were
feeding to stop then, a rank that waits for a batch could hold up the very rank that feeds it.
"""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, TypeVar

from anyio import to_thread

from tqasync import _wire as wire
from tqasync._async.tasks import LoopThread, TaskSet, shielded
from tqasync._client.context import ClientContext
from tqasync._feeds.jobs import ResolvedSource
from tqasync._feeds.placements import Placement, ReservedResources, WorkerSlot
from tqasync._feeds.pool import WorkerPool
from tqasync._feeds.threads import UserLoop
from tqasync._net.address import Address
from tqasync.errors import Error

T = TypeVar("T")


class FeedRuntime:
    """The controller takes the end of its session for the owner's leaving."""

    client: ClientContext

    def __init__(self, owner: ClientContext, address: Address) -> None:
        """It closes with `owner` at the latest. `address` is the one that other hosts can reach."""
        owner.connection.check()
        self._owner = owner
        self._address = address
        self._home = UserLoop()
        self._thread = LoopThread("tqasync-feed")
        self._pools: list[WorkerPool] = []
        self._closing: asyncio.Task[None] | None = None
        self._connected = False
        self.tasks = TaskSet()
        self._with_owner = owner.also_close.push_async_exit(AsyncExitStack())
        self._with_owner.push_async_callback(self.aclose)

    async def start(self, opening: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Connect, and run `opening` on the engine's thread. If either fails, the engine closes."""
        try:
            await self.call(self._connect())
            return await self.call(opening())
        except BaseException:
            await self.aclose()
            raise

    async def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` on the engine's thread."""
        try:
            future = self._thread.submit(self._track(work))
        except BaseException:
            work.close()
            raise
        return await asyncio.wrap_future(future)

    async def ask(self, kind: type[wire.RpcRequest], *arguments: Any) -> wire.Reply:
        """On the engine's thread."""
        connection = self.client.connection
        return await connection.call(kind(connection.new_id(), *arguments))

    async def follow_orders(
        self, catalog: str, run: Callable[[wire.FeedAssignment], Coroutine[Any, Any, None]]
    ) -> None:
        """On the engine's thread: keep a task going for each run that the controller wants."""
        running: dict[str, asyncio.Task[None]] = {}
        with suppress(Error):  # the controller is gone, which every rank finds for itself
            while True:
                reply = await self.ask(wire.WatchAssignments, catalog, frozenset(running))
                assert isinstance(reply, wire.Assignments)
                orders = {order.position.run: order for order in reply.orders}
                for name in running.keys() - orders.keys():
                    running.pop(name).cancel()
                for name in orders.keys() - running.keys():
                    running[name] = self.tasks.start(run(orders[name]))

    def pool(
        self, supply: ResolvedSource, workers: Placement, posts: list[WorkerSlot]
    ) -> WorkerPool:
        pool = WorkerPool(
            supply,
            posts,
            workers.concurrency,
            workers.buffer,
            self.client,
            self._address,
            self._home,
        )
        self._pools.append(pool)
        return pool

    async def aclose(self) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        await shielded(self._closing)

    async def _track(self, work: Coroutine[Any, Any, T]) -> T:
        return await self.tasks.start(work)

    async def _connect(self) -> None:
        owner = self._owner
        self.client = await ClientContext.connect(owner.connection.address, owner.settings)
        self._connected = True

    async def _close(self) -> None:
        self._with_owner.pop_all()
        try:
            await asyncio.wrap_future(self._thread.submit(self._wind_up()))
            await self._home.drain()
        finally:
            self._thread.stop()

    async def _wind_up(self) -> None:
        await self.tasks.cancel()
        try:
            await asyncio.gather(*[pool.aclose() for pool in self._pools])
        finally:
            if self._connected:
                await self.client.aclose(lost=False)


async def posts_of(workers: Placement, surroundings: ReservedResources) -> list[WorkerSlot]:
    return await to_thread.run_sync(workers.posts, surroundings, abandon_on_cancel=True)
