"""Measures the bare transport: the copy or round trip that any system must make at least once.

Run as a program, this is the far end of the round trips.
"""

import asyncio
import socket
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from time import perf_counter

import aiohttp
import numpy as np
from aiohttp import web

MESSAGE = bytes(128)
WARM_UP_TRIPS = 50


@dataclass(frozen=True)
class WarmCopy:
    """One copy by one thread, between pages that have been touched before."""

    nbytes: int

    name = "a warm memory copy"

    def seconds(self, runs: int) -> Iterator[float]:
        source, target = np.ones(self.nbytes, np.uint8), np.ones(self.nbytes, np.uint8)
        for _ in range(runs):
            started = perf_counter()
            np.copyto(target, source)
            yield perf_counter() - started


@dataclass(frozen=True)
class SocketCopy:
    """One transfer between two threads, on a loopback TCP socket and into warm memory."""

    nbytes: int

    name = "a plain socket"

    def seconds(self, runs: int) -> Iterator[float]:
        source, target = np.ones(self.nbytes, np.uint8), np.ones(self.nbytes, np.uint8)
        with (
            ThreadPoolExecutor(1) as thread,
            socket.create_server(("127.0.0.1", 0)) as listener,
            socket.create_connection(listener.getsockname()) as sender,
            listener.accept()[0] as receiver,
        ):
            for _ in range(runs):
                started, unfilled = perf_counter(), target.data
                sending = thread.submit(sender.sendall, source.data)
                while unfilled:
                    unfilled = unfilled[receiver.recv_into(unfilled) :]
                sending.result()
                yield perf_counter() - started


@dataclass(frozen=True)
class RoundTrip:
    """A small message to another process and back, on an aiohttp WebSocket.

    The time is the median of the `rounds`, divided by the messages that each sends `together`.
    """

    rounds: int = 500
    together: int = 1
    pause_s: float = 0

    name = "a bare WebSocket round trip"

    def seconds(self, runs: int) -> Iterator[float]:
        with _echo_process() as url:
            for _ in range(runs):
                yield asyncio.run(self._run(url))

    async def _run(self, url: str) -> float:
        async with aiohttp.ClientSession() as session, session.ws_connect(url) as ws:
            for _ in range(WARM_UP_TRIPS):
                await _trips(ws, 1)
            rounds = []
            for _ in range(self.rounds):
                await asyncio.sleep(self.pause_s)
                rounds.append(await _trips(ws, self.together))
        return median(rounds) / self.together


Limit = WarmCopy | SocketCopy | RoundTrip


async def _trips(ws: aiohttp.ClientWebSocketResponse, count: int) -> float:
    started = perf_counter()
    for _ in range(count):
        await ws.send_bytes(MESSAGE)
    for _ in range(count):
        await ws.receive_bytes()
    return perf_counter() - started


@contextmanager
def _echo_process() -> Iterator[str]:
    # A `Worker` would spend seconds on importing torch.
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        process = subprocess.Popen([sys.executable, "-m", __name__], stdin=listener.fileno())
    try:
        yield url
    finally:
        process.kill()
        process.wait()


async def _echo(request: web.Request) -> web.WebSocketResponse:
    ws = web.WebSocketResponse()
    await ws.prepare(request)
    async for message in ws:
        await ws.send_bytes(message.data)
    return ws


if __name__ == "__main__":
    app = web.Application()
    app.router.add_get("/", _echo)
    web.run_app(app, sock=socket.socket(fileno=sys.stdin.fileno()), print=None)
