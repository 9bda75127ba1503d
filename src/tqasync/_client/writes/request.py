"""A put or an update, before it is encoded."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct

from tqasync import _wire as wire


class WriteRequest(Struct):
    """A put or an update, before it is encoded."""

    partition: str
    columns: dict[str, Any]
    rows: int
    tags: list[bytes | None] | None
    keys: list[str] | None = None
    ids: bytes | None = None
    consumes: wire.LeaseRef | None = None
    timeout: float | None = None
    grouping: wire.Grouping | None = None
    version: int | None = None
    batch_id: wire.BatchId | None = None
    nbytes: int = 0  # known once it is encoded
    origin: wire.TaskKey | None = None  # the task whose stream yielded the updated rows
    waits: bool = True  # for room; if not, it raises `Timeout`
    before_commit: Callable[[], object] | None = None  # may raise, just before the commit is sent
