"""Measure what staleness buys, and how close tqasync comes to a queue that costs nothing.

Rollouts and training steps are sleeps. The nth group to be admitted has the same durations in the
real run and in the event simulation. A second table shows how far each `on_stale` selects against
long rollouts.
"""

import argparse
import asyncio
import gc
import math
import multiprocessing
import random
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

import tqasync
from benchmarks import length_bias
from benchmarks.controller import serve

MEDIAN_S, SIGMA = 0.2, 1.0
GROUPS, GROUP_SIZE = 16, 8
TRAIN_S = 0.2
TOKENS = 512
STEPS = {0: 6, 1: 20, 4: 60}  # by staleness; each run takes about 20 s
LIMIT, BIAS_LIMIT = 0.05, 0.02

READY, GO = 1, 2  # versions of an empty partition, by which the two processes start together
TIMEOUT_S = 60


@dataclass(frozen=True)
class Run:
    steps: int
    seconds: float

    @property
    def rate(self) -> float:
        return self.steps / self.seconds

    @property
    def idle(self) -> float:
        return 1 - self.rate * TRAIN_S


def durations(seed: int) -> Iterator[list[float]]:
    """For each group, how long each of its rollouts takes."""
    rng = random.Random(seed)
    while True:
        yield [rng.lognormvariate(math.log(MEDIAN_S), SIGMA) for _ in range(GROUP_SIZE)]


def simulate(staleness: int, steps: int, groups: Iterator[list[float]]) -> Run:
    """Simulate admission and staleness with a queue that takes no time."""
    slots = (staleness + 1) * GROUPS
    admitted: list[tuple[float, int]] = []  # when a group is complete, and its version
    now = 0.0
    for version in range(steps):
        fresh = [group for group in admitted if group[1] >= version - staleness]
        admitted = fresh + [(now + max(next(groups)), version) for _ in range(slots - len(fresh))]
        admitted.sort()
        step, admitted = admitted[:GROUPS], admitted[GROUPS:]
        now = max(now, step[-1][0]) + TRAIN_S
    return Run(steps, now)


def measure(address: str, staleness: int, steps: int, groups: Iterator[list[float]]) -> Run:
    """Time a real run. Rollouts have their own process, so the trainer never waits behind a put."""
    partition = f"staleness-{staleness}"
    # Twice the admission slots, since a stale group runs on after it has given its slot back.
    workers = 2 * (staleness + 1) * GROUPS
    producer = multiprocessing.get_context("fork").Process(
        target=lambda: asyncio.run(produce(address, partition, workers, groups))
    )
    producer.start()
    try:
        return asyncio.run(train(address, partition, staleness, steps))
    finally:
        producer.kill()
        producer.join()


async def produce(
    address: str, partition: str, workers: int, groups: Iterator[list[float]]
) -> None:
    keys, ids = count(), torch.arange(TOKENS)

    async def roll_out(group: tqasync.Group, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await group.put({"ids": [ids]})

    async def keep_rolling_out() -> None:
        while True:
            async with tq.group(partition, next(keys)) as group, asyncio.TaskGroup() as rollouts:
                for seconds in next(groups):
                    rollouts.create_task(roll_out(group, seconds))

    async with tqasync.connect(address) as tq, asyncio.TaskGroup() as tasks:
        await tq.set_version(f"{partition}-start", READY)
        await tq.wait_version(f"{partition}-start", GO)
        for _ in range(workers):
            tasks.create_task(keep_rolling_out())


async def train(address: str, partition: str, staleness: int, steps: int) -> Run:
    async with tqasync.connect(address) as tq:
        await tq.declare(
            partition, tasks=["train"], max_staleness=staleness, groups_per_version=GROUPS
        )
        async with tq.stream(
            partition,
            task="train",
            fields=["ids"],
            sampler="group",
            batch_size=GROUPS,
            max_steps=steps,
            timeout=TIMEOUT_S,
        ) as stream:
            await tq.wait_version(f"{partition}-start", READY, timeout=TIMEOUT_S)
            started = time.perf_counter()
            await tq.set_version(f"{partition}-start", GO)
            async for _, meta in stream:
                if len(meta) != GROUPS * GROUP_SIZE or min(meta.versions) < meta.step - staleness:
                    raise AssertionError(f"{meta} is short, or holds a stale row")
                await asyncio.sleep(TRAIN_S)
                await tq.set_version(partition, meta.step + 1)
            return Run(steps, time.perf_counter() - started)


async def warm_up(address: str) -> None:
    """Make torch load its jagged tensors, so that no step pays for their first use."""
    async with tqasync.connect(address) as tq:
        await tq.get(await tq.put("warm-up", {"ids": [torch.arange(TOKENS)]}))


def new_table(*titles: str) -> Table:
    return Table(*(Column(title, justify="right") for title in titles), "", box=box.MARKDOWN)


def compare_rates(address: str, steps: int | None, seed: int) -> tuple[Table, bool]:
    """A table of the real and the simulated rates, and whether a target was missed."""
    table = new_table(
        "staleness", "steps", "steps/s", "simulated", "idle", "simulated", "gap", "target"
    )
    missed = False
    for staleness, default in STEPS.items():
        ideal = simulate(staleness, steps or default, durations(seed))
        real = measure(address, staleness, ideal.steps, durations(seed))
        gap = 1 - real.rate / ideal.rate
        missed |= (slow := abs(gap) > LIMIT)
        table.add_row(
            str(staleness),
            str(ideal.steps),
            *(f"{run.rate:.3f}" for run in (real, ideal)),
            *(f"{run.idle:.1%}" for run in (real, ideal)),
            f"{gap:.1%}",
            f"within {LIMIT:.0%}",
            "MISSED" if slow else "met",
        )
    return table, missed


def compare_lengths(address: str, steps: int | None, seed: int) -> tuple[Table, bool]:
    """A table of the mean lengths under each `on_stale`, and whether a target was missed."""
    table = new_table(
        "on_stale", "mean trained", "mean of all", "bias", "stale", "steps/s", "target"
    )
    missed = False
    for on_stale in ("drop", "retry", "wait"):
        run = asyncio.run(length_bias.measure(address, on_stale, steps or length_bias.STEPS, seed))
        verdict = []
        if on_stale == "wait":
            missed = abs(run.bias) > BIAS_LIMIT
            verdict = [f"within {BIAS_LIMIT:.0%}", "MISSED" if missed else "met"]
        table.add_row(
            on_stale,
            f"{run.trained:.0f}",
            f"{run.generated:.0f}",
            f"{run.bias:+.1%}",
            f"{run.stale_share:.1%}",
            f"{run.steps_per_second:.2f}",
            *verdict,
        )
    return table, missed


def main() -> int:
    parts = {"rates": compare_rates, "lengths": compare_lengths}
    parser = argparse.ArgumentParser("python -m benchmarks.staleness", description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--only", choices=parts, help="measure one table")
    parser.add_argument("--steps", type=int, help="in each run; by default from 6 to 60")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")
    torch.set_num_threads(1)

    any_missed = False
    with serve() as controller:
        asyncio.run(warm_up(controller.address))
        gc.freeze()  # a collection of all that torch has imported pauses a client for a whole step
        for name in [options.only] if options.only else parts:
            table, missed = parts[name](controller.address, options.steps, options.seed)
            Console(width=140).print(table)
            any_missed |= missed
    return int(options.check and any_missed)


if __name__ == "__main__":
    sys.exit(main())
