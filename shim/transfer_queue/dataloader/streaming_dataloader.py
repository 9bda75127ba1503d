"""The loader."""

from tqasync.integrations.transfer_queue.loader import StreamingDataLoader

__all__ = ["StreamingDataLoader"]
