"""An ordered feed with two worker processes, and two ranks in lockstep. Each is its own process.

The source has no end, and its rows are numbered, so the rows of every step are known beforehand.
"""

import os
from collections.abc import Sequence
from contextlib import suppress

import tqasync
from tests.chaos.jobs import common
from tests.chaos.jobs.common import Job, Role
from tests.chaos.rows import BATCH_SIZE, RANKS, fed_payload


class NumberedRows(Sequence):
    def __len__(self):
        return 10**9

    def __getitem__(self, number):
        return {"n": int(number), "x": fed_payload(int(number))}


def open_feed(tq, **options):
    """The feed, which goes on where its last owner stopped. Batches and steps do not line up."""
    return tq.feed("prompts", NumberedRows(), key="numbers", batch_size=5, ahead=60, **options)


def open_stream(tq, rank):
    ranked = tqasync.Rank(rank, RANKS)
    return tq.stream("prompts", task="train", fields=["n", "x"], batch_size=BATCH_SIZE, rank=ranked)


async def declare(context, tq):
    await tq.declare("prompts", tasks=["train"], capacity="512KB", ragged=["x"])


async def delete(context, tq):
    await tq.delete("prompts")


@common.reconnecting
async def own_feed(context, tq, tasks):
    class Identity:
        def __init__(self, worker_id, device):
            context.recorder.note("worker", pid=os.getpid())

        def __call__(self, batch):
            return batch

    workers = tqasync.Processes(2, start_method="fork")
    async with open_feed(tq, transform=Identity, workers=workers, max_restarts=10**6) as feed:
        while not context.closing.value:
            with context.recorder.call("watch"), suppress(tqasync.Timeout):
                await feed.wait(0.05)


@common.reconnecting
async def train(context, tq, tasks):
    if context.closing.value:
        return
    async with open_stream(tq, context.index) as stream:
        async for _ in common.recorded(context, "samples", stream, rank=context.index):
            if context.closing.value:
                return


FEED = Job(
    roles={
        "feeder": Role(1, own_feed, "watch", has_workers=True),
        "trainer": Role(RANKS, train, "samples"),
    },
    declare=declare,
    traps=("a put",),
    stopping=("feeder", "trainer"),
    endings=((delete, ()),),
)
