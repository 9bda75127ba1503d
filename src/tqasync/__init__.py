"""An asyncio-native data plane for RL post-training and distributed training.

Names load on first use, so that a controller never pays for importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tqasync.errors import (
    ConfigError,
    DataLost,
    Disconnected,
    Error,
    Full,
    LeaseLost,
    NotFound,
    ProducerFailed,
    SchemaError,
    Sealed,
    Timeout,
    Unauthorized,
)

if TYPE_CHECKING:
    from tqasync import sources, sync
    from tqasync.client.entry import connect, open, stream
    from tqasync.client.loading.loader import StreamingDataLoader, StreamingDataset
    from tqasync.client.queue import Queue
    from tqasync.client.reading.stream import Stream
    from tqasync.client.writing.group import Group
    from tqasync.feeds.config import DataConfig, ExecutionOptions
    from tqasync.feeds.feed import Feed
    from tqasync.feeds.manager import DatasetManager
    from tqasync.feeds.placements import Collocated, Processes, Remote
    from tqasync.feeds.shard import Shard
    from tqasync.meta import BatchMeta
    from tqasync.protocols import Sampler, Storage
    from tqasync.rank import Rank
    from tqasync.sources._blend import Blend
    from tqasync.sources._shared_path import is_shared_path
    from tqasync.sources._splits import split
    from tqasync.status import Status

__all__ = [
    "BatchMeta",
    "Blend",
    "Collocated",
    "ConfigError",
    "DataConfig",
    "DataLost",
    "DatasetManager",
    "Disconnected",
    "Error",
    "ExecutionOptions",
    "Feed",
    "Full",
    "Group",
    "LeaseLost",
    "NotFound",
    "Processes",
    "ProducerFailed",
    "Queue",
    "Rank",
    "Remote",
    "Sampler",
    "SchemaError",
    "Sealed",
    "Shard",
    "Status",
    "Storage",
    "Stream",
    "StreamingDataLoader",
    "StreamingDataset",
    "Timeout",
    "Unauthorized",
    "connect",
    "is_shared_path",
    "open",
    "sources",
    "split",
    "stream",
    "sync",
]

_HOMES = {
    "BatchMeta": "meta",
    "Blend": "sources._blend",
    "Collocated": "feeds.placements",
    "DataConfig": "feeds.config",
    "DatasetManager": "feeds.manager",
    "ExecutionOptions": "feeds.config",
    "Feed": "feeds.feed",
    "Group": "client.writing.group",
    "Processes": "feeds.placements",
    "Queue": "client.queue",
    "Rank": "rank",
    "Remote": "feeds.placements",
    "Sampler": "protocols",
    "Shard": "feeds.shard",
    "Status": "status",
    "Storage": "protocols",
    "Stream": "client.reading.stream",
    "StreamingDataLoader": "client.loading.loader",
    "StreamingDataset": "client.loading.loader",
    "connect": "client.entry",
    "is_shared_path": "sources._shared_path",
    "open": "client.entry",
    "split": "sources._splits",
    "stream": "client.entry",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"tqasync.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"tqasync.{name}")
    raise AttributeError(f"module 'tqasync' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
