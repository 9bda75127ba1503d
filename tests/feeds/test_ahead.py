"""`ahead` bounds how many rows a feed reads before its consumers are done with them."""

import pytest

import tqasync
from tests.client.streaming import flat, reader, rest, take
from tqasync import ConfigError

ROWS = [{"x": x} for x in range(60)]


async def settle(tq, feed, rows):
    """Wait until the feed has put this many rows and waits for `ahead`, and return why it waits."""
    while True:
        with pytest.raises(tqasync.Timeout) as waiting:
            await feed.wait(timeout=0)
        if feed.rows >= rows and "ahead=" in str(waiting.value):
            return str(waiting.value)


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("tasks", [["t"], None], ids=["freed rows", "kept rows"])
async def test_the_source_is_read_no_further_than_ahead(tq, tasks, ordered):
    made = []
    source = (made.append(row) or row for row in ROWS)
    async with tq.feed("p", source, tasks=tasks, batch_size=4, ahead=14, ordered=ordered) as feed:
        assert "has ahead=14, and leads by 12 rows" in await settle(tq, feed, 12)
        assert len(made) == feed.rows == 12
        seen = []
        async for batch, _ in reader(tq, 4, prefetch=8):
            assert len(made) <= len(seen) + 14
            seen += batch["x"].tolist()
    assert sorted(seen) == list(range(60))


async def test_the_slowest_task_sets_the_pace(tq):
    async with tq.feed("p", ROWS, tasks=["t", "u"], batch_size=4, ahead=8) as feed:
        async with reader(tq, 8, max_steps=1) as fast:
            await rest(fast)
        assert "leads by 8 rows" in await settle(tq, feed, 8)
        async with reader(tq, 4, task="u") as slow:
            await take(slow)
        await settle(tq, feed, 12)
        assert feed.rows == 12


@pytest.mark.parametrize("tasks", [["t"], None], ids=["freed rows", "kept rows"])
async def test_a_step_that_needs_more_rows_gets_them(tq, tasks):
    async with tq.feed("p", ROWS, tasks=tasks, batch_size=4, ahead=1) as feed:
        stream = reader(tq, 10)
        first = await take(stream)
        await settle(tq, feed, 12)
        assert feed.rows == 12
        assert first + flat(await rest(stream)) == list(range(60))


async def test_an_ahead_below_the_batch_size_is_warned_of(tq, caplog):
    async with tq.feed("p", ROWS, ahead=8):
        assert "has ahead=8, but leads by a whole batch of 64 rows" in caplog.text


async def test_a_source_that_fits_needs_no_consumer(tq):
    async with tq.feed("p", ROWS, tasks=["t"], batch_size=4, ahead=60) as feed:
        await feed.wait()
    assert feed.rows == 60


@pytest.mark.parametrize("ahead", [0, -1, 1.5, "8"])
async def test_ahead_is_a_number_of_rows(tq, ahead):
    with pytest.raises(ConfigError, match="ahead"):
        tq.feed("p", ROWS, ahead=ahead)
