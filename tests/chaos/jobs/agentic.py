"""An agentic job, whose trainer keeps going back to a checkpoint while its workers live.

    the trainer's prompts --> rollers --groups--> scorers, which filter --> two ranks, in mini-steps

A rollout may hang, be slow, fail, or be ended by `drop_group`. Its rows share the prompt's payload
as their image. As in `resuming.py`, one process holds both ranks, and an *attempt* is the way from
one restore to the next. `RETRYING` and `WAITING` differ in `on_stale`.
"""

import asyncio
import shutil
from contextlib import AsyncExitStack, suppress
from functools import partial
from itertools import islice

import numpy as np

import tqasync
from tests.chaos.jobs import common
from tests.chaos.jobs.common import Job, Role, make_rows, reconnecting, recorded, with_tags
from tests.chaos.jobs.resuming import Saves
from tests.chaos.rows import BATCH_SIZE, MAX_STALENESS, PASSES, RANKS, digest

_DEADLINE, _LEASE_TIMEOUT = 0.1, 2  # only some groups have the first, or a busy host ends them all
_PARTITIONS = ("prompts", "train")
_NOTED_AT_ONCE = 50
_TRAIN = {
    "task": "train", "fields": ["n", "x", "image", "reward"], "sampler": "group",
    "batch_size": BATCH_SIZE, "mini_batches": 2, "passes": PASSES, "balance": "x",
    "max_tokens": 8192, "align": 64, "totals": ["size"],
}  # fmt: skip


async def declare(context, tq, on_stale):
    await tq.declare("prompts", tasks=["roll"], ragged=["x"], keep_dropped=100)
    await tq.declare(
        "train", tasks=["score", "train"], producers=2, capacity="4MB", ragged=["x", "image"],
        max_staleness=MAX_STALENESS, groups_per_version=RANKS * BATCH_SIZE, on_stale=on_stale,
        paced_by="train", keep_dropped=200,
    )  # fmt: skip
    await tq.checkpoint(Saves(context).checkpoint_of(0))
    context.recorder.note("declared", on_stale=on_stale)


# Rollers


class ToolFailed(Exception):
    pass


@reconnecting
async def roll(context, tq, tasks):
    options = {
        "batch_size": 1, "ack": "manual", "max_unacked": 6, "max_deliveries": 3,
        "lease_timeout": _LEASE_TIMEOUT,
    }  # fmt: skip
    async with tq.stream("prompts", task="roll", fields=["n", "x"], **options) as stream:
        async for batch, meta in recorded(context, "prompts", stream):
            if context.random.random() > 0.01:  # or else only the lease's timeout brings it back
                tasks.create_task(_roll_out(context, tq, batch, meta))
    await tq.seal("train", producer=str(context.index))


async def _roll_out(context, tq, batch, meta):
    random, prompt = context.random, batch["n"].item()
    data, _ = make_rows(context, random.choices([60, 500, 5000], k=random.randint(2, 3)))
    image, is_uniform = batch["x"].values().numpy(), random.random() < 0.1
    turns = [
        (n, x, {"n": n, "size": len(x), "score": 0 if is_uniform else n})
        for n, x in zip(data["n"], data["x"], strict=True)
    ]
    rows = [[n, digest(x, tags)] for n, x, tags in turns]
    deadline = _DEADLINE if random.random() < 0.15 else None
    entering = tq.group(
        "train", prompt, consumes=meta, deadline=deadline, reserve="32KB", shared={"image": image}
    )
    with (
        suppress(tqasync.LeaseLost, tqasync.Timeout, ToolFailed),
        context.recorder.call("roll", prompt=prompt, rows=rows),
    ):
        async with entering as group:
            context.recorder.note("admitted", numbers=data["n"], version=group.version)
            for n, x, tags in turns:
                await _call_tool(context, tq, prompt, may_hang=deadline is not None)
                await group.put({"n": [n], "x": [x]}, tags=[tags])


async def _call_tool(context, tq, prompt, *, may_hang):
    chance = context.random.random()
    if may_hang and chance > 0.85:
        await asyncio.Event().wait()
    elif chance < 0.01:
        await tq.drop_group("train", prompt)
    elif chance < 0.02 or prompt % 29 == 0:  # which uses up a prompt's deliveries
        raise ToolFailed
    elif chance < 0.08:  # so that others overtake it
        await asyncio.sleep(context.random.uniform(0, 2 * _DEADLINE))


# Scorers


@reconnecting
async def score(context, tq, tasks):
    options = {
        "sampler": "group", "sampler_options": {"drop_uniform": "score"}, "batch_size": 1,
        "lease_timeout": _LEASE_TIMEOUT / (4 if context.index else 1), "ack": "manual",
    }  # fmt: skip
    async with tq.stream("train", task="score", fields=["n", "x"], **options) as stream:
        async for batch, meta in recorded(context, "unscored", stream):
            if context.index and context.random.random() < 0.02:  # which may lose the lease
                await asyncio.sleep(context.random.uniform(0, _LEASE_TIMEOUT / 2))
            reward, numbers = context.recorder.unique(), batch["n"].tolist()
            with (
                suppress(tqasync.LeaseLost),
                context.recorder.call("update", numbers=numbers, reward=reward),
            ):
                await tq.update(meta, {"reward": np.full(len(meta), reward)})
                await tq.ack(meta)


# The trainer


class Attempt:
    """The ranks' streams, from the latest save on."""

    def __init__(self, context, queues):
        self._context, self._queues = context, queues
        self._saves = Saves(context)
        self._saved = self._saves.latest()
        self._step = self._saved["step"]
        self._noted = set()  # the ids of dropped rows
        self.id = context.recorder.unique()
        self._record = context.folder / "records" / str(self.id)
        self._streams = [
            tq.stream("train", rank=tqasync.Rank(rank, RANKS), record=self._record, **_TRAIN)
            for rank, tq in enumerate(queues)
        ]
        context.recorder.note("attempt", id=self.id, save=self._saved["save"], step=self._step)

    async def resume(self, stack):
        """Have each rank, in its own time, restore the checkpoint and load the state."""

        async def resume(tq, stream):
            await asyncio.sleep(self._context.random.choice([0, 0, 0.05]))
            with self._context.recorder.call("restore", attempt=self.id):
                await tq.restore(self._saves.checkpoint_of(self._saved["save"]), replace=True)
            with self._context.recorder.call("load"):
                await stream.load_state_dict(self._saved["state"] or stream.state_dict())
                await stack.enter_async_context(stream)
                await tq.set_version("train", self._step)

        async with asyncio.TaskGroup() as ranks:
            for tq, stream in zip(self._queues, self._streams, strict=True):
                ranks.create_task(resume(tq, stream))

    async def train(self, steps):
        """Take some steps, with both ranks at each micro-batch, as under a collective."""
        stop = self._step + steps
        while self._step < stop:
            async with asyncio.TaskGroup() as ranks:
                asking = [ranks.create_task(self._next(rank)) for rank in range(RANKS)]
            metas = [task.result() for task in asking]
            if None in metas:
                return
            if metas[0].last_in_step:
                self._step = metas[0].step + 1
                for tq in self._queues:
                    await tq.set_version("train", self._step)

    async def _next(self, rank):
        with self._context.recorder.call("samples", attempt=self.id, rank=rank) as got:
            if item := await anext(self._streams[rank], None):
                got |= _describe(*item)
        return item and item[1]

    async def save(self):
        save, state = self._context.recorder.unique(), self._streams[0].state_dict()
        await self.note_dropped()
        with self._context.recorder.call("save", save=save, attempt=self.id, step=self._step):
            await self._queues[0].checkpoint(self._saves.checkpoint_of(save))
            self._saves.commit(save, self._step, state)

    async def note_dropped(self):
        """Record the prompt and the reason of each row that has been dropped."""
        for partition in _PARTITIONS:
            meta = await self._queues[0].find(partition, dropped=True)
            prompts = meta.groups if partition == "train" else [tags["n"] for tags in meta.tags]
            rows = zip(meta.ids, prompts, meta.drops, strict=True)
            drops = {(n, drop.reason, drop.task) for id, n, drop in rows if id not in self._noted}
            # Rows that were scored and trained on may go stale before their scorer's ack.
            new = (drop[:2] for drop in drops if drop[1:] != ("stale", "score"))
            self._noted.update(meta.ids)
            while reasons := list(islice(new, _NOTED_AT_ONCE)):
                self._context.recorder.note("dropped", attempt=self.id, reasons=reasons)

    def replay(self):
        """Record what `tqasync.replay` yields, once the streams have closed."""
        recorder = self._context.recorder
        for rank in range(RANKS):
            for item in tqasync.replay(self._record, rank=tqasync.Rank(rank, RANKS)):
                recorder.note("replayed", attempt=self.id, rank=rank, got=_describe(*item))
        with recorder.call("whole attempt", attempt=self.id):
            shutil.rmtree(self._record.parent)


def _describe(batch, meta):
    real = [row for row, padding in enumerate(meta.padding) if not padding]
    images = batch["image"].unbind()
    return common.describe(batch, meta) | {
        "beat": [meta.mini_step, meta.micro_step, meta.last_in_mini_step, meta.last_in_step],
        "totals": meta.totals,
        "prompts": [meta.groups[row] for row in real],
        "images": [digest(images[row].numpy(), {"n": meta.groups[row]}) for row in real],
    }


@reconnecting
async def train(context, tq, tasks):
    random, is_last = context.random, False
    async with await common.connect(context) as other:
        while not is_last:
            is_last, attempt = context.closing.value, Attempt(context, [tq, other])
            async with AsyncExitStack() as streams, asyncio.TaskGroup() as producing:
                await attempt.resume(streams)
                producer = producing.create_task(_produce(context, tq, attempt))
                for _ in range(random.randint(1, 2)):
                    await attempt.train(random.randint(1, 4))
                    await attempt.save()
                await attempt.train(random.randint(1, 3))
                producer.cancel()
                if is_last:
                    await tq.seal("prompts")
                    await attempt.train(10**9)
                    await attempt.note_dropped()
            attempt.replay()


async def _produce(context, tq, attempt):
    """Keep some prompts waiting. A full partition would have no room to keep dropped rows."""
    random = context.random
    while True:
        if len(await tq.find("prompts")) > 24:
            await asyncio.sleep(common.RETRY_SECONDS)
            continue
        data, rows = make_rows(context, random.choices([500, 4000], k=random.randint(1, 3)))
        with context.recorder.call("put", rows=rows, attempt=attempt.id):
            await tq.put("prompts", **with_tags(data))


async def _clear_dropped(context, tq):
    for partition in _PARTITIONS:
        await tq.clear(await tq.find(partition, dropped=True))


def _job(on_stale):
    writes = ("between storing and committing",)
    saves = ("within a checkpoint", "within a restore")
    return Job(
        roles={
            "roller": Role(2, roll, "roll", writes),
            "scorer": Role(2, score, "update", writes),
            "trainer": Role(1, train, "whole attempt", saves),
        },
        declare=partial(declare, on_stale=on_stale),
        traps=("a put", "a group", "a version", "a load", "a restore", "an export"),
        stopping=("trainer", "roller", "scorer"),
        endings=((_clear_dropped, ()),),
    )


RETRYING, WAITING = _job("retry"), _job("wait")
