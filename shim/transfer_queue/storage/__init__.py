"""What a read raises."""

from tqasync.integrations.transfer_queue.store import StorageKeyNotFoundError

__all__ = ["StorageKeyNotFoundError"]
