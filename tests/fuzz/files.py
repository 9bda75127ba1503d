"""A checkpoint's file is mutated, as it lies or beneath its checksums, and restored."""

import asyncio
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import fsspec
import torch

import tqasync
from tests.fuzz import mutation, states
from tests.fuzz.logs import no_errors_logged
from tqasync._formats import checkpoint_file
from tqasync._formats.encoding import decode, encode

STREAMS = {
    "fifo": {"rank": tqasync.Rank(0, 1), "pad": {"y": 0}},
    "group": {},
    "priority": {"sampler_options": {"tag": "n"}},
}


def run(rng):
    whole = _checkpoint()
    with no_errors_logged(), tempfile.TemporaryDirectory() as folder:
        for _ in range(4):
            file = Path(folder, checkpoint_file.NAME)
            if raw := rng.random() < 0.3:
                file.write_bytes(mutation.of_bytes(rng, whole))
            else:
                file.write_bytes(whole)
                _mutate_a_frame(rng, folder)
            mutated = file.read_bytes()
            restored = asyncio.run(_restore_and_read(folder))
            assert not (raw and restored) or mutated == whole, "damage went unnoticed"
            assert file.read_bytes() == mutated


def _stream(tq, sampler, **arguments):
    how = {"task": sampler, "sampler": sampler, "fields": ["x", "y", "z"], "batch_size": 1}
    return tq.stream("p", **how, **STREAMS[sampler], **arguments)


@cache
def _checkpoint():
    """Of a queue in which every task has rows that are done, leased and ready."""

    async def take(folder):
        async with tqasync.open(capacity="1MB") as tq:
            for n in range(1, 6):
                data = {"x": [n, n], "y": [torch.ones(n)] * 2, "z": [{"k": (n, "é")}, "text"]}
                row_metadata = {"keys": [f"a{n}", f"b{n}"], "tags": [{"n": n}] * 2}
                await tq.put("p", data, **row_metadata, groups=[n, n], group_size=2)
            streams = [_stream(tq, sampler) for sampler in STREAMS]
            for stream in streams * 2:
                await anext(stream)
            await tq.checkpoint(folder)
        assert await _restore_and_read(folder)

    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(take(folder))
        return Path(folder, checkpoint_file.NAME).read_bytes()


def _mutate_a_frame(rng, folder):
    files = fsspec.filesystem("file")
    reader = checkpoint_file.CheckpointReader(files, folder)
    index, state = reader.begin()
    payloads = [reader.next() for _ in index.frames]
    reader.close()
    match rng.randrange(4):
        case 0:
            index = mutation.of_value(rng, decode(Any, encode(index)))
        case 1:
            at = rng.randrange(len(payloads))
            size = len(payloads[at])
            payloads[at] = mutation.of_bytes(rng, payloads[at])[:size].ljust(size)
        case _:
            state = states.mutated(rng, state)
    writer = checkpoint_file.CheckpointWriter(files, folder)
    writer.begin(index, state)
    for payload in payloads:
        writer.add(payload)
    writer.finish()


async def _restore_and_read(folder):
    async with tqasync.open(capacity="1MB") as tq:
        try:
            await tq.restore(folder)
        except tqasync.Error:
            assert (await tq.status()).partitions == {}
            return False
        with suppress(tqasync.Error):
            await tq.get(await tq.find("p"))
        for sampler in STREAMS:
            with suppress(tqasync.Error):
                async with _stream(tq, sampler, max_steps=3, timeout=0) as stream:
                    async for _ in stream:
                        pass
        await tq.status()
        return True
