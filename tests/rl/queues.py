"""Helpers for tests whose partition is "train", with one field "x"."""

import asyncio

from tqasync import Rank


def stream(tq, batch_size=1, *, task="update", fields=("x",), **arguments):
    return tq.stream("train", task=task, fields=fields, batch_size=batch_size, **arguments)


def groups(tq, batch_size=1, **arguments):
    return stream(tq, batch_size, sampler="group", **arguments)


async def put_group(tq, key, values, *, size=None, **arguments):
    keys, size = [key] * len(values), size or len(values)
    return await tq.put("train", {"x": values}, groups=keys, group_size=size, **arguments)


async def roll_out(tq, key, values, *, tags=None, **arguments):
    async with tq.group("train", key, **arguments) as group:
        await group.put({"x": values}, tags=tags)
    return group


async def take(source):
    batch, _ = await anext(source)
    return batch["x"].tolist()


async def drain(source):
    return [batch["x"].tolist() async for batch, _ in source]


async def on_ranks(tq, ranks, batch_size, **arguments):
    """Every batch of each rank, with its meta."""

    async def train(rank):
        return [item async for item in stream(tq, batch_size, rank=Rank(rank, ranks), **arguments)]

    return await asyncio.gather(*map(train, range(ranks)))


async def row_counts(tq, task="update", partition="train"):
    """How many rows are done, and how many dropped for each reason."""
    status = (await tq.status()).partitions[partition].tasks[task]
    return status.done, dict(status.dropped)


def rewards(*values):
    return [{"reward": value} for value in values]
