"""A stage may read whole groups before the trainer, and what it filters out is freed."""

import asyncio

import pytest
import torch

import tqasync
from tests.rl.queues import drain, groups, rewards, roll_out, row_counts, stream, take
from tqasync import ConfigError, Full, Rank, Timeout

FILTER = {"task": "advantage", "sampler_options": {"drop_uniform": "reward"}}


async def roll_out_four(tq):
    """Groups 0 and 2 have uniform rewards."""
    for key in range(4):
        await roll_out(tq, key, [key, key], tags=rewards(0, key % 2))
    await tq.seal("train")


async def add_advantages(tq):
    async for _, meta in groups(tq, **FILTER):
        await tq.update(meta, {"advantage": [-1.0, 1.0]})


@pytest.mark.parametrize("reads", [groups, stream])
async def test_what_a_stage_filters_out_is_dropped_for_those_that_need_its_field(tq, reads):
    await tq.declare("train", tasks=["advantage", "update", "log"])
    await roll_out_four(tq)
    await add_advantages(tq)
    assert await drain(reads(tq, 8, fields=["x", "advantage"])) == [[1, 1, 3, 3]]
    assert await row_counts(tq) == (4, {"uniform": 4})
    assert await drain(groups(tq, 4, task="log")) == [[0, 0, 1, 1, 2, 2, 3, 3]]
    assert (await tq.status()).partitions["train"].rows == 0


@pytest.mark.parametrize("scorer_first", [True, False])
async def test_a_task_that_waits_for_another_stage_still_gets_filtered_groups(tq, scorer_first):
    await tq.declare("train", tasks=["advantage", "score", "update"])
    await roll_out_four(tq)
    if scorer_first:
        async with stream(tq, 2, task="score") as scorer:
            await tq.update((await anext(scorer))[1], {"score": [0, 0]})
    await add_advantages(tq)
    trainer = groups(tq, 4, fields=["x", "score"], timeout=0)
    with pytest.raises(Timeout):
        await anext(trainer)
    async for _, meta in stream(tq, 2, task="score"):
        await tq.update(meta, {"score": [0, 0]})
    assert sorted(await take(trainer)) == [0, 0, 1, 1, 2, 2, 3, 3]


async def test_without_declared_tasks_a_writer_that_has_yet_to_start_still_counts(tq):
    await roll_out_four(tq)
    trainer = stream(tq, 8, fields=["x", "score"], timeout=0)
    with pytest.raises(Timeout):
        await anext(trainer)
    await add_advantages(tq)
    async for _, meta in stream(tq, 2, task="score"):
        await tq.update(meta, {"score": [0, 0]})
    assert await take(trainer) == [0, 0, 1, 1, 2, 2, 3, 3]


async def test_without_declared_tasks_a_stage_drops_once_its_field_is_written(tq):
    await roll_out_four(tq)
    await add_advantages(tq)
    assert await drain(stream(tq, 8, fields=["x", "advantage"])) == [[1, 1, 3, 3]]


@pytest.mark.parametrize("rank", [None, Rank(0, 1)])
async def test_admission_counts_only_the_steps_of_the_task_that_paces(tq, waiting, rank):
    pacing = {"max_staleness": 0, "groups_per_version": 2, "paced_by": "update"}
    await tq.declare("train", tasks=["advantage", "update"], **pacing)
    stage = groups(tq, 3, rank=rank, **FILTER)
    trainer = groups(tq, 2, fields=["x", "advantage"], timeout=0)
    with pytest.raises(Timeout):
        await anext(trainer)
    for key, reward in enumerate([1, 0]):
        await roll_out(tq, key, [key, key], tags=rewards(0, reward))
    with pytest.raises(Timeout):
        await roll_out(tq, "early", [9], timeout=0)
    step = await waiting(anext(stage))
    await roll_out(tq, 2, [2, 2], tags=rewards(0, 1))  # in the filtered one's place
    _, meta = await step  # a short one, since all places are taken
    await tq.update(meta, {"advantage": [-1.0, 1.0] * 2})
    with pytest.raises(Timeout):
        await roll_out(tq, "early", [9], timeout=0)
    assert await take(trainer) == [0, 0, 2, 2]


async def test_two_tasks_that_sample_groups_need_paced_by(tq):
    await tq.declare("train", max_staleness=0, groups_per_version=1)
    await roll_out(tq, "a", [0, 1], tags=rewards(0, 1))
    await anext(groups(tq, **FILTER))
    with pytest.raises(ConfigError, match="paced_by"):
        await anext(groups(tq))
    await tq.declare("train", paced_by="update")
    assert await take(groups(tq)) == [0, 1]


# A partition that has no room for a stage's full step

ROW = {"x": torch.ones(1, 1 << 14, dtype=torch.uint8)}
ROOM = (10 << 14) + 2000  # for ten rows, and their scores


async def put_rows(tq):
    for _ in range(24):
        await tq.put("train", ROW)


async def put_from_prompts(tq, *, reserve=None):
    await tq.declare("prompts", tasks=["rollout"])
    await tq.put("prompts", {"number": list(range(24))})
    await tq.seal("prompts")
    async for _, prompt in tq.stream("prompts", task="rollout", fields=["number"], batch_size=1):
        async with tq.group("train", prompt.ids[0], consumes=prompt, reserve=reserve) as group:
            await group.put(ROW)


async def put_with_reserve(tq):
    await put_from_prompts(tq, reserve=1 << 14)


async def step_sizes(produce, stage, batch_size, **declared):
    """Run a producer, a stage and a trainer. Returns the sizes of the last two's steps."""
    async with tqasync.open(capacity=ROOM) as tq:
        await tq.declare("train", tasks=["score", "update"], **declared)
        scored = []

        async def score():
            async for _, meta in stream(tq, task="score", **stage):
                scored.append(len(meta))
                await tq.update(meta, {"score": [1] * len(meta)})

        trainer = stream(tq, batch_size, fields=["score"])
        consumers = asyncio.gather(score(), drain_sizes(trainer))
        try:
            await produce(tq)
        finally:
            await tq.seal("train")
            _, trained = await consumers
        return scored, trained


async def drain_sizes(source):
    return [len(meta) async for _, meta in source]


@pytest.mark.parametrize(
    ("produce", "stage", "declared"),
    [
        (put_rows, {"batch_size": 32}, {}),
        (put_rows, {"batch_size": 6}, {}),  # of which one step is too few, and two do not fit
        (put_rows, {"batch_size": 32, "rank": Rank(0, 1)}, {"paced_by": "update"}),
        (put_with_reserve, {"batch_size": 32}, {}),
    ],
)
async def test_a_stage_gets_short_steps_when_room_runs_out(produce, stage, declared, caplog):
    scored, trained = await step_sizes(produce, stage, 8, **declared)
    assert (sum(scored), trained) == (24, [8, 8, 8])
    assert caplog.text.count("task 'update' waits for fields, so the first gets short steps") == 1


async def test_a_stage_keeps_full_steps_that_fit_within_twice_the_capacity():
    scored, trained = await step_sizes(put_from_prompts, {"batch_size": 12}, 4)
    assert (scored, trained) == ([12, 12], [4] * 6)


@pytest.mark.parametrize(
    ("produce", "stage", "batch_size", "advice"),
    [
        (put_rows, {"batch_size": 32, "rank": Rank(0, 1)}, 8, "keeps 10 rows.*paced_by='update'"),
        (put_from_prompts, {"batch_size": 32}, 8, "'score' keeps 20 rows.*lower the `batch_size`"),
        (put_rows, {"batch_size": 32}, 16, "no room will come: raise `capacity`"),
    ],
)
async def test_where_no_short_step_is_given_full_names_the_cause(
    produce, stage, batch_size, advice
):
    with pytest.raises(Full, match=advice):
        await step_sizes(produce, stage, batch_size)
