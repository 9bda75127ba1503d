"""Cuts a feed's source into jobs, and hands them to a pool of workers from a thread of its own."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterable, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, aclosing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tqasync import _wire as wire
from tqasync._async.portal import LoopThread, UserLoop
from tqasync._async.tasks import TaskSet, ignore_outcome, shielded, with_timeout
from tqasync._client.connection import SLACK
from tqasync._client.context import ClientContext
from tqasync._client.writes.arguments import declared_types
from tqasync._feeds.config import ExecutionOptions, normalized
from tqasync._feeds.placements import ReservedResources, WorkerSlot
from tqasync._feeds.ranges import batch_ranges
from tqasync._feeds.reweights import ReweightedBlend
from tqasync._feeds.worker import (
    DEFAULT_CONCURRENCY,
    BatchProcessor,
    Job,
    RestartNeeded,
    Worker,
    WorkerConfig,
    WorkerDied,
    WorkFailed,
)
from tqasync._formatting import show_changed_batch
from tqasync._net.address import Address
from tqasync._net.outages import known_controllers
from tqasync.errors import ConfigError, Error, Timeout
from tqasync.sources._base import Chunk, IndexedSource, SequentialSource
from tqasync.sources._blend import Blend
from tqasync.sources._fingerprint import SAMPLING_SECONDS, Fingerprinter
from tqasync.sources._resolve import as_source

logger = logging.getLogger("tqasync.feeds.pool")

T = TypeVar("T")
_WorkerCall: TypeAlias = Callable[[Worker], Coroutine[Any, Any, int]]

_LAUNCH_SECONDS = 30.0  # after which a feed opens without a sample of its datasets


class ResolvedSource:
    """A user's source in one of the two standard forms, with its options and its workers' slots.

    Building one may block. It starts nothing, so a mistake shows before there is anything to stop.
    """

    def __init__(
        self,
        given: Any,
        options: ExecutionOptions,
        reserved: ReservedResources,
        ahead: int | None = None,
    ) -> None:
        self.options = normalized(options)
        self._declared = declared_types(options.ragged, options.dtypes)
        source = as_source(given)
        objects = {name for name, dtype in self._declared.dtypes.items() if dtype == "object"}
        if objects and isinstance(source, IndexedSource):
            source = source.with_text(objects)
        self.source = source
        self.rows = source.quick_length() if isinstance(source, IndexedSource) else None
        limited = reserved._replace(max_cpus=options.max_cpus, max_gpus=options.max_gpus)
        self.slots = options.workers.worker_slots(limited)
        self._repeatable = isinstance(source, IndexedSource) or source.repeatable
        self._is_async = isinstance(given, AsyncIterable)  # and so belongs to the user's loop
        self._warned = False
        self._ahead = ahead
        self.legacy_source: IndexedSource | None = None
        """The source in the first release's order, where that may be another."""

        self._legacy_order: wire.LegacyOrder | None = None
        self.fingerprinter = Fingerprinter()
        self.sampled: dict[str, str] = {}
        """The part of the fingerprint that a worker takes."""

        if isinstance(source, IndexedSource):
            source.fingerprint(self.fingerprinter)
            if (legacy := source.legacy_order()) is not source:
                self.legacy_source = legacy
                leaks = source.legacy_order_leaks()
                self._legacy_order = wire.LegacyOrder(legacy.quick_length(), leaks)

    def check_repeatable(self) -> None:
        if not self._repeatable:
            raise ConfigError(
                f"{self.source!r} is an iterator, which gives its rows only once: for several "
                "epochs or passes, give a list, or an object whose __iter__ starts again"
            )

    def params(self, ordered: bool, **order: int | None) -> wire.FeedParams:
        """Describe the feed for the controller. The keys of `order` are stored."""
        options = self.options
        order |= {"rows": self.rows, "batch_size": options.batch_size, "shuffle": options.shuffle}
        order["seed"] = options.seed
        arguments = {name: value for name, value in order.items() if name != "epochs"}
        fingerprint = wire.SourceFingerprint(self.fingerprinter.exact, self.sampled)
        return wire.FeedParams(
            ordered,
            options.workers.buffer,
            order,
            self._repeatable,
            self._declared,
            wire.Recipe(arguments, fingerprint),
            self._legacy_order,
            self._ahead,
        )

    async def jobs(
        self,
        assignment: wire.FeedAssignment,
        epochs: int | None,
        user_loop: UserLoop,
        admit: Callable[[int, int], Awaitable[wire.BatchAdmitted]],
    ) -> AsyncGenerator[Job, None]:
        """Yield the batches of an assignment that are still to be put. None spans two epochs.

        With `ahead`, or if the feed can be reweighted, each is read only once it is admitted.
        `admit` takes the batch's number, and how many reweights are known here.
        """
        partition, position = assignment.partition, assignment.position
        recipe = assignment.recipe or wire.Recipe({"batch_size": self.options.batch_size})
        number, done = 0, set(position.ahead)
        start = position.next - bool(position.checksum)
        admitted, blend = position.next, None
        if isinstance(self.source, Blend) and recipe.reweights is not None:
            blend = ReweightedBlend(self.source, recipe)
        for epoch in islice(count(assignment.epoch), epochs):
            seed = _seed_of(self.options.seed, epoch) if self.options.shuffle else None
            source, rows = self._order_at(recipe, number)
            first, stop = number, None
            batches: AsyncGenerator[range | Chunk, None]
            if blend and source is self.source:
                number = await blend.begin_epoch(first, start)
                batches = blend.batches(number)
            elif isinstance(source, IndexedSource):
                if rows is not None:  # so that a late start costs nothing
                    stop = first + -(-rows // recipe.batch_size)
                    number = min(max(start, first), stop)
                batches = batch_ranges(source, rows, recipe.batch_size, number - first)
            else:
                batches = self._chunks(source, seed, recipe.batch_size, user_loop)
            async with aclosing(batches):
                while number != stop:
                    if (self._ahead or blend) and number >= admitted:
                        reply = await admit(number, blend.known if blend else 0)
                        admitted = reply.stop
                        if blend:
                            blend.extend(reply.reweights)
                    if (batch := await anext(batches, None)) is None:
                        break
                    if number >= start and number not in done:
                        batch_id = wire.BatchId(position.run, number)
                        legacy = source is not self.source
                        checksum = position.checksum if number < position.next else 0
                        phase = blend.phase if blend else None
                        yield Job(partition, batch_id, batch, seed, legacy, checksum, phase)
                    number += 1
            if number == first:  # however many epochs are left
                self._warn_of_no_rows(assignment, epoch)
                return

    async def reference_job(self, assignment: wire.FeedAssignment) -> Job | None:
        """The job for a loaded state's reference batch. An iterable is not read again for one."""
        saved, source = assignment.position.saved, self.source
        if not (saved and saved.reference and isinstance(source, IndexedSource)):
            return None
        reference, seed = saved.reference, None
        if saved.arguments.get("shuffle"):
            seed = _seed_of(saved.arguments.get("seed") or 0, reference.epoch)
        batches = batch_ranges(source, self.rows, saved.batch_size, reference.number)
        async with aclosing(batches):
            if (rows := await anext(batches, None)) is None:
                return None
        batch_id = wire.BatchId(assignment.position.run, reference.number)
        job = Job(assignment.partition, batch_id, rows, seed, earlier_checksum=reference.checksum)
        return job._replace(precedes_pass=True)

    def _order_at(
        self, recipe: wire.Recipe, batch: int
    ) -> tuple[IndexedSource | SequentialSource, int | None]:
        """The source as the epoch that begins with this batch reads it, and its length if known."""
        is_legacy = recipe.legacy and batch < recipe.legacy.batches
        if is_legacy and self._legacy_order and self.legacy_source is not None:
            return self.legacy_source, self._legacy_order.rows
        return self.source, self.rows

    def _warn_of_no_rows(self, assignment: wire.FeedAssignment, epoch: int) -> None:
        if not self._warned:
            self._warned = True
            name = assignment.dataset or assignment.partition
            what = f"{'dataset' if assignment.dataset else 'partition'} {name!r}"
            when = f" in epoch {epoch}" if epoch else ""
            logger.warning("%r, the source of %s, is empty%s", self.source, what, when)

    async def _chunks(
        self, source: SequentialSource, seed: int | None, size: int, user_loop: UserLoop
    ) -> AsyncGenerator[range | Chunk, None]:
        """Yield one epoch's batches of a source that is read in turn."""
        chunks = (source if seed is None else source.shuffled(seed)).chunks(size)
        async with aclosing(user_loop.iterate(chunks) if self._is_async else chunks) as chunks:
            timeout = self.options.timeout
            while chunk := await with_timeout(anext(chunks, None), timeout, self._timeout_error):
                yield chunk

    def _timeout_error(self) -> Timeout:
        timeout = self.options.timeout
        return Timeout(f"{self.source!r} did not give a batch within timeout={timeout:g} s")


def _seed_of(seed: int, epoch: int) -> int:
    return int(np.random.SeedSequence([seed, epoch]).generate_state(1, np.uint64)[0]) >> 1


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
    launched: asyncio.Task[Worker] | None = None
    """A launch for `sample_datasets`, until the worker is started."""

    ready: asyncio.Task[Worker] | None = None
    jobs: int = 0


class WorkerPool:
    """The workers of one source. They may feed several partitions at once.

    A worker starts with its first job at the latest, and stays until `aclose`. One that dies is
    replaced.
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
        self._closing: asyncio.Task[None] | None = None
        self._deaths = 0
        self._compared: wire.Recipe | None = None  # of a loaded state
        source = resolved.source if isinstance(resolved.source, IndexedSource) else None
        buffer = options.workers.buffer // len(resolved.slots)
        self._entries: list[_PoolEntry] = []
        for id, slot in enumerate(resolved.slots):
            config = WorkerConfig(
                id,
                slot.device,
                options.workers.concurrency,
                buffer,
                options.transform,
                options.seed,
                options.timeout,
                source,
                address,
                client.settings,
                resolved.legacy_source,
                keeps_row_count=options.keeps_row_count,
                outage_policy=known_controllers.get(address),
            )
            self._entries.append(_PoolEntry(config, slot))

    async def sample_datasets(self) -> None:
        """Complete the source's fingerprint, if it has a user's dataset.

        The first worker reads the sample. Another process may lack the dataset's files, or would
        share its place in them with the workers.
        """
        if not self._resolved.fingerprinter.datasets:
            return
        entry = self._entries[0]
        entry.launched = self._tasks.start(self._create(entry))
        entry.launched.add_done_callback(ignore_outcome)
        await asyncio.wait([entry.launched], timeout=_LAUNCH_SECONDS)
        if not entry.launched.done():
            logger.warning(
                "a resume cannot check that %r still has the same rows, since no worker had "
                "started after %g s to sample them",
                self._resolved.source,
                _LAUNCH_SECONDS,
            )
            return
        with suppress(TimeoutError, WorkFailed, WorkerDied):  # the first job meets the same failure
            sampling = asyncio.wait_for(entry.launched.result().sample_datasets(), SAMPLING_SECONDS)
            self._resolved.sampled = await sampling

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

        async def admit(number: int, known: int) -> wire.BatchAdmitted:
            connection = self._client.connection
            return await connection.request(None, wire.AdmitBatch, partition, run, number, known)

        try:
            if again:
                self._resolved.check_repeatable()
            await self._compare_with_state(assignment)
            jobs = self._resolved.jobs(assignment, epochs, self._user_loop, admit)
            await self._run_all(jobs, done)
        except* Exception as errors:  # noqa: BLE001 - consumers raise it
            what = f"the source of partition {partition!r}"
            reason = str(WorkFailed.of(what, errors.exceptions[0]))
        with suppress(Error):  # the controller is gone, which every consumer finds for itself
            await self._client.connection.request(None, wire.EndFeed, partition, run, reason)

    @property
    def is_closed(self) -> bool:
        return self._closing is not None and self._closing.done()

    async def aclose(self) -> None:
        """Stop the workers. That goes on if this call is cancelled, and a later call awaits it."""
        self._closing = self._closing or asyncio.create_task(self._close())
        await asyncio.shield(self._closing)

    async def _close(self) -> None:
        await self._tasks.cancel()
        entries, self._entries = self._entries, []
        await asyncio.gather(*[entry.worker.aclose() for entry in entries if entry.worker])

    async def _run_all(self, jobs: AsyncGenerator[Job, None], done: Callable[[Job], None]) -> None:
        concurrency = self._options.workers.concurrency or DEFAULT_CONCURRENCY
        window = _Window(len(self._entries), concurrency)

        async def run_job(job: Job) -> None:
            window.release(await self._run(job, lambda worker: worker.process(job)))
            done(job)

        async with asyncio.TaskGroup() as running, aclosing(jobs):
            await window.acquire()
            async for job in jobs:
                if job.earlier_checksum:
                    await self._compare(job, str(job), "the feed was opened again")
                else:
                    running.create_task(run_job(job))
                    await window.acquire()

    async def _compare_with_state(self, assignment: wire.FeedAssignment) -> None:
        """Warn, once, if a pass that a state resumes at its start may have other rows."""
        saved, options = assignment.position.saved, self._options
        if saved is None or saved == self._compared:
            return
        dataset, before = f"dataset {assignment.dataset!r}", saved.arguments
        if job := await self._resolved.reference_job(assignment):
            batch = f"batch {job.batch_id.number} of the last finished pass over {dataset}"
            await self._compare(job, batch, "the state was saved")
        self._compared = saved
        name = "seed" if options.shuffle and before.get("shuffle") else "shuffle"
        own = options.seed if name == "seed" else options.shuffle
        if before.get(name, own) != own:
            logger.warning(
                "%s has %s=%r, but its loaded state had %r, so the resumed steps are not those of "
                "an unbroken run",
                dataset,
                name,
                own,
                before[name],
            )

    async def _compare(self, job: Job, batch: str, event: str) -> None:
        """Warn if a batch differs from the one made before `event`. Its failure costs no row."""
        try:
            checksum = await self._run(job, lambda worker: worker.checksum(job))
        except WorkFailed as failure:
            cause = str(failure).partition("\n")[0]
            logger.warning("the feed goes on, but cannot tell that it resumes exactly: %s", cause)
            return
        if checksum not in (0, job.earlier_checksum):
            logger.warning("%s", show_changed_batch(batch, event))

    async def _run(self, job: Job, call: _WorkerCall) -> int:
        """Run a job on the least busy worker, and again on a replacement if that one dies."""
        entry = min(self._entries, key=lambda entry: entry.jobs)
        entry.jobs += 1
        try:
            while True:
                ready = entry.ready or self._launch(entry)
                try:
                    worker = ready.result() if ready.done() else await asyncio.shield(ready)
                    return await self._run_with_pings(entry, worker, job, call)
                except RestartNeeded:
                    if entry.ready is ready:
                        self._launch(entry)
                except WorkerDied as death:
                    if entry.ready is ready:
                        self._replace(entry, job, death)
        except Exception as error:
            raise WorkFailed.of(f"handing {job} to worker {entry.config.id}", error) from error
        finally:
            entry.jobs -= 1

    async def _run_with_pings(
        self, entry: _PoolEntry, worker: Worker, job: Job, call: _WorkerCall
    ) -> int:
        """Run a job, and ping its worker if it is slow.

        A worker times its own calls. This catches one that is too stuck to do so.
        """
        timeout = self._options.timeout
        if timeout is None:
            return await call(worker)
        processing = asyncio.create_task(call(worker))
        processing.add_done_callback(ignore_outcome)
        try:
            while not (await asyncio.wait([processing], timeout=timeout + SLACK))[0]:
                try:
                    await asyncio.wait_for(worker.ping(), timeout + SLACK)
                except TimeoutError:
                    raise entry.config.timeout_error(job) from None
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
        async def create_and_start() -> Worker:
            launched, entry.launched = entry.launched, None
            worker = await (launched or self._create(entry))
            await worker.start()
            return worker

        what = f"feed worker {entry.config.id} to start"
        return await self._client.watchdog.watch(create_and_start(), what, None)

    async def _create(self, entry: _PoolEntry) -> Worker:
        if entry.worker:
            await shielded(entry.worker.aclose())
        in_process = partial(BatchProcessor, client=self._client, user_loop=self._user_loop)
        entry.worker = worker = (entry.slot.create or in_process)(entry.config)
        await worker.launch()
        return worker


class FeedRuntime:
    """The thread, connection and worker pools behind one `Feed` or `DatasetManager`.

    The owner may block its own loop: in a training step, a collective or a `StreamingDataLoader`.
    Were feeding to stop then, a rank that waits for a batch could hold up the rank that feeds it.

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
        self._owner.closers[self.aclose] = None

        async def connect_and_open() -> T:
            owner = self._owner
            self.client = await ClientContext.connect(owner.connection.address, owner.settings)
            self.client.call_locks = owner.call_locks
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
        self._pools = [*(earlier for earlier in self._pools if not earlier.is_closed), pool]
        return pool

    async def aclose(self) -> None:
        if self.started:
            self._closing = self._closing or asyncio.create_task(self._close())
            await shielded(self._closing)

    async def _close(self) -> None:
        del self._owner.closers[self.aclose]
        try:
            await self._thread.run(self._stop_feeding())
            await self._user_loop.drain()
        finally:
            self._thread.stop()

    async def _stop_feeding(self) -> None:
        await self.tasks.cancel()
        async with self._disconnect:
            await asyncio.gather(*[pool.aclose() for pool in self._pools])
