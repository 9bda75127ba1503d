"""The stages of a run. They use the queue as a job would, and record every call.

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
from tests.chaos.history import Recorder
from tqasync import StreamingDataLoader, StreamingDataset
from tqasync._server.service import run_service
from tqasync._settings import Settings

RANKS = 2
SURVIVABLE = (tqasync.Disconnected, tqasync.LeaseLost)
_PAUSE = 0.03  # before connecting again
_LARGE = 270_000  # such a put reserves its room first


@dataclass
class Context:
    """What a process is started with."""

    recorder: Recorder
    random: Random
    index: int
    settings: dict
    closing: object
    """A flag in shared memory: producers are to stop."""


async def serve_controller(context):
    async with run_service(Settings.load(**context.settings), {}) as service:
        stop = asyncio.get_running_loop().add_signal_handler
        stop(signal.SIGTERM, service.stopped.set_result, "the run is over")
        with context.recorder.call("serve"):
            pass
        await service.stopped


def reconnecting(work):
    """Make a stage connect again after losing its session or lease, as its job would restart."""

    async def stage(context):
        while True:
            try:
                with context.recorder.call("connect"):
                    tq = await tqasync.connect(**context.settings)
                async with tq, asyncio.TaskGroup() as tasks:
                    await work(context, tq, tasks)
                return
            except* SURVIVABLE:
                await asyncio.sleep(_PAUSE)

    return stage


@reconnecting
async def produce(context, tq, tasks):
    async def keep_putting():
        while not context.closing.value:
            async with asyncio.TaskGroup() as together:
                for _ in range(context.random.randint(1, 3)):
                    together.create_task(_put_prompts(context, tq))

    for _ in range(2):
        tasks.create_task(keep_putting())


async def _put_prompts(context, tq):
    random = context.random
    sizes = random.choices([60, 500, 2000, 30_000], k=random.randint(1, 3))
    data, rows = _make_rows(context, [_LARGE] if random.random() < 0.02 else sizes)
    keys = [str(n) for n in data["n"]] if random.random() < 0.3 else None
    timeout, cancel_after = (_sometimes(random, random.uniform(0, 0.03)) for _ in range(2))
    with suppress(TimeoutError):
        async with asyncio.timeout(cancel_after):
            with context.recorder.call("put", rows=rows) as got:
                meta = await tq.put("prompts", **_with_tags(data), keys=keys, timeout=timeout)
                got["ids"] = meta.ids


def _sometimes(random, value):
    return value if random.random() < 0.1 else None


@reconnecting
async def roll(context, tq, tasks):
    options = {"batch_size": 2, "max_wait": 0.02, "ack": "manual", "max_unacked": 4}
    async with tq.stream("prompts", task="roll", fields=["n", "x"], **options) as stream:
        async for batch, meta in _recorded(context, "prompts", stream):
            for row, prompt in enumerate(batch["n"].tolist()):
                tasks.create_task(_roll_out(context, tq, prompt, meta[row]))


async def _roll_out(context, tq, prompt, meta):
    """Consume a prompt, by one put or by a group with a put for each row."""
    random, key = context.random, context.recorder.unique()
    data, rows = _make_rows(context, random.choices([60, 500, 8000], k=random.randint(1, 3)))
    with context.recorder.call("roll", prompt=prompt, rows=rows):
        if random.random() < 0.5:
            grouping = {"groups": [key] * len(rows), "group_size": len(rows)}
            await tq.put("train", **_with_tags(data), **grouping, consumes=meta)
            return
        async with tq.group("train", key, consumes=meta) as group:
            for row in range(len(rows)):
                single = {name: column[row : row + 1] for name, column in data.items()}
                await group.put(**_with_tags(single))


@reconnecting
async def score(context, tq, tasks):
    options = {"batch_size": 6, "max_wait": 0.02}
    async with tq.stream("train", task="score", fields=["n", "x"], **options) as stream:
        async for batch, meta in _recorded(context, "unscored", stream):
            reward = context.recorder.unique()
            with context.recorder.call("update", numbers=batch["n"].tolist(), reward=reward):
                await tq.update(meta, {"reward": np.full(len(meta), reward)})


def train(context):
    dataset = StreamingDataset(
        partition="train", task="train", fields=["n", "x", "reward"], sampler="group",
        batch_size=2, rank=tqasync.Rank(context.index, RANKS), **context.settings,
    )  # fmt: skip
    loader = StreamingDataLoader(
        dataset,
        num_workers=1 + context.index,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: context.recorder.note("worker", pid=os.getpid()),
    )
    while True:
        with suppress(*SURVIVABLE), loader:
            return _train_to_the_end(context, loader)
        time.sleep(_PAUSE)


def _train_to_the_end(context, loader):
    with context.recorder.call("connect"):
        batches, stream = iter(loader), context.recorder.unique()
    while True:
        with context.recorder.call("samples", stream=stream, rank=context.index) as got:
            if (item := next(batches, None)) is None:
                return
            got |= _describe(*item)


async def _recorded(context, name, batches):
    stream = context.recorder.unique()
    while True:
        with context.recorder.call(name, stream=stream) as got:
            if (item := await anext(batches, None)) is None:
                return
            got |= _describe(*item)
        yield item


def _make_rows(context, sizes):
    numbers = [context.recorder.unique() for _ in sizes]
    payloads = [np.frombuffer(context.random.randbytes(size), np.uint8).copy() for size in sizes]
    rows = [[n, _digest(x, _tags_of(n))] for n, x in zip(numbers, payloads, strict=True)]
    return {"n": numbers, "x": payloads}, rows


def _with_tags(data):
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
