"""Copying the whole queue out, and back in. The client moves the payloads."""

from typing import ClassVar

from tqasync.wire.parts import Message, Reply, Request


class Freeze(Request, frozen=True):
    """Get the state of the queue, and keep its blobs until a `Thaw` or a `Cancel`."""

    timeout: float | None = None


class Frozen(Reply, frozen=True):
    repeatable: ClassVar[bool] = True

    state: bytes
    blobs: list[str]
    sizes: list[int]


class Thaw(Message, frozen=True):
    """The first so many blobs of a `Frozen` have been read."""

    blobs: int


class Restore(Request, frozen=True):
    """`blobs` are stored copies of the state's, in order. With None, only ask if it would work."""

    state: bytes
    sizes: list[int]
    blobs: list[str] | None = None


class Restored(Message, frozen=True):
    """Row ids have begun anew, so no earlier meta names a row. Answered by `CaughtUp`."""

    lineage: int
