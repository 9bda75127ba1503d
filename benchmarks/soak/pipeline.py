"""The long-lived parts of the soak's load: three partitions, with their writers and readers."""

import asyncio
import time
from collections import Counter, deque
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import tqasync
from benchmarks.soak.pacing import TIMEOUT_S, Tally, ticks

ROLLOUT_FIELDS = ("serial", "ids")
GROUPS_AT_ONCE, GROUP_SIZE, ROLLOUT_PERIOD_S = 6, 4, 0.25
RANKS = 2

LARGE_SHAPE, LARGE_PERIOD_S = (8, 131_072), 1  # 4 MB, in rows that are long enough to map
VIEWS_KEPT = 2

PROMPT_BATCH, PROMPT_PERIOD_S = 16, 0.25


async def declare(tq: tqasync.Queue) -> None:
    await tq.declare("rollouts", tasks=["score", "train"], ragged=["ids"], capacity="8MB")
    await tq.declare("large", tasks=["view"], capacity="24MB")
    await tq.declare("prompts", tasks=["load"], capacity="256KB")


async def roll_out(tq: tqasync.Queue, until: float) -> Tally:
    """Concurrent one-row puts with keys and tags, in groups of both kinds."""
    sent, rng = Tally(), np.random.default_rng(0)

    def row() -> dict[str, Any]:
        serial, ids = sent.rows, rng.integers(150_000, size=(1, rng.integers(200, 1800)))
        data = TensorDict({"serial": torch.tensor([serial]), "ids": torch.from_numpy(ids)}, [1])
        sent.add(data, ROLLOUT_FIELDS)
        return {"data": data, "keys": [f"row-{serial}"], "tags": [{"serial": serial}]}

    async def sized(key: str) -> None:
        options = {"groups": [key], "group_size": GROUP_SIZE, "timeout": TIMEOUT_S}
        await asyncio.gather(*(tq.put("rollouts", **row(), **options) for _ in range(GROUP_SIZE)))

    async def entered(key: str) -> None:
        async with tq.group("rollouts", key, timeout=TIMEOUT_S) as group:
            await asyncio.gather(*(group.put(**row()) for _ in range(GROUP_SIZE)))

    async for tick in ticks(until, ROLLOUT_PERIOD_S):
        others = (sized(f"{tick}-{number}") for number in range(1, GROUPS_AT_ONCE))
        await asyncio.gather(entered(f"{tick}-0"), *others)
    await tq.seal("rollouts")
    return sent


async def score(tq: tqasync.Queue) -> Tally:
    received = Tally()
    options = {"fields": ROLLOUT_FIELDS, "batch_size": 24, "timeout": TIMEOUT_S}
    async with tq.stream("rollouts", task="score", **options) as stream:
        async for batch, meta in stream:
            received.add(batch, ROLLOUT_FIELDS, meta.padding)
            await tq.update(meta, {"reward": -batch["serial"]}, tags=[{"scored": True}] * len(meta))
    return received


async def train(tq: tqasync.Queue, rank: int) -> Tally:
    received = Tally()
    options = {"fields": [*ROLLOUT_FIELDS, "reward"], "batch_size": 4, "timeout": TIMEOUT_S}
    lockstep = {"sampler": "group", "rank": tqasync.Rank(rank, RANKS)}
    async with tq.stream("rollouts", task="train", **options, **lockstep) as stream:
        async for batch, meta in stream:
            received.add(batch, ROLLOUT_FIELDS, meta.padding)
            serials = batch["serial"].tolist()
            assert (-batch["reward"]).tolist() == serials
            assert list(meta.keys) == [f"row-{serial}" for serial in serials]
            assert list(meta.tags) == [{"serial": serial, "scored": True} for serial in serials]
            assert any(meta.padding) or set(Counter(meta.groups).values()) == {GROUP_SIZE}
    return received


async def put_large(tq: tqasync.Queue, until: float) -> Tally:
    sent = Tally()
    async for _ in ticks(until, LARGE_PERIOD_S):
        rows = TensorDict({"values": torch.rand(LARGE_SHAPE)}, LARGE_SHAPE[:1])
        sent.add(rows, ["values"])
        await tq.put("large", rows, timeout=TIMEOUT_S)
    await tq.seal("large")
    return sent


async def view(tq: tqasync.Queue) -> Tally:
    """Read with `copy=False`. A batch is counted after later ones, so it must outlast its ack."""
    received, kept = Tally(), deque[TensorDict]()
    options = {"fields": ["values"], "batch_size": LARGE_SHAPE[0], "timeout": TIMEOUT_S}
    async with tq.stream("large", task="view", copy=False, **options) as stream:
        async for batch, _ in stream:
            kept.append(batch)
            if len(kept) > VIEWS_KEPT:
                received.add(kept.popleft(), ["values"])
    for batch in kept:
        received.add(batch, ["values"])
    return received


class Prompts:
    """A dataset of as many prompts as `load` takes in `seconds`."""

    def __init__(self, seconds: float) -> None:
        self._rows = PROMPT_BATCH * round(seconds / PROMPT_PERIOD_S)

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, n: int) -> dict[str, torch.Tensor]:
        return {"ids": torch.arange(n, n + 100 + n % 100)}

    def tally(self) -> Tally:
        whole = Tally()
        for n in range(len(self)):
            whole.add(TensorDict({"ids": self[n]["ids"][None]}, [1]), ["ids"])
        return whole


async def feed(tq: tqasync.Queue, prompts: Prompts, until: float) -> None:
    async with tq.feed("prompts", prompts, tasks=["load"], shuffle=True) as running:
        await asyncio.sleep(until - time.monotonic())  # a long `wait` would log warnings
        await running.wait()


async def load(tq: tqasync.Queue) -> Tally:
    """Read the prompts through a loader, blocking the event loop as a trainer does."""
    received, started = Tally(), time.monotonic()
    options = {"fields": ["ids"], "batch_size": PROMPT_BATCH, "timeout": TIMEOUT_S}
    dataset = tqasync.StreamingDataset(tq.address, "prompts", task="load", **options)
    with tqasync.StreamingDataLoader(
        dataset, num_workers=2, multiprocessing_context="fork"
    ) as loader:
        for step, (batch, meta) in enumerate(loader, 1):
            received.add(batch, ["ids"], meta.padding)
            time.sleep(max(0, started + step * PROMPT_PERIOD_S - time.monotonic()))  # noqa: ASYNC251
    return received
