"""References for `dense`: its bytes through a store and back, with no queue in between."""

import shutil
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import numpy as np
import torch
from redis.asyncio import Redis
from tensordict import TensorDict

from benchmarks.systems.protocols import Client
from benchmarks.workloads.bulk import WIDTH

VALUE_BYTES = 1 << 20
PIPELINE = 8


class _Bare:
    """Stores each field whole, and reads it into fresh memory."""

    async def create(self, partition: str, ragged: Sequence[str]) -> None:
        pass

    async def put(self, partition: str, rows: TensorDict) -> None:
        for field, column in rows.items():
            await self._store(partition, field, column.numpy().data.cast("B"))

    @asynccontextmanager
    async def read(
        self, partition: str, fields: Sequence[str], batch_size: int, *, eager: bool = True
    ) -> AsyncIterator[AsyncIterator[TensorDict]]:
        async def batches() -> AsyncIterator[TensorDict]:
            arrays = {field: np.empty((batch_size, WIDTH), np.float32) for field in fields}
            for field, array in arrays.items():
                await self._load(partition, field, array.data.cast("B"))
            yield TensorDict({k: torch.from_numpy(v) for k, v in arrays.items()}, [batch_size])

        yield batches()

    async def _store(self, partition: str, field: str, data: memoryview) -> None:
        raise NotImplementedError

    async def _load(self, partition: str, field: str, into: memoryview) -> None:
        raise NotImplementedError


class _BareRedis(_Bare):
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    async def _store(self, partition: str, field: str, data: memoryview) -> None:
        for offsets in _pipelines(len(data)):
            pipeline = self._redis.pipeline(transaction=False)
            for at in offsets:
                pipeline.set(f"{partition}:{field}:{at}", data[at : at + VALUE_BYTES])
            await pipeline.execute()

    async def _load(self, partition: str, field: str, into: memoryview) -> None:
        for offsets in _pipelines(len(into)):
            pipeline = self._redis.pipeline(transaction=False)
            for at in offsets:
                pipeline.get(f"{partition}:{field}:{at}")
            for at, value in zip(offsets, await pipeline.execute(), strict=True):
                into[at : at + VALUE_BYTES] = value

    async def delete(self, partition: str) -> None:
        await self._redis.unlink(*await self._redis.keys(f"{partition}:*"))


def _pipelines(size: int) -> Iterator[range]:
    offsets = range(0, size, VALUE_BYTES)
    return (offsets[first : first + PIPELINE] for first in range(0, len(offsets), PIPELINE))


class _PlainFiles(_Bare):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    async def create(self, partition: str, ragged: Sequence[str]) -> None:
        (self._folder / partition).mkdir()

    async def _store(self, partition: str, field: str, data: memoryview) -> None:
        (self._folder / partition / field).write_bytes(data)

    async def _load(self, partition: str, field: str, into: memoryview) -> None:
        with (self._folder / partition / field).open("rb") as file:
            file.readinto(into)

    async def delete(self, partition: str) -> None:
        shutil.rmtree(self._folder / partition)


@asynccontextmanager
async def bare_redis(url: str) -> AsyncIterator[Client]:
    async with Redis.from_url(url) as redis:
        yield _BareRedis(redis)


@asynccontextmanager
async def plain_files(folder: Path) -> AsyncIterator[Client]:
    yield _PlainFiles(folder)
