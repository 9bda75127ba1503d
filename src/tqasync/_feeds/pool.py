"""Hands a feed's jobs to workers, and replaces workers that die."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial

from tqasync import _wire as wire
from tqasync._async.portal import UserLoop
from tqasync._async.tasks import TaskSet, ignore_outcome, shielded
from tqasync._client.connection import SLACK
from tqasync._client.context import ClientContext
from tqasync._feeds.jobs import ResolvedSource, exhausted_error
from tqasync._feeds.placements import WorkerSlot
from tqasync._feeds.worker import (
    BatchProcessor,
    Job,
    Worker,
    WorkerConfig,
    WorkerDied,
    WorkFailed,
    timeout_error,
)
from tqasync._net.address import Address
from tqasync.errors import Error
from tqasync.sources._base import IndexedSource

logger = logging.getLogger("tqasync.feeds.pool")


class _Window:
    """Bounds the jobs under way. Small ones go in bursts, which share wake-ups and frames."""

    def __init__(self, workers: int, concurrency: int) -> None:
        self._workers = workers
        # One more job for each worker than it prepares, so that it works while a put waits.
        self._min_size = self._size = workers * (concurrency + 1)
        self._in_flight = 0
        self._has_room = asyncio.Event()

    async def acquire(self) -> None:
        while self._in_flight >= self._size:
            self._has_room.clear()
            await self._has_room.wait()
        self._in_flight += 1

    def release(self, burst: int) -> None:
        """End a job, and resize the window to the `burst` that its worker reports."""
        self._in_flight -= 1
        self._size = self._min_size + burst * self._workers
        if self._in_flight < (self._min_size + self._size) // 2:
            self._has_room.set()


@dataclass(eq=False)
class _PoolEntry:
    """A worker slot, with its current worker and the number of jobs that it has."""

    config: WorkerConfig
    slot: WorkerSlot
    worker: Worker | None = None
    ready: asyncio.Task[Worker] | None = None
    jobs: int = 0


class WorkerPool:
    """The workers of one source. They may feed several partitions at once.

    A worker starts with its first job at the latest, and stays until `aclose`.
    """

    def __init__(
        self, resolved: ResolvedSource, client: ClientContext, address: Address, user_loop: UserLoop
    ) -> None:
        """Workers reach the controller at `address`."""
        self._resolved = resolved
        self._options = options = resolved.options
        self._client = client
        self._user_loop = user_loop
        self._tasks = TaskSet()
        self._deaths = 0
        source = resolved.source if isinstance(resolved.source, IndexedSource) else None
        buffer = options.workers.buffer // len(resolved.slots)
        work = options.transform, options.seed, options.timeout, source, address, client.settings
        self._entries = [
            _PoolEntry(
                WorkerConfig(id, slot.device, options.workers.concurrency, buffer, *work), slot
            )
            for id, slot in enumerate(resolved.slots)
        ]

    async def start(self) -> None:
        """Launch every worker, without waiting for any to be ready."""
        for entry in self._entries:
            self._launch(entry)
        await asyncio.sleep(0)

    async def feed(
        self,
        assignment: wire.FeedAssignment,
        epochs: int | None,
        done: Callable[[Job], None] = lambda job: None,
        *,
        again: bool = False,
    ) -> None:
        """Put every batch, and tell the controller how that ended. Cancelling tells it nothing.

        `again` says that an earlier pass has read the source.
        """
        partition, run, reason = assignment.partition, assignment.position.run, None
        try:
            if again and not self._resolved.repeatable:
                raise exhausted_error(self._resolved.source)
            await self._run_all(self._resolved.jobs(assignment, epochs, self._user_loop), done)
        except* Exception as errors:  # noqa: BLE001 - consumers raise it
            what = f"the source of partition {partition!r}"
            reason = str(WorkFailed.of(what, errors.exceptions[0]))
        with suppress(Error):  # the controller is gone, which every consumer finds for itself
            await self._client.connection.request(None, wire.EndFeed, partition, run, reason)

    async def aclose(self) -> None:
        await self._tasks.cancel()
        entries, self._entries = self._entries, []
        await asyncio.gather(*[entry.worker.aclose() for entry in entries if entry.worker])

    async def _run_all(self, jobs: AsyncGenerator[Job, None], done: Callable[[Job], None]) -> None:
        window = _Window(len(self._entries), self._options.workers.concurrency)

        async def run_job(job: Job) -> None:
            window.release(await self._run(job))
            done(job)

        async with asyncio.TaskGroup() as running, aclosing(jobs):
            await window.acquire()
            async for job in jobs:
                running.create_task(run_job(job))
                await window.acquire()

    async def _run(self, job: Job) -> int:
        """Run a job on the least busy worker, and again on a replacement if that one dies."""
        entry = min(self._entries, key=lambda entry: entry.jobs)
        entry.jobs += 1
        try:
            while True:
                ready = entry.ready or self._launch(entry)
                try:
                    worker = ready.result() if ready.done() else await asyncio.shield(ready)
                    return await self._run_with_pings(entry, worker, job)
                except WorkerDied as death:
                    if entry.ready is ready:
                        self._replace(entry, job, death)
        except Exception as error:
            raise WorkFailed.of(f"handing {job} to worker {entry.config.id}", error) from error
        finally:
            entry.jobs -= 1

    async def _run_with_pings(self, entry: _PoolEntry, worker: Worker, job: Job) -> int:
        """Run a job, and ping its worker if it is slow.

        A worker times its own calls. This catches one that is too stuck to do so.
        """
        timeout = self._options.timeout
        if timeout is None:
            return await worker.process(job)
        processing = asyncio.create_task(worker.process(job))
        processing.add_done_callback(ignore_outcome)
        try:
            while not (await asyncio.wait([processing], timeout=timeout + SLACK))[0]:
                try:
                    await asyncio.wait_for(worker.ping(), timeout + SLACK)
                except TimeoutError:
                    raise timeout_error(job, entry.config.id, timeout) from None
            return processing.result()
        finally:
            processing.cancel()

    def _replace(self, entry: _PoolEntry, job: Job, death: WorkerDied) -> None:
        limit = self._options.max_restarts
        if self._deaths == limit:
            raise WorkFailed(f"{death} while it had {job}, and max_restarts={limit} is used up")
        self._deaths += 1
        logger.warning("%s; another takes over (restart %d of %d)", death, self._deaths, limit)
        self._launch(entry)

    def _launch(self, entry: _PoolEntry) -> asyncio.Task[Worker]:
        entry.ready = self._tasks.start(self._start(entry))
        entry.ready.add_done_callback(ignore_outcome)
        return entry.ready

    async def _start(self, entry: _PoolEntry) -> Worker:
        if entry.worker:
            await shielded(entry.worker.aclose())
        in_process = partial(BatchProcessor, client=self._client, user_loop=self._user_loop)
        entry.worker = worker = (entry.slot.create or in_process)(entry.config)
        await self._client.watchdog.watch(
            worker.start(), f"feed worker {entry.config.id} to start", None
        )
        return worker
