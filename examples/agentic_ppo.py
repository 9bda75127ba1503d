"""PPO for an agent that calls tools, while one rollout in five hangs and a worker is killed.

    prompts --> 2 rollout workers --groups--> an advantage stage --> 2 trainer ranks --> a record
                        ^--------------------- weights, by version --------'

It then trains again from the record alone, and compares the weights. docs/agentic.md walks through
this file, and drawers.py has the task.
"""

import argparse
import asyncio
import hashlib
import json
import random
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from multiprocessing import Process
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import torch
import torch.distributed as dist
from drawers import START, Policy, Problem, draw_prompts, has_answered, is_over
from quickstart import check_exit, exit_on_failure, kill_together, prepare_processes, until_sigterm
from tensordict import TensorDict
from torch import nn

import tqasync

PROMPTS, GROUP_SIZE = 320, 8
RANKS = 2
BATCH_SIZE = 4  # groups, for each rank
MAX_STALENESS = 2
DEADLINE = 0.5  # seconds, for one group
HANGS = 0.2  # the share of rollouts
KILL_AT_VERSION = 5
ALIGN, CLIP, LEARNING_RATE = 4, 0.2, 0.1


# Rollout workers


class Actor:
    """Stands for an inference server."""

    def __init__(self, tq: "tqasync.Queue") -> None:
        self._tq, self._policy, self._version = tq, Policy(), 0
        self._lock = asyncio.Lock()

    async def policy(self, version: int) -> Policy:
        """The policy, with weights of at least this version."""
        async with self._lock:
            if self._version < version:
                latest = await self._tq.get(await self._tq.find("weights", keys=["latest"]))
                nn.utils.vector_to_parameters(latest["values"][0], self._policy.parameters())
                self._version = int(latest["version"])
        return self._policy


def take_turn(policy: Policy, problem: Problem, episode: dict[str, list]) -> None:
    """Add an action to an episode, and the tool's answer if the action calls the tool."""
    action, logp = policy.act(episode["ids"], problem.image)
    episode["ids"].append(action)
    episode["logp"].append(logp)
    if not has_answered(episode["ids"]):
        episode["ids"].append(problem.open(action))
        episode["logp"].append(0.0)


async def roll_out(
    tq: "tqasync.Queue",
    actor: Actor,
    problem: Problem,
    saved: list | None,
    prompt: tqasync.BatchMeta,
) -> None:
    """Play a group of episodes to the end, from the start or from what an earlier try saved."""
    episodes = saved or [{"ids": [START], "logp": [0.0]} for _ in range(GROUP_SIZE)]
    hangs = random.random() < HANGS
    async with tq.group(
        "rollouts",
        prompt.ids[0],
        consumes=prompt,
        shared={"image": problem.image},
        reserve="64KB",
        deadline=DEADLINE,
    ) as group:
        policy = await actor.policy(group.version)
        while unfinished := [episode for episode in episodes if not is_over(episode["ids"])]:
            for episode in unfinished:
                take_turn(policy, problem, episode)
            await tq.update(prompt, {"progress": [episodes]})
            if hangs:
                await asyncio.Event().wait()  # a tool that never answers

        ids = [torch.tensor(episode["ids"]) for episode in episodes]
        tags = [
            {
                "reward": problem.reward(row.tolist()),
                "actions": len(row) // 2,
                "resumed": bool(saved),
            }
            for row in ids
        ]
        logp = [torch.tensor(episode["logp"]) for episode in episodes]
        is_action = [torch.arange(len(row)) % 2 == 1 for row in ids]
        await group.put({"ids": ids, "logp": logp, "is_action": is_action}, tags=tags)


async def roll_out_all(address: str) -> None:
    async def attempt(problem: Problem, saved: list | None, prompt: tqasync.BatchMeta) -> None:
        with suppress(tqasync.Timeout):  # the controller has already taken the prompt back
            await roll_out(tq, actor, problem, saved, prompt)

    async with (
        tqasync.connect(address) as tq,
        tq.stream(
            "prompts",
            task="rollout",
            fields=["image", "drawer", "digit", "progress"],
            batch_size=1,
            ack="manual",
            max_unacked=16,
            max_deliveries=3,
        ) as prompts,
        asyncio.TaskGroup() as rollouts,
    ):
        actor = Actor(tq)
        async for batch, prompt in prompts:
            problem = Problem(batch["image"][0], int(batch["drawer"]), int(batch["digit"]))
            rollouts.create_task(attempt(problem, batch["progress"][0], prompt))


def work(address: str, seed: int) -> None:
    random.seed(seed)
    torch.manual_seed(seed)
    asyncio.run(roll_out_all(address))


# The advantage stage


async def add_advantages(tq: "tqasync.Queue") -> None:
    """Give each episode its reward less the mean of its group."""
    async for _, meta in tq.stream(
        "rollouts", task="advantage", fields=[], sampler="group", batch_size=1
    ):
        rewards = torch.tensor([tags["reward"] for tags in meta.tags])
        await tq.update(meta, {"advantage": rewards - rewards.mean()})


# Trainer ranks


def loss_of(model: nn.Module, batch: TensorDict, meta: tqasync.BatchMeta) -> torch.Tensor:
    """One micro-batch's part of PPO's clipped loss, a mean over the mini-step's actions."""
    packed = tqasync.pack(batch.exclude("image"), align=ALIGN)
    row = torch.repeat_interleave(packed["cu_seqlens"].diff())  # of each token
    images = torch.stack(batch["image"].unbind())
    choices = model(packed["ids"], packed["position_ids"], images[row])

    counted = (packed["is_action"] & ~torch.tensor(meta.padding)[row]).nonzero()[:, 0]
    ratio = (choices[counted - 1, packed["ids"][counted]] - packed["logp"][counted]).exp()
    advantage = packed["advantage"][row[counted]]
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    # The all-reduce averages over the ranks, where the mean needs their sum.
    return -gain.sum() * RANKS / meta.totals["actions"]


def optimize(policy: Policy, batches: Iterable[tuple]) -> Iterator[int]:
    """Train on a stream or on its replay, and yield the version that each step has made."""
    model = nn.parallel.DistributedDataParallel(policy)
    optimizer = torch.optim.Adam(model.parameters(), lr=LEARNING_RATE)
    for batch, meta in batches:
        with nullcontext() if meta.last_in_mini_step else model.no_sync():
            loss_of(model, batch, meta).backward()
        if meta.last_in_mini_step:
            optimizer.step()
            optimizer.zero_grad()
        if meta.last_in_step:
            yield meta.step + 1


def train(policy: Policy, rank: tqasync.Rank, record: Path, address: str) -> None:
    with (
        tqasync.sync.connect(address) as tq,
        tq.stream(
            "rollouts",
            task="update",
            fields=["image", "ids", "logp", "is_action", "advantage"],
            rank=rank,
            sampler="group",
            batch_size=BATCH_SIZE,
            mini_batches=2,
            passes=2,
            balance="ids",
            max_tokens=64,
            align=ALIGN,
            totals=["actions"],
            record=record,
        ) as stream,
    ):
        for version in optimize(policy, stream):
            if rank.dp_rank == 0:
                values = nn.utils.parameters_to_vector(policy.parameters())
                tq.put("weights", {"values": values[None], "version": [version]}, keys=["latest"])
            dist.barrier()  # no rank announces a version before its weights can be read
            tq.set_version("rollouts", version)


def replay(policy: Policy, rank: tqasync.Rank, record: Path) -> None:
    for _ in optimize(policy, tqasync.replay(record, rank=rank)):
        pass


def run_rank(job: Callable[..., None], index: int, rendezvous: str, *arguments: object) -> None:
    """Run `train` or `replay` as one rank, and print a digest of the weights at which it ends."""
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=10), RANKS, index)
    job(policy := Policy(), tqasync.Rank(index, RANKS), *arguments)
    dist.destroy_process_group()
    if index == 0:
        values = nn.utils.parameters_to_vector(policy.parameters()).detach()
        print(f"weights after {job.__name__}: {hashlib.sha256(values.numpy()).hexdigest()[:16]}")


# The job


@contextmanager
def processes(name: str, target: Callable[..., None], each: list[tuple]) -> Iterator[list[Process]]:
    """Start a process for each tuple of arguments, and kill those that outlive the block."""
    context, children = prepare_processes(), []
    try:
        for index, arguments in enumerate(each):
            children.append(context.Process(name=f"{name} {index}", target=target, args=arguments))
            children[-1].start()
        yield children
    finally:
        kill_together(children)


async def on_all_ranks(job: Callable[..., None], *arguments: object) -> None:
    with tempfile.TemporaryDirectory() as folder:
        rendezvous = Path(folder, "rendezvous").as_uri()
        each = [(job, index, rendezvous, *arguments) for index in range(RANKS)]
        with processes("rank", run_rank, each) as ranks:
            await asyncio.gather(*map(check_exit, ranks))


async def run_workers(tq: "tqasync.Queue", seed: int) -> None:
    """Roll out every prompt, on two workers of which one is killed, and seal the rollouts."""
    with processes("worker", work, [(tq.address, seed + n) for n in range(2)]) as workers:
        await tq.wait_version("rollouts", KILL_AT_VERSION)
        workers[0].kill()
        print(f"killed {workers[0].name}")
        await check_exit(workers[1])
    await tq.seal("rollouts")


async def run(record: Path, seed: int) -> None:
    torch.manual_seed(seed)
    async with tqasync.open(grace=0.5) as tq:
        await tq.declare("prompts", tasks=["rollout"], keep_dropped=PROMPTS)
        await tq.put("prompts", draw_prompts(PROMPTS) | {"progress": [None] * PROMPTS})
        await tq.seal("prompts")
        await tq.declare(
            "rollouts",
            tasks=["advantage", "update"],
            paced_by="update",
            max_staleness=MAX_STALENESS,
            groups_per_version=BATCH_SIZE * RANKS,
            on_stale="wait",
        )
        async with asyncio.TaskGroup() as stages:
            stages.create_task(run_workers(tq, seed))
            stages.create_task(add_advantages(tq))
            stages.create_task(on_all_ranks(train, record, tq.address))
        report(record, await tq.find("prompts", dropped=True))
    await on_all_ranks(replay, record)


def report(record: Path, dropped: tqasync.BatchMeta) -> None:
    """Say what became of each prompt, from the record and from the dropped rows."""
    table = pq.read_table(record, filters=[("padding", "=", False)]).sort_by("step")
    tags = [json.loads(text) for text in table["tags"].to_pylist()]
    trained, resumed = len(tags) // GROUP_SIZE, sum(row["resumed"] for row in tags) // GROUP_SIZE
    print(f"{PROMPTS} prompts: {trained} trained on, {resumed} of them resumed")
    for prompt, drop in zip(dropped.ids, dropped.drops, strict=True):
        print(f"prompt {prompt} {drop.reason}: {drop.error}")
    rewards, step = [row["reward"] for row in tags], BATCH_SIZE * RANKS * GROUP_SIZE
    print(f"mean reward: from {fmean(rewards[:step]):.2f} to {fmean(rewards[-step:]):.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--record", type=Path, metavar="FOLDER", help="keep the record there")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    args = parser.parse_args()
    if args.record and args.record.exists():
        parser.error(f"{args.record} exists: give a new folder")
    sys.stdout.reconfigure(line_buffering=True)  # the ranks print too
    with exit_on_failure("agentic_ppo"), tempfile.TemporaryDirectory() as folder:
        asyncio.run(until_sigterm(run(args.record or Path(folder), args.seed)))


if __name__ == "__main__":
    main()
