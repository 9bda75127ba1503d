"""`memory://`: blobs in the arenas of storage units, reached through shared memory or HTTP."""

from tqasync.backends.memory._storage import open_memory

__all__ = ["open_memory"]
