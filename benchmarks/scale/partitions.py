"""1,000 partitions, each with a producer and a consumer at work."""

import asyncio

import torch

import tqasync
from benchmarks.findings import Finding
from benchmarks.scale.growth import Meter, compare, expect, served

PARTITIONS = 1000
PUTS, REPORTS = 4, 4
BATCH, WIDTH = 8, 64
PUT_BYTES = BATCH * WIDTH * 8


async def measure(size: float, runs: int) -> list[Finding]:
    return await compare(_run, PARTITIONS * size, "partitions", runs)


async def _run(meter: Meter, count: int, rounds: int) -> None:
    names = [f"p{number}" for number in range(count)]
    # A full queue has room for a tenth of the producers, and the others wait.
    for state, room in (("", count * PUTS), (" in a full queue", -(-count // 10))):
        async with served("--capacity", str(room * PUT_BYTES)) as (controller, queue):
            for _ in range(rounds):
                await asyncio.gather(*(queue.declare(name, tasks=["train"]) for name in names))
                with meter.measure(controller, f"a put and its step{state}", count * PUTS):
                    await _flow(queue, names)
                with meter.measure(controller, "a partition's status", count * REPORTS):
                    for _ in range(REPORTS):
                        status = await queue.status()
                done = {name: part.tasks["train"].done for name, part in status.partitions.items()}
                expect("the rows that are done", done, dict.fromkeys(names, PUTS * BATCH))
                await asyncio.gather(*map(queue.delete, names))


async def _flow(queue: tqasync.Queue, names: list[str]) -> None:
    async def produce(number: int, name: str) -> None:
        for put in range(PUTS):
            await queue.put(name, {"values": torch.full((BATCH, WIDTH), number * PUTS + put)})
        await queue.seal(name)

    async def consume(number: int, name: str) -> None:
        async with queue.stream(name, task="train", fields=["values"], batch_size=BATCH) as stream:
            sums = [int(batch["values"].sum()) async for batch, _ in stream]
        expect(name, sums, [(number * PUTS + put) * BATCH * WIDTH for put in range(PUTS)])

    await asyncio.gather(*(run(*pair) for pair in enumerate(names) for run in (consume, produce)))
