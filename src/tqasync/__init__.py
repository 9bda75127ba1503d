"""An asyncio-native data plane for RL post-training and distributed training.

Names load on first use, so that a controller never pays for importing torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tqasync._pickle_aliases import AliasFinder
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
    from tqasync._api.connect import connect, open, stream
    from tqasync._api.manager import DatasetManager
    from tqasync._api.queue import Queue
    from tqasync._client.streaming.stream import Stream
    from tqasync._client.writes.put import Group
    from tqasync._feeds.config import DataConfig, ExecutionOptions
    from tqasync._feeds.feed import Feed
    from tqasync._feeds.placements import Collocated, Processes, Remote
    from tqasync._feeds.shard import Shard
    from tqasync._torch.loader import StreamingDataLoader, StreamingDataset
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

_LAZY_EXPORTS = {
    "BatchMeta": "meta",
    "Blend": "sources._blend",
    "Collocated": "_feeds.placements",
    "DataConfig": "_feeds.config",
    "DatasetManager": "_api.manager",
    "ExecutionOptions": "_feeds.config",
    "Feed": "_feeds.feed",
    "Group": "_client.writes.put",
    "Processes": "_feeds.placements",
    "Queue": "_api.queue",
    "Rank": "rank",
    "Remote": "_feeds.placements",
    "Sampler": "protocols",
    "Shard": "_feeds.shard",
    "Status": "status",
    "Storage": "protocols",
    "Stream": "_client.streaming.stream",
    "StreamingDataLoader": "_torch.loader",
    "StreamingDataset": "_torch.loader",
    "connect": "_api.connect",
    "is_shared_path": "sources._shared_path",
    "open": "_api.connect",
    "split": "sources._splits",
    "stream": "_api.connect",
}

sys.meta_path.append(AliasFinder())


def __getattr__(name: str) -> Any:
    if name in _LAZY_EXPORTS:
        return getattr(import_module(f"tqasync.{_LAZY_EXPORTS[name]}"), name)
    if name in __all__:
        return import_module(f"tqasync.{name}")
    raise AttributeError(f"module 'tqasync' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
