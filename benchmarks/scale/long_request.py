"""Small puts beside one request that names 1,000,000 rows."""

from functools import partial

import torch

from benchmarks.findings import Finding
from benchmarks.scale.growth import expect, served
from benchmarks.scale.interference import PARTITION, Delays, fill, measure_delays, summarize

ROWS = 1_000_000


async def measure(size: float, runs: int) -> list[Finding]:
    rows = round(ROWS * size)
    return [
        *await summarize(f"one put of {rows:,} rows", runs, partial(_put, rows)),
        *await summarize(f"a clear of {rows:,} rows by their meta", runs, partial(_clear, rows)),
    ]


async def _put(rows: int) -> Delays:
    numbers, metas = torch.arange(rows), []

    async def put() -> None:
        metas.append(await queue.put(PARTITION, {"number": numbers}))

    async with served() as (_, queue):
        delays = await measure_delays(queue, put)
        expect("the last row", (await queue.get(metas[0][-1]))["number"].tolist(), [rows - 1])
    return delays


async def _clear(rows: int) -> Delays:
    async with served() as (_, queue):
        await fill(queue, rows, keyed=False)
        delays = await measure_delays(queue, partial(queue.clear, await queue.find(PARTITION)))
        expect("the rows left", len(await queue.find(PARTITION, fields=["number"])), 0)
    return delays
