"""`groups_per_version` lets only as many rollouts start as the trainer can use."""

import pytest

from tests.rl.queues import groups, put_group, rewards, roll_out, row_counts, stream, take
from tqasync import ConfigError, Rank, Timeout


async def test_running_waiting_and_started_groups_all_take_an_admission_slot(tq, waiting):
    await tq.declare("train", max_staleness=2, groups_per_version=1)
    await roll_out(tq, "started", [0])
    await roll_out(tq, "waiting", [1])
    async with tq.group("train", "running"), groups(tq) as trainer:
        assert await take(trainer) == [0]
        with pytest.raises(Timeout, match="1 running, 1 waiting for a step, and 1 in started"):
            await tq.group("train", "late", timeout=0.01).__aenter__()
        fourth = await waiting(roll_out(tq, "fourth", [2]))
        await tq.set_version("train", 1)
        assert (await fourth).version == 1
        await waiting(roll_out(tq, "fifth", [3]))


async def test_neither_an_ack_nor_a_repeated_version_frees_an_admission_slot(tq, waiting):
    await tq.declare("train", tasks=["update"], max_staleness=0, groups_per_version=1)
    await roll_out(tq, "a", [0])
    async with groups(tq) as trainer:
        await take(trainer)
    await tq.set_version("train", 0)
    second = await waiting(roll_out(tq, "b", [1]))
    await tq.set_version("train", 1)
    await second


@pytest.mark.parametrize("cause", ["exception", "drop_group", "clear", "stale", "uniform", "empty"])
async def test_a_dropped_group_gives_its_admission_slot_back(tq, waiting, cause):
    await tq.declare("train", max_staleness=0, groups_per_version=1)
    if cause in ("exception", "empty"):
        group = await tq.group("train", "a").__aenter__()
    else:
        meta = await put_group(tq, "a", [0, 1])
    step = await waiting(take(groups(tq, sampler_options={"drop_uniform": "reward"})))
    second = await waiting(roll_out(tq, "b", [2, 3], tags=rewards(0, 1)))
    await {
        "exception": lambda: group.__aexit__(ValueError, ValueError(), None),
        "empty": lambda: group.__aexit__(None, None, None),
        "drop_group": lambda: tq.drop_group("train", "a"),
        "clear": lambda: tq.clear(meta[0]),
        "stale": lambda: tq.set_version("train", 1),
        "uniform": lambda: tq.update(meta, tags=rewards(1, 1)),
    }[cause]()
    await second
    assert await step == [2, 3]


async def test_a_cancelled_entry_takes_no_admission_slot(tq, waiting):
    await tq.declare("train", max_staleness=0, groups_per_version=1)
    async with tq.group("train", "a"):
        cancelled = await waiting(roll_out(tq, "b", [0]))
        third = await waiting(roll_out(tq, "c", [1]))
        cancelled.cancel()
    await third
    assert await take(groups(tq)) == [1]


async def test_a_scorer_gets_a_short_batch_once_nothing_else_can_come(tq, waiting):
    await tq.declare("train", max_staleness=0, groups_per_version=2)
    await roll_out(tq, "a", [0, 1])
    scored = await waiting(take(stream(tq, 8, task="score")))
    ranked = await waiting(take(stream(tq, 8, task="reference", rank=Rank(0, 1))))
    async with tq.group("train", "b") as group:
        await group.put({"x": [2]})
        await waiting(scored)
    assert await scored == [0, 1, 2]
    await waiting(ranked)


async def test_a_group_that_the_scorer_has_skipped_is_named_in_the_timeout(tq):
    await tq.declare("train", max_staleness=0, groups_per_version=1)
    await roll_out(tq, "a", [0, 1])
    async with stream(tq, 2, task="score") as scorer:
        await anext(scorer)
    assert await row_counts(tq, "score") == (2, {})
    with pytest.raises(Timeout, match=r"2 lack 'reward'.* admits no group"):
        await take(groups(tq, fields=["reward"], timeout=0.05))


async def test_a_step_of_more_groups_than_a_version_has_is_refused(tq):
    async with groups(tq, 2, rank=Rank(0, 2)):
        with pytest.raises(ConfigError, match="needs 4 groups"):
            await tq.declare("train", max_staleness=1, groups_per_version=3)
    await tq.delete("train")
    await tq.declare("train", max_staleness=1, groups_per_version=3)
    with pytest.raises(ConfigError, match="needs 4 groups"):
        await take(groups(tq, 2, rank=Rank(0, 2)))


async def test_only_one_task_may_sample_the_groups(tq):
    await tq.declare("train", max_staleness=0, groups_per_version=1)
    async with groups(tq):
        with pytest.raises(ConfigError, match="both 'score' and 'update'"):
            await take(groups(tq, task="score"))


@pytest.mark.parametrize(
    "arguments",
    [
        {"groups_per_version": 2},
        {"max_staleness": -1},
        {"max_staleness": 0, "groups_per_version": 0},
    ],
)
async def test_a_bad_bound_is_refused(tq, arguments):
    with pytest.raises(ConfigError, match=list(arguments)[-1]):
        await tq.declare("train", **arguments)
