"""An RL pipeline, in which each stage has two processes.

    producers --> prompts --> rollers --groups--> train --> scorers, which update it
                                                        '-> two ranks in lockstep

Both partitions are small, so that writers are always waiting for room. In `PIPELINE` the ranks
read through loaders with workers. In `VERSIONED` they raise the policy version after each step,
under a bound on staleness, and the rollers wait for admission.
"""

import asyncio
import os
import time
from contextlib import suppress
from functools import partial

import numpy as np

import tqasync
from tests.chaos.jobs import common
from tests.chaos.jobs.common import Job, Role, make_rows, reconnecting, recorded, with_tags
from tests.chaos.rows import BATCH_SIZE, RANKS
from tqasync import StreamingDataLoader, StreamingDataset

_TRAIN = {
    "task": "train", "fields": ["n", "x", "reward"], "sampler": "group", "batch_size": BATCH_SIZE
}  # fmt: skip


async def declare(context, tq, **bounds):
    await tq.declare("prompts", tasks=["roll"], capacity=2 * context.load.large, ragged=["x"])
    await tq.declare("train", tasks=["score", "train"], capacity="256KB", ragged=["x"], **bounds)
    context.recorder.note("declared", **bounds)


async def roll(context, tq, tasks, *, entered_share):
    options = {"batch_size": 2, "max_wait": 0.02, "ack": "manual", "max_unacked": 8}
    async with tq.stream("prompts", task="roll", fields=["n", "x"], **options) as stream:
        async for batch, meta in recorded(context, "prompts", stream):
            for row, prompt in enumerate(batch["n"].tolist()):
                enters = context.random.random() < entered_share
                tasks.create_task(_roll_out(context, tq, prompt, meta[row], enters))


async def _roll_out(context, tq, prompt, meta, enters):
    """Consume a prompt, by one put or by a group with a put for each row."""
    random, key = context.random, context.recorder.unique()
    data, rows = make_rows(context, random.choices([60, 500, 8000], k=random.randint(1, 3)))
    with context.recorder.call("roll", prompt=prompt, rows=rows):
        if not enters:
            grouping = {"groups": [key] * len(rows), "group_size": len(rows)}
            await tq.put("train", **with_tags(data), **grouping, consumes=meta)
            return
        async with tq.group("train", key, consumes=meta) as group:
            context.recorder.note("admitted", numbers=data["n"], version=group.version)
            if random.random() < 0.03:  # so that others overtake it
                await asyncio.sleep(random.uniform(0, 0.3))
            for row in range(len(rows)):
                single = {name: column[row : row + 1] for name, column in data.items()}
                await group.put(**with_tags(single))


@reconnecting
async def score(context, tq, tasks):
    options = {"batch_size": 6, "max_wait": 0.02}
    async with tq.stream("train", task="score", fields=["n", "x"], **options) as stream:
        async for batch, meta in recorded(context, "unscored", stream):
            reward = context.recorder.unique()
            with context.recorder.call("update", numbers=batch["n"].tolist(), reward=reward):
                await tq.update(meta, {"reward": np.full(len(meta), reward)})


def train_with_loader(context):
    rank = tqasync.Rank(context.index, RANKS)
    loader = StreamingDataLoader(
        StreamingDataset(partition="train", rank=rank, **_TRAIN, **context.settings),
        num_workers=1 + context.index,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: context.recorder.note("worker", pid=os.getpid()),
    )
    while True:
        with suppress(*common.SURVIVABLE):
            try:
                with loader:
                    return _train_to_the_end(context, loader)
            except tqasync.DataLost:
                asyncio.run(common.operator(common.clear_lost_rows)(context))
        time.sleep(common.RETRY_SECONDS)


def _train_to_the_end(context, loader):
    with context.recorder.call("connect"):
        batches, stream = iter(loader), context.recorder.unique()
    while True:
        with context.recorder.call("samples", stream=stream, rank=context.index) as got:
            if (item := next(batches, None)) is None:
                return
            got |= common.describe(*item)


@reconnecting
async def train_with_versions(context, tq, tasks):
    async with tq.stream("train", rank=tqasync.Rank(context.index, RANKS), **_TRAIN) as stream:
        async for _, meta in recorded(context, "samples", stream, rank=context.index):
            with context.recorder.call("set version", version=meta.step + 1):
                await tq.set_version("train", meta.step + 1)


def _job(trainer, entered_share, traps=(), **bounds):
    writes = ("between storing and committing",)
    roller = reconnecting(partial(roll, entered_share=entered_share))
    return Job(
        roles={
            "producer": Role(2, common.produce, "put", writes),
            "roller": Role(2, roller, "roll", writes),
            "scorer": Role(2, score, "update", writes),
            "trainer": trainer,
        },
        declare=partial(declare, **bounds),
        traps=("a put", "a group", *traps),
        stopping=("producer",),
        endings=(
            (common.seal("prompts"), ("roller",)),
            (common.seal("train"), ("scorer", "trainer")),
        ),
        lockstep=("trainer",),
    )


PIPELINE = _job(Role(RANKS, train_with_loader, "samples", has_workers=True), entered_share=0.5)
VERSIONED = _job(
    Role(RANKS, train_with_versions, "samples"),
    entered_share=1,
    traps=("a version",),
    max_staleness=1,
    groups_per_version=RANKS * BATCH_SIZE,
)
