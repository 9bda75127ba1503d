"""Which parts of the load share a process."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import torch

import tqasync
from benchmarks.soak import pipeline, visits
from benchmarks.soak.pacing import PATIENCE_S, Tally


@asynccontextmanager
async def connect(address: str) -> AsyncIterator[tqasync.Queue]:
    torch.set_num_threads(1)  # its idle threads spin
    async with tqasync.connect(address, connect_timeout=PATIENCE_S) as tq:
        yield tq


async def produce(tq: tqasync.Queue, until: float, prompts: pipeline.Prompts) -> list[Tally]:
    _, *sent = await asyncio.gather(
        pipeline.feed(tq, prompts, until),
        pipeline.roll_out(tq, until),
        pipeline.put_large(tq, until),
    )
    return sent


async def stage(tq: tqasync.Queue) -> tuple[Tally, Tally]:
    return await asyncio.gather(pipeline.score(tq), pipeline.view(tq))


async def come_and_go(tq: tqasync.Queue, until: float, checkpoint: Path) -> int:
    count, *_ = await asyncio.gather(
        visits.visit(tq.address, until), visits.watch(tq, until), visits.save(tq, until, checkpoint)
    )
    return count
