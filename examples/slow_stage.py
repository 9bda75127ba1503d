"""A pipeline whose reward model is too slow, to try the monitoring on.

    python examples/slow_stage.py

It prints a link to the live page, and the address for `tqasync top`, and runs until Ctrl-C.
Every stage only sleeps.
"""

import asyncio
import random
from contextlib import suppress

import torch

import tqasync

ROWS = 32
RANKS = 4


async def work(seconds: float) -> None:
    await asyncio.sleep(seconds * random.uniform(0.4, 1.6))


async def roll_out(tq: tqasync.Queue) -> None:
    while True:
        await work(0.2)
        ids = torch.randint(50_000, (ROWS, 2048), dtype=torch.int32)
        await tq.put("train", {"ids": ids, "logprob": -torch.rand(ids.shape)})


async def annotate(tq: tqasync.Queue, task: str, field: str, seconds: float) -> None:
    async for _, meta in tq.stream("train", task=task, fields=["ids"], batch_size=ROWS):
        await work(seconds)
        await tq.update(meta, {field: torch.rand(len(meta))})


async def train(tq: tqasync.Queue, index: int) -> None:
    fields = ["ids", "logprob", "reward", "ref_logprob"]
    rank = tqasync.Rank(index, RANKS)
    async for _, meta in tq.stream("train", task="update", fields=fields, batch_size=8, rank=rank):
        await work(0.2 if index == RANKS - 1 else 0.08)
        if index == 0:
            await tq.set_version("train", meta.step // 32)


async def main() -> None:
    async with tqasync.open(capacity="128MB") as tq:
        await tq.declare("train", tasks=["score", "reference", "update"])
        print(f"open {tq.page_url}\nor run: TQASYNC_ADDRESS={tq.address} tqasync top", flush=True)
        async with asyncio.TaskGroup() as stages:
            stages.create_task(roll_out(tq))
            stages.create_task(annotate(tq, "score", "reward", 0.3))
            stages.create_task(annotate(tq, "reference", "ref_logprob", 0.1))
            for rank in range(RANKS):
                stages.create_task(train(tq, rank))
            while True:
                await asyncio.sleep(2)
                for finding in (await tq.status()).diagnosis:
                    print(finding, flush=True)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main())
