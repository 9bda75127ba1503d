"""tqasync with its defaults: leases, automatic acks and the token are on."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from urllib.parse import urlsplit

from tensordict import TensorDict

import tqasync
from benchmarks.controller import serve, unit
from benchmarks.link import Link
from benchmarks.redis_server import redis_server
from benchmarks.systems.protocols import Client, Connect, Put

TASK = "train"
BETWEEN_HOSTS = "tqasync between hosts"


@dataclass(frozen=True)
class Tqasync:
    storage: str
    shared_memory: bool = True
    copy: bool = True

    @property
    def name(self) -> str:
        # The rest of the URL may hold a password.
        scheme = urlsplit(self.storage).scheme or "file"
        if scheme != "memory":
            return f"tqasync on {scheme}"
        if not self.copy:
            return "tqasync copy=False"
        return "tqasync" if self.shared_memory else BETWEEN_HOSTS

    @contextmanager
    def serve(self) -> Iterator[Connect]:
        flags = [] if self.shared_memory else ["--no-shared-memory"]
        with serve("--storage", self.storage, *flags) as controller:
            yield partial(
                connect, controller.address, shared_memory=self.shared_memory, copy=self.copy
            )


@dataclass(frozen=True)
class TqasyncOnLink:
    """tqasync with its controller on the consumer's host, and a unit on the producer's."""

    link: Link

    name = "tqasync between namespaces"

    @contextmanager
    def serve(self) -> Iterator[Connect]:
        head = self.link.consumer
        with (
            serve("--host", head.ip, python=head.python) as controller,
            unit(controller, self.link.producer.python),
        ):
            yield partial(connect, controller.address)


class TqasyncOnRedis:
    """tqasync with its blobs in a redis-server that it starts."""

    name = "tqasync on redis"

    @contextmanager
    def serve(self) -> Iterator[Connect]:
        with redis_server() as server, Tqasync(server.url).serve() as connect:
            yield connect


@asynccontextmanager
async def connect(
    address: str, *, shared_memory: bool = True, copy: bool = True
) -> AsyncIterator[Client]:
    async with tqasync.connect(address, shared_memory=shared_memory) as queue:
        yield _Client(queue, copy)


@dataclass(frozen=True)
class _Client:
    queue: tqasync.Queue
    copy: bool

    async def create(self, partition: str, ragged: Sequence[str]) -> None:
        await self.queue.declare(partition, tasks=[TASK], ragged=list(ragged))

    async def put(self, partition: str, rows: TensorDict) -> None:
        await self.queue.put(partition, rows)

    @asynccontextmanager
    async def writer(self, partition: str) -> AsyncIterator[Put]:
        async with self.queue.writer(partition) as writer:
            yield writer.put

    @asynccontextmanager
    async def read(
        self, partition: str, fields: Sequence[str], batch_size: int, *, eager: bool = True
    ) -> AsyncIterator[AsyncIterator[TensorDict]]:
        stream = self.queue.stream(
            partition, task=TASK, fields=list(fields), batch_size=batch_size, copy=self.copy
        )
        async with stream, aclosing(batch async for batch, _ in stream) as batches:
            yield batches

    async def delete(self, partition: str) -> None:
        await self.queue.delete(partition)
