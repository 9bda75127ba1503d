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

from benchmarks.offline_ray import keep_ray_offline
from benchmarks.worker import Worker


@dataclass(frozen=True)
class ClusterAddress:
    """What a process needs to join the cluster."""

    home: Path
    address: str

    @contextmanager
    def join(self) -> Iterator[None]:
        _configure(self.home)
        import ray

        with ray.init(self.address, logging_level=ERROR, log_to_driver=False, namespace="bench"):
            yield


@contextmanager
def ray_cluster() -> Iterator[Worker[ClusterAddress]]:
    """Yield the worker that owns Ray and any actors, so that no producer or consumer has to."""
    with TemporaryDirectory() as home, Worker("Ray's host", partial(_host, Path(home))) as host:
        yield host


@asynccontextmanager
async def _host(home: Path) -> AsyncIterator[ClusterAddress]:
    _configure(home)
    import ray

    options = {"num_cpus": 8, "include_dashboard": False, "namespace": "bench"}
    with ray.init("local", logging_level=ERROR, **options) as started:
        yield ClusterAddress(home, started.address_info["address"])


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
