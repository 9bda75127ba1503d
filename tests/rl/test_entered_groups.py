"""`tq.group`: groups of any size, which end with their block or with their producer."""

import asyncio
import multiprocessing
import os
import signal
from contextlib import suppress

import pytest
import torch

import tqasync.sync
from tests.rl.queues import drain, groups, roll_out, row_counts, stream, take
from tqasync import ConfigError, LeaseLost, NotFound, Sealed, Timeout


@pytest.fixture
async def prompts(tq):
    await tq.put("prompts", {"x": [7]})
    await tq.seal("prompts")
    async with prompt_stream(tq) as source:
        yield source


def prompt_stream(tq, **more):
    return tq.stream(
        "prompts", task="rollout", fields=["x"], batch_size=1, ack="manual", max_unacked=1, **more
    )


async def test_a_clean_exit_completes_the_group_and_acks_its_prompt(tq, prompts, waiting):
    _, prompt = await anext(prompts)
    async with tq.group("train", "a", consumes=prompt) as group:
        await group.put({"x": [0, 1]})
        assert (await group.put({"x": [2]})).groups == ("a",)
        assert await take(stream(tq, 3, task="score")) == [0, 1, 2]
        step = await waiting(take(groups(tq)))
        assert await row_counts(tq, "rollout", "prompts") == (0, {})
    assert await step == [0, 1, 2]
    assert await row_counts(tq, "rollout", "prompts") == (1, {})


async def test_each_entry_is_a_new_group(tq):
    async with tq.group("train", "a") as first, tq.group("train", "a") as second:
        await first.put({"x": [0]})
        await second.put({"x": [1]})
        await first.put({"x": [2]})
    async with tq.group("train", "a"):
        pass
    await tq.seal("train")
    assert sorted(await drain(groups(tq))) == [[0, 2], [1]]


@pytest.mark.parametrize("error", [ValueError, asyncio.CancelledError])
async def test_an_exception_drops_the_group_and_gives_its_prompt_back(tq, prompts, error):
    async def fail(prompt):
        async with tq.group("train", "a", consumes=prompt) as group:
            await group.put({"x": [0, 1]}, keys=["a0", "a1"])
            raise error

    _, prompt = await anext(prompts)
    with pytest.raises(error):
        await fail(prompt)
    _, again = await anext(prompts)
    assert again.ids == prompt.ids
    async with tq.group("train", "a", consumes=again) as group:
        await group.put({"x": [2, 3]}, keys=["a0", "a1"])
    await tq.seal("train")
    assert await drain(groups(tq)) == await drain(stream(tq, 4, task="score")) == [[2, 3]]
    assert await row_counts(tq) == await row_counts(tq, "score") == (2, {"incomplete": 2})


async def test_a_prompt_whose_rollouts_keep_failing_is_given_up(tq):
    await tq.put("prompts", {"x": [0, 1]})
    await tq.seal("prompts")
    async for batch, prompt in prompt_stream(tq, max_deliveries=2):
        with suppress(ZeroDivisionError):
            async with tq.group("train", "a", consumes=prompt) as group:
                await group.put({"x": batch["x"]})
                await group.put({"x": [6 // batch["x"].item()]})
    assert await row_counts(tq, "rollout", "prompts") == (1, {"failed": 1})
    assert await take(groups(tq)) == [1, 6]
    assert await row_counts(tq) == (0, {"incomplete": 2})


def roll_out_for_ever(address, prompt):
    with tqasync.sync.connect(address) as tq:
        source = prompt_stream(tq)
        with tq.group("train", "a", consumes=prompt or next(source)[1]) as group:
            group.put({"x": [0, 1]})
            signal.pause()


@pytest.mark.parametrize("leased_by", ["producer", "dispatcher"])
async def test_a_killed_producer_frees_its_prompt_and_admission_slot(tq, prompts, leased_by):
    await tq.declare("train", max_staleness=0, groups_per_version=1)
    prompt = (await anext(prompts))[1] if leased_by == "dispatcher" else None
    context = multiprocessing.get_context("fork")
    producer = context.Process(target=roll_out_for_ever, args=(tq.address, prompt), daemon=True)
    producer.start()
    try:
        async with stream(tq, 2, task="score") as scorer:
            assert await take(scorer) == [0, 1]
    finally:
        os.kill(producer.pid, signal.SIGKILL)
        producer.join()
    batch, prompt = await anext(prompts)
    assert batch["x"].tolist() == [7]
    await roll_out(tq, "a", [2, 3], consumes=prompt)
    await tq.seal("train")
    assert await drain(groups(tq)) == [[2, 3]]
    assert await row_counts(tq) == (2, {"incomplete": 2})


async def test_a_group_whose_prompt_was_given_away_is_dropped(tq, prompts):
    _, prompt = await anext(prompts)
    group = await tq.group("train", "a", consumes=prompt).__aenter__()
    await group.put({"x": [0]})
    await tq.release(prompt)
    with pytest.raises(LeaseLost):
        await group.__aexit__(None, None, None)
    with pytest.raises(LeaseLost):
        await roll_out(tq, "a", [1], consumes=prompt)
    assert len(await tq.find("train")) == 0


async def test_an_automatic_ack_does_not_take_the_prompt_from_a_running_group(tq):
    await tq.put("prompts", {"x": [0, 1, 2]})
    await tq.seal("prompts")
    async with asyncio.TaskGroup() as rollouts:
        async for batch, meta in tq.stream("prompts", task="rollout", fields=["x"], batch_size=1):
            rollouts.create_task(roll_out(tq, "a", batch["x"], consumes=meta))
    assert await take(groups(tq, 3)) == [0, 1, 2]


async def test_entering_waits_for_room_and_putting_never_does(tq, waiting):
    await tq.declare("train", tasks=["update"], capacity="64KB")
    async with tq.group("train", "a") as group:
        for _ in range(3):
            await group.put({"x": torch.zeros(1, 30_000, dtype=torch.uint8)})
    with pytest.raises(Timeout, match="no room"):
        await tq.group("train", "b", timeout=0.01).__aenter__()
    second = await waiting(roll_out(tq, "b", torch.zeros(1, 30_000, dtype=torch.uint8)))
    async with groups(tq) as trainer:
        assert len(await take(trainer)) == 3
    await second


async def test_a_seal_drops_a_running_group(tq, prompts):
    _, prompt = await anext(prompts)
    group = await tq.group("train", "a", consumes=prompt).__aenter__()
    await group.put({"x": [0]})
    await tq.seal("train")
    assert await drain(groups(tq)) == []
    with pytest.raises(Sealed):
        await group.put({"x": [1]})
    with pytest.raises(Sealed):
        await group.__aexit__(None, None, None)
    assert await row_counts(tq) == (0, {"incomplete": 1})
    assert await take(prompts) == [7]


async def test_a_group_does_not_outlive_its_partition(tq):
    old = await tq.group("train", "old").__aenter__()
    await tq.delete("train")
    async with tq.group("train", "new") as new:
        with pytest.raises(NotFound, match="was deleted"):
            await old.put({"x": [0]})
        with pytest.raises(NotFound):
            await old.__aexit__(None, None, None)
        await new.put({"x": [1]})
    assert await take(groups(tq)) == [1]


async def test_a_group_takes_rows_only_inside_its_block(tq):
    for group in (tq.group("train", "unentered"), await roll_out(tq, "left", [0])):
        with pytest.raises(ConfigError, match="only inside"):
            await group.put({"x": [1]})
