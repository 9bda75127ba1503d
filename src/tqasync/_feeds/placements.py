"""Decides where a feed's workers run: in this process, in child processes, or as Ray actors."""

import logging
import multiprocessing
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from importlib.util import find_spec
from math import ceil, inf
from typing import NamedTuple, TypeAlias

import torch

from tqasync import _checks as checks
from tqasync._client.fetch.device import DeviceMover
from tqasync._feeds.process_worker import ProcessLauncher
from tqasync._feeds.worker import Worker, WorkerConfig
from tqasync._sizes import parse_size
from tqasync.errors import ConfigError

logger = logging.getLogger("tqasync.feeds.pool")

BUFFER = 64 << 20
CPU = torch.device("cpu")

Device: TypeAlias = torch.device | str | int


class ReservedResources(NamedTuple):
    """What a placement must respect: the resources of training, and the nodes that it is on."""

    cpus: float = 0
    gpus: float = 0
    nodes: tuple[str, ...] = ()
    held_gpus: frozenset[tuple[str, int]] = frozenset()
    """The node and the index of each GPU that Ray has given to an actor."""

    own_node: str = ""
    max_cpus: float | None = None
    max_gpus: float | None = None

    def free_gpus(self, node: str, first: int, count: int) -> list[int]:
        """The GPUs of a node, from `first` on, that no actor holds."""
        return [gpu for gpu in range(first, count) if (node, gpu) not in self.held_gpus]


class WorkerSlot(NamedTuple):
    """One worker's device, and how to create the worker: at first, and after each death."""

    device: torch.device
    create: Callable[[WorkerConfig], Worker] | None = None
    """None for a worker in the pool's own process."""


class Placement(ABC):
    """Decides how many workers a feed has, and where each runs."""

    concurrency: int | None

    @property
    def buffer(self) -> int:
        """How many bytes the feed may be ahead of its consumers."""
        return BUFFER

    def check_gpu_limit(self, max_gpus: float | None) -> None:  # noqa: B027 - most name no GPU
        """Refuse a limit that the devices which were named exceed."""

    @abstractmethod
    def worker_slots(self, reserved: ReservedResources) -> list[WorkerSlot]:
        """One slot for each worker. This starts nothing, but may block to look up resources."""


@dataclass(frozen=True)
class Collocated(Placement):
    """One worker in this process, which prepares `concurrency` batches at a time.

    A sync transform runs on threads, and an async one on the loop that opened the feed.
    """

    concurrency: int = 1

    def __post_init__(self) -> None:
        checks.integer("concurrency", self.concurrency)

    def worker_slots(self, reserved: ReservedResources) -> list[WorkerSlot]:
        return [WorkerSlot(CPU)]


@dataclass(frozen=True)
class _OutOfProcess(Placement):
    """The arguments that `Processes` and `Remote` share."""

    num_workers: int
    _: KW_ONLY
    concurrency: int | None = None
    devices: Sequence[Device] | Device | None = None
    buffer_size: int | str | None = None

    def __post_init__(self) -> None:
        checks.integer("num_workers", self.num_workers)
        checks.integer_or_none("concurrency", self.concurrency)
        _ = self.buffer, self._devices

    @property
    def buffer(self) -> int:
        size = self.buffer_size
        return BUFFER * self.num_workers if size is None else parse_size(size)

    @property
    def _devices(self) -> list[torch.device] | None:
        given = self.devices
        if given is None:
            return None
        ids = [given] if isinstance(given, Device) else checks.list_of("devices", given)
        try:
            devices = [torch.device(f"cuda:{id}" if isinstance(id, int) else id) for id in ids]
        except (RuntimeError, TypeError) as error:
            raise ConfigError(f"devices={given!r} names no torch devices: {error}") from None
        if not devices:
            raise ConfigError('devices is empty: give ["cpu"], or None for the visible GPUs')
        return devices

    def _worker_count(self, cpus: float, reserved: ReservedResources) -> int:
        """`num_workers`, cut down to `max_cpus` and to what training leaves, but at least one."""
        left = cpus - reserved.cpus if reserved.cpus else inf
        limit = inf if reserved.max_cpus is None else reserved.max_cpus
        return max(1, int(min(self.num_workers, left, limit)))

    def check_gpu_limit(self, max_gpus: float | None) -> None:
        gpus = {device for device in self._devices or () if device.type != "cpu"}
        if max_gpus is not None and len(gpus) > ceil(max_gpus):
            raise ConfigError(
                f"devices={self.devices!r} names more GPUs than max_gpus={max_gpus}: "
                "name fewer, or raise the limit"
            )

    def _device(self, index: int, free_gpus: list[int]) -> torch.device:
        devices = self._devices or [torch.device("cuda", gpu) for gpu in free_gpus] or [CPU]
        return devices[index % len(devices)]


@dataclass(frozen=True, kw_only=True)
class Processes(_OutOfProcess):
    """Workers in child processes.

    Args:
        num_workers: How many there are.
        concurrency: How many calls of the transform each makes at once. By default that is one
            for a sync transform, and four for an async one.
        devices: The workers take these in turn: by default the visible GPUs, or else the CPU.
        buffer_size: How far the feed may be ahead of its consumers, by default 64 MiB a worker.
        start_method: "fork", "spawn" or "forkserver". By default it is Python's, except that a
            worker that needs a GPU is spawned.
    """

    start_method: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        methods = (None, *multiprocessing.get_all_start_methods())
        checks.one_of("start_method", self.start_method, methods)

    def worker_slots(self, reserved: ReservedResources) -> list[WorkerSlot]:
        cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        visible = 0 if self.devices else torch.cuda.device_count()
        gpus = reserved.free_gpus(reserved.own_node, ceil(reserved.gpus), visible)
        gpus = gpus if reserved.max_gpus is None else gpus[: ceil(reserved.max_gpus)]
        count = self._worker_count(cpus or 1, reserved)
        devices = [self._device(index, gpus) for index in range(count)]
        for device in dict.fromkeys(devices):
            try:
                DeviceMover.check(str(device))
            except ConfigError as error:  # a transform need not use its device
                logger.warning("a feed's worker cannot use its device: %s", error)
        return [
            WorkerSlot(device, ProcessLauncher(self.start_method, bool(self.devices)))
            for device in devices
        ]


@dataclass(frozen=True, kw_only=True)
class Remote(_OutOfProcess):
    """As `Processes`, with Ray actors: on `nodes` (Ray's ids) in turn, or spread over all."""

    nodes: Sequence[str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.nodes is not None and not checks.list_of("nodes", self.nodes):
            raise ConfigError("nodes is empty: give Ray's ids of some nodes, or None for all")

    def worker_slots(self, reserved: ReservedResources) -> list[WorkerSlot]:
        if find_spec("ray") is None:
            raise ConfigError("Remote workers need Ray: pip install 'tqasync[ray]'")
        from tqasync._feeds import ray_worker

        cluster = ray_worker.cluster()
        near = [node for node in cluster if node.id in reserved.nodes]
        nodes = ray_worker.choose_nodes(cluster, self.nodes, near)
        training = [node for node in near or cluster if node.gpus]
        slots = []
        used: set[tuple[str, int]] = set()  # the GPUs of the slots so far
        for index in range(self._worker_count(sum(node.cpus for node in cluster), reserved)):
            index_on_node, nth = divmod(index, len(nodes))
            node = nodes[nth]
            taken = ceil(reserved.gpus / len(training)) if node in training else 0
            gpus = reserved.free_gpus(node.id, taken, node.gpus)
            if reserved.max_gpus is not None and len(used) >= reserved.max_gpus:
                gpus = [gpu for gpu in gpus if (node.id, gpu) in used]
            device = self._device(index if self.devices else index_on_node, gpus)
            if device.type == "cuda":
                used.add((node.id, device.index))
            create = partial(ray_worker.RayWorker, node.id, bool(self.nodes))
            slots.append(WorkerSlot(device, create))
        return slots
