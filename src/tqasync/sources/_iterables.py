"""Sync and async iterables of rows that are dicts."""

import random
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
)
from typing import Any

from tqasync.sources._base import Chunk, SequentialSource
from tqasync.sources._copying import copied
from tqasync.sources._records import chunk_of
from tqasync.sources._thread_iter import stepped

WINDOW = 1024
"""The rows that are held back for a shuffle."""


class IterableSource(SequentialSource):
    def __init__(self, rows: Iterable[Any] | AsyncIterable[Any], seed: int | None = None) -> None:
        self._rows = rows
        self._seed = seed
        self.repeatable = not isinstance(rows, Iterator | AsyncIterator)

    def chunks(self, size: int) -> AsyncGenerator[Chunk, None]:
        gatherer = _Gatherer(size, self._seed, self)
        if isinstance(self._rows, AsyncIterable):
            return _gather_async(self._rows, gatherer)
        return stepped(_gather(self._rows, gatherer))

    def shuffled(self, seed: int) -> SequentialSource:
        return IterableSource(self._rows, seed)

    def __repr__(self) -> str:
        return f"the {type(self._rows).__name__}"


class _Gatherer:
    """Collects rows into chunks. With a seed, each row first waits in a window."""

    def __init__(self, size: int, seed: int | None, source: IterableSource) -> None:
        self._size = size
        self._source = source
        self._random = None if seed is None else random.Random(seed)
        self._count = 0
        self._model: dict[str, None] | None = None
        self._window: list[tuple[int, Any]] = []
        self._ready: list[tuple[int, Any]] = []

    def add(self, row: Any) -> Chunk | None:
        entry = self._count, copied(row)  # a generator may fill one dict or array again and again
        self._count += 1
        if self._random is None:
            return self._pass(entry)
        self._window.append(entry)
        return self._pass(self._draw(self._random)) if len(self._window) > WINDOW else None

    def rest(self) -> Iterator[Chunk]:
        while self._random and self._window:
            if chunk := self._pass(self._draw(self._random)):
                yield chunk
        if self._ready:
            yield self._chunk()

    def _draw(self, chance: random.Random) -> tuple[int, Any]:
        window, place = self._window, int(chance.random() * len(self._window))
        window[place], window[-1] = window[-1], window[place]
        return window.pop()

    def _pass(self, entry: tuple[int, Any]) -> Chunk | None:
        self._ready.append(entry)
        return self._chunk() if len(self._ready) == self._size else None

    def _chunk(self) -> Chunk:
        numbers, records = zip(*self._ready, strict=True)
        self._ready = []
        chunk = chunk_of(records, numbers, self._source, self._model)
        self._model = dict.fromkeys(chunk.columns)
        return chunk


def _gather(rows: Iterable[Any], gatherer: _Gatherer) -> Generator[Chunk, None, None]:
    iterator = iter(rows)
    try:
        for row in iterator:
            if chunk := gatherer.add(row):
                yield chunk
    finally:
        if isinstance(iterator, Generator):
            iterator.close()
    yield from gatherer.rest()


async def _gather_async(
    rows: AsyncIterable[Any], gatherer: _Gatherer
) -> AsyncGenerator[Chunk, None]:
    iterator = aiter(rows)
    try:
        async for row in iterator:
            if chunk := gatherer.add(row):
                yield chunk
    finally:
        if isinstance(iterator, AsyncGenerator):
            await iterator.aclose()
    for chunk in gatherer.rest():
        yield chunk
