"""Small puts beside a checkpoint of many rows, and of many bytes."""

from collections.abc import Awaitable, Callable
from functools import partial
from tempfile import TemporaryDirectory

import torch

import tqasync
from benchmarks.findings import Finding
from benchmarks.scale.growth import expect, served
from benchmarks.scale.interference import PARTITION, Delays, fill, measure_delays, summarize

ROWS = 1_000_000
MEGABYTES = 512


async def measure(size: float, runs: int) -> list[Finding]:
    rows, megabytes = round(ROWS * size), max(round(MEGABYTES * size), 1)
    contents = {
        f"{rows:,} rows": partial(fill, rows=rows, keyed=False),
        f"{rows:,} rows with keys and tags": partial(fill, rows=rows, keyed=True),
        f"{megabytes} MB": partial(_fill_with_bytes, megabytes=megabytes),
    }
    findings = []
    for what, load in contents.items():
        findings += await summarize(f"a checkpoint of {what}", runs, partial(_run, load))
    return findings


async def _fill_with_bytes(queue: tqasync.Queue, megabytes: int) -> None:
    await queue.put(PARTITION, {"number": torch.arange(megabytes << 17).view(megabytes, -1)})


async def _run(load: Callable[[tqasync.Queue], Awaitable[None]]) -> Delays:
    with TemporaryDirectory() as folder:
        async with served("--capacity", "2GB") as (_, queue):
            await load(queue)
            before = await _sample(queue)
            delays = await measure_delays(queue, partial(queue.checkpoint, folder))
            await queue.delete(PARTITION)
            await queue.restore(folder)
            expect("what was restored", await _sample(queue), before)
    return delays


async def _sample(queue: tqasync.Queue) -> object:
    """How many rows there are, and the first few."""
    rows = (await queue.status()).partitions[PARTITION].fields["number"].rows
    meta = await queue.find(PARTITION, fields=["number"], limit=8)
    return rows, meta.keys, meta.tags, int((await queue.get(meta))["number"].sum())
