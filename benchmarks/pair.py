"""A producer process and a consumer process, both connected to one system."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.synchronize import Barrier

from benchmarks.link import Link
from benchmarks.systems.protocols import Client, Connect
from benchmarks.worker import SPAWN, Worker


@dataclass(frozen=True)
class Side:
    """The first argument of a job in the producer or the consumer: its client and their barrier."""

    client: Client
    barrier: Barrier

    async def wait_for_peer(self) -> None:
        """Wait until the other process has come this far too."""
        await asyncio.to_thread(self.barrier.wait)


@dataclass(frozen=True)
class Pair:
    producer: Worker[Side]
    consumer: Worker[Side]
    link: Link | None

    @contextmanager
    def partition(self, name: str, ragged: Sequence[str] = ()) -> Iterator[str]:
        """A partition for the length of the block. After a failure it goes with its server."""
        self.producer.call(_create, name, ragged)
        yield name
        self.producer.call(_delete, name)


@contextmanager
def start_pair(name: str, connect: Connect, link: Link | None = None) -> Iterator[Pair]:
    """Start both processes: on this host, or at either end of `link`."""
    side = partial(_side, connect, SPAWN.Barrier(2))
    with (
        Worker(f"{name} producer", side, link and link.producer.python) as producer,
        Worker(f"{name} consumer", side, link and link.consumer.python) as consumer,
    ):
        yield Pair(producer, consumer, link)


@asynccontextmanager
async def _side(connect: Connect, barrier: Barrier) -> AsyncIterator[Side]:
    async with connect() as client:
        yield Side(client, barrier)


async def _create(side: Side, partition: str, ragged: Sequence[str]) -> None:
    await side.client.create(partition, ragged)


async def _delete(side: Side, partition: str) -> None:
    await side.client.delete(partition)
