"""What a feed makes of its source, and the jobs into which that is cut."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from contextlib import aclosing
from dataclasses import dataclass, fields
from itertools import count, islice
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
from anyio import to_thread

from tqasync import _checks as checks
from tqasync import _wire as wire
from tqasync._feeds.threads import UserLoop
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
    """A batch's rows depend on the source, `batch_size`, `shuffle`, `seed` and its number alone."""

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
        """Takes each attribute from its namesake."""
        return cls(**{it.name: getattr(options, it.name) for it in fields(cls)})

    def seed_of(self, epoch: int) -> int | None:
        if not self.shuffle:
            return None
        return int(np.random.SeedSequence([self.seed, epoch]).generate_state(1, np.uint64)[0] >> 1)


@dataclass(frozen=True)
class ResolvedSource:
    """A source that has been looked at, with its recipe."""

    recipe: BatchConfig
    source: IndexedSource | SequentialSource
    rows: int | None
    is_async: bool
    """Whether it belongs to the user's event loop."""

    @classmethod
    async def of(cls, given: Any, recipe: BatchConfig) -> Self:
        """Refuses a bad source before anything starts."""

        def resolve() -> tuple[IndexedSource | SequentialSource, int | None]:
            source = as_source(given)
            return source, source.quick_length() if isinstance(source, IndexedSource) else None

        source, rows = await to_thread.run_sync(resolve, abandon_on_cancel=True)
        return cls(recipe, source, rows, isinstance(given, AsyncIterable))

    @property
    def repeatable(self) -> bool:
        return isinstance(self.source, IndexedSource) or self.source.repeatable

    def params(self, buffer: int, ordered: bool, order: dict[str, int | None]) -> wire.FeedParams:
        """The feed's terms for the controller. The keys of `order` are stored."""
        recipe = self.recipe
        order |= {"rows": self.rows, "batch_size": recipe.batch_size, "shuffle": recipe.shuffle}
        return wire.FeedParams(ordered, buffer, order | {"seed": recipe.seed}, self.repeatable)

    async def jobs(
        self,
        partition: str,
        first_epoch: int,
        epochs: int | None,
        position: wire.FeedOffset,
        home: UserLoop,
    ) -> AsyncGenerator[Job, None]:
        """The batches that are still to be put. No batch spans two epochs."""
        number, ahead = 0, set(position.ahead)
        for epoch in islice(count(first_epoch), epochs):
            seed, first = self.recipe.seed_of(epoch), number
            if self.rows is not None:  # so that a late start costs nothing
                batches = -(-self.rows // self.recipe.batch_size)
                number += min(max(position.next - number, 0), batches)
            async with aclosing(self._pieces(seed, number - first, home)) as pieces:
                async for rows in pieces:
                    if number >= position.next and number not in ahead:
                        yield Job(partition, wire.BatchId(position.run, number), rows, seed)
                    number += 1
            if number == first:  # an empty source, however many epochs are left
                return

    async def _pieces(
        self, seed: int | None, skip: int, home: UserLoop
    ) -> AsyncGenerator[range | Chunk, None]:
        source, size = self.source, self.recipe.batch_size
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
        async with aclosing(home.iterate(chunks) if self.is_async else chunks) as chunks:
            while chunk := await self._next_in_time(chunks):
                yield chunk

    async def _next_in_time(self, chunks: AsyncGenerator[Chunk, None]) -> Chunk | None:
        timeout = self.recipe.timeout
        try:
            async with asyncio.timeout(timeout) as limit:
                return await anext(chunks, None)
        except TimeoutError:
            if not limit.expired():
                raise
        raise Timeout(f"{self.source!r} did not give a batch within timeout={timeout:g} s")


def used_up(source: object) -> ConfigError:
    return ConfigError(
        f"{source!r} is an iterator, which gives its rows only once: for several epochs or passes, "
        "give a list, or an object whose __iter__ starts again"
    )
