"""The named Ray actor that stands for TransferQueue's controller."""

from contextlib import AsyncExitStack

from omegaconf import DictConfig

from tqasync._async.portal import LoopThread
from tqasync._net.address import Address
from tqasync._settings import Settings
from tqasync.integrations.ray import _deployment as deployment
from tqasync.integrations.ray.actors import node_address
from tqasync.integrations.transfer_queue import _config as configs
from tqasync.integrations.transfer_queue._index_service import serve_index
from tqasync.integrations.transfer_queue.store import SAMPLERS

NAME = "TransferQueueController"
NAMESPACE = "transfer_queue"
QUEUE = "transfer_queue"


class TransferQueueController:
    """Launches the queue and serves the index service. The queue's actors end with this one."""

    def __init__(self, config: DictConfig, reservation: int | None) -> None:
        self._config = config
        self._thread = LoopThread("transfer-queue-index")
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
        arguments["samplers"] = SAMPLERS | (arguments.get("samplers") or {})
        launched = self._stack.enter_context(deployment.launch(name=QUEUE, **arguments))
        address = launched.address
        settings = Settings.load(
            host=node_address(),
            port=0,
            **{name: arguments.get(name) for name in ("tls_cert", "tls_key")},
        )
        server = serve_index(
            address,
            settings,
            configs.sampler_of(config),
            polling=bool(config.controller.polling_mode),
            row_limit=config.backend.SimpleStorage.total_storage_size,
            reservation=reservation,
        )
        info = self._thread.call(self._stack.enter_async_context(server))
        config.controller.zmq_info = config.backend.SimpleStorage.zmq_info = info
        if config.metrics.enabled:
            config.metrics.endpoint = Address.parse(address).endpoint


def _node_memories() -> list[float]:
    """Each live node's memory in bytes, with its object store."""
    nodes = [node["Resources"] for node in deployment.live_nodes()]
    return [node.get("memory", 0) + node.get("object_store_memory", 0) for node in nodes]
