"""Measure what tqasync costs in memory, idle CPU and start-up time, against its targets."""

import argparse
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

import numpy as np
import psutil
import torch
from tensordict import TensorDict

from benchmarks.checksum import digests, verify
from benchmarks.controller import Controller, serve
from benchmarks.findings import Finding, report
from benchmarks.pair import Pair, Side, start_pair
from benchmarks.systems.tqasync import connect
from benchmarks.worker import gather
from benchmarks.workloads import backlog

MB = 1_000_000

STARTS = 5
WARM_UP_S = 1
IDLE_S = 5

BATCHES = 2000
BATCH_SHAPE = (16, 15_625)  # 1 MB of float32
FIELDS = ("values",)


def start_up() -> Iterator[Finding]:
    """Time the controller's launch, interpreter included, against `import tensordict` alone."""
    ready, imported = [], []
    for _ in range(STARTS):
        with serve() as controller:
            ready.append(controller.seconds_to_ready)
        imported.append(_seconds_to_import("tensordict"))
    detail = f"a third of the {median(imported):.2f} s of `import tensordict`"
    yield Finding("serve: time to ready", median(ready), "s", detail, at_most=median(imported) / 3)


def idle() -> Iterator[Finding]:
    with serve() as controller:
        time.sleep(WARM_UP_S)
        before = _cpu_seconds(controller.pid)
        time.sleep(IDLE_S)
        cpu_percent = (_cpu_seconds(controller.pid) - before) / IDLE_S * 100
        yield Finding(
            "idle serve: resident memory", _resident(controller.pid) / MB, "MB", at_most=100
        )
    # The kernel counts in ticks of 10 ms, so a single one misses this limit.
    yield Finding("idle serve: CPU", cpu_percent, "%", f"over {IDLE_S} s", at_most=0.1)


def steady_stream() -> Iterator[Finding]:
    """Peak memory in the last quarter of a long stream, less the peak in its first quarter."""
    # Arena pages count as resident once touched. A small arena is all touched early on.
    with _deployment("--capacity", "32MB") as (controller, pair), pair.partition("steady") as name:
        pids = {
            "producer": pair.producer.pid,
            "controller": controller.pid,
            "consumer": pair.consumer.pid,
        }
        sent, (received, resident) = gather(
            pair.producer.start(_produce, name),
            pair.consumer.start(_consume, name, list(pids.values())),
        )
    verify([sent], [received])
    quarter = len(resident) // 4
    for process, samples in zip(pids, resident.T / MB, strict=True):
        early, late = samples[:quarter].max(), samples[-quarter:].max()
        what = f"{process}: growth over {BATCHES:,} batches of 1 MB"
        yield Finding(what, late - early, "MB", f"from {early:,.1f} to {late:,.1f} MB", at_most=4)


def waiting_rows() -> Iterator[Finding]:
    """The controller's memory for a waiting row. A consumer is attached, so its sampler counts."""
    with _deployment() as (controller, pair), pair.partition("waiting") as name:
        empty = _resident(controller.pid)
        pair.producer.call(backlog.fill, name, backlog.WAITING)
        full = pair.consumer.call(_resident_while_attached, name, controller.pid)
    per_row = (full - empty) / backlog.WAITING
    detail = f"with {backlog.WAITING:,} waiting"
    yield Finding("controller: memory for a waiting row", per_row, "bytes", detail, at_most=200)


@contextmanager
def _deployment(*flags: str) -> Iterator[tuple[Controller, Pair]]:
    with (
        serve(*flags) as controller,
        start_pair("tqasync", partial(connect, controller.address)) as pair,
    ):
        yield controller, pair


async def _produce(side: Side, partition: str) -> int:
    # One running sum stands for all the digests, because a list of them would itself grow.
    checksum = 0
    for _ in range(BATCHES):
        rows = TensorDict({"values": torch.rand(BATCH_SHAPE)}, batch_size=BATCH_SHAPE[:1])
        checksum += sum(digests(rows, FIELDS))
        await side.client.put(partition, rows)
    return checksum


async def _consume(side: Side, partition: str, pids: list[int]) -> tuple[int, np.ndarray]:
    checksum = 0
    resident = np.zeros((BATCHES, len(pids)))
    async with side.client.read(partition, FIELDS, BATCH_SHAPE[0]) as batches:
        for index in range(BATCHES):
            checksum += sum(digests(await anext(batches), FIELDS))
            resident[index] = [_resident(pid) for pid in pids]
    return checksum, resident


async def _resident_while_attached(side: Side, partition: str, pid: int) -> int:
    async with side.client.read(partition, backlog.FIELDS, backlog.BATCH_SIZE) as batches:
        await anext(batches)
        return _resident(pid)


def _resident(pid: int) -> int:
    return psutil.Process(pid).memory_info().rss


def _cpu_seconds(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


def _seconds_to_import(module: str) -> float:
    script = f"from time import perf_counter as now; t = now(); import {module}; print(now() - t)"
    return float(subprocess.check_output([sys.executable, "-c", script], timeout=120))


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_args()

    findings = [*start_up(), *idle(), *steady_stream(), *waiting_rows()]
    return report(findings, check=options.check)


if __name__ == "__main__":
    sys.exit(main())
