"""The systems that are measured, one file each."""

from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

from benchmarks.contenders.protocols import Contender
from benchmarks.contenders.ray_store import RayStore
from benchmarks.contenders.torch_queue import TorchQueue
from benchmarks.contenders.tqasync import Tqasync, TqasyncOnRedis
from benchmarks.contenders.transfer_queue import TransferQueue
from benchmarks.ray_cluster import Directions, ray_cluster
from benchmarks.worker import Worker

# Ray passes small values within its calls, and not through its object store.
BULK = ("dense", "mixed")
# A plain queue hands on whole messages, so it has no backlog of rows to choose a batch from.
WITHOUT_BACKLOG = (*BULK, "rollout1", "rollout64", "wake")


@dataclass
class Venue:
    """What contenders are built from."""

    stack: ExitStack
    storage: str

    @cached_property
    def ray(self) -> Worker[Directions]:
        return self.stack.enter_context(ray_cluster())


@dataclass(frozen=True)
class Entry:
    """It can run `workloads`, or any. To keep it short, a run of all contenders has the `usual`."""

    build: Callable[[Venue], Contender]
    workloads: Collection[str] | None = None
    usual: Collection[str] | None = None

    def runs(self, workload: str, *, named: bool) -> bool:
        chosen = self.workloads if named else self.usual or self.workloads
        return chosen is None or workload in chosen


# Those on Ray come first, since Ray gives up on a start that other processes slow down.
CONTENDERS = {
    "transferqueue": Entry(lambda venue: TransferQueue(venue.ray)),
    "ray": Entry(lambda venue: RayStore(venue.ray, owned=True), BULK),
    "ray-read-only": Entry(lambda venue: RayStore(venue.ray, owned=False), BULK),
    "torch-queue": Entry(lambda venue: TorchQueue(), WITHOUT_BACKLOG),
    "tqasync": Entry(lambda venue: Tqasync(venue.storage)),
    "tqasync-views": Entry(lambda venue: Tqasync("memory://", copy=False), usual=BULK),
    "tqasync-http": Entry(lambda venue: Tqasync("memory://", shared_memory=False), usual=["dense"]),
    "tqasync-redis": Entry(lambda venue: TqasyncOnRedis(), usual=["rollout64"]),
}
