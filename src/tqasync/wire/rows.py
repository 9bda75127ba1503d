"""Writing, finding and removing rows."""

from typing import Any, ClassVar

from tqasync._schema import Declaration, Field, Schema
from tqasync.wire.parts import (
    Claim,
    Grouping,
    Labels,
    Layout,
    Message,
    Part,
    Reply,
    Request,
    TaskKey,
)


class Turn(Part, frozen=True):
    """A batch's number, in one run of a feed."""

    run: str
    number: int


class Intent(Part, frozen=True):
    """What a write is about to do: enough to check it and to find room for it."""

    partition: str
    rows: int
    nbytes: int
    revision: int
    fields: dict[str, Field]
    ids: bytes | None = None  # the rows of an update; -1 skips one
    keys: list[str] | None = None
    consumes: Claim | None = None
    grouping: Grouping | None = None
    version: int | None = None  # None: the partition's
    turn: Turn | None = None
    origin: TaskKey | None = None  # the task that streamed the rows of an update


class Blob(Part, frozen=True):
    """A stored blob that holds the next `rows` rows of a write."""

    name: str
    nbytes: int
    rows: int
    shared: bool = False
    """Other writes may name it too, until a `Discard` does. `nbytes` is this one's part."""

    offset: int = 0  # of that part


class Declare(Request, tag="Declare", frozen=True):
    partition: str
    declaration: Declaration


class Describe(Request, tag="Describe", frozen=True):
    partition: str


class Described(Reply, tag="Described", frozen=True):
    """Answers `Describe` and `Declare`; and a write that must be encoded and stored again."""

    schema: Schema


class Reserve(Request, tag="Reserve", frozen=True):
    """Wait for room, and hold it until a `Write` uses it or a `Cancel` gives it up."""

    intent: Intent
    timeout: float | None = None


class Reserved(Reply, tag="Reserved", frozen=True):
    repeatable: ClassVar[bool] = True

    capacity: int


class Write(Request, tag="Write", frozen=True):
    """Commit stored blobs. From here on they are the controller's, even if it refuses them."""

    intent: Intent
    blobs: list[Blob]
    cells: bytearray
    tags: list[bytes | None] | None = None
    reservation: int | None = None
    timeout: float | None = None


class Written(Reply, tag="Written", frozen=True):
    """`first` is the first id where all rows are new; otherwise `labels` names the rows."""

    first: int
    labels: Labels | None = None
    schema: Schema | None = None
    version: int = 0


class Discard(Message, tag="Discard", frozen=True):
    """No further write will name these blobs."""

    blobs: list[str]


class Find(Request, tag="Find", frozen=True):
    partition: str
    keys: list[str] | None = None
    where: dict[str, Any] = {}
    fields: tuple[str, ...] | None = None
    lost: bool = False
    limit: int | None = None


class Found(Reply, tag="Found", frozen=True):
    repeatable: ClassVar[bool] = True

    labels: Labels
    fields: tuple[str, ...]


class Locate(Request, tag="Locate", frozen=True):
    """Get a `Layout`, and keep its blobs until a `Cancel`."""

    partition: str
    ids: bytes
    fields: tuple[str, ...] | None = None


class Located(Reply, tag="Located", frozen=True):
    repeatable: ClassVar[bool] = True

    layout: Layout


class Clear(Request, tag="Clear", frozen=True):
    partition: str
    ids: bytes | None = None


class Removed(Reply, tag="Removed", frozen=True):
    """Answers `Clear` and `Delete`. The rows are gone, and take up room until it is reclaimed."""

    reclaimed: bool


class Reclaim(Request, tag="Reclaim", frozen=True):
    """Wait until removed rows take up no room. Unlike their removal, this may be done twice."""

    timeout: float | None = None


class Seal(Request, tag="Seal", frozen=True):
    partition: str
    producer: str | None = None
    error: str | None = None
    force: bool = False


class Delete(Request, tag="Delete", frozen=True):
    partition: str
