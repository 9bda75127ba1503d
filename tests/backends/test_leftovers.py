"""A queue leaves nothing in a store, and touches nothing else there."""

import asyncio
import uuid

import pytest

import tqasync
import tqasync.sync
from tests.backends.rows import drain, everything, rows
from tests.client.forked import child
from tqasync._client.fetch.storage import StorageClient
from tqasync._net.address import Address
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings
from tqasync.protocols import unit_of


@pytest.fixture
def foreign(store):
    name = f"foreign-{uuid.uuid4().hex}"
    store.write(name, b"not ours")
    yield name
    assert store.read(name) == b"not ours"


async def test_a_drained_run_leaves_nothing(store, foreign):
    async with tqasync.open(capacity="16MB", **store.settings) as tq:
        await tq.declare("p", tasks=["t"])
        await asyncio.gather(*(tq.put("p", rows([n])) for n in range(20)))
        await tq.put("p", rows(range(20, 1000)))
        await tq.seal("p")
        assert store.blobs()
        assert sorted(await drain(tq, 300)) == list(range(1000))
        await store.holds_only([])
    assert store.names() == {foreign}


async def test_closing_removes_this_queues_rows_and_not_its_neighbours(store, foreign):
    async with tqasync.open(**store.settings) as neighbour:
        await neighbour.put("p", rows([1]))
        theirs = store.names()
        async with tqasync.open(**store.settings) as tq:
            await tq.put("p", rows([2]))
        assert store.names() == theirs
        assert await everything(neighbour) == [1]


def hang_in_a_put(pipe, address):
    put = StorageClient.put

    async def put_and_hang(self, buffers):
        await put(self, buffers)
        pipe.send("stored")
        await asyncio.Event().wait()

    with tqasync.sync.connect(address) as tq:
        tq.put("p", rows([1]))
        StorageClient.put = put_and_hang
        tq.put("p", rows(range(2, 400)))


async def test_what_a_killed_writer_never_committed_is_collected(store, foreign):
    async with tqasync.open(capacity="128MB", grace=0.1, **store.settings) as tq:
        with child(hang_in_a_put, tq.address) as writer:
            assert writer.hear() == "stored"
            committed, _uncommitted = sorted(store.blobs())
        await store.holds_only([committed])
        assert await everything(tq) == [1]
    assert store.names() == {foreign}


async def test_what_a_killed_writer_left_in_a_unit_is_collected(shared_memory):
    settings = Settings.load(capacity="4MB", shared_memory=shared_memory)
    async with (
        tqasync.open(capacity="128MB", grace=0.1, shared_memory=False) as tq,
        run_unit(Address.parse(tq.address), settings) as attachment,
    ):
        storage = tq._client._storage
        with child(hang_in_a_put, tq.address) as writer:
            assert await asyncio.to_thread(writer.hear) == "stored"
            assert [unit_of(blob) for blob in await storage.list()] == [attachment.unit.id] * 2
        while len(await storage.list()) > 1:  # noqa: ASYNC110 - nothing announces a deletion
            await asyncio.sleep(0.01)
        assert await everything(tq) == [1]


async def test_a_client_that_leaves_cleanly_costs_redis_no_scan(start_redis):
    server = start_redis()
    async with tqasync.open(server.url) as tq:
        async with tqasync.connect(tq.address) as client:
            await client.put("p", rows([1]))
            await client.put("p", rows(range(2, 1000)))
        await tq.clear("p")
        async with asyncio.timeout(30):
            while server.command("DBSIZE"):  # noqa: ASYNC110 - nothing announces a deletion
                await asyncio.sleep(0.01)
        assert "cmdstat_scan" not in server.command("INFO", "commandstats")
