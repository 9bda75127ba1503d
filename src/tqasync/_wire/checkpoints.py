"""Copying the whole queue out, and back in. The client moves the payloads."""

from typing import ClassVar

from tqasync._wire.parts import Message, Reply, RpcRequest, WireStruct


class BeginCheckpoint(RpcRequest, tag="Freeze", frozen=True):
    """Keep the queue's present state, and its blobs until a `ReleaseBlobs` or a `Cancel`."""

    timeout: float | None = None


class CheckpointBegun(Reply, tag="Frozen", frozen=True):
    repeatable: ClassVar[bool] = True


class ReadCheckpoint(RpcRequest, tag="TurnPage", frozen=True):
    """Get the next page of a checkpoint. Pages are small, so that none takes long to make."""

    freeze: int


class CheckpointPage(WireStruct, frozen=True):
    """Each of these goes on where that of the last page stopped."""

    state: bytes = b""
    blobs: list[str] = []
    sizes: list[int] = []


class CheckpointRead(Reply, tag="Paged", frozen=True):
    repeatable: ClassVar[bool] = True

    page: CheckpointPage | None  # None after the last


class ReleaseBlobs(Message, tag="Thaw", frozen=True):
    """The first so many blobs of the pages have been read."""

    blobs: int


class Restore(RpcRequest, tag="Restore", frozen=True):
    """`blobs` are stored copies of the state's, in order. With None, only ask if it would work."""

    state: bytes
    sizes: list[int]
    blobs: list[str] | None = None


class Restored(Message, tag="Restored", frozen=True):
    """Row ids have begun anew, so no earlier meta names a row. Answered by `CaughtUp`."""

    lineage: int
