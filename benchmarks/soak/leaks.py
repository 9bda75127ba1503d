"""Samples each process's memory, mappings, descriptors and threads, and reports their growth."""

import os
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.findings import Finding

SAMPLES = 400


class Usage(NamedTuple):
    memory: float
    shared_memory: float
    mappings: int
    descriptors: int
    threads: int


UNITS = ("MB", "MB", "", "", "")

# These leave room for pools, of threads and of sockets, that reach their full size late. A page of
# the arena counts from its first touch, which may wait for the longest stall.
ALLOWED = Usage(memory=4, shared_memory=32, mappings=32, descriptors=3, threads=3)


class Monitor:
    """Collects `Usage` samples of the named processes between `started` and `until`."""

    def __init__(self, pids: Mapping[str, int], started: float, until: float) -> None:
        self._pids, self._started, self._seconds = pids, started, until - started
        self._series: dict[str, list[tuple[float, Usage]]] = defaultdict(list)
        self._cpu: dict[int, tuple[float, float]] = {}

    def run(self, stop: Event) -> None:
        """Sample these processes and their children, until the time is up."""
        while not stop.wait(max(0.5, self._seconds / SAMPLES)):
            if (progress := (time.monotonic() - self._started) / self._seconds) >= 1:
                return
            for name, pid in self._pids.items():
                with suppress(
                    psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, KeyError
                ):
                    parent = psutil.Process(pid)
                    self._sample(name, parent, progress)
                    for child in parent.children():
                        self._sample(f"{name}'s child {child.pid}", child, progress)

    def findings(self) -> Iterator[Finding]:
        """Compare the last quarter of the run with the second, since the first fills caches."""
        for name, series in self._series.items():
            early = [usage for at, usage in series if 0.25 <= at < 0.5]
            late = [usage for at, usage in series if at >= 0.75]
            fewest = min(len(early), len(late))
            if fewest < 3:
                yield Finding(f"{name}: samples in a quarter of the run", fewest, "", at_least=3)
                continue
            # Work in progress raises the peaks for a moment. Only a leak also raises the troughs.
            before = np.quantile(early, 0.25, axis=0, method="lower")
            after = np.quantile(late, 0.25, axis=0, method="lower")
            for field, unit, old, new, allowed in zip(
                Usage._fields, UNITS, before, after, ALLOWED, strict=True
            ):
                what = f"{name}: growth of {field.replace('_', ' ')}"
                detail = f"from {old:,.{bool(unit):d}f} to {new:,.{bool(unit):d}f}"
                yield Finding(what, round(new - old, 2), unit, detail, at_most=allowed)
        spent = sum(last - first for first, last in self._cpu.values())
        yield Finding("the whole load", 100 * spent / self._seconds, "% of a core")

    def _sample(self, name: str, process: psutil.Process, progress: float) -> None:
        self._series[name].append((progress, _usage(process.pid)))
        cpu = sum(process.cpu_times()[:2])
        self._cpu[process.pid] = self._cpu.get(process.pid, (cpu,))[0], cpu


def _usage(pid: int) -> Usage:
    folder = Path("/proc", str(pid))
    status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())

    def megabytes(*keys: str) -> float:
        return sum(int(status[key].split()[0]) for key in keys) * 1024 / 1e6

    return Usage(
        memory=megabytes("RssAnon", "VmSwap"),
        shared_memory=megabytes("RssShmem"),
        # NumPy's requests for huge pages cut the one heap into many pieces, which hold nothing new.
        mappings=sum(b"[heap]" not in line for line in (folder / "maps").read_bytes().splitlines()),
        descriptors=len(os.listdir(folder / "fd")),
        threads=int(status["Threads"]),
    )
