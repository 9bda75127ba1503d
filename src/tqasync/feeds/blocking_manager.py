"""`DatasetManager` without `await`."""

from collections.abc import Mapping, Sequence
from types import TracebackType
from typing import Any, Self

from tqasync.client.blocking import Queue
from tqasync.errors import ConfigError
from tqasync.feeds import manager
from tqasync.feeds.config import DataConfig
from tqasync.feeds.shard import Shard
from tqasync.rank import Rank


class DatasetManager:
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
        self._owner = tq
        self._thread = tq._thread
        self._async = manager.DatasetManager(
            tq._async, datasets, config, world_size, worker_node_ids=worker_node_ids, key=key
        )

    def __repr__(self) -> str:
        return repr(self._async)

    def __enter__(self) -> Self:
        self._thread.call(self._async.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def close(self) -> None:
        """As `tqasync.DatasetManager.aclose`."""
        if self._owner._finalizer.alive:
            self._thread.call(self._async.aclose())

    def get_dataset_shard(self, name: str, rank: int | Rank, **stream_arguments: Any) -> Shard:
        """As `tqasync.DatasetManager.get_dataset_shard`."""
        return self._thread.call(self._async.get_dataset_shard(name, rank, **stream_arguments))
