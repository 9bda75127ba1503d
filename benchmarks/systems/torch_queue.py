"""`torch.multiprocessing.Queue`, straight from the producer to the consumer.

A large tensor is copied once, into fresh shared memory that the producer then releases. The
consumer so owns a writable batch without a second copy. Small ones go through the pipe as arrays,
which is several times as fast as passing a descriptor for each.

A put waits for no answer, and a thread pickles it later, partly outside the clock.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from multiprocessing.queues import Queue
from typing import Any

import torch
import torch.multiprocessing
from tensordict import TensorDict

from benchmarks.systems.arrays import pack, unpack
from benchmarks.systems.protocols import Client, Connect

LARGE_BYTES = 100_000


class TorchQueue:
    name = "torch.multiprocessing.Queue"

    @contextmanager
    def serve(self) -> Iterator[Connect]:
        with closing(torch.multiprocessing.get_context("spawn").Queue()) as queue:
            yield partial(_connect, queue)


@asynccontextmanager
async def _connect(queue: Queue) -> AsyncIterator[Client]:
    yield _Client(queue)


@dataclass(frozen=True)
class _Client:
    """Partitions follow one another, and each is read to its end, so one queue serves all."""

    queue: Queue

    async def create(self, partition: str, ragged: Sequence[str]) -> None:
        pass

    async def put(self, partition: str, rows: TensorDict) -> None:
        self.queue.put((len(rows), pack(rows, _export)))

    def read(
        self, partition: str, fields: Sequence[str], batch_size: int, *, eager: bool = True
    ) -> aclosing[AsyncGenerator[TensorDict, None]]:
        return aclosing(self._batches(batch_size))

    async def delete(self, partition: str) -> None:
        pass

    async def _batches(self, batch_size: int) -> AsyncGenerator[TensorDict, None]:
        while True:
            # Blocking the event loop spares the peer a switch between threads.
            rows, first = self.queue.get()
            others = [self.queue.get()[1] for _ in range(rows, batch_size, rows)]
            yield unpack([first, *others], batch_size)


def _export(tensor: torch.Tensor) -> Any:
    array = tensor.numpy()
    # Sharing moves a storage. This one is new, so the caller's tensor stays the caller's.
    return torch.from_numpy(array).share_memory_() if array.nbytes >= LARGE_BYTES else array
