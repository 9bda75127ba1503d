"""Starts one local Ray cluster for all systems, since even an idle one takes processor time.

Ray is imported late, because it reads its settings on import.
"""

import asyncio
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import partial
from logging import ERROR
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.link import Host, Link
from benchmarks.offline_ray import keep_ray_offline
from benchmarks.worker import Worker

NODE_OPTIONS = {"num_cpus": 8, "include_dashboard": False}
# Of each node at the end of a link. It holds one run's rows several times over.
OBJECT_STORE_BYTES = 2 << 30


@dataclass(frozen=True)
class ClusterAddress:
    """What a process needs to join the cluster. `hosts` have a node each, if there are several."""

    home: Path
    address: str
    hosts: tuple[Host, ...] = ()

    @contextmanager
    def join(self) -> Iterator[None]:
        """Make this process, which has not imported Ray, a driver of the cluster."""
        _configure(self.home)
        with self._driver():
            yield

    @contextmanager
    def _driver(self) -> Iterator[None]:
        import ray

        # Namespaces share their list of processes, so Ray would take any node for the local one.
        node = next((host.ip for host in self.hosts if host.is_current), None)
        quiet = {"logging_level": ERROR, "log_to_driver": False}
        with ray.init(self.address, namespace="bench", _node_ip_address=node, **quiet):
            yield


@contextmanager
def ray_cluster(link: Link | None = None) -> Iterator[Worker[ClusterAddress]]:
    """Yield the worker that owns Ray and any actors, so that no producer or consumer has to.

    The cluster has one node, or one at each end of `link`, with the head on the consumer's host.
    """
    with TemporaryDirectory() as folder:
        home = Path(folder)
        if link:
            cluster = partial(_two_nodes, home, link.consumer, link.producer)
        else:
            cluster = partial(_one_node, home)
        with Worker("Ray's host", cluster, link and link.consumer.python) as host:
            yield host


@asynccontextmanager
async def _one_node(home: Path) -> AsyncIterator[ClusterAddress]:
    _configure(home)
    import ray

    with ray.init("local", logging_level=ERROR, namespace="bench", **NODE_OPTIONS) as started:
        yield ClusterAddress(home, started.address_info["address"])


@asynccontextmanager
async def _two_nodes(home: Path, head: Host, other: Host) -> AsyncIterator[ClusterAddress]:
    _configure(home)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    add_node = partial(cluster.add_node, object_store_memory=OBJECT_STORE_BYTES, **NODE_OPTIONS)
    try:
        add_node(node_ip_address=head.ip, no_monitor=True)
        with other.entered():
            add_node(node_ip_address=other.ip)
        address = ClusterAddress(home, cluster.address, (head, other))
        with address._driver():
            yield address
    finally:
        cluster.shutdown()


def _configure(home: Path) -> None:
    keep_ray_offline(home)
    # TransferQueue, whose actors inherit this, lowers its default of 8 to the same by itself, but
    # pays for a warning on every call.
    os.environ["TQ_NUM_THREADS"] = str(min(8, psutil.cpu_count(logical=False) or 1))


class Mailbox:
    """An actor that passes messages on. It is here so that its process need not import torch."""

    def __init__(self) -> None:
        self._messages: asyncio.Queue[object] = asyncio.Queue()

    async def send(self, message: object) -> None:
        self._messages.put_nowait(message)

    async def take(self) -> object:
        return await self._messages.get()
