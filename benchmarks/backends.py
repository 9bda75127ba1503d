"""Measure the Redis and file backends on `dense`, beside their stores used bare.

The runs are interleaved, after a warm-up. `python -m benchmarks.run` compares the backends
with TransferQueue.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from benchmarks.findings import Finding, report, rounded
from benchmarks.pair import Pair, Side, start_pair
from benchmarks.redis_server import redis_server
from benchmarks.systems.bare import bare_redis, plain_files
from benchmarks.systems.protocols import Connect
from benchmarks.systems.tqasync import Tqasync
from benchmarks.workloads.bulk import DENSE, ROWS, WIDTH

PAYLOAD = DENSE.dense * ROWS * WIDTH * 4
ONE_NINTH = {"at_least": 11, "at_most": 12}


@contextmanager
def _pairs(storage: str, bare: Connect) -> Iterator[tuple[Pair, Pair]]:
    with (
        Tqasync(storage).serve() as connect,
        start_pair("tqasync", connect) as ours,
        start_pair("the reference", bare) as reference,
    ):
        yield ours, reference


def on_redis(runs: int) -> Iterator[Finding]:
    with redis_server() as server, _pairs(server.url, partial(bare_redis, server.url)) as pairs:
        yield _speed("Redis, against bare redis-py", pairs, runs, target=60)
        sent = lambda: server.command("INFO", "stats")["total_net_output_bytes"]  # noqa: E731
        yield _one_field("Redis", pairs[0], sent)


def on_files(runs: int, parent: Path | None) -> Iterator[Finding]:
    with (
        TemporaryDirectory(dir=parent) as folder,
        _pairs(folder, partial(plain_files, Path(folder))) as pairs,
    ):
        yield _speed("files, against a plain write and read", pairs, runs, target=50)
        consumer = psutil.Process(pairs[0].consumer.pid)
        yield _one_field("files", pairs[0], lambda: consumer.io_counters().read_chars)


def _speed(what: str, pairs: tuple[Pair, Pair], runs: int, *, target: float) -> Finding:
    _, *rounds = zip(*(DENSE.measure(pair, 1 + runs) for pair in pairs), strict=True)
    ours, reference = map(median, zip(*rounds, strict=True))
    detail = f"{rounded(ours)} ms against {rounded(reference)} ms"
    return Finding(f"speed of {what}", 100 * reference / ours, "%", detail, at_least=target)


def _one_field(store: str, pair: Pair, bytes_moved: Callable[[], int]) -> Finding:
    with pair.partition("one-field") as partition:
        pair.producer.call(DENSE.put, partition, 0)
        before = bytes_moved()
        pair.consumer.call(_read_one_field, partition)
        moved = bytes_moved() - before
    what, detail = f"bytes read from {store} for one field of nine", f"{moved:,} of {PAYLOAD:,}"
    return Finding(what, 100 * moved / PAYLOAD, "%", detail, **ONE_NINTH)


async def _read_one_field(side: Side, partition: str) -> None:
    async with side.client.read(partition, ["dense_4"], ROWS) as batches:
        await anext(batches)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.backends", description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=9, metavar="N", help="runs after the warm-up (default: 9)"
    )
    parser.add_argument("--folder", type=Path, help="for the files (default: a temporary one)")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()
    if options.runs < 1:
        parser.error("--runs must be at least 1")
    if options.folder and not options.folder.is_dir():
        parser.error(f"--folder: there is no folder {options.folder}")

    findings = [*on_redis(options.runs), *on_files(options.runs, options.folder)]
    return report(findings, check=options.check)


if __name__ == "__main__":
    sys.exit(main())
