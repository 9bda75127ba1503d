"""Measures how long small puts and a timer are delayed while one long operation runs.

They share the operation's event loop, connection and partition, so they meet every stall in those.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import NamedTuple

import torch

import tqasync
from benchmarks.findings import Finding, rounded

MAX_DELAY_PERCENT = 25
"""The longest that a small put or a timer may wait, as a share of the operation's time."""

PARTITION = "rows"
PAUSE_S = 0.001


class Delays(NamedTuple):
    operation: float
    put: float
    tick: float


async def measure_delays(
    queue: tqasync.Queue, operation: Callable[[], Awaitable[object]]
) -> Delays:
    """Run the operation, and return its time, the longest small put and the longest timer delay."""
    row, running = {"small": torch.zeros(1, 16)}, True

    async def put() -> float:
        longest = 0.0
        while running:
            started = time.perf_counter()
            await queue.put(PARTITION, row)
            longest = max(longest, time.perf_counter() - started)
            await asyncio.sleep(PAUSE_S)
        return longest

    async def tick() -> float:
        longest = 0.0
        while running:
            started = time.perf_counter()
            await asyncio.sleep(PAUSE_S)
            longest = max(longest, time.perf_counter() - started - PAUSE_S)
        return longest

    await queue.put(PARTITION, row)  # the first brings a new field, and takes a slab
    probes = asyncio.gather(put(), tick())
    await asyncio.sleep(0)
    started = time.perf_counter()
    try:
        await operation()
        took = time.perf_counter() - started
    finally:
        running = False
    return Delays(took, *await probes)


async def summarize(what: str, runs: int, run: Callable[[], Awaitable[Delays]]) -> list[Finding]:
    """Repeat `run`, and report the median delays as percentages of the operation's time."""
    samples = [await run() for _ in range(runs)]
    took = median(sample.operation for sample in samples)

    def finding(who: str, delays: list[float]) -> Finding:
        share = median(
            100 * delay / sample.operation for delay, sample in zip(delays, samples, strict=True)
        )
        detail = f"{rounded(1000 * median(delays))} ms of {rounded(1000 * took)} ms"
        return Finding(f"{what}: {who}", share, "%", detail, at_most=MAX_DELAY_PERCENT)

    return [
        finding("longest small put", [sample.put for sample in samples]),
        finding("longest slip of a ticker", [sample.tick for sample in samples]),
    ]


async def fill(queue: tqasync.Queue, rows: int, *, keyed: bool) -> None:
    """Put rows, and have a task's sampler hold them. `keyed` rows have a key and a tag each."""
    for part in torch.arange(rows).split(10_000):
        numbers = part.tolist()
        keys = [f"row {number}" for number in numbers] if keyed else None
        tags = [{"number": number} for number in numbers] if keyed else None
        await queue.put(PARTITION, {"number": part}, keys=keys, tags=tags)
    async with queue.stream(
        PARTITION, task="train", fields=["number"], batch_size=1, max_steps=1
    ) as stream:
        async for _ in stream:
            pass
