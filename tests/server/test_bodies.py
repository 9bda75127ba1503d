"""Large HTTP bodies, most of which pass aiohttp by."""

import asyncio
import random
import socket
from contextlib import asynccontextmanager, closing
from itertools import pairwise
from unittest.mock import Mock

import pytest
from aiohttp import StreamReader, web

from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.bodies import BodyReader, write_body

DATA = random.Random(0).randbytes(12 << 20)


def cut(data):
    """Empty, tiny and large buffers, and more in a row than one system call takes."""
    bounds = [0, 0, *range(3000), 70_000, 5 << 20, 5 << 20, len(data) - 1, len(data)]
    return [memoryview(data)[start:stop] for start, stop in pairwise(bounds)]


def low_water_mark(transport):
    return transport.get_extra_info("socket").getsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT)


@asynccontextmanager
async def served(handler):
    app = web.Application()
    app.add_routes([web.post("/", handler)])
    runner = web.AppRunner(app, read_bufsize=http.BUFFER_SIZE)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with http.open_session(5) as session:
            yield session, Address("127.0.0.1", runner.addresses[0][1], "token")
    finally:
        await runner.cleanup()


@pytest.mark.parametrize("loop", ["asyncio", "uvloop"])
def test_bodies_arrive_whole_and_leave_their_connection_fit_for_more(loop):
    transports, through_aiohttp = set(), []

    async def pieces_of(data, transport=None):
        async for piece in write_body(cut(data), transport or http.current_transport(), len):
            through_aiohttp.append(len(piece))
            yield piece

    async def read(body, transport):
        data, seen = bytearray(len(DATA)), bytearray()
        with BodyReader(body, len(data), transport) as reader:
            assert await reader.fill(cut(data), seen.extend)
        assert data == seen
        assert low_water_mark(transport) == 1
        transports.add(transport)
        return data

    async def echo(request):
        data, response = await read(request.content, request.transport), web.StreamResponse()
        response.content_length = len(data)
        await response.prepare(request)
        async for piece in pieces_of(data, request.transport):
            await response.write(piece)
        return response

    async def main():
        async with served(echo) as (session, address):
            for _ in range(2):
                body = pieces_of(DATA)
                async with http.post(session, address, "/", body, length=len(DATA)) as response:
                    assert await read(response.content, http.current_transport()) == DATA

    pytest.importorskip(loop).run(main())
    assert len(transports) == 2  # the ends of one connection
    assert sum(through_aiohttp) < 4 * len(DATA)


async def test_zeros_that_a_parser_gives_back_late_are_no_part_of_the_body():
    class LateParser(asyncio.Protocol):
        """Passes its bytes on a turn of the loop after it got them."""

        def data_received(self, data):
            fed.append(data)
            loop.call_soon(body.feed_data, data)

    loop, fed, data = asyncio.get_running_loop(), [], bytearray(1 << 20)
    body = StreamReader(Mock(), len(data), loop=loop)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.setblocking(False)
        transport, _ = await loop.connect_accepted_socket(LateParser, ours)
        sent = theirs.send(DATA[: len(data)])  # which are there before the loop can read them
        sending = loop.create_task(loop.sock_sendall(theirs, DATA[sent : len(data)]))
        with closing(transport), BodyReader(body, len(data), transport) as reader:
            assert await reader.fill([memoryview(data)])
            await sending
    assert not any(fed[0])
    assert data == DATA[: len(data)]


async def test_a_body_that_is_cut_short_raises_though_its_reader_awaits_more_than_came():
    async def stop_early(request):
        response = web.StreamResponse()
        response.content_length = len(DATA)
        await response.prepare(request)
        await response.write(DATA[:1000])
        await is_reading.wait()
        await response.write(DATA[1000:2000])
        request.transport.close()
        return response

    async def read(session, address):
        async with http.post(session, address, "/") as response:
            with BodyReader(response.content, len(DATA), http.current_transport()) as reader:
                await reader.fill([memoryview(bytearray(len(DATA)))], lambda _: is_reading.set())

    is_reading = asyncio.Event()
    async with served(stop_early) as (session, address):
        with pytest.raises(http.Unreachable):
            await read(session, address)
