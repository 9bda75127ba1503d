"""Small batches from a very long queue: whether a batch costs more when more rows wait."""

from collections.abc import Iterator
from time import perf_counter

import torch
from tensordict import TensorDict

from benchmarks.checksum import digests, verify
from benchmarks.limits import RoundTrip
from benchmarks.pair import Pair, Side
from benchmarks.workloads.protocols import Unit

WAITING = 1_000_000
BATCH_SIZE = 64
ROWS_PER_PUT = 100_000
FIELDS = ("serial",)

# A run ends at whichever comes first. Timing a single batch would measure only the prefetch.
MAX_BATCHES = 256
MAX_SECONDS = 1.0


class Backlog:
    """The mean time for a batch, in a stream that has already delivered its first."""

    unit = Unit.MILLISECONDS
    limit = RoundTrip()

    def measure(self, pair: Pair, runs: int) -> Iterator[float]:
        # The rows that the runs may take come on top, so that a million are always waiting.
        total = WAITING + runs * (1 + MAX_BATCHES) * BATCH_SIZE
        with pair.partition("backlog") as partition:
            pair.producer.call(fill, partition, total)
            waiting = set(digests(_rows(0, total), FIELDS))
            for _ in range(runs):
                seconds, received = pair.consumer.call(_take, partition)
                # Any waiting rows will do, once each: the order is the system's choice.
                verify(waiting.intersection(received), received)
                waiting.difference_update(received)
                yield seconds * 1000


async def fill(side: Side, partition: str, rows: int) -> None:
    """Put this many rows in bulk, each holding only its serial number."""
    for start in range(0, rows, ROWS_PER_PUT):
        await side.client.put(partition, _rows(start, min(start + ROWS_PER_PUT, rows)))


async def _take(side: Side, partition: str) -> tuple[float, list[int]]:
    async with side.client.read(partition, FIELDS, BATCH_SIZE) as batches:
        received = digests(await anext(batches), FIELDS)
        count, seconds = 0, 0.0
        started = perf_counter()
        while count < MAX_BATCHES and seconds < MAX_SECONDS:
            received += digests(await anext(batches), FIELDS)
            count, seconds = count + 1, perf_counter() - started
    return seconds / count, received


def _rows(start: int, end: int) -> TensorDict:
    return TensorDict({"serial": torch.arange(start, end)}, batch_size=[end - start])
