"""TransferQueue with its default SimpleStorage, in polling mode, through its fastest calls.

Those are the low-level asynchronous ones: the keyed and the blocking calls are layers over them.
Reading only marks rows as consumed. Freeing them is left until the clock has stopped.

Ray and the peer are imported late, because both read their settings on import.
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from logging import ERROR
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

import psutil
from tensordict import TensorDict

from benchmarks.contenders.protocols import Client, Connect
from benchmarks.offline_ray import keep_ray_offline
from benchmarks.worker import Worker

if TYPE_CHECKING:
    from transfer_queue import TransferQueueClient  # type: ignore[import-untyped]

TASK = "train"

# Every poll takes controller time from the producer. Of 0, 10, 50 and 200 ms, this pause gives the
# peer its best rollout throughput.
POLL_PAUSE_S = 0.05


class TransferQueue:
    name = "TransferQueue"

    @contextmanager
    def serve(self) -> Iterator[Connect]:
        with (
            TemporaryDirectory() as home,
            Worker("TransferQueue host", partial(_host, Path(home))) as host,
        ):
            yield host.call(_directions)


@asynccontextmanager
async def _host(home: Path) -> AsyncIterator[Connect]:
    """Own Ray and the peer's actors, so that neither the producer nor the consumer has to."""
    _configure(home)
    import ray
    import transfer_queue
    from omegaconf import OmegaConf

    with ray.init("local", num_cpus=8, include_dashboard=False, logging_level=ERROR) as cluster:
        transfer_queue.init(OmegaConf.create({"controller": {"polling_mode": True}}))
        yield partial(_connect, home, cluster.address_info["address"])


async def _directions(connect: Connect) -> Connect:
    return connect


@asynccontextmanager
async def _connect(home: Path, address: str) -> AsyncIterator[Client]:
    _configure(home)
    import ray
    import transfer_queue

    with ray.init(address, logging_level=ERROR, log_to_driver=False):
        transfer_queue.init()
        client = transfer_queue.get_client()
        try:
            yield _Client(client)
        finally:
            client.close()


def _configure(home: Path) -> None:
    keep_ray_offline(home)
    # The peer lowers its default of 8 to this by itself, but pays for a warning on every call.
    os.environ["TQ_NUM_THREADS"] = str(min(8, psutil.cpu_count(logical=False) or 1))


@dataclass(frozen=True)
class _Client:
    client: TransferQueueClient

    async def create(self, partition: str, ragged: Sequence[str]) -> None:
        """Partitions appear on first use, and have no schema."""

    async def put(self, partition: str, rows: TensorDict) -> None:
        await self.client.async_put(rows, partition_id=partition)

    def read(
        self, partition: str, fields: Sequence[str], batch_size: int, *, eager: bool = True
    ) -> aclosing[AsyncGenerator[TensorDict, None]]:
        return aclosing(self._poll(partition, list(fields), batch_size, eager))

    async def delete(self, partition: str) -> None:
        await self.client.async_clear_partition(partition)

    async def _poll(
        self, partition: str, fields: list[str], batch_size: int, eager: bool
    ) -> AsyncGenerator[TensorDict, None]:
        while True:
            meta = await self.client.async_get_meta(fields, batch_size, partition, task_name=TASK)
            if meta.size:
                yield await self.client.async_get_data(meta)
            elif not eager:
                await asyncio.sleep(POLL_PAUSE_S)
