"""Runs a feed worker as a Ray actor. Only jobs and answers go through Ray, and no rows."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple, cast

import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tqasync._async.tasks import TaskSet
from tqasync._async.threads import GRACE
from tqasync._feeds.worker import Job, WorkerConfig, WorkerDied, WorkerMain, WorkFailed
from tqasync._formatting import abbreviate
from tqasync._ray_compat import SHOW_ALL_GPUS
from tqasync.errors import ConfigError

_KILL_TIMEOUT = 10.0
"""Seconds that Ray has to confirm a death."""


class Node(NamedTuple):
    id: str
    cpus: float
    gpus: int


def cluster() -> list[Node]:
    """The live nodes of the Ray cluster."""
    if not ray.is_initialized():
        raise ConfigError("Remote workers need a Ray cluster: call ray.init() first")
    nodes = ray.nodes()  # type: ignore[no-untyped-call]
    alive = [(node["NodeID"], node["Resources"]) for node in nodes if node["Alive"]]
    return sorted(Node(id, totals.get("CPU", 0), int(totals.get("GPU", 0))) for id, totals in alive)


def choose_nodes(nodes: list[Node], ids: Sequence[str] | None, near: list[Node]) -> list[Node]:
    """Choose the workers' nodes: those that `ids` names, or else those `near` ranks, or else all.

    A head node with no CPUs is meant to run no work, and is used only if no node has any.
    """
    if not ids:
        return near or [node for node in nodes if node.cpus] or nodes
    by_id = {node.id: node for node in nodes}
    if unknown := [id for id in ids if id not in by_id]:
        raise ConfigError(
            f"nodes names {unknown[0]!r}, which is no live node of this Ray cluster; "
            f"its nodes are {abbreviate(by_id, len(by_id))}"
        )
    return [by_id[id] for id in ids]


class RayWorker:
    """The pool's handle on a Ray actor.

    The actor reserves no CPU or GPU of Ray's, so that a pool never keeps training from starting.
    """

    def __init__(self, node: str, pinned: bool, config: WorkerConfig) -> None:
        self._config = config
        self._node = node
        self._pinned = pinned
        self._actor: Any = None
        self._launched = False

    async def launch(self) -> None:
        # Ray may ignore a soft wish, so only a node that has died is given up.
        soft = not self._pinned and all(node.id != self._node for node in cluster())
        strategy = NodeAffinitySchedulingStrategy(self._node, soft=soft)
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": strategy}
        if self._config.device.type == "cuda":
            options["runtime_env"] = {"env_vars": SHOW_ALL_GPUS}
        self._actor = ray.remote(FeedWorker).options(max_concurrency=1 << 16, **options).remote()
        await self._call(self._actor.launch.remote(self._config))
        self._launched = True

    async def sample_datasets(self) -> dict[str, str]:
        return cast(dict[str, str], await self._call(self._actor.sample_datasets.remote()))

    async def start(self) -> None:
        await self._call(self._actor.start.remote())

    async def process(self, job: Job) -> int:
        return cast(int, await self._call(self._actor.process.remote(job)))

    async def checksum(self, job: Job) -> int:
        return cast(int, await self._call(self._actor.checksum.remote(job)))

    async def ping(self) -> None:
        await self._call(self._actor.ping.remote())

    async def aclose(self) -> None:
        actor, self._actor = self._actor, None
        if actor is None or not ray.is_initialized():
            return
        with suppress(RayError, TimeoutError):
            async with asyncio.timeout(GRACE if self._launched else 0):
                await actor.stop.remote()
        death = actor.wait_forever.remote()
        ray.kill(actor)
        with suppress(RayError, TimeoutError):
            async with asyncio.timeout(_KILL_TIMEOUT):
                await death

    async def _call(self, answer: Any) -> object:
        try:
            outcome: object = await answer
        except RayTaskError as error:
            raise WorkFailed(f"worker {self._config.id} failed: {error}") from None
        except RayActorError as error:
            raise WorkerDied(f"worker {self._config.id}, a Ray actor, died: {error}") from None
        if isinstance(outcome, str):
            raise WorkFailed(outcome)
        if isinstance(outcome, WorkerDied):
            raise outcome
        return outcome


class FeedWorker:
    """The actor. It returns a failure, as text or a `WorkerDied`: Ray wraps what is raised."""

    def __init__(self) -> None:
        self._tasks = TaskSet()

    async def launch(self, config: WorkerConfig) -> object:
        self._main = WorkerMain(config)
        return await self._attempt(self._main.launch())

    async def sample_datasets(self) -> object:
        return await self._attempt(self._main.sample_datasets())

    async def start(self) -> object:
        return await self._attempt(self._main.start())

    async def process(self, job: Job) -> object:
        return await self._attempt(self._main.process(job))

    async def checksum(self, job: Job) -> object:
        return await self._attempt(self._main.checksum(job))

    async def ping(self) -> None:
        pass

    async def stop(self) -> None:
        await self._tasks.cancel()
        await self._main.aclose()

    async def wait_forever(self) -> None:
        """End only with the actor, which lets its owner wait for the actor's death."""
        await asyncio.Event().wait()

    async def _attempt(self, work: Any) -> object:
        task = self._tasks.start(work)
        await asyncio.wait([task])
        error = "the worker was stopped" if task.cancelled() else task.exception()
        if isinstance(error, WorkerDied):
            return error
        return str(error) if error else task.result()
