import pytest

import tqasync


@pytest.fixture
async def tq():
    """An embedded queue that notices a dead client quickly."""
    async with tqasync.open(capacity="256MB", grace=0.2) as queue:
        yield queue


@pytest.fixture(params=[True, False], ids=["shared memory", "http"])
def shared_memory(request):
    """Each of the memory backend's two paths."""
    return request.param
