"""Jobs over a split blend, whose order has changed since 7db0600. That release runs them too."""

import asyncio
from contextlib import asynccontextmanager

import tqasync
from tests.durable.scenario import RELEASE
from tqasync import Blend, DataConfig, ExecutionOptions, Rank

FOLDER = RELEASE / "blends"
READ = {"task": "t", "fields": ["x"], "batch_size": 2, "rank": Rank(0, 1)}
SHUFFLE = {"sampler": "shuffle", "sampler_options": {"window": 8}}


def source():
    """It had 21 rows then, some of them held out too. It has 20 now."""
    rows = [{"x": x} for x in range(15)]
    return tqasync.split(Blend([rows, rows]), "7,3").train


def feed(tq, **options):
    defaults = {"tasks": ["t"], "batch_size": 3, "shuffle": True, "epochs": 3, "key": "job"}
    return tq.feed("p", source(), **defaults | options)


def manager(tq, batch_size=3):
    options = ExecutionOptions(batch_size=batch_size, shuffle=True)
    return tqasync.DatasetManager(tq, {"d": source()}, DataConfig("all", options))


async def read(stream, steps=None):
    """The rows of the next steps, or of all that are left, without padding."""
    rows = []
    async for batch, meta in stream:
        rows += [x for x, pad in zip(batch["x"].tolist(), meta.padding, strict=True) if not pad]
        if steps is not None and not (steps := steps - 1):
            break
    return rows


@asynccontextmanager
async def stalled_feed(tq):
    """A feed that has put four batches, of whose rows the first four are acked."""
    calls = iter(range(4))

    async def stall(columns):
        if next(calls, None) is None:
            await asyncio.Event().wait()
        return columns

    async with feed(tq, transform=stall):
        async with tq.stream("p", **READ) as stream:
            await read(stream, 2)
        while (await tq.status()).partitions["p"].rows < 8:
            pass
        yield


async def saved_states():
    """Each kind of state, with the rows that came after it."""
    saved = {}
    for name, steps in {"fifo": 3, "shuffle": 9, "later": 13}.items():
        how = READ | (SHUFFLE if name == "shuffle" else {})
        async with tqasync.open() as tq, feed(tq) as running, tq.stream("p", **how) as stream:
            await read(stream, steps)
            states = {"stream": stream.state_dict(), "feed": running.state_dict()}
            saved[name] = states | {"rest": await read(stream)}
    async with tqasync.open() as tq, manager(tq) as datasets:
        shard = await datasets.get_dataset_shard("d", 0, batch_size=2)
        async with aiter(shard) as stream:
            await read(stream, 3)
            saved["shard"] = {"state": shard.state_dict(), "rest": await read(stream)}
    return saved
