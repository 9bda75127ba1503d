import pytest

from tests.feeds.pieces import running


@pytest.fixture(autouse=True)
def left_running():
    """Names what this test has started. Another's loader may keep workers until it is collected."""
    before = running()

    def new():
        return [it for it in running() if it not in before]

    yield new
    assert new() == []
