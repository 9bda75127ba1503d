"""A replay buffer: two ranks in lockstep draw each row a few times, and change its priority."""

import tqasync
from tests.chaos.jobs import common
from tests.chaos.jobs.common import Job, Role
from tests.chaos.rows import BATCH_SIZE, RANKS

_DRAWS = 3


async def declare(context, tq):
    await tq.declare("prompts", tasks=["learn"], capacity=8 * context.load.large, ragged=["x"])
    context.recorder.note("declared", draws=_DRAWS)


@common.reconnecting
async def learn(context, tq, tasks):
    stream = tq.stream(
        "prompts", task="learn", fields=["n", "x"], batch_size=BATCH_SIZE, sampler="priority",
        sampler_options={"max_times_sampled": _DRAWS}, rank=tqasync.Rank(context.index, RANKS),
    )  # fmt: skip
    async with stream:
        async for _, meta in common.recorded(context, "samples", stream, rank=context.index):
            tags = [{"priority": context.random.uniform(0.5, 8)} for _ in meta.ids]
            with context.recorder.call("update"):
                await tq.update(meta, tags=tags)


REPLAY = Job(
    roles={
        "producer": Role(2, common.produce, "put", ("between storing and committing",)),
        "trainer": Role(RANKS, learn, "samples"),
    },
    declare=declare,
    traps=("a put",),
    stopping=("producer",),
    endings=((common.seal("prompts"), ("trainer",)),),
    lockstep=("trainer",),
)
