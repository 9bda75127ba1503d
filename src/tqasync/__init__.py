"""An asyncio-native data plane for RL post-training and distributed training.

Names load on first use, so that a controller never pays for importing torch.
"""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tqasync._pickle_aliases import AliasFinder
from tqasync.errors import ConfigError as ConfigError
from tqasync.errors import DataLost as DataLost
from tqasync.errors import Disconnected as Disconnected
from tqasync.errors import Error as Error
from tqasync.errors import Full as Full
from tqasync.errors import LeaseLost as LeaseLost
from tqasync.errors import NotFound as NotFound
from tqasync.errors import ProducerFailed as ProducerFailed
from tqasync.errors import SchemaError as SchemaError
from tqasync.errors import Sealed as Sealed
from tqasync.errors import Timeout as Timeout
from tqasync.errors import Unauthorized as Unauthorized

if TYPE_CHECKING:
    from tqasync import sources as sources
    from tqasync import sync as sync
    from tqasync._api.connect import QueueContext as QueueContext
    from tqasync._api.connect import connect as connect
    from tqasync._api.connect import open as open
    from tqasync._api.connect import stream as stream
    from tqasync._api.manager import DatasetManager as DatasetManager
    from tqasync._api.queue import Queue as Queue
    from tqasync._api.rendezvous import rendezvous as rendezvous
    from tqasync._client.buffered import Writer as Writer
    from tqasync._client.put import Group as Group
    from tqasync._client.records.replay import replay as replay
    from tqasync._client.streaming.options import DatasetArguments as DatasetArguments
    from tqasync._client.streaming.options import ShardArguments as ShardArguments
    from tqasync._client.streaming.options import StreamArguments as StreamArguments
    from tqasync._client.streaming.stream import Stream as Stream
    from tqasync._client.writes.arguments import Tags as Tags
    from tqasync._codec.inputs import Data as Data
    from tqasync._codec.varlen import pack as pack
    from tqasync._feeds.config import DataConfig as DataConfig
    from tqasync._feeds.config import DatasetConfig as DatasetConfig
    from tqasync._feeds.config import ExecutionOptions as ExecutionOptions
    from tqasync._feeds.feed import Feed as Feed
    from tqasync._feeds.placements import Collocated as Collocated
    from tqasync._feeds.placements import Placement as Placement
    from tqasync._feeds.placements import Processes as Processes
    from tqasync._feeds.placements import Remote as Remote
    from tqasync._feeds.shard import Shard as Shard
    from tqasync._schema import FieldKey as FieldKey
    from tqasync._settings import ConnectSettings as ConnectSettings
    from tqasync._settings import OpenSettings as OpenSettings
    from tqasync._torch.loader import StreamingDataLoader as StreamingDataLoader
    from tqasync._torch.loader import StreamingDataset as StreamingDataset
    from tqasync.meta import BatchMeta as BatchMeta
    from tqasync.protocols import Sampler as Sampler
    from tqasync.protocols import Storage as Storage
    from tqasync.rank import Rank as Rank
    from tqasync.sources._blend import Blend as Blend
    from tqasync.sources._shared_path import is_shared_path as is_shared_path
    from tqasync.sources._splits import split as split
    from tqasync.status import Status as Status

    __version__: str

# Each module, with its public names. The imports above tell type checkers the same.
_EXPORTS = {
    "_api.connect": ["QueueContext", "connect", "open", "stream"],
    "_api.manager": ["DatasetManager"],
    "_api.queue": ["Queue"],
    "_api.rendezvous": ["rendezvous"],
    "_client.streaming.options": ["DatasetArguments", "ShardArguments", "StreamArguments"],
    "_client.streaming.stream": ["Stream"],
    "_client.writes.arguments": ["Tags"],
    "_client.buffered": ["Writer"],
    "_client.put": ["Group"],
    "_client.records.replay": ["replay"],
    "_codec.inputs": ["Data"],
    "_codec.varlen": ["pack"],
    "_feeds.config": ["DataConfig", "DatasetConfig", "ExecutionOptions"],
    "_feeds.feed": ["Feed"],
    "_feeds.placements": ["Collocated", "Placement", "Processes", "Remote"],
    "_feeds.shard": ["Shard"],
    "_schema": ["FieldKey"],
    "_settings": ["ConnectSettings", "OpenSettings"],
    "_torch.loader": ["StreamingDataLoader", "StreamingDataset"],
    "meta": ["BatchMeta"],
    "protocols": ["Sampler", "Storage"],
    "rank": ["Rank"],
    "sources._blend": ["Blend"],
    "sources._shared_path": ["is_shared_path"],
    "sources._splits": ["split"],
    "status": ["Status"],
}
_MODULE_OF = {name: module for module, names in _EXPORTS.items() for name in names}

sys.meta_path.append(AliasFinder())

# A type checker that saw `__getattr__` would accept any name, and a misspelt one too.
if not TYPE_CHECKING:
    _ERRORS = [kind.__name__ for kind in (Error, *Error.__subclasses__())]
    __all__ = sorted(["sources", "sync", *_ERRORS, *_MODULE_OF])

    def __getattr__(name: str) -> Any:
        if name in _MODULE_OF:
            return getattr(import_module(f"tqasync.{_MODULE_OF[name]}"), name)
        if name in __all__:
            return import_module(f"tqasync.{name}")
        if name == "__version__":
            return import_module("importlib.metadata").version("tqasync")
        raise AttributeError(f"module 'tqasync' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return list(__all__)
