"""A cut connection costs the memory backend no row, no unit and no put."""

import asyncio

import pytest

import tqasync
from tests.backends.rows import everything, rows
from tests.proxy import proxy_to
from tqasync._net.address import Address
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings
from tqasync.backends.memory._registry import UnitRegistry

MB = 1 << 20


def unit_at(address, **settings):
    return run_unit(Address.parse(address), Settings.load(capacity="4MB", **settings))


async def until_capacity(tq, capacity):
    while (await tq.status()).capacity != capacity:  # noqa: ASYNC110 - nothing announces it
        await asyncio.sleep(0.01)


async def test_a_client_hears_of_units_after_a_reset():
    async with (
        tqasync.open(capacity="1MB") as tq,
        proxy_to(tq.address) as proxy,
        tqasync.connect(proxy.address) as client,
    ):
        proxy.cut()
        async with unit_at(tq.address) as attachment:
            while attachment.unit.id not in client._client.local_units:  # noqa: ASYNC110
                await asyncio.sleep(0.01)


async def test_a_put_whose_answer_is_lost_is_sent_again_and_stored_once():
    async with (
        tqasync.open(capacity="1MB") as tq,
        proxy_to(tq.address) as proxy,
        tqasync.connect(proxy.address, shared_memory=False) as client,
    ):
        proxy.losing = "replies"
        putting = asyncio.create_task(client.put("p", rows([7])))
        await proxy.lost.wait()
        proxy.cut()
        await putting
        assert await everything(client) == [7]
        assert len(await tq._client._storage.list()) == 1


async def test_a_unit_and_its_rows_survive_a_reset(monkeypatch):
    loop, sockets, serve_unit = (
        asyncio.get_running_loop(),
        asyncio.Queue(),
        UnitRegistry._serve_unit,
    )

    async def report_and_serve(self, unit, socket, transport):
        loop.call_soon_threadsafe(sockets.put_nowait, socket)
        await serve_unit(self, unit, socket, transport)

    monkeypatch.setattr(UnitRegistry, "_serve_unit", report_and_serve)
    async with (
        tqasync.open(capacity="1MB") as tq,
        proxy_to(tq.address) as proxy,
        unit_at(proxy.address) as attachment,
        tqasync.connect(tq.address) as client,
    ):
        await client.put("p", rows([7]))
        proxy.cut()
        assert await sockets.get() is not await sockets.get()
        assert await everything(client) == [7]
        assert (await tq.status()).capacity == 5 * MB
        await tq.aclose()
        assert await attachment.ended


async def test_a_unit_that_returns_after_the_grace_is_turned_away():
    async with (
        tqasync.open(capacity="1MB", grace=0.05) as tq,
        proxy_to(tq.address) as proxy,
        unit_at(proxy.address, reconnect_timeout=600) as attachment,
        tqasync.connect(tq.address) as client,
    ):
        await client.put("p", rows([7]))
        proxy.refusing = True
        proxy.cut()
        await until_capacity(tq, MB)
        proxy.refusing = False
        assert not await attachment.ended
        async with tqasync.connect(tq.address) as reader:
            with pytest.raises(tqasync.DataLost):
                await everything(reader)
