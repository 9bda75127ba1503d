"""Hands jobs to workers, and replaces those that die. It may feed several partitions at once."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet, ignore_outcome, shielded
from tqasync._client.connection import SLACK
from tqasync._client.context import ClientContext
from tqasync._feeds.jobs import Job, ResolvedSource
from tqasync._feeds.placements import WorkerSlot
from tqasync._feeds.processor import WorkerConfig, WorkFailed, overdue
from tqasync._feeds.threads import UserLoop
from tqasync._feeds.worker import Worker, WorkerDied
from tqasync._net.address import Address
from tqasync.errors import Error
from tqasync.sources._base import IndexedSource

logger = logging.getLogger("tqasync.feeds.pool")


class _Window:
    """Bounds the jobs under way. Small ones go in bursts, which share wake-ups and frames."""

    def __init__(self, workers: int, concurrency: int) -> None:
        self._workers = workers
        # One more job for each worker than it prepares, so that it works while a put waits.
        self._least = self._size = workers * (concurrency + 1)
        self._inside = 0
        self._open = asyncio.Event()

    async def enter(self) -> None:
        while self._inside >= self._size:
            self._open.clear()
            await self._open.wait()
        self._inside += 1

    def leave(self, burst: int) -> None:
        self._inside -= 1
        self._size = self._least + burst * self._workers
        if self._inside < (self._least + self._size) // 2:
            self._open.set()


@dataclass(eq=False)
class _Seat:
    brief: WorkerConfig
    post: WorkerSlot
    worker: Worker | None = None
    ready: asyncio.Task[Worker] | None = None
    jobs: int = 0


class WorkerPool:
    """A worker starts with its first job at the latest, and stays until `aclose`."""

    def __init__(
        self,
        supply: ResolvedSource,
        posts: list[WorkerSlot],
        concurrency: int,
        buffer: int,
        client: ClientContext,
        address: Address,
        home: UserLoop,
    ) -> None:
        """Workers reach the controller at `address`; `home` is the user's loop."""
        self.supply = supply
        self._client = client
        self.home = home
        self._tasks = TaskSet()
        self._deaths = 0
        self._concurrency = concurrency
        source = supply.source if isinstance(supply.source, IndexedSource) else None
        shared = concurrency, buffer // len(posts), supply.recipe, source, address, client.settings
        self._seats = [
            _Seat(WorkerConfig(id, it.device, *shared), it) for id, it in enumerate(posts)
        ]

    async def start(self) -> None:
        """Launch every worker, without waiting for any to be ready."""
        for seat in self._seats:
            self._hire(seat)
        await asyncio.sleep(0)

    async def feed(
        self,
        partition: str,
        run: str,
        jobs: AsyncGenerator[Job, None],
        done: Callable[[Job], None] = lambda job: None,
    ) -> None:
        """Put every batch, and tell the controller how that ended. Cancelling tells it nothing."""
        reason = None
        try:
            await self._do_all(jobs, done)
        except* Exception as errors:  # noqa: BLE001 - consumers raise it
            reason = str(
                WorkFailed.of(f"the source of partition {partition!r}", errors.exceptions[0])
            )
        connection = self._client.connection
        with suppress(Error):  # the controller is gone, which every consumer finds for itself
            await connection.call(wire.EndFeed(connection.new_id(), partition, run, reason))

    async def aclose(self) -> None:
        await self._tasks.cancel()
        seats, self._seats = self._seats, []
        await asyncio.gather(*[seat.worker.aclose() for seat in seats if seat.worker])

    async def _do_all(self, jobs: AsyncGenerator[Job, None], done: Callable[[Job], None]) -> None:
        window = _Window(len(self._seats), self._concurrency)

        async def see_through(job: Job) -> None:
            window.leave(await self._do(job))
            done(job)

        async with asyncio.TaskGroup() as running, aclosing(jobs):
            await window.enter()
            async for job in jobs:
                running.create_task(see_through(job))
                await window.enter()

    async def _do(self, job: Job) -> int:
        seat = min(self._seats, key=lambda it: it.jobs)
        seat.jobs += 1
        try:
            while True:
                ready = seat.ready or self._hire(seat)
                try:
                    worker = ready.result() if ready.done() else await asyncio.shield(ready)
                    return await self._watch(seat, worker, job)
                except WorkerDied as death:
                    if seat.ready is ready:
                        self._replace(seat, job, death)
        except Exception as error:
            raise WorkFailed.of(f"handing {job} to worker {seat.brief.id}", error) from error
        finally:
            seat.jobs -= 1

    async def _watch(self, seat: _Seat, worker: Worker, job: Job) -> int:
        """A worker times its own calls. This catches one that is too stuck to do so."""
        timeout = self.supply.recipe.timeout
        if timeout is None:
            return await worker.do(job)
        doing = asyncio.create_task(worker.do(job))
        doing.add_done_callback(ignore_outcome)
        try:
            while not (await asyncio.wait([doing], timeout=timeout + SLACK))[0]:
                try:
                    await asyncio.wait_for(worker.ping(), timeout + SLACK)
                except TimeoutError:
                    raise overdue(job, seat.brief.id, timeout) from None
            return doing.result()
        finally:
            doing.cancel()

    def _replace(self, seat: _Seat, job: Job, death: WorkerDied) -> None:
        limit = self.supply.recipe.max_restarts
        if self._deaths == limit:
            raise WorkFailed(f"{death} while it had {job}, and max_restarts={limit} is used up")
        self._deaths += 1
        logger.warning("%s; another takes over (restart %d of %d)", death, self._deaths, limit)
        self._hire(seat)

    def _hire(self, seat: _Seat) -> asyncio.Task[Worker]:
        seat.ready = self._tasks.start(self._start(seat))
        seat.ready.add_done_callback(ignore_outcome)
        return seat.ready

    async def _start(self, seat: _Seat) -> Worker:
        if seat.worker:
            await shielded(seat.worker.aclose())
        seat.worker = worker = seat.post.hire(seat.brief, self._client, self.home)
        await self._client.watch.over(worker.start(), f"feed worker {seat.brief.id} to start", None)
        return worker
