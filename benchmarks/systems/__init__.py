"""The systems that are measured, one file each."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from benchmarks.ray_cluster import ClusterAddress, ray_cluster
from benchmarks.systems.protocols import System
from benchmarks.systems.ray_store import RayStore
from benchmarks.systems.redis_streams import RedisStreams
from benchmarks.systems.torch_queue import TorchQueue
from benchmarks.systems.tqasync import Tqasync, TqasyncOnRedis
from benchmarks.systems.transfer_queue import TransferQueue
from benchmarks.worker import Worker

# Ray passes small values within its calls, and not through its object store.
BULK = ("dense", "mixed")
SMALL = ("rollout1", "rollout64", "wake", "backlog")
# A plain queue hands on whole messages, so it has no backlog of rows to choose a batch from.
WITHOUT_BACKLOG = (*BULK, "rollout1", "rollout64", "wake")


@dataclass
class Resources:
    """What systems are built from: the storage URL, and a Ray cluster that starts on first use."""

    stack: ExitStack
    storage: str

    @cached_property
    def ray(self) -> Worker[ClusterAddress]:
        return self.stack.enter_context(ray_cluster())


@dataclass(frozen=True)
class SystemSpec:
    """How to build a system, and which workloads to give it.

    `workloads` are those that it can run, by default all. A run that names no system gives it only
    the `default` ones, to save time.
    """

    build: Callable[[Resources], System]
    workloads: Collection[str] | None = None
    default: Collection[str] | None = None

    def takes_part(self, workload: str, *, named: bool) -> bool:
        chosen = self.workloads if named else self.default or self.workloads
        return chosen is None or workload in chosen


# Those on Ray come first, since Ray gives up on a start that other processes slow down.
SYSTEMS = {
    "transferqueue": SystemSpec(lambda resources: TransferQueue(resources.ray)),
    "ray": SystemSpec(lambda resources: RayStore(resources.ray, owned=True), BULK),
    "ray-read-only": SystemSpec(lambda resources: RayStore(resources.ray, owned=False), BULK),
    "torch-queue": SystemSpec(lambda resources: TorchQueue(), WITHOUT_BACKLOG),
    "redis-streams": SystemSpec(lambda resources: RedisStreams(), SMALL),
    "tqasync": SystemSpec(lambda resources: Tqasync(resources.storage)),
    "tqasync-views": SystemSpec(lambda resources: Tqasync("memory://", copy=False), default=BULK),
    "tqasync-hosts": SystemSpec(lambda resources: Tqasync("memory://", shared_memory=False)),
    "tqasync-redis": SystemSpec(lambda resources: TqasyncOnRedis(), default=["rollout64"]),
}
