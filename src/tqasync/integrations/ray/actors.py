"""The Ray actors of a queue: the controller, and a unit for each node. Neither imports torch."""

import asyncio
import logging
from collections.abc import Mapping
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Generic, TypeVar

import ray
from ray.exceptions import RayError

from tqasync._async.portal import LoopThread
from tqasync._net.address import Address
from tqasync._server.malloc import trimming_malloc
from tqasync._server.service import run_service
from tqasync._server.unit_process import run_unit
from tqasync._settings import Settings
from tqasync.errors import Disconnected
from tqasync.protocols import SamplerFactory

logger = logging.getLogger(__name__)

T = TypeVar("T")

NAMESPACE = "tqasync"
_RETRY_SECONDS = 1.0


def node_address() -> str:
    """The IP address at which the cluster's other nodes reach this one."""
    return str(ray.util.get_node_ip_address())  # type: ignore[no-untyped-call]


class _ServingActor(Generic[T]):
    """An actor that serves on its own thread from the start, since a restart brings no call."""

    def __init__(self) -> None:
        self._ready: Future[T] = Future()
        self._stopping = asyncio.Event()
        self._thread = LoopThread(type(self).__name__)
        self._serving = self._thread.submit(self._run())

    def ready(self) -> T:
        """Wait until the actor serves, or raise the error that kept it from starting."""
        return self._ready.result()

    def stop(self) -> None:
        async def request_stop() -> None:
            self._stopping.set()

        self._thread.call(request_stop())
        self._serving.result()

    async def _run(self) -> None:
        try:
            with trimming_malloc():
                await self._serve()
        except Exception as error:
            if self._ready.done():
                logger.exception("%s has failed", type(self).__name__)
            else:
                self._ready.set_exception(error)

    async def _serve(self) -> None:
        raise NotImplementedError

    async def _wait_for_stop(self, end: asyncio.Future[Any]) -> None:
        """Wait until `stop` is called or `end` is done."""
        stopping = asyncio.create_task(self._stopping.wait())
        await asyncio.wait([end, stopping], return_when=asyncio.FIRST_COMPLETED)
        stopping.cancel()


class Controller(_ServingActor[str]):
    """Runs the queue's controller. `ready` returns its address."""

    def __init__(self, settings: dict[str, Any], samplers: Mapping[str, SamplerFactory]) -> None:
        self._settings = {"host": node_address()} | settings
        self._samplers = samplers
        self._restarted = ray.get_runtime_context().was_current_actor_reconstructed
        super().__init__()

    async def _serve(self) -> None:
        settings = Settings.load(**self._settings)
        if self._restarted:  # its `state_dir` now has the restored rows, and must not be refused
            settings = settings.model_copy(update={"restore": None})
        async with run_service(settings, self._samplers) as service:
            self._ready.set_result(service.address.reveal())
            await self._wait_for_stop(service.stopped)


class Unit(_ServingActor[None]):
    """Runs a storage unit in its node's memory, and attaches again if the controller restarts."""

    def __init__(self, name: str, settings: dict[str, Any]) -> None:
        # Ray does not promise to keep a handle among the arguments until a restart needs it.
        self._controller = ray.get_actor(name, namespace=NAMESPACE)
        # Any address in the environment that it inherits is the controller's.
        host = node_address()
        self._settings = {"host": host, "advertise_host": host, "port": 0} | settings
        super().__init__()

    async def _serve(self) -> None:
        while not self._stopping.is_set():
            try:
                address = Address.parse(await self._controller.ready.remote())
                async with run_unit(address, Settings.load(**self._settings)) as attachment:
                    if not self._ready.done():
                        self._ready.set_result(None)
                    await self._wait_for_stop(attachment.ended)
            except (Disconnected, RayError):
                if not self._ready.done():
                    raise
                # Nothing tells when a controller that is gone for now can be reached again.
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._stopping.wait(), _RETRY_SECONDS)
