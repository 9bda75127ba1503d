"""Who gets which rows, in each of the four ways to consume a task."""

import asyncio

import pytest
import torch

import tqasync
from tests.client.streaming import (
    counts,
    fill,
    flat,
    numbered,
    ranks,
    reader,
    rest,
    take,
    waiting,
    xs,
)
from tqasync import ConfigError, LeaseLost, Rank


async def test_each_row_goes_to_one_competitor(tq):
    await fill(tq, 41)
    shares = await asyncio.gather(*(rest(reader(tq)) for _ in range(3)))
    assert all(shares)
    assert sorted(flat(flat(shares))) == list(range(41))


async def test_each_task_gets_every_row(tq):
    await fill(tq, 4, declare=False)
    assert await rest(reader(tq, 3, task="a")) == [[0, 1, 2], [3]]
    assert await rest(reader(tq, 2, task="b")) == [[0, 1], [2, 3]]


async def test_a_prefetched_step_is_recalled_for_an_idle_competitor(tq):
    await fill(tq, 6, seal=False)
    busy, idle = reader(tq, prefetch=4), reader(tq)
    assert await take(busy) == [0, 1]
    assert (await counts(tq)).leased == 6
    assert await take(idle) == [2, 3]
    assert await take(busy) == [4, 5]


async def test_ranks_get_disjoint_rows_and_replicas_the_same(tq):
    await fill(tq, 8)
    members = [Rank(rank, 2, replica, 2) for rank in range(2) for replica in range(2)]
    got = await asyncio.gather(*(rest(reader(tq, rank=rank)) for rank in members))
    assert got == [[[0, 1], [4, 5]]] * 2 + [[[2, 3], [6, 7]]] * 2
    assert (await tq.status()).bytes == 0


@pytest.mark.parametrize("sampler", ["fifo", "shuffle"])
async def test_a_steps_rows_depend_on_the_global_batch_and_not_on_its_split(tq, sampler):
    await fill(tq, 26, declare=False)
    orders = []
    for dp_size, micro, prefetch in [(1, None, 0), (2, 1, 2), (4, 2, 7), (8, None, 1)]:
        steps = [[] for _ in range(4)]
        options = {"micro_batch_size": micro, "prefetch": prefetch, "sampler": sampler}
        for stream in ranks(tq, dp_size, 8 // dp_size, task=f"over {dp_size}", **options):
            async for batch, meta in stream:
                steps[meta.step] += batch["x"][~torch.tensor(meta.padding)].tolist()
        orders.append(steps)
    assert orders == [orders[0]] * 4
    assert sorted(flat(orders[0])) == list(range(26))


async def test_a_rank_reaches_its_end_while_another_pauses_or_has_yet_to_join(tq):
    await fill(tq, 6)
    first, paused, late = ranks(tq, 3, 1)
    assert await take(paused) == [1]
    assert await rest(first) == [[0], [3]]
    assert await rest(late) == [[2], [5]]
    assert await rest(paused) == [[4]]


async def test_a_step_is_done_when_every_rank_and_replica_has_acked_it(tq):
    await fill(tq, 4)
    seen = []
    for rank, replica in [(0, 0), (1, 0), (0, 1), (1, 1)]:
        await rest(reader(tq, rank=Rank(rank, 2, replica, 2)))
        partition = (await tq.status()).partitions["p"]
        seen.append((partition.tasks["t"].done, partition.rows))
    assert seen == [(0, 4), (0, 4), (0, 4), (4, 0)]


@pytest.mark.parametrize("change", ["update", "clear"])
async def test_a_later_change_cannot_make_replicas_disagree(tq, change):
    meta = await fill(tq, 2, seal=False)
    early, late = (reader(tq, rank=Rank(0, 1, replica, 2)) for replica in range(2))
    assert await take(early) == [0, 1]
    await (tq.update(meta, numbered(2, 70)) if change == "update" else tq.clear(meta))
    await tq.put("p", numbered(2, 90))  # this would take the place of bytes that were freed
    assert await take(late) == [0, 1]


async def test_without_dp_size_each_rank_takes_rows_at_its_own_pace(tq):
    await fill(tq, 10)
    fast, fast_twin, slow, slow_twin = (
        reader(tq, rank=Rank(rank, None, replica, 2), ack="manual")
        for rank in range(2)
        for replica in range(2)
    )
    assert await take(slow) == [0, 1]
    ahead = await rest(fast)
    assert sorted(flat(ahead)) == list(range(2, 10))
    assert await rest(fast_twin) == ahead
    assert await rest(slow_twin) == [[0, 1]]
    assert await rest(slow) == []


@pytest.mark.parametrize("dp_size", [1, None])
async def test_without_replicas_any_number_of_readers_start_at_the_first_step(tq, dp_size):
    await fill(tq, 5)
    for _ in range(3):
        stream = reader(tq, rank=Rank(0, dp_size, replicas=None))
        assert [(xs(item), item[1].step) async for item in stream] == [
            ([0, 1], 0),
            ([2, 3], 1),
            ([4], 2),
        ]
    assert (await tq.status()).partitions["p"].rows == 5
    await tq.clear("p")
    assert (await tq.status()).bytes == 0


async def test_a_reader_that_fails_does_not_disturb_the_other_free_readers(tq):
    await fill(tq, 8)
    stays, fails, other = (
        reader(tq, rank=Rank(dp_rank, 2, replicas=None)) for dp_rank in (0, 0, 1)
    )
    assert await take(stays) == [0, 1]
    await fail_in(fails)
    assert await rest(stays) == [[4, 5]]
    assert await rest(other) == [[2, 3], [6, 7]]


async def fail_in(stream):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with stream:
            await anext(stream)
            raise ZeroDivisionError


async def fail_in_a_stream(tq):
    await fail_in(reader(tq, rank=Rank(1, 2)))


async def fail_in_a_queue(tq):
    with pytest.raises(ZeroDivisionError):  # noqa: PT012
        async with tqasync.connect(tq.address) as other:
            await anext(reader(other, rank=Rank(1, 2)))
            raise ZeroDivisionError


async def take_the_rank_twice(tq):
    old = reader(tq, rank=Rank(1, 2))
    await anext(old)
    async with reader(tq, rank=Rank(1, 2)):
        with pytest.raises(LeaseLost, match="newcomer"):
            await anext(old)


@pytest.mark.parametrize("lose", [fail_in_a_stream, fail_in_a_queue, take_the_rank_twice])
async def test_a_lost_member_voids_partial_acks_and_all_resume_together(tq, lose):
    await fill(tq, 12, seal=False)
    await asyncio.gather(*map(rest, ranks(tq, 2, max_steps=1)))
    survivor = reader(tq, rank=Rank(0, 2))
    assert [await take(survivor), await take(survivor)] == [[4, 5], [8, 9]]
    blocked = await waiting(tq, anext(survivor))

    await lose(tq)
    with pytest.raises(LeaseLost, match="dp_rank 1 of task 't' in partition 'p'"):
        await blocked
    with pytest.raises(LeaseLost):
        await anext(survivor)

    await tq.seal("p")
    resumed = [[(item[1].step, xs(item)) async for item in stream] for stream in ranks(tq, 2)]
    assert resumed == [[(1, [4, 5]), (2, [8, 9])], [(1, [6, 7]), (2, [10, 11])]]


async def test_data_lost_on_one_rank_stops_the_others_and_clearing_lets_them_resume(tmp_path):
    async with tqasync.open(tmp_path) as tq:
        await tq.put("p", numbered(1))
        before = set(tmp_path.rglob("*"))
        lost = await tq.put("p", numbered(1, 1))
        [blob] = [path for path in set(tmp_path.rglob("*")) - before if path.is_file()]
        blob.unlink()
        await tq.put("p", numbered(1, 2))
        await tq.seal("p")

        lucky, unlucky = ranks(tq, 2, 1)
        assert await take(lucky) == [0]
        with pytest.raises(tqasync.DataLost) as caught:
            await anext(unlucky)
        assert caught.value.ids == lost.ids
        with pytest.raises(LeaseLost, match="dp_rank 1"):
            await anext(lucky)

        await tq.clear(lost)
        assert [await rest(stream) for stream in ranks(tq, 2, 1)] == [[[0]], [[2]]]


async def test_a_failure_in_one_dp_rank_at_its_own_pace_spares_the_others(tq):
    await fill(tq, 4)
    other = reader(tq, rank=Rank(1, None, 0, 2), prefetch=0)
    twin = reader(tq, rank=Rank(0, None, 0, 2), prefetch=0)
    assert [await take(other), await take(twin)] == [[0, 1], [2, 3]]
    await fail_in(reader(tq, rank=Rank(0, None, 1, 2)))
    with pytest.raises(LeaseLost, match="dp_rank 0 replica 1"):
        await anext(twin)
    assert await rest(other) == [[2, 3]]


async def test_a_bare_break_on_one_rank_does_not_evict_the_others(tq):
    await fill(tq, 8)
    other = reader(tq, rank=Rank(1, 2))
    assert await take(other) == [2, 3]
    async for _ in reader(tq, rank=Rank(0, 2)):
        break
    assert await rest(other) == [[6, 7]]
    assert await rest(reader(tq, rank=Rank(0, 2))) == [[0, 1], [4, 5]]
    assert (await counts(tq)).done == 8


async def test_a_row_that_a_rank_released_comes_once_after_a_restart(tq):
    await fill(tq, 4)
    first, second = ranks(tq, 2, prefetch=0)
    _, meta = await anext(first)
    await tq.release(meta[0])
    await fail_in(second)
    assert sorted(flat([flat(await rest(stream)) for stream in ranks(tq, 2)])) == [0, 1, 2, 3]


async def test_a_row_that_a_replica_released_cannot_be_consumed_by_its_twin(tq):
    await fill(tq, 2)
    twins = [reader(tq, rank=Rank(0, 1, replica, 2)) for replica in range(2)]
    (batch, kept), (_, given_back) = [await anext(stream) for stream in twins]
    await tq.release(given_back)
    with pytest.raises(LeaseLost, match="nothing was written"):
        await tq.put("out", batch, consumes=kept)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"batch_size": 4}, "batch_size=4 where they have 2"),
        ({"micro_batch_size": 1}, "micro_batch_size=1"),
        ({"fields": ["y"]}, "fields="),
        ({"rank": Rank(0, 2)}, "dp_size=2"),
        ({"sampler": "shuffle"}, "sampler='shuffle'"),
        ({"tail": "drop"}, "tail='drop'"),
    ],
)
async def test_a_consumer_that_disagrees_with_the_attached_ones_is_refused(tq, options, named):
    await fill(tq, 4)
    attached = reader(tq)
    assert await take(attached) == [0, 1]
    with pytest.raises(ConfigError, match=named):
        await anext(reader(tq, **options))
    assert await rest(attached) == [[2, 3]]


async def test_with_nobody_attached_arguments_may_change_and_steps_are_formed_anew(tq):
    await fill(tq, 10)
    for stream in ranks(tq, 2):
        await anext(stream)
        await anext(stream)
        await stream.aclose()
    resumed = [[(item[1].step, xs(item)) async for item in stream] for stream in ranks(tq, 3, 1)]
    assert resumed == [[(1, [4]), (2, [7])], [(1, [5]), (2, [8])], [(1, [6]), (2, [9])]]


async def test_a_task_that_was_not_declared_is_refused(tq):
    await fill(tq, 2)
    with pytest.raises(ConfigError, match=r"no task 'typo'.*\['t'\]"):
        await anext(reader(tq, task="typo"))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"batch_size": 0}, "batch_size"),
        ({"batch_size": 4, "micro_batch_size": 3}, "does not divide"),
        ({"rank": 1}, "rank must be a Rank"),
        ({"tail": "fill"}, "tail"),
        ({"ack": "manual", "ack_lag": 1}, "ack_lag"),
        ({"max_unacked": 1}, "max_unacked"),
        ({"pad": {"y": 0}}, "'y'"),
        ({"fields": "x"}, "fields"),
        ({"timeout": -1}, "timeout"),
    ],
)
async def test_a_wrong_argument_is_refused_before_the_first_batch_is_asked_for(tq, options, named):
    with pytest.raises(ConfigError, match=named):
        reader(tq, **options)
