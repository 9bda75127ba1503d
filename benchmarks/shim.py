"""Measure the keyed calls through the shim beside TransferQueue itself, and print the ratios.

Each system has its own Ray cluster, a producer and a consumer process, and the default config.
The runs are interleaved, and a figure is the median of those after a warm-up.
"""

import argparse
import asyncio
import os
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from logging import ERROR
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import psutil
import torch
from tensordict import TensorDict

from benchmarks import tables
from benchmarks.checksum import digests, verify
from benchmarks.findings import rounded
from benchmarks.offline_ray import keep_ray_offline
from benchmarks.results import BASELINE, Result, missed
from benchmarks.worker import Worker
from benchmarks.workloads import bulk, samples
from benchmarks.workloads.protocols import Unit

SHIM = Path(__file__).parents[1] / "shim"
DENSE_FIELDS = [f"dense_{number}" for number in range(9)]
CONCURRENT = 64
LISTED = 100_000


@dataclass(frozen=True)
class Side:
    tq: Any
    cluster: str


@dataclass(frozen=True)
class Pair:
    producer: Worker[Side]
    consumer: Worker[Side]


@asynccontextmanager
async def _side(system: str, home: Path, cluster: str | None) -> AsyncIterator[Side]:
    keep_ray_offline(home)
    # The original lowers its default of 8 to this by itself, but pays for a warning on every call.
    os.environ["TQ_NUM_THREADS"] = str(min(8, psutil.cpu_count(logical=False) or 1))
    os.environ["TQASYNC_SHIM"] = "0" if system == BASELINE else "1"
    if system != BASELINE:
        sys.path.insert(0, str(SHIM))
    import ray
    import transfer_queue as tq  # type: ignore[import-untyped]

    if tq.init.__module__.startswith("tqasync") == (system == BASELINE):
        raise RuntimeError("install transferqueue==0.1.11 to compare it with the shim")
    local = {} if cluster else {"num_cpus": 8, "include_dashboard": False}
    with ray.init(cluster or "local", logging_level=ERROR, log_to_driver=False, **local) as joined:
        tq.init()
        yield Side(tq, joined.address_info["address"])
        (tq.get_client() if cluster else tq).close()


async def _cluster(side: Side) -> str:
    return side.cluster


def _keys(count: int) -> list[str]:
    return [f"prompt-{number // 8}_{number % 8}" for number in range(count)]


async def _take(side: Side, count: int, fields: list[str]) -> tuple[float, list[int]]:
    started = perf_counter()
    received = digests(side.tq.kv_batch_get(_keys(count), "train"), fields)
    seconds = perf_counter() - started
    side.tq.kv_clear(_keys(count), "train")
    return seconds, received


async def _put_dense(side: Side, rows: int, seed: int) -> tuple[float, list[int]]:
    generator = torch.Generator().manual_seed(seed)
    columns = {field: torch.rand(rows, bulk.WIDTH, generator=generator) for field in DENSE_FIELDS}
    batch, keys = TensorDict(columns, [rows]), _keys(rows)
    started = perf_counter()
    side.tq.kv_batch_put(keys, "train", batch)
    return perf_counter() - started, digests(batch, DENSE_FIELDS)


def dense(pair: Pair, run: int, scale: float) -> float:
    """`kv_batch_put` of the `dense` rows, and `kv_batch_get` with a hash of every byte."""
    rows = round(bulk.ROWS * scale)
    put_seconds, sent = pair.producer.call(_put_dense, rows, run)
    get_seconds, received = pair.consumer.call(_take, rows, DENSE_FIELDS)
    verify(sent, received)
    return put_seconds + get_seconds


async def _put_concurrently(side: Side, seed: int) -> tuple[float, list[int]]:
    made = samples.samples(CONCURRENT, seed)
    rows = [{field: column[0] for field, column in row.items()} for row in made.values()]
    pairs, put = list(zip(_keys(CONCURRENT), rows, strict=True)), side.tq.async_kv_put
    started = perf_counter()
    await asyncio.gather(*[put(key, "train", row, {"step": seed}) for key, row in pairs])
    return perf_counter() - started, list(made)


def put64(pair: Pair, run: int, scale: float) -> float:
    """64 concurrent `async_kv_put`s, each of a rollout's row and a tag."""
    seconds, sent = pair.producer.call(_put_concurrently, run)
    verify(sent, pair.consumer.call(_take, CONCURRENT, list(samples.FIELDS))[1])
    return seconds


def _tags(count: int) -> list[dict[str, Any]]:
    return [
        {"status": "finished", "step": row // 512, "seq_len": row % 999} for row in range(count)
    ]


async def _put_tags(side: Side, count: int) -> None:
    side.tq.kv_batch_put(_keys(count), "listed", tags=_tags(count))


async def _list(side: Side, count: int) -> float:
    started = perf_counter()
    listed = side.tq.kv_list("listed")
    seconds = perf_counter() - started
    if listed != {"listed": dict(zip(_keys(count), _tags(count), strict=True))}:
        raise RuntimeError("kv_list gave other keys or tags than were put")
    return seconds


def listing(pair: Pair, run: int, scale: float) -> float:
    """`kv_list` of 100,000 keys with three tags each."""
    if not run:
        pair.producer.call(_put_tags, round(LISTED * scale))
    return pair.consumer.call(_list, round(LISTED * scale))


# The listed keys stay, so that workload comes last.
WORKLOADS: dict[str, Callable[[Pair, int, float], float]] = {
    "kv_dense": dense,
    "kv_put64": put64,
    "kv_list": listing,
}


def start_pair(stack: ExitStack, system: str) -> Pair:
    print(f"starting {system}", file=sys.stderr)
    side = partial(_side, system, Path(stack.enter_context(TemporaryDirectory())))
    producer = stack.enter_context(Worker(f"{system} producer", partial(side, None)))
    joining = partial(side, producer.call(_cluster))
    return Pair(producer, stack.enter_context(Worker(f"{system} consumer", joining)))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.shim", description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--runs", type=int, default=9, help="after the warm-up (default: 9)")
    parser.add_argument("--scale", type=float, default=1, help="of the dense and listed rows")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()
    results = []
    with ExitStack() as stack:
        pairs = {system: start_pair(stack, system) for system in (BASELINE, "shim")}
        for name in filter(options.workloads.__contains__, WORKLOADS):
            figures: dict[str, list[float]] = {system: [] for system in pairs}
            for run in range(1 + options.runs):
                for system, pair in pairs.items():
                    figure = 1000 * WORKLOADS[name](pair, run, options.scale)
                    print(f"{name} {run}: {system} {rounded(figure)} ms", file=sys.stderr)
                    figures[system] += [figure] if run else []
            for system, runs in figures.items():
                results.append(Result(name, system, Unit.MILLISECONDS, runs))
    print(tables.figures(results), tables.ratios(results), sep="\n", end="")
    return int(options.check and missed(results))


if __name__ == "__main__":
    sys.exit(main())
