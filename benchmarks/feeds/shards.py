"""One Parquet file through an identity transform to two consumers, beside `streaming_split`.

Both systems are set up once, with their processes running. A run is one more pass, which reads and
decodes the whole file again. Every consumer sums every token that it gets.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, nullcontext
from functools import partial
from logging import ERROR
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.controller import serve
from benchmarks.feeds.timing import Consumed, Tally, interleaved, of_runs, timed
from benchmarks.findings import Finding
from benchmarks.offline_ray import keep_ray_offline
from benchmarks.worker import Worker, gather

TOKENS, BATCH_SIZE, CONSUMERS = 512, 64, 2
GROUP_ROWS = 10_000
READ_ROWS = 1024  # what a transform gets at a time; in Ray, that is a whole block

# The number of actors that read footers; Ray's default is 8.
RAY_SETTINGS = {"Ray Data": None, "Ray Data, one footer actor": "1"}


def write_file(path: Path, rows: int) -> int:
    """Write a Parquet file of random tokens, and return their sum."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, checksum = np.random.default_rng(0), 0
    schema = pa.schema({"tokens": pa.list_(pa.int32())})
    with pq.ParquetWriter(path, schema) as writer:
        for start in range(0, rows, GROUP_ROWS):
            tokens = rng.integers(50_000, size=min(GROUP_ROWS, rows - start) * TOKENS, dtype="i4")
            offsets = np.arange(0, len(tokens) + 1, TOKENS, dtype="i4")
            writer.write_table(pa.table([pa.ListArray.from_arrays(offsets, tokens)], schema))
            checksum += int(tokens.sum())
    return checksum


def identity(batch: Any) -> Any:
    return batch


def _count_arrow(batches: Any) -> Consumed:
    import pyarrow.compute as pc

    tally = Tally()
    for batch in batches:
        tally.add(batch.num_rows, np.asarray(pc.list_flatten(batch["tokens"])).sum())
    return tally.end()


async def _read_alone(_: None, path: Path) -> list[Consumed]:
    import pyarrow.parquet as pq

    return [_count_arrow(pq.ParquetFile(path).iter_batches(READ_ROWS, use_threads=False))]


@asynccontextmanager
async def _open_manager(address: str, path: Path) -> AsyncIterator[Any]:
    import tqasync

    options = tqasync.ExecutionOptions(transform=identity, batch_size=READ_ROWS)
    config = tqasync.DataConfig(execution_options=options)
    async with (
        tqasync.connect(address) as tq,
        tqasync.DatasetManager(tq, {"train": path}, config, CONSUMERS) as manager,
    ):
        yield manager


async def _shard(manager: Any, rank: int) -> Any:
    return await manager.get_dataset_shard("train", rank, batch_size=BATCH_SIZE)


async def _consume_shard(shard: Any) -> Consumed:
    tally = Tally()
    async for batch, meta in shard:
        tally.add(len(meta), batch["tokens"].values().numpy().sum())
    return tally.end()


class _RayConsumer:
    def consume(self, split: Any) -> Consumed:
        # Arrow is what Ray holds, and so the format that costs it least.
        return _count_arrow(split.iter_batches(batch_size=BATCH_SIZE, batch_format="pyarrow"))


@asynccontextmanager
async def _open_ray(home: Path, path: Path, footer_actors: str | None) -> AsyncIterator[Any]:
    keep_ray_offline(home)
    if footer_actors:
        os.environ["RAY_DATA_PARQUET_FOOTER_NUM_ACTORS"] = footer_actors
    import ray

    quiet = {"logging_level": ERROR, "log_to_driver": False}
    with ray.init("local", num_cpus=8, include_dashboard=False, **quiet):
        ray.data.DataContext.get_current().enable_progress_bars = False
        dataset = ray.data.read_parquet(str(path)).map_batches(identity, batch_format="pyarrow")
        splits = dataset.streaming_split(CONSUMERS, equal=True)
        actors = [ray.remote(num_cpus=0)(_RayConsumer).remote() for _ in splits]
        yield list(zip(actors, splits, strict=True))


async def _consume_splits(consumers: list[Any]) -> list[Consumed]:
    return await asyncio.gather(*(actor.consume.remote(split) for actor, split in consumers))


async def _ready(_: object) -> None:
    pass


def measure(folder: Path, rows: int, runs: int, *, with_ray: bool = True) -> Iterator[Finding]:
    checksum = write_file(path := folder / "tokens.parquet", rows)
    with ExitStack() as stack:

        def start(name: str, resource: Any, *arguments: Any) -> Worker[Any]:
            worker = stack.enter_context(Worker(name, partial(resource, *arguments)))
            worker.call(_ready)  # one at a time, since Ray gives up on a slow start
            return worker

        owner = start("owner", _open_manager, stack.enter_context(serve()).address, path)
        ranks = [start(f"rank {n}", nullcontext, owner.call(_shard, n)) for n in range(CONSUMERS)]
        passes = {
            "tqasync": lambda: gather(*(rank.start(_consume_shard) for rank in ranks)),
            "pyarrow alone": partial(start("pyarrow", nullcontext).call, _read_alone, path),
        }
        for number, (name, actors) in enumerate(RAY_SETTINGS.items() if with_ray else ()):
            (home := folder / f"ray{number}").mkdir()
            driver = start(name, _open_ray, home, path, actors)
            passes[name] = partial(driver.call, _consume_splits)
        systems = {name: partial(timed, run, rows, checksum) for name, run in passes.items()}
        timings = interleaved(systems, runs)

    rates = {name: [timing.rate for timing in found] for name, found in timings.items()}
    waits = {name: [timing.first_ms for timing in found] for name, found in timings.items()}
    yield from _beside_ray("two shards of Parquet", "rows/s", rates, max, at_least=2)
    yield from _beside_ray("their first batches", "ms", waits, min, at_most=0.1)


def _beside_ray(
    what: str, unit: str, figures: dict[str, list[float]], best: Any, **target: float
) -> Iterator[Finding]:
    def found(name: str, baseline: Finding | None = None, **target: float) -> Finding:
        return of_runs(f"{what}: {name}", unit, figures[name], baseline, **target)

    peers = [found(name) for name in RAY_SETTINGS if name in figures]
    baseline = best(peers, key=lambda peer: peer.figure, default=None)
    yield from (*peers, found("tqasync", baseline, **target), found("pyarrow alone", baseline))
