"""The torch.distributed job that this process is a rank of, and that job's key-value store."""

import asyncio
import atexit
import ipaddress
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any, Self, TypeVar

import torch.distributed as dist

from tqasync._async.threads import DaemonThreads
from tqasync.errors import ConfigError, Disconnected

logger = logging.getLogger("tqasync.client.connection")

T = TypeVar("T")


@dataclass(frozen=True)
class DistributedJob:
    """What torchrun's variables say of this process. Other launchers of torch set them too."""

    rank: int
    world_size: int
    master_addr: str
    """The name by which this process reaches rank 0's host, where the store is."""

    master_port: int
    on_one_host: bool
    has_agent_store: bool
    """Whether torchrun serves the store. If not, rank 0 does, as for `init_process_group`."""

    @classmethod
    def from_env(cls) -> Self | None:
        """Read the variables, or return None outside a job."""
        if os.environ.get("RANK") and os.environ.get("WORLD_SIZE"):
            rank, world_size = _integer("RANK"), _integer("WORLD_SIZE")
        elif dist.is_available() and dist.is_initialized():  # Lightning's launcher sets no RANK
            rank, world_size = dist.get_rank(), dist.get_world_size()
        else:
            return None
        if not 0 <= rank < world_size:
            raise ConfigError(f"RANK={rank} is out of range for WORLD_SIZE={world_size}")
        if world_size == 1:
            return cls(0, 1, "", 0, on_one_host=True, has_agent_store=False)
        if not (host := os.environ.get("MASTER_ADDR", "").strip("[]")):
            logger.warning(
                "this process is rank %d of %d, but has no MASTER_ADDR to find the others by, so "
                "it opens a queue of its own: use torchrun, or set MASTER_ADDR and MASTER_PORT",
                rank,
                world_size,
            )
            return None
        if os.environ.get("LOCAL_WORLD_SIZE"):
            on_one_host = _integer("LOCAL_WORLD_SIZE") == world_size
        else:
            on_one_host = _is_loopback(host) or os.environ.get("SLURM_JOB_NUM_NODES") == "1"
        has_agent_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        return cls(rank, world_size, host, _integer("MASTER_PORT"), on_one_host, has_agent_store)

    async def wildcard_host(self) -> str:
        """Where to listen so that `master_addr` leads there.

        On its own host that name often means loopback, so its address there will not do.
        """
        loop = asyncio.get_running_loop()
        try:
            await loop.getaddrinfo(self.master_addr, None, family=socket.AF_INET)
        except socket.gaierror:
            return "::"
        return "0.0.0.0"

    async def store_listens(self, timeout: float) -> bool:
        """Whether the store accepts connections. Torch's own wait for it cannot be cancelled."""
        try:
            async with asyncio.timeout(timeout):
                _, writer = await asyncio.open_connection(self.master_addr, self.master_port)
        except OSError:
            return False
        writer.transport.abort()
        return True


class JobStore:
    """The job's `TCPStore`, for callers on an event loop. No call waits for another rank."""

    _store: Any

    def __init__(self, job: DistributedJob) -> None:
        self._job = job
        self._thread = DaemonThreads(1, "tqasync-store")

    @classmethod
    @asynccontextmanager
    async def connect(cls, job: DistributedJob, timeout: float) -> AsyncIterator[Self]:
        """Connect for the block's duration. `timeout` also bounds each call."""
        store = cls(job)
        try:
            await store._run(partial(store._connect, timeout))
            yield store
        finally:
            await store._thread.aclose()

    async def get(self, keys: Iterable[str]) -> list[bytes | None]:
        """Each key's value, or None if it has none."""
        store = self._store
        return await self._run(lambda: [store.get(k) if store.check([k]) else None for k in keys])

    async def set(self, key: str, value: str) -> None:
        await self._run(partial(self._store.set, key, value))

    async def compare_set(self, key: str, expected: str, value: str) -> None:
        """Set the key, unless its value is no longer the expected one."""
        await self._run(partial(self._store.compare_set, key, expected, value))

    def _connect(self, timeout: float) -> None:
        job = self._job
        serves = job.rank == 0 and not job.has_agent_store
        self._store = store = dist.TCPStore(  # type: ignore[attr-defined]
            job.master_addr,
            job.master_port,
            is_master=serves,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            multi_tenant=True,  # so that `init_process_group` shares the server
        )
        if serves:  # keep the server until exit: another rank may be connecting to it at any time
            atexit.register(lambda: store)

    async def _run(self, call: Callable[[], T]) -> T:
        try:
            return await self._thread.run(call)
        except RuntimeError as error:
            raise unreachable_store(self._job, str(error).partition("\n")[0]) from None


def unreachable_store(job: DistributedJob, reason: str) -> Disconnected:
    return Disconnected(
        f"rank {job.rank} cannot use the job's store at {job.master_addr}:{job.master_port} "
        f"({reason}): check MASTER_ADDR and MASTER_PORT, and whether rank 0's host has failed"
    )


def _integer(variable: str) -> int:
    text = os.environ.get(variable, "")
    if not text.isdecimal():
        raise ConfigError(f"{variable} must be an integer, as torchrun sets it, not {text!r}")
    return int(text)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
