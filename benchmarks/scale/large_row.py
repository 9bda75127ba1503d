"""One row of 2.5 GB, which is past every limit of 31 bits."""

import time

import numpy as np
import torch

from benchmarks.findings import Finding
from benchmarks.scale.growth import WALL, Meter, compare, expect, served

MEGABYTES = 2500


async def measure(size: float, runs: int) -> list[Finding]:
    return await compare(_run, MEGABYTES * size, "MB in one row", runs)


async def _run(meter: Meter, megabytes: int, _rounds: int) -> None:
    """The controller touches no payload, so only the time counts. All memory is fresh."""
    row = torch.from_numpy(np.arange(megabytes * 1_000_000 // 8))[None]
    async with served("--capacity", str(2 * row.nbytes)) as (_, queue):
        started = time.perf_counter()
        meta = await queue.put("row", {"values": row})
        stored = time.perf_counter()
        batch = await queue.get(meta)
        ended = time.perf_counter()
    meter.note(f"a MB is put, {WALL}", 1e6 * (stored - started) / megabytes, "µs")
    meter.note(f"a MB is read, {WALL}", 1e6 * (ended - stored) / megabytes, "µs")
    expect("that the row came back", torch.equal(batch["values"], row), True)
