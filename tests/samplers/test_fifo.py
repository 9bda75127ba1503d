import pytest

from tests.client.streaming import fill, flat, numbered, reader, rest
from tqasync.samplers.fifo import Fifo
from tqasync.testing import SamplerSuite


class TestFifo(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return Fifo


async def test_rows_come_in_the_order_in_which_they_became_ready(tq):
    meta = await fill(tq, 4, declare=False)
    async with reader(tq, 4, fields=["x", "y"]) as stream:
        for row in (2, 0, 3, 1):
            await tq.update(meta[row], {"y": [0]})
        assert await rest(stream) == [[2, 0, 3, 1]]


async def test_a_row_that_comes_back_goes_first(tq):
    await fill(tq, 5)
    stream = reader(tq, prefetch=0)
    _, meta = await anext(stream)
    await tq.release(meta[1])
    assert await rest(stream) == [[1, 2], [3, 4]]


async def test_a_backlog_keeps_its_order_when_most_of_it_is_cleared(tq):
    async with reader(tq, 500, prefetch=0) as stream:
        metas = [await tq.put("p", numbered(1500, start)) for start in (0, 1500, 3000)]
        for meta in metas:
            await tq.clear(meta[1::3])
            await tq.clear(meta[2::3])
        await tq.seal("p")
        assert flat(await rest(stream)) == list(range(0, 4500, 3))
