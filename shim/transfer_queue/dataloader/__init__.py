"""The streaming dataset and its loader."""

from tqasync.integrations.transfer_queue.dataset import StreamingDataset
from tqasync.integrations.transfer_queue.loader import StreamingDataLoader

__all__ = ["StreamingDataLoader", "StreamingDataset"]
