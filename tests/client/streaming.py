"""What the tests of streams share. Partition "p" holds numbered rows, which task "t" reads."""

import asyncio

import torch

from tqasync import Rank

READ = {"task": "t", "fields": ["x"]}


def numbered(count, start=0):
    return {"x": torch.arange(start, start + count)}


async def fill(tq, count, *, seal=True, declare=True):
    if declare:
        await tq.declare("p", tasks=["t"])
    meta = await tq.put("p", numbered(count))
    if seal:
        await tq.seal("p")
    return meta


def reader(tq, batch_size=2, **options):
    return tq.stream("p", batch_size=batch_size, **READ | options)


def ranks(tq, dp_size, batch_size=2, **options):
    return [
        reader(tq, batch_size, rank=Rank(dp_rank, dp_size), **options) for dp_rank in range(dp_size)
    ]


def xs(item):
    return item[0]["x"].tolist()


async def take(stream):
    return xs(await anext(stream))


async def rest(stream):
    return [xs(item) async for item in stream]


def flat(batches):
    return [row for batch in batches for row in batch]


async def counts(tq, task="t"):
    return (await tq.status()).partitions["p"].tasks[task]


async def waiting(tq, call):
    """Start a call on a stream of `tq`, and return its task once the controller has it waiting."""
    task = asyncio.ensure_future(call)
    for _ in range(3):  # a queue's requests are answered in order: the join, then the request
        await tq.status()
    assert not task.done(), task.result()
    return task
