"""`memory://`: blobs in the arenas of storage units, reached through shared memory or HTTP."""

from tqasync.backends.memory._registry import UnitAttachment as UnitAttachment
from tqasync.backends.memory._storage import open_memory
from tqasync.backends.memory._unit_server import UnitServer as UnitServer

__all__ = ["open_memory"]
