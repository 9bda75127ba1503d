"""Only holders of the token get in, and the token shows nowhere but in the address."""

import asyncio
import logging
import socket
import traceback
from dataclasses import replace

import aiohttp
import psutil
import pytest

import tqasync
from tqasync import ConfigError, Disconnected, Unauthorized
from tqasync._net.address import Address

TOKEN = "s3cret" + "-t0ken"  # in two parts, so that no traceback shows it as source


def with_changes(address, **changes):
    return replace(Address.parse(address), **changes).reveal()


async def test_a_controller_listens_on_loopback_with_a_token_of_its_own(tq):
    address = Address.parse(tq.address)
    sockets = psutil.Process().net_connections()
    assert {sock.laddr.ip for sock in sockets if sock.laddr.port == address.port} == {"127.0.0.1"}
    async with tqasync.open(capacity="1MB", token="") as other:
        tokens = {address.token, Address.parse(other.address).token}
    assert [len(token) >= 32 for token in tokens] == [True, True]


@pytest.mark.parametrize("token", ["", "wrong", "é"])
async def test_a_wrong_token_is_refused_and_the_queue_goes_on(tq, token):
    with pytest.raises(Unauthorized, match="refused the token: use its whole address"):
        await tqasync.connect(with_changes(tq.address, token=token))
    assert (await tq.status()).partitions == {}


async def test_every_route_needs_the_token(tq):
    address = Address.parse(tq.address)
    sockets = ["/control", "/blobs"]
    paths = [*sockets, "/unit", *(f"/blobs/{verb}" for verb in ("put", "get", "delete", "list"))]
    async with aiohttp.ClientSession() as session:
        for path in paths:
            method = "GET" if path in sockets else "POST"
            async with session.request(method, address.url(path)) as response:
                assert response.status == 401


async def test_a_chosen_token_may_hold_any_character_and_travel_apart(shared_memory, monkeypatch):
    token = "p@ss:w/rd %é?#"
    async with tqasync.open(capacity="1MB", token=token) as tq:
        monkeypatch.setenv("TQASYNC_TOKEN", token)
        for address in (tq.address, f"tq://{Address.parse(tq.address).endpoint}"):
            async with tqasync.connect(address, shared_memory=shared_memory) as client:
                assert (await client.get(await client.put("p", {"x": [1]})))["x"].tolist() == [1]


async def test_the_token_is_in_no_repr_log_or_error(caplog, shared_memory):
    caplog.set_level(logging.DEBUG)
    how = {"task": "t", "fields": ["x"], "batch_size": 1}
    shown = []

    async def show_error(call):
        with pytest.raises(tqasync.Error) as raised:
            await call()
        shown.extend([repr(raised.value), *traceback.format_exception(raised.value)])

    async with tqasync.open(capacity="1MB", token=TOKEN, shared_memory=shared_memory) as tq:
        address = tq.address
        assert TOKEN in address
        meta = await tq.put("p", {"x": [1]})
        client = await tqasync.connect(address)
        with tqasync.sync.connect(address) as twin:
            things = [tq, twin, meta, await tq.status(), tqasync.connect(address)]
            things += [tqasync.stream(address, "p", **how), twin.stream("p", **how)]
            things += [tqasync.StreamingDataset(address, "p", **how)]
            shown += [f"{thing} {thing!r} {getattr(thing, '__dict__', '')}" for thing in things[:4]]
            shown += map(repr, things)
        await show_error(lambda: tqasync.connect(with_changes(address, token=TOKEN + "x")))
        await show_error(lambda: tqasync.connect(address.replace("tq:", "http:")))
        await show_error(lambda: tqasync.connect([address]))
        await show_error(lambda: anext(tqasync.stream(address, **how)))
    await show_error(client.status)
    await show_error(lambda: tqasync.connect(address))
    await client.aclose()
    assert "tq://***@127.0.0.1:" in repr(tq)
    assert [text for text in [*shown, caplog.text] if TOKEN in text] == []


async def test_a_dead_address_is_named():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{reserved.getsockname()[1]}"
        message = rf"no controller answers at tq://\*\*\*@{endpoint} \(Connection refused\)"
        with pytest.raises(Disconnected, match=message):
            await tqasync.connect(f"tq://token@{endpoint}")


async def test_a_listener_that_never_answers_is_named():
    with socket.create_server(("127.0.0.1", 0)) as mute:
        address = f"tq://token@127.0.0.1:{mute.getsockname()[1]}"
        with pytest.raises(Disconnected, match=r"silent for 0\.05 s"):
            await tqasync.connect(address, connect_timeout=0.05)


@pytest.mark.parametrize("answer", [b"HTTP/1.1 404 Not Found\r\n\r\n", b"-ERR what?\r\n", b""])
async def test_a_server_of_another_kind_is_no_controller(answer):
    async def serve(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(answer)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        with pytest.raises(Disconnected, match="no controller answers"):
            await tqasync.connect(f"tq://token@127.0.0.1:{server.sockets[0].getsockname()[1]}")


@pytest.mark.parametrize("address", ["127.0.0.1:1", "tq://token@127.0.0.1", "tq://t@:x", "a/file"])
def test_a_malformed_address_shows_the_right_form(address):
    with pytest.raises(ConfigError, match="looks like tq://TOKEN@host:port"):
        tqasync.connect(address)


async def test_the_default_address_is_in_the_environment(tq, monkeypatch):
    with pytest.raises(ConfigError, match="set TQASYNC_ADDRESS"):
        tqasync.connect()
    monkeypatch.setenv("TQASYNC_ADDRESS", tq.address + "\n")
    await tq.put("p", {"x": [1]})
    await tq.seal("p")
    stream = tqasync.stream("p", task="t", fields=["x"], batch_size=1)
    assert [batch["x"].item() async for batch, _ in stream] == [1]


async def test_a_port_in_use_is_named(tq):
    port = Address.parse(tq.address).port
    with pytest.raises(ConfigError, match=f"cannot listen on 127.0.0.1:{port}.*another host or"):
        await tqasync.open(port=port)


async def test_the_address_bears_the_advertised_host():
    async with tqasync.open(capacity="1MB", advertise_host="localhost") as tq:
        assert Address.parse(tq.address).host == "localhost"
        assert len(await tq.put("p", {"x": [1]})) == 1


async def test_an_unknown_scheme_lists_the_known_ones():
    with pytest.raises(ConfigError, match=r"unknown storage scheme 'tape': use one of .*memory"):
        await tqasync.open("tape://drive")
