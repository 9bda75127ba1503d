"""The blocking API: the same `Queue` without `await`.

It is safe from any thread, and inside a running loop.
"""

import os
from collections.abc import Mapping
from typing import Any

from tqasync._api import connect as api
from tqasync._sync.feed import Feed
from tqasync._sync.manager import DatasetManager
from tqasync._sync.queue import Group, Queue, Stream
from tqasync.protocols import SamplerFactory

__all__ = ["DatasetManager", "Feed", "Group", "Queue", "Stream", "connect", "open"]


def open(
    storage: str | os.PathLike[str] | None = None,
    *,
    capacity: int | str | None = None,
    state_dir: str | os.PathLike[str] | None = None,
    restore: str | os.PathLike[str] | None = None,
    samplers: Mapping[str, SamplerFactory] | None = None,
    **settings: Any,
) -> Queue:
    """As `tqasync.open`. Use the queue in a `with` block, or call its `close`."""
    settings |= {"capacity": capacity, "state_dir": state_dir, "restore": restore}
    return Queue(api.open(storage, samplers=samplers, **settings).start)


def connect(address: str | None = None, **settings: Any) -> Queue:
    """As `tqasync.connect`. Use the queue in a `with` block, or call its `close`."""
    return Queue(api.connect(address, **settings).start)
