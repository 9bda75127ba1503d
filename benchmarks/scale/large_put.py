"""Small puts beside a large one."""

from functools import partial
from typing import Any

import torch

from benchmarks.findings import Finding
from benchmarks.scale.growth import expect, served
from benchmarks.scale.interference import PARTITION, Delays, measure_delays, summarize

ROWS = 4096
ROW_BYTES = 128 << 10


async def measure(size: float, runs: int) -> list[Finding]:
    rows = max(round(ROWS * size), 1)
    dense = torch.arange(rows * ROW_BYTES // 4, dtype=torch.int32).view(rows, -1)
    columns = {
        "one tensor": lambda: dense,
        "a transposed tensor": lambda: dense.view(-1, rows).T,
        "a list of tensors": lambda: list(dense),
        "strings": lambda: [f"{row:8}" * (ROW_BYTES // 8) for row in range(rows)],
    }
    findings = []
    for what, column in columns.items():
        findings += await summarize(
            f"a put of {dense.nbytes >> 20} MB, {what}", runs, partial(_run, column())
        )
    return findings


async def _run(column: Any) -> Delays:
    async with served("--capacity", "2GB") as (_, queue):
        delays = await measure_delays(queue, partial(queue.put, PARTITION, {"large": column}))
        meta = await queue.find(PARTITION, fields=["large"])
        expect("the rows", len(meta), len(column))
        last, wanted = (await queue.get(meta[-1]))["large"][0], column[-1]
        same = torch.equal(last, wanted) if torch.is_tensor(wanted) else last == wanted
        expect("that the last row came back", same, True)
    return delays
