"""One row of 2.5 GB, which is past every limit of 31 bits."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from benchmarks.findings import Finding
from benchmarks.scale.growth import WALL, Meter, compare, expect, served

MEGABYTES = 2500


async def measure(size: float, runs: int) -> list[Finding]:
    bare, *findings = await compare(_run, MEGABYTES * size, "MB in one row", runs)
    return [*findings, replace(bare, at_most=None)]


async def _run(meter: Meter, megabytes: int, _rounds: int) -> None:
    """The controller touches no payload, so only the time counts."""
    numbers = np.arange(megabytes * 1_000_000 // 8)
    row = torch.from_numpy(numbers)[None]

    @contextmanager
    def timed(what: str) -> Iterator[None]:
        # A virtual machine gives free pages back to its host, and they then cost many times more.
        # Only the smaller size would otherwise find enough that were freed a moment ago.
        numbers.copy()
        started = time.perf_counter()
        yield
        meter.note(f"{what}, {WALL}", 1e6 * (time.perf_counter() - started) / megabytes, "µs")

    with timed("NumPy copies a MB"):
        numbers.copy()
    async with served("--capacity", str(2 * row.nbytes)) as (_, queue):
        with timed("a MB is put"):
            meta = await queue.put("row", {"values": row})
        with timed("a MB is read"):
            batch = await queue.get(meta)
    expect("that the row came back", torch.equal(batch["values"], row), True)
