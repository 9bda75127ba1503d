"""A real controller and its unit are sent mutated requests, while a real client holds a row."""

import asyncio
import socket
from contextlib import suppress
from unittest.mock import patch

import aiohttp
from msgspec import msgpack
from xxhash import xxh3_64_digest

import tqasync
from tests.fuzz import mutation
from tests.fuzz.answers import payload
from tests.fuzz.logs import no_errors_logged
from tests.fuzz.machine import LIMITS
from tests.fuzz.talker import Talker
from tqasync import _wire as wire
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._net.frames import FrameSocket
from tqasync.backends.memory._in_band import PREFIX, Kind
from tqasync.backends.memory._protocol import (
    GREETING,
    REQUEST,
    SmallGet,
    SmallPut,
    UnitInfo,
    local_key,
)

SETTINGS = {name: getattr(LIMITS, name) for name in LIMITS.__struct_fields__}
REFUSALS = set(http.STATUSES.values())


def run(rng):
    with no_errors_logged():
        asyncio.run(_case(rng))


async def _case(rng):
    async with (
        tqasync.open(capacity="1MB", grace=0, **SETTINGS) as tq,
        http.open_session(10) as session,
    ):
        meta, address = await tq.put("bystander", {"x": [7]}), Address.parse(tq.address)
        async with http.post(session, address, "/unit") as response:
            unit = msgpack.decode(await response.read(), type=UnitInfo)
        attempts = [_control, _frames, _in_band, _blobs, _pipeline, _attach, _shm_server]
        for attempt in rng.choices(attempts, k=16):
            await attempt(rng, session, address, unit)
        await tq.update(meta, {"y": [8]})
        assert (await tq.get(meta)).to_dict() == {"x": 7, "y": 8}


async def _control(rng, session, address, unit):
    talker, hello = Talker(rng), wire.Hello(wire.VERSION, f"s{rng.getrandbits(40)}", "p/0", False)
    frames = [hello, *((3 * n, 0, [talker.say() for _ in range(3)]) for n in range(8))]
    frames = [*map(msgpack.encode, frames)]
    for at in rng.sample(range(len(frames)), 2):
        frames[at] = mutation.of_encoded(rng, frames[at], talker.words)
    await _say(session, address, "/control", [*frames, b"\xc1"])


async def _frames(rng, session, address, unit):
    """Mutate the WebSocket's own framing, as our client writes it, and cut it anywhere."""
    hello = wire.Hello(wire.VERSION, f"s{rng.getrandbits(40)}", "p/0", False)
    frames = [
        hello,
        *((n, 0, [wire.Discard(["x" * 2**size])]) for n, size in enumerate([0, 8, 16])),
    ]
    dialer, written = http.Dialer(session, address, close_timeout=0), bytearray()
    async with await dialer.dial("/control", None) as websocket:
        transport = dialer.transport
        socket = FrameSocket(websocket, transport)
        with patch.object(transport, "write", written.extend):
            for frame in frames:
                socket.send(msgpack.encode(frame))
        cut = rng.randrange(400)
        transport.write(mutation.of_bytes(rng, bytes(written[:cut])))
        await asyncio.sleep(0)
        transport.write(written[cut:])
        with suppress(OSError):  # the controller has hung up already
            transport.write_eof()
        await socket.read(lambda frames: None)


async def _in_band(rng, session, address, unit):
    def checked(kind, first, body=b""):
        data = PREFIX.pack(kind, unit.id.encode(), first, rng.randrange(2), 0) + body
        return xxh3_64_digest(data) + data

    hello = wire.Hello(wire.VERSION, f"s{rng.getrandbits(40)}", "p/0", False)
    async with session.ws_connect(address.url("/control"), headers=address.headers) as websocket:
        await websocket.send_bytes(msgpack.encode(hello))
        await websocket.receive_bytes()
        await websocket.send_bytes(msgpack.encode((0, 0, [checked(Kind.BORROW, 8), wire.Ping(1)])))
        lent, _ = msgpack.decode(await websocket.receive_bytes())[2]
        *_, stamp = PREFIX.unpack(lent[8:])
        numbers = [stamp, stamp + 1, 8, *(number for number in mutation.NUMBERS if number >= 0)]
        with suppress(ConnectionError):
            for n in range(6):
                body = bytes(rng.choice([0, 8, 40_000, 300_000]))
                sound, other = (
                    checked(Kind.STORE, stamp + n, body),
                    payload(rng, unit.id, numbers, body),
                )
                item = rng.choice([sound, sound, other, mutation.of_bytes(rng, sound)])
                await websocket.send_bytes(msgpack.encode((2 + n, 2, [item])))
            await websocket.send_bytes(b"\xc1")
        async for _ in websocket:
            pass


async def _pipeline(rng, session, address, unit):
    put = SmallPut("w", "key", True, b"payload!", xxh3_64_digest(b"payload!"))
    async with session.ws_connect(address.url("/blobs"), headers=address.headers) as websocket:
        await websocket.send_bytes(msgpack.encode(put))
        name = (await websocket.receive_bytes()).decode()
        words = [mutation.of_bytes(rng, name.encode()).decode(errors="replace") for _ in range(4)]
        for request in rng.choices([put, SmallGet([(name, 0, 8)])], k=4):
            await websocket.send_bytes(mutation.of_encoded(rng, msgpack.encode(request), words))
            answer = await websocket.receive()
            assert answer.type in (aiohttp.WSMsgType.BINARY, aiohttp.WSMsgType.TEXT), answer


async def _attach(rng, session, address, unit):
    # The controller calls a newcomer back, so its host and port are never mutated.
    others = {
        name: getattr(unit, name) for name in ("id", "socket", "capacity", "version", "fingerprint")
    }
    info = mutation.of_value(rng, others)
    info = info | {"host": unit.host, "port": unit.port} if isinstance(info, dict) else info
    await _say(
        session, address, rng.choice(["/attach", "/attach?resume=1"]), [msgpack.encode(info)]
    )


async def _say(session, address, path, frames):
    async with session.ws_connect(address.url(path), headers=address.headers) as websocket:
        with suppress(ConnectionError):
            for frame in frames:
                await websocket.send_bytes(frame)
        async for answer in websocket:
            assert path == "/control" or msgpack.decode(answer.data) is not None, "it attached"


async def _blobs(rng, session, address, unit):
    async def post(path, body, **query):
        how = {"data": body, "params": query, "headers": address.headers}
        async with session.post(address.url(path), **how) as response:
            answer = await response.read()
            assert response.ok or response.status in REFUSALS, (path, how, answer)
            return answer

    body = b"payload!" + xxh3_64_digest(b"payload!")
    name = (await post("/blobs/put", body, size=8, writer="w")).decode()
    size = rng.choice([*map(str, mutation.NUMBERS), *mutation.TEXTS, "9" * 5000, "٣"])
    await post("/blobs/put", mutation.of_bytes(rng, body), size=rng.choice([8, size]), writer="w")
    words = [mutation.of_bytes(rng, name.encode()).decode(errors="replace") for _ in range(4)]
    for path, argument in {"get": [[name, 0, 8]], "list": "w", "delete": [name]}.items():
        await post(f"/blobs/{path}", mutation.of_encoded(rng, msgpack.encode(argument), words))


async def _shm_server(rng, session, address, unit):
    greeting = GREETING.pack(local_key(address.token, unit.socket), rng.randbytes(rng.randrange(3)))
    numbers = [number for number in mutation.NUMBERS if number >= 0]
    orders = [REQUEST.pack(rng.randrange(7), *rng.choices(numbers, k=2)) for _ in range(6)]
    data = greeting + b"".join(orders)
    with socket.socket(socket.AF_UNIX) as sock, suppress(ConnectionError):
        sock.connect(unit.socket)
        sock.sendall(rng.choice([data, mutation.of_bytes(rng, data)]))
        sock.shutdown(socket.SHUT_WR)
        while sock.recv(4096):  # the controller has a thread of its own
            pass
