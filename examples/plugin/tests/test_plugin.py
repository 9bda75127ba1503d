from functools import partial

import pytest
from tqasync_example.backwards import Backwards
from tqasync_example.highest import Highest
from tqasync_example.sqlite import open_sqlite

from tqasync.protocols import Request
from tqasync.testing import Backend, SamplerSuite, StaticRows, StorageSuite


class TestSqlite(StorageSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return Backend(open_sqlite, f"sqlite://{tmp_path}/blobs.db")


class TestHighest(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return Highest

    def tags(self, row):
        return {"score": row % 5}

    def new_tags(self, row):
        return {"score": row % 3}


class TestBackwards(SamplerSuite):
    @pytest.fixture(params=[3, 20])
    def factory(self, request):
        return partial(Backwards, window=request.param)


def test_the_highest_current_score_goes_first():
    sampler = Highest(tag="score")
    sampler.add(StaticRows([1, 2, 3], tags=[{"score": 1}, {"score": 9}, {"score": 5}]))
    sampler.retag(StaticRows([2], tags=[{"score": 0}]))
    assert sampler.select(Request(size=3)).ids == [3, 1, 2]
