import asyncio
from collections import Counter
from functools import partial

import pytest

import tqasync
from tests.client.streaming import fill, flat, numbered, reader, rest, take
from tqasync import ConfigError, Timeout
from tqasync.protocols import Request
from tqasync.samplers.shuffle import Shuffle
from tqasync.testing import SamplerSuite
from tqasync.testing._sampler import StaticRows


class TestShuffle(SamplerSuite):
    @pytest.fixture(params=[None, 3, 20])
    def factory(self, request):
        return partial(Shuffle, window=request.param) if request.param else Shuffle


async def order(tq, task, epoch=0, **options):
    stream = reader(tq, 8, task=task, epoch=epoch, sampler="shuffle", sampler_options=options)
    return flat(await rest(stream))


async def test_the_seed_and_the_epoch_decide_the_order(tq):
    await fill(tq, 30, declare=False)
    first = await order(tq, "a", seed=1)
    assert await order(tq, "b", seed=1) == first
    others = [await order(tq, "c", seed=2), await order(tq, "a", epoch=1, seed=1)]
    assert len({tuple(rows) for rows in [first, *others, range(30)]}) == 4
    assert all(sorted(rows) == list(range(30)) for rows in [first, *others])


async def test_a_window_keeps_every_row_near_its_place(tq):
    await fill(tq, 50)
    got = await order(tq, "t", window=5)
    assert got != sorted(got) == list(range(50))
    assert max(abs(row - place) for place, row in enumerate(got)) < 5


async def test_the_order_of_windows_follows_neither_timing_nor_other_partitions(tq):
    await fill(tq, 50)
    expected = await order(tq, "t", window=12)
    await tq.delete("p")
    reading = asyncio.create_task(order(tq, "t", window=12))
    for start in range(0, 50, 5):
        await tq.put("other", numbered(3))
        await tq.put("p", numbered(5, start))
    await tq.seal("p")
    assert await reading == expected


@pytest.mark.parametrize("window", [None, 12])
async def test_the_order_continues_under_other_arguments(tq, window):
    await fill(tq, 50, declare=False)
    expected = await order(tq, "a", window=window)
    async with reader(tq, 5, sampler="shuffle", sampler_options={"window": window}) as stream:
        first = await take(stream)
    assert first + await order(tq, "t", window=window) == expected


async def test_a_wait_for_a_window_says_so(tq):
    await fill(tq, 10, seal=False)
    stream = reader(tq, sampler="shuffle", sampler_options={"window": 12}, timeout=0.05)
    with pytest.raises(Timeout, match="10 ready; it shuffles a window of 12 rows"):
        await anext(stream)


def test_a_wait_names_a_feed_only_if_a_feed_gave_the_window():
    assert Shuffle().explain_wait(10, 4) is None
    assert "a feed's rows" in Shuffle.with_feed_window(64, {}).explain_wait(10, 4)


async def test_a_window_that_does_not_fit_is_cut_short_with_a_warning(caplog):
    async with tqasync.open(capacity=200) as tq:
        await tq.declare("p", tasks=["t"])
        reading = asyncio.create_task(order(tq, "t", window=100))
        for start in range(60):
            await tq.put("p", numbered(1, start))
        await tq.seal("p")
        assert sorted(await reading) == list(range(60))
    assert caplog.text.count("lower `window`, or raise `capacity`") == 1


def test_a_row_that_has_waited_has_the_chance_of_a_newcomer():
    sampler, waited = Shuffle(), 0
    sampler.add(StaticRows(range(9)))
    for row in range(9, 2009):
        sampler.add(StaticRows([row]))
        waited += sampler.select(Request(size=1)).ids[0] != row
    assert 0.87 < waited / 2000 < 0.93


def test_every_order_is_about_as_likely():
    orders = Counter()
    for seed in range(600):
        sampler = Shuffle(seed)
        sampler.add(StaticRows(range(3)))
        orders[tuple(sampler.select(Request(size=3)).ids)] += 1
    assert len(orders) == 6
    assert 70 < min(orders.values()) <= max(orders.values()) < 130


@pytest.mark.parametrize("options", [{"window": 0}, {"seed": -1}, {"seed": "a"}, {"sead": 1}])
async def test_a_wrong_option_is_named(tq, options):
    with pytest.raises(ConfigError, match=f"sampler 'shuffle' refused.*{next(iter(options))}"):
        await order(tq, "t", **options)
