"""The error that a read of a missing row raises."""

from tqasync.integrations.transfer_queue.store import StorageKeyNotFoundError

__all__ = ["StorageKeyNotFoundError"]
