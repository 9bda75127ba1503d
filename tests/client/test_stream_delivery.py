"""When rows count as consumed, and when they come again."""

import asyncio
import pickle

import pytest
import torch

import tqasync
from tests.client.streaming import (
    READ,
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
from tqasync import LeaseLost, Rank

every_mode = pytest.mark.parametrize("rank", [None, Rank(0, 1), Rank(0, None)])


async def test_a_step_is_acked_when_the_next_is_asked_for_however_many_are_prefetched(tq):
    await fill(tq, 8)
    done = [(await counts(tq)).done async for _ in reader(tq, prefetch=4)]
    assert [*done, (await counts(tq)).done] == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("prefetch", [0, 2])
async def test_prefetch_counts_yields_and_not_acks(tq, prefetch):
    await fill(tq, 20)
    stream = reader(tq, 1, ack="manual", prefetch=prefetch)
    for yielded in range(1, 6):
        await anext(stream)
        assert (await counts(tq)).leased == yielded + prefetch


@every_mode
async def test_leaving_async_with_acks_the_last_step_and_gives_the_prefetched_back(tq, rank):
    await fill(tq, 6)
    async with reader(tq, rank=rank) as stream:
        async for _ in stream:
            break
    assert await rest(stream) == []
    assert await rest(reader(tq, rank=rank)) == [[2, 3], [4, 5]]


@every_mode
async def test_an_exception_in_the_loop_body_delivers_that_step_again(tq, rank):
    async def fail_at_the_second_step():
        async with reader(tq, rank=rank) as stream:
            async for _, meta in stream:
                _ = 1 / (1 - meta.step)

    await fill(tq, 6)
    with pytest.raises(ZeroDivisionError):
        await fail_at_the_second_step()
    assert await rest(reader(tq, rank=rank)) == [[2, 3], [4, 5]]


@every_mode
async def test_after_a_bare_break_the_step_is_delivered_again_with_its_number(tq, rank):
    await fill(tq, 6)
    async for _, meta in reader(tq, rank=rank):
        if meta.step == 1:
            break
    again = [(item[1].step, xs(item)) async for item in reader(tq, rank=rank)]
    assert again == [(1, [2, 3]), (2, [4, 5])]


async def test_a_stream_that_nothing_refers_to_gives_its_rows_back_before_the_next_request(tq):
    await fill(tq, 6)
    async for _ in reader(tq):
        break
    status = await counts(tq)
    assert (status.ready, status.leased, status.done) == (6, 0, 0)


async def test_the_same_stream_goes_on_after_a_bare_break(tq):
    await fill(tq, 4)
    stream = reader(tq)
    async for _ in stream:
        break
    assert await rest(stream) == [[2, 3]]
    assert (await counts(tq)).done == 4


async def test_closing_a_stream_gives_the_last_batch_back(tq):
    await fill(tq, 4)
    stream = reader(tq)
    await anext(stream)
    await stream.aclose()
    assert await rest(reader(tq)) == [[0, 1], [2, 3]]


async def test_a_step_left_in_the_middle_of_its_micro_batches_comes_again_whole(tq):
    await fill(tq, 4)
    async with reader(tq, micro_batch_size=1) as stream:
        assert [await take(stream) for _ in range(3)] == [[0], [1], [2]]
    assert await rest(reader(tq, micro_batch_size=1)) == [[2], [3]]


@pytest.mark.parametrize("rows", [2, 1 << 20])
async def test_a_step_is_acked_only_after_a_write_that_was_started_on_its_rows(tq, rows):
    await fill(tq, 4)
    output = {"y": torch.zeros(2, rows)}
    async with asyncio.TaskGroup() as writes:
        async for _, meta in reader(tq):
            writes.create_task(tq.put("out", output, consumes=meta))
    assert (await tq.status()).partitions["out"].rows == 4


async def test_background_updates_land_before_the_stage_counts_as_finished(tq):
    await tq.declare("p", tasks=["score", "t"])
    await fill(tq, 4, declare=False)
    async with asyncio.TaskGroup() as group:
        training = group.create_task(rest(reader(tq, fields=["x", "y"])))
        async for _, meta in reader(tq, task="score"):
            group.create_task(tq.update(meta, {"y": torch.zeros(2, 1 << 20)}))
    assert training.result() == [[0, 1], [2, 3]]


async def test_ack_lag_keeps_the_batch_that_a_wrapper_has_read_past(tq):
    await fill(tq, 6)
    stream = reader(tq, ack_lag=1)
    assert [(await counts(tq)).done async for _ in stream] == [0, 0, 2]
    assert (await counts(tq)).done == 4


async def test_with_ack_lag_a_crash_repeats_the_batch_in_training_and_the_one_read_ahead(tq):
    await fill(tq, 8)
    stream = reader(tq, ack_lag=1)
    for _ in range(3):
        await anext(stream)
    del stream
    assert await rest(reader(tq)) == [[2, 3], [4, 5], [6, 7]]


async def test_ack_lag_counts_micro_batches(tq):
    await fill(tq, 4)
    stream = reader(tq, micro_batch_size=1, ack_lag=1)
    assert [(await counts(tq)).done async for _ in stream] == [0, 0, 0, 2]


@pytest.mark.parametrize("close", [True, False])
async def test_with_ack_lag_closing_acks_the_last_step_and_dropping_does_not(tq, close):
    await fill(tq, 4)
    stream = reader(tq, ack_lag=1)
    await rest(stream)
    if close:
        await stream.aclose()
    else:
        del stream
    assert (await counts(tq)).done == (4 if close else 2)


@every_mode
async def test_slices_are_acked_and_released_on_their_own(tq, rank):
    await fill(tq, 4)
    stream = reader(tq, 4, ack="manual", rank=rank)
    _, meta = await anext(stream)
    await stream.ack(meta[[0, 2]])
    await stream.release(meta[[1, 3]])
    batch, again = await anext(stream)
    assert batch["x"].tolist() == [1, 3]
    assert (await counts(tq)).done == 2
    await tq.ack(again)
    assert await rest(stream) == []


async def test_a_row_released_under_automatic_acks_comes_again(tq):
    await fill(tq, 2)
    stream = reader(tq)
    _, meta = await anext(stream)
    await tq.release(meta[1])
    assert await rest(stream) == [[1]]


@every_mode
async def test_acking_twice_is_harmless_and_cannot_be_undone(tq, rank):
    await fill(tq, 2, declare=False)
    stream = reader(tq, ack="manual", rank=rank)
    _, meta = await anext(stream)
    for _ in ("while attached", "after the end"):
        await tq.ack(meta)
        await tq.ack(meta)
        await tq.release(meta)
        assert await rest(stream) == []
    assert (await counts(tq)).done == 2


async def test_a_pickled_meta_is_acked_from_another_connection(tq):
    await fill(tq, 2)
    stream = reader(tq, ack="manual")
    _, meta = await anext(stream)
    async with tqasync.connect(tq.address) as other:
        await other.ack(pickle.loads(pickle.dumps(meta)))
    assert (await counts(tq)).done == 2


async def test_closing_an_ended_stream_gives_its_manual_leases_back(tq):
    await fill(tq, 2)
    async with reader(tq, ack="manual") as stream:
        [meta] = [meta async for _, meta in stream]
        assert (await counts(tq)).leased == 2
    with pytest.raises(LeaseLost, match="cannot be acked"):
        await tq.ack(meta)
    assert await rest(reader(tq)) == [[0, 1]]


async def test_max_unacked_holds_back_a_step_until_there_is_room_for_all_of_it(tq):
    await fill(tq, 6)
    stream = reader(tq, ack="manual", max_unacked=4)
    (_, first), (_, second) = await anext(stream), await anext(stream)
    await tq.ack(first[0])
    third = await waiting(tq, take(stream))
    await tq.ack(second[1])
    assert await third == [4, 5]


async def test_a_stream_with_max_unacked_ends_only_when_its_rows_are_settled(tq):
    await fill(tq, 2)
    stream = reader(tq, ack="manual", max_unacked=8)
    _, meta = await anext(stream)
    retry = await waiting(tq, anext(stream))
    await tq.release(meta[1])
    batch, again = await retry
    assert batch["x"].tolist() == [1]
    await tq.ack(again)
    end = await waiting(tq, rest(stream))
    await tq.ack(meta[0])
    assert await end == []


@every_mode
async def test_a_row_that_is_released_max_deliveries_times_is_dropped_and_counted(tq, rank):
    await fill(tq, 3)
    seen = []
    async for batch, meta in reader(tq, 1, max_deliveries=3, rank=rank):
        seen += batch["x"].tolist()
        if seen[-1] == 1:
            await tq.release(meta)
    assert sorted(seen) == [0, 1, 1, 1, 2]
    status = await counts(tq)
    assert (status.done, dict(status.dropped)) == (2, {"failed": 1})
    assert (await tq.status()).bytes == 0


@every_mode
async def test_a_row_that_keeps_crashing_its_consumer_is_dropped_and_prefetched_ones_are_not(
    tq, rank
):
    async def train():
        async with reader(tq, 1, max_deliveries=2, rank=rank) as stream:
            return [6 // batch["x"].item() async for batch, _ in stream]

    await fill(tq, 4)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            await train()
    assert await train() == [6, 3, 2]
    assert (await counts(tq)).dropped == {"failed": 1}


@every_mode
async def test_a_stage_that_consumes_writes_each_row_once_across_a_restart(tq, rank):
    await fill(tq, 4)
    stream = reader(tq, 4, rank=rank)
    batch, meta = await anext(stream)
    await tq.put("out", batch[1:3], consumes=meta[1:3])
    with pytest.raises(LeaseLost, match="nothing was written"):
        await tq.put("out", batch[:2], consumes=meta[:2])
    await stream.aclose()
    with pytest.raises(LeaseLost, match="nothing was written"):
        await tq.put("out", batch[:1], consumes=meta[:1])

    async for batch, meta in reader(tq, 4, rank=rank):
        await tq.put("out", batch, consumes=meta)
    assert (await tq.get(await tq.find("out")))["x"].tolist() == [1, 2, 0, 3]


async def test_rows_that_one_rank_has_consumed_do_not_come_again_when_another_is_lost(tq):
    await fill(tq, 4)
    first, second = ranks(tq, 2)
    batch, meta = await anext(first)
    await tq.put("out", batch, consumes=meta)
    await anext(second)
    assert flat([flat(await rest(stream)) for stream in reversed(ranks(tq, 2))]) == [3, 2]


async def test_stream_connects_by_itself_and_acks_as_any_other(tq, monkeypatch):
    await fill(tq, 6)
    async with tqasync.stream(tq.address, "p", batch_size=2, **READ) as stream:
        assert await take(stream) == [0, 1]
    async with tqasync.stream(
        "p", address=tq.address, batch_size=2, ack="manual", **READ
    ) as stream:
        await stream.ack((await anext(stream))[1])
    monkeypatch.setenv("TQASYNC_ADDRESS", tq.address)
    assert await rest(tqasync.stream("p", batch_size=2, **READ)) == [[4, 5]]
    assert (await counts(tq)).done == 6


async def test_a_dropped_stream_with_a_connection_of_its_own_gives_its_rows_back(tq):
    await fill(tq, 4)
    before = asyncio.all_tasks()
    async for _ in tqasync.stream(tq.address, "p", batch_size=2, prefetch=0, **READ):
        break
    assert sorted(await rest(reader(tq))) == [[0, 1], [2, 3]]
    while left := asyncio.all_tasks() - before:
        await asyncio.wait(left)


async def test_closing_a_queue_gives_back_what_its_streams_hold(tq):
    await fill(tq, 4)
    async with tqasync.connect(tq.address) as other:
        stream = reader(other)
        await anext(stream)
        await anext(stream)
    with pytest.raises(tqasync.Disconnected, match="closed"):
        await anext(stream)
    assert await rest(reader(tq)) == [[2, 3]]


async def test_tasks_that_share_one_stream_get_each_batch_once(tq):
    await tq.put("p", numbered(20))
    await tq.seal("p")
    stream = reader(tq, ack="manual")
    shares = await asyncio.gather(*(rest(stream) for _ in range(3)))
    assert sorted(flat(flat(shares))) == list(range(20))
