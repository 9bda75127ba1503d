"""When a stream ends, and what becomes of the last rows."""

import asyncio

import pytest
import torch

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
from tqasync import NotFound, ProducerFailed, Rank


async def marked(stream):
    """Each batch, with None for the rows that are padding."""
    return [
        [None if repeat else x for x, repeat in zip(xs(item), item[1].padding, strict=True)]
        async for item in stream
    ]


async def test_a_consumer_that_starts_first_gets_the_rows_and_then_a_clean_end(tq):
    reading = await waiting(tq, rest(reader(tq, 4)))
    await tq.put("p", numbered(2))
    await tq.seal("p")
    assert await reading == [[0, 1]]


async def test_a_drained_stream_waits_until_the_seal(tq):
    await fill(tq, 2, seal=False)
    stream = reader(tq)
    await anext(stream)
    more = await waiting(tq, rest(stream))
    await tq.seal("p")
    assert await more == []
    assert await rest(stream) == []


async def test_a_sealed_partition_without_rows_ends_at_once(tq):
    await tq.seal("p")
    assert [await rest(stream) for stream in ranks(tq, 2)] == [[], []]


async def test_a_stream_waits_for_every_declared_producer(tq):
    await tq.declare("p", producers=2)
    await tq.seal("p", producer="a")
    await tq.seal("p", producer="a")
    reading = await waiting(tq, rest(reader(tq)))
    await tq.put("p", numbered(1))
    await tq.seal("p", producer="b")
    assert await reading == [[0]]


@pytest.mark.parametrize(("settle", "expected"), [("ack", []), ("release", [[0, 1]])])
async def test_a_consumer_that_holds_nothing_waits_on_a_competitors_lease(tq, settle, expected):
    await fill(tq, 2)
    holder = reader(tq, ack="manual")
    _, meta = await anext(holder)
    other = await waiting(tq, rest(reader(tq)))
    await getattr(tq, settle)(meta)
    assert await other == expected


async def test_competitors_that_hold_manual_acks_until_after_their_loops_both_end(tq):
    await fill(tq, 8)
    streams = [reader(tq, ack="manual") for _ in range(2)]
    metas = [(await anext(stream))[1] for stream in streams]
    metas += [meta for stream in streams async for _, meta in stream]
    del streams
    assert (await counts(tq)).leased == 8
    for meta in metas:
        await tq.ack(meta)
    assert (await counts(tq)).done == 8


@pytest.mark.parametrize(
    ("tail", "last", "dropped"),
    [
        ("keep", [[[8]], [[9]], [[None]], [[None]]], 0),
        ("pad", [[[8, None]], [[9, None]], [[None, None]], [[None, None]]], 0),
        ("drop", [[], [], [], []], 2),
    ],
)
async def test_ten_rows_over_four_ranks_give_equal_step_counts(tq, tail, last, dropped):
    await fill(tq, 10)
    got = [await marked(stream) for stream in ranks(tq, 4, tail=tail)]
    assert got == [[[2 * rank, 2 * rank + 1], *last[rank]] for rank in range(4)]
    status = await counts(tq)
    assert (status.done, status.dropped["tail"]) == (10 - dropped, dropped)
    assert (await tq.status()).bytes == 0


async def test_nine_rows_over_two_ranks_give_five_micro_batches_each(tq):
    await fill(tq, 9)
    got = [await marked(stream) for stream in ranks(tq, 2, 8, micro_batch_size=1)]
    assert got == [[[0], [1], [2], [3], [4]], [[5], [6], [7], [8], [None]]]


async def test_micro_batches_say_where_they_are_in_their_step(tq):
    await fill(tq, 7)
    got = [
        (xs(item), item[1].step, item[1].micro_step, item[1].last_in_step)
        async for item in reader(tq, 4, micro_batch_size=2)
    ]
    assert got == [
        ([0, 1], 0, 0, False),
        ([2, 3], 0, 1, True),
        ([4, 5], 1, 0, False),
        ([6], 1, 1, True),
    ]


async def test_update_release_ack_and_clear_pass_over_padding(tq):
    await fill(tq, 2, declare=False)
    stream = reader(tq, 4, tail="pad", ack="manual")
    batch, meta = await anext(stream)
    assert (batch["x"].tolist(), meta.padding) == ([0, 1, 0, 1], (False, False, True, True))
    await tq.update(meta, {"y": [10, 11, -1, -1]})
    await tq.release(meta[2])
    await tq.ack(meta[3])
    await tq.clear(meta[2:])
    assert (await counts(tq)).leased == 2
    assert (await tq.get(await tq.find("p")))["y"].tolist() == [10, 11]
    await tq.ack(meta[:2])
    assert await rest(stream) == []
    assert (await counts(tq)).done == 2


async def test_a_rank_that_acks_only_its_real_rows_finishes_a_padded_step(tq):
    await fill(tq, 1)
    for stream in ranks(tq, 2, tail="pad", ack="manual"):
        async for _, meta in stream:
            await tq.ack(meta[[not repeat for repeat in meta.padding]])
    assert (await counts(tq)).done == 1


async def test_max_wait_lets_a_short_batch_go_before_the_seal(tq):
    await fill(tq, 3, seal=False)
    stream = reader(tq, max_wait=0.01)
    assert [await take(stream), await take(stream)] == [[0, 1], [2]]
    empty_handed = await waiting(tq, take(stream))
    await tq.put("p", numbered(1, 3))
    assert await empty_handed == [3]


async def test_a_short_step_that_goes_early_reaches_every_rank(tq):
    await fill(tq, 1, seal=False)
    streams = ranks(tq, 2, max_wait=0, max_steps=1)
    assert [await marked(stream) for stream in streams] == [[[0]], [[None]]]


@pytest.mark.parametrize("rank", [None, Rank(0, 1), Rank(0, None)])
async def test_max_steps_ends_a_stream_with_its_steps_acked_and_no_more_taken(tq, rank):
    await fill(tq, 10, seal=False)
    assert await rest(reader(tq, rank=rank, max_steps=0)) == []
    assert await rest(reader(tq, rank=rank, max_steps=2)) == [[0, 1], [2, 3]]
    status = await counts(tq)
    assert (status.done, status.leased, status.ready) == (4, 0, 6)
    batch, meta = await anext(reader(tq, rank=rank))
    assert (batch["x"].tolist(), meta.step) == ([4, 5], 2)


async def test_each_epoch_is_an_independent_pass_over_kept_rows(tq):
    await fill(tq, 3, declare=False)
    unfinished = reader(tq)
    assert await take(unfinished) == [0, 1]
    assert await rest(reader(tq, 1, epoch=1)) == [[0], [1], [2]]
    assert await rest(reader(tq, 1, epoch=1)) == []
    assert await rest(unfinished) == [[2]]


async def test_an_epoch_over_rows_that_were_freed_warns(tq, caplog):
    await fill(tq, 2)
    await rest(reader(tq))
    assert await rest(reader(tq, epoch=1)) == []
    assert "will not see the 2 rows" in caplog.text


async def test_a_row_arrives_once_it_has_the_fields_that_the_task_reads(tq):
    meta = await fill(tq, 3, declare=False)
    stream = reader(tq, 1, fields=["x", "y"])
    for row in (2, 0, 1):
        arrival = await waiting(tq, anext(stream))
        await tq.update(meta[row], {"y": [10 * row]})
        batch, _ = await arrival
        assert (batch["x"].item(), batch["y"].item()) == (row, 10 * row)
    assert await rest(stream) == []


async def score_even_rows(tq, *, clear):
    async for batch, meta in reader(tq, task="score"):
        even = batch["x"] % 2 == 0
        await tq.update(meta[even], {"reward": torch.ones(int(even.sum()))})
        if clear:
            await tq.clear(meta[~even])


async def test_rows_that_no_stage_is_left_to_complete_raise_an_error_that_names_them(tq):
    await tq.declare("p", tasks=["score", "t"])
    meta = await tq.put("p", numbered(4), keys=list("abcd"))
    await tq.seal("p")
    stream = reader(tq, fields=["x", "reward"])
    first = await waiting(tq, take(stream))
    await score_even_rows(tq, clear=False)
    assert await first == [0, 2]
    with pytest.raises(NotFound, match=r"2 rows lack 'reward'.*'b'.*'d'.*clear") as caught:
        await anext(stream)
    assert (caught.value.ids, caught.value.keys) == (meta[1::2].ids, ("b", "d"))

    await tq.update(meta[1], {"reward": [0.0]})
    await tq.clear(meta[3])
    assert await rest(stream) == [[1]]


async def test_a_stage_filters_rows_out_by_clearing_them(tq):
    await tq.declare("p", tasks=["score", "t"])
    await fill(tq, 6, declare=False)
    reading = rest(reader(tq, fields=["x", "reward"]))
    got, _ = await asyncio.gather(reading, score_even_rows(tq, clear=True))
    assert flat(got) == [0, 2, 4]
    assert (await tq.status()).bytes == 0


async def test_updating_cleared_rows_does_not_bring_them_back(tq):
    meta = await fill(tq, 3)
    await tq.clear(meta[1])
    await tq.update(meta, numbered(3, 10))
    assert await rest(reader(tq)) == [[10, 12]]


async def test_every_consumer_hears_that_a_producer_failed(tq):
    await fill(tq, 2, seal=False, declare=False)
    busy = reader(tq, 1, task="busy")
    await anext(busy)
    blocked = await waiting(tq, anext(reader(tq, 4, task="blocked")))
    await tq.seal("p", error=OSError("disk on fire"))
    for call in (blocked, anext(busy), anext(busy), anext(reader(tq, task="late"))):
        with pytest.raises(ProducerFailed, match="partition 'p' failed: OSError: disk on fire"):
            await call


async def test_deleting_a_partition_fails_its_streams_and_frees_its_name(tq):
    await fill(tq, 2, seal=False, declare=False)
    busy = reader(tq, 1, task="busy", micro_batch_size=1)
    await anext(busy)
    blocked = await waiting(tq, anext(reader(tq, 4)))
    await tq.delete("p")
    assert (await tq.status()).bytes == 0
    await fill(tq, 3)
    for call in (blocked, anext(busy)):
        with pytest.raises(NotFound, match="partition 'p' was deleted"):
            await call
    assert await rest(reader(tq)) == [[0, 1], [2]]
