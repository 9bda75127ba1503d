"""The part of the soak's load in which long-lived clients repeat epochs, feeds and passes.

Each function returns how many it has finished.
"""

import asyncio
from collections.abc import AsyncIterable

from tensordict import TensorDict

import tqasync
from benchmarks.soak.pacing import TIMEOUT_S, ticks

EPOCH_PERIOD_S, FEED_PERIOD_S, PASS_PERIOD_S = 0.25, 0.5, 0.5
ROWS, BATCH, RANKS = 32, 8, 2
SOURCE = [{"n": n} for n in range(ROWS)]


async def run_epochs(tq: tqasync.Queue, until: float) -> int:
    """Lockstep ranks read one kept partition, epoch after epoch."""
    await tq.put("kept", {"n": list(range(ROWS))})
    await tq.seal("kept")
    options = {"task": "fit", "fields": ["n"], "batch_size": BATCH, "timeout": TIMEOUT_S}
    ranks, epochs = [tqasync.Rank(rank, RANKS) for rank in range(RANKS)], 0
    async for epoch in ticks(until, EPOCH_PERIOD_S):
        await _expect_every_row(
            *(tq.stream("kept", **options, sampler="shuffle", epoch=epoch, rank=r) for r in ranks)
        )
        epochs += 1
    await tq.delete("kept")
    return epochs


async def run_feeds(tq: tqasync.Queue, until: float) -> int:
    """One feed after another, each into a partition that another client then deletes."""
    options = {"task": "read", "fields": ["n"], "batch_size": BATCH, "timeout": TIMEOUT_S}
    feeds = 0
    async with tqasync.connect(tq.address, connect_timeout=TIMEOUT_S) as other:
        async for tick in ticks(until, FEED_PERIOD_S):
            async with tq.feed(partition := f"fed-{tick}", SOURCE, tasks=["read"], shuffle=True):
                await _expect_every_row(tq.stream(partition, **options))
            await other.delete(partition)
            feeds += 1
    return feeds


async def run_passes(tq: tqasync.Queue, until: float) -> int:
    """The ranks of one manager pass over a split dataset, epoch after epoch."""
    options = tqasync.ExecutionOptions(batch_size=BATCH, shuffle=True)
    config, passes = tqasync.DataConfig(execution_options=options), 0
    async with tqasync.DatasetManager(tq, {"train": SOURCE}, config, world_size=RANKS) as manager:
        shards = [
            await manager.get_dataset_shard("train", rank, timeout=TIMEOUT_S)
            for rank in range(RANKS)
        ]
        async for epoch in ticks(until, PASS_PERIOD_S):
            for shard in shards:
                shard.set_epoch(epoch)
            await _expect_every_row(*shards)
            passes += 1
    return passes


async def _expect_every_row(*readers: AsyncIterable[tuple[TensorDict, tqasync.BatchMeta]]) -> None:
    async def read(reader: AsyncIterable[tuple[TensorDict, tqasync.BatchMeta]]) -> list[int]:
        return [n async for batch, _ in reader for n in batch["n"].tolist()]

    received = sorted(n for rows in await asyncio.gather(*map(read, readers)) for n in rows)
    assert received == list(range(ROWS)), f"the readers got {received}"
