"""Messages that save and restore a checkpoint of the queue. The client moves the payloads."""

from tqasync._wire.parts import Done, Message, RepeatableReply, RpcRequest, WireStruct


class BeginCheckpoint(RpcRequest["CheckpointBegun"], tag="Freeze", frozen=True):
    """Keep the queue's present state, and its blobs until a `ReleaseBlobs` or a `Cancel`."""

    timeout: float | None = None


class CheckpointBegun(RepeatableReply, tag="Frozen", frozen=True):
    """The state is kept, and its pages can be read."""


class ReadCheckpoint(RpcRequest["CheckpointRead"], tag="TurnPage", frozen=True):
    """Get the next page of a checkpoint. Pages are small, so that none takes long to make."""

    checkpoint_id: int  # the id of the `BeginCheckpoint`


class CheckpointPage(WireStruct, frozen=True):
    """One page of a checkpoint. Each attribute continues that of the previous page."""

    state: bytes = b""
    blobs: list[str] = []
    sizes: list[int] = []


class CheckpointRead(RepeatableReply, tag="Paged", frozen=True):
    page: CheckpointPage | None  # None after the last


class ReleaseBlobs(Message, tag="Thaw", frozen=True):
    """Unpin the first `blobs` blobs of the checkpoint's pages, which the client has read."""

    blobs: int


class BeginRestore(RpcRequest["RestoreBegun"], tag="BeginRestore", frozen=True):
    """Check a checkpoint that is to replace the queue, and hold up other such until a `Cancel`."""

    state: bytes
    sizes: list[int]
    timeout: float | None = None


class RestoreBegun(RepeatableReply, tag="RestoreBegun", frozen=True):
    is_done: bool  # by another rank, so that nothing is left to do


class Restore(RpcRequest[Done], tag="Restore", frozen=True):
    """Replace the queue's state with a checkpoint's.

    `blobs` are stored copies of the state's blobs, in order. With None, only ask if it would work.
    """

    state: bytes
    sizes: list[int]
    blobs: list[str] | None = None
    replace: bool = False  # whatever the queue holds


class Restored(Message, tag="Restored", frozen=True):
    """The queue has loaded a checkpoint. No meta of an earlier lineage names a row."""

    lineage: int
    replaced_at: int = 0
    """The lineage that the last replacing restore began. Work of earlier ones is abandoned."""
