"""A connection that is cut, and the life of a `Queue` among tasks and loops."""

import asyncio
import threading

import psutil
import pytest
import torch
from tensordict import TensorDict

import tqasync
from tests.proxy import proxy_to
from tqasync import Disconnected
from tqasync._net.address import Address

ONE_BY_ONE = {"task": "t", "fields": ["x"], "batch_size": 1}


@pytest.fixture
async def host():
    """A queue that gives its clients all the time they need to reconnect."""
    async with tqasync.open(capacity="64MB", grace=600) as queue:
        yield queue


@pytest.fixture
async def proxy(host):
    async with proxy_to(host.address) as proxy:
        yield proxy


@pytest.fixture
async def client(proxy):
    async with tqasync.connect(proxy.address, reconnect_timeout=60) as queue:
        yield queue


async def interrupted(proxy, losing, call):
    proxy.losing = losing
    task = asyncio.create_task(call)
    await proxy.lost.wait()
    proxy.cut()
    return await task


@pytest.mark.parametrize("width", [1, 100_000], ids=["small", "reserved"])
@pytest.mark.parametrize("losing", ["requests", "replies"])
async def test_a_put_across_a_cut_is_applied_once(host, proxy, client, losing, width):
    for n in range(3):
        meta = await interrupted(proxy, losing, client.put("p", {"x": torch.full((1, width), n)}))
        assert (await client.get(meta))["x"].eq(n).all()
    assert (await host.get(await host.find("p")))["x"][:, 0].tolist() == [0, 1, 2]
    assert (await host.status()).bytes == 3 * 8 * width


async def test_a_clear_whose_reply_is_lost_spares_the_rows_put_since(host, proxy, client):
    await host.put("p", {"x": [1]})
    proxy.losing = "replies"
    clear = asyncio.create_task(client.clear("p"))
    await proxy.lost.wait()
    later = await host.put("p", {"x": [2]})
    proxy.cut()
    await clear
    assert await client.find("p") == later


@pytest.mark.parametrize("losing", ["requests", "replies"])
async def test_a_stage_keeps_its_leases_across_cuts(host, proxy, client, losing):
    await host.declare("in", tasks=["t"])
    await host.put("in", {"x": range(4)})
    await host.seal("in")
    async for batch, meta in client.stream("in", max_deliveries=1, **ONE_BY_ONE):
        await interrupted(proxy, losing, client.put("out", batch, consumes=meta))
    assert (await host.get(await host.find("out")))["x"].tolist() == [0, 1, 2, 3]
    task = (await host.status()).partitions["in"].tasks["t"]
    assert (task.done, task.dropped) == (4, {})


async def test_concurrent_puts_arrive_once_each_however_often_they_are_cut(host, proxy, client):
    async def produce(start):
        for n in range(start, start + 20):
            await client.put("p", {"x": [n]})
            if n % 7 == 0:
                proxy.cut()

    await asyncio.gather(*map(produce, range(0, 100, 20)))
    assert sorted((await host.get(await host.find("p")))["x"].tolist()) == [*range(100)]


async def test_a_parked_put_keeps_its_order_across_a_cut(host, proxy, client):
    await host.declare("p", capacity=8)
    await host.put("p", {"x": [1]})
    put = asyncio.create_task(client.put("p", {"x": [2]}))
    await interrupted(proxy, "replies", client.status())
    await host.clear("p")
    assert (await client.get(await put))["x"].tolist() == [2]


async def test_a_client_that_stays_away_past_the_grace_is_told_so(tq):
    await tq.put("p", {"x": [1]})
    async with (
        proxy_to(tq.address) as proxy,
        tqasync.connect(proxy.address, reconnect_timeout=60) as client,
    ):
        stream = client.stream("p", **ONE_BY_ONE)
        _, meta = await anext(stream)
        proxy.refusing = True
        proxy.cut()
        batch, _ = await anext(tq.stream("p", **ONE_BY_ONE))
        assert batch["x"].tolist() == [1]
        proxy.refusing = False
        for call in (client.put("out", {"x": [1]}, consumes=meta), anext(stream)):
            with pytest.raises(Disconnected, match=r"longer than the controller's `grace`"):
                await call
    assert "out" not in (await tq.status()).partitions


async def test_a_controller_that_stays_out_of_reach_fails_every_call(proxy):
    async with tqasync.connect(proxy.address, reconnect_timeout=0.05) as client:
        step = asyncio.create_task(anext(client.stream("p", **ONE_BY_ONE)))
        await client.status()
        proxy.refusing = True
        proxy.cut()
        for call in (step, client.status(), client.put("p", {"x": [1]})):
            with pytest.raises(Disconnected, match=r"lost the controller at tq://\*\*\*@"):
                await call


async def test_a_payload_that_cannot_get_through_over_http_is_not_written(host, proxy):
    async with tqasync.connect(proxy.address, shared_memory=False, reconnect_timeout=60) as client:
        client._client._storage._directory._policy.shorten(0.02)
        proxy.losing = "replies"
        putting = asyncio.create_task(client.put("p", {"x": [1]}))
        await proxy.lost.wait()
        proxy.refusing = True
        proxy.cut()
        with pytest.raises(Disconnected, match="storage unit"):
            await putting
        proxy.refusing = False
        await client.put("p", {"x": [2]})
        assert (await client.get(await client.find("p")))["x"].tolist() == [2]


async def test_the_clients_of_an_embedded_queue_hear_that_it_closed(host):
    async with tqasync.connect(host.address) as client:
        step = asyncio.create_task(anext(client.stream("p", **ONE_BY_ONE)))
        await client.status()
        await host.aclose()
        with pytest.raises(Disconnected, match="has stopped: its queue was closed"):
            await step


async def test_a_closed_queue_says_so_and_can_be_closed_again(tq):
    meta = await tq.put("p", {"x": [1]})
    await asyncio.gather(tq.aclose(), tq.aclose())
    for call in (tq.put("p", {"x": [1]}), tq.get(meta), tq.update(meta), tq.status()):
        with pytest.raises(Disconnected, match="this queue is closed"):
            await call
    with pytest.raises(Disconnected, match="this queue is closed"):
        await anext(tq.stream("p", **ONE_BY_ONE))


async def test_a_stream_whose_queue_closes_does_not_pass_for_finished(tq):
    await tq.put("p", {"x": [1]})
    paused, waiting = (tq.stream(partition, **ONE_BY_ONE) for partition in "pq")
    await anext(paused)
    async with waiting:
        step = asyncio.create_task(anext(waiting))
        await tq.status()
        await tq.aclose()
        for call in (step, anext(paused)):
            with pytest.raises(Disconnected, match="this queue is closed"):
                await call


@pytest.mark.parametrize("width", [8, 1_100_000], ids=["small", "large"])
async def test_calls_that_their_queue_closes_under_end_with_a_named_error(tq, shared_memory, width):
    await tq.declare("p", capacity="32MB")  # so that each large row is a blob
    data = {"x": torch.ones(2, width, dtype=torch.uint8)}
    meta = await tq.put("p", data)
    for turns in range(0, 24, 3):
        async with tqasync.connect(tq.address, shared_memory=shared_memory) as client:
            calls = [
                asyncio.create_task(call) for call in (client.put("p", data), client.get(meta))
            ]
            for _ in range(turns):
                await asyncio.sleep(0)
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            assert isinstance(outcome, Disconnected | tqasync.BatchMeta | TensorDict), repr(outcome)
    assert (await tq.get(await tq.find("p")))["x"].min() == 1


async def test_a_queue_can_be_entered_used_and_left_by_different_tasks():
    opening = tqasync.open(capacity="1MB")
    tq = await asyncio.create_task(opening.__aenter__())
    meta = await asyncio.create_task(tq.put("p", {"x": [1]}))
    assert (await tq.get(meta))["x"].tolist() == [1]
    await asyncio.create_task(opening.__aexit__(None, None, None))
    with pytest.raises(Disconnected):
        await tqasync.connect(tq.address)


async def test_an_error_leaves_a_queue_as_itself():
    with pytest.raises(ZeroDivisionError):
        async with tqasync.open(capacity="1MB"):
            raise ZeroDivisionError


async def test_another_event_loop_is_told_to_connect_for_itself(tq):
    with pytest.raises(tqasync.ConfigError, match=r"pass `tq\.address` instead"):
        await asyncio.to_thread(asyncio.run, tq.put("p", {"x": [1]}))


def belongings():
    threads = {thread for thread in threading.enumerate() if thread.name.startswith("tqasync")}
    return threads, asyncio.all_tasks()


async def test_a_closed_queue_leaves_no_thread_socket_or_task(shared_memory):
    before = belongings()
    async with tqasync.open(capacity="64MB", shared_memory=shared_memory) as tq:
        await tq.put("p", {"x": torch.ones(1, 500_000)})
        stream = tq.stream("p", **ONE_BY_ONE)
        await anext(stream)
    assert all(now <= then for now, then in zip(belongings(), before, strict=True))
    # The libraries of earlier tests, such as Ray, may open sockets of their own at any time.
    ends = [end for sock in psutil.Process().net_connections() for end in (sock.laddr, sock.raddr)]
    assert ("127.0.0.1", Address.parse(tq.address).port) not in ends
