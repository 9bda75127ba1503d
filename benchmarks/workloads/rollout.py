"""Many one-row puts, drained in batches as they arrive: the cost of a request."""

import asyncio
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from time import perf_counter

from benchmarks.checksum import digests, verify
from benchmarks.limits import RoundTrip
from benchmarks.pair import Pair, Side
from benchmarks.systems.protocols import Client, Put, SupportsWriter
from benchmarks.worker import gather
from benchmarks.workloads.protocols import Unit
from benchmarks.workloads.samples import FIELDS, RAGGED, samples

ROWS = 2048
BATCH_SIZE = 64
# A whole run takes the slowest system a quarter of a minute.
WARM_UP_ROWS = 512


@dataclass(frozen=True)
class Rollout:
    """Rows per second, from the first put until the last batch is consumed.

    If `buffered`, a system that has a writer puts through that, and any other as it always does.
    """

    tasks: int
    buffered: bool = False

    unit = Unit.ROWS_PER_SECOND

    @property
    def limit(self) -> RoundTrip:
        together = BATCH_SIZE if self.buffered else self.tasks
        return RoundTrip(rounds=ROWS // 4 // together, together=together)

    def measure(self, pair: Pair, runs: int) -> Iterator[float]:
        for seed in range(runs):
            count = ROWS if seed else WARM_UP_ROWS
            with pair.partition(f"rollout-{seed}", RAGGED) as partition:
                (started, sent), (finished, received) = gather(
                    pair.producer.start(self._produce, partition, count, seed),
                    pair.consumer.start(_drain, partition, count),
                )
            verify(sent, received)
            # The processes of one host share this clock.
            yield count / (finished - started)

    async def _produce(
        self, side: Side, partition: str, count: int, seed: int
    ) -> tuple[float, list[int]]:
        rows = samples(count, seed)
        unsent = iter(rows.values())

        async def put_one_after_another(put: Put) -> None:
            for row in unsent:
                await put(row)

        await side.wait_for_peer()
        started = perf_counter()
        async with self._open(side.client, partition) as put:
            await asyncio.gather(*(put_one_after_another(put) for _ in range(self.tasks)))
        # Returning frees the rows, which would compete with the consumer's last batch.
        await side.wait_for_peer()
        return started, list(rows)

    def _open(self, client: Client, partition: str) -> AbstractAsyncContextManager[Put]:
        if self.buffered and isinstance(client, SupportsWriter):
            return client.writer(partition)
        return nullcontext(partial(client.put, partition))


async def _drain(side: Side, partition: str, count: int) -> tuple[float, list[int]]:
    received: list[int] = []
    async with side.client.read(partition, FIELDS, BATCH_SIZE, eager=False) as batches:
        await side.wait_for_peer()
        while len(received) < count:
            received += digests(await anext(batches), FIELDS)
    finished = perf_counter()
    await side.wait_for_peer()
    return finished, received
