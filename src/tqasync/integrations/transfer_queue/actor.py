"""The named actor. It launches the queue, whose actors then live and die with it."""

from contextlib import AsyncExitStack
from typing import Any

import ray
from omegaconf import DictConfig

from tqasync._async.tasks import LoopThread
from tqasync._net.address import Address
from tqasync._settings import Settings
from tqasync.integrations.ray import _deployment as deployment
from tqasync.integrations.ray.actors import node_address
from tqasync.integrations.transfer_queue import _config as configs
from tqasync.integrations.transfer_queue._index_client import serve_index

NAME = "TransferQueueController"
NAMESPACE = "transfer_queue"
QUEUE = "transfer_queue"


class TransferQueueController:
    def __init__(self, config: DictConfig, reservation: int | None) -> None:
        self._config = config
        self._thread = LoopThread("transfer-queue-desk")
        self._stack = AsyncExitStack()
        self._failure: Exception | None = None
        try:
            self._start(reservation or configs.reservation() or 1)
        except Exception as error:  # noqa: BLE001 - Ray would report it only as a dead actor
            self._failure = error

    def get_config(self) -> DictConfig:
        """The whole config, from which any process can make a client or a dataset."""
        if self._failure:
            raise self._failure
        return self._config

    def shutdown(self) -> None:
        self._thread.call(self._stack.aclose())

    def _start(self, reservation: int) -> None:
        config, arguments = self._config, configs.launch_arguments(self._config, _node_memories())
        launched = self._stack.enter_context(deployment.launch(name=QUEUE, **arguments))
        address = launched.address
        settings = Settings.load(
            host=node_address(),
            port=0,
            **{name: arguments.get(name) for name in ("tls_cert", "tls_key")},
        )
        counter = serve_index(
            address,
            settings,
            configs.sampler_of(config),
            polling=bool(config.controller.polling_mode),
            row_limit=configs.row_limit(config),
            reservation=reservation,
        )
        info = self._thread.call(self._stack.enter_async_context(counter))
        config.controller.zmq_info = config.backend.SimpleStorage.zmq_info = info
        if config.metrics.enabled:
            config.metrics.endpoint = Address.parse(address).endpoint


def _node_memories() -> list[float]:
    nodes: list[dict[str, Any]] = ray.nodes()  # type: ignore[no-untyped-call]
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    return [it.get("memory", 0) + it.get("object_store_memory", 0) for it in resources]
