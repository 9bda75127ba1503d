"""A controller with a known address that can be stopped and started, and a pipeline on it."""

import asyncio
from contextlib import asynccontextmanager

import tqasync
from tests.servers.process import free_ports


class Restartable:
    def __init__(self):
        [self.port] = free_ports(1)
        self.address = f"tq://fixed@127.0.0.1:{self.port}"

    def open(self, token="fixed"):
        return tqasync.open(capacity="8MB", port=self.port, token=token)


@asynccontextmanager
async def stalled_scorer(tq, scorer):
    """Run a trainer that waits for a scorer. Each set of the yielded event scores one step."""
    proceed = asyncio.Event()

    async def score():
        async for _, meta in tq.stream("train", task=scorer, fields=["ids"], batch_size=2):
            await proceed.wait()
            proceed.clear()
            await tq.update(meta, {"reward": [1.0, 0.0]})

    async def update(rank):
        options = {"fields": ["ids", "reward"], "batch_size": 1, "rank": tqasync.Rank(rank, 2)}
        async for _ in tq.stream("train", task="update", **options):
            pass

    await tq.declare("train", tasks=[scorer, "update"])
    await tq.put("train", {"ids": list(range(40))})
    stages = [asyncio.create_task(stage) for stage in (score(), update(0), update(1))]
    try:
        yield proceed
    finally:
        for stage in stages:
            stage.cancel()
        await asyncio.wait(stages)
