"""Many one-row puts, drained in batches as they arrive: the cost of a request."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from time import perf_counter

from benchmarks.checksum import digests, verify
from benchmarks.limits import RoundTrip
from benchmarks.pair import Pair, Side
from benchmarks.worker import gather
from benchmarks.workloads.protocols import Unit
from benchmarks.workloads.samples import FIELDS, RAGGED, samples

ROWS = 2048
BATCH_SIZE = 64
# A whole run takes the slowest system a quarter of a minute.
WARM_UP_ROWS = 512


@dataclass(frozen=True)
class Rollout:
    """Rows per second, from the first put until the last batch is consumed."""

    tasks: int

    unit = Unit.ROWS_PER_SECOND

    @property
    def limit(self) -> RoundTrip:
        return RoundTrip(rounds=ROWS // 4 // self.tasks, together=self.tasks)

    def measure(self, pair: Pair, runs: int) -> Iterator[float]:
        for seed in range(runs):
            count = ROWS if seed else WARM_UP_ROWS
            with pair.partition(f"rollout-{seed}", RAGGED) as partition:
                (started, sent), (finished, received) = gather(
                    pair.producer.start(_produce, partition, count, seed, self.tasks),
                    pair.consumer.start(_drain, partition, count),
                )
            verify(sent, received)
            # The processes of one host share this clock.
            yield count / (finished - started)


async def _produce(
    side: Side, partition: str, count: int, seed: int, tasks: int
) -> tuple[float, list[int]]:
    rows = samples(count, seed)
    unsent = iter(rows.values())

    async def put_one_after_another() -> None:
        for row in unsent:
            await side.client.put(partition, row)

    await side.wait_for_peer()
    started = perf_counter()
    await asyncio.gather(*(put_one_after_another() for _ in range(tasks)))
    # Returning frees the rows, which would compete with the consumer's last batch.
    await side.wait_for_peer()
    return started, list(rows)


async def _drain(side: Side, partition: str, count: int) -> tuple[float, list[int]]:
    received: list[int] = []
    async with side.client.read(partition, FIELDS, BATCH_SIZE, eager=False) as batches:
        await side.wait_for_peer()
        while len(received) < count:
            received += digests(await anext(batches), FIELDS)
    finished = perf_counter()
    await side.wait_for_peer()
    return finished, received
