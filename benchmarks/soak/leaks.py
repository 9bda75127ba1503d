"""Samples what each process and arena takes up, and reports its growth."""

import csv
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import NamedTuple, TypeAlias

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


# Over the second half of the run, by when every cache is full. An arena's line is a sawtooth, since
# it is reclaimed in steps.
ALLOWED_LATE_MEMORY, ALLOWED_LATE_ARENA = 1, 8  # MB

# The last quarter's CPU time over the second's, which shows work that grows with the run's age. A
# busy machine slows every process alike, so the ratio is taken relative to the median one.
ALLOWED_CPU_RATIO = 1.5

_Line: TypeAlias = list[tuple[float, float]]
"""Samples of one figure, each with the fraction of the run that had passed."""


class Monitor:
    """Samples processes and arenas between `started` and `until`. Both are given by process id."""

    def __init__(
        self, pids: Mapping[str, int], arenas: Mapping[str, int], started: float, until: float
    ) -> None:
        self._pids, self._arenas = pids, arenas
        self._started, self._seconds = started, until - started
        self._lines: dict[str, dict[str, _Line]] = defaultdict(lambda: defaultdict(list))

    def run(self, stop: Event) -> None:
        """Sample the arenas, and the processes and their children, until the time is up."""
        while not stop.wait(max(0.5, self._seconds / SAMPLES)):
            if (progress := (time.monotonic() - self._started) / self._seconds) >= 1:
                return
            for name, pid in self._arenas.items():
                self._lines[name]["resident"].append((progress, _arena_megabytes(pid)))
            for name, pid in self._pids.items():
                with suppress(
                    psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError, KeyError
                ):
                    parent = psutil.Process(pid)
                    self._sample(name, parent, progress)
                    for child in parent.children():
                        self._sample(f"{name}'s child {child.pid}", child, progress)

    def _sample(self, name: str, process: psutil.Process, progress: float) -> None:
        figures = _usage(process.pid)._asdict() | {"cpu": sum(process.cpu_times()[:2])}
        for figure, value in figures.items():
            self._lines[name][figure].append((progress, value))

    def save(self, file: Path) -> None:
        with file.open("w", newline="") as opened:
            writer = csv.writer(opened)
            writer.writerow(["of", "figure", "seconds", "value"])
            for name, lines in self._lines.items():
                for figure, line in lines.items():
                    writer.writerows(
                        (name, figure, at * self._seconds, value) for at, value in line
                    )

    def findings(self, most_resident: int) -> Iterator[Finding]:
        """Judge every line. An arena may never have more than `most_resident` bytes."""
        cpu = {}
        for name, lines in self._lines.items():
            line = next(iter(lines.values()))
            fewest = min(len(_between(line, n / 8, (n + 1) / 8)) for n in range(2, 8))
            if fewest < 3:
                yield Finding(f"{name}: samples in an eighth of the run", fewest, "", at_least=3)
            elif name in self._arenas:
                peak = max(value for _, value in line)
                yield Finding(f"{name}: most resident", peak, "MB", at_most=most_resident / 1e6)
                yield _late_growth(f"{name}: growth", line, ALLOWED_LATE_ARENA)
            else:
                for figure, unit, allowed in zip(Usage._fields, UNITS, ALLOWED, strict=True):
                    what = f"{name}: growth of {figure.replace('_', ' ')}"
                    yield _growth(what, lines[figure], (0.25, 0.5), (0.75, 1), unit, allowed)
                yield _late_growth(
                    f"{name}: growth of memory", lines["memory"], ALLOWED_LATE_MEMORY
                )
                cpu[name] = lines["cpu"]
        yield from _cpu_ratios(cpu)
        spent = sum(line[-1][1] - line[0][1] for line in cpu.values())
        yield Finding("the whole load", 100 * spent / self._seconds, "% of a core")


def _between(line: _Line, start: float, stop: float) -> list[float]:
    return [value for at, value in line if start <= at < stop]


def _growth(
    what: str,
    line: _Line,
    early: tuple[float, float],
    late: tuple[float, float],
    unit: str,
    allowed: float,
) -> Finding:
    # Work in progress raises the peaks for a moment. Only a leak also raises the troughs.
    old, new = (np.quantile(_between(line, *part), 0.25, method="lower") for part in (early, late))
    detail = f"from {old:,.{bool(unit):d}f} to {new:,.{bool(unit):d}f}"
    return Finding(what, round(new - old, 2), unit, detail, at_most=allowed)


def _late_growth(what: str, line: _Line, allowed: float) -> Finding:
    """The growth in MB from the first eighth of the run's second half to the last."""
    return _growth(f"{what} in the second half", line, (0.5, 0.625), (0.875, 1), "MB", allowed)


def _cpu_ratios(cpu: Mapping[str, _Line]) -> Iterator[Finding]:
    ratios = {}
    for name, line in cpu.items():
        early, late = (np.ptp(_between(line, *part)) for part in ((0.25, 0.5), (0.75, 1)))
        if early >= 0.5:  # seconds, below which the kernel's count is too coarse
            ratios[name] = late / early
    for name, ratio in ratios.items():
        relative = ratio / statistics.median(ratios.values())
        yield Finding(f"{name}: growth of CPU time", relative, "x", at_most=ALLOWED_CPU_RATIO)


def _arena_megabytes(pid: int) -> float:
    """The resident size of the one arena that this process has open."""
    for file in Path("/proc", str(pid), "fd").iterdir():
        with suppress(FileNotFoundError):  # a socket that has just closed
            if "memfd:tqasync" in os.readlink(file):
                return file.stat().st_blocks * 512 / 1e6
    raise LookupError(f"process {pid} has no arena")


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
