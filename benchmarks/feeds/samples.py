"""Samples of 1 MB from a map-style dataset, by two worker processes, beside a plain DataLoader.

Both keep their workers between passes, and the consumer reads every byte.
"""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

import tqasync
from benchmarks.feeds.timing import Consumed, Tally, interleaved, of_runs, timed
from benchmarks.findings import Finding
from benchmarks.worker import Worker

WORDS, BATCH_SIZE, WORKERS = 125_000, 8, 2


class Samples(Dataset[dict[str, torch.Tensor]]):
    def __init__(self, rows: int) -> None:
        self._rows = rows

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, n: int) -> dict[str, torch.Tensor]:
        return {"x": torch.full((WORDS,), n, dtype=torch.int64)}


@asynccontextmanager
async def _open_loader(rows: int) -> AsyncIterator[Any]:
    yield DataLoader(
        Samples(rows),
        BATCH_SIZE,
        num_workers=WORKERS,
        persistent_workers=True,
        multiprocessing_context="fork",
    )


async def _consume_loader(loader: Any) -> list[Consumed]:
    tally = Tally()
    for batch in loader:
        tally.add(len(batch["x"]), batch["x"].numpy().sum())
    return [tally.end()]


@asynccontextmanager
async def _open_shard(rows: int) -> AsyncIterator[Any]:
    workers = tqasync.Processes(WORKERS, devices="cpu")
    options = tqasync.ExecutionOptions(workers, batch_size=BATCH_SIZE)
    config = tqasync.DataConfig(execution_options=options)
    async with (
        tqasync.open() as tq,
        tqasync.DatasetManager(tq, {"train": Samples(rows)}, config) as manager,
    ):
        yield await manager.get_dataset_shard("train", 0)


async def _consume_shard(shard: Any) -> list[Consumed]:
    tally = Tally()
    async for batch, meta in shard:
        tally.add(len(meta), batch["x"].values().numpy().sum())
    return [tally.end()]


def measure(rows: int, runs: int) -> Iterator[Finding]:
    checksum = WORDS * sum(range(rows))
    with (
        Worker("DataLoader", partial(_open_loader, rows)) as loader,
        Worker("tqasync", partial(_open_shard, rows)) as shard,
    ):
        passes = {
            "DataLoader": partial(loader.call, _consume_loader),
            "tqasync": partial(shard.call, _consume_shard),
        }
        systems = {name: partial(timed, run, rows, checksum) for name, run in passes.items()}
        timings = interleaved(systems, runs)
    rates = {name: [timing.rate for timing in found] for name, found in timings.items()}
    what = "samples of 1 MB"
    yield (baseline := of_runs(f"{what}: DataLoader", "rows/s", rates["DataLoader"]))
    yield of_runs(f"{what}: tqasync", "rows/s", rates["tqasync"], baseline, at_least=1.25)
