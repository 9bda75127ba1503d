"""The dataset and its default hooks."""

from tqasync.integrations.transfer_queue.dataset import (
    StreamingDataset,
    chunk_batch_fn,
    default_fetch_batch_fn,
)

__all__ = ["StreamingDataset", "chunk_batch_fn", "default_fetch_batch_fn"]
