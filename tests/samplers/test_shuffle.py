from collections import Counter
from functools import partial

import pytest

from tests.client.streaming import fill, flat, reader, rest
from tqasync import ConfigError
from tqasync.protocols import Request
from tqasync.samplers.shuffle import Shuffle
from tqasync.testing import SamplerSuite
from tqasync.testing.sampler import StaticRows


class TestShuffle(SamplerSuite):
    @pytest.fixture(params=[None, 3, 20])
    def factory(self, request):
        return partial(Shuffle, window=request.param)


async def order(tq, task, epoch=0, **options):
    stream = reader(tq, 8, task=task, epoch=epoch, sampler="shuffle", sampler_options=options)
    return flat(await rest(stream))


async def test_the_seed_and_the_epoch_decide_the_order(tq):
    await fill(tq, 30, declare=False)
    first = await order(tq, "a", seed=1)
    assert await order(tq, "b", seed=1) == first
    others = [await order(tq, "c", seed=2), await order(tq, "a", epoch=1, seed=1)]
    assert len({tuple(it) for it in [first, *others, range(30)]}) == 4
    assert all(sorted(it) == list(range(30)) for it in [first, *others])


async def test_a_window_keeps_every_row_near_its_turn(tq):
    await fill(tq, 50)
    got = await order(tq, "t", window=5)
    assert got != sorted(got) == list(range(50))
    assert max(abs(row - place) for place, row in enumerate(got)) < 5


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
