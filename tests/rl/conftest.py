import asyncio

import pytest


@pytest.fixture
async def waiting(tq):
    """Starts a call of a queue, and checks that the controller has it and has not answered."""
    tasks = []

    async def start(call, queue=tq):
        tasks.append(task := asyncio.ensure_future(call))
        for _ in range(3):  # a stream joins before it asks, and answers come in order
            await queue.status()
        assert not task.done()
        return task

    yield start
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
