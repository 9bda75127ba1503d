"""Starts and stops the system with `init` and `close`, and keeps one client for the process."""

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
from tqasync.integrations.transfer_queue._connection import ShimConnection
from tqasync.integrations.transfer_queue.client import TransferQueueClient

_STOP_SECONDS = 30.0


class _ProcessState:
    """This process's client, with the controller actor and the config that it belongs to."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.client: TransferQueueClient | None = None
        self.controller: Any = None
        self.config: DictConfig | None = None
        os.register_at_fork(after_in_child=self._renew_lock)

    def attach(self) -> bool:
        """Connect to the cluster's controller actor, and return whether there is one."""
        try:
            controller = ray.get_actor(actor.NAME, namespace=actor.NAMESPACE)
        except ValueError:
            self.detach()
            return False
        # Ray reuses its workers, so this process's client may belong to a closed system.
        if self.client is None or controller != self.controller:
            self.connect(controller)
        elif self.client._last_conn.closed:
            self.connect(self.controller)  # unlike a handle found by name, it keeps the actor alive
        return True

    def connect(self, controller: Any) -> None:
        self.detach()
        try:
            config = controller.get_config.remote().future().result()
        except RayTaskError as error:
            raise error.cause from error
        self.client = TransferQueueClient(f"client-{os.getpid()}", config.controller.zmq_info)
        # An actor that this process made lives only as long as a handle to it does.
        self.controller, self.config = controller, config

    def detach(self) -> None:
        client, self.client, self.controller, self.config = self.client, None, None, None
        if client:
            client.close()

    def _renew_lock(self) -> None:
        self.lock = threading.RLock()


# TransferQueue's functions take no client, so the layer has to keep one for the process.
_process = _ProcessState()


def init(conf: Any = None) -> Any:
    """Start the system with this config, a dict or OmegaConf's, and return the whole config.

    If the system runs already, only attach this process, and return `conf` as it was given.
    """
    with _process.lock:
        if _process.attach():
            return conf
        config = configs.with_defaults(conf)
        configs.sampler_of(config)  # refuses a bad sampler before any actor starts
        actor_class = ray.remote(actor.TransferQueueController).options(
            name=actor.NAME, namespace=actor.NAMESPACE, num_cpus=0
        )
        reservation = configs.reservation()
        try:
            controller = actor_class.remote(config, reservation)
        except ValueError:  # another process was quicker
            if _process.attach():
                return _process.config
            raise
        try:
            _process.connect(controller)
        except BaseException:
            _stop(controller)
            raise
        return _process.config


def close() -> None:
    """Stop the system for every process, and remove its actors."""
    with _process.lock:
        controller = _process.controller
        _process.detach()
        if controller is not None and ray.is_initialized():
            _stop(controller)


def get_client() -> TransferQueueClient:
    """This process's client, after `init`."""
    if _process.client is None:
        raise AssertionError("TransferQueue has not been initialized: call init() first")
    return _process.client


def get_metrics_endpoint() -> str | None:
    """The host and port that serve /metrics, if the config has `metrics.enabled`."""
    with _process.lock:
        if _process.config is None:
            _process.attach()
        return _process.config.metrics.get("endpoint") if _process.config else None


def attached_connection() -> ShimConnection:
    """This process's connection, attaching first if need be: keyed calls need no `init`."""
    if _process.client is None:
        with _process.lock:
            _process.attach()
    return get_client()._conn


def _stop(controller: Any) -> None:
    with suppress(RayError):
        ray.get(controller.shutdown.remote(), timeout=_STOP_SECONDS)
    remove(controller)
