"""`memory://`: blobs in the arenas of storage units, reached through shared memory or sockets."""

from tqasync._hosting import HostedBackend
from tqasync.backends.memory._registry import UnitRegistry
from tqasync.backends.memory._storage import client_options, open_memory

__all__ = ["open_memory"]

HOSTED = HostedBackend(UnitRegistry, client_options)
