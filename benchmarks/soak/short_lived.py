"""The short-lived parts of the soak's load: clients, partitions, feeds, polls and checkpoints."""

import asyncio
from contextlib import suppress
from pathlib import Path

import aiohttp
import torch

import tqasync
from benchmarks.soak.pacing import TIMEOUT_S, ticks
from tqasync._net.address import Address

CLIENT_PERIOD_S, POLL_PERIOD_S, CHECKPOINT_PERIOD_S = 1, 1, 10
ROWS = 32


async def run_clients(address: str, until: float) -> int:
    """Run one client after another, each with a partition of its own. Return their number."""
    kinds, clients = (_by_key, _timeout_and_release, _small_feed, _blocking), 0
    async for tick in ticks(until, CLIENT_PERIOD_S):
        options = {"shared_memory": tick % 3 > 0, "connect_timeout": TIMEOUT_S}
        async with tqasync.connect(address, **options) as tq:
            received = await kinds[tick % len(kinds)](tq, partition := f"client-{tick}")
            assert sorted(received) == list(range(ROWS)), f"{partition} gave {received}"
            await tq.delete(partition)
        clients += 1
    return clients


async def _by_key(tq: tqasync.Queue, partition: str) -> list[int]:
    keys = [f"{partition}-{n}" for n in range(ROWS)]
    await tq.put(partition, {"n": torch.zeros(ROWS, dtype=torch.int64), "text": keys}, keys=keys)
    await tq.put(partition, {"n": torch.arange(ROWS)}, keys=keys)
    batch = await tq.get(meta := await tq.find(partition, keys=keys))
    await tq.clear(meta)
    return batch["n"].tolist()


async def _timeout_and_release(tq: tqasync.Queue, partition: str) -> list[int]:
    """A wait that times out, and a batch that is given back."""
    options = {"task": partition, "fields": ["n"], "batch_size": ROWS // 2}
    with suppress(tqasync.Timeout, TimeoutError):
        async with asyncio.timeout(0.05):
            await anext(tq.stream(partition, **options))
    await tq.put(partition, {"n": torch.arange(ROWS)})
    await tq.seal(partition)
    await anext(tq.stream(partition, **options, timeout=TIMEOUT_S))
    return await _drain(tq.stream(partition, **options, timeout=TIMEOUT_S))


async def _small_feed(tq: tqasync.Queue, partition: str) -> list[int]:
    options = {"task": "read", "fields": ["n"], "batch_size": ROWS // 2, "timeout": TIMEOUT_S}
    async with tq.feed(partition, [{"n": n} for n in range(ROWS)], tasks=["read"]):
        return await _drain(tq.stream(partition, **options))


async def _blocking(tq: tqasync.Queue, partition: str) -> list[int]:
    with tqasync.sync.connect(tq.address, connect_timeout=TIMEOUT_S) as blocking:
        return blocking.get(blocking.put(partition, {"n": torch.arange(ROWS)}))["n"].tolist()


async def _drain(stream: tqasync.Stream) -> list[int]:
    async with stream:
        return [n async for batch, _ in stream for n in batch["n"].tolist()]


async def poll_status(tq: tqasync.Queue, until: float) -> None:
    address = Address.parse(tq.address)
    async with aiohttp.ClientSession(headers=address.headers, raise_for_status=True) as browser:
        async for tick in ticks(until, POLL_PERIOD_S):
            await tq.status()
            async with browser.get(address.url(("/metrics", "/status?history")[tick % 2])) as reply:
                await reply.read()


async def save_checkpoints(tq: tqasync.Queue, until: float, folder: Path) -> None:
    async for _ in ticks(until, CHECKPOINT_PERIOD_S):
        await tq.checkpoint(folder)
