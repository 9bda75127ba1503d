"""A queue written by hand on Redis Streams, with a consumer group and acks.

A row is one entry, which holds each field's bytes. The server has no persistence. The queue has no
ranks, no fields that come later and no bound on memory, and its code knows the fields' types.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from redis.asyncio import Redis
from tensordict import TensorDict

from benchmarks.redis_server import redis_server
from benchmarks.systems.protocols import Client, Connect

GROUP, CONSUMER = "train", "trainer"

# These have one value for each of a row's tokens, and the others one for the row.
PER_TOKEN = {"ids": torch.int64, "logprobs": torch.float32, "mask": torch.bool}
DTYPES = PER_TOKEN | {"reward": torch.float32, "serial": torch.int64}

# ARGV holds the number of names and values in one entry, and then those of every entry.
ADD_ENTRIES = """
for first = 2, #ARGV, ARGV[1] do
    redis.call('XADD', KEYS[1], '*', unpack(ARGV, first, first + ARGV[1] - 1))
end
"""


class RedisStreams:
    name = "Redis Streams"

    @contextmanager
    def serve(self) -> Iterator[Connect]:
        with redis_server() as server:
            yield partial(_connect, server.url)


@asynccontextmanager
async def _connect(url: str) -> AsyncIterator[Client]:
    # A timeout would end a blocking read, and costs a task for every command.
    async with Redis.from_url(url, socket_timeout=None) as redis:
        yield _Client(redis)


@dataclass(frozen=True)
class _Client:
    redis: Any

    async def create(self, partition: str, ragged: Sequence[str]) -> None:
        await self.redis.xgroup_create(partition, GROUP, mkstream=True)

    async def put(self, partition: str, rows: TensorDict) -> None:
        columns = {field: column.numpy() for field, column in rows.items()}
        if len(rows) == 1:
            await self.redis.xadd(partition, {k: v.tobytes() for k, v in columns.items()})
            return
        cells = ((k, v[row].tobytes()) for row in range(len(rows)) for k, v in columns.items())
        words = (word for cell in cells for word in cell)
        await self.redis.eval(ADD_ENTRIES, 1, partition, 2 * len(columns), *words)

    def read(
        self, partition: str, fields: Sequence[str], batch_size: int, *, eager: bool = True
    ) -> aclosing[AsyncGenerator[TensorDict, None]]:
        return aclosing(self._batches(partition, fields, batch_size))

    async def delete(self, partition: str) -> None:
        await self.redis.delete(partition)

    async def _batches(
        self, partition: str, fields: Sequence[str], batch_size: int
    ) -> AsyncGenerator[TensorDict, None]:
        while True:
            entries: dict[bytes, dict[bytes, bytes]] = {}
            while lacking := batch_size - len(entries):
                [(_, arrived)] = await self.redis.xreadgroup(
                    GROUP, CONSUMER, {partition: ">"}, count=lacking, block=0
                )
                entries.update(arrived)
            try:
                yield _batch(list(entries.values()), fields)
            finally:
                pipeline = self.redis.pipeline(transaction=False)
                await pipeline.xack(partition, GROUP, *entries).xdel(partition, *entries).execute()


def _batch(rows: list[dict[bytes, bytes]], fields: Sequence[str]) -> TensorDict:
    columns, offsets = {}, None
    for field in fields:
        key, dtype = field.encode(), DTYPES[field]
        cells = [row[key] for row in rows]
        column = torch.frombuffer(bytearray().join(cells), dtype=dtype)
        if field in PER_TOKEN:
            if offsets is None:
                offsets = torch.from_numpy(np.cumsum([0, *map(len, cells)]) // dtype.itemsize)
            column = torch.nested.nested_tensor_from_jagged(column, offsets)
        columns[field] = column
    return TensorDict(columns, [len(rows)])
