"""A `DataConfig` for Ray Train, so that `ray.train.get_dataset_shard` returns tqasync's shards."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Unpack

import ray
import ray.train

from tqasync import sync
from tqasync._feeds import config
from tqasync._feeds.config import AnyOptions
from tqasync._feeds.ray_worker import cluster
from tqasync._ray_compat import held_gpus, trainer_dataset_names
from tqasync._settings import CONTROLLER_SETTINGS, OpenSettings, Settings, StrPath
from tqasync.integrations.ray.actors import node_address


class _QueueSettings(OpenSettings, total=False):
    """The keywords of `tqasync.open`, or an `address` to connect to."""

    address: str | None
    storage: StrPath | None


class DataConfig(ray.train.DataConfig):
    """A trainer's `dataset_config`, with the arguments of `tqasync.DataConfig` and of `connect`.

    The trainer's `datasets` may be any sources. Without an `address`, a queue is opened with these
    `settings` in the actor where Ray Train keeps its datasets, and ends with that actor.

    Args:
        datasets_to_split: As in `tqasync.DataConfig`.
        execution_options: As in `tqasync.DataConfig`.
        enable_shard_locality: As in `tqasync.DataConfig`.
        **settings: An `address` with the settings of `tqasync.connect`, or those of `tqasync.open`.

    Raises:
        ConfigError: An argument or a setting is wrong.
    """

    def __init__(
        self,
        datasets_to_split: Literal["all"] | Iterable[str] = "all",
        execution_options: "AnyOptions | Mapping[str, AnyOptions] | None" = None,
        enable_shard_locality: bool = True,
        **settings: Unpack[_QueueSettings],
    ) -> None:
        # Ray would hold every rank back until rank 0 asks for a dataset that it thinks is split.
        super().__init__(datasets_to_split=[], enable_shard_locality=enable_shard_locality)
        self._config = config.DataConfig(
            datasets_to_split, execution_options, enable_shard_locality
        )
        self._settings: dict[str, Any] = dict(settings)
        if address := Settings.load(**settings).address:
            if not settings.get("address"):  # it is from the environment, so nothing is opened
                for name in CONTROLLER_SETTINGS:
                    self._settings.pop(name, None)
            self._settings["address"] = address.get_secret_value()
        self._queue: sync.Queue | None = None
        self._managers: list[sync.DatasetManager] = []

    @staticmethod
    def default_ingest_options() -> Any:
        """As `tqasync.DataConfig.default_ingest_options`."""
        return config.DataConfig.default_ingest_options()

    def set_train_total_resources(self, cpus: float, gpus: float) -> None:
        """As `tqasync.DataConfig.set_train_total_resources`."""
        self._config.set_train_total_resources(cpus, gpus)

    def configure(
        self,
        datasets: dict[str, Any],
        world_size: int,
        worker_handles: Any = None,
        worker_node_ids: Sequence[str] | None = None,
        **kwargs: Any,
    ) -> list[dict[str, Any]]:
        """Return each worker's shards, by name. Ray calls this for one dataset at a time."""
        if names := trainer_dataset_names():
            self._config._check_names(names)
        self._queue = self._queue or self._open()
        manager = sync.DatasetManager(
            self._queue,
            datasets,
            _SubsetConfig(self._config, self.default_ingest_options()),
            world_size,
            worker_node_ids=worker_node_ids,
            key=secrets.token_hex(8),  # a restarted run must not join the one that it replaces
        )
        self._managers.append(manager.__enter__())
        return [
            {name: manager.get_dataset_shard(name, rank) for name in datasets}
            for rank in range(world_size)
        ]

    def _open(self) -> sync.Queue:
        if self._settings.get("address"):
            return sync.connect(**self._settings)
        settings = dict(self._settings)
        if ray.is_initialized() and len(cluster()) > 1:
            settings.setdefault("host", node_address())
        return sync.open(**settings)


class _SubsetConfig(config.DataConfig):
    """A copy of a config for some of its datasets, which accepts the names of the others."""

    def __init__(self, whole: config.DataConfig, default: Any) -> None:
        vars(self).update(vars(whole), default_ingest_options=lambda: default)
        if ray.is_initialized():
            # Ray 2.61 does not tell what training has reserved, but its workers have started.
            node = ray.get_runtime_context().get_node_id()
            self._training = self._training._replace(held_gpus=held_gpus(), own_node=node)

    def _check_names(self, datasets: object) -> None:
        pass
