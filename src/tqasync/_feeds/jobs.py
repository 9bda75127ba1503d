"""Resolves a feed's source, and cuts it into jobs of one batch each."""

from collections.abc import AsyncGenerator, AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

import numpy as np
from anyio import to_thread

from tqasync import _wire as wire
from tqasync._async.portal import UserLoop
from tqasync._async.tasks import with_timeout
from tqasync._feeds.config import ExecutionOptions
from tqasync._feeds.placements import ReservedResources, WorkerSlot
from tqasync._feeds.worker import Job
from tqasync.errors import ConfigError, Timeout
from tqasync.sources._base import Chunk, IndexedSource, SequentialSource
from tqasync.sources._resolve import as_source

_LOOK_AHEAD = 1024  # batches


@dataclass(frozen=True)
class ResolvedSource:
    """A user's source in one of the two standard forms, with its options and its workers' slots."""

    options: ExecutionOptions
    slots: list[WorkerSlot]
    source: IndexedSource | SequentialSource
    rows: int | None
    is_async: bool
    """Whether the source belongs to the user's event loop."""

    @classmethod
    async def of(
        cls, given: Any, options: ExecutionOptions, reserved: ReservedResources
    ) -> "ResolvedSource":
        """Resolve a source and place its workers, so that mistakes show before anything starts."""

        def resolve() -> "ResolvedSource":
            source = as_source(given)
            rows = source.quick_length() if isinstance(source, IndexedSource) else None
            slots = options.workers.worker_slots(reserved)
            return cls(options, slots, source, rows, isinstance(given, AsyncIterable))

        return await to_thread.run_sync(resolve, abandon_on_cancel=True)

    @property
    def repeatable(self) -> bool:
        return isinstance(self.source, IndexedSource) or self.source.repeatable

    def params(self, ordered: bool, **order: int | None) -> wire.FeedParams:
        """Describe the feed for the controller. The keys of `order` are stored."""
        options = self.options
        order |= {"rows": self.rows, "batch_size": options.batch_size, "shuffle": options.shuffle}
        order["seed"] = options.seed
        return wire.FeedParams(ordered, options.workers.buffer, order, self.repeatable)

    async def jobs(
        self, assignment: wire.FeedAssignment, epochs: int | None, user_loop: UserLoop
    ) -> AsyncGenerator[Job, None]:
        """Yield the batches of an assignment that are still to be put. None spans two epochs."""
        partition, position = assignment.partition, assignment.position
        number, ahead = 0, set(position.ahead)
        for epoch in islice(count(assignment.epoch), epochs):
            seed, first = self._seed_of(epoch), number
            if self.rows is not None:  # so that a late start costs nothing
                batches = -(-self.rows // self.options.batch_size)
                number += min(max(position.next - number, 0), batches)
            async with aclosing(self._batches(seed, number - first, user_loop)) as epoch_batches:
                async for rows in epoch_batches:
                    if number >= position.next and number not in ahead:
                        yield Job(partition, wire.BatchId(position.run, number), rows, seed)
                    number += 1
            if number == first:  # an empty source, however many epochs are left
                return

    def _seed_of(self, epoch: int) -> int | None:
        seeds = np.random.SeedSequence([self.options.seed, epoch])
        return int(seeds.generate_state(1, np.uint64)[0] >> 1) if self.options.shuffle else None

    async def _batches(
        self, seed: int | None, skip: int, user_loop: UserLoop
    ) -> AsyncGenerator[range | Chunk, None]:
        """Yield one epoch's batches: ranges of an indexed source, or the chunks of another."""
        source, size = self.source, self.options.batch_size
        if isinstance(source, IndexedSource):
            start, end = skip * size, self.rows or 0
            while True:
                if self.rows is None:  # its end is found on the way
                    end = await to_thread.run_sync(source.reach, start + _LOOK_AHEAD * size)
                if start >= end:
                    return
                for first in range(start, end, size):
                    yield range(first, min(first + size, end))
                start = end
        chunks = (source if seed is None else source.shuffled(seed)).chunks(size)
        async with aclosing(user_loop.iterate(chunks) if self.is_async else chunks) as chunks:
            timeout = self.options.timeout
            while chunk := await with_timeout(anext(chunks, None), timeout, self._timeout_error):
                yield chunk

    def _timeout_error(self) -> Timeout:
        timeout = self.options.timeout
        return Timeout(f"{self.source!r} did not give a batch within timeout={timeout:g} s")


def exhausted_error(source: object) -> ConfigError:
    return ConfigError(
        f"{source!r} is an iterator, which gives its rows only once: for several epochs or passes, "
        "give a list, or an object whose __iter__ starts again"
    )
