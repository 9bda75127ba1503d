"""The interface of TransferQueue 0.1.11, on a tqasync queue. Needs the `ray` extra.

Like the original, this layer unpickles what its clients send. See docs/transfer_queue.md.
"""

from tqasync.integrations.transfer_queue._checkpoints import load_checkpoint, save_checkpoint
from tqasync.integrations.transfer_queue._keyed import (
    async_kv_batch_get,
    async_kv_batch_get_by_meta,
    async_kv_batch_put,
    async_kv_clear,
    async_kv_list,
    async_kv_put,
    kv_batch_get,
    kv_batch_get_by_meta,
    kv_batch_put,
    kv_clear,
    kv_list,
    kv_put,
)
from tqasync.integrations.transfer_queue._lifecycle import (
    close,
    get_client,
    get_metrics_endpoint,
    init,
)
from tqasync.integrations.transfer_queue.client import TransferQueueClient
from tqasync.integrations.transfer_queue.dataset import StreamingDataset
from tqasync.integrations.transfer_queue.keyed_meta import KVBatchMeta
from tqasync.integrations.transfer_queue.loader import StreamingDataLoader
from tqasync.integrations.transfer_queue.metadata import BatchMeta
from tqasync.integrations.transfer_queue.samplers import (
    BaseSampler,
    GRPOGroupNSampler,
    RankAwareSampler,
    SeqlenBalancedSampler,
    SequentialSampler,
)
from tqasync.integrations.transfer_queue.store import StorageKeyNotFoundError

__version__ = "0.1.11"
"""The release whose interface this is. Frameworks choose features by it."""

__all__ = [
    "BaseSampler",
    "BatchMeta",
    "GRPOGroupNSampler",
    "KVBatchMeta",
    "RankAwareSampler",
    "SeqlenBalancedSampler",
    "SequentialSampler",
    "StorageKeyNotFoundError",
    "StreamingDataLoader",
    "StreamingDataset",
    "TransferQueueClient",
    "async_kv_batch_get",
    "async_kv_batch_get_by_meta",
    "async_kv_batch_put",
    "async_kv_clear",
    "async_kv_list",
    "async_kv_put",
    "close",
    "get_client",
    "get_metrics_endpoint",
    "init",
    "kv_batch_get",
    "kv_batch_get_by_meta",
    "kv_batch_put",
    "kv_clear",
    "kv_list",
    "kv_put",
    "load_checkpoint",
    "save_checkpoint",
]
