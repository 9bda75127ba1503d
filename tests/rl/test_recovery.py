"""A failure in one stage neither strands rows nor keeps admission closed."""

import asyncio

import pytest
import torch

import tqasync
from tests.rl.queues import drain, groups, put_group, roll_out, row_counts, stream, take
from tqasync import ConfigError, NotFound, Rank, Timeout


async def test_a_balance_field_that_never_appears_fails_only_its_task(tq):
    await tq.put("train", {("obs", "ids"): [torch.arange(3)]})
    with pytest.raises(ConfigError, match=r"cannot balance by .*idz"):
        await anext(stream(tq, fields=["obs"], balance=("obs", "idz")))
    assert await row_counts(tq) == (0, {})


@pytest.mark.parametrize("rank", [None, Rank(0, 1)])
async def test_a_restart_after_set_version_goes_on_raising_the_version(tq, rank):
    await tq.declare("train", tasks=["update"], max_staleness=0, groups_per_version=1)
    await roll_out(tq, "a", [0])
    crashed = groups(tq, rank=rank)
    await take(crashed)
    await tq.set_version("train", 1)
    await crashed.__aexit__(KeyError, KeyError(), None)
    await roll_out(tq, "b", [1])
    async with groups(tq, rank=rank) as restarted:
        _, meta = await anext(restarted)
        await tq.set_version("train", meta.step + 1)
    assert (await roll_out(tq, "c", [2], timeout=0)).version == 2


@pytest.mark.parametrize("rank", [None, Rank(0, 1)])
async def test_a_row_released_after_its_sibling_was_consumed_is_dropped(tq, rank):
    await tq.declare("train", tasks=["update"])
    await put_group(tq, "a", [0, 1])
    await put_group(tq, "b", [2, 3])
    await tq.seal("train")
    async with groups(tq, 2, ack_lag=1, rank=rank) as trainer:
        _, meta = await anext(trainer)
        await tq.put("out", {"y": [0]}, consumes=meta[0])
        await tq.release(meta[1])
        assert await drain(trainer) == []
    assert await row_counts(tq) == (3, {"incomplete": 1})


async def test_releasing_one_row_settles_its_whole_group(tq):
    await put_group(tq, "a", [0, 1])
    trainer = groups(tq, ack="manual", max_unacked=2, timeout=0)
    _, meta = await anext(trainer)
    await tq.release(meta[0])
    assert await take(trainer) == [0, 1]


@pytest.mark.parametrize("trainer_first", [True, False])
async def test_a_group_whose_scoring_has_failed_gives_its_admission_slot_back(tq, trainer_first):
    await tq.declare("train", tasks=["score", "update"], max_staleness=0, groups_per_version=1)
    await roll_out(tq, "a", [0, 1])
    trainer = groups(tq, fields=["x", "reward"])
    if trainer_first:
        await trainer.__aenter__()
    _, meta = await anext(scorer := stream(tq, 2, task="score", ack="manual", max_deliveries=1))
    await tq.update(meta[1], {"reward": [1]})
    await tq.release(meta[0])
    async with trainer, scorer:
        await roll_out(tq, "b", [2, 3], timeout=0)
    assert await row_counts(tq) == (0, {"incomplete": 2})


@pytest.mark.parametrize("cause", ["dies", "is cancelled", "times out"])
async def test_a_producer_that_stops_waiting_to_enter_keeps_its_prompt_only_on_a_timeout(tq, cause):
    await tq.declare("train", max_staleness=0, groups_per_version=1)
    await roll_out(tq, "first", [0])
    await tq.put("prompts", {"x": [0]})
    prompts = tq.stream("prompts", task="roll", fields=["x"], batch_size=1, ack="manual")
    _, prompt = await anext(prompts)
    async with tqasync.connect(tq.address) as producer:
        timeout = 0 if cause == "times out" else None
        call = asyncio.create_task(roll_out(producer, "a", [1], consumes=prompt, timeout=timeout))
        for _ in range(2):
            await producer.status()
        if cause == "is cancelled":
            call.cancel()
        elif cause == "dies":
            await producer.__aexit__(KeyError, KeyError(), None)
        await asyncio.gather(call, return_exceptions=True)
    if cause == "times out":
        assert isinstance(call.exception(), Timeout)
        await tq.put("out", {"y": [0]}, consumes=prompt)
    else:
        assert await take(prompts) == [0]


async def test_ranks_that_come_back_after_the_version_has_risen_get_no_stale_row(tq):
    await tq.declare("train", max_staleness=0)
    await tq.put("train", {"x": [0, 1]})
    ranks = [stream(tq, rank=Rank(rank, 2)) for rank in range(2)]
    assert [await take(rank) for rank in ranks] == [[0], [1]]
    for rank in ranks:
        await rank.aclose()
    await tq.set_version("train", 5)
    await tq.put("train", {"x": [2, 3]})
    assert await take(stream(tq, rank=Rank(0, 2))) == [2]


async def test_ranks_that_all_left_in_mid_step_resume_at_the_same_step(tq):
    await tq.put("train", {"x": list(range(8))})
    await tq.seal("train")
    for rank, steps in ((1, 2), (0, 3)):
        left = stream(tq, rank=Rank(rank, 2))
        for _ in range(steps):
            await take(left)
        await left.aclose()
    steps = [[meta.step async for _, meta in stream(tq, rank=Rank(rank, 2))] for rank in range(2)]
    assert steps == [[1, 2, 3], [1, 2, 3]]


async def test_a_rank_that_meets_a_long_row_lets_a_slower_one_reach_it(tq):
    await tq.put("train", {"x": [torch.arange(n) for n in (1, 1, 1, 1, 9, 1)]})
    fast, slow = (stream(tq, rank=Rank(rank, 2), balance="x", max_tokens=4) for rank in range(2))
    await anext(slow)
    with pytest.raises(ConfigError, match="max_tokens=4"):
        async with fast:
            [item async for item in fast]
    assert (await anext(slow))[1].step == 1
    with pytest.raises(ConfigError, match="max_tokens=4"):
        await anext(slow)


async def test_a_lagging_rank_cannot_go_back_beyond_its_unfinished_steps(tq):
    await tq.set_version("train", 5)
    await tq.put("train", {"x": [0, 1]})
    fast, slow = (stream(tq, rank=Rank(rank, 2)) for rank in range(2))
    async with slow:
        await take(fast)
        await tq.set_version("train", 6)
        await tq.set_version("train", 5)
        with pytest.raises(ConfigError, match="cannot go back to 4"):
            await tq.set_version("train", 4)


@pytest.mark.parametrize("made_again", [False, True])
async def test_a_group_of_a_deleted_partition_takes_no_rows(tq, made_again):
    group = await tq.group("train", "a").__aenter__()
    await tq.delete("train")
    if made_again:
        await tq.declare("train")
    with pytest.raises(NotFound, match="deleted") as caught:
        await group.put({"x": [0]})
    await group.__aexit__(NotFound, caught.value, None)
    assert ("train" in (await tq.status()).partitions) == made_again


async def test_replay_evicts_while_no_consumer_wants_a_step(tq):
    await tq.declare("train", tasks=["update"])
    async with stream(tq, sampler="priority", sampler_options={"max_size": 2}, prefetch=0):
        await tq.put("train", {"x": list(range(5))}, tags=[{"priority": 1}] * 5)
        assert (await tq.find("train")).ids == (3, 4)
    assert await row_counts(tq) == (0, {"evicted": 3})


async def test_a_draw_returned_to_an_epoch_that_is_opened_again_is_not_its_last(tq):
    def replay(epoch, **arguments):
        return stream(tq, sampler="priority", rank=Rank(0, 1), epoch=epoch, prefetch=0, **arguments)

    row = await tq.put("train", {"x": [0]}, tags=[{"priority": 1}])
    await tq.seal("train")
    await take(crashed := replay(0))
    await crashed.__aexit__(KeyError, KeyError(), None)
    await drain(replay(1, max_steps=1))
    await tq.update(row, {"x": [1]})
    assert await drain(replay(0, max_steps=4)) == [[1]] * 4
