"""Measure how far each `on_stale` selects against long rollouts. `staleness.py` runs this.

A rollout is a sleep in proportion to its length, which is log-normal. Half of the variance belongs
to the prompt, so a slow prompt tends to be slow again. Prompts never run out: the trainer stops
after a fixed number of steps. "All" rollouts are each prompt's first attempt, finished or not.
"""

import asyncio
import math
import random
import time
from collections import Counter
from dataclasses import dataclass
from statistics import fmean

import torch

import tqasync

MEDIAN_TOKENS, SIGMA = 200, 1.0
TOKEN_S, TRAIN_S = 1e-4, 0.02
GROUPS, GROUP_SIZE, STALENESS = 16, 8, 1
STEPS = 50
TIMEOUT_S = 60

_PART_SIGMA = SIGMA / math.sqrt(2)  # of the prompt's part, and of each rollout's own


@dataclass(frozen=True)
class Lengths:
    """One run's mean lengths in tokens, and what it paid for them."""

    trained: float
    generated: float
    stale_share: float  # of the finished groups
    steps_per_second: float

    @property
    def bias(self) -> float:
        return self.trained / self.generated - 1


def draw_lengths(seed: int, prompt: int, attempt: int) -> list[int]:
    """The lengths of one group's rollouts, which are the same under every `on_stale`."""
    median = random.Random(f"{seed} {prompt}").lognormvariate(math.log(MEDIAN_TOKENS), _PART_SIGMA)
    rng = random.Random(f"{seed} {prompt} {attempt}")
    return [math.ceil(median * rng.lognormvariate(0, _PART_SIGMA)) for _ in range(GROUP_SIZE)]


async def measure(address: str, on_stale: str, steps: int, seed: int) -> Lengths:
    prompts, rollouts = f"prompts-{on_stale}", f"rollouts-{on_stale}"
    generated: list[int] = []
    trained: list[int] = []
    attempts: Counter[int] = Counter()

    async def roll_out(prompt: int, meta: tqasync.BatchMeta) -> None:
        async with tq.group(rollouts, prompt, consumes=meta) as group:
            lengths = draw_lengths(seed, prompt, attempts[prompt])
            if not attempts[prompt]:
                generated.extend(lengths)
            attempts[prompt] += 1
            await asyncio.sleep(max(lengths) * TOKEN_S)
            await group.put({"ids": [torch.zeros(n, dtype=torch.int32) for n in lengths]})

    async def roll_out_all() -> None:
        limit = 2 * (STALENESS + 1) * GROUPS
        read = {"task": "roll", "fields": ["n"], "batch_size": 1, "ack": "manual"}
        try:
            async with (
                tq.stream(prompts, **read, max_unacked=limit) as stream,
                asyncio.TaskGroup() as running,
            ):
                async for batch, meta in stream:
                    running.create_task(roll_out(int(batch["n"]), meta))
        except* tqasync.Sealed:
            pass

    async with tqasync.connect(address) as tq, asyncio.TaskGroup() as stages:
        await tq.put(prompts, {"n": torch.arange(4 * (steps + STALENESS + 1) * GROUPS)})
        await tq.declare(
            rollouts,
            tasks=["train"],
            ragged=["ids"],
            max_staleness=STALENESS,
            groups_per_version=GROUPS,
            on_stale=on_stale,
        )
        stages.create_task(roll_out_all())
        started = time.perf_counter()
        read = {"task": "train", "fields": ["ids"], "sampler": "group", "batch_size": GROUPS}
        async with tq.stream(rollouts, **read, max_steps=steps, timeout=TIMEOUT_S) as stream:
            async for batch, meta in stream:
                trained += batch["ids"].offsets().diff().tolist()
                await asyncio.sleep(TRAIN_S)
                await tq.set_version(rollouts, meta.step + 1)
        seconds = time.perf_counter() - started
        stale = (await tq.status()).partitions[rollouts].tasks["train"].dropped["stale"]
        await tq.seal(rollouts)
    share = stale / (stale + len(trained))
    return Lengths(fmean(trained), fmean(generated), share, steps / seconds)
