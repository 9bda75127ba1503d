"""GRPO in which rollouts, rewards and training all run at once, with staleness bounded.

    prompts --> concurrent rollouts --groups--> a reward stage --> 2 trainer processes
                        ^------------------ weights, by version ----------'

By default a tiny policy learns to count, with no download. docs/rl.md walks through this file.
"""

import argparse
import asyncio
import random
import tempfile
from collections import defaultdict
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from importlib.util import find_spec
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean, pstdev

import torch
import torch.distributed as dist
from policies import Counter, LanguageModel, Policy, counting_problems, word_problems
from quickstart import check_exit, exit_on_failure, kill_together, prepare_processes, until_sigterm
from torch import nn

import tqasync

RANKS = 2
CLIP = 0.2
OVERSUPPLY = 8  # prompts for each group that is trained on, since others are dropped


@dataclass(frozen=True)
class Config:
    """The run's hyperparameters. The defaults suit the tiny policy."""

    model: str | None = None
    seed: int = 0
    steps: int = 30
    max_staleness: int = 1
    batch_size: int = 4  # groups, for each rank
    group_size: int = 8
    new_tokens: int = 4
    max_tokens: int = 192
    learning_rate: float = 0.2
    drop_uniform: bool = True

    @property
    def groups_per_step(self) -> int:
        return self.batch_size * RANKS

    def policy(self) -> Policy:
        torch.manual_seed(self.seed)
        return LanguageModel(self.model) if self.model else Counter()


# A weak model may score the same on every try, and then the filter would let no step fill.
FOR_A_MODEL = Config(new_tokens=256, max_tokens=1024, learning_rate=1e-6, drop_uniform=False)


class Actor:
    """Stands for an inference server. It serves one request at a time, off the event loop."""

    def __init__(self, tq: "tqasync.Queue", config: Config) -> None:
        self.policy = config.policy()
        self._tq, self._config = tq, config
        self._version = 0
        self._lock = asyncio.Lock()

    async def generate(self, question: str, version: int) -> tuple[dict[str, list], int]:
        """Sample a group from weights of at least `version`. Return its columns and version."""
        async with self._lock:
            if self._version < version:
                latest = await self._tq.get(await self._tq.find("weights", keys=["latest"]))
                nn.utils.vector_to_parameters(latest["values"][0], self.policy.parameters())
                self._version = int(latest["version"])
            return await asyncio.to_thread(self._sample, question), self._version

    @torch.no_grad()
    def _sample(self, question: str) -> dict[str, list]:
        prompt = self.policy.encode(question)
        completions = self.policy.sample(prompt, self._config.group_size, self._config.new_tokens)
        ids = [torch.cat([prompt, completion]) for completion in completions]
        logp = self.policy(nn.utils.rnn.pad_sequence(ids, batch_first=True))
        return {
            "ids": ids,
            "logp": [values[: len(row) - 1] for values, row in zip(logp, ids, strict=True)],
            "mask": [torch.arange(1, len(row)) >= len(prompt) for row in ids],
            "completion": [self.policy.decode(completion) for completion in completions],
        }


async def roll_out(
    tq: "tqasync.Queue", actor: Actor, question: str, answer: str, prompt: tqasync.BatchMeta
) -> None:
    with suppress(torch.OutOfMemoryError):  # the group is dropped, and its prompt comes again
        async with tq.group("rollouts", prompt.ids[0], consumes=prompt) as group:
            columns, version = await actor.generate(question, group.version)
            tags = [{"loss_tokens": int(mask.sum())} for mask in columns["mask"]]
            await group.put(columns | {"answer": [answer] * len(tags)}, tags=tags, version=version)


async def roll_out_all(tq: "tqasync.Queue", actor: Actor, config: Config) -> None:
    prompts = tq.stream(
        "prompts",
        task="rollout",
        fields=["question", "answer"],
        batch_size=1,
        ack="manual",
        max_unacked=(config.max_staleness + 1) * config.groups_per_step,
        max_deliveries=3,
    )
    try:
        async with prompts, asyncio.TaskGroup() as rollouts:
            async for batch, meta in prompts:
                problem = batch["question"][0], batch["answer"][0]
                rollouts.create_task(roll_out(tq, actor, *problem, meta))
    except* tqasync.Sealed:
        pass  # training is over
    await tq.seal("rollouts")


async def score(tq: "tqasync.Queue", policy: Policy, batch_size: int) -> list[float]:
    """Tag each rollout with its reward, and return all rewards, trained on or not."""
    rewards = []
    async for batch, meta in tq.stream(
        "rollouts", task="score", fields=["completion", "answer"], batch_size=batch_size
    ):
        scores = list(map(policy.reward, batch["completion"], batch["answer"]))
        await tq.update(meta, tags=[{"reward": reward} for reward in scores])
        rewards += scores
    return rewards


def train(address: str, rank: int, config: Config, rendezvous: str) -> None:
    dist.init_process_group("gloo", rendezvous, timedelta(minutes=10), RANKS, rank)
    model = nn.parallel.DistributedDataParallel(config.policy())
    optimizer = torch.optim.Adam(model.parameters(), lr=config.learning_rate)
    with (
        tqasync.sync.connect(address) as tq,
        tq.stream(
            "rollouts",
            task="update",
            fields=["ids", "logp", "mask"],
            pad={"ids": 0, "logp": 0, "mask": False},
            rank=tqasync.Rank(rank, RANKS),
            sampler="group",
            sampler_options={"drop_uniform": "reward"} if config.drop_uniform else None,
            batch_size=config.batch_size,
            balance="ids",
            max_tokens=config.max_tokens,
            totals=["loss_tokens", "reward"],
            tail="drop",
            max_steps=config.steps,
        ) as stream,
    ):
        share = []
        for batch, meta in stream:
            share.append((batch, meta))
            if not meta.last_in_step:
                continue
            backward(model, share)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            share.clear()

            version = meta.step + 1
            if rank == 0:
                values = nn.utils.parameters_to_vector(model.parameters())
                tq.put("weights", {"values": values[None], "version": [version]}, keys=["latest"])
                reward = meta.totals["reward"] / (config.groups_per_step * config.group_size)
                print(f"step {version}: reward {reward:.2f}, gradient norm {norm:.3f}", flush=True)
            dist.barrier()  # no rank announces a version before its weights can be read
            tq.set_version("rollouts", version)
    dist.destroy_process_group()


def backward(model: nn.parallel.DistributedDataParallel, share: list[tuple]) -> None:
    """Accumulate the gradient of one rank's share of a step.

    Micro-batches may cut a group but a share never does, so advantages need no collective.
    """
    rewards = defaultdict(list)
    for _, meta in share:
        for key, tags, repeat in zip(meta.groups, meta.tags, meta.padding, strict=True):
            rewards[key] += [] if repeat else [tags["reward"]]
    norms = {key: (fmean(values), pstdev(values) + 1e-6) for key, values in rewards.items()}

    for batch, meta in share:
        mean, spread = torch.tensor([norms[key] for key in meta.groups]).T
        advantages = ((torch.tensor([tags["reward"] for tags in meta.tags]) - mean) / spread)[
            :, None
        ]
        counted = batch["mask"] & ~torch.tensor(meta.padding)[:, None]
        with nullcontext() if meta.last_in_step else model.no_sync():
            ratio = (model(batch["ids"]) - batch["logp"]).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            # The all-reduce averages over the ranks, where the step's mean needs their sum.
            (-gain[counted].sum() * RANKS / meta.totals["loss_tokens"]).backward()


async def run(config: Config, problems: list[tuple[str, str]], folder: Path) -> None:
    context = prepare_processes()
    async with tqasync.open() as tq:
        supply = islice(cycle(problems), OVERSUPPLY * config.steps * config.groups_per_step)
        questions, answers = map(list, zip(*supply, strict=True))
        await tq.declare("prompts", tasks=["rollout"])
        await tq.put("prompts", {"question": questions, "answer": answers})
        await tq.seal("prompts")
        await tq.declare(
            "rollouts",
            tasks=["score", "update"],
            max_staleness=config.max_staleness,
            groups_per_version=config.groups_per_step,
        )
        actor = Actor(tq, config)

        with ExitStack() as stack:
            trainers = []
            stack.callback(kill_together, trainers)
            for rank in range(RANKS):
                args = tq.address, rank, config, (folder / "rendezvous").as_uri()
                trainers.append(context.Process(name=f"rank {rank}", target=train, args=args))
                trainers[-1].start()

            async with asyncio.TaskGroup() as stages:
                stages.create_task(roll_out_all(tq, actor, config))
                rows_per_share = config.batch_size * config.group_size
                rewards = stages.create_task(score(tq, actor.policy, rows_per_share))
                await asyncio.wait([stages.create_task(check_exit(child)) for child in trainers])
                await tq.seal("rollouts")  # which stops the other stages

        report(config, await tq.status(), rewards.result())


def report(config: Config, status: "tqasync.Status", rewards: list[float]) -> None:
    rollouts, prompts = status.partitions["rollouts"], status.partitions["prompts"].tasks["rollout"]
    update, window = rollouts.tasks["update"], config.groups_per_step * config.group_size
    if rollouts.version < config.steps:
        print(f"the prompts ran out: {prompts.done} rolled out, {prompts.dropped['failed']} failed")
    print(f"{rollouts.version} steps on {update.done:,} rollouts; dropped: {dict(update.dropped)}")
    if rewards:
        print(f"mean reward: from {fmean(rewards[:window]):.2f} to {fmean(rewards[-window:]):.2f}")


def parse_arguments() -> tuple[Config, Path | None]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", metavar="NAME", help="a Hugging Face model, or its folder")
    parser.add_argument("--prompts", type=Path, metavar="FILE", help="JSONL: question, answer")
    minimums = {"seed": 0, "steps": 1, "max_staleness": 0, "batch_size": 1, "group_size": 2}
    minimums |= {"new_tokens": 1, "max_tokens": 1}
    flags = {name: "--" + name.replace("_", "-") for name in minimums}
    for name, flag in flags.items():
        tiny, large = getattr(Config, name), getattr(FOR_A_MODEL, name)
        default = f"default: {tiny}" + (f", or {large} with --model" if large != tiny else "")
        parser.add_argument(flag, type=int, metavar="N", help=default)
    given = {name: value for name, value in vars(parser.parse_args()).items() if value is not None}

    for name, flag in flags.items():
        if given.get(name, minimums[name]) < minimums[name]:
            parser.error(f"{flag} must be at least {minimums[name]}")
    if ("model" in given) != ("prompts" in given):
        parser.error("--model and --prompts go together")
    if "model" in given and not find_spec("transformers"):
        parser.error("--model needs transformers: pip install '.[examples]'")
    prompts = given.pop("prompts", None)
    return replace(FOR_A_MODEL if prompts else Config(), **given), prompts


def main() -> None:
    config, prompts = parse_arguments()
    rng = random.Random(config.seed)
    with exit_on_failure("async_grpo"):
        problems = word_problems(prompts) if prompts else counting_problems(rng)
        rng.shuffle(problems)
        with tempfile.TemporaryDirectory() as folder:
            asyncio.run(until_sigterm(run(config, problems, Path(folder))))


if __name__ == "__main__":
    main()
