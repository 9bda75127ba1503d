"""What a rollout sees when its deadline passes, its lease times out or its group is dropped."""

import asyncio
import os
import signal
from contextlib import suppress

import pytest
import torch

import tqasync
import tqasync.sync
from tests.client.forked import child, say_and_hang
from tests.durable.controllers import restartable
from tests.proxy import proxy_to
from tests.rl.queues import drain, groups, roll_out, row_counts, take
from tqasync import ConfigError, Disconnected, LeaseLost, Rank, Timeout

SOON = 0.05
"""A deadline that is meant to pass. No test needs anything to happen before it does."""

READ = {"task": "roll", "fields": ["x"], "batch_size": 1}


def prompts(tq, **more):
    return tq.stream("prompts", **READ | {"ack": "manual", "max_unacked": 1} | more)


async def hang():
    await asyncio.Event().wait()


@pytest.fixture
async def tq(tq):
    """A queue with one prompt, and one admission slot."""
    await tq.declare("prompts", keep_dropped=4)
    await tq.put("prompts", {"x": [7], "progress": [None]})
    await tq.seal("prompts")
    await tq.declare("train", tasks=["update"], max_staleness=0, groups_per_version=1)
    return tq


# Deadlines


@pytest.mark.parametrize("ack", ["manual", "auto"])
async def test_a_prompt_whose_deadline_keeps_passing_is_given_up(tq, ack):
    errors = []
    async for _, prompt in prompts(tq, max_deliveries=2, ack=ack):
        try:
            async with tq.group("train", "a", consumes=prompt, deadline=SOON):
                await hang()
        except Timeout as error:
            errors.append(str(error))
    text = "group 'a' of partition 'train' was not complete within its deadline of 0.05 s"
    assert errors == [text] * 2
    assert not asyncio.current_task().cancelling()
    [drop] = (await tq.find("prompts", dropped=True)).drops
    assert (drop.reason, drop.error) == ("failed", f"Timeout: {text}")


async def test_a_block_that_swallows_the_cancellation_still_fails(tq):
    async def stubborn():
        async with tq.group("train", "a", deadline=SOON) as group:
            with suppress(asyncio.CancelledError):
                await hang()
            with pytest.raises(Timeout, match="deadline"):
                await group.put({"x": [0]})

    with pytest.raises(Timeout, match="deadline"):
        await stubborn()
    assert not asyncio.current_task().cancelling()
    assert not await tq.find("train")


async def test_a_cancellation_from_outside_at_the_deadline_is_not_swallowed(tq):
    async def cancelled_twice():
        async with tq.group("train", "a", deadline=SOON):
            try:
                await hang()
            finally:
                task.cancel()

    task = asyncio.create_task(cancelled_twice())
    await asyncio.wait([task])
    assert (task.cancelled(), task.cancelling()) == (True, 1)


@pytest.mark.parametrize("puts", [False, True], ids=["exit", "put"])
async def test_a_block_that_has_not_heard_of_its_deadline_is_refused_with_it(tq, puts):
    async def block_the_loop():
        async with tq.group("train", "a", deadline=SOON) as group:
            with other.group("train", "waits for its slot"):
                pass
            if puts:
                await group.put({"x": [0]})

    with tqasync.sync.connect(tq.address) as other, pytest.raises(Timeout, match="deadline"):
        await block_the_loop()
    assert not await tq.find("train")
    assert not asyncio.current_task().cancelling()


async def test_a_completed_block_is_not_cancelled_later(tq):
    await roll_out(tq, "a", [0], deadline=60)
    assert await take(groups(tq)) == [0]
    assert not tq._client.connection.open_groups


async def test_a_blocking_group_raises_at_its_next_put_and_at_its_exit(tq):
    def too_slow(own):
        with own.group("train", "a", deadline=SOON) as group:
            with own.group("train", "waits for its slot"):
                pass
            with pytest.raises(Timeout, match="deadline"):
                group.put({"x": [0]}, timeout=60)

    with tqasync.sync.connect(tq.address) as own, pytest.raises(Timeout, match="deadline"):
        too_slow(own)


def freeze_in_a_group(pipe, address):
    async def work():
        async with tqasync.connect(address) as tq, prompts(tq, max_unacked=2) as source:
            _, prompt = await anext(source)
            asking = asyncio.ensure_future(anext(source))  # a request that it leaves behind
            try:
                async with tq.group("train", "a", consumes=prompt, deadline=SOON):
                    pipe.send("running")
                    os.kill(os.getpid(), signal.SIGSTOP)
                    await hang()
            except Timeout as error:
                asking.cancel()
                say_and_hang(pipe, str(error))

    asyncio._set_running_loop(None)
    asyncio.run(work())


async def test_a_frozen_process_loses_its_slot_and_its_prompt(tq):
    with child(freeze_in_a_group, tq.address) as frozen:
        frozen.hear()
        async with prompts(tq) as source:
            await roll_out(tq, "a", [1], consumes=(await anext(source))[1])
        await asyncio.to_thread(os.waitid, os.P_PID, frozen.process.pid, os.WSTOPPED)
        os.kill(frozen.process.pid, signal.SIGCONT)
        assert "deadline" in frozen.hear()
    assert await take(groups(tq)) == [1]


async def test_a_hung_block_ends_at_its_deadline_even_without_a_controller():
    async def orphaned():
        async with own.group("train", "a", deadline=0.3):
            await tq.aclose()
            await hang()

    async with tqasync.open() as tq, tqasync.connect(tq.address) as own:
        with pytest.raises((Disconnected, Timeout)):
            await orphaned()


async def test_the_end_of_a_group_is_reported_by_the_next_controller_if_need_be(tmp_path):
    with restartable(tmp_path) as controller:
        async with (
            proxy_to(controller.address) as proxy,
            tqasync.connect(proxy.address) as own,
            tqasync.connect(controller.address) as operator,
        ):
            dropped = await own.group("train", "dropped").__aenter__()
            running = await own.group("train", "running", deadline=60).__aenter__()
            proxy.losing = "replies"
            await operator.drop_group("train", "dropped")
            controller.restart()
            proxy.cut()
            with pytest.raises(LeaseLost, match="drop_group"):
                await dropped.__aexit__(None, None, None)
            await running.__aexit__(None, None, None)


@pytest.mark.parametrize("seconds", [0, -1, float("nan"), "1", True])
async def test_a_limit_must_be_a_positive_number(tq, seconds):
    with pytest.raises(ConfigError, match="deadline must be None or a positive number"):
        tq.group("train", "a", deadline=seconds)
    with pytest.raises(ConfigError, match="lease_timeout must be None or a positive number"):
        prompts(tq, lease_timeout=seconds)


@pytest.mark.parametrize(
    ("arguments", "warns"), [({}, True), ({"max_deliveries": 1}, False), ({"max_steps": 1}, False)]
)
async def test_a_prompt_that_comes_back_after_its_streams_end_is_warned_of(
    tq, caplog, arguments, warns
):
    stream = prompts(tq, max_unacked=None, **arguments)
    [prompt] = [meta async for _, meta in stream]
    with suppress(Timeout):
        async with tq.group("train", "a", consumes=prompt, deadline=SOON):
            await hang()
    await tq.status()  # whose answer follows the warning
    assert ("give the stream `max_unacked`" in caplog.text) == warns


async def test_a_group_that_outlives_an_automatic_ack_is_told_to_ack_by_hand(tq):
    [prompt] = [meta async for _, meta in tq.stream("prompts", **READ)]
    with pytest.raises(LeaseLost, match="give ack='manual'"):
        await roll_out(tq, "a", [0], consumes=prompt)


# drop_group


async def test_another_client_ends_a_running_group_and_its_label_serves_again(tq):
    async with tqasync.connect(tq.address) as other, prompts(tq) as own:
        _, lost = await anext(own)
        old = await tq.group("train", "a", consumes=lost).__aenter__()
        await old.put({"x": [0]}, keys=["a0"])
        await other.drop_group("train", "a")
        async with prompts(other) as source:
            _, prompt = await anext(source)
            async with other.group("train", "a", consumes=prompt) as new:
                await new.put({"x": [1]}, keys=["a0"])
                for late in (
                    old.put({"x": [2]}, keys=["a0"]),
                    tq.update(lost, {"progress": ["late"]}),
                    tq.put("out", {"x": [3]}, consumes=lost),
                    old.__aexit__(None, None, None),
                ):
                    with pytest.raises(LeaseLost, match=r"group 'a' .* was ended by drop_group"):
                        await late
        with pytest.raises(LeaseLost, match="drop_group"):
            await tq.ack(lost)
    assert await take(groups(tq)) == [1]
    assert list((await tq.get(prompt))["progress"]) == [None]


async def test_the_key_of_a_dropped_block_may_name_a_group_of_a_fixed_size(tq):
    await tq.group("train", "a").__aenter__()
    await tq.drop_group("train", "a")
    await tq.put("train", {"x": [1, 2]}, groups=["a", "a"], group_size=2)
    assert await take(groups(tq, timeout=0)) == [1, 2]


async def test_a_group_that_fails_after_a_wait_for_admission_is_a_failed_delivery(tq, waiting):
    first = await tq.group("train", "first").__aenter__()
    async with prompts(tq, max_deliveries=1) as source:
        second = tq.group("train", "second", consumes=(await anext(source))[1])
        entering = await waiting(second.__aenter__())
        await first.__aexit__(KeyError, KeyError(), None)
        await entering
        await tq.drop_group("train", "second")
    assert await row_counts(tq, "roll", "prompts") == (0, {"failed": 1})


async def test_a_put_under_way_when_its_group_ends_writes_nothing(tq):
    group = await tq.group("train", "a").__aenter__()
    large = {"x": torch.ones(1, 1 << 18)}  # which reserves its room, and commits a round trip later
    outcomes = await asyncio.gather(
        group.put(large),
        tq.drop_group("train", "a"),
        group.__aexit__(None, None, None),
        return_exceptions=True,
    )
    assert list(map(type, outcomes)) == [LeaseLost, type(None), LeaseLost]
    assert (await tq.status()).partitions["train"].bytes == 0


async def test_a_dropped_block_that_hangs_is_still_cancelled_at_its_deadline(tq):
    async def dropped():
        async with tq.group("train", "a", deadline=0.3):
            await tq.drop_group("train", "a")
            await hang()

    with pytest.raises((LeaseLost, Timeout)):
        await dropped()


async def test_a_rollout_cannot_update_a_prompt_whose_stream_has_closed(tq):
    async with prompts(tq) as dispatcher:
        _, prompt = await anext(dispatcher)
        group = await tq.group("train", "a", consumes=prompt).__aenter__()
    for late in tq.update(prompt, {"progress": ["late"]}), group.__aexit__(None, None, None):
        with pytest.raises(LeaseLost, match="their stream has closed"):
            await late


async def test_a_put_in_a_group_times_out_without_ending_the_group(tq, monkeypatch):
    storage = tq._client.writes._storage
    async with tq.group("train", "a") as group:
        with monkeypatch.context() as stalled:
            stalled.setattr("tqasync._client.fetch.storage.SLACK", 0)
            stalled.setattr(storage, "put_now", lambda buffers: None)
            stalled.setattr(tq._client.writes._uploads, "store", lambda plans: hang())
            with pytest.raises(Timeout, match="storage"):
                await group.put({"x": [0]}, timeout=0.01)
        await group.put({"x": [1]})
    assert await take(groups(tq)) == [1]


# lease_timeout


async def test_a_slow_consumer_loses_its_rows_and_its_stream_goes_on(tq):
    async with prompts(tq, lease_timeout=SOON) as slow, prompts(tq) as other:
        _, lost = await anext(slow)
        await tq.ack((await anext(other))[1])
        for late in tq.ack(lost), tq.update(lost, tags=[{}]), roll_out(tq, 0, [0], consumes=lost):
            with pytest.raises(LeaseLost, match=r"lease_timeout=0\.05 s"):
                await late
        await tq.release(lost)
        assert await drain(slow) == []
    assert await row_counts(tq, "roll", "prompts") == (1, {})


@pytest.mark.parametrize("ack", ["next", "exit", "exit after the end"])
async def test_an_automatic_ack_that_is_too_late_raises(tq, ack):
    async def too_slow():
        lag = int(ack == "exit after the end")
        async with tq.stream("prompts", **READ, lease_timeout=0.15, ack_lag=lag) as slow:
            await (drain(slow) if lag else anext(slow))
            assert await drain(tq.stream("prompts", **READ)) == [[7]]
            if ack == "next":
                await anext(slow)

    with pytest.raises(LeaseLost, match="lease_timeout"):
        await too_slow()


async def test_a_step_that_timed_out_before_it_was_yielded_is_passed_over(tq, waiting):
    await tq.declare("p", tasks=["roll"])
    async with tq.stream("p", **READ, ack="manual", lease_timeout=SOON) as frozen:
        asking = await waiting(drain(frozen))
        with tqasync.sync.connect(tq.address) as other:  # which blocks this loop
            other.put("p", {"x": [0]})
            other.seal("p")
            assert [batch["x"].item() for batch, _ in other.stream("p", **READ)] == [0]
            other.put("reuses its memory", {"x": [1]})
        assert await asking == []


@pytest.mark.parametrize("workers", [0, 1])
async def test_a_loader_that_is_too_slow_raises(tq, workers):
    dataset = tqasync.StreamingDataset(tq.address, "prompts", **READ, lease_timeout=0.2)

    def too_slow():
        with tqasync.StreamingDataLoader(dataset, num_workers=workers) as loader:
            for _ in loader:
                assert len(list(other.stream("prompts", **READ))) == 1

    with tqasync.sync.connect(tq.address) as other, pytest.raises(LeaseLost, match="lease_timeout"):
        too_slow()


async def test_a_prompt_that_is_held_for_a_retry_does_not_time_out(tq):
    await tq.declare("retried", tasks=["update"], max_staleness=0, on_stale="retry")
    async with prompts(tq, lease_timeout=SOON) as source:
        async for _, prompt in source:
            with suppress(LeaseLost):  # on a machine that is too busy
                async with tq.group("retried", "a", consumes=prompt) as group:
                    await group.put({"x": [0]})
                break
        with pytest.raises(Timeout, match="deadline"):  # which comes after the lease's time
            async with tq.group("train", "later", deadline=SOON):
                await hang()
        status = (await tq.status()).partitions["prompts"].tasks["roll"]
        assert (status.leased, status.done) == (1, 0)
        with pytest.raises(Timeout):
            await anext(tq.stream("prompts", **READ, timeout=0))


async def test_a_rank_takes_no_lease_timeout(tq):
    with pytest.raises(ConfigError, match="leave out lease_timeout, or `rank`"):
        prompts(tq, rank=Rank(0, None), lease_timeout=1)
    async with tqasync.DatasetManager(tq, {"data": [{"x": 0}]}) as manager:
        with pytest.raises((ConfigError, TypeError), match="lease_timeout"):
            await manager.get_dataset_shard("data", Rank(0, 1), batch_size=1, lease_timeout=1)


# Waiting for admission


async def test_a_prompt_that_only_waited_for_admission_has_not_failed(tq, waiting):
    await roll_out(tq, "takes the one slot", [0])
    for _ in range(2):
        async with prompts(tq, max_deliveries=1) as source:
            rollout = await waiting(roll_out(tq, "a", [1], consumes=(await anext(source))[1]))
            rollout.cancel()
            await asyncio.wait([rollout])
    assert await row_counts(tq, "roll", "prompts") == (0, {})


async def test_a_worker_is_not_told_to_ack_prompts_that_its_groups_will_consume(tq):
    await tq.put("more", {"x": [0, 1, 2]})
    stream = tq.stream("more", **READ, ack="manual", max_unacked=2, timeout=SOON)

    async def take_prompt():
        while True:
            with suppress(Timeout):
                return (await anext(stream))[1]

    first, second = await take_prompt(), await take_prompt()
    async with tq.group("train", "a", consumes=first):
        with pytest.raises(Timeout, match="=2: 1 in running groups, ack or release some"):
            await anext(stream)
        entering = asyncio.create_task(roll_out(tq, "b", [0], consumes=second))
        await tq.status()  # which lets that task send its request
        with pytest.raises(Timeout, match=r"running groups, 1 in .* wait for admission or room$"):
            await anext(stream)
    await entering


# Progress on the prompt's row


async def resume(tq, *, turns, then=None):
    """Take the prompt, and go on with its rollout until that has so many turns."""
    async with prompts(tq, fields=["x", "progress"]) as source:
        batch, prompt = await anext(source)
        async with tq.group("train", "a", consumes=prompt) as group:
            saved = batch["progress"][0] or {"version": group.version, "turns": []}
            while len(saved["turns"]) < turns:
                saved["turns"].append(torch.tensor([group.version]))
                await tq.update(prompt, {"progress": [saved]})
            if then:
                await then()
            await group.put({"x": [torch.cat(saved["turns"])]}, version=saved["version"])


def hang_after_two_turns(pipe, address):
    async def work():
        async with tqasync.connect(address) as tq:
            await resume(tq, turns=2, then=lambda: say_and_hang(pipe, "saved"))

    asyncio._set_running_loop(None)
    asyncio.run(work())


@pytest.mark.parametrize("after", ["a kill", "a checkpoint"])
async def test_another_worker_goes_on_from_the_progress_on_a_prompt(tmp_path, after):
    async with tqasync.open(grace=0.05) as tq, tqasync.open() as restored:
        await tq.put("prompts", {"x": [7], "progress": [None]})
        await tq.seal("prompts")
        await tq.declare("train", tasks=["update"], max_staleness=1, groups_per_version=1)
        with child(hang_after_two_turns, tq.address) as worker:
            worker.hear()
            await tq.set_version("train", 1)
            await tq.checkpoint(tmp_path)
        if after == "a checkpoint":
            await restored.restore(tmp_path)
        queue = restored if after == "a checkpoint" else tq
        await resume(queue, turns=3)
        batch, meta = await anext(groups(queue))
        assert (batch["x"][0].tolist(), meta.versions) == ([0, 0, 1], (0,))
        assert await row_counts(queue, "roll", "prompts") == (1, {})
