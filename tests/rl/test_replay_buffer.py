"""A replay buffer's rate limit, and the room of the rows that it evicts."""

import asyncio

import pytest
import torch

import tqasync
from tests.rl import messages
from tests.rl.queues import drain, on_ranks, roll_out, row_counts, stream, take
from tqasync import ConfigError, Rank, Timeout

KB = 1000


def learner(tq, batch_size=4, *, prefetch=0, options=(), ratio=None, **arguments):
    options = dict(options) | ({"samples_per_insert": ratio} if ratio else {})
    return stream(
        tq, batch_size, sampler="priority", sampler_options=options, prefetch=prefetch, **arguments
    )


async def put(tq, rows=1, *, size=1, priority=1, **arguments):
    data = {"x": torch.zeros(rows, size, dtype=torch.uint8)}
    return await tq.put("train", data, tags=[{"priority": priority}] * rows, **arguments)


async def puts_until_one_waits(tq, **arguments):
    """How many puts pass, and why the next one waits."""
    for count in range(200):
        try:
            await put(tq, timeout=0, **arguments)
        except Timeout as error:
            return count, str(error)
    raise AssertionError("no put has waited")


async def test_the_learner_waits_for_rows_and_says_how_many(tq):
    await put(tq, 5)
    async with learner(tq, ratio=2, timeout=0.05) as steps:
        assert [len(await take(steps)) for _ in range(2)] == [4, 4]
        with pytest.raises(
            Timeout, match="samples_per_insert=2, so its next step needs 1 more row"
        ):
            await take(steps)
        await put(tq)
        assert len(await take(steps)) == 4


async def test_producers_wait_for_the_learner_and_say_so(tq, waiting):
    async with learner(tq, ratio=2, options={"min_size": 3}) as steps:
        count, reason = await puts_until_one_waits(tq)
        assert count == 3 + 4  # `min_size`, and the rows for two steps
        assert (
            "until task 'update' takes a step: it is 14 draws behind samples_per_insert=2" in reason
        )
        held = await waiting(put(tq, 50))
        group = await waiting(roll_out(tq, "g", [[0]]))
        [finding] = (await tq.status()).diagnosis
        assert (finding.kind, finding.task) == ("slow_task", "update")
        assert "samples_per_insert" in finding.reason
        _, meta = await anext(steps)
        await held
        await tq.update(meta, tags=[{"priority": 2}] * 4)  # which never waits
        assert not group.done()
    await group  # since no learner is left


async def test_a_reserve_that_waits_for_the_learner_keeps_no_room_from_others(small, waiting):
    capacity = (await small.status()).capacity
    await small.declare("other", tasks=["update"])
    await small.put("other", {"x": [0]})
    async with (
        learner(small, ratio=2),
        small.stream("other", task="update", fields=["x"], batch_size=1),
    ):
        await puts_until_one_waits(small)
        group = await waiting(small.group("train", 0, reserve=capacity).__aenter__(), small)
        assert len(await small.put("other", {"x": [1]}, timeout=0)) == 1
        assert not group.done()
        group.cancel()


async def start_retried_rollouts(tq):
    """Start a task that rolls out four prompts under "retry", and then seals."""

    async def produce():
        async for _, prompt in tq.stream("prompts", task="roll", fields=["x"], batch_size=1):
            async with tq.group("train", 0, consumes=prompt) as group:
                await group.put({"x": [0]}, tags=[{"priority": 1}])
        await tq.seal("train")

    await tq.declare("train", tasks=["update"], max_staleness=1, on_stale="retry")
    await tq.put("prompts", {"x": [0, 1, 2, 3]})
    await tq.seal("prompts")
    return asyncio.create_task(produce())


async def test_held_prompts_end_when_their_drawn_rows_go_stale_in_a_step(tq):
    producer = await start_retried_rollouts(tq)
    async for _, meta in learner(tq, ratio=1, timeout=5):
        assert meta.step == 0
        await tq.set_version("train", 2)
    await producer


@pytest.mark.parametrize("options", [{"samples_per_insert": 2}, {"min_size": 5}])
async def test_held_prompts_end_when_the_learner_needs_more_rows(tq, options):
    producer = await start_retried_rollouts(tq)
    steps = learner(tq, options=options | {"max_times_sampled": 3}, timeout=5)
    draws = sum([len(meta) async for _, meta in steps])
    await producer
    assert draws == 4 * options.get("samples_per_insert", 3)


async def test_waiting_puts_pass_only_as_far_as_the_ratio_allows(tq, waiting):
    async with learner(tq, ratio=2) as steps:
        count, _ = await puts_until_one_waits(tq)
        for row in range(5):
            await waiting(put(tq, keys=[f"small {row}"]))
        await take(steps)
        assert (await tq.status()).partitions["train"].rows == count + 2


@pytest.mark.parametrize(
    ("ratio", "rows", "ranks", "prefetch", "options"),
    [
        (0.25, 1, 1, 0, {}),
        (3, 40, 2, 2, {"min_size": 20}),
        (2, 1, 1, 8, {"max_times_sampled": 2}),
        (1.5, 4, 3, 2, {"max_size": 16}),
    ],
)
async def test_both_sides_keep_the_ratio_until_a_seal_ends_the_stream(
    tq, waiting, ratio, rows, ranks, prefetch, options
):
    await tq.declare("train", tasks=["update"])
    options = options | {"samples_per_insert": ratio}
    learning = await waiting(
        on_ranks(tq, ranks, 4, sampler="priority", sampler_options=options, prefetch=prefetch)
    )
    for _ in range(120 // rows):
        await put(tq, rows)
    await tq.seal("train")
    metas = [meta for rank in await learning for _, meta in rank]
    assert sum(meta.padding.count(False) for meta in metas) == 120 * ratio
    assert (await tq.status()).bytes == 0


async def test_puts_do_not_wait_for_a_learner_that_cannot_draw_or_has_had_its_steps(tq):
    async with learner(tq, ratio=4, max_steps=1) as steps:
        for _ in range(5):
            await put(tq, priority=0, timeout=5)
        await put(tq, timeout=5)
        assert (await puts_until_one_waits(tq))[0] == 0
        await take(steps)
        await put(tq, timeout=5)


async def test_rows_that_were_evicted_before_the_learner_came_earn_no_draws(tq):
    await put(tq, 1000)
    await tq.seal("train")
    steps = await drain(learner(tq, ratio=2, options={"max_size": 9}))
    assert sum(map(len, steps)) == 2 * (9 + 1) + 2 * 4


@pytest.mark.parametrize("rank", [None, Rank(0, 1)])
async def test_draws_that_come_back_are_made_again_after_the_seal(tq, rank):
    await put(tq, 6)
    await tq.seal("train")
    async with learner(tq, ratio=2, prefetch=4, rank=rank) as steps:
        await tq.release((await anext(steps))[1])
        assert sum(map(len, await drain(steps))) == 12


@pytest.mark.parametrize("compacts", [False, True])
def test_the_rate_limit_outlasts_a_restart(compacts):
    driver = messages.new_driver()
    client = driver.connect()
    client.declare("train", tasks=("update",))
    config = messages.config_for(
        1, batch_size=2, sampler="priority", sampler_options={"samples_per_insert": 2}
    )
    steps = client.join(("train", "update", 0), config, prefetch=0)
    messages.put(client, [1] * 4, tags=[{"priority": 1}] * 4)
    steps.ask()
    if compacts:
        driver.compact()
    driver.restart()
    [reason] = driver.machine.ledger.partitions["train"].rate_limits.values()
    assert "6 draws behind" in reason
    for _ in range(4):
        steps.ask()
    assert len(steps.begun) == 4
    assert steps.asking


@pytest.mark.parametrize("ratio", [-1, float("nan"), True, "2", 3])
async def test_a_bad_ratio_is_refused(tq, ratio):
    with pytest.raises(ConfigError, match="samples_per_insert must be"):
        await take(learner(tq, ratio=ratio, options={"max_times_sampled": 2}))


# Evicted rows


@pytest.fixture
async def small():
    async with tqasync.open(capacity=1000 * KB) as tq:
        yield tq


@pytest.mark.parametrize(
    ("tasks", "cause"), [(None, "call declare('train', tasks="), (["update", "log"], "'log'")]
)
async def test_a_buffer_whose_evicted_rows_stay_says_why(small, caplog, tasks, cause):
    await small.declare("train", tasks=tasks)
    async with learner(small, options={"max_size": 2}):
        count, reason = await puts_until_one_waits(small, size=90 * KB)
    assert count == 11
    assert cause in reason
    [warning] = [text for text in caplog.messages if text.startswith("task 'update' has evicted")]
    assert cause in warning


async def test_a_buffer_that_fills_the_capacity_is_not_called_slow(small, waiting):
    await small.declare("train", tasks=["update"])
    async with learner(small, options={"max_size": 11}, prefetch=1):
        _, reason = await puts_until_one_waits(small, size=90 * KB)
        assert "must hold `max_size` rows and a put more" in reason
        await waiting(put(small, size=90 * KB), small)
        [finding] = (await small.status()).diagnosis
        assert (finding.kind, finding.task) == ("full", "update")
        assert "`max_size`" in finding.reason


@pytest.mark.parametrize("rank", [None, Rank(0, 1), Rank(0, 1, replicas=None)])
async def test_the_steps_of_a_learner_that_has_left_give_up_evicted_rows(small, rank):
    await small.declare("train", tasks=["update"])
    await put(small, 5, size=95 * KB)
    async with learner(small, 32, options={"max_size": 5}, prefetch=2, rank=rank) as steps:
        await take(steps)
    for _ in range(16):
        await put(small, size=95 * KB, timeout=5)
    assert await row_counts(small) == (0, {"evicted": 16})


async def test_a_put_says_that_steps_in_hand_pin_evicted_rows(small):
    await small.declare("train", tasks=["update"])
    await put(small, 8, size=90 * KB)
    async with learner(small, 64, options={"max_size": 8}) as steps:
        await take(steps)
        _, reason = await puts_until_one_waits(small, size=90 * KB)
        assert "1 unacked step with rows that it has evicted" in reason
    await put(small, size=90 * KB, timeout=5)


async def test_evicted_rows_are_kept_as_dropped_and_hold_up_no_put(small):
    await small.declare("train", tasks=["update"], keep_dropped=100)
    async with learner(small, options={"max_size": 8}):
        ids = [(await put(small, size=90 * KB, timeout=5)).ids[0] for _ in range(20)]
    meta = await small.find("train", dropped=True)
    assert (meta.ids, {drop.reason for drop in meta.drops}) == (tuple(ids[9:12]), {"evicted"})
