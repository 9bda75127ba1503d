"""Measure what staleness buys, and how close tqasync comes to a queue that costs nothing.

Rollouts and training steps are sleeps. The nth group to be admitted has the same durations in the
real run and in the event simulation.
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
from benchmarks.controller import serve

MEDIAN_S, SIGMA = 0.2, 1.0
GROUPS, GROUP_SIZE = 16, 8
TRAIN_S = 0.2
TOKENS = 512
STEPS = {0: 6, 1: 20, 4: 60}  # by staleness; each run takes about 20 s
LIMIT = 0.05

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


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.staleness", description=__doc__)
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--steps", type=int, help="at each staleness; by default 6, 20 and 60")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1")
    torch.set_num_threads(1)

    titles = ("staleness", "steps", "steps/s", "simulated", "idle", "simulated", "gap", "target")
    table = Table(*(Column(title, justify="right") for title in titles), "", box=box.MARKDOWN)
    missed = False
    with serve() as controller:
        asyncio.run(warm_up(controller.address))
        gc.freeze()  # a collection of all that torch has imported pauses a client for a whole step
        for staleness, default in STEPS.items():
            steps = options.steps or default
            ideal = simulate(staleness, steps, durations(options.seed))
            real = measure(controller.address, staleness, steps, durations(options.seed))
            gap = 1 - real.rate / ideal.rate
            missed |= (slow := abs(gap) > LIMIT)
            table.add_row(
                str(staleness),
                str(steps),
                *(f"{run.rate:.3f}" for run in (real, ideal)),
                *(f"{run.idle:.1%}" for run in (real, ideal)),
                f"{gap:.1%}",
                f"within {LIMIT:.0%}",
                "MISSED" if slow else "met",
            )
    Console(width=140).print(table)
    return int(options.check and missed)


if __name__ == "__main__":
    sys.exit(main())
