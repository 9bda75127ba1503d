"""10,000,000 rows that wait for their consumer."""

import torch

import tqasync
from benchmarks.findings import Finding
from benchmarks.scale.growth import Meter, compare, expect, private_bytes, served

ROWS = 10_000_000
ROWS_PER_PUT = 10_000
SMALL_BATCH, SMALL_STEPS = 64, 500
LARGE_BATCH = 10_000


async def measure(size: float, runs: int) -> list[Finding]:
    return await compare(_run, ROWS * size, "waiting rows", runs)


async def _run(meter: Meter, rows: int, _rounds: int) -> None:
    numbers, steps = torch.arange(rows), min(SMALL_STEPS, rows // SMALL_BATCH // 2)
    async with served() as (controller, queue):
        empty = private_bytes(controller)
        await queue.declare("rows", tasks=["train"])
        with meter.measure(controller, "a row is put", rows):
            for part in numbers.split(ROWS_PER_PUT):
                await queue.put("rows", {"number": part})
        await queue.seal("rows")

        with meter.measure(controller, "a task first sees a row", rows):
            seen = await _read(queue, SMALL_BATCH, 1)
        meter.note("a row, controller's memory", (private_bytes(controller) - empty) / rows, "B")
        with meter.measure(controller, f"a step of {SMALL_BATCH}", steps):
            seen += await _read(queue, SMALL_BATCH, steps)
        with meter.measure(controller, "a row is read and freed", rows - SMALL_BATCH * len(seen)):
            seen += await _read(queue, LARGE_BATCH, None)
        expect("that the rows came in order", torch.equal(torch.cat(seen), numbers), True)


async def _read(queue: tqasync.Queue, size: int, steps: int | None) -> list[torch.Tensor]:
    async with queue.stream(
        "rows", task="train", fields=["number"], batch_size=size, max_steps=steps
    ) as stream:
        return [batch["number"] async for batch, _ in stream]
