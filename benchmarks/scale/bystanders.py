"""Measures how long others wait while one long operation runs.

They share its event loop, its connection and its partition, so all that it holds up is theirs too.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from statistics import median
from typing import NamedTuple

import torch

import tqasync
from benchmarks.findings import Finding, rounded

MOST_SHARE = 25
"""Of the operation's time, in percent."""

PARTITION = "rows"
PAUSE_S = 0.001


class Delays(NamedTuple):
    operation: float
    put: float
    tick: float


async def beside(queue: tqasync.Queue, operation: Callable[[], Awaitable[object]]) -> Delays:
    """The operation's time, the longest small put, and the ticker's longest slip."""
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
    bystanders = asyncio.gather(put(), tick())
    await asyncio.sleep(0)
    started = time.perf_counter()
    try:
        await operation()
        took = time.perf_counter() - started
    finally:
        running = False
    return Delays(took, *await bystanders)


async def judge(what: str, runs: int, run: Callable[[], Awaitable[Delays]]) -> list[Finding]:
    every = [await run() for _ in range(runs)]
    took = median(it.operation for it in every)

    def finding(who: str, delays: list[float]) -> Finding:
        share = median(100 * delay / it.operation for delay, it in zip(delays, every, strict=True))
        detail = f"{rounded(1000 * median(delays))} ms of {rounded(1000 * took)} ms"
        return Finding(f"{what}: {who}", share, "%", detail, at_most=MOST_SHARE)

    return [
        finding("longest small put", [it.put for it in every]),
        finding("longest slip of a ticker", [it.tick for it in every]),
    ]


async def fill(queue: tqasync.Queue, rows: int, *, keyed: bool) -> None:
    """Rows that a task's sampler holds. `keyed` ones have a key and a tag each."""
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
