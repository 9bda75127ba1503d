"""Measure what the journal costs, how soon a controller restarts, and a checkpoint's speed.

In each comparison the two sides' runs are interleaved, after a warm-up.
"""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import tqasync
from benchmarks.controller import serve
from benchmarks.findings import Finding, report, rounded
from benchmarks.pair import start_pair
from benchmarks.systems.tqasync import connect
from benchmarks.workloads import WORKLOADS
from benchmarks.workloads.bulk import ROWS, WIDTH

MILLION = 1_000_000


def interleaved_medians(runs: int, *sides: Callable[[], float]) -> list[float]:
    """Call the sides in rotation, and return each one's median. The first round warms up."""
    _, *rounds = ([side() for side in sides] for _ in range(1 + runs))
    return list(map(median, zip(*rounds, strict=True)))


def journal(folder: Path, runs: int) -> Iterator[Finding]:
    for backend, storage in (("files", str(folder / "blobs")), ("memory", "memory://")):
        with (
            serve("--storage", storage, "--state-dir", str(folder / backend)) as journaled,
            serve("--storage", storage) as plain,
            start_pair("with a journal", partial(connect, journaled.address)) as ours,
            start_pair("without one", partial(connect, plain.address)) as reference,
        ):
            rates = (WORKLOADS["rollout64"].measure(pair, 1 + runs) for pair in (ours, reference))
            rate, baseline = interleaved_medians(runs, *(side.__next__ for side in rates))
        detail = f"{rounded(rate)} rows/s against {rounded(baseline)}"
        what = f"rollout64 with a journal, on {backend}"
        yield Finding(what, 100 * rate / baseline, "%", detail, at_least=70)


def restart(folder: Path, runs: int) -> Finding:
    """Time a restart with a million rows of one field and one task, against an empty start."""
    full = ["--state-dir", str(folder / "full"), "--storage", str(folder / "rows")]
    with serve(*full) as controller, tqasync.sync.connect(controller.address) as tq:
        for _ in range(MILLION // 1000):
            tq.put("p", {"x": np.arange(1000)})
        with tq.stream("p", task="t", fields=["x"], batch_size=64) as batches:
            next(batches)

    def start(flags: list[str], rows: int) -> float:
        with serve(*flags) as controller:
            with tqasync.sync.connect(controller.address) as tq:
                assert sum(partition.rows for partition in tq.status().partitions.values()) == rows
            os.kill(controller.pid, signal.SIGKILL)
            return controller.seconds_to_ready

    empty = ["--state-dir", str(folder / "empty"), "--storage", str(folder / "none")]
    slow, quick = interleaved_medians(runs, partial(start, full, MILLION), partial(start, empty, 0))
    what, detail = "time to restart with 1,000,000 rows", f"{slow:.2f} s against {quick:.2f} s"
    return Finding(what, 100 * slow / quick, "%", detail, at_most=200)


def checkpoint(folder: Path, runs: int) -> Finding:
    """Time a checkpoint of `dense` in memory, against a synced copy of a file in the page cache."""
    source, copy = folder / "source" / "queue.tqasync", folder / "copy"

    def save() -> float:
        shutil.rmtree(folder / "saved", ignore_errors=True)
        started = perf_counter()
        tq.checkpoint(folder / "saved")
        return perf_counter() - started

    def copy_file() -> float:
        copy.unlink(missing_ok=True)
        started = perf_counter()
        shutil.copyfile(source, copy)
        with copy.open("rb") as file:
            os.fsync(file.fileno())
        return perf_counter() - started

    with serve() as controller, tqasync.sync.connect(controller.address) as tq:
        random = np.random.default_rng(0).random
        tq.put("p", {f"dense_{index}": random((ROWS, WIDTH), np.float32) for index in range(9)})
        tq.checkpoint(source.parent)
        ours, reference = interleaved_medians(runs, save, copy_file)
    what = "speed of a checkpoint, against a file copy"
    detail = f"{rounded(1000 * ours)} ms against {rounded(1000 * reference)} ms"
    return Finding(what, 100 * reference / ours, "%", detail, at_least=60)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.durability", description=__doc__)
    parser.add_argument(
        "--runs", type=int, default=9, metavar="N", help="runs after the warm-up (default: 9)"
    )
    parser.add_argument("--folder", type=Path, help="for the files (default: a temporary one)")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()
    with TemporaryDirectory(dir=options.folder) as name:
        folder, runs = Path(name), max(options.runs, 1)
        findings = [*journal(folder, runs), restart(folder, runs), checkpoint(folder, runs)]
    return report(findings, check=options.check)


if __name__ == "__main__":
    sys.exit(main())
