"""Measures what a source's size costs: a blend's time to its first batch, a file's peak memory."""

import json
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from uuid import uuid4

import numpy as np

import tqasync
from benchmarks.feeds.shards import TOKENS, write_file
from benchmarks.feeds.timing import high_water_mb, interleaved, of_runs
from benchmarks.findings import Finding
from benchmarks.worker import Worker

SOURCES, FEW_DRAWS, MANY_DRAWS = 100, 1000, 10_000_000
MAX_RATIO = 1.25
CAPACITY = "8MB"


class Numbers:
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, n: int) -> dict[str, int]:
        return {"n": n}


def _first_batch_ms(tq: tqasync.sync.Queue, folder: Path, draws: int, sized: bool) -> float:
    """Time a new blend with an empty cache. Without a size, the sources' lengths end the blend."""
    partition, weights = uuid4().hex, np.arange(SOURCES) + 50
    sources = [Numbers(round(share * draws)) for share in weights / weights.sum()]
    started = time.monotonic()
    size = draws if sized else None
    blend = tqasync.Blend(sources, weights, size, cache_dir=folder / partition)
    with (
        tq.feed(partition, blend, tasks=["train"]),
        tq.stream(partition, task="train", fields=["n"], batch_size=64) as stream,
    ):
        next(stream)
        elapsed = time.monotonic() - started
    tq.delete(partition)
    return 1000 * elapsed


def first_batches(folder: Path, runs: int) -> Iterator[Finding]:
    many = f"{MANY_DRAWS:,} draws"
    cases = {
        f"{FEW_DRAWS:,} draws": (FEW_DRAWS, True),
        many: (MANY_DRAWS, True),
        f"{many}, no size": (MANY_DRAWS, False),
    }
    with tqasync.sync.open(capacity=CAPACITY) as tq:
        timers = {name: partial(_first_batch_ms, tq, folder, *case) for name, case in cases.items()}
        few, *others = interleaved(timers, runs).items()
    what = f"first batch of a blend of {SOURCES}"
    yield (baseline := of_runs(f"{what}: {few[0]}", "ms", few[1]))
    for name, times_ms in others:
        yield of_runs(f"{what}: {name}", "ms", times_ms, baseline, at_most=MAX_RATIO)


def _write_jsonl(path: Path, rows: int) -> None:
    line = json.dumps({"tokens": list(range(1000, 1000 + TOKENS))}) + "\n"
    with path.open("w") as file:
        file.writelines([line] * rows)


def _write_megatron(path: Path, rows: int) -> None:
    np.ones(rows * TOKENS, "<i4").tofile(path.with_suffix(".bin"))
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, rows, rows + 1)
    counting = np.arange(rows + 1, dtype="<i8")
    tables = np.full(rows, TOKENS, "<i4"), counting[:-1] * 4 * TOKENS, counting
    path.write_bytes(header + b"".join(table.tobytes() for table in tables))


WRITERS: dict[str, Callable[[Path, int], object]] = {
    "jsonl": _write_jsonl,
    "parquet": write_file,
    "idx": _write_megatron,
}


async def _peak_mb(_: None, path: Path, rows: int) -> float:
    """Index, feed and consume the file, and return the peak memory, mapped pages included."""
    async with (
        tqasync.open(capacity=CAPACITY) as tq,
        tq.feed("p", path, tasks=["train"]),
        tq.stream("p", task="train", fields=["tokens"], batch_size=64) as stream,
    ):
        if sum([len(meta) async for _, meta in stream]) != rows:
            raise AssertionError(f"{path} did not give its {rows:,} rows")
    return high_water_mb()


def peaks(folder: Path, rows: int) -> Iterator[Finding]:
    for suffix, write in WRITERS.items():
        baseline = None
        for count in (rows // 10, rows):
            write(path := folder / f"{count}.{suffix}", count)
            with Worker("reader", nullcontext) as reader:
                peak = reader.call(_peak_mb, path, count)
            what = f"peak memory, .{suffix}: {count:,} rows"
            yield (baseline := of_runs(what, "MB", [peak], baseline, at_most=1.1))
