"""A wait says what it is waiting for, and may be timed out or cancelled at any point."""

import asyncio
from contextlib import suppress

import anyio
import pytest

import tqasync
from tests.client.streaming import counts, fill, numbered, reader, rest, take, waiting, xs
from tests.logs import capture_warnings
from tqasync import Rank, Timeout


async def test_a_timeout_says_which_rows_and_ranks_are_missing(tq):
    meta = await fill(tq, 64, seal=False)
    await tq.update(meta[:40], {"reward": [1.0] * 40})
    streams = [
        reader(tq, 16, fields=["x", "reward"], rank=Rank(rank, 4), timeout=0) for rank in range(3)
    ]
    async with streams[0], streams[1], streams[2]:
        with pytest.raises(Timeout) as caught:
            await anext(streams[0])
    assert (
        "task 't' needs 64 rows: 40 ready, 24 lack 'reward'; dp_rank 3 has not connected; "
        "partition 'p' is not sealed"
    ) in str(caught.value)
    assert isinstance(caught.value, TimeoutError)


async def test_a_timeout_lists_the_fields_when_one_is_misspelt(tq):
    await fill(tq, 2, seal=False)
    with pytest.raises(Timeout, match=r"2 lack 'z'.*its fields so far are 'x'"):
        await anext(reader(tq, fields=["z"], timeout=0.01))


async def test_a_timeout_names_the_competitor_that_holds_the_last_rows(tq):
    await fill(tq, 2)
    holder = reader(tq)
    await anext(holder)
    with pytest.raises(Timeout, match=r"2 leased and not yet acked.*held by a consumer in process"):
        await anext(reader(tq, timeout=0.01))


async def test_a_timeout_counts_the_producers_that_have_sealed(tq):
    await tq.declare("p", producers=3)
    await tq.seal("p", producer="a")
    with pytest.raises(Timeout, match="1 of 3 producers have sealed"):
        await anext(reader(tq, timeout=0.01))


async def next_despite_timeouts(stream):
    """The next batch. Reading it counts against a short timeout too."""
    while True:
        with suppress(Timeout):
            return await anext(stream)


@pytest.mark.parametrize(("rows", "limit"), [(4, 2), (2, 8)])
async def test_a_timeout_says_when_the_consumers_own_unacked_rows_are_the_cause(tq, rows, limit):
    await fill(tq, rows)
    stream = reader(tq, ack="manual", max_unacked=limit, timeout=0.01)
    await next_despite_timeouts(stream)
    with pytest.raises(Timeout, match=f"2 unacked rows and max_unacked={limit}"):
        await anext(stream)


async def test_a_stream_goes_on_after_a_timeout(tq):
    await fill(tq, 3, seal=False)
    stream = reader(tq, timeout=0.01)
    assert xs(await next_despite_timeouts(stream)) == [0, 1]
    with pytest.raises(Timeout, match="needs 2 rows: 1 ready"):
        await anext(stream)
    assert (await counts(tq)).done == 2
    await tq.put("p", numbered(1, 3))
    assert xs(await next_despite_timeouts(stream)) == [2, 3]


async def test_a_long_wait_warns_with_what_is_missing_and_goes_on():
    with capture_warnings() as warnings:
        async with tqasync.open(warn_after=0.05) as tq:
            await fill(tq, 1, seal=False)
            reading = asyncio.create_task(rest(reader(tq)))
            while "task 't' needs 2 rows: 1 ready" not in await warnings.next():
                pass
            await tq.seal("p")
            assert await reading == [[0]]


async def test_a_waiting_consumer_holds_up_no_put_on_its_connection_and_wakes(tq):
    arrival = await waiting(tq, take(reader(tq)))
    await tq.put("p", numbered(2))
    assert await arrival == [0, 1]


async def test_a_cancelled_wait_takes_no_rows_from_a_competitor(tq):
    cancelled = reader(tq)
    wait = await waiting(tq, anext(cancelled))
    wait.cancel()
    await asyncio.wait([wait])
    await fill(tq, 4)
    assert sorted(await rest(reader(tq))) == [[0, 1], [2, 3]]
    assert await rest(cancelled) == []


async def test_a_cancel_scope_of_anyio_leaves_the_stream_usable(tq):
    stream = reader(tq)
    with anyio.move_on_after(0.01) as scope:
        await anext(stream)
    assert scope.cancelled_caught
    await fill(tq, 2)
    assert await rest(stream) == [[0, 1]]


@pytest.mark.parametrize("options", [{}, {"prefetch": 0}, {"rank": Rank(0, 1), "ack_lag": 1}])
@pytest.mark.parametrize("turns", [1, 2, 3, 6])
async def test_cancelling_after_any_number_of_loop_iterations_loses_and_repeats_nothing(
    tq, options, turns
):
    await fill(tq, 6)
    got = []
    async with reader(tq, micro_batch_size=1, **options) as stream:
        while None not in got:
            attempt = asyncio.ensure_future(anext(stream, None))
            for _ in range(turns):
                await asyncio.sleep(0)
            attempt.cancel()
            await asyncio.wait([attempt])
            item = await anext(stream, None) if attempt.cancelled() else attempt.result()
            got += xs(item) if item else [None]
    assert got == [0, 1, 2, 3, 4, 5, None]
    assert (await counts(tq)).done == 6


async def test_closing_a_stream_from_another_task_ends_its_wait(tq):
    stream = reader(tq)
    reading = await waiting(tq, rest(stream))
    await stream.aclose()
    assert await reading == []


async def test_cancelling_a_consumer_gives_its_unacked_rows_back(tq):
    started = asyncio.Event()

    async def train():
        async with reader(tq) as stream:
            async for _ in stream:
                started.set()
                await asyncio.Event().wait()

    await fill(tq, 4)
    training = asyncio.create_task(train())
    await started.wait()
    training.cancel()
    await asyncio.wait([training])
    assert await rest(reader(tq)) == [[0, 1], [2, 3]]


async def test_a_wait_fails_when_the_controller_stops():
    owner = await tqasync.open()
    async with tqasync.connect(owner.address) as tq:
        reading = await waiting(tq, rest(reader(tq)))
        await owner.aclose()
        with pytest.raises(tqasync.Disconnected, match="has stopped"):
            await reading
