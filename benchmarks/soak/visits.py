"""The parts of the load that come and go: clients, partitions, feeds, polls and checkpoints."""

import asyncio
from contextlib import suppress
from pathlib import Path

import aiohttp
import torch

import tqasync
from benchmarks.soak.pacing import PATIENCE_S, ticks
from tqasync._net.address import Address

VISIT_PERIOD_S, POLL_PERIOD_S, CHECKPOINT_PERIOD_S = 1, 1, 10
ROWS = 32


async def visit(address: str, until: float) -> int:
    """Each visit has a connection and a partition of its own. Returns their number."""
    kinds, visits = (_by_key, _second_thoughts, _small_feed, _blocking), 0
    async for tick in ticks(until, VISIT_PERIOD_S):
        options = {"shared_memory": tick % 3 > 0, "connect_timeout": PATIENCE_S}
        async with tqasync.connect(address, **options) as tq:
            received = await kinds[tick % len(kinds)](tq, partition := f"visit-{tick}")
            assert sorted(received) == list(range(ROWS)), f"{partition} gave {received}"
            await tq.delete(partition)
        visits += 1
    return visits


async def _by_key(tq: tqasync.Queue, partition: str) -> list[int]:
    keys = [f"{partition}-{n}" for n in range(ROWS)]
    await tq.put(partition, {"n": torch.zeros(ROWS, dtype=torch.int64), "text": keys}, keys=keys)
    await tq.put(partition, {"n": torch.arange(ROWS)}, keys=keys)
    batch = await tq.get(meta := await tq.find(partition, keys=keys))
    await tq.clear(meta)
    return batch["n"].tolist()


async def _second_thoughts(tq: tqasync.Queue, partition: str) -> list[int]:
    """A wait that times out, and a batch that is given back."""
    how = {"task": partition, "fields": ["n"], "batch_size": ROWS // 2}
    with suppress(tqasync.Timeout, TimeoutError):
        async with asyncio.timeout(0.05):
            await anext(tq.stream(partition, **how))
    await tq.put(partition, {"n": torch.arange(ROWS)})
    await tq.seal(partition)
    await anext(tq.stream(partition, **how, timeout=PATIENCE_S))
    return await _drain(tq.stream(partition, **how, timeout=PATIENCE_S))


async def _small_feed(tq: tqasync.Queue, partition: str) -> list[int]:
    how = {"task": "read", "fields": ["n"], "batch_size": ROWS // 2, "timeout": PATIENCE_S}
    async with tq.feed(partition, [{"n": n} for n in range(ROWS)], tasks=["read"]):
        return await _drain(tq.stream(partition, **how))


async def _blocking(tq: tqasync.Queue, partition: str) -> list[int]:
    with tqasync.sync.connect(tq.address, connect_timeout=PATIENCE_S) as blocking:
        return blocking.get(blocking.put(partition, {"n": torch.arange(ROWS)}))["n"].tolist()


async def _drain(stream: tqasync.Stream) -> list[int]:
    async with stream:
        return [n async for batch, _ in stream for n in batch["n"].tolist()]


async def watch(tq: tqasync.Queue, until: float) -> None:
    address = Address.parse(tq.address)
    async with aiohttp.ClientSession(headers=address.headers, raise_for_status=True) as browser:
        async for tick in ticks(until, POLL_PERIOD_S):
            await tq.status()
            async with browser.get(address.url(("/metrics", "/status?history")[tick % 2])) as reply:
                await reply.read()


async def save(tq: tqasync.Queue, until: float, folder: Path) -> None:
    async for _ in ticks(until, CHECKPOINT_PERIOD_S):
        await tq.checkpoint(folder)
