"""Time the parts of `dense`, to show where reading views gains and loses.

The parts are the put, the wait until the consumer holds the batch, and its first pass over the
bytes. The systems' runs are interleaved, and a figure is the median after a warm-up.
"""

import argparse
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from time import perf_counter

from benchmarks.checksum import digests, verify
from benchmarks.findings import Finding, report
from benchmarks.pair import Pair, Side, start_pair
from benchmarks.systems import SYSTEMS, Resources
from benchmarks.workloads.bulk import DENSE, ROWS

COMPARED = ("ray-read-only", "tqasync", "tqasync-views")
PARTS = ("put", "until the batch is held", "hashing it")


async def _read(side: Side, partition: str) -> tuple[float, float, list[int]]:
    """The seconds until the batch is held, those of hashing it, and its digests."""
    fields = DENSE.fields("dense")
    started = perf_counter()
    async with side.client.read(partition, fields, ROWS) as batches:
        batch = await anext(batches)
        held = perf_counter()
        received = digests(batch, fields)
        return held - started, perf_counter() - held, received


def _time_parts(pair: Pair, seed: int) -> tuple[float, float, float]:
    with pair.partition(f"dense-{seed}") as partition:
        put_seconds, sent = pair.producer.call(DENSE.put, partition, seed)
        wait_seconds, hash_seconds, received = pair.consumer.call(_read, partition)
    verify(sent, received)
    return put_seconds, wait_seconds, hash_seconds


def measure(runs: int) -> Iterator[Finding]:
    with ExitStack() as stack:
        resources, pairs = Resources(stack, "memory://", None), {}
        for choice in COMPARED:
            system = SYSTEMS[choice].build(resources)
            connect = stack.enter_context(system.serve())
            pairs[system.name] = stack.enter_context(start_pair(system.name, connect))
        _, *timed = [
            {name: _time_parts(pair, seed) for name, pair in pairs.items()}
            for seed in range(1 + runs)
        ]
    for name in pairs:
        for index, part in enumerate(PARTS):
            yield Finding(f"{name}: {part}", 1000 * median(run[name][index] for run in timed), "ms")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.views", description=__doc__)
    parser.add_argument("--runs", type=int, default=9, help="runs after the warm-up (default: 9)")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    return report(list(measure(options.runs)), check=False)


if __name__ == "__main__":
    sys.exit(main())
