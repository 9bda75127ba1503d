import pytest
from tqasync_example.priority import Priority
from tqasync_example.sqlite import open_sqlite

from tqasync.protocols import Request
from tqasync.testing import Backend, SamplerSuite, StaticRows, StorageSuite


class TestSqlite(StorageSuite):
    @pytest.fixture
    def backend(self, tmp_path):
        return Backend(open_sqlite, f"sqlite://{tmp_path}/blobs.db")


class TestPriority(SamplerSuite):
    @pytest.fixture
    def factory(self):
        return Priority

    def tags(self, row):
        return {"priority": row % 5}

    def new_tags(self, row):
        return {"priority": row % 3}


def test_the_highest_current_priority_goes_first():
    sampler = Priority(tag="score")
    sampler.add(StaticRows([1, 2, 3], tags=[{"score": 1}, {"score": 9}, {"score": 5}]))
    sampler.retag(StaticRows([2], tags=[{"score": 0}]))
    assert sampler.select(Request(size=3)).ids == [3, 1, 2]
