"""What a controller sends is mutated, and decoded as a client or a unit does."""

import asyncio
from contextlib import suppress

from aiohttp import WSMessage, WSMsgType
from msgspec import DecodeError, msgpack

import tqasync
from tests.fuzz import mutation
from tests.fuzz.machine import Bench
from tqasync import _wire as wire
from tqasync._net.channel import Channel


class Socket:
    def __init__(self, frames):
        self._frames = iter(frames)

    async def receive(self):
        frame = next(self._frames, None)
        return WSMessage(WSMsgType.CLOSED if frame is None else WSMsgType.BINARY, frame, None)


def run(rng):
    bench, answers = Bench(rng), []
    for _ in range(40):
        answers += bench.tell("a", bench.talker.say())

    async def listen():
        for _ in range(200):
            frame = msgpack.encode((0, 0, rng.choices(answers, k=2)))
            with suppress(DecodeError):  # which a connection raises as `Disconnected`
                await Channel(wire.ToClient).exchange(
                    Socket([mutation.of_encoded(rng, frame)]), _hear
                )

    asyncio.run(listen())


def _hear(messages):
    for message in messages:
        if failure := getattr(message, "failure", None):
            assert isinstance(failure.error(), tqasync.Error)
