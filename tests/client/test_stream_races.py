"""Things that befall a stream in the instant between two of its own steps."""

import asyncio

import pytest

from tests.client.streaming import fill, reader
from tqasync import LeaseLost
from tqasync import _wire as wire


async def test_an_eviction_just_as_a_step_has_been_read_raises_its_cause(tq, monkeypatch):
    await fill(tq, 2)
    connection, read = tq._client.connection, tq._client.reader.read

    async def read_and_be_evicted(*arguments, **options):
        batches = await read(*arguments, **options)
        await tq.status()  # the stream is waiting for these batches by now
        [stream] = connection.listeners
        eviction = wire.Evict(stream, wire.ErrorInfo.of(LeaseLost("a peer has died")))
        asyncio.get_running_loop().call_soon(connection._deliver, [eviction])
        return batches

    monkeypatch.setattr(tq._client.reader, "read_now", lambda *arguments, **options: None)
    monkeypatch.setattr(tq._client.reader, "read", read_and_be_evicted)
    with pytest.raises(LeaseLost, match="a peer has died"):
        await anext(reader(tq, prefetch=0))
