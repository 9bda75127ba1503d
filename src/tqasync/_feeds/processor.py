"""What a worker does, wherever it runs: read a batch, transform it, and put it."""

import asyncio
import inspect
import logging
import threading
import time
import traceback
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial
from math import inf
from typing import Any

import numpy as np
import torch

from tqasync._client.context import ClientContext
from tqasync._client.writes.arguments import change_of
from tqasync._client.writes.request import WriteRequest
from tqasync._codec.tags import encode_tags
from tqasync._feeds.jobs import BatchConfig, Job, Transform
from tqasync._feeds.threads import DaemonThreads, UserLoop
from tqasync._net.address import Address
from tqasync._settings import Settings
from tqasync.errors import SchemaError
from tqasync.sources._base import Chunk, IndexedSource
from tqasync.sources._copying import copied

logger = logging.getLogger("tqasync.feeds.hand")

_BURST, _BURST_BYTES, _BURST_SECONDS = 32, 4 << 20, 0.02


class WorkFailed(Exception):
    """A worker's work failed. The text, with its traceback, is what consumers are told."""

    @classmethod
    def of(cls, what: str, error: BaseException) -> "WorkFailed":
        if isinstance(error, WorkFailed):
            return error
        trace = "".join(traceback.format_exception(error)).rstrip()
        text = f"{what} failed with {type(error).__name__}: {error}\n\n{trace}"
        return cls(text.encode(errors="backslashreplace").decode())


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker starts with."""

    id: int
    device: torch.device
    concurrency: int
    buffer: int
    """This worker's part of the feed's."""

    recipe: BatchConfig
    source: IndexedSource | None
    address: Address
    settings: Settings


class BatchProcessor:
    """Up to `concurrency` batches are prepared at once. Any number may wait to be put."""

    def __init__(self, brief: WorkerConfig, client: ClientContext, home: UserLoop) -> None:
        """`home` is the loop on which an async transform runs."""
        self._brief = brief
        self._client = client
        self._home = home
        self._slots = asyncio.Semaphore(brief.concurrency)
        self._threads = DaemonThreads(brief.concurrency, f"tqasync-feed-{brief.id}")
        self._reading = threading.Lock()  # a user's dataset may share a file's position
        self._in_order = lru_cache(4)(partial(_in_order, brief.source))
        self._transform: Transform | None = brief.recipe.transform
        self._is_async = self._warned = False
        self._took = 0.0  # seconds, for the last batch to be read and transformed

    async def start(self) -> None:
        brief = self._brief
        if (kind := self._transform) and inspect.isclass(brief.recipe.transform):
            build = partial(kind, brief.id, brief.device)
            try:
                self._transform = await self._threads.run(build)
            except Exception as error:
                raise WorkFailed.of(
                    f"building the transform of worker {brief.id}", error
                ) from error
        self._is_async = self._transform is not None and _is_async(self._transform)

    async def do(self, job: Job) -> int:
        """Returns how many such batches are small and quick enough to be handed out at once."""
        try:
            change = await self._prepare_in_time(job)
            change.batch_id = job.batch_id
            await self._client.writer.write(change)
        except Exception as error:
            raise WorkFailed.of(f"{job}, in worker {self._brief.id},", error) from error
        by_size = min(self._brief.buffer // 8, _BURST_BYTES) // (change.nbytes or 1)
        return int(min(_BURST, by_size, _BURST_SECONDS / (self._took or 1e-9)))

    async def aclose(self) -> None:
        await self._threads.aclose()

    async def _prepare_in_time(self, job: Job) -> WriteRequest:
        timeout = self._brief.recipe.timeout
        if timeout is None and not self._is_async:  # the number of threads is bound enough
            return await self._prepare(job, self._slots)
        try:
            async with self._slots, asyncio.timeout(timeout) as limit:
                return await self._prepare(job, nullcontext())
        except TimeoutError:
            if not limit.expired():
                raise
        raise overdue(job, self._brief.id, timeout)

    async def _prepare(self, job: Job, slot: AbstractAsyncContextManager[Any]) -> WriteRequest:
        if self._transform is None and isinstance(job.rows, Chunk):
            return self._change(job, job.rows, job.rows.columns)
        if self._transform and self._is_async:
            self._took = inf
            chunk = await self._threads.run(partial(self._read, job))
            given = _lend(chunk)
            data = _keep(await self._home.run(partial(self._transform, chunk.columns)), given)
        else:
            chunk, data = await self._threads.run(partial(self._read_and_transform, job))
            if inspect.isawaitable(promised := data):  # as from a lambda around an async function
                async with slot:
                    data = copied(await self._home.run(lambda: promised))
        return self._change(job, chunk, data)

    def _read(self, job: Job) -> Chunk:
        if isinstance(job.rows, Chunk):
            return job.rows
        with self._reading:
            return self._in_order(job.seed).read(np.arange(job.rows.start, job.rows.stop))

    def _read_and_transform(self, job: Job) -> tuple[Chunk, Any]:
        began, chunk = time.perf_counter(), self._read(job)
        data = chunk.columns
        if self._transform:
            given = _lend(chunk)
            data = _keep(self._transform(data), given)
        self._took = inf if inspect.isawaitable(data) else time.perf_counter() - began
        return chunk, data

    def _change(self, job: Job, chunk: Chunk, data: Any) -> WriteRequest:
        if data is None:  # a forgotten `return` would drop every row in silence
            raise SchemaError("the transform returned None: return its columns, or {} for no rows")
        if isinstance(data, dict) and not data:
            return WriteRequest(job.partition, {}, 0, None)
        change = change_of(job.partition, data, None, None, None)
        if chunk.tags and change.rows:
            change.tags = self._tags(chunk.tags, change.rows)
        return change

    def _tags(self, tags: list[dict[str, Any]], rows: int) -> list[bytes | None] | None:
        if rows == len(tags):
            return encode_tags(tags)
        if all(it == tags[0] for it in tags):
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


def overdue(job: Job, worker: int, timeout: float | None) -> WorkFailed:
    return WorkFailed(
        f"{job} timed out: worker {worker} did not read and transform it within "
        f"timeout={timeout:g} s"
    )


def _lend(chunk: Chunk) -> list[Any]:
    """Make the columns the transform's to change. Lists may hold the source's own values."""
    for name, column in chunk.columns.items():
        if isinstance(column, list):
            chunk.columns[name] = copied(column)
    return list(chunk.columns.values())


def _keep(data: Any, lent: list[Any]) -> Any:
    """The transform's next call may refill what it returned, while that still waits to be put."""
    if type(data) is not dict:
        return copied(data)
    ours = set(map(id, lent))
    return {name: it if id(it) in ours else copied(it) for name, it in data.items()}


def _in_order(source: IndexedSource | None, seed: int | None) -> IndexedSource:
    assert source is not None
    return source if seed is None else source.shuffled(seed)


def _is_async(transform: Transform) -> bool:
    return any(map(inspect.iscoroutinefunction, (transform, type(transform).__call__)))
