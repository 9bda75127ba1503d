"""A load rewinds or advances a task exactly, or says why it cannot."""

import asyncio

import pytest

import tqasync
from tests.client.streaming import counts, fill, numbered, reader, rest, take
from tests.resume.runs import (
    ROWS,
    SAMPLERS,
    each_order,
    finish,
    job,
    resumed,
    saved,
    steps,
    unbroken,
)
from tqasync import ConfigError, Rank, Timeout


@each_order
@pytest.mark.parametrize(("at", "then", "dp_size"), [(0, 3, 1), (3, 1, 2), (3, 8, 4), (11, 0, 1)])
async def test_a_queue_that_is_ahead_is_rewound(tq, order, at, then, dp_size):
    all_steps = await unbroken(tq, **order)
    await fill(tq, ROWS, declare=False)
    state = await saved(tq, at, then, **order)
    assert await finish(await resumed(tq, state, dp_size, **order)) == all_steps[at:]
    assert (await counts(tq)).done == ROWS


@each_order
@pytest.mark.parametrize("behind", [0, 5])
async def test_a_queue_that_is_behind_is_advanced_and_frees_what_it_passes(tq, order, behind):
    all_steps = await unbroken(tq, **order)
    await fill(tq, ROWS)
    state = await saved(tq, 6, **order)
    await tq.delete("p")
    await fill(tq, ROWS)
    await saved(tq, behind, **order)
    streams = await resumed(tq, state, **order)
    assert (await tq.status()).partitions["p"].rows == ROWS - 24
    assert (await anext(job(tq, **order)[0]))[1].step == 6
    assert await finish(await resumed(tq, streams[0].state_dict(), **order)) == all_steps[6:]


@each_order
async def test_a_state_can_be_loaded_before_the_rows_are_put_again(tq, order):
    all_steps = await unbroken(tq, **order)
    await fill(tq, ROWS)
    state = await saved(tq, 4, **order)
    async with tqasync.open() as fresh:
        reading = asyncio.create_task(finish(await resumed(fresh, state, 4, **order)))
        for start in range(0, ROWS, 7):
            await fresh.put("other", numbered(5))
            await fresh.put("p", numbered(7, start))
        await fresh.seal("p")
        assert await reading == all_steps[4:]


async def test_a_wait_for_the_rows_of_a_state_says_so(tq):
    await fill(tq, ROWS)
    state = await saved(tq, 4)
    await tq.delete("p")
    (stream,) = await resumed(tq, state, 1, timeout=0.05)
    await fill(tq, 5, seal=False)
    with pytest.raises(Timeout, match="5 of the 16 rows of its loaded state have passed"):
        await anext(stream)
    await tq.seal("p")
    with pytest.raises(ConfigError, match="counts 16 rows, but 5 come before its position"):
        await anext(stream)


async def test_rows_that_a_stage_filters_out_again_are_not_counted(tq):
    async def put_and_filter():
        meta = await tq.put("p", {"raw": list(range(12))})
        await tq.seal("p")
        await tq.clear(meta[[1, 6]])
        await tq.update(meta, numbered(12))

    await put_and_filter()
    state = await saved(tq, 1)
    await tq.delete("p")
    streams = await resumed(tq, state)
    await put_and_filter()
    assert await finish(streams) == [[5, 7, 8, 9], [10, 11]]


@each_order
async def test_a_resumed_run_saves_what_an_unbroken_one_does(tq, order):
    await fill(tq, ROWS, declare=False)
    later = await saved(tq, 7, **order)
    await resumed(tq, job(tq, **order)[0].state_dict(), **order)
    streams = await resumed(tq, await saved(tq, 2, 3, **order), 4, **order)
    await steps(streams, 5)
    assert streams[3].state_dict() == later


@pytest.mark.parametrize("tail", ["pad", "drop"])
async def test_the_tail_is_as_it_would_have_been(tq, tail):
    await fill(tq, 10, declare=False)
    state = await saved(tq, 1, tail=tail)
    expected = await finish(job(tq, tail=tail))
    before = await counts(tq)
    assert await finish(await resumed(tq, state, tail=tail)) == expected
    assert await counts(tq) == before


@pytest.mark.parametrize("gone", ["freed", "cleared"])
async def test_rows_that_are_gone_cannot_be_rewound_to(tq, gone):
    meta = await fill(tq, ROWS, declare=gone == "freed")
    state = await saved(tq, 2, 2)
    await tq.clear(meta[9])
    with pytest.raises(ConfigError, match="freed or cleared; restore a checkpoint"):
        await resumed(tq, state)
    assert await steps(job(tq), 1) == [[16, 17, 18, 19]]


async def test_rows_that_are_gone_from_before_the_state_do_not_matter(tq):
    meta = await fill(tq, 16, declare=False)
    state = await saved(tq, 2, 2)
    await tq.clear(meta[:7])
    assert await finish(await resumed(tq, state)) == [[8, 9, 10, 11], [12, 13, 14, 15]]


async def test_an_order_that_depended_on_timing_is_refused(tq):
    meta = await tq.put("p", {"raw": list(range(12))})
    await tq.update(meta[4:], numbered(8, 4))
    state = await saved(tq, 1, 1)
    await tq.update(meta[:4], numbered(4))
    with pytest.raises(ConfigError, match="depended on timing; restore a checkpoint"):
        await resumed(tq, state)

    await tq.delete("p")
    streams = await resumed(tq, state)
    await fill(tq, 12)
    with pytest.raises(ConfigError, match=r"counts 4 rows, but 8 come.*restore a checkpoint"):
        await anext(streams[0])


async def test_a_partition_with_too_few_rows_is_refused(tq):
    await fill(tq, ROWS)
    state = await saved(tq, 5, **SAMPLERS["window"])
    await tq.delete("p")
    await fill(tq, 10)
    with pytest.raises(ConfigError, match="counts 20 rows, of which only 10 are known"):
        await resumed(tq, state, **SAMPLERS["window"])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({}, "only ranks in lockstep"),
        ({"rank": Rank(0, None)}, "only ranks in lockstep"),
        ({"rank": Rank(0, 1), "sampler": "priority"}, "sampler 'priority' cannot repeat"),
    ],
)
async def test_other_tasks_go_on_where_the_positions_agree_and_are_never_moved(tq, options, reason):
    await tq.put("p", numbered(12), tags=[{"priority": 1.0}] * 12)
    first = reader(tq, **options)
    await take(first)
    old = first.state_dict()
    await take(first), await take(first)
    state = first.state_dict()
    await first.aclose()  # which gives back the step that the state counts

    second = reader(tq, **options)
    with pytest.raises(ConfigError, match=f"{reason}.*restore a checkpoint of the queue first"):
        await second.load_state_dict(old)
    await second.load_state_dict(state)
    batch, meta = await anext(second)
    assert (meta.step, second.state_dict()["rows"]) == (3, 8)
    if "sampler" not in options:
        assert batch["x"].tolist() == [6, 7]


@pytest.mark.parametrize("dp_size", [1, 2])
async def test_groups_go_on_after_a_step_that_was_not_acked(tq, dp_size):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", numbered(24), groups=[row // 2 for row in range(24)], group_size=2)
    await tq.seal("p")
    streams = job(tq, sampler="group")
    await steps(streams, 2)
    for stream in streams:
        await stream.aclose()
    streams = await resumed(tq, streams[0].state_dict(), dp_size, sampler="group")
    assert await finish(streams) == [list(range(16, 24))]
    assert (await tq.status()).partitions["p"].rows == 0


async def test_each_rank_at_its_own_pace_has_a_state_of_its_own(tq):
    def pair():
        return [reader(tq, rank=Rank(rank, None), prefetch=0) for rank in range(2)]

    await fill(tq, 12)
    old = pair()
    assert [await take(old[rank]) for rank in (0, 1, 0)] == [[0, 1], [2, 3], [4, 5]]
    new = pair()
    for before in old:
        await before.aclose()
    for before, after in zip(old, new, strict=True):
        await after.load_state_dict(before.state_dict())
    assert [(await anext(stream))[1].step for stream in new] == [2, 1]
    assert await take(new[0]) == [10, 11]


async def test_one_of_any_number_of_readers_resumes_alone(tq):
    def another():
        return reader(tq, rank=Rank(0, 1, replicas=None))

    await fill(tq, 8)
    first = another()
    await take(first), await take(first)
    second = another()
    await second.load_state_dict(first.state_dict())
    assert await rest(second) == await rest(first) == [[4, 5], [6, 7]]
    assert len(await rest(another())) == 4
