"""Measure each sampler's cost for a step, with few rows waiting and with many.

The controller's state machine runs in this process without sockets, so it uses all the CPU time. A
step's cost covers accepting its rows, then forming, offering and freeing the step. With versions,
each step also raises the version, which makes as many rows stale as the step takes.
"""

import argparse
import sys
import time
from itertools import count, product
from statistics import fmean
from typing import Any

import numpy as np
from msgspec import msgpack
from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.findings import rounded
from tqasync import _plugins as plugins
from tqasync import _wire as wire
from tqasync._controller.machine import StateMachine
from tqasync._schema import Declaration, Field

SAMPLERS = ("fifo", "shuffle", "group", "priority")
FEW, MANY = 10_000, 1_000_000
LIMIT = 2

STEP_ROWS, GROUP_SIZE = 64, 8
FILL_ROWS = 10_000
ROUNDS, STEPS_PER_ROUND = 12, 50
STALENESS = 10_000  # more than the steps taken, so that the backlog stays fresh

SESSION, STREAM, PARTITION = "session", "stream", "rows"
TASK = (PARTITION, "train", 0)
FIELDS = {"x": Field("dense", "int64")}


class Backlog:
    """A controller with one consumer, and a given number of waiting rows."""

    def __init__(self, sampler: str, waiting: int, *, versioned: bool) -> None:
        self._sampler = sampler
        self._version = STALENESS if versioned else 0
        self._machine = StateMachine(
            capacity=1 << 40,
            find_sampler=lambda name: plugins.find_sampler(name, {}),
            grace=3,
            warn_after=30,
        )
        self._ids = count(1)
        self._rows = 0
        self._unacked: tuple[int, ...] = ()
        self._rng = np.random.default_rng(0)
        self._machine.connect(SESSION, "process")
        declaration = Declaration(tasks=(TASK[1],), max_staleness=STALENESS if versioned else None)
        self._call(wire.Declare, PARTITION, declaration)
        self._call(wire.SetVersion, PARTITION, self._version)
        for start in range(0, waiting, FILL_ROWS):
            self._call(wire.Write, *self._write(min(FILL_ROWS, waiting - start)))
        size = STEP_ROWS // GROUP_SIZE if sampler == "group" else STEP_ROWS
        # Replay keeps what it draws, so only eviction holds its backlog level.
        options = {"max_size": waiting} if sampler == "priority" else {}
        config = wire.TaskConfig(tuple(FIELDS), size, sampler=sampler, sampler_options=options)
        self._call(wire.Join, STREAM, TASK, config, wire.ConsumerParams())

    @property
    def ready(self) -> int:
        return self._call(wire.GetStatus).status.partitions[PARTITION].tasks[TASK[1]].ready

    def step(self) -> float:
        """Put a step's worth of rows, and take a step. Returns the seconds of CPU."""
        aging = self._write(STEP_ROWS, self._version - STALENESS) if self._version else None
        write = self._write(STEP_ROWS)
        started = time.thread_time()
        if aging:
            self._call(wire.Write, *aging)
            self._version += 1
            self._call(wire.SetVersion, PARTITION, self._version)
        self._call(wire.Write, *write)
        self._unacked = (self._call(wire.Next, TASK, STREAM, self._unacked).step,)
        return time.thread_time() - started

    def _write(self, rows: int, version: int | None = None) -> tuple[Any, ...]:
        first, self._rows = self._rows, self._rows + rows
        grouping = tags = None
        if self._sampler == "group":
            keys = [row // GROUP_SIZE for row in range(first, self._rows)]
            grouping = wire.FixedGroups(keys, GROUP_SIZE)
        if self._sampler == "priority":
            tags = [msgpack.encode({"priority": draw}) for draw in self._rng.random(rows).tolist()]
        cells = np.zeros((rows, 4), np.uint32)
        cells[:, wire.OFFSET], cells[:, wire.SIZE] = 8 * np.arange(rows), 1
        revision = self._call(wire.Describe, PARTITION).schema.revision
        header = wire.WriteHeader(
            PARTITION, rows, 8 * rows, revision, FIELDS, grouping=grouping, version=version
        )
        return header, [wire.StoredBlob(f"blob-{first}", 8 * rows, rows)], bytearray(cells), tags

    def _call(self, kind: type[wire.RpcRequest], *arguments: Any) -> Any:
        self._machine.handle(SESSION, kind(next(self._ids), *arguments))
        sent = self._machine.run_until_idle().messages
        [reply] = [message for _, message in sent if isinstance(message, wire.Reply)]
        if isinstance(reply, wire.Failed):
            raise reply.failure.error()
        return reply


def seconds_per_step(
    sampler: str, sizes: tuple[int, ...], *, versioned: bool = False
) -> list[float]:
    """The mean for each size of backlog, so that work which is put off for many steps counts too.

    The backlogs are interleaved, so that load affects all alike. The first round warms up.
    """
    backlogs = [Backlog(sampler, waiting, versioned=versioned) for waiting in sizes]
    rounds = [
        [fmean(backlog.step() for _ in range(STEPS_PER_ROUND)) for backlog in backlogs]
        for _ in range(1 + ROUNDS)
    ]
    for backlog, waiting in zip(backlogs, sizes, strict=True):
        if abs(backlog.ready - waiting) > 4 * STEP_ROWS:
            raise AssertionError(f"{sampler}: {backlog.ready:,} rows wait, and not {waiting:,}")
    return [fmean(seconds) for seconds in zip(*rounds[1:], strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.samplers", description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--rows", type=int, default=MANY, help="the larger backlog")
    options = parser.parse_args()

    titles = (f"{FEW:,} waiting", f"{options.rows:,} waiting", "ratio", "target")
    numbers = (Column(title, justify="right") for title in titles)
    table = Table(f"a step of {STEP_ROWS} rows", *numbers, "", box=box.MARKDOWN)
    missed = False
    for versioned, sampler in product((False, True), SAMPLERS):
        few, many = seconds_per_step(sampler, (FEW, options.rows), versioned=versioned)
        name = f"{sampler}, with versions" if versioned else sampler
        missed |= (slow := many > LIMIT * few)
        costs = (f"{rounded(seconds * 1e6)} µs" for seconds in (few, many))
        table.add_row(name, *costs, f"{many / few:.2f}", f"≤ {LIMIT}", "MISSED" if slow else "met")
    Console(width=140).print(table)
    return int(options.check and missed)


if __name__ == "__main__":
    sys.exit(main())
