"""Who gets room in a full queue: a group's `reserve`, and a client with a step in hand."""

import asyncio
from contextlib import AsyncExitStack

import pytest
import torch

import tqasync
from tests.durable.controllers import restartable
from tests.rl.queues import groups, stream
from tqasync import ConfigError, Full, Timeout

UNIT = 1 << 17
CAPACITY = 16


@pytest.fixture
async def tq():
    async with tqasync.open(capacity=CAPACITY * UNIT) as queue:
        yield queue


def rows(count, units=1):
    return {"x": torch.ones(count, units * UNIT, dtype=torch.uint8)}


async def fill(tq, partition="train", count=CAPACITY, task="update"):
    await tq.declare(partition, tasks=[task])
    for _ in range(count):
        await tq.put(partition, rows(1))


async def held(tq):
    return (await tq.status()).bytes // UNIT


async def enter(tq, units, partition="train", **arguments):
    group = tq.group(partition, "g", reserve=units and units * UNIT, **arguments)
    return await group.__aenter__()


async def leave(group):
    await group.__aexit__(None, None, None)


# Reserves


async def test_a_reserve_is_the_groups_own_until_it_is_used_or_the_group_ends(tq):
    group = await enter(tq, 12)
    with pytest.raises(Timeout, match=r"1\.5 MB of that is the `reserve` of running groups"):
        await enter(tq, 5, timeout=0)
    await asyncio.gather(group.put(rows(4)), group.put(rows(3)), group.put(rows(1)))
    await tq.put("other", rows(4), timeout=0)
    with pytest.raises(Timeout):
        await tq.put("other", rows(1), timeout=0)
    await leave(group)
    await tq.put("other", rows(4), timeout=0)


async def test_a_put_within_its_reserve_fits_when_others_have_filled_twice_the_capacity(tq):
    async with tq.group("train", 0, reserve=8 * UNIT) as reserved, tq.group("train", 1) as other:
        await other.put(rows(24))
        with pytest.raises(Full):
            await other.put(rows(1))
        await asyncio.gather(reserved.put(rows(4)), reserved.put(rows(3)), reserved.put(rows(1)))
        with pytest.raises(Full):
            await reserved.put(rows(1))


@pytest.mark.parametrize("end", ["drop_group", "delete"])
async def test_a_group_that_is_ended_gives_its_reserve_back(tq, waiting, end):
    await enter(tq, CAPACITY)
    put = await waiting(tq.put("other", rows(CAPACITY)))
    await (tq.drop_group("train", "g") if end == "drop_group" else tq.delete("train"))
    await put


async def test_a_prompt_is_no_reason_to_enter_without_the_reserve(tq):
    await tq.put("prompts", {"x": [0]})
    await tq.put("other", rows(12))
    async with tq.stream("prompts", task="roll", fields=["x"], batch_size=1) as prompts:
        _, prompt = await anext(prompts)
        with pytest.raises(Timeout, match="no room"):
            await enter(tq, 8, consumes=prompt, timeout=0)
        await tq.release(prompt)


async def test_small_puts_and_groups_leave_their_room_to_a_waiting_reserve(tq, waiting):
    await fill(tq, "other", 12)
    reading = asyncio.Queue()

    async def consume():
        async for _ in tq.stream("other", task="update", fields=["x"], batch_size=1):
            await reading.get()

    await waiting(consume())
    large = await waiting(enter(tq, 10))
    with pytest.raises(Timeout, match="kept for an earlier group's `reserve`"):
        await tq.put("other", rows(1), timeout=0)
    later = [
        await waiting(call)
        for call in (enter(tq, 1, "other"), enter(tq, 1), tq.put("other", rows(1)))
    ]
    await tq.put("weights", rows(1), timeout=0)
    for _ in range(7):
        reading.put_nowait(None)
    await large
    assert not any(task.done() for task in later)
    await leave(large.result())
    await asyncio.gather(*later)


async def test_a_waiting_reserve_keeps_no_row_from_a_consumer_that_needs_it(tq, waiting):
    await fill(tq, "other", 7)
    await enter(tq, 1, "third")
    step = await waiting(anext(tq.stream("other", task="update", fields=["x"], batch_size=8)))
    await waiting(enter(tq, 10))
    await tq.put("other", rows(1), timeout=0)
    await step


async def test_a_reserve_that_can_never_fit_is_refused_at_once(tq, waiting):
    await tq.declare("train", capacity=4 * UNIT, max_staleness=0, groups_per_version=1)
    await enter(tq, None)
    await waiting(enter(tq, None))
    with pytest.raises(Full, match="reserve of 640 KB can never fit in partition 'train'"):
        await enter(tq, 5)
    for wrong in (0, -1, "much"):
        with pytest.raises(ConfigError, match="not a size"):
            tq.group("train", 0, reserve=wrong)


async def test_a_reserve_outlasts_a_restart_and_is_not_restored(tmp_path):
    with restartable(tmp_path, capacity=CAPACITY * UNIT) as controller:
        async with (
            tqasync.connect(controller.address) as tq,
            tq.group("train", 0, reserve=12 * UNIT) as group,
        ):
            await group.put(rows(2))
            for _ in range(2):  # from the facts, and then from the snapshot
                await asyncio.to_thread(controller.restart)
                with pytest.raises(Timeout, match=r"1\.25 MB of that is the `reserve`"):
                    await tq.put("other", rows(5), timeout=0)
            await tq.checkpoint(tmp_path / "saved")
    async with tqasync.open(capacity=CAPACITY * UNIT, restore=tmp_path / "saved") as tq:
        await tq.put("other", rows(CAPACITY), timeout=0)


# A step in hand


async def test_a_trainer_publishes_weights_while_rollouts_keep_the_queue_full(tq):
    async def roll_out(key):
        async with tq.group("train", key, reserve=UNIT) as group:
            await group.put(rows(1))

    await tq.declare("train", tasks=["update"], max_staleness=3, groups_per_version=7)
    rollouts = asyncio.gather(*map(roll_out, range(40)))
    async for _, meta in groups(tq, 7, max_steps=5):
        await tq.put("weights", rows(1, 3), keys=[f"v{meta.step}"], timeout=5)
        await tq.clear("weights")
        await tq.set_version("train", meta.step + 1)
    await rollouts


async def test_only_a_client_with_a_step_in_hand_overdraws_and_only_elsewhere(tq, waiting):
    await fill(tq)
    async with tqasync.connect(tq.address) as other, stream(tq, ack="manual") as trainer:
        with pytest.raises(Timeout):
            await tq.put("weights", rows(1), timeout=0)
        _, meta = await anext(trainer)
        ahead = await waiting(other.put("weights", rows(1)))
        await other.status()
        with pytest.raises(Timeout):
            await tq.put("train", rows(1), timeout=0)
        await tq.put("weights", rows(2), timeout=0)
        await leave(await enter(tq, None, "weights", timeout=0))
        await tq.ack(meta)
        with pytest.raises(Timeout):
            await tq.put("weights", rows(1), timeout=0)
        assert not ahead.done()
        ahead.cancel()


async def test_a_put_overdraws_after_a_larger_one_that_its_partition_holds_only_once(tq, waiting):
    await tq.declare("weights", capacity=6 * UNIT)
    await fill(tq)
    async with stream(tq, ack="manual") as trainer:
        puts = [await waiting(tq.put("weights", rows(count), timeout=5)) for count in (4, 1)]
        await anext(trainer)
        await asyncio.gather(*puts)
    assert len(await tq.find("weights")) == 5


async def test_a_put_overdraws_while_its_callers_group_awaits_admission(tq, waiting):
    await tq.declare("out", max_staleness=0, groups_per_version=1)
    async with tq.group("out", 0) as group:
        await group.put({"y": [0]})
    await fill(tq, count=CAPACITY - 1)
    async for _ in stream(tq, max_steps=1):
        second = await waiting(enter(tq, None, "out"))
        await tq.put("out", rows(2), timeout=0)
        second.cancel()


async def test_an_overdraft_ends_at_twice_the_capacity(tq):
    await tq.declare("train", tasks=["update"])
    async with tq.group("train", 0) as group:
        await group.put(rows(30))
    async for _ in stream(tq, max_steps=1):
        with pytest.raises(Full, match="twice the capacity"):
            await tq.put("weights", rows(3))
        await tq.put("weights", rows(2))


async def test_a_step_that_another_task_has_fetched_counts_too(tq):
    await fill(tq)
    async with stream(tq) as trainer:
        await asyncio.create_task(anext(trainer))
        await tq.put("weights", rows(1), timeout=5)  # once backpressure has stalled
        await tq.put("weights", rows(1), timeout=0)
        async with tq.writer("weights", timeout=5) as writer:
            await writer.put(rows(1))


async def test_a_loader_and_the_blocking_calls_overdraw(tq):
    def train():
        dataset = tqasync.StreamingDataset(
            tq.address, "train", task="update", fields=["x"], batch_size=1, max_steps=2
        )
        with tqasync.sync.connect(tq.address) as own, own.writer("log", timeout=5) as writer:
            for _ in tqasync.StreamingDataLoader(dataset):
                own.put("weights", rows(2), timeout=5)
                writer.put(rows(1))

    await fill(tq)
    await asyncio.to_thread(train)
    assert len(await tq.find("weights")) == 4


@pytest.mark.parametrize("call", ["put", "writer", "group", "reserve"])
async def test_a_stage_whose_input_fills_the_queue_goes_at_the_pace_of_the_next(tq, call):
    most = 0

    async def produce():
        await fill(tq, "in", 28, "stage")
        await tq.seal("in")

    async def stage():
        async with AsyncExitStack() as stack:
            own = await stack.enter_async_context(tqasync.connect(tq.address))
            writer = await stack.enter_async_context(own.writer("train"))
            async for _, meta in own.stream("in", task="stage", fields=["x"], batch_size=1):
                if call in ("put", "writer"):
                    await (own.put("train", rows(2)) if call == "put" else writer.put(rows(2)))
                    continue
                arguments = {"reserve": 2 * UNIT, "consumes": meta} if call == "reserve" else {}
                async with own.group("train", 0, **arguments) as group:
                    await group.put(rows(2))
        await tq.seal("train")

    await tq.declare("train", tasks=["update"])
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(produce())
        while await held(tq) < CAPACITY:
            pass
        async with stream(tq) as trainer:
            tasks.create_task(stage())
            async for _ in trainer:
                most = max(most, await held(tq))
    assert (await tq.status()).partitions["train"].tasks["update"].done == 56
    assert most <= CAPACITY + 6


@pytest.mark.parametrize(
    "freed_by", ["a task that is yet to come", "a task at work", "clear", "another partition"]
)
async def test_a_step_in_hand_gives_no_overdraft_while_others_can_make_room(tq, freed_by):
    await tq.put("prompts", {"x": [0, 1]})
    if freed_by == "clear":
        await tq.put("train", rows(CAPACITY - 1))
    else:
        await fill(tq, "other" if freed_by == "another partition" else "train", CAPACITY - 1)
    async with tqasync.connect(tq.address) as other, stream(other) as trainer:
        if freed_by == "a task at work":
            await asyncio.create_task(anext(trainer))
        elif freed_by == "a task that is yet to come":
            await trainer.aclose()
        async for _ in tq.stream("prompts", task="roll", fields=["x"], batch_size=1, max_steps=1):
            with pytest.raises(Timeout, match="no room"):
                await tq.put("train", rows(1), timeout=0)


async def test_of_two_loops_that_wait_for_each_other_the_first_overdraws(tq, waiting):
    async def pass_on(client, source, task, target):
        async for _ in client.stream(source, task=task, fields=["x"], batch_size=1, max_steps=1):
            await has_step[source].wait()
            await client.put(target, rows(1))

    has_step = {"prompts": asyncio.Event(), "train": asyncio.Event()}
    await fill(tq, "prompts", 8, "roll")
    await fill(tq, "train", 8)
    first = await waiting(pass_on(tq, "train", "update", "prompts"))
    second = await waiting(pass_on(tq, "prompts", "roll", "train"))
    has_step["train"].set()
    await waiting(first)
    has_step["prompts"].set()
    await first
    await tq.clear("train")
    await second


async def test_prompts_whose_workers_await_admission_are_no_room_to_wait_for(tq, waiting):
    async def roll_out(own):
        async for _, meta in own.stream("prompts", task="roll", fields=["x"], batch_size=1):
            async with own.group("train", 0, consumes=meta) as group:
                await group.put(rows(1))

    await tq.declare("train", tasks=["update"], max_staleness=0, groups_per_version=2)
    await fill(tq, "prompts", 15, "roll")
    async with tqasync.connect(tq.address) as own:
        worker = await waiting(roll_out(own))
        async for _ in groups(tq, 2, max_steps=1):
            await tq.put("weights", rows(6), timeout=5)
        worker.cancel()
        await asyncio.wait([worker])


async def test_stages_that_all_wait_for_room_do_not_count_on_one_another(tq, waiting):
    async def stage(own):
        async for _ in own.stream("in", task="stage", fields=["x"], batch_size=1, max_steps=1):
            await own.put("out", rows(2))

    await fill(tq, "in", 8, "stage")
    await fill(tq, "train", 8)
    async with tqasync.connect(tq.address) as own:
        first = await waiting(stage(own))
        async for _ in stream(tq, 2, max_steps=1):
            await tq.put("weights", rows(2), timeout=5)
        await tq.clear("weights")
        await first
