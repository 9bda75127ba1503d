"""The processes of a run. They use the queue as a job would, and write down every call.

    producers --> prompts --> rollers --groups--> train --> scorers, which update it
                                                        '-> two ranks in lockstep, with loaders

Both partitions are small, so that writers are always waiting for room. Each row has a number of
its own and random bytes, of which writers and readers record a digest.
"""

import asyncio
import importlib
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from random import Random

import numpy as np
from xxhash import xxh32_intdigest

import tqasync
from tests.chaos.history import Diary
from tqasync import StreamingDataLoader, StreamingDataset
from tqasync._server.service import run_service
from tqasync._settings import Settings

RANKS = 2
SURVIVABLE = (tqasync.Disconnected, tqasync.LeaseLost)
_PAUSE = 0.03  # before connecting again
_LARGE = 270_000  # such a put reserves its room first


@dataclass
class Post:
    """What a process is started with."""

    diary: Diary
    random: Random
    index: int
    settings: dict
    closing: object
    """A flag in shared memory: producers are to stop."""


async def control(post):
    async with run_service(Settings.load(**post.settings), {}) as service:
        stop = asyncio.get_running_loop().add_signal_handler
        stop(signal.SIGTERM, service.stopped.set_result, "the run is over")
        with post.diary.call("serve"):
            pass
        await service.stopped


def persistent(work):
    """A client that has lost its session or its lease connects again, as its job would restart."""

    async def stage(post):
        while True:
            try:
                with post.diary.call("connect"):
                    tq = await tqasync.connect(**post.settings)
                async with tq, asyncio.TaskGroup() as tasks:
                    await work(post, tq, tasks)
                return
            except* SURVIVABLE:
                await asyncio.sleep(_PAUSE)

    return stage


@persistent
async def produce(post, tq, tasks):
    async def keep_putting():
        while not post.closing.value:
            async with asyncio.TaskGroup() as together:
                for _ in range(post.random.randint(1, 3)):
                    together.create_task(_put_prompts(post, tq))

    for _ in range(2):
        tasks.create_task(keep_putting())


async def _put_prompts(post, tq):
    random = post.random
    sizes = random.choices([60, 500, 2000, 30_000], k=random.randint(1, 3))
    data, rows = _make_rows(post, [_LARGE] if random.random() < 0.02 else sizes)
    keys = [str(n) for n in data["n"]] if random.random() < 0.3 else None
    timeout, cancel_after = (_seldom(random, random.uniform(0, 0.03)) for _ in range(2))
    with suppress(TimeoutError):
        async with asyncio.timeout(cancel_after):
            with post.diary.call("put", rows=rows) as got:
                meta = await tq.put("prompts", **_labelled(data), keys=keys, timeout=timeout)
                got["ids"] = meta.ids


def _seldom(random, value):
    return value if random.random() < 0.1 else None


@persistent
async def roll(post, tq, tasks):
    how = {"batch_size": 2, "max_wait": 0.02, "ack": "manual", "max_unacked": 4}
    async with tq.stream("prompts", task="roll", fields=["n", "x"], **how) as stream:
        async for batch, meta in _recorded(post, "prompts", stream):
            for row, prompt in enumerate(batch["n"].tolist()):
                tasks.create_task(_roll_out(post, tq, prompt, meta[row]))


async def _roll_out(post, tq, prompt, meta):
    """Consume a prompt, by one put or by a group with a put for each row."""
    random, key = post.random, post.diary.unique()
    data, rows = _make_rows(post, random.choices([60, 500, 8000], k=random.randint(1, 3)))
    with post.diary.call("roll", prompt=prompt, rows=rows):
        if random.random() < 0.5:
            grouping = {"groups": [key] * len(rows), "group_size": len(rows)}
            await tq.put("train", **_labelled(data), **grouping, consumes=meta)
            return
        async with tq.group("train", key, consumes=meta) as group:
            for row in range(len(rows)):
                await group.put(**_labelled({name: it[row : row + 1] for name, it in data.items()}))


@persistent
async def score(post, tq, tasks):
    how = {"batch_size": 6, "max_wait": 0.02}
    async with tq.stream("train", task="score", fields=["n", "x"], **how) as stream:
        async for batch, meta in _recorded(post, "unscored", stream):
            reward = post.diary.unique()
            with post.diary.call("update", numbers=batch["n"].tolist(), reward=reward):
                await tq.update(meta, {"reward": np.full(len(meta), reward)})


def train(post):
    dataset = StreamingDataset(
        partition="train", task="train", fields=["n", "x", "reward"], sampler="group",
        batch_size=2, rank=tqasync.Rank(post.index, RANKS), **post.settings,
    )  # fmt: skip
    loader = StreamingDataLoader(
        dataset,
        num_workers=1 + post.index,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: post.diary.note("worker", pid=os.getpid()),
    )
    while True:
        with suppress(*SURVIVABLE), loader:
            return _train_to_the_end(post, loader)
        time.sleep(_PAUSE)


def _train_to_the_end(post, loader):
    with post.diary.call("connect"):
        batches, stream = iter(loader), post.diary.unique()
    while True:
        with post.diary.call("samples", stream=stream, rank=post.index) as got:
            if (item := next(batches, None)) is None:
                return
            got |= _describe(*item)


async def _recorded(post, name, batches):
    stream = post.diary.unique()
    while True:
        with post.diary.call(name, stream=stream) as got:
            if (item := await anext(batches, None)) is None:
                return
            got |= _describe(*item)
        yield item


def _make_rows(post, sizes):
    numbers = [post.diary.unique() for _ in sizes]
    payloads = [np.frombuffer(post.random.randbytes(size), np.uint8).copy() for size in sizes]
    rows = [[n, _digest(x, _tags_of(n))] for n, x in zip(numbers, payloads, strict=True)]
    return {"n": numbers, "x": payloads}, rows


def _labelled(data):
    return {"data": data, "tags": list(map(_tags_of, data["n"]))}


def _tags_of(number):
    return {"n": number}


def _digest(payload, tags):
    return xxh32_intdigest(payload.tobytes() + repr(dict(tags)).encode())


def _describe(batch, meta):
    real = [row for row, padding in enumerate(meta.padding) if not padding]
    numbers, x = batch["n"].tolist(), batch["x"]
    payloads = np.split(x.values().numpy(), x.offsets().tolist()[1:-1])
    rewards = batch["reward"].tolist() if "reward" in meta.fields else [None] * len(meta)
    return {
        "step": meta.step,
        "rows": [[numbers[row], _digest(payloads[row], meta.tags[row])] for row in real],
        "ids": [meta.ids[row] for row in real],
        "rewards": [rewards[row] for row in real],
    }


async def declare(tq):
    await tq.declare("prompts", tasks=["roll"], capacity="512KB", ragged=["x"])
    await tq.declare("train", tasks=["score", "train"], capacity="256KB", ragged=["x"])


async def warm_up(storage):
    """Import in the parent all that a first batch does, which would take each child a second."""
    for module in ("multiprocessing.popen_fork", "numpy.ma", "tqasync.samplers.group"):
        importlib.import_module(module)
    async with tqasync.open(storage) as tq:
        await tq.put("p", {"x": [np.ones(1), np.ones(2)]})
        await tq.get(await tq.find("p"))
