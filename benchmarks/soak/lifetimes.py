"""The part of the soak's load that fragments the arenas: rows of mixed sizes and lifetimes."""

from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

import tqasync
from benchmarks.soak.pacing import TIMEOUT_S, Tally, ticks

PERIOD_S = 0.5

# A client keeps the buffers of larger batches for reuse, up to the capacity. Such rows have only a
# few sizes, or else that cache would still be filling in the second half of the run.
POOLED = 128 << 10


class Pool(NamedTuple):
    """A constant number of rows. A new row replaces one at random, so any may live for long."""

    rows: int
    largest: int
    """In bytes. Sizes are log-uniform from 4."""

    puts_per_tick: int


POOLS = (Pool(4, 6 << 20, 1), Pool(1000, 256 << 10, 5), Pool(500, 64, 1))


async def replace_rows(tq: tqasync.Queue, until: float) -> tuple[Tally, Tally]:
    """Return what was put, and what was read at the end of each row's life.

    A third of the puts and reads go over HTTP.
    """
    sent, received, rng = Tally(), Tally(), np.random.default_rng(0)
    await tq.declare("mixed", ragged=["bytes"])
    async with tqasync.connect(tq.address, shared_memory=False, connect_timeout=TIMEOUT_S) as far:

        def client() -> tqasync.Queue:
            return tq if rng.integers(3) else far

        async def put(pool: Pool) -> tqasync.BatchMeta:
            size = int(4 * (pool.largest / 4) ** rng.random())
            if size > POOLED:
                size = 5 << size.bit_length() - 3
            row = TensorDict({"bytes": torch.randint(256, (1, size), dtype=torch.uint8)}, [1])
            sent.add(row, ["bytes"])
            return await client().put("mixed", row, timeout=TIMEOUT_S)

        async def read_and_clear(meta: tqasync.BatchMeta) -> None:
            received.add(await client().get(meta), ["bytes"])
            await tq.clear(meta)

        live = {pool: [await put(pool) for _ in range(pool.rows)] for pool in POOLS}
        async for _ in ticks(until, PERIOD_S):
            for pool, metas in live.items():
                for index in rng.integers(pool.rows, size=pool.puts_per_tick):
                    await read_and_clear(metas[index])
                    metas[index] = await put(pool)
        for metas in live.values():
            for meta in metas:
                await read_and_clear(meta)
    return sent, received
