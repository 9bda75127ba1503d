"""A unit as an actor class, for programs that patch its options. `init` ignores those."""

import ray

from tqasync.integrations.ray.actors import Unit
from tqasync.integrations.transfer_queue.store import StorageKeyNotFoundError

__all__ = ["SimpleStorageUnit", "StorageKeyNotFoundError"]

SimpleStorageUnit = ray.remote(Unit)
