"""Jobs that save their position every few steps, and go back to it after a failure or at random.

One process holds both ranks, each on its own connection, since a save needs a barrier. An *attempt*
is the way from one load to the next.

- In `LOADS` the rows come from a feed, and a loaded state alone takes both ranks and the feed back.
- In `CHECKPOINTS` each row is made once, so an attempt begins by restoring a checkpoint.
"""

import asyncio
import json
import shutil
from contextlib import AsyncExitStack

from tests.chaos.jobs import common, feeds
from tests.chaos.jobs.common import Job, Role
from tests.chaos.rows import RANKS

_NO_SAVE = {"save": 0, "step": 0, "state": None}


class Saves:
    """The job's saves. A file names the latest, and is replaced only once that is complete."""

    def __init__(self, context):
        self._folder = context.folder / "saves"
        self._folder.mkdir(exist_ok=True)
        self._file = self._folder / "latest.json"

    def latest(self):
        return json.loads(self._file.read_text()) if self._file.exists() else _NO_SAVE

    def checkpoint_of(self, save):
        return self._folder / str(save)

    def commit(self, save, step, state):
        new = self._folder / "new.json"
        new.write_text(json.dumps({"save": save, "step": step, "state": state}))
        new.replace(self._file)
        for folder in self._folder.iterdir():
            if folder.is_dir() and folder != self.checkpoint_of(save):
                shutil.rmtree(folder)


class Attempt:
    """The ranks' streams, from the latest save on."""

    def __init__(self, context, queues):
        self._context = context
        self._streams = [feeds.open_stream(tq, rank) for rank, tq in enumerate(queues)]
        self.saves = Saves(context)
        self.saved = self.saves.latest()
        self.step = self.saved["step"]
        self.id = context.recorder.unique()
        context.recorder.note("attempt", id=self.id, save=self.saved["save"], step=self.step)

    async def load(self, stack):
        """Have each rank, in its own time, load the state and enter its stream, in either order."""
        random, state = self._context.random, self.saved["state"]

        async def resume(stream, enters_first):
            await asyncio.sleep(random.uniform(0, 0.05))
            with self._context.recorder.call("load"):
                if enters_first:
                    await stack.enter_async_context(stream)
                await stream.load_state_dict(state or stream.state_dict())
                if not enters_first:
                    await stack.enter_async_context(stream)

        async with asyncio.TaskGroup() as ranks:
            for stream in self._streams:
                ranks.create_task(resume(stream, random.random() < 0.5))

    async def train(self, steps):
        """Take some steps. Returns False at the stream's end."""
        for _ in range(steps):
            for rank, stream in enumerate(self._streams):
                given = {"stream": [self.id, rank], "attempt": self.id, "rank": rank}
                item = await common.next_batch(self._context, "samples", stream, **given)
            if item is None:
                return False
            self.step += 1
        return True

    async def save(self, tq=None):
        """Save the ranks' state, and with `tq` a checkpoint too."""
        save, state = self._context.recorder.unique(), self._streams[0].state_dict()
        with self._context.recorder.call("save", save=save, attempt=self.id, step=self.step):
            if tq:
                await tq.checkpoint(self.saves.checkpoint_of(save))
            self.saves.commit(save, self.step, state)

    async def train_and_save(self, tq=None):
        """Go on for a while, and stop some steps after a save."""
        random = self._context.random
        for _ in range(random.randint(1, 3)):
            await self.train(random.randint(1, 8))
            await self.save(tq)
        await self.train(random.randint(3, 20))
        with self._context.recorder.call("whole attempt"):
            pass


async def _connect_ranks(context, stack):
    return [await stack.enter_async_context(await common.connect(context)) for _ in range(RANKS)]


@common.reconnecting
async def train_from_states(context, tq, tasks):
    async with AsyncExitStack() as stack:
        queues = await _connect_ranks(context, stack)
        await stack.enter_async_context(feeds.open_feed(tq))
        while not context.closing.value:
            async with AsyncExitStack() as streams:
                attempt = Attempt(context, queues)
                await attempt.load(streams)
                await attempt.train_and_save()


@common.reconnecting
async def train_from_checkpoints(context, tq, tasks):
    async with AsyncExitStack() as stack:
        queues = await _connect_ranks(context, stack)
        is_last = False
        while not is_last:
            is_last, attempt = context.closing.value, Attempt(context, queues)
            await _restore(context, tq, attempt)
            async with AsyncExitStack() as streams, asyncio.TaskGroup() as producing:
                await attempt.load(streams)
                stop = asyncio.Event()
                producer = producing.create_task(_produce(context, tq, attempt, stop))
                await attempt.train_and_save(tq)
                stop.set()
                if is_last:
                    producing.create_task(_seal_after(producer, tq))
                    await attempt.train(10**9)
                else:
                    producer.cancel()


async def _restore(context, tq, attempt):
    with context.recorder.call("restore", attempt=attempt.id) as got:
        await tq.delete("prompts")
        if save := attempt.saved["save"]:
            await tq.restore(attempt.saves.checkpoint_of(save))
        else:
            await declare_small(context, tq)
        got["numbers"] = [tags["n"] for tags in (await tq.find("prompts")).tags]


async def _produce(context, tq, attempt, stop):
    random = context.random
    while not stop.is_set():
        data, rows = common.make_rows(context, random.choices([500, 8000], k=random.randint(1, 4)))
        with context.recorder.call("put", rows=rows, attempt=attempt.id):
            await tq.put("prompts", **common.with_tags(data))


async def _seal_after(producer, tq):
    await producer
    await tq.seal("prompts")


async def declare_small(context, tq):
    await tq.declare("prompts", tasks=["train"], capacity="256KB", ragged=["x"])


LOADS = Job(
    roles={
        "trainer": Role(1, train_from_states, "whole attempt", ("between storing and committing",))
    },
    declare=feeds.declare,
    traps=("a put", "a load"),
    stopping=("trainer",),
    endings=((feeds.delete, ()),),
)
CHECKPOINTS = Job(
    roles={
        "trainer": Role(
            1,
            train_from_checkpoints,
            "whole attempt",
            ("between storing and committing", "within a checkpoint", "within a restore"),
        )
    },
    declare=declare_small,
    traps=("a put", "a load", "a restore", "an export"),
    stopping=("trainer",),
)
