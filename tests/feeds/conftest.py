"""Fixtures for the tests of feeds."""

import pytest

from tests.feeds.pieces import running


@pytest.fixture(autouse=True)
def left_running():
    """Names what this test has started. Another's loader may keep workers until it is collected."""
    before = running()

    def new():
        return [worker for worker in running() if worker not in before]

    yield new
    assert new() == []
