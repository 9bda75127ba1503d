"""`init`, `close`, and the one client that they keep for a process."""

import os
import threading
from contextlib import suppress
from typing import Any

import ray
from omegaconf import DictConfig
from ray.exceptions import RayError, RayTaskError

from tqasync.integrations.ray._deployment import remove
from tqasync.integrations.transfer_queue import _config as configs
from tqasync.integrations.transfer_queue import actor
from tqasync.integrations.transfer_queue.client import TransferQueueClient

_STOP_SECONDS = 30.0
_NOT_INITIALIZED = "TransferQueue has not been initialized: call init() first"


class Session:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._client: TransferQueueClient | None = None
        self._controller: Any = None
        self._config: DictConfig | None = None
        os.register_at_fork(after_in_child=self._renew_lock)

    def init(self, conf: Any = None) -> Any:
        with self._lock:
            if self._attach():
                return conf
            config = configs.with_defaults(conf)
            configs.sampler_of(config)
            named = ray.remote(actor.TransferQueueController).options(
                name=actor.NAME, namespace=actor.NAMESPACE, num_cpus=0
            )
            reservation = configs.reservation()
            try:
                controller = named.remote(config, reservation)
            except ValueError:  # another process was quicker
                if self._attach():
                    return self._config
                raise
            try:
                self._join(controller)
            except BaseException:
                _stop(controller)
                raise
            return self._config

    def close(self) -> None:
        with self._lock:
            controller = self._controller
            self._detach()
            if controller is not None and ray.is_initialized():
                _stop(controller)

    def get_client(self) -> TransferQueueClient:
        if self._client is None:
            raise AssertionError(_NOT_INITIALIZED)
        return self._client

    def get_metrics_endpoint(self) -> str | None:
        with self._lock:
            if self._config is None:
                self._attach()
            return self._config.metrics.get("endpoint") if self._config else None

    def attached_client(self) -> TransferQueueClient:
        """For keyed calls, which need no `init` in a process of their own."""
        if self._client is None:
            with self._lock:
                self._attach()
        return self.get_client()

    def _attach(self) -> bool:
        try:
            controller = ray.get_actor(actor.NAME, namespace=actor.NAMESPACE)
        except ValueError:
            self._detach()
            return False
        # Ray reuses its workers, so this one's client may be of a system that was closed.
        if self._client is None or controller != self._controller:
            self._join(controller)
        return True

    def _join(self, controller: Any) -> None:
        self._detach()
        try:
            config = controller.get_config.remote().future().result()
        except RayTaskError as error:
            raise error.cause from error
        self._client = TransferQueueClient(f"client-{os.getpid()}", config.controller.zmq_info)
        # An actor that this process made lives only as long as a handle to it does.
        self._controller, self._config = controller, config

    def _detach(self) -> None:
        client, self._client, self._controller, self._config = self._client, None, None, None
        if client:
            client.close()

    def _renew_lock(self) -> None:
        self._lock = threading.RLock()


def _stop(controller: Any) -> None:
    with suppress(RayError):
        ray.get(controller.shutdown.remote(), timeout=_STOP_SECONDS)
    remove(controller)
