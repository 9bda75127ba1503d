import asyncio
import logging
import time
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest
import redis

from tests.backends.faults import HASTY, once_it_has_caught_up, refusal
from tests.proxy import proxy_to
from tests.servers.process import free_ports
from tests.servers.redis import run_cluster
from tqasync import ConfigError, DataLost, Disconnected, Full, Unauthorized
from tqasync._net.address import Address
from tqasync.backends.redis import open_redis
from tqasync.backends.redis._client import RedisClient
from tqasync.backends.redis._storage import VALUE_BYTES
from tqasync.protocols import Read, Site
from tqasync.testing import Backend, Sites
from tqasync.testing._storage import MIB, fetch, holds, noise, put


def queue_on(url, **options):
    return Sites(Backend(open_redis, url, options))


def statistic(server, name):
    with redis.Redis.from_url(server.url) as client:
        return client.info("stats")[name]


async def test_a_blob_is_cut_into_values_under_the_queues_prefix(start_redis):
    server = start_redis()
    async with queue_on(server.url) as sites:
        blob = await put(await sites.open("w"), bytes(VALUE_BYTES + 1))
        assert blob == f"w-0-{VALUE_BYTES + 1}"
        sizes = {key.decode(): server.command("STRLEN", key) for key in server.command("KEYS", "*")}
        stem = f"tqasync:v1:{sites.queue}:{blob}"
        assert sizes == {f"{stem}.0": VALUE_BYTES, f"{stem}.1": 1}


async def test_a_closed_queue_leaves_only_foreign_keys(start_redis):
    server = start_redis()
    server.command("SET", "foreign", "kept")
    async with queue_on(server.url) as sites:
        await put(await sites.open(), bytes(3 * MIB))
    assert server.command("KEYS", "*") == [b"foreign"]


async def test_what_is_left_of_an_unfinished_blob_is_listed_and_deleted(start_redis):
    server = start_redis()
    async with queue_on(server.url) as sites:
        blob = await put(await sites.open("dead"), bytes(3 * MIB))
        server.command("DEL", *sorted(server.command("KEYS", "*"))[:2])
        assert await sites.owner.list("dead") == [blob]
    assert server.command("DBSIZE") == 0


async def test_list_reaches_past_one_scan(redis_cluster_url):
    async with queue_on(redis_cluster_url) as sites:
        blobs = await asyncio.gather(*(put(sites.owner, b"x") for _ in range(9000)))
        assert set(await sites.owner.list()) == set(blobs)


async def test_reading_a_ninth_moves_a_ninth(start_redis):
    server = start_redis()
    async with queue_on(server.url) as sites:
        blob = await put(sites.owner, bytes(9 * MIB))
        before = statistic(server, "total_net_output_bytes")
        await fetch(sites.owner, [(blob, at, 32768) for at in range(0, 9 * MIB, 9 * 32768)])
        assert MIB <= statistic(server, "total_net_output_bytes") - before < 1.05 * MIB


async def test_concurrent_small_puts_share_a_pipeline(redis_url, monkeypatch):
    pipelines, execute = [], RedisClient.execute

    def record(server, commands):
        pipelines.append(len(commands))
        return execute(server, commands)

    async with queue_on(redis_url) as sites:
        monkeypatch.setattr(RedisClient, "execute", record)
        await asyncio.gather(*(put(sites.owner, bytes(13_000)) for _ in range(64)))
        assert pipelines == [64]


async def test_a_small_put_overtakes_a_large_one(redis_url):
    async with queue_on(redis_url) as sites:
        large = asyncio.create_task(put(sites.owner, bytes(64 * MIB)))
        await asyncio.create_task(put(sites.owner, b"small"))
        assert not large.done()
        await large


async def test_typed_views_are_moved_by_their_bytes(redis_url):
    values, back = np.arange(5000, dtype=np.float32), np.zeros(5000, np.float32)
    async with queue_on(redis_url) as sites:
        await sites.owner.get([Read(await sites.owner.put([values.data]), 0, back.data)])
    assert (back == values).all()


@pytest.mark.parametrize("damage", [("DEL",), ("SET", "short")], ids=["evicted", "truncated"])
async def test_a_damaged_value_is_data_lost_for_its_reader_alone(start_redis, damage):
    server = start_redis()
    async with queue_on(server.url) as sites:
        hurt, whole = await put(sites.owner, bytes(100)), await put(sites.owner, b"whole")
        server.command(damage[0], f"tqasync:v1:{sites.queue}:{hurt}.0", *damage[1:])
        reads = holds(sites.owner, hurt, bytes(100)), holds(sites.owner, whole, b"whole")
        lost, intact = await asyncio.gather(*reads, return_exceptions=True)
    assert isinstance(lost, DataLost)
    assert hurt in str(lost)
    assert intact is True


@pytest.mark.parametrize(
    ("policy", "warnings"), [("allkeys-lru", 1), ("volatile-lru", 0), ("noeviction", 0)]
)
async def test_the_owner_warns_of_a_policy_that_drops_rows(start_redis, caplog, policy, warnings):
    server = start_redis("--maxmemory-policy", policy, password="hunter2")
    with caplog.at_level(logging.DEBUG):
        async with queue_on(server.url.replace("//", "//:hunter2@")) as sites:
            client = await sites.open()
    assert caplog.text.count("set maxmemory-policy to noeviction") == warnings
    assert "hunter2" not in f"{caplog.text} {client!r}"


async def test_a_full_server_is_full_and_keeps_nothing_of_that_put(start_redis):
    server = start_redis("--maxmemory", "16mb")
    async with queue_on(server.url) as sites:
        kept = await put(sites.owner, b"kept")
        with pytest.raises(Full, match="maxmemory"):
            await put(sites.owner, bytes(32 * MIB))
        assert await sites.owner.list() == [kept]
        server.command("CONFIG", "SET", "maxmemory", 1)
        assert await holds(await sites.open(), kept, b"kept")


@pytest.mark.parametrize("userinfo", ["", ":wrong-pw@", "nobody:wrong-pw@"])
async def test_a_wrong_password_is_unauthorized(start_redis, userinfo):
    url = start_redis(password="right").url.replace("//", f"//{userinfo}")
    assert "password" in await refusal(Backend(open_redis, url), Unauthorized, hides="wrong-pw")


@pytest.mark.server
async def test_a_cluster_checks_the_password_and_names_a_dead_node(tmp_path):
    with run_cluster(tmp_path, password="right-pw") as nodes:
        url = f"redis+cluster://:%s@127.0.0.1:{nodes[0].port}"
        await refusal(Backend(open_redis, url % "wrong-pw"), Unauthorized, hides="wrong-pw")
        async with queue_on(url % "right-pw", patience=1) as sites:
            data = noise(20 * MIB)
            blob = await put(sites.owner, data)
            assert all(node.command("DBSIZE") for node in nodes)
            nodes[1].command("SAVE")
            nodes[1].process.kill()
            with pytest.raises(Disconnected):
                await holds(sites.owner, blob, data)
            nodes[1].start()
            nodes[1].process.wait_for("Cluster state changed: ok")
            assert await holds(sites.owner, blob, data)


async def test_an_acl_may_withhold_info_but_not_the_prefix(start_redis):
    server = start_redis()
    server.command("ACL", "SETUSER", "ours", "on", ">pw", "~tqasync:*", "+@all", "-@dangerous")
    server.command("ACL", "SETUSER", "other", "on", ">pw", "~other:*", "+@all")
    async with queue_on(server.url, username="ours", password="pw") as sites:
        assert await holds(sites.owner, await put(sites.owner, b"x"), b"x")
    other = Backend(open_redis, server.url, {"username": "other", "password": "pw"})
    assert "ACL" in await refusal(other, Unauthorized)


@pytest.mark.parametrize("scheme", ["redis", "rediss", "redis+cluster"])
async def test_an_unreachable_server_is_named(scheme):
    [port] = free_ports(1)
    backend = Backend(open_redis, f"{scheme}://:hunter2@127.0.0.1:{port}", HASTY)
    assert f"127.0.0.1:{port}" in await refusal(backend, Disconnected, hides="hunter2")


@pytest.mark.parametrize(
    ("rest", "options", "advice"),
    [
        (":hunter2/x@127.0.0.1:{port}", {}, "percent-encode"),
        (":hunter2#x@127.0.0.1:{port}", {}, "percent-encode"),
        (":hunter2@127.0.0.1:port", {}, "Port"),
        (":hunter2@127.0.0.1:{port}/name", {}, "database number"),
        ("127.0.0.1:{port}?password=hunter2&socket_timeout=1", {}, "patience"),
        ("127.0.0.1:{port}", {"password": "hunter2", "pasword": 1}, "pasword"),
        ("127.0.0.1:{port}", {"patience": "long"}, "positive number"),
    ],
)
async def test_a_bad_url_or_option_says_what_to_fix(rest, options, advice):
    url = "redis://" + rest.format(port=free_ports(1)[0])
    assert advice in await refusal(Backend(open_redis, url, options), ConfigError, hides="hunter2")


async def test_the_wrong_scheme_is_answered_with_the_right_one(redis_url, redis_cluster_url):
    single = Backend(open_redis, redis_cluster_url.replace("+cluster", ""))
    assert "use redis+cluster://" in await refusal(single, ConfigError)
    cluster = Backend(open_redis, redis_url.replace("redis", "redis+cluster"))
    assert "use redis://" in await refusal(cluster, ConfigError)


async def test_tls_mistakes_are_named(redis_tls_server):
    assert "ssl_ca_certs" in await refusal(Backend(open_redis, redis_tls_server.url), ConfigError)
    plain = Backend(open_redis, redis_tls_server.url.replace("rediss", "redis"), HASTY)
    assert "rediss://" in await refusal(plain, Disconnected)


async def test_a_replica_is_refused(start_redis):
    replica = start_redis("--replicaof", "127.0.0.1", str(start_redis().port))
    assert "primary" in await refusal(Backend(open_redis, replica.url), ConfigError)


@asynccontextmanager
async def failing_over(start_redis):
    """Yield one endpoint's URL, and a function that demotes its primary and names another."""
    old, new = start_redis(), start_redis()
    async with proxy_to(f"tq://127.0.0.1:{old.port}") as proxy:

        def fail_over(port=new.port):
            old.command("REPLICAOF", "127.0.0.1", free_ports(1)[0])  # it lags for ever
            proxy.target = replace(proxy.target, port=port or old.port)

        yield f"redis://{Address.parse(proxy.address).endpoint}", fail_over


async def test_writes_and_reads_follow_a_failover_behind_one_endpoint(start_redis):
    async with failing_over(start_redis) as (url, fail_over), queue_on(url) as sites:
        writer, reader = await sites.open("w"), await sites.open("r")
        await asyncio.gather(*(put(writer, bytes(4 * MIB)) for _ in range(2)))  # two connections
        fail_over()
        data = noise(6 * MIB)
        blob = await put(writer, data)
        assert await holds(reader, blob, data)
        await sites.owner.delete([blob])
        with pytest.raises(DataLost):
            await holds(reader, blob, data)


async def test_an_endpoint_that_stays_with_a_demoted_primary_is_named(start_redis):
    async with failing_over(start_redis) as (url, fail_over):
        storage = await open_redis(queue_on(url, **HASTY).site(owner=True))
        async with aclosing(storage):
            fail_over(port=None)
            with pytest.raises(Disconnected, match="has become a read-only replica"):
                await put(storage, b"x")


async def test_by_default_a_client_retries_for_longer_once_its_store_has_answered(
    start_redis, monkeypatch
):
    monkeypatch.setattr("tqasync.backends._common.retry_policy._DEFAULT_SECONDS", 0.3)
    server = start_redis()
    async with queue_on(server.url) as sites:
        client = await sites.open()
        server.process.kill()
        writing = asyncio.create_task(put(client, b"during"))
        for _ in range(2):
            with pytest.raises(Disconnected):
                await sites.owner.list()
        server.start()
        assert await holds(client, await writing, b"during")


async def test_a_restart_is_sat_out(start_redis, monkeypatch):
    server, failed = start_redis(), asyncio.Event()
    async with queue_on(server.url, patience=30) as sites:
        before = await put(sites.owner, b"before")
        server.command("SAVE")
        server.process.kill()
        monkeypatch.setattr(
            "tqasync.backends.redis._errors.is_outage", lambda _: failed.set() or True
        )
        writing = asyncio.create_task(put(sites.owner, b"during"))
        await failed.wait()
        monkeypatch.undo()
        server.start()
        assert await holds(sites.owner, await writing, b"during")
        assert await holds(sites.owner, before, b"before")


async def test_a_frozen_server_fails_every_waiting_call_and_is_used_again(start_redis):
    server = start_redis()
    async with queue_on(server.url, **HASTY) as sites:
        with server.process.frozen():
            puts = (put(sites.owner, bytes(MIB)) for _ in range(100))
            errors = await asyncio.gather(*puts, return_exceptions=True)
        assert {type(error) for error in errors} == {Disconnected}
        blob = await once_it_has_caught_up(lambda: put(sites.owner, b"x"))
        assert await holds(sites.owner, blob, b"x")


async def test_cancelling_one_call_is_immediate_and_spares_its_pipeline(start_redis):
    server = start_redis()
    async with queue_on(server.url, patience=600) as sites:
        with server.process.frozen():
            doomed, spared = (asyncio.create_task(put(sites.owner, x)) for x in (b"a", b"b"))
            for _ in range(10):
                await asyncio.sleep(0)
            doomed.cancel()
            await asyncio.wait([doomed])
        assert doomed.cancelled()
        assert await holds(sites.owner, await spared, b"b")


async def test_closing_on_a_blocked_event_loop_leaves_no_connection_to_a_cluster(
    redis_cluster_url, monkeypatch
):
    monkeypatch.setattr("tqasync.backends.redis._client._CLOSE_SECONDS", 0.01)
    loop = asyncio.get_running_loop()
    site = Site(url=redis_cluster_url, queue="q", writer="w", owner=True)

    def block_after(turns):
        if turns:
            loop.call_soon(block_after, turns - 1)
        else:
            time.sleep(0.01)

    def sockets():
        return {each.laddr for each in psutil.Process().net_connections()}

    before = sockets()
    for turns in range(12):
        storage = await open_redis(site)
        block_after(turns)
        await storage.aclose()
        assert sockets() <= before


async def test_a_blocked_event_loop_is_not_an_outage(redis_url):
    async with queue_on(redis_url, **HASTY) as sites:
        blob = await put(sites.owner, b"x")
        reading = asyncio.create_task(holds(await sites.open(), blob, b"x"))
        while not reading.done():
            await asyncio.sleep(0)
            time.sleep(0.4)  # noqa: ASYNC251 - stands for a training step
        assert reading.result()
