"""The program whose stored files are in fixtures/release-7db0600, and a program that reads them.

Both use only the public interface, so they run against that release and against today's code.
"""

import asyncio
import pickle
import pickletools
import struct
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import pytest
import torch

import tqasync
from tqasync import DataConfig, DatasetManager, ExecutionOptions, Rank

RELEASE = Path(__file__).parent / "fixtures" / "release-7db0600"

# These stand in the pickles for the controller's address and for the folder of the source files.
ADDRESS = "tq://sample@127.0.0.1:1"
FOLDER = "/files"

SOURCE = [{"x": x} for x in range(24)]
FEED = {"tasks": ["t"], "batch_size": 4, "key": "job", "shuffle": True, "seed": 5}
SHARDS = DataConfig(["train"], ExecutionOptions(batch_size=2, shuffle=True, seed=7))
DATASETS = {"train": SOURCE[:12], "valid": SOURCE[20:]}

STREAMS = {
    "prompts": {"batch_size": 1, "totals": ["cost"]},
    "rollouts": {"batch_size": 1, "sampler": "group", "totals": ["reward"]},
    "replay": {
        "batch_size": 2,
        "sampler": "priority",
        "sampler_options": {"seed": 11, "max_times_sampled": 2},
    },
    "shuffled": {
        "batch_size": 3,
        "sampler": "shuffle",
        "sampler_options": {"seed": 3, "window": 6},
        "max_deliveries": 5,
    },
    "fed": {"batch_size": 4, "rank": Rank(0, 1)},
}


def stream(tq, partition, **arguments):
    return tq.stream(partition, task="t", fields=["x"], **STREAMS[partition] | arguments)


def rows(*numbers):
    return {"x": torch.tensor(numbers)}


async def remaining_rows(batches):
    return [batch["x"].tolist() async for batch, _ in batches]


def replace_text(pickled, old, new):
    """Replaces text within the strings of a pickle of protocol 2, which has no frames to resize."""
    for opcode, text, start in reversed(list(pickletools.genops(pickled))):
        if opcode.name == "BINUNICODE" and old in text:
            data, end = text.replace(old, new).encode(), start + 5 + len(text.encode())
            pickled = pickled[: start + 1] + struct.pack("<I", len(data)) + data + pickled[end:]
    return pickled


def unpickle(path, address=ADDRESS):
    """Loads a pickle of the release, with this address and the real place of its source files."""
    pickled = replace_text((RELEASE / f"{path}.pkl").read_bytes(), ADDRESS, address)
    return pickle.loads(replace_text(pickled, FOLDER, str(RELEASE / "objects" / "files")))


@asynccontextmanager
async def work_in_flight(tq):
    """Leaves every kind of work half done. Gives some objects of that work, to pickle."""
    async with AsyncExitStack() as stack:
        enter, objects = stack.enter_async_context, {}

        # Two prompts. A group takes the first, and the second has a tag that fails its step.
        await tq.put("prompts", rows(0, 1), tags=[{"cost": 1}, {"cost": "high"}])
        _, prompt = await anext(await enter(stream(tq, "prompts")))

        # Groups: four of a known size, one that lacks a row, one dropped, one entered and
        # complete, and one still open. Two ranks have acked a step, and hold the next.
        await tq.declare(
            "rollouts", tasks=["t"], ragged=["tokens"], dtypes={"x": torch.int64}, producers=2,
            capacity="1MB", max_staleness=5, groups_per_version=20,
        )  # fmt: skip
        await tq.set_version("rollouts", 2)
        groups, tags = [*"aabbccddef"], [{"reward": x / 2} for x in range(10)]
        await tq.put("rollouts", rows(*range(10)), tags=tags, groups=groups, group_size=2)
        await tq.drop_group("rollouts", "f")
        async with tq.group("rollouts", 7) as group:
            await group.put(rows(10, 11, 12), tags=[{"reward": 1}] * 3)
        unfinished = await enter(tq.group("rollouts", "open", consumes=prompt))
        await unfinished.put(rows(13), tags=[{"reward": 1}])
        await tq.seal("rollouts", producer="first")
        ranks = [await enter(stream(tq, "rollouts", rank=Rank(rank, 2))) for rank in range(2)]
        await asyncio.gather(*map(anext, ranks))
        objects["metas"] = [meta for _, meta in await asyncio.gather(*map(anext, ranks))]

        # The priority sampler, with keys, a changed priority and a cleared row.
        keys, tags = [*"abcdef"], [{"priority": x + 1} for x in range(6)]
        meta = await tq.put("replay", rows(*range(6)), keys=keys, tags=tags)
        await tq.seal("replay")
        replay = await enter(stream(tq, "replay", prefetch=0))
        await tq.update(meta[0], tags=[{"priority": 40}])
        await tq.clear(meta[1])
        await anext(replay)
        await anext(replay)

        # The shuffle sampler. Of a step, one row is acked, one released, and one consumed by a put.
        await tq.put("shuffled", rows(*range(15)))
        await tq.seal("shuffled")
        shuffled = await enter(stream(tq, "shuffled", ack="manual"))
        _, meta = await anext(shuffled)
        await tq.ack(meta[0])
        await tq.release(meta[1])
        values = {"tokens": [torch.arange(3)], "half": torch.tensor([0.5], dtype=torch.bfloat16)}
        await tq.put("results", values | {("nested", "text"): ["one"]}, consumes=meta[2])
        await anext(shuffled)

        await tq.put("failed", rows(1))
        await tq.seal("failed", error="the producer broke")
        await tq.put("deleted", rows(1))
        await tq.delete("deleted")

        # A feed that stalls after three of its six batches.
        batches = iter(range(6))

        async def stall(columns):
            if next(batches) >= 3:
                await asyncio.Event().wait()
            return columns

        await enter(tq.feed("fed", SOURCE, transform=stall, **FEED))
        await anext(await enter(stream(tq, "fed")))
        while (await tq.status()).partitions["fed"].put < 12:  # noqa: ASYNC110 - it has no event
            await asyncio.sleep(0.01)

        # A manager for two ranks, of which only the first has begun its pass.
        manager = await enter(DatasetManager(tq, DATASETS, SHARDS, 2, key="job"))
        first, objects["shard"] = [await manager.get_dataset_shard("train", n) for n in range(2)]
        await anext(await enter(aiter(first)))
        while not all(  # noqa: ASYNC110
            partition.sealed
            for partition in (await tq.status()).partitions.values()
            if partition.dataset
        ):
            await asyncio.sleep(0.01)

        yield objects


def _counts(partition):
    names = ("ready", "leased", "done", "pending", "redelivered")
    tasks = {
        name: {count: getattr(task, count) for count in names} | {"dropped": dict(task.dropped)}
        for name, task in partition.tasks.items()
    }
    names = ("rows", "bytes", "put", "sealed", "version", "error")
    fields = {name: [field.type, field.rows] for name, field in partition.fields.items()}
    return {name: getattr(partition, name) for name in names} | {"fields": fields, "tasks": tasks}


async def finish_work(tq):
    """Goes on with the work on a queue that was restored or restarted, and reports all it finds."""
    found = {"rows": {}, "steps": {}}
    for name in ("rollouts", "replay", "shuffled", "fed", "failed"):
        meta = await tq.find(name)
        columns = (await tq.get(meta))["x"].tolist(), meta.keys, meta.tags, meta.groups
        found["rows"][name] = [list(row) for row in zip(*columns, meta.versions, strict=True)]
    batch = await tq.get(await tq.find("results"))
    found["results"] = {
        "tokens": [row.tolist() for row in batch["tokens"].unbind()],
        "half": [str(batch["half"].dtype), batch["half"].tolist()],
        "text": batch.get(("nested", "text")).tolist(),
    }

    async with stream(tq, "prompts") as prompts:
        found["steps"]["prompts"] = (await anext(prompts))[0]["x"].tolist()
        with pytest.raises(tqasync.SchemaError, match="totals tag 'cost'"):
            await anext(prompts)
    await tq.put("rollouts", rows(14, 15), tags=[{"reward": 1}] * 2, groups=[*"ef"], group_size=2)
    await tq.seal("rollouts", producer="second")
    ranks = [stream(tq, "rollouts", rank=Rank(rank, 2)) for rank in range(2)]
    found["steps"]["rollouts"] = await asyncio.gather(*map(remaining_rows, ranks))
    found["steps"]["replay"] = await remaining_rows(stream(tq, "replay", prefetch=0))
    found["steps"]["shuffled"] = await remaining_rows(stream(tq, "shuffled"))
    async with tq.feed("fed", SOURCE, **FEED) as feed:
        found["steps"]["fed"] = await remaining_rows(stream(tq, "fed"))
    found["rows fed anew"] = feed.rows

    partitions = (await tq.status()).partitions
    found["counts"] = {name: _counts(partitions[name]) for name in sorted(partitions)}
    return found


PLAN = {
    "task": "t",
    "fields": ["x"],
    "batch_size": 4,
    "micro_batch_size": 2,
    "rank": Rank(0, 1),
    "sampler": "shuffle",
    "sampler_options": {"seed": 3, "window": 6},
    "tail": "pad",
    "max_deliveries": 9,
}


async def feed_state(load=None):
    """Reads two steps of a feed on a new queue, or else loads a state. Then reads the rest."""
    async with tqasync.open() as tq:
        feed = tq.feed("p", SOURCE, **FEED)
        if load:
            feed.load_state_dict(load)
        async with feed, tq.stream("p", **PLAN) as batches:
            for _ in range(0 if load else 4):
                await anext(batches)
            return {"state": feed.state_dict(), "rest": await remaining_rows(batches)}


async def shard_state(load=None):
    """As `feed_state`, for a shard in its epoch 3."""
    async with tqasync.open() as tq, DatasetManager(tq, DATASETS, SHARDS) as manager:
        shard = await manager.get_dataset_shard("train", 0)
        if load:
            shard.load_state_dict(load)
        else:
            shard.set_epoch(3)
        async with aiter(shard) as batches:
            for _ in range(0 if load else 2):
                await anext(batches)
            return {"state": shard.state_dict(), "rest": await remaining_rows(batches)}
