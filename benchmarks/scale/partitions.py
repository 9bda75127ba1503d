"""1,000 partitions, each with a producer and a consumer at work."""

import asyncio

import torch

import tqasync
from benchmarks.controller import Controller
from benchmarks.findings import Finding
from benchmarks.scale.growth import Meter, compare, expect, served

PARTITIONS = 1000
PUTS = 4
BATCH, WIDTH = 8, 64
PUT_BYTES = BATCH * WIDTH * 8
REPORTS = 2


async def measure(size: float, runs: int) -> list[Finding]:
    return await compare(_run, PARTITIONS * size, "partitions", runs)


async def _run(meter: Meter, count: int, rounds: int) -> None:
    names, puts = [f"p{number}" for number in range(count)], PUTS * rounds
    async with served() as (controller, queue):
        await _flow(meter, "a put and its step", controller, queue, names, puts)
        with meter.over(controller, "a partition's status", REPORTS * rounds * count):
            for _ in range(REPORTS * rounds):
                status = await queue.status()
        done = {name: it.tasks["train"].done for name, it in status.partitions.items()}
        expect("the rows that are done", done, dict.fromkeys(names, puts * BATCH))
    # There is room for a tenth of the producers, so the others wait.
    async with served("--capacity", str(-(-count // 10) * PUT_BYTES)) as (controller, queue):
        await _flow(meter, "the same in a full queue", controller, queue, names, puts)


async def _flow(
    meter: Meter,
    what: str,
    controller: Controller,
    queue: tqasync.Queue,
    names: list[str],
    puts: int,
) -> None:
    async def produce(number: int, name: str) -> None:
        for put in range(puts):
            await queue.put(name, {"values": torch.full((BATCH, WIDTH), number * puts + put)})
        await queue.seal(name)

    async def consume(number: int, name: str) -> None:
        async with queue.stream(name, task="train", fields=["values"], batch_size=BATCH) as stream:
            sums = [int(batch["values"].sum()) async for batch, _ in stream]
        expect(name, sums, [(number * puts + put) * BATCH * WIDTH for put in range(puts)])

    await asyncio.gather(*(queue.declare(name, tasks=["train"]) for name in names))
    with meter.over(controller, what, len(names) * puts):
        await asyncio.gather(*(work(*it) for it in enumerate(names) for work in (consume, produce)))
