"""Reads a feed's batches, transforms them, and puts them, wherever the worker runs."""

import asyncio
import copy
import inspect
import logging
import threading
import time
import traceback
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from math import inf
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
import torch

from tqasync import _wire as wire
from tqasync._async.call_locks import CallLock
from tqasync._async.portal import UserLoop
from tqasync._async.tasks import with_timeout
from tqasync._async.threads import DaemonThreads
from tqasync._client.context import ClientContext
from tqasync._client.writes.arguments import WriteRequest, build_request
from tqasync._codec.cuda_streams import current_streams, synchronize_on_thread, wait_for_tensors
from tqasync._codec.tags import encode_tags
from tqasync._codec.torch_private import select_gpu
from tqasync._feeds.copies import copy_with_state
from tqasync._net.address import Address
from tqasync._net.outages import OutagePolicy, known_controllers
from tqasync._settings import Settings
from tqasync._torch.bootstrap import init_worker
from tqasync.errors import Disconnected, SchemaError
from tqasync.sources._base import Chunk, IndexedSource
from tqasync.sources._blend import Blend, PhaseStart
from tqasync.sources._dataset_state import DatasetState
from tqasync.sources._dates import convert_dates
from tqasync.sources._fingerprint import Fingerprinter, batch_checksum
from tqasync.sources._pickled import unpickle_columns
from tqasync.sources._records import copy_value

logger = logging.getLogger("tqasync.feeds.hand")

_BURST, _BURST_BYTES, _BURST_SECONDS = 32, 16 << 20, 0.05

DEFAULT_CONCURRENCY = 4
"""How many calls of an async transform a process or an actor makes at once, unless it is told."""


FeedTransform: TypeAlias = Callable[..., Any]
"""A function of a batch's columns, or a class that each worker builds one from."""


class Job(NamedTuple):
    """One batch: a range of the source in the order of `seed`, or else rows that are read."""

    partition: str
    batch_id: wire.BatchId
    rows: range | Chunk
    seed: int | None = None
    legacy: bool = False
    """Whether the range is one of the source's `legacy_order`."""

    earlier_checksum: int = 0
    """If an earlier run has put the batch, its checksum then. It is made again only to compare."""

    phase: PhaseStart | None = None
    """Where the source, a blend, was last reweighted before the range."""

    precedes_pass: bool = False
    """Whether the batch is compared before a pass's first, while the ranks wait for that."""

    @property
    def size(self) -> int:
        return self.rows.rows if isinstance(self.rows, Chunk) else len(self.rows)

    def __str__(self) -> str:
        return f"batch {self.batch_id.number} of partition {self.partition!r}"


class WorkFailed(Exception):
    """A worker's work failed. The text, with its traceback, is what consumers are told."""

    @classmethod
    def of(cls, what: str, error: BaseException) -> "WorkFailed":
        if isinstance(error, WorkFailed):
            return error
        trace = "".join(traceback.format_exception(error)).rstrip()
        text = f"{what} failed with {type(error).__name__}: {error}\n\n{trace}"
        return cls(text.encode(errors="backslashreplace").decode())


class WorkerDied(Exception):
    """The worker is gone, and its jobs may or may not be done."""


class RestartNeeded(WorkerDied):
    """The worker must be created again in another way, which counts as no death."""


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker starts with."""

    id: int
    device: torch.device
    concurrency: int | None
    """With None, one call of a sync transform at a time, or several of an async one."""

    buffer: int
    """This worker's part of the feed's buffer, in bytes."""

    transform: FeedTransform | None
    seed: int
    timeout: float | None
    source: IndexedSource | None
    address: Address
    settings: Settings
    legacy_source: IndexedSource | None = None
    keeps_row_count: bool = False
    outage_policy: OutagePolicy | None = None
    """What the feed's process knows of the controller, for a worker that starts in an outage."""

    def timeout_error(self, job: Job) -> WorkFailed:
        return WorkFailed(
            f"{job} timed out: worker {self.id} did not read and transform it within "
            f"timeout={self.timeout:g} s"
        )


class Worker(Protocol):
    """A worker as its pool sees it.

    Every call may raise `WorkerDied`, or a `WorkFailed` of the work itself.
    """

    async def launch(self) -> None:
        """Create the worker's process or actor, and connect it. This runs no transform's code."""

    async def sample_datasets(self) -> dict[str, str]:
        """Sample the user's datasets in the source, as `Fingerprinter.sample_datasets` does."""

    async def start(self) -> None:
        """Make a launched worker ready for jobs."""

    async def process(self, job: Job) -> int:
        """Put a job's batch, and return the burst size, as `BatchProcessor.process` does."""

    async def checksum(self, job: Job) -> int:
        """Make a job's batch only for its checksum, as `BatchProcessor.checksum` does."""

    async def ping(self) -> None:
        """Wait for the worker's event loop to answer."""

    async def aclose(self) -> None:
        """Stop the worker. Once this returns, nothing of it is left."""


class BatchProcessor:
    """Reads a job's batch, transforms it, and puts it, wherever the worker runs.

    Threads bound the sync calls, and a semaphore the async ones. Any number of batches may wait to
    be put. In the pool's own process, this is the `Worker`.
    """

    def __init__(self, config: WorkerConfig, client: ClientContext, user_loop: UserLoop) -> None:
        """An async transform runs on `user_loop`."""
        self._config = config
        self._client = client
        self._user_loop = user_loop
        threads = config.concurrency or 1
        self._threads = DaemonThreads(threads, f"tqasync-feed-{config.id}")
        self._idle_threads = asyncio.Semaphore(threads)
        self._async_calls = asyncio.Semaphore(config.concurrency or DEFAULT_CONCURRENCY)
        self._call_lock: CallLock | None = None
        self._lock_grace = min(config.settings.warn_after, (config.timeout or inf) / 2)
        self._read_lock = threading.Lock()  # a user's dataset may share a file's position
        self._ordered_source: Callable[..., IndexedSource]
        self._ordered_source = lru_cache(4)(partial(_ordered_source, config))
        self._transform = config.transform
        self._is_async = self._warned = False
        self._prepare_seconds = 0.0  # to read and transform the last batch

    async def launch(self) -> None:
        pass

    async def start(self) -> None:
        """Build the transform, if it was given as a class."""
        config = self._config
        try:
            select_gpu(config.device)  # for an async transform
            if inspect.isclass(kind := config.transform):
                self._transform = await self._threads.run(partial(self._build_transform, kind))
        except Exception as error:
            raise WorkFailed.of(f"building the transform of worker {config.id}", error) from error
        if self._transform and config.concurrency in (None, 1):
            self._call_lock = self._client.call_locks.of(self._transform)
        self._is_async = self._transform is not None and _is_async(self._transform)

    async def process(self, job: Job) -> int:
        """Prepare and put a batch, and return the burst size.

        That is how many such batches are small and quick enough to be handed out at once.
        """
        try:
            request = await self._prepare(job)
            checksum = batch_checksum(request.columns, request.rows)
            request.batch_id = wire.BatchId(job.batch_id.run, job.batch_id.number, checksum)
            await self._client.writes.write(request)
        except Exception as error:
            raise WorkFailed.of(f"{job}, in worker {self._config.id},", error) from error
        by_size = min(self._config.buffer // 4, _BURST_BYTES) // (request.nbytes or 1)
        return int(min(_BURST, by_size, _BURST_SECONDS / (self._prepare_seconds or 1e-9)))

    async def checksum(self, job: Job) -> int:
        """Make a batch with copies of the transform and of a user's datasets, and put nothing.

        Returns the batch's checksum, or 0 if they cannot be copied. A batch that is as before is
        made once more, since what a transform keeps of it shows only in the next call.
        """
        try:
            processor = await self._threads.run(partial(self._copy_for, job))
        except Exception as error:  # noqa: BLE001 - pickling runs the user's code
            logger.info("%s is not compared, as its transform cannot be copied: %s", job, error)
            return 0
        generators, checksum = DatasetState(None), 0
        try:
            for _ in range(2):
                request = await processor._prepare(_with_own_rows(job))
                checksum = batch_checksum(request.columns, request.rows)
                if checksum != job.earlier_checksum:
                    break
        except Exception as error:
            raise WorkFailed.of(f"{job}, in worker {self._config.id},", error) from error
        finally:
            processor._abandon_call()
        # In any other case, the draws may well be a trainer's, which must never be undone.
        if job.precedes_pass and checksum != job.earlier_checksum:
            generators.undo_draws()
        return checksum

    def _copy_for(self, job: Job) -> "BatchProcessor":
        """A processor for one job, whose work changes neither the transform nor the source."""
        processor, lock = copy.copy(self), self._call_lock
        processor._warned = True
        select_gpu(self._config.device)
        with lock.hold(self, self._lock_grace) if lock else nullcontext():
            processor._transform = copy_with_state(self._transform, self._transform)
        if not isinstance(job.rows, Chunk):
            fingerprinter = Fingerprinter(only_datasets=True)
            with self._read_lock:
                source = self._ordered_source(job.seed, job.legacy, job.phase)
                source.fingerprint(fingerprinter)
                if fingerprinter.datasets:
                    source = copy_with_state(source, self._transform)
            processor._ordered_source = lambda *_: source
        return processor

    async def sample_datasets(self) -> dict[str, str]:
        """Sample on the thread of other reads, since a dataset may open what belongs to one."""

        def sample() -> dict[str, str]:
            assert self._config.source is not None
            fingerprinter = Fingerprinter(only_datasets=True)
            select_gpu(self._config.device)
            with self._read_lock:
                self._config.source.fingerprint(fingerprinter)
                return fingerprinter.sample_datasets()

        try:
            return await self._threads.run(sample)
        except Exception as error:
            raise WorkFailed.of(
                f"sampling the source in worker {self._config.id}", error
            ) from error

    async def ping(self) -> None:
        pass

    async def aclose(self) -> None:
        self._abandon_call()
        await self._threads.aclose()

    def _abandon_call(self) -> None:
        if self._call_lock:
            self._call_lock.abandon(self)

    async def _prepare(self, job: Job) -> WriteRequest:
        if self._transform is None and isinstance(job.rows, Chunk):
            return self._build_request(job, job.rows, self._unpickled(job.rows).columns)
        prepare = self._prepare_async if self._is_async else self._prepare_sync
        return self._build_request(job, *await prepare(job))

    async def _prepare_async(self, job: Job) -> tuple[Chunk, Any]:
        def read() -> tuple[Chunk, list[Any]]:
            chunk = self._read(job)
            inputs = _copy_inputs(chunk)
            wait_for_tensors(inputs)
            return chunk, inputs

        async def read_and_transform() -> tuple[Chunk, Any]:
            assert self._transform
            chunk, inputs = await self._threads.run(read)
            return chunk, await self._await_outputs(partial(self._transform, chunk.columns), inputs)

        self._prepare_seconds = inf
        config = self._config
        async with self._async_calls:
            error = partial(config.timeout_error, job)
            return await with_timeout(read_and_transform(), config.timeout, error)

    async def _prepare_sync(self, job: Job) -> tuple[Chunk, Any]:
        work, seconds = partial(self._read_and_transform, job), self._config.timeout
        error = partial(self._config.timeout_error, job)
        if seconds is None:
            chunk, data = await self._threads.run(work)
        else:
            async with self._idle_threads:  # the wait for a thread is no part of the batch's time
                began = time.monotonic()
                try:
                    chunk, data = await with_timeout(self._threads.run(work), seconds, error)
                except WorkFailed:
                    self._abandon_call()
                    raise
                seconds -= time.monotonic() - began
        if inspect.isawaitable(awaitable := data):  # as from a lambda around an async function
            async with self._async_calls:
                outputs = self._await_outputs(lambda: awaitable, [])
                data = await with_timeout(outputs, seconds, error)
        return chunk, data

    async def _await_outputs(self, call: Callable[[], Awaitable[Any]], inputs: list[Any]) -> Any:
        """Await a transform on the user's loop, and return a copy of its outputs.

        CUDA tensors are copied on that loop's streams, which the transform has used. Other outputs
        are copied here, where that does not hold up the user's loop.
        """

        async def transform() -> tuple[Any, bool]:
            outputs = await call()
            if streams := current_streams(outputs):
                outputs = _copy_outputs(outputs, inputs)
                await synchronize_on_thread(streams)
            return outputs, bool(streams)

        outputs, is_copied = await self._user_loop.run(transform)
        return outputs if is_copied else _copy_outputs(outputs, inputs)

    def _build_transform(self, kind: FeedTransform) -> Any:
        select_gpu(self._config.device)
        try:
            return kind(self._config.id, self._config.device)
        except TypeError as error:
            error.add_note(
                f"The transform is a class, so each worker calls {kind.__name__}(worker_id, "
                "device). If it takes other arguments, pass an instance."
            )
            raise

    def _read(self, job: Job) -> Chunk:
        select_gpu(self._config.device)  # each thread has a current GPU of its own
        if isinstance(job.rows, Chunk):
            return self._unpickled(job.rows)
        with self._read_lock:
            source = self._ordered_source(job.seed, job.legacy, job.phase)
            chunk = source.read(np.arange(job.rows.start, job.rows.stop))
        return self._unpickled(chunk)

    def _unpickled(self, chunk: Chunk) -> Chunk:
        return unpickle_columns(chunk, allow_pickle=self._config.settings.allow_pickle)

    def _read_and_transform(self, job: Job) -> tuple[Chunk, Any]:
        began, chunk = time.perf_counter(), self._read(job)
        data = chunk.columns
        if self._transform:
            inputs, lock = _copy_inputs(chunk), self._call_lock
            with lock.hold(self, self._lock_grace) if lock else nullcontext():
                data = _copy_outputs(self._transform(data), inputs)
        is_pending = inspect.isawaitable(data)
        wait_for_tensors(chunk.columns if is_pending else data)
        self._prepare_seconds = inf if is_pending else time.perf_counter() - began
        return chunk, data

    def _build_request(self, job: Job, chunk: Chunk, data: Any) -> WriteRequest:
        if data is None:  # a forgotten `return` would drop every row in silence
            raise SchemaError("the transform returned None: return its columns, or {} for no rows")
        if isinstance(data, dict) and not data:
            if self._transform is None:
                raise SchemaError("the source has rows but no columns: give it at least one")
            self._check_row_count(chunk, 0)
            return WriteRequest(job.partition, {}, 0, None)
        if type(data) is dict and not self._config.settings.allow_pickle:
            data = convert_dates(data)
        request = build_request(job.partition, data, None, None, None)
        self._check_row_count(chunk, request.rows)
        request.provisional = chunk.provisional or self._transform is not None
        if chunk.tags and request.rows:
            request.tags = self._tags(chunk.tags, request.rows)
        return request

    def _check_row_count(self, chunk: Chunk, rows: int) -> None:
        if self._config.keeps_row_count and rows != chunk.rows:
            raise SchemaError(
                f"the transform made {rows} rows of {chunk.rows}, so the shards' length is wrong: "
                "keep the number of rows, or leave out keeps_row_count=True"
            )

    def _tags(self, tags: list[dict[str, Any]], rows: int) -> list[bytes | None] | None:
        """Encode the source's tags for the transformed rows, or warn that they do not fit."""
        if rows == len(tags):
            return encode_tags(tags)
        if all(row == tags[0] for row in tags):
            return encode_tags(tags[:1] * rows)
        if not self._warned:
            self._warned = True
            logger.warning(
                "a transform made %d rows of %d, so such batches lose their source's tags: "
                "keep the number of rows, or put what the tags say in a column",
                rows,
                len(tags),
            )
        return None


class WorkerMain:
    """What runs inside a child process or an actor: a `BatchProcessor` with its own client."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._client: ClientContext | None = None
        seeds = np.random.SeedSequence([config.seed, config.id])
        init_worker(int(seeds.generate_state(1)[0]))

    async def launch(self) -> None:
        config = self._config
        known_controllers.inherit(config.address, config.outage_policy)
        try:
            self._client = await ClientContext.connect(config.address, config.settings)
        except Exception as error:
            raise WorkFailed.of(f"connecting worker {config.id} to the queue", error) from error
        self._processor = BatchProcessor(config, self._client, UserLoop())

    async def sample_datasets(self) -> dict[str, str]:
        return await self._processor.sample_datasets()

    async def start(self) -> None:
        await self._processor.start()

    async def process(self, job: Job) -> int:
        """Put a job's batch. A worker that has lost its session counts as dead."""
        try:
            return await self._processor.process(job)
        except WorkFailed as failure:
            assert self._client is not None
            lost = self._client.connection.error
            if lost and isinstance(failure.__cause__, Disconnected):
                raise WorkerDied(f"worker {self._config.id} was disconnected ({lost})") from None
            raise

    async def checksum(self, job: Job) -> int:
        generators = DatasetState(None)
        try:
            return await self._processor.checksum(job)
        finally:
            generators.undo_draws()  # no trainer draws in this process

    async def ping(self) -> None:
        pass

    async def aclose(self) -> None:
        """Disconnect, so that the controller frees the worker's room at once."""
        if self._client:
            await self._client.aclose(lost=False)


def _with_own_rows(job: Job) -> Job:
    """A job whose rows a transform may change, and leave those of `job` as they are."""
    if not isinstance(job.rows, Chunk):
        return job
    return job._replace(rows=replace(job.rows, columns=copy_value(job.rows.columns)))


def _copy_inputs(chunk: Chunk) -> list[Any]:
    """Copy list columns, which may hold the source's own values, for a transform to change."""
    for name, column in chunk.columns.items():
        if isinstance(column, list):
            chunk.columns[name] = copy_value(column)
    return list(chunk.columns.values())


def _copy_outputs(data: Any, inputs: list[Any]) -> Any:
    """Copy what a transform made: its next call may refill that, while it waits to be put."""
    if type(data) is not dict:
        return copy_value(data)
    ours = set(map(id, inputs))
    return {
        name: column if id(column) in ours else copy_value(column) for name, column in data.items()
    }


def _ordered_source(
    config: WorkerConfig, seed: int | None, legacy: bool, phase: PhaseStart | None
) -> IndexedSource:
    source = config.legacy_source if legacy else config.source
    assert source is not None
    if phase:
        assert isinstance(source, Blend)
        source = source.from_phase(phase)
    return source if seed is None else source.shuffled(seed)


def _is_async(transform: FeedTransform) -> bool:
    return any(map(inspect.iscoroutinefunction, (transform, type(transform).__call__)))
