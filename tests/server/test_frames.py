"""The control socket's frames: however they are cut up, and whatever comes after them."""

import asyncio
import hashlib
import os
import select
import socket
import ssl
import struct
from contextlib import asynccontextmanager

import pytest
import trustme
from aiohttp import web

import tqasync
from tests.proxy import proxy_to
from tqasync import _wire as wire
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.frames import FrameSocket

FRAMES = [bytes([n]) * size for n, size in enumerate([0, 1, 125, 126, 65_535, 65_536])]


@asynccontextmanager
async def socket_pair(tls=False):
    """Yield a client's socket and a server's."""
    accepted, done = asyncio.Future(), asyncio.Event()

    async def accept(request):
        websocket = web.WebSocketResponse(timeout=0)
        await websocket.prepare(request)
        accepted.set_result(FrameSocket(websocket, request.transport))
        await done.wait()
        return websocket

    app = web.Application()
    app.add_routes([web.get("/", accept)])
    runner = web.AppRunner(app)
    await runner.setup()
    context = fingerprint = None
    if tls:
        context, issued = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), trustme.CA().issue_cert("host")
        issued.configure_cert(context)
        leaf = ssl.PEM_cert_to_DER_cert(issued.cert_chain_pems[0].bytes().decode())
        fingerprint = hashlib.sha256(leaf).hexdigest()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=context).start()
    address = Address(*runner.addresses[0], "token", tls, fingerprint)
    try:
        async with http.open_session(10) as session:
            dialer = http.Dialer(session, address, close_timeout=0)
            async with await dialer.dial("/", None) as websocket:
                yield FrameSocket(websocket, dialer.transport), await accepted
    finally:
        done.set()
        await runner.cleanup()


async def all_frames(receiver):
    frames = []
    await receiver.read(lambda some: frames.extend(map(bytes, some)))
    return frames


@pytest.mark.parametrize("piece", [1, 7, 100_000])
@pytest.mark.parametrize("to_server", [True, False])
async def test_frames_arrive_whole_however_the_stream_is_cut(monkeypatch, piece, to_server):
    async with socket_pair() as pair:
        (sender, receiver), written = pair if to_server else pair[::-1], bytearray()
        with monkeypatch.context() as patch:
            patch.setattr(sender._transport, "write", written.extend)
            for frame in FRAMES:
                sender.send(frame)
        for at in range(0, len(written), piece):
            receiver.data_received(bytes(written[at : at + piece]))
        sender._transport.close()
        assert await all_frames(receiver) == FRAMES


async def test_frames_keep_their_order_around_a_ping_and_a_mask():
    async with socket_pair() as (client, server):
        client.send(b"first")
        await client.websocket.ping()
        await client.websocket.send_bytes(b"masked")
        client.send(b"last")
        client.close_soon()
        frames, _ = await asyncio.gather(all_frames(server), all_frames(client))
        assert frames == [b"first", b"masked", b"last"]


@pytest.mark.parametrize("tls", [False, True])
async def test_what_a_killed_peer_sent_is_read_though_its_reset_comes_before_a_write(tls):
    async with socket_pair(tls) as (client, server):
        client.send(b"ack")
        theirs, ours = (end._transport.get_extra_info("socket") for end in (client, server))
        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        with socket.socket() as unconnected:  # closes theirs, and leaves the event loop no turn
            os.dup2(unconnected.fileno(), theirs.fileno())
        client._transport.abort()
        reset = select.poll()
        reset.register(ours, select.POLLHUP)
        reset.poll()
        server.send(b"offer")
        assert await all_frames(server) == [b"ack"]


@pytest.mark.parametrize("tls", [False, True])
async def test_a_full_socket_does_not_claim_that_the_kernel_has_all(tls):
    async with socket_pair(tls) as (client, server):
        transport = client._transport
        plain = transport._ssl_protocol._transport if tls else transport
        while client.has_written_all():
            assert not plain.get_write_buffer_size()
            client.send(bytes(10_000))
        transport.abort()
        server._transport.abort()


async def test_a_flushed_message_needs_no_event_loop_and_a_drained_one_outlasts_a_cut(tq):
    async with proxy_to(tq.address) as proxy, tqasync.connect(proxy.address) as client:
        connection = tq._client.connection
        connection.send(None, wire.SetVersion, "p", 1)
        assert connection.flush()
        with tqasync.sync.connect(tq.address) as blocking:
            assert blocking.wait_version("p", 1) == 1

        connection = client._client.connection
        connection._socket._transport.abort()
        connection.send(None, wire.SetVersion, "p", 2)
        assert not connection.flush()
        await connection.drain(None)
        assert (await tq.status()).partitions["p"].version == 2
