"""Units add memory to a running queue, and take their rows with them when they go."""

import asyncio
import os
import re
import signal
import sys
from contextlib import asynccontextmanager, suppress

import aiohttp
import pytest

import tqasync
from tests.backends.rows import drain, everything, numbers_in, rows, stream
from tqasync._net.address import Address
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings

MB = 1 << 20


@pytest.fixture
async def tq(shared_memory):
    async with tqasync.open(capacity="1MB", shared_memory=shared_memory) as queue:
        yield queue


def unit_for(tq, capacity="4MB", **settings):
    return run_unit(Address.parse(tq.address), Settings.load(capacity=capacity, **settings))


@asynccontextmanager
async def unit_process(address, *flags):
    """Gives the process, and the first line that it prints."""
    command = ["-m", "tqasync", "unit", "--address", address, "--capacity", "4MB", *flags]
    process = await asyncio.create_subprocess_exec(
        sys.executable, *command, stderr=asyncio.subprocess.PIPE
    )
    try:
        yield process, (await process.stderr.readline()).decode()
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def lost_rows(tq):
    try:
        await everything(tq)
    except tqasync.DataLost as error:
        return error.ids
    return ()


async def test_a_unit_adds_its_capacity_and_lets_a_waiting_put_in(tq):
    await tq.declare("p", tasks=["t"])
    await tq.put("p", rows(range(20), 10_000))
    waiting = asyncio.create_task(tq.put("p", rows(range(20, 40), 10_000)))
    await asyncio.sleep(0)  # it is sent, so it has met the controller before the next call does
    assert (await tq.status()).partitions["p"].rows == 20
    async with unit_for(tq):
        await waiting
        assert (await tq.status()).capacity == 5 * MB
        await tq.seal("p")
        assert await drain(tq) == list(range(40))
    assert (await tq.status()).capacity == MB


async def test_rows_go_to_a_unit_first_and_to_the_controller_when_it_is_full(tq, shared_memory):
    async with unit_for(tq), tqasync.connect(tq.address, shared_memory=shared_memory) as client:
        metas = [await client.put("p", rows([n], 75_000)) for n in range(15)]
        assert await everything(tq) == list(range(15))
    async with tqasync.connect(tq.address) as client:
        assert await lost_rows(client) == tuple(meta.ids[0] for meta in metas[:13])
        assert numbers_in(await client.get(metas[-1])) == [14]


async def test_work_under_way_may_overcommit_when_every_unit_is_full(tq):
    async with unit_for(tq, "1MB"):
        meta = await tq.put("p", rows(range(48), 10_000))
        await tq.update(meta, {"y": rows(range(48), 10_000)["x"]})
        batch = await tq.get(meta)
        assert numbers_in(batch) == list(range(48))
        assert batch["y"].equal(batch["x"])


async def test_freed_rows_make_room_in_their_unit(tq):
    async with unit_for(tq), tqasync.connect(tq.address, shared_memory=False) as client:
        for n in range(30):
            await client.clear(await client.put("p", rows([n], 100_000)))
        meta = await client.put("p", rows([30], 100_000))
    async with tqasync.connect(tq.address) as client:
        assert await lost_rows(client) == meta.ids


async def test_a_step_goes_to_the_waiting_consumer_that_has_it_on_its_own_host():
    async with (
        tqasync.open() as tq,
        unit_for(tq),
        tqasync.connect(tq.address, shared_memory=False) as far,
        tqasync.connect(tq.address) as near,
    ):
        consumers = []
        for client in (far, near):
            batches = await stream(client, 2).__aenter__()
            consumers.append(asyncio.create_task(anext(batches)))
            for _ in range(2):  # by the second answer, the controller knows that it waits
                await client.status()
        await near.put("p", rows(range(2)))
        [first], [second] = await asyncio.wait(consumers, return_when=asyncio.FIRST_COMPLETED)
        assert first is consumers[1]
        await near.put("p", rows(range(2, 4)))
        assert [numbers_in((await step)[0]) for step in (first, second)] == [[0, 1], [2, 3]]


async def test_a_killed_unit_is_data_lost_and_the_queue_goes_on(tq):
    kept = await tq.put("p", rows([0]))
    async with (
        unit_process(tq.address, "--no-shared-memory") as (process, line),
        tqasync.connect(tq.address, shared_memory=False) as client,
    ):
        assert re.fullmatch(r"unit \w+ at 127.0.0.1:\d+ adds 4 MB to tq://\*\*\*@.*\n", line)
        doomed = await client.put("p", rows([1]), keys=["doomed"])
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)  # noqa: ASYNC222
        reading = asyncio.create_task(client.get(doomed))
        writing = asyncio.create_task(client.put("p", rows([2])))
        assert numbers_in(await client.get(kept)) == [0]
        process.kill()
        with pytest.raises(tqasync.DataLost, match=r"unit \w+ has stopped") as raised:
            await reading
        assert raised.value.keys == ("doomed",)
        await writing
        await tq.clear(doomed)
        assert await everything(tq) == [0, 2]
        assert (await tq.status()).capacity == MB


async def test_a_unit_stops_with_its_controller():
    tq = await tqasync.open()
    async with tq, unit_process(tq.address) as (process, _):
        await tq.aclose()
        assert await process.wait() == 0


async def test_sigterm_detaches_a_unit():
    async with tqasync.open(capacity="1MB") as tq, unit_process(tq.address) as (process, _):
        process.terminate()
        assert await process.wait() == 0
        assert (await tq.status()).capacity == MB


async def test_a_unit_says_that_its_controller_was_killed(monkeypatch):
    monkeypatch.setenv("TQASYNC_RECONNECT_TIMEOUT", "0.05")
    pipe = asyncio.subprocess.PIPE
    controller = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "tqasync", "serve", stdout=pipe, stderr=pipe
    )
    try:
        address = (await controller.stdout.readline()).decode().strip()
        async with unit_process(address) as (process, _):
            controller.kill()
            assert b"lost the controller" in await process.stderr.read()
            assert await process.wait() == 1
    finally:
        with suppress(ProcessLookupError):
            controller.kill()
        await controller.communicate()


async def test_a_unit_that_the_controller_cannot_reach_is_refused():
    async with tqasync.open(capacity="1MB") as tq:
        with pytest.raises(tqasync.ConfigError, match=r"127\.0\.0\.2.*--advertise-host"):
            async with unit_for(tq, advertise_host="127.0.0.2"):
                pass
        assert (await tq.status()).capacity == MB


async def test_a_unit_needs_the_token_a_queue_in_memory_and_a_controller(tmp_path):
    async def attach(address):
        async with run_unit(address, Settings.load(capacity="1MB")):
            pass

    async with tqasync.open(tmp_path) as tq:
        address = Address.parse(tq.address)
        with pytest.raises(tqasync.Unauthorized):
            await attach(Address(address.host, address.port, "wrong"))
        with pytest.raises(tqasync.ConfigError, match="not memory://"):
            await attach(address)
    with pytest.raises(tqasync.Disconnected, match="no controller answers"):
        await attach(address)


async def test_rows_that_lack_a_nested_field_do_not_stop_a_controller_with_units(tq):
    x = rows(range(2))["x"]
    async with unit_for(tq), tq.stream("p", task="t", fields=["a"], batch_size=4) as batches:
        await tq.put("p", {("a", "x"): x})
        await tq.put("p", {("a", "x"): x, ("a", "y"): x})
        await tq.put("p", {("a", "x"): x})
        await tq.seal("p")
        with suppress(tqasync.NotFound, tqasync.SchemaError, StopAsyncIteration):
            await anext(batches)
        assert (await tq.status()).partitions["p"].rows == 6


async def test_an_upload_without_a_body_is_refused_and_holds_nobody_up(tq):
    address = Address.parse(tq.address)
    async with aiohttp.ClientSession(headers=address.headers) as session:
        for _ in range(2):  # aiohttp's empty body behaves differently the second time
            async with session.post(address.url("/blobs/put?size=8&writer=w")) as response:
                assert response.status == 410
    assert numbers_in(await tq.get(await tq.put("p", rows([0])))) == [0]
