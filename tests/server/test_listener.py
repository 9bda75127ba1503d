"""A server stops quietly, whatever its requests are doing."""

import asyncio
import time
from contextlib import suppress

import aiohttp
import pytest
from aiohttp import web

from tqasync._net import http
from tqasync._server.listener import bind, serving
from tqasync._settings import Settings


@pytest.mark.parametrize("seconds", [0.2, 1000])
async def test_a_request_may_end_just_as_its_time_to_finish_does_or_never(seconds, caplog):
    loop, settings = asyncio.get_running_loop(), Settings.load()
    started, ended = asyncio.Event(), asyncio.Event()

    async def handle(request):
        started.set()
        try:
            await asyncio.sleep(seconds)
        finally:
            ended.set()
        return web.Response()

    async def ask():
        async with aiohttp.ClientSession() as session:
            with suppress(aiohttp.ClientError):
                await session.post(address.url("/"), **http.credentials(address))

    sock, address = bind(settings, "token")
    async with serving(sock, address, [web.post("/", handle)], settings):
        asking = asyncio.create_task(ask())
        await started.wait()
        loop.call_later(0.1, time.sleep, 0.5)  # so that all timers are due in one iteration
    assert ended.is_set()
    await asking
    assert not caplog.text
