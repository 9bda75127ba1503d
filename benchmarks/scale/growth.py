"""Runs a case at a tenth of its size and whole, and compares what a unit of its work costs."""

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

MOST_GROWTH = 1.5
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
    def over(self, controller: Controller, what: str, units: float) -> Iterator[None]:
        """The time is that of the simulated clients too, which all share one process."""
        cpu, wall = _cpu_seconds(controller.pid), time.perf_counter()
        with _collections() as pauses:
            yield
        self.collecting[f"{what}, {WALL}"].append(sum(pauses) / (time.perf_counter() - wall))
        self.note(f"{what}, {CONTROLLER}", 1e6 * (_cpu_seconds(controller.pid) - cpu) / units, "µs")
        self.note(f"{what}, {WALL}", 1e6 * (time.perf_counter() - wall) / units, "µs")


Case = Callable[[Meter, int, int], Awaitable[None]]
"""Takes a size and a number of rounds, so that the smaller size lasts long enough to be timed."""


async def compare(case: Case, size: float, noun: str, runs: int) -> list[Finding]:
    """The sizes take turns, and so share the machine's slow spells."""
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
        findings.append(Finding(label, after / before, "x", detail, at_most=MOST_GROWTH))
    return findings


@asynccontextmanager
async def served(*flags: str) -> AsyncIterator[tuple[Controller, tqasync.Queue]]:
    with serve(*flags) as controller:
        async with tqasync.connect(controller.address) as queue:
            yield controller, queue


def private_bytes(controller: Controller) -> int:
    """Without the arena, which holds the payloads."""
    memory = psutil.Process(controller.pid).memory_info()
    return memory.rss - memory.shared


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"{what}: expected {wanted!r:.200}, and found {found!r:.200}")


@contextmanager
def _collections() -> Iterator[list[float]]:
    """Gives the times at which each ended, less those at which it began."""
    times: list[float] = []

    def note(phase: str, _: object) -> None:
        times.append(time.perf_counter() * (1 if phase == "stop" else -1))

    gc.callbacks.append(note)
    try:
        yield times
    finally:
        gc.callbacks.remove(note)


def _cpu_seconds(pid: int) -> float:
    """From Linux's clock of that process, since `/proc` counts in ticks of 10 ms."""
    return time.clock_gettime(~pid << 3 | 2)
