"""Resolves a feed's source, and cuts it into jobs of one batch each."""

from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from dataclasses import dataclass, fields
from itertools import count, islice
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from anyio import to_thread

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._async.portal import UserLoop
from tqasync._async.tasks import with_timeout
from tqasync.errors import ConfigError, Timeout
from tqasync.sources._base import Chunk, IndexedSource, SequentialSource
from tqasync.sources._resolve import as_source

Transform: TypeAlias = Callable[..., Any]

_LOOK_AHEAD = 1024  # batches


class Job(NamedTuple):
    """One batch: a range of the source in the order of `seed`, or else rows that are read."""

    partition: str
    batch_id: wire.BatchId
    rows: range | Chunk
    seed: int | None = None

    @property
    def size(self) -> int:
        return self.rows.rows if isinstance(self.rows, Chunk) else len(self.rows)

    def __str__(self) -> str:
        return f"batch {self.batch_id.number} of partition {self.partition!r}"


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """How a feed cuts, transforms and times its batches.

    A batch's rows depend on the source, `batch_size`, `shuffle`, `seed` and its number alone.
    """

    batch_size: int
    transform: Transform | None
    shuffle: bool
    seed: int
    timeout: float | None
    max_restarts: int

    def __post_init__(self) -> None:
        checked = {
            "batch_size": checks.integer("batch_size", self.batch_size),
            "shuffle": bool(checks.one_of("shuffle", self.shuffle, (True, False))),
            "seed": checks.integer("seed", self.seed, least=0),
            "timeout": checks.seconds("timeout", self.timeout),
            "max_restarts": checks.integer("max_restarts", self.max_restarts, least=0),
        }
        vars(self).update(checked)
        if self.transform is not None and not callable(self.transform):
            raise ConfigError(f"transform must be a function or a class, not {self.transform!r}")

    @classmethod
    def of(cls, options: object) -> Self:
        """Build one from the attributes of `options` that have the same names."""
        return cls(**{field.name: getattr(options, field.name) for field in fields(cls)})

    def seed_of(self, epoch: int) -> int | None:
        if not self.shuffle:
            return None
        return int(np.random.SeedSequence([self.seed, epoch]).generate_state(1, np.uint64)[0] >> 1)


@dataclass(frozen=True)
class ResolvedSource:
    """A user's source in one of the two standard forms, with its length and its batching."""

    batching: BatchConfig
    source: IndexedSource | SequentialSource
    rows: int | None
    is_async: bool
    """Whether the source belongs to the user's event loop."""

    @classmethod
    async def of(cls, given: Any, batching: BatchConfig) -> Self:
        """Resolve a source on a thread, so that a bad one is refused before anything starts."""

        def resolve() -> tuple[IndexedSource | SequentialSource, int | None]:
            source = as_source(given)
            return source, source.quick_length() if isinstance(source, IndexedSource) else None

        source, rows = await to_thread.run_sync(resolve, abandon_on_cancel=True)
        return cls(batching, source, rows, isinstance(given, AsyncIterable))

    @property
    def repeatable(self) -> bool:
        return isinstance(self.source, IndexedSource) or self.source.repeatable

    def params(self, buffer: int, ordered: bool, order: dict[str, int | None]) -> wire.FeedParams:
        """Describe the feed for the controller. The keys of `order` are stored."""
        batching = self.batching
        order |= {"rows": self.rows, "batch_size": batching.batch_size, "shuffle": batching.shuffle}
        return wire.FeedParams(ordered, buffer, order | {"seed": batching.seed}, self.repeatable)

    async def jobs(
        self,
        partition: str,
        first_epoch: int,
        epochs: int | None,
        position: wire.FeedOffset,
        user_loop: UserLoop,
    ) -> AsyncGenerator[Job, None]:
        """The batches that are still to be put. No batch spans two epochs."""
        number, ahead = 0, set(position.ahead)
        for epoch in islice(count(first_epoch), epochs):
            seed, first = self.batching.seed_of(epoch), number
            if self.rows is not None:  # so that a late start costs nothing
                batches = -(-self.rows // self.batching.batch_size)
                number += min(max(position.next - number, 0), batches)
            async with aclosing(self._batches(seed, number - first, user_loop)) as epoch_batches:
                async for rows in epoch_batches:
                    if number >= position.next and number not in ahead:
                        yield Job(partition, wire.BatchId(position.run, number), rows, seed)
                    number += 1
            if number == first:  # an empty source, however many epochs are left
                return

    async def _batches(
        self, seed: int | None, skip: int, user_loop: UserLoop
    ) -> AsyncGenerator[range | Chunk, None]:
        """Yield one epoch's batches: ranges of an indexed source, or the chunks of another."""
        source, size = self.source, self.batching.batch_size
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
            timeout = self.batching.timeout
            while chunk := await with_timeout(anext(chunks, None), timeout, self._timeout_error):
                yield chunk

    def _timeout_error(self) -> Timeout:
        timeout = self.batching.timeout
        return Timeout(f"{self.source!r} did not give a batch within timeout={timeout:g} s")


def exhausted_error(source: object) -> ConfigError:
    return ConfigError(
        f"{source!r} is an iterator, which gives its rows only once: for several epochs or passes, "
        "give a list, or an object whose __iter__ starts again"
    )
