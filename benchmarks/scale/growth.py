"""Runs a case at a tenth of its size and at full size, and compares the cost of each operation."""

import gc
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from statistics import median

import psutil

import tqasync
from benchmarks.controller import Controller, serve
from benchmarks.findings import Finding, rounded

MAX_GROWTH = 1.5
SMALL_ROUNDS = 3

CONTROLLER = "controller's CPU"
WALL = "time"


class Meter:
    """The costs of a case at one size, by what was done and by their unit."""

    def __init__(self) -> None:
        self.costs: defaultdict[tuple[str, str], list[float]] = defaultdict(list)
        self.collecting: defaultdict[str, list[float]] = defaultdict(list)
        """The share of a time that the clients' process spent in Python's garbage collector."""

    def note(self, what: str, cost: float, unit: str) -> None:
        self.costs[what, unit].append(cost)

    @contextmanager
    def measure(self, controller: Controller, what: str, count: float) -> Iterator[None]:
        """Record the block's CPU and elapsed time, for each of its `count` operations.

        The elapsed time includes the simulated clients', which all share one process.
        """
        cpu, wall = _cpu_seconds(controller.pid), time.perf_counter()
        with _collections() as pauses:
            yield
        self.collecting[f"{what}, {WALL}"].append(sum(pauses) / (time.perf_counter() - wall))
        self.note(f"{what}, {CONTROLLER}", 1e6 * (_cpu_seconds(controller.pid) - cpu) / count, "µs")
        self.note(f"{what}, {WALL}", 1e6 * (time.perf_counter() - wall) / count, "µs")


Case = Callable[[Meter, int, int], Awaitable[None]]
"""Takes a size and a number of rounds, so that the smaller size lasts long enough to be timed."""


async def compare(case: Case, size: float, noun: str, runs: int) -> list[Finding]:
    """Run the case at both sizes, interleaved so that load affects both alike."""
    full = max(round(size), 10)
    tenth, small, large = round(full / 10), Meter(), Meter()
    # One collection over torch's modules outlasts some phases, and would land in any one of them.
    gc.freeze()
    for _ in range(runs):
        await case(small, tenth, SMALL_ROUNDS)
        await case(large, full, 1)
    gc.unfreeze()
    findings = []
    for (what, unit), costs in large.costs.items():
        before, after = median(small.costs[what, unit]), median(costs)
        detail = f"{rounded(after)} {unit}; {rounded(before)} {unit} with {tenth:,}"
        if shares := large.collecting.get(what):
            detail += f"; clients' GC {median(shares):.0%} and {median(small.collecting[what]):.0%}"
        label = f"{full:,} {noun}: {what}"
        findings.append(Finding(label, after / before, "x", detail, at_most=MAX_GROWTH))
    return findings


@asynccontextmanager
async def served(*flags: str) -> AsyncIterator[tuple[Controller, tqasync.Queue]]:
    with serve(*flags) as controller:
        async with tqasync.connect(controller.address) as queue:
            yield controller, queue


def private_bytes(controller: Controller) -> int:
    """The controller's resident memory without the arena, which holds the payloads."""
    memory = psutil.Process(controller.pid).memory_info()
    return memory.rss - memory.shared


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.200}, and found {found!r:.200}")


@contextmanager
def _collections() -> Iterator[list[float]]:
    """Yield a list whose sum is the time spent in garbage collection during the block."""
    times: list[float] = []

    def note(phase: str, _: object) -> None:
        times.append(time.perf_counter() * (1 if phase == "stop" else -1))

    gc.callbacks.append(note)
    try:
        yield times
    finally:
        gc.callbacks.remove(note)


def _cpu_seconds(pid: int) -> float:
    """Read the process's CPU clock on Linux, since `/proc` counts in ticks of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)
