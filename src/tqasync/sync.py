"""The blocking API: the same `Queue` without `await`.

It is safe from any thread, and inside a running loop.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from tqasync._api import connect as api
from tqasync._api import manager
from tqasync._feeds.config import DataConfig
from tqasync._feeds.shard import Shard
from tqasync._sync import Feed, FeedingTwin, Group, Queue, Stream
from tqasync.errors import ConfigError
from tqasync.protocols import SamplerFactory
from tqasync.rank import Rank

__all__ = ["DatasetManager", "Feed", "Group", "Queue", "Stream", "connect", "open"]


def open(
    storage: str | os.PathLike[str] | None = None,
    *,
    capacity: int | str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    restore: str | os.PathLike[str] | None = None,
    samplers: Mapping[str, SamplerFactory] | None = None,
    **settings: Any,
) -> Queue:
    """As `tqasync.open`. Use the queue in a `with` block, or call its `close`."""
    settings |= {"capacity": capacity, "state_dir": state_dir, "restore": restore}
    return Queue(api.open(storage, samplers=samplers, **settings).start)


def connect(address: str | None = None, **settings: Any) -> Queue:
    """As `tqasync.connect`. Use the queue in a `with` block, or call its `close`."""
    return Queue(api.connect(address, **settings).start)


class DatasetManager(FeedingTwin[manager.DatasetManager]):
    """`tqasync.DatasetManager` for a queue of `tqasync.sync`, and for `with`."""

    def __init__(
        self,
        tq: Queue,
        datasets: Mapping[str, Any],
        config: DataConfig | None = None,
        world_size: int = 1,
        *,
        worker_node_ids: Sequence[str] | None = None,
        key: str | None = None,
    ) -> None:
        if not isinstance(tq, Queue):
            raise ConfigError(
                f"expected a queue of tqasync.sync, not {tq!r}; an async queue goes with "
                "tqasync.DatasetManager"
            )
        twin = manager.DatasetManager(
            tq._async, datasets, config, world_size, worker_node_ids=worker_node_ids, key=key
        )
        super().__init__(tq, twin)

    def get_dataset_shard(self, name: str, rank: int | Rank, **stream_arguments: Any) -> Shard:
        """As `tqasync.DatasetManager.get_dataset_shard`."""
        return self._thread.call(self._async.get_dataset_shard(name, rank, **stream_arguments))
