"""A client that says exactly what a test tells it to, and reads only when told."""

import secrets
from contextlib import asynccontextmanager

import aiohttp
from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._net.address import Address


class Raw:
    def __init__(self, socket):
        self.socket = socket
        self.greeting = None
        self._sent = self._received = 0
        self._inbox = []

    async def send(self, *messages):
        await self.socket.send_bytes(msgpack.encode((self._sent, self._received, messages)))
        self._sent += len(messages)

    async def receive(self):
        while not self._inbox:
            frame = await self.socket.receive_bytes()
            self._inbox = msgpack.decode(frame, type=tuple[int, int, list[wire.ToClient]])[2]
            self._received += len(self._inbox)
        return self._inbox.pop(0)

    async def call(self, request):
        await self.send(request)
        while not isinstance(reply := await self.receive(), wire.Reply):
            pass
        return reply


@asynccontextmanager
async def raw_client(address, session_id=None):
    address = Address.parse(address)
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(
            address.url("/control"),
            headers=address.headers,
            max_msg_size=0,
            timeout=aiohttp.ClientWSTimeout(ws_close=0),
        ) as socket,
    ):
        hello = wire.Hello(wire.VERSION, session_id or secrets.token_hex(8), "raw/0", False)
        await socket.send_bytes(msgpack.encode(hello))
        raw = Raw(socket)
        answer = await socket.receive_bytes()
        raw.greeting = msgpack.decode(answer, type=wire.Welcome | wire.Refusal)
        yield raw
