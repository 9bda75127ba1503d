"""10,000 rollout tasks at once, each of which holds a prompt and has entered a group."""

import asyncio

import torch

import tqasync
from benchmarks.findings import Finding
from benchmarks.scale.growth import Meter, compare, expect, served

TASKS = 10_000
PROMPTS_PER_STEP = 10
GROUPS_PER_STEP = 50
TOKENS = 64


async def measure(size: float, runs: int) -> list[Finding]:
    return await compare(_run, TASKS * size, "rollout tasks", runs)


async def _run(meter: Meter, tasks: int, rounds: int) -> None:
    total = tasks * rounds
    async with served() as (controller, queue):
        await queue.declare("prompts", tasks=["rollout"])
        await queue.declare("samples", tasks=["train"])
        await queue.put("prompts", {"number": torch.arange(total)})
        await queue.seal("prompts")
        with meter.measure(controller, "a rollout", total):
            _, trained = await asyncio.gather(_roll_out(queue, tasks), _train(queue))
        expect("the prompts that were trained on", sorted(trained), list(range(total)))


async def _roll_out(queue: tqasync.Queue, tasks: int) -> None:
    barrier = asyncio.Barrier(tasks)

    async def rollout(prompt: tqasync.BatchMeta, number: int) -> None:
        async with queue.group("samples", number, consumes=prompt) as group:
            await barrier.wait()
            await group.put({"tokens": torch.full((1, TOKENS), number)})

    prompts = queue.stream(
        "prompts",
        task="rollout",
        fields=["number"],
        batch_size=PROMPTS_PER_STEP if tasks % PROMPTS_PER_STEP == 0 else 1,
        ack="manual",
        max_unacked=tasks,
    )
    async with prompts, asyncio.TaskGroup() as running:
        async for batch, meta in prompts:
            for row, number in enumerate(batch["number"].tolist()):
                running.create_task(rollout(meta[row], number))
    await queue.seal("samples")


async def _train(queue: tqasync.Queue) -> list[int]:
    numbers = []
    async with queue.stream(
        "samples", task="train", fields=["tokens"], batch_size=GROUPS_PER_STEP, sampler="group"
    ) as samples:
        async for batch, meta in samples:
            expect("the tokens", batch["tokens"].tolist(), [[key] * TOKENS for key in meta.groups])
            numbers += meta.groups
    return numbers
