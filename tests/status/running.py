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
    """The trainer waits for a scorer, which does one step each time that the event is set."""
    go = asyncio.Event()

    async def score():
        async for _, meta in tq.stream("train", task=scorer, fields=["ids"], batch_size=2):
            await go.wait()
            go.clear()
            await tq.update(meta, {"reward": [1.0, 0.0]})

    async def update(rank):
        how = {"fields": ["ids", "reward"], "batch_size": 1, "rank": tqasync.Rank(rank, 2)}
        async for _ in tq.stream("train", task="update", **how):
            pass

    await tq.declare("train", tasks=[scorer, "update"])
    await tq.put("train", {"ids": list(range(40))})
    stages = [asyncio.create_task(it) for it in (score(), update(0), update(1))]
    try:
        yield go
    finally:
        for stage in stages:
            stage.cancel()
        await asyncio.wait(stages)
