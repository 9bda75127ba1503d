"""`DatasetManager` without `await`."""

from collections.abc import Mapping, Sequence
from typing import Any

from tqasync._api import manager
from tqasync._feeds.config import DataConfig
from tqasync._feeds.shard import Shard
from tqasync._sync.feed import FeedingTwin
from tqasync._sync.queue import Queue
from tqasync.errors import ConfigError
from tqasync.rank import Rank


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
