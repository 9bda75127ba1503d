"""The messages between a client and the controller. None holds a payload.

An `RpcRequest` gets exactly one `Reply` with its id. Row ids travel as int64 bytes, and tags as one
MessagePack map per row, which the controller keeps encoded.

This is a stored format too: the journal holds replies, `Evict`, and the structs inside facts. Each
is encoded as its `tag`, if it has one, followed by its attributes in order. So never change a tag
or the order, and add attributes only at the end, with a default.
"""

from typing import TypeAlias

from tqasync._wire.checkpoints import *
from tqasync._wire.feeds import *
from tqasync._wire.parts import *
from tqasync._wire.recipes import *
from tqasync._wire.rows import *
from tqasync._wire.sessions import *
from tqasync._wire.streams import *
from tqasync._wire.versions import *

# The unions are written out, so that mypy can check that a `match` covers every message.
ToController: TypeAlias = (
    Ping | Goodbye | Cancel | CaughtUp | Fragment | Reassemble
    | Declare | Describe | Reserve | Write | Discard | Find | Locate | Seal
    | Clear | Delete | Reclaim | FindDeleted
    | OpenGroup | ConfirmAdmission | CloseGroup | DropGroup
    | SetVersion | WaitVersion | WatchVersion
    | Join | Next | Ack | Recalled | Settle | Leave | Seek | GetPositions | SeekAll
    | OpenFeed | AdmitBatch | ReweightFeed | GetRecipe | EndFeed | WaitFeed
    | OpenCatalog | WatchAssignments | BeginPass
    | BeginCheckpoint | ReadCheckpoint | ReleaseBlobs | BeginRestore | Restore
    | GetStatus
)  # fmt: skip

ToClient: TypeAlias = (
    Done | Failed | Notice | Closing
    | Described | Reserved | Written | Found | Located | Removed | FoundDeleted
    | GroupAdmitted | GroupEnded | Version | VersionChanged
    | TaskPositions | Joined | Rejoined | Offer | Revoke | Consent | Recall | Begin | End | Evict
    | FeedOpened | BatchAdmitted | CurrentRecipe | CatalogOpened | Assignments | PassBegun
    | CheckpointBegun | CheckpointRead | RestoreBegun | Restored
    | StatusReply
)  # fmt: skip


LOOKUPS = (Describe, Find, FindDeleted, Locate, GetStatus)
"""The requests that change nothing, and whose answers may be far larger than they are."""


def starts_work(request: RpcRequest) -> bool:
    """Whether a request starts new work, which `max_requests` may refuse.

    A request that finishes work, or gives it up, is always accepted.
    """
    if isinstance(request, Write | Reserve):
        header = request.header
        reserved = isinstance(request, Write) and request.reservation is not None
        under_way = header.ids is not None or header.batch_id or isinstance(header.grouping, int)
        return not (reserved or under_way)
    waits = (OpenGroup, WaitVersion, WatchVersion, WaitFeed)
    return isinstance(request, (*waits, BeginCheckpoint, BeginRestore, Locate))
