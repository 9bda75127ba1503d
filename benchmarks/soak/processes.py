"""The entry points of the soak's processes, each of which runs several parts of the load."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import torch

import tqasync
from benchmarks.soak import pipeline, repeated, short_lived
from benchmarks.soak.pacing import TIMEOUT_S, Tally


@asynccontextmanager
async def connect(address: str) -> AsyncIterator[tqasync.Queue]:
    torch.set_num_threads(1)  # its idle threads spin
    async with tqasync.connect(address, connect_timeout=TIMEOUT_S) as tq:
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


async def repeat(tq: tqasync.Queue, until: float) -> tuple[int, int, int]:
    return await asyncio.gather(
        repeated.run_epochs(tq, until),
        repeated.run_feeds(tq, until),
        repeated.run_passes(tq, until),
    )


async def churn(tq: tqasync.Queue, until: float, checkpoint: Path) -> int:
    count, *_ = await asyncio.gather(
        short_lived.run_clients(tq.address, until),
        short_lived.poll_status(tq, until),
        short_lived.save_checkpoints(tq, until, checkpoint),
    )
    return count
