"""The systems that are measured, one file each."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from benchmarks.link import Link
from benchmarks.ray_cluster import ClusterAddress, ray_cluster
from benchmarks.systems.protocols import System
from benchmarks.systems.ray_store import RayStore
from benchmarks.systems.redis_streams import RedisStreams
from benchmarks.systems.torch_queue import TorchQueue
from benchmarks.systems.tqasync import Tqasync, TqasyncOnLink, TqasyncOnRedis
from benchmarks.systems.transfer_queue import TransferQueue
from benchmarks.worker import Worker

BULK = ("dense", "mixed")
SMALL = ("rollout1", "rollout64", "wake", "backlog")
# A peer has no writer, so this repeats its `rollout1`, which only a quick one has the time for.
BUFFERED = ("rollout1_writer",)
# These run between two network namespaces, and all others on one host.
ON_LINK = ("multimodal",)
ON_ONE_HOST = (*BULK, *SMALL, *BUFFERED)


@dataclass
class Resources:
    """What systems are built from: a storage URL, any link, and Ray, which starts on first use."""

    stack: ExitStack
    storage: str
    link: Link | None

    @cached_property
    def ray(self) -> Worker[ClusterAddress]:
        return self.stack.enter_context(ray_cluster(self.link))


@dataclass(frozen=True)
class SystemSpec:
    """How to build a system, and which workloads to give it.

    `workloads` are those that it can run. A run that names no system gives it only the `default`
    ones, to save time.
    """

    build: Callable[[Resources], System]
    workloads: Collection[str]
    default: Collection[str] | None = None

    def takes_part(self, workload: str, *, named: bool) -> bool:
        return workload in (self.workloads if named else self.default or self.workloads)


def _between_hosts(resources: Resources) -> System:
    if resources.link:
        return TqasyncOnLink(resources.link)
    return Tqasync("memory://", shared_memory=False)


# Those on Ray come first, since Ray gives up on a start that other processes slow down.
SYSTEMS = {
    "transferqueue": SystemSpec(
        lambda resources: TransferQueue(resources.ray), (*BULK, *SMALL, *ON_LINK)
    ),
    # Ray passes small values within its calls, and not through its object store.
    "ray": SystemSpec(lambda resources: RayStore(resources.ray, owned=True), (*BULK, *ON_LINK)),
    "ray-read-only": SystemSpec(lambda resources: RayStore(resources.ray, owned=False), BULK),
    # A plain queue hands on whole messages, so it has no backlog of rows to choose a batch from.
    "torch-queue": SystemSpec(lambda resources: TorchQueue(), {*BULK, *SMALL} - {"backlog"}),
    "redis-streams": SystemSpec(lambda resources: RedisStreams(), (*SMALL, *BUFFERED)),
    "tqasync": SystemSpec(lambda resources: Tqasync(resources.storage), ON_ONE_HOST),
    "tqasync-hosts": SystemSpec(_between_hosts, (*ON_ONE_HOST, *ON_LINK)),
    "tqasync-views": SystemSpec(
        lambda resources: Tqasync("memory://", copy=False), ON_ONE_HOST, default=BULK
    ),
    "tqasync-redis": SystemSpec(
        lambda resources: TqasyncOnRedis(), ON_ONE_HOST, default=["rollout64"]
    ),
}
