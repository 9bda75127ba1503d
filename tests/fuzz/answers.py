"""What a controller sends is mutated, and decoded as a client or a unit does."""

import asyncio
from contextlib import suppress

from msgspec import DecodeError, msgpack
from xxhash import xxh3_64_digest

import tqasync
from tests.fuzz import mutation
from tests.fuzz.machine import Bench
from tqasync import _wire as wire
from tqasync._net.channel import Channel
from tqasync.backends.memory._in_band import PREFIX, InBandLink, Kind

UNIT = "0123abcd"


class Socket:
    is_full = True

    def __init__(self, frames):
        self._frames = frames

    async def read(self, reader):
        reader(self._frames)


def payload(rng, unit, numbers, body):
    """A payload of any kind, mostly with a valid checksum, and perhaps mutated under it."""
    data = PREFIX.pack(rng.choice([0, *Kind]), unit.encode(), *rng.choices(numbers, k=3)) + body
    data = rng.choice([data, data, mutation.of_bytes(rng, data)])
    return xxh3_64_digest(data) + data


def run(rng):
    bench, answers = Bench(rng), []
    for _ in range(40):
        answers += bench.tell("a", bench.talker.say())
    numbers = [number for number in mutation.NUMBERS if number >= 0]

    async def listen():
        for _ in range(200):
            channel = Channel(wire.ToClient)
            link = InBandLink(UNIT, channel)
            blobs = mutation.of_encoded(rng, msgpack.encode({"blob": b"payload!"}))
            items = rng.choices(
                [*rng.choices(answers, k=2), payload(rng, UNIT, numbers, blobs)], k=2
            )
            frame = msgpack.encode((0, 0, items))
            with suppress(DecodeError):  # which a connection raises as `Disconnected`
                await channel.exchange(
                    Socket([rng.choice([frame, mutation.of_encoded(rng, frame)])]), _hear
                )
            link.get_now([(memoryview(bytearray(8)), [("blob", 0, 8)])])
            link.put_now([memoryview(b"payload!")], overcommit=True)

    asyncio.run(listen())


def _hear(messages):
    for message in messages:
        if failure := getattr(message, "failure", None):
            assert isinstance(failure.error(), tqasync.Error)
