"""TransferQueue with its default SimpleStorage, in polling mode, through its fastest calls.

Those are the low-level asynchronous ones: the keyed and the blocking calls are layers over them.
Reading only marks rows as consumed. Freeing them is left until the clock has stopped.

The package is imported late, because it reads its settings on import, as Ray does.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from tensordict import TensorDict

from benchmarks.ray_cluster import ClusterAddress
from benchmarks.systems.protocols import Client, Connect
from benchmarks.worker import Worker

if TYPE_CHECKING:
    from transfer_queue import TransferQueueClient  # type: ignore[import-untyped]

TASK = "train"

# Every poll takes controller time from the producer. Of 0, 10, 50 and 200 ms, this pause gives the
# peer its best rollout throughput.
POLL_PAUSE_S = 0.05


@dataclass(frozen=True)
class TransferQueue:
    host: Worker[ClusterAddress]

    name = "TransferQueue"

    @contextmanager
    def serve(self) -> Iterator[Connect]:
        yield partial(_connect, self.host.call(_start_actors))


async def _start_actors(cluster: ClusterAddress) -> ClusterAddress:
    import transfer_queue
    from omegaconf import OmegaConf

    transfer_queue.init(OmegaConf.create({"controller": {"polling_mode": True}}))
    return cluster


@asynccontextmanager
async def _connect(cluster: ClusterAddress) -> AsyncIterator[Client]:
    with cluster.join():
        import transfer_queue

        transfer_queue.init()
        client = transfer_queue.get_client()
        try:
            yield _Client(client)
        finally:
            client.close()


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
