"""The interface of TransferQueue 0.1.11, on a tqasync queue. Needs the `ray` extra.

Like the original, this layer unpickles what its clients send. See docs/transfer_queue.md.
"""

from typing import TYPE_CHECKING

from ._checkpoints import load_checkpoint as load_checkpoint
from ._checkpoints import save_checkpoint as save_checkpoint
from ._keyed import async_kv_batch_get as async_kv_batch_get
from ._keyed import async_kv_batch_get_by_meta as async_kv_batch_get_by_meta
from ._keyed import async_kv_batch_put as async_kv_batch_put
from ._keyed import async_kv_clear as async_kv_clear
from ._keyed import async_kv_list as async_kv_list
from ._keyed import async_kv_put as async_kv_put
from ._keyed import kv_batch_get as kv_batch_get
from ._keyed import kv_batch_get_by_meta as kv_batch_get_by_meta
from ._keyed import kv_batch_put as kv_batch_put
from ._keyed import kv_clear as kv_clear
from ._keyed import kv_list as kv_list
from ._keyed import kv_put as kv_put
from ._lifecycle import close as close
from ._lifecycle import get_client as get_client
from ._lifecycle import get_metrics_endpoint as get_metrics_endpoint
from ._lifecycle import init as init
from .client import TransferQueueClient as TransferQueueClient
from .dataset import StreamingDataset as StreamingDataset
from .keyed_meta import KVBatchMeta as KVBatchMeta
from .loader import StreamingDataLoader as StreamingDataLoader
from .metadata import BatchMeta as BatchMeta
from .samplers import BaseSampler as BaseSampler
from .samplers import GRPOGroupNSampler as GRPOGroupNSampler
from .samplers import RankAwareSampler as RankAwareSampler
from .samplers import SeqlenBalancedSampler as SeqlenBalancedSampler
from .samplers import SequentialSampler as SequentialSampler
from .store import StorageKeyNotFoundError as StorageKeyNotFoundError

__version__ = "0.1.11"
"""The release whose interface this is. Frameworks choose features by it."""

if not TYPE_CHECKING:  # a type checker reads the exports from the imports above
    __all__ = sorted(name for name, value in globals().items() if callable(value))
