"""Ray's object store: one `ray.put` of NumPy arrays, whose reference an actor passes on.

Its `get` gives read-only views, so a batch that can be written to takes a copy.
"""

import warnings
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from benchmarks.ray_cluster import ClusterAddress, Mailbox
from benchmarks.systems.arrays import pack, unpack
from benchmarks.systems.protocols import Client, Connect
from benchmarks.worker import Worker

OWNED, READ_ONLY = "Ray object store", "Ray read-only get"


@dataclass(frozen=True)
class RayStore:
    host: Worker[ClusterAddress]
    owned: bool

    @property
    def name(self) -> str:
        return OWNED if self.owned else READ_ONLY

    @contextmanager
    def serve(self) -> Iterator[Connect]:
        yield partial(_connect, self.host.call(_start_mailbox), self.owned)


async def _start_mailbox(cluster: ClusterAddress) -> ClusterAddress:
    import ray

    options = {"name": "mailbox", "get_if_exists": True, "lifetime": "detached", "num_cpus": 0}
    ray.remote(Mailbox).options(**options).remote()
    return cluster


@asynccontextmanager
async def _connect(cluster: ClusterAddress, owned: bool) -> AsyncIterator[Client]:
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    with cluster.join():
        import ray

        yield _Client(ray, ray.get_actor("mailbox"), owned)


@dataclass(frozen=True)
class _Client:
    """Partitions follow one another, and each is read to its end, so one mailbox serves all."""

    ray: Any
    mailbox: Any
    owned: bool

    async def create(self, partition: str, ragged: Sequence[str]) -> None:
        pass

    async def put(self, partition: str, rows: TensorDict) -> None:
        # Within a list, a reference reaches the actor as it is, and is not fetched there.
        await self.mailbox.send.remote([self.ray.put(pack(rows))])

    def read(
        self, partition: str, fields: Sequence[str], batch_size: int, *, eager: bool = True
    ) -> aclosing[AsyncGenerator[TensorDict, None]]:
        return aclosing(self._batches(batch_size))

    async def delete(self, partition: str) -> None:
        """Ray frees an object when the last reference to it goes."""

    async def _batches(self, batch_size: int) -> AsyncGenerator[TensorDict, None]:
        while True:
            messages = self.ray.get(await self.mailbox.take.remote())
            yield unpack(messages, batch_size, _copied if self.owned else torch.from_numpy)


def _copied(array: np.ndarray) -> torch.Tensor:
    # Unlike `clone` this gets huge pages, and unlike NumPy's `copy` it uses every core.
    return torch.from_numpy(np.empty_like(array)).copy_(torch.from_numpy(array))
