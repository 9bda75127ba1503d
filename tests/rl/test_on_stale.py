"""`on_stale="retry"` delivers a stale group's prompt again, and `"wait"` lets none go stale."""

import asyncio

import pytest

import tqasync
from tests.rl.messages import config_for, new_driver, put
from tests.rl.queues import drain, groups, put_group, rewards, roll_out, row_counts, stream, take
from tqasync import ConfigError, Rank, Timeout
from tqasync import _wire as wire

RETRY = {"max_staleness": 0, "on_stale": "retry"}


def prompt_stream(tq, **arguments):
    return tq.stream("prompts", task="roll", fields=["q"], batch_size=1, ack="manual", **arguments)


async def put_prompts(tq, count):
    await tq.declare("prompts", tasks=["roll"])
    meta = await tq.put("prompts", {"q": list(range(count))})
    await tq.seal("prompts")
    return meta


async def roll_out_next(tq, prompts, **arguments):
    batch, meta = await anext(prompts)
    prompt = int(batch["q"])
    await roll_out(tq, prompt, [prompt, prompt], consumes=meta, **arguments)
    return prompt


@pytest.fixture
async def prompts(tq):
    """The stream of one prompt, whose group is finished and so holds it."""
    await put_prompts(tq, 1)
    await tq.declare("train", tasks=["update"], groups_per_version=1, **RETRY)
    async with prompt_stream(tq, max_unacked=1, max_deliveries=1, timeout=0) as source:
        await roll_out_next(tq, source, tags=rewards(1, 1))
        yield source


async def assert_done(tq, prompts):
    assert [meta async for _, meta in prompts] == []
    assert await row_counts(tq, "roll", "prompts") == (1, {})
    assert (await tq.status()).partitions["prompts"].rows == 0


async def test_a_prompt_is_delivered_until_its_group_is_trained_on(tq, prompts):
    for version in (1, 2):
        with pytest.raises(Timeout, match="holds 1 prompt until partition 'train' has trained"):
            await anext(prompts)
        await tq.set_version("train", version)
        assert await roll_out_next(tq, prompts) == 0
    async with groups(tq) as trainer:
        _, meta = await anext(trainer)
        await tq.set_version("train", 3)  # which makes the step in hand stale, as is usual
    assert meta.versions == (2, 2)
    await assert_done(tq, prompts)
    assert await row_counts(tq) == (2, {"stale": 4})


@pytest.mark.parametrize("end", ["filter", "fail", "clear a row", "clear", "seal", "train rows"])
async def test_a_prompt_is_done_when_its_group_ends_in_any_other_way(tq, prompts, end):
    if end == "filter":
        with pytest.raises(Timeout):
            await anext(groups(tq, sampler_options={"drop_uniform": "reward"}, timeout=0))
    elif end == "fail":
        async with groups(tq, max_deliveries=1) as trainer:
            await tq.release((await anext(trainer))[1])
    elif end == "train rows":
        async with stream(tq, 1) as trainer:
            await anext(trainer)
    elif end == "seal":
        await tq.seal("train")
    else:
        await tq.clear("train" if end == "clear" else (await tq.find("train"))[0])
    await tq.set_version("train", 1)
    await assert_done(tq, prompts)


@pytest.mark.parametrize("end", ["delete", "error", "undo", "undo in lockstep"])
async def test_a_prompt_comes_back_when_its_group_is_lost(tq, prompts, end):
    if end == "delete":
        await tq.delete("train")
    elif end == "error":
        await tq.seal("train", error="out of memory")
    else:
        rank = Rank(0, 1) if end == "undo in lockstep" else None
        crashed = groups(tq, rank=rank)
        await take(crashed)
        await tq.set_version("train", 1)
        await crashed.__aexit__(KeyError, KeyError(), None)
        with pytest.raises(Timeout):
            await anext(groups(tq, rank=rank, timeout=0))
    assert (await anext(prompts))[0]["q"].tolist() == [0]


@pytest.mark.parametrize("remove", ["clear", "delete"])
async def test_a_group_outlasts_its_prompt(tq, prompts, remove):
    await getattr(tq, remove)("prompts")
    await tq.set_version("train", 1)
    await tq.seal("train")
    assert await drain(groups(tq)) == []


async def test_a_held_prompt_outlasts_its_worker_a_checkpoint_and_a_loaded_state(tq, tmp_path):
    await put_prompts(tq, 2)
    await tq.declare("train", tasks=["update"], **RETRY)
    async with tqasync.connect(tq.address) as worker, prompt_stream(worker) as prompts:
        await roll_out_next(worker, prompts)
        state = prompts.state_dict()
    await tq.checkpoint(tmp_path / "queue")
    async with tqasync.open() as restored:
        await restored.restore(tmp_path / "queue")
        prompts = prompt_stream(restored)
        await prompts.load_state_dict(state)
        assert await roll_out_next(restored, prompts) == 1
        await restored.set_version("train", 1)
        assert {await roll_out_next(restored, prompts) for _ in range(2)} == {0, 1}


async def test_a_replacing_restore_holds_a_prompt_again_that_was_done_since(tq, prompts, tmp_path):
    await tq.checkpoint(tmp_path / "queue")
    async with groups(tq) as trainer:
        await take(trainer)
    await tq.restore(tmp_path / "queue", replace=True)
    await tq.set_version("train", 1)
    assert await roll_out_next(tq, prompt_stream(tq)) == 0


@pytest.mark.parametrize(
    ("trainer", "steps"),
    [
        ({}, [4, 2]),
        ({"tail": "drop"}, [4]),
        ({"ack_lag": 1}, [4, 2]),
        ({"rank": Rank(0, 1)}, [4, 2]),
    ],
)
async def test_the_end_of_the_prompts_ends_every_stage(tq, trainer, steps):
    async def roll_out_all():
        async with prompt_stream(tq) as prompts, asyncio.TaskGroup() as rollouts:
            async for _, meta in prompts:
                rollouts.create_task(roll_out(tq, meta.ids[0], [0, 1], consumes=meta))
        await tq.seal("train")

    async def score():
        async for _, meta in stream(tq, 4, task="score"):
            await tq.update(meta, {"reward": [0.0] * len(meta)})

    async def train():
        async with groups(tq, 2, fields=["reward"], **trainer) as source:
            return [len(meta) async for _, meta in source]

    await put_prompts(tq, 3)
    await tq.declare("train", tasks=["score", "update"], **RETRY)
    assert (await asyncio.gather(roll_out_all(), score(), train()))[2] == steps
    assert await row_counts(tq, "roll", "prompts") == (3, {})


async def test_ranks_that_are_iterated_in_turn_reach_the_end_of_the_prompts(tq):
    async def in_turn(streams):
        while items := [item for each in streams if (item := await anext(each, None))]:
            for _, meta in items:
                yield meta

    async def roll_out_all():
        async for meta in in_turn([prompt_stream(tq, rank=Rank(rank, 2)) for rank in range(2)]):
            if not all(meta.padding):
                await roll_out(tq, meta.ids[0], [0], consumes=meta)
        await tq.seal("train")

    async def train():
        metas = in_turn([groups(tq, rank=Rank(rank, 2)) for rank in range(2)])
        return [meta.groups[0] async for meta in metas if not all(meta.padding)]

    await put_prompts(tq, 3)
    await tq.declare("train", tasks=["update"], **RETRY)
    assert (await asyncio.gather(roll_out_all(), train()))[1] == [0, 1, 2]


async def test_held_prompts_do_not_count_as_read_ahead_by_a_feed(tq):
    await tq.declare("train", tasks=["update"], **RETRY)
    rows = [{"q": prompt} for prompt in range(3)]
    async with (
        tq.feed("prompts", rows, tasks=["roll"], batch_size=1, ahead=2) as feed,
        prompt_stream(tq) as prompts,
    ):
        await roll_out_next(tq, prompts)
        await feed.wait()


async def test_a_put_of_a_whole_group_is_retried_under_the_same_key(tq):
    await put_prompts(tq, 1)
    await tq.declare("train", tasks=["update"], **RETRY)
    prompts = prompt_stream(tq)
    for version in (0, 1):
        await tq.set_version("train", version)
        _, meta = await anext(prompts)
        with pytest.raises(ConfigError, match="one whole group at a time"):
            await put_group(tq, "a", [version], size=2, consumes=meta)
        await put_group(tq, "a", [version] * 2, consumes=meta)
    assert await take(groups(tq)) == [1, 1]


async def test_a_rollout_that_is_stale_from_its_start_is_warned_of(tq, prompts, caplog):
    await tq.set_version("train", 1)
    async with tq.group("train", 0, consumes=(await anext(prompts))[1]) as group:
        await group.put({"x": [0]}, version=0)
    assert "were stale when it was admitted at version 1" in caplog.text


async def test_a_stream_waits_for_its_first_group(tq, waiting):
    await put_prompts(tq, 1)
    await tq.declare("train", tasks=["update"], **RETRY)
    async with prompt_stream(tq) as prompts:
        _, meta = await anext(prompts)
        for version in (1, 2):
            again = await waiting(anext(prompts))
            await roll_out(tq, "a", [0], consumes=meta)
            await tq.set_version("train", version)
            batch, meta = await again
            assert batch["q"].tolist() == [0]


def read_to_the_end(client, partition, task):
    """A stream that has read a partition's only row, has not acked it, and asks for more."""
    client.put(partition, [{"q": 0}])
    client.call(wire.Seal, partition)
    reader = client.join((partition, task, 0), wire.TaskConfig(("q",), 1), manual=True)
    reader.ask()
    reader.ask()
    return reader


def open_group(client, reader):
    [lease] = reader.leases.values()
    client.call(wire.OpenGroup, "train", "a", consumes=reader.lease_ref(lease, [0]))


@pytest.mark.parametrize("partitions", [["prompts"], ["prompts", "later prompts"]])
def test_a_stream_waits_however_late_its_first_group_is(partitions):
    driver = new_driver()
    client = driver.connect()
    client.declare("train", **RETRY)
    for partition in partitions:
        reader = read_to_the_end(client, partition, "roll")
        driver.wait(3600)
        assert not reader.ended
        open_group(client, reader)
        assert not reader.ended


@pytest.mark.parametrize("cause", ["ack", "another task's group", "seal", "delete"])
def test_a_stream_whose_rows_are_no_prompts_ends_once_that_is_known(cause):
    driver = new_driver()
    client = driver.connect()
    assert read_to_the_end(client, "before", "read").ended
    client.declare("train", **RETRY)
    reader = read_to_the_end(client, "rows", "read")
    assert not reader.ended
    if cause == "ack":
        reader.settle(*reader.leases.values(), [0])
    elif cause == "another task's group":
        open_group(client, read_to_the_end(client, "prompts", "roll"))
    else:
        client.call(wire.Seal if cause == "seal" else wire.Delete, "train")
    assert reader.ended


async def test_a_stream_that_waits_for_its_first_group_says_so(tq):
    await put_prompts(tq, 1)
    await tq.declare("train", tasks=["update"], **RETRY)
    async with prompt_stream(tq, timeout=0) as prompts:
        _, meta = await anext(prompts)
        with pytest.raises(Timeout, match="may be prompts for partition 'train'"):
            await anext(prompts)
        await tq.ack(meta)


async def test_a_first_group_after_the_end_of_its_stream_is_refused(tq):
    await put_prompts(tq, 2)
    await tq.declare("train", tasks=["update"], **RETRY)
    async with prompt_stream(tq, max_steps=1) as prompts:  # which ends by the caller's wish
        [meta] = [meta async for _, meta in prompts]
        await roll_out(tq, "a", [0], consumes=meta)
    await tq.clear("train")
    await tq.put("more", {"q": [0]})
    await tq.seal("more")
    read = {"task": "other", "fields": ["q"], "batch_size": 1, "ack": "manual"}
    async with tq.stream("more", **read) as prompts:
        [meta] = [meta async for _, meta in prompts]
        with pytest.raises(ConfigError, match="ended before its first group"):
            await roll_out(tq, "b", [0], consumes=meta)
        await tq.ack(meta)


async def test_a_stream_waits_for_the_prompt_that_a_deadline_may_give_back(tq, waiting):
    await put_prompts(tq, 1)
    async with prompt_stream(tq) as prompts:
        _, meta = await anext(prompts)
        hung = await tq.group("train", "hung", consumes=meta, deadline=600).__aenter__()
        again = await waiting(anext(prompts))
        await tq.drop_group("train", "hung")
        with pytest.raises(tqasync.LeaseLost):
            await hung.__aexit__(None, None, None)
        await roll_out(tq, "a", [0], consumes=(await again)[1], deadline=600)
        await assert_done(tq, prompts)


async def test_the_held_prompts_of_a_feed_outlast_a_checkpoint_and_an_older_state(tq, tmp_path):
    def feed(tq):
        rows = [{"q": prompt} for prompt in range(2)]
        return tq.feed("prompts", rows, tasks=["roll"], batch_size=1)

    await tq.declare("train", tasks=["update"], **RETRY)
    async with feed(tq), prompt_stream(tq, rank=Rank(0, 1)) as prompts:
        await roll_out_next(tq, prompts)
        state = prompts.state_dict()
        await roll_out_next(tq, prompts)
        await tq.checkpoint(tmp_path / "queue")
    async with tqasync.open() as restored:
        await restored.restore(tmp_path / "queue")
        async with feed(restored):
            with pytest.raises(ConfigError, match=r"holds 2 prompts.*load no state"):
                await prompt_stream(restored, rank=Rank(0, 1)).load_state_dict(state)
            await restored.set_version("train", 1)
            prompts = prompt_stream(restored, rank=Rank(0, 1))
            assert {await roll_out_next(restored, prompts) for _ in range(2)} == {0, 1}


async def test_a_prompt_from_a_shard_is_refused(tq):
    await tq.declare("train", tasks=["update"], **RETRY)
    async with tqasync.DatasetManager(tq, {"prompts": [{"q": 0}]}) as manager:
        shard = await manager.get_dataset_shard("prompts", 0, batch_size=1)
        async for _, meta in shard:
            with pytest.raises(ConfigError, match="reads a shard"):
                await roll_out(tq, "a", [0], consumes=meta)


async def test_a_group_whose_prompt_cannot_come_back_is_refused(tq):
    await tq.declare("train", tasks=["update"], **RETRY)
    with pytest.raises(ConfigError, match="consumes nothing"):
        await roll_out(tq, "a", [0])
    with pytest.raises(ConfigError, match="consumes nothing"):
        await put_group(tq, "a", [0])
    await tq.put("prompts", {"q": [0]}, tags=[{"priority": 1}])
    for name, arguments in {
        "has ack_lag": {"ack_lag": 1},
        "has replicas=None": {"rank": Rank(0, 1, replicas=None)},
        "draws with replacement": {"sampler": "priority"},
    }.items():
        async with tq.stream("prompts", task=name, fields=["q"], batch_size=1, **arguments) as each:
            with pytest.raises(ConfigError, match=name):
                await roll_out_next(tq, each)
    assert (await tq.status()).partitions["train"].rows == 0


async def test_a_declaration_or_a_task_that_does_not_suit_is_refused(tq):
    for message, arguments in {
        "needs groups_per_version": {"on_stale": "wait", "max_staleness": 1},
        "needs max_staleness": {"on_stale": "retry"},
        "must be one of": {"on_stale": "keep"},
        "not among the tasks": {"tasks": ["update"], "paced_by": "train"},
        "paced_by must be": {"paced_by": 1},
    }.items():
        with pytest.raises(ConfigError, match=message):
            await tq.declare("train", **arguments)
    await tq.declare("train", max_staleness=1, groups_per_version=2, on_stale="wait")
    with pytest.raises(ConfigError, match="was declared with on_stale='wait'"):
        await tq.declare("train", on_stale="drop")
    with pytest.raises(ConfigError, match="paced_by"):
        await anext(stream(tq))
    await tq.declare("train", paced_by="update")
    with pytest.raises(ConfigError, match="needs sampler='group'"):
        await anext(stream(tq))


@pytest.fixture
async def trainer(tq):
    """A trainer under "wait", which takes one group for each version."""
    await tq.declare(
        "train", tasks=["update"], max_staleness=1, groups_per_version=1, on_stale="wait"
    )
    async with groups(tq, sampler_options={"drop_uniform": "reward"}, timeout=0) as source:
        yield source


@pytest.mark.parametrize("end", ["finish", "fail", "filter"])
async def test_a_step_waits_for_the_group_that_would_expire(tq, trainer, end):
    slow = await tq.group("train", "slow").__aenter__()
    await roll_out(tq, "first", [0, 0], tags=rewards(0, 1))
    assert await take(trainer) == [0, 0]  # the slow one still has a version to spare
    await tq.set_version("train", 1)
    await roll_out(tq, "second", [1, 1], tags=rewards(0, 1))
    with pytest.raises(Timeout, match="group 'slow', of version 0, is still open"):
        await anext(trainer)
    await slow.put({"x": [2, 2]}, tags=rewards(0, end != "filter"))
    await slow.__aexit__(KeyError if end == "fail" else None, None, None)
    assert await take(trainer) == ([2, 2] if end == "finish" else [1, 1])


async def test_a_step_waits_for_a_group_of_a_fixed_size(tq, trainer):
    await put_group(tq, "slow", [0], size=2, tags=rewards(0))
    await tq.set_version("train", 1)
    await put_group(tq, "quick", [1, 1], tags=rewards(0, 1))
    with pytest.raises(Timeout, match="group 'slow', of version 0, has 1 of its 2 rows"):
        await anext(trainer)
    await put_group(tq, "slow", [0], size=2, tags=rewards(1))
    assert await take(trainer) == [0, 0]


async def test_steps_that_are_repeated_after_set_version_use_up_no_places(tq):
    await tq.declare(
        "train", tasks=["update"], max_staleness=1, groups_per_version=1, on_stale="wait"
    )
    for step in range(3):
        await roll_out(tq, step, [step], timeout=0)
        for error in (KeyError(), None):
            trainer = groups(tq)
            assert await take(trainer) == [step]
            await tq.set_version("train", step + 1)
            await trainer.__aexit__(error and KeyError, error, None)


async def test_a_stage_passes_on_the_group_for_which_the_trainer_waits(tq, waiting):
    pacing = {"max_staleness": 2, "groups_per_version": 1, "on_stale": "wait"}
    await tq.declare("train", tasks=["score", "update"], **pacing)
    await roll_out(tq, "a", [0])
    await tq.set_version("train", 2)
    scoring = await waiting(anext(stream(tq, 8, task="score")))
    training = await waiting(take(groups(tq, fields=["x", "reward"])))
    await tq.update((await scoring)[1], {"reward": [1]})
    assert await training == [0]


def test_the_diagnosis_names_the_group_for_which_a_step_waits():
    driver = new_driver()
    client = driver.connect()
    client.declare(
        "train", tasks=("update",), max_staleness=1, groups_per_version=1, on_stale="wait"
    )
    client.call(wire.OpenGroup, "train", "hung")
    client.call(wire.SetVersion, "train", 1)
    put(client, [1], grouping=wire.FixedGroups(["ready"], 1))
    client.join(("train", "update", 0), config_for(1, batch_size=1, sampler="group")).ask()
    client.send(wire.OpenGroup(driver.new_id(), "train", "next"), print)
    for _ in range(10):
        driver.wait(1)
    assert "group 'hung', of version 0, is still open" in str(client.status().diagnosis)


def test_a_prompt_comes_back_when_lost_rows_of_its_group_are_cleared():
    driver = new_driver()
    client = driver.connect()
    client.declare("train", tasks=("update",), **RETRY)
    [prompt] = client.put("prompts", [{"q": 0}])
    prompts = client.join(("prompts", "roll", 0), wire.TaskConfig(("q",), 1), manual=True)
    prompts.ask()
    [lease] = prompts.begun
    admitted = client.call(wire.OpenGroup, "train", "a", prompts.lease_ref(lease, lease.ids))
    ids = put(client, [1], grouping=admitted.group)
    prompts.give_up(lease, lease.ids)
    client.call(wire.CloseGroup, admitted.id, True)
    driver.machine.set_units({}, own=["another unit"])
    client.call(wire.Clear, "train", wire.pack_ids(ids))
    prompts.ask()
    assert [list(each.ids.values()) for each in prompts.begun] == [[prompt], [prompt]]


async def test_a_resumed_rollout_overtakes_a_prefetched_step(tq, trainer):
    await tq.set_version("train", 1)
    with pytest.raises(Timeout):
        await anext(trainer)
    await roll_out(tq, "new", [1, 1], tags=rewards(0, 1))
    assert (await tq.status()).partitions["train"].tasks["update"].leased == 2
    async with tq.group("train", "resumed") as group:
        await group.put({"x": [0, 0]}, tags=rewards(0, 1), version=0)
        with pytest.raises(Timeout, match="group 'resumed', of version 0"):
            await anext(trainer)
    assert await take(trainer) == [0, 0]


async def test_a_resumed_rollout_that_does_not_fit_is_retried_and_pushes_no_group_out(tq, trainer):
    await put_prompts(tq, 1)
    prompts, tags = prompt_stream(tq, max_unacked=1, max_deliveries=1), rewards(0, 1)
    await roll_out(tq, "old", [7, 7], tags=tags)
    await tq.set_version("train", 1)
    async with tq.group("train", "resumed", consumes=(await anext(prompts))[1]) as group:
        await group.put({"x": [0, 0]}, tags=tags, version=0)
    assert await take(trainer) == [7, 7]
    await tq.set_version("train", 2)
    assert await roll_out_next(tq, prompts, tags=tags) == 0
    assert await take(trainer) == [0, 0]
    await assert_done(tq, prompts)


async def test_the_wait_for_admission_names_the_version_that_a_trainer_has_skipped(tq, trainer):
    for key in range(2):
        await roll_out(tq, key, [key, key], tags=rewards(0, 1))
        await take(trainer)
    with pytest.raises(Timeout, match=r"call set_version\('train', 2\)"):
        await roll_out(tq, 2, [2, 2], timeout=0)
    await tq.set_version("train", 2)
    for key in range(2):
        await roll_out(tq, key, [key, key], timeout=0)
