from functools import partial

import pytest

from tqasync.protocols import Request
from tqasync.samplers.group import WholeGroups
from tqasync.testing import SamplerSuite, StaticRows


class TestWholeGroups(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return WholeGroups


class TestWholeGroupsWithTheFilter(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return partial(WholeGroups, drop_uniform="reward")

    def tags(self, row):
        return {"reward": row % 5 == 0}


def test_groups_that_come_back_go_first_in_their_order():
    sampler = WholeGroups()
    sampler.add(StaticRows([5, 6], groups=[4, 4]))
    sampler.add(StaticRows([1, 2, 0], groups=[2, 2, 1], returned=True))
    selection = sampler.select(Request(size=3))
    assert (selection.ids, selection.sizes) == ([1, 2, 0, 5, 6], [2, 1, 2])


def test_the_filter_judges_the_latest_tags():
    sampler = WholeGroups(drop_uniform="reward")
    tags = [{"reward": reward} for reward in (0, 0, 0, 1)]
    sampler.add(StaticRows(range(4), groups=[1, 1, 2, 2], tags=tags))
    sampler.retag(StaticRows([0, 2], groups=[1, 2], tags=[{"reward": 1}] * 2))
    selection = sampler.select(Request(size=1))
    assert (selection.ids, selection.dropped) == ([0, 1], {"uniform": [2, 3]})
