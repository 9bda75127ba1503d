import pytest

import tqasync


@pytest.fixture
async def tq():
    """An embedded queue that notices a dead client quickly."""
    async with tqasync.open(capacity="256MB", grace=0.2) as queue:
        yield queue
