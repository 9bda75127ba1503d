"""`StreamingDataLoader`, under TransferQueue's module path."""

from tqasync.integrations.transfer_queue.loader import StreamingDataLoader

__all__ = ["StreamingDataLoader"]
