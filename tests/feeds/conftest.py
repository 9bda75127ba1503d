import pytest

from tests.feeds.pieces import running


@pytest.fixture(autouse=True)
def nothing_left_running():
    before = running()
    yield
    assert [it for it in running() if it not in before] == []
