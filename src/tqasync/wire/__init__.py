"""The messages between a client and the controller. None holds a payload.

A `Request` gets exactly one `Reply` with its id. Row ids travel as int64 bytes, and tags as one
MessagePack map per row, which the controller keeps encoded.

This is a stored format too: the journal holds replies, `Evict`, and the parts inside facts. Each
is encoded as its `tag`, if it has one, followed by its attributes in order. So never change a tag
or the order, and add attributes only at the end, with a default.
"""

from typing import TypeAlias

from tqasync.wire.checkpoints import *
from tqasync.wire.decoding import decode as decode
from tqasync.wire.decoding import decode_as as decode_as
from tqasync.wire.feeds import *
from tqasync.wire.parts import *
from tqasync.wire.positions import *
from tqasync.wire.reports import *
from tqasync.wire.rollouts import *
from tqasync.wire.rows import *
from tqasync.wire.sessions import *
from tqasync.wire.streams import *

ToController: TypeAlias = (
    Ping | Goodbye | Cancel | CaughtUp
    | Declare | Describe | Reserve | Write | Discard | Find | Locate | Seal
    | Clear | Delete | Reclaim
    | Enter | Exit | DropGroup | SetVersion | WaitVersion
    | Join | Next | Ack | Settle | Leave | Load | Survey | LoadAll
    | OpenFeed | EndFeed | WaitFeed | OpenShelf | WatchOrders | BeginPass
    | Freeze | TurnPage | Thaw | Restore
    | Report
)  # fmt: skip

ToClient: TypeAlias = (
    Done | Failed | Notice | Closing
    | Described | Reserved | Written | Found | Located | Removed
    | Admitted | Version
    | Standings | Joined | Offer | Revoke | Begin | End | Evict
    | FeedOpened | ShelfOpened | Orders | PassBegun
    | Frozen | Paged | Restored
    | Reported
)  # fmt: skip


LOOKUPS = (Describe, Find, Locate, Report)
"""The requests that change nothing, and whose answers may be far larger than they are."""


def starts_work(request: Request) -> bool:
    """Whether `max_requests` refuses it. What finishes work, or gives it up, always gets in."""
    if isinstance(request, Write | Reserve):
        intent = request.intent
        reserved = isinstance(request, Write) and request.reservation is not None
        under_way = intent.ids is not None or intent.turn or isinstance(intent.grouping, int)
        return not (reserved or under_way)
    return isinstance(request, Enter | WaitVersion | WaitFeed | Freeze | Locate)
