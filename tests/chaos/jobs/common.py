"""What all jobs share: their description, the servers, and ways to write and record rows.

Each row has a number of its own and random bytes, of which writers and readers record a digest.
"""

import asyncio
import importlib
import signal
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

import numpy as np

import tqasync
from tests.chaos.history import Recorder
from tests.chaos.rows import digest, random_payload
from tqasync import _wire as wire
from tqasync._net.address import Address
from tqasync._server.service import run_service
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings

SURVIVABLE = (tqasync.Disconnected, tqasync.LeaseLost, tqasync.ProducerFailed, tqasync.DataLost)
"""After these a stage connects again. The checks say which of them a scenario may cause."""

RETRY_SECONDS = 0.03


class Role(NamedTuple):
    """Some processes that run the same function."""

    count: int
    work: Callable
    progress: str
    """The call whose success shows that one of them is at work."""

    traps: tuple[str, ...] = ()
    has_workers: bool = False


@dataclass(frozen=True)
class Job:
    """A program's processes, and how it begins and ends. An action takes a context and a queue."""

    roles: dict[str, Role]
    declare: Callable
    traps: tuple[str, ...]
    """The controller's traps that this job springs, besides those that every job does."""

    stopping: tuple[str, ...]
    """The roles that end once `Context.closing` is set."""

    endings: tuple[tuple[Callable, tuple[str, ...]], ...] = ()
    """In order: an action, and the roles that it ends."""

    lockstep: tuple[str, ...] = ()
    """The roles that run once more at the end: a rank that was lost voids its peer's acks."""


@dataclass(frozen=True)
class Load:
    """How much the producers put."""

    large: int = 270_000  # such a put reserves its room first
    large_share: float = 0.02
    interval: float = 0.0


@dataclass
class Context:
    """What a process is started with."""

    recorder: Recorder
    random: Random
    index: int
    settings: dict
    closing: object
    """A flag in shared memory: the job is to stop."""

    folder: object
    load: Load = field(default_factory=Load)


async def serve_controller(context):
    async with run_service(Settings.load(**context.settings), {}) as service:
        stop = asyncio.get_running_loop().add_signal_handler
        stop(signal.SIGTERM, service.stopped.set_result, "the run is over")
        with context.recorder.call("serve"):
            pass
        await service.stopped


async def serve_unit(context):
    """Run a unit until its controller stops, and another whenever the controller has dropped it."""
    settings = Settings.load(**context.settings)
    while True:
        with suppress(tqasync.Disconnected):
            async with run_unit(Address.parse(context.settings["address"]), settings) as unit:
                with context.recorder.call("attach"):
                    pass
                if await unit.ended:
                    return
        context.recorder.note("unit lost")
        await asyncio.sleep(RETRY_SECONDS)


def operator(action):
    """The work of a process that connects once, for one action."""

    async def work(context):
        async with tqasync.connect(**context.settings) as tq:
            await action(context, tq)

    return work


def seal(partition):
    return lambda context, tq: tq.seal(partition)


async def connect(context):
    with context.recorder.call("connect"):
        return await tqasync.connect(**context.settings)


def reconnecting(work):
    """Make a stage connect again after losing its session or lease, as its job would restart."""

    async def stage(context):
        has_lost_rows = False
        while True:
            try:
                async with await connect(context) as tq, asyncio.TaskGroup() as tasks:
                    if has_lost_rows:
                        await clear_lost_rows(context, tq)
                        has_lost_rows = False
                    await work(context, tq, tasks)
                return
            except* SURVIVABLE as errors:
                has_lost_rows |= bool(errors.subgroup(tqasync.DataLost))
                await asyncio.sleep(RETRY_SECONDS)

    return stage


async def clear_lost_rows(context, tq):
    for partition in (await tq.status()).partitions:
        while lost := await tq.find(partition, lost=True, limit=100):
            with context.recorder.call("clear lost", numbers=[tags["n"] for tags in lost.tags]):
                await tq.clear(lost)


@reconnecting
async def produce(context, tq, tasks):
    async def keep_putting():
        while not context.closing.value:
            async with asyncio.TaskGroup() as together:
                for _ in range(context.random.randint(1, 3)):
                    together.create_task(_put_prompts(context, tq))
            await asyncio.sleep(context.load.interval)

    async def keep_writing():
        async with tq.writer("prompts", buffer_size="64KB") as writer:
            while not context.closing.value:
                await _write_prompts(context, writer)
                await asyncio.sleep(context.load.interval)

    tasks.create_task(keep_putting())
    tasks.create_task(keep_writing() if context.index else keep_putting())


def _make_prompts(context):
    random, load = context.random, context.load
    sizes = random.choices([60, 500, 2000, 30_000], k=random.randint(1, 3))
    data, rows = make_rows(context, [load.large] if random.random() < load.large_share else sizes)
    return data, rows, [str(n) for n in data["n"]] if random.random() < 0.3 else None


async def _write_prompts(context, writer):
    """Buffer a few puts. Each counts as under way until the flush acknowledges it."""
    with ExitStack() as calls:
        for _ in range(context.random.randint(1, 5)):
            data, rows, keys = _make_prompts(context)
            calls.enter_context(context.recorder.call("put", rows=rows))
            await writer.put(**with_tags(data), keys=keys)
        await writer.flush()


async def _put_prompts(context, tq):
    random, (data, rows, keys) = context.random, _make_prompts(context)
    timeout, cancel_after = (_sometimes(random, random.uniform(0, 0.03)) for _ in range(2))
    with suppress(TimeoutError):
        async with asyncio.timeout(cancel_after):
            with context.recorder.call("put", rows=rows, timeout=timeout) as got:
                meta = await tq.put("prompts", **with_tags(data), keys=keys, timeout=timeout)
                got["ids"] = meta.ids


def _sometimes(random, value):
    return value if random.random() < 0.1 else None


async def recorded(context, name, batches, **given):
    """Iterate a stream, and record each request for a batch."""
    stream = context.recorder.unique()
    while item := await next_batch(context, name, batches, stream=stream, **given):
        yield item


async def next_batch(context, name, batches, **given):
    with context.recorder.call(name, **given) as got:
        if item := await anext(batches, None):
            got |= describe(*item) | {"unconfirmed": _unconfirmed_acks(batches)}
    return item


def _unconfirmed_acks(stream):
    """How many acks a quick stream has written that the controller has yet to confirm."""
    consumer = stream._consumer
    sent = consumer._connection.channel.unconfirmed(wire.ToController)
    reports = filter(wire.is_report, sent)
    return sum(len(report.steps) for report in reports if report.stream == consumer._id)


def make_rows(context, sizes):
    numbers = [context.recorder.unique() for _ in sizes]
    payloads = [random_payload(context.random, size) for size in sizes]
    rows = [[n, digest(x, {"n": n})] for n, x in zip(numbers, payloads, strict=True)]
    return {"n": numbers, "x": payloads}, rows


def with_tags(data):
    return {"data": data, "tags": [{"n": n, "priority": 1 + n % 5} for n in data["n"]]}


def describe(batch, meta):
    real = [row for row, padding in enumerate(meta.padding) if not padding]
    numbers, x = batch["n"].tolist(), batch["x"]
    payloads = np.split(x.values().numpy(), x.offsets().tolist()[1:-1])
    rewards = batch["reward"].tolist() if "reward" in meta.fields else [None] * len(meta)
    return {
        "step": meta.step,
        "rows": [[numbers[row], digest(payloads[row], meta.tags[row])] for row in real],
        "ids": [meta.ids[row] for row in real],
        "rewards": [rewards[row] for row in real],
        "versions": [meta.versions[row] for row in real],
    }


async def warm_up(storage, folder):
    """Import in the parent all that a first batch does, which would take each child a second."""
    for module in ("multiprocessing.popen_fork", "numpy.ma", "tqasync.samplers.group"):
        importlib.import_module(module)
    async with (
        tqasync.open(storage) as tq,
        tq.feed("p", [{"x": np.ones(n)} for n in (1, 2)]) as feed,
    ):
        await feed.wait()
        await tq.get(await tq.find("p"))
        await tq.checkpoint(folder / "warm-up")
