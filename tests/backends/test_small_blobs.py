"""Between hosts, small blobs travel on sockets that stay open: in band, or in a unit's pipeline."""

import asyncio
from contextlib import asynccontextmanager

import pytest

import tqasync
from tests.backends.rows import drain, everything, numbers_in, rows, stream
from tests.durable.controllers import restartable
from tests.proxy import proxy_to
from tests.server.test_outages import unit_at
from tqasync._client.connection import Connection
from tqasync._net import http
from tqasync._net.pipelining import PipelineClient
from tqasync.backends.memory._in_band import InBandLink
from tqasync.backends.memory._remote_link import RemoteLink


@asynccontextmanager
async def far_client(address):
    """A client behind a proxy, which has put row 0 and so holds a slab."""
    async with (
        proxy_to(address) as proxy,
        tqasync.connect(proxy.address, shared_memory=False) as client,
    ):
        await client.put("p", rows([0]))
        yield client, proxy


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


async def until_blobs(tq, count):
    while len(await tq._client._storage.list()) != count:  # nothing announces a deletion
        await tq.status()


async def test_lone_puts_and_small_steps_make_no_request_to_the_unit(monkeypatch):
    async with (
        tqasync.open(capacity="1MB", max_message_size="4KB") as tq,
        tqasync.connect(tq.address, shared_memory=False) as client,
        stream(client, batch_size=1) as batches,
    ):
        await client.declare("p", tasks=["t"])
        puts, gets = (count_calls(monkeypatch, RemoteLink, name) for name in ("put", "get"))
        for n in range(40):  # which fill several slabs
            await client.put("p", rows([n], width=2000))
            assert numbers_in((await anext(batches))[0]) == [n]
    assert (len(puts), len(gets)) == (1, 1)


async def test_a_blob_of_many_steps_is_pushed_once_and_a_large_one_never(tq, monkeypatch):
    pushes = count_calls(monkeypatch, InBandLink, "_keep")
    async with far_client(tq.address) as (client, _), stream(client, batch_size=1) as batches:
        await anext(batches)
        for numbers in (range(1, 21), range(21, 121)):
            await tq.put("p", rows(numbers))
            assert [numbers_in((await anext(batches))[0])[0] for _ in numbers] == list(numbers)
    assert len(pushes) == 1


@pytest.mark.parametrize("losing", ["requests", "replies"])
async def test_a_put_in_band_is_stored_once_though_its_socket_is_cut(tq, losing):
    async with far_client(tq.address) as (client, proxy):
        proxy.losing = losing
        putting = asyncio.create_task(client.put("p", rows([1])))
        await proxy.lost.wait()
        proxy.cut()
        await putting
        await client.put("p", rows([2]))
        assert await everything(tq) == [0, 1, 2]
        assert len(await tq._client._storage.list()) == 3


async def test_a_put_in_band_is_stored_again_in_a_restarted_controller(tmp_path):
    with restartable(tmp_path, storage="memory://") as controller:
        async with far_client(controller.address) as (client, proxy):
            await client.clear("p")
            proxy.losing = "requests"
            putting = asyncio.create_task(client.put("p", rows([1])))
            await proxy.lost.wait()
            controller.restart()
            proxy.cut()
            await putting
            await client.put("p", rows([2]))
            assert await everything(client) == [1, 2]


async def test_puts_stay_in_band_if_a_restarted_unit_is_known_before_its_controller(
    tmp_path, monkeypatch
):
    may_greet, greet = asyncio.Event(), Connection._greet

    async def greet_late(self, websocket):
        await may_greet.wait()
        await greet(self, websocket)

    with restartable(tmp_path, storage="memory://") as controller:
        async with far_client(controller.address) as (client, _):
            monkeypatch.setattr(Connection, "_greet", greet_late)
            controller.restart()
            await client._client._storage.refresh_units()
            assert client._client._storage.put_now([memoryview(b"asks for a slab")]) is None
            may_greet.set()
            await client.put("p", rows([1]))
            puts = count_calls(monkeypatch, RemoteLink, "put")
            await client.put("p", rows([2]))
            assert not puts


def damage(monkeypatch, client, times):
    """Flip a bit of the row in the client's next frames that have one."""
    left, row = [times], rows([1])["x"].tobytes()
    socket = type(client._client.connection._socket)
    send = socket.send

    def send_damaged(self, data):
        if left[0] and row in data:
            left[0] -= 1
            data = data.replace(row, bytes([row[0] ^ 1]) + row[1:])
        send(self, data)

    monkeypatch.setattr(socket, "send", send_damaged)
    return left


async def test_a_payload_that_is_damaged_on_its_way_is_sent_again(tq, monkeypatch):
    async with far_client(tq.address) as (client, _):
        left = damage(monkeypatch, client, times=1)
        await client.put("p", rows([1]))
    assert left == [0]
    assert await everything(tq) == [0, 1]


async def test_a_payload_that_is_always_damaged_commits_nothing(tq, monkeypatch, caplog):
    async with far_client(tq.address) as (client, _):
        damage(monkeypatch, client, times=100)
        with pytest.raises(tqasync.Disconnected, match="could not read a message"):
            await client.put("p", rows([1]))
    assert "failed its checksum twice" in caplog.text
    assert await everything(tq) == [0]


async def test_refused_cancelled_and_orphan_blobs_in_band_are_deleted():
    async with tqasync.open(capacity="2KB", grace=0) as tq:
        async with far_client(tq.address) as (client, proxy):
            with pytest.raises(tqasync.Timeout):
                await client.put("p", rows([1]), timeout=0)
            waiting = asyncio.create_task(client.put("p", rows([2])))
            await client.status()
            waiting.cancel()
            await asyncio.wait([waiting])
            await until_blobs(tq, 1)

            assert client._client._storage_client.put_now([memoryview(b"orphan")])
            await client.status()
            await until_blobs(tq, 2)
            proxy.cut()
            await until_blobs(tq, 1)
        assert await everything(tq) == [0]


async def test_lone_puts_spill_once_memory_is_full(tmp_path):
    async with tqasync.open(capacity="64KB", spill=str(tmp_path)) as tq:
        await tq.declare("p", tasks=["t"])
        async with far_client(tq.address) as (client, _):
            for n in range(1, 80):
                await client.put("p", rows([n]))
        spilled = [blob.startswith("spill") for blob in await tq._client._storage.list()]
        assert 16 < sum(spilled) < 30
        await tq.seal("p")
        assert await drain(tq) == list(range(80))


async def test_a_separate_unit_is_asked_on_one_socket_that_a_cancelled_call_leaves_open(
    tq, monkeypatch
):
    async with unit_at(tq.address), far_client(tq.address) as (client, _):
        dials = count_calls(monkeypatch, PipelineClient, "_run")
        posts = count_calls(monkeypatch, http, "credentials")
        metas = [await client.put("p", rows([n])) for n in range(1, 9)]
        request = PipelineClient.request

        async def cancel_once_sent(self, data):
            monkeypatch.setattr(PipelineClient, "request", request)
            asyncio.current_task().cancel()
            return await request(self, data)

        monkeypatch.setattr(PipelineClient, "request", cancel_once_sent)
        first, *others = await asyncio.gather(*map(client.get, metas), return_exceptions=True)
        assert isinstance(first, asyncio.CancelledError)
        assert list(map(numbers_in, others)) == [[n] for n in range(2, 9)]
        assert not dials
        assert not posts
