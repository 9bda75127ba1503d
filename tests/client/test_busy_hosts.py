"""What else runs in a client's process neither holds it up nor ends its streams."""

import asyncio

import pytest
import torch
from anyio import to_thread

import tqasync
from tqasync.backends.memory._storage import MemoryStorage


@pytest.fixture
async def no_free_thread():
    """As in a server all of whose blocking handlers are at work."""
    limiter = to_thread.current_default_thread_limiter()
    handlers = range(int(limiter.total_tokens))
    for handler in handlers:
        await limiter.acquire_on_behalf_of(handler)
    yield
    for handler in handlers:
        limiter.release_on_behalf_of(handler)


@pytest.mark.parametrize(
    "column", [["a" * 2048] * 4096, torch.arange(1 << 16)], ids=["long texts", "many rows"]
)
async def test_large_calls_wait_for_none_of_the_callers_threads(tq, no_free_thread, column):
    meta = await tq.put("p", {"x": column})
    last = (await tq.get(meta))[-1]["x"]
    assert last == column[-1]
    await tq.clear(meta)
    assert (await tq.status()).partitions["p"].rows == 0


async def test_a_read_that_storage_cancels_is_not_the_end_of_a_stream(tq, monkeypatch):
    async def get(self, reads):
        raise asyncio.CancelledError  # as when its library closes a connection under a call

    await tq.put("p", {"x": [1, 2]})
    await tq.seal("p")
    async with tqasync.connect(tq.address, shared_memory=False) as reader:
        with monkeypatch.context() as patched:
            patched.setattr(MemoryStorage, "get", get)
            with pytest.raises(tqasync.Disconnected, match="step 0 of task 't' was cancelled"):
                await anext(reader.stream("p", task="t", fields=["x"], batch_size=2))
        again = reader.stream("p", task="t", fields=["x"], batch_size=2)
        assert [batch["x"].tolist() async for batch, _ in again] == [[1, 2]]
