"""Copying the whole queue out, and back in. The client moves the payloads."""

from typing import ClassVar

from tqasync.wire.parts import Message, Part, Reply, Request


class Freeze(Request, tag="Freeze", frozen=True):
    """Keep the state of the queue as it is now, and its blobs until a `Thaw` or a `Cancel`."""

    timeout: float | None = None


class Frozen(Reply, tag="Frozen", frozen=True):
    repeatable: ClassVar[bool] = True


class TurnPage(Request, tag="TurnPage", frozen=True):
    """Get a little more of what a `Freeze` has kept, so that no answer takes long to make."""

    freeze: int


class Page(Part, frozen=True):
    """Each of these goes on where that of the last page stopped."""

    state: bytes = b""
    blobs: list[str] = []
    sizes: list[int] = []


class Paged(Reply, tag="Paged", frozen=True):
    repeatable: ClassVar[bool] = True

    page: Page | None  # None after the last


class Thaw(Message, tag="Thaw", frozen=True):
    """The first so many blobs of the pages have been read."""

    blobs: int


class Restore(Request, tag="Restore", frozen=True):
    """`blobs` are stored copies of the state's, in order. With None, only ask if it would work."""

    state: bytes
    sizes: list[int]
    blobs: list[str] | None = None


class Restored(Message, tag="Restored", frozen=True):
    """Row ids have begun anew, so no earlier meta names a row. Answered by `CaughtUp`."""

    lineage: int
