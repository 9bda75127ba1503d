"""Run many rollouts at once, retry those that fail, and learn from each response exactly once.

prompts --stream--> 16 concurrent rollouts --put(consumes=)--> responses --stream--> a learner
"""

import asyncio
import random
import signal
import sys

import torch

import tqasync

PROMPTS = 100


async def generate(prompt: torch.Tensor) -> torch.Tensor:
    """Stands for an inference server: its latency has a long tail, and some requests fail."""
    await asyncio.sleep(random.lognormvariate(-4, 1))
    if random.random() < 0.1:
        raise ConnectionError("the server is busy")
    return torch.cat([prompt, torch.randint(1000, (random.randint(1, 64),))])


async def roll_out(tq: tqasync.Queue, prompt: torch.Tensor, meta: tqasync.BatchMeta) -> None:
    try:
        ids = await generate(prompt)
    except ConnectionError:
        await tq.release(meta)  # the stream delivers it again
    else:
        # One atomic step adds the response and acks the prompt.
        await tq.put("responses", {"ids": [ids]}, keys=meta.keys, consumes=meta)


async def roll_out_all(tq: tqasync.Queue) -> None:
    prompts = tq.stream(
        "prompts",
        task="rollout",
        fields=["ids"],
        batch_size=1,
        ack="manual",
        max_unacked=16,  # how many rollouts run at once
        max_deliveries=3,  # then the prompt is dropped, and counted
    )
    async with prompts, asyncio.TaskGroup() as rollouts:
        async for batch, meta in prompts:
            rollouts.create_task(roll_out(tq, batch["ids"][0], meta))
    await tq.seal("responses")


async def learn(tq: tqasync.Queue) -> None:
    async for batch, meta in tq.stream("responses", task="learn", fields=["ids"], batch_size=16):
        print(f"step {meta.step}: {len(meta)} responses, {len(batch['ids'].values())} tokens")


async def main() -> None:
    async with tqasync.open() as tq:
        await tq.declare("prompts", tasks=["rollout"])
        await tq.declare("responses", tasks=["learn"])
        prompts = [torch.randint(1000, (4 + n % 9,)) for n in range(PROMPTS)]
        await tq.put("prompts", {"ids": prompts}, keys=[f"prompt-{n}" for n in range(PROMPTS)])
        await tq.seal("prompts")

        async with asyncio.TaskGroup() as stages:
            stages.create_task(roll_out_all(tq))
            stages.create_task(learn(tq))

        partitions = (await tq.status()).partitions
        learned = partitions["responses"].tasks["learn"].done
        failed = partitions["prompts"].tasks["rollout"].dropped["failed"]
        print(f"{PROMPTS} prompts: {learned} learned from, {failed} dropped after 3 failures")


async def until_sigterm() -> None:
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    await main()


if __name__ == "__main__":
    try:
        asyncio.run(until_sigterm())
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except asyncio.CancelledError:
        sys.exit(128 + signal.SIGTERM)
