"""Occasional puts to a consumer that is already waiting: the latency of one row."""

import asyncio
from collections.abc import Iterator
from statistics import median
from time import perf_counter

from benchmarks.checksum import digests, verify
from benchmarks.limits import RoundTrip
from benchmarks.pair import Pair, Side
from benchmarks.worker import gather
from benchmarks.workloads.protocols import Unit
from benchmarks.workloads.samples import FIELDS, RAGGED, samples

ROWS = 50
INTERVAL_S = 0.020


class Wake:
    """The median time from the start of a put until the consumer holds its row."""

    unit = Unit.MILLISECONDS
    limit = RoundTrip(rounds=9, pause_s=INTERVAL_S)

    def measure(self, pair: Pair, runs: int) -> Iterator[float]:
        for seed in range(runs):
            with pair.partition(f"wake-{seed}", RAGGED) as partition:
                put_at, held_at = gather(
                    pair.producer.start(_produce, partition, seed),
                    pair.consumer.start(_wait, partition),
                )
            verify(put_at, held_at)
            # The processes of one host share this clock.
            yield median(held_at[row] - put_at[row] for row in put_at) * 1000


async def _produce(side: Side, partition: str, seed: int) -> dict[int, float]:
    rows = samples(ROWS, seed)
    put_at = {}
    await side.wait_for_peer()
    previous = perf_counter()
    for digest, row in rows.items():
        await asyncio.sleep(previous + INTERVAL_S - perf_counter())
        put_at[digest] = previous = perf_counter()
        await side.client.put(partition, row)
    return put_at


async def _wait(side: Side, partition: str) -> dict[int, float]:
    held_at = {}
    async with side.client.read(partition, FIELDS, 1) as batches:
        await side.wait_for_peer()
        for _ in range(ROWS):
            batch = await anext(batches)
            now = perf_counter()
            [digest] = digests(batch, FIELDS)
            held_at[digest] = now
    return held_at
