"""Writing, finding and removing rows."""

from typing import Any, ClassVar

from tqasync._schema import Declaration, Field, Schema
from tqasync._wire.parts import (
    Grouping,
    Layout,
    LeaseRef,
    Message,
    Reply,
    RowMetadata,
    RpcRequest,
    TaskKey,
    WireStruct,
)


class BatchId(WireStruct, frozen=True):
    """A batch's number, in one run of a feed."""

    run: str
    number: int


class WriteHeader(WireStruct, frozen=True):
    """What a write is about to do: enough to check it and to find room for it."""

    partition: str
    rows: int
    nbytes: int
    revision: int
    fields: dict[str, Field]
    ids: bytes | None = None  # the rows of an update; -1 skips one
    keys: list[str] | None = None
    consumes: LeaseRef | None = None
    grouping: Grouping | None = None
    version: int | None = None  # None: the partition's
    batch_id: BatchId | None = None
    origin: TaskKey | None = None  # the task that streamed the rows of an update


class StoredBlob(WireStruct, frozen=True):
    """A stored blob that holds the next `rows` rows of a write."""

    name: str
    nbytes: int
    rows: int
    shared: bool = False
    """Other writes may name it too, until a `Discard` does. `nbytes` is this one's part."""

    offset: int = 0  # of that part


class Declare(RpcRequest, tag="Declare", frozen=True):
    partition: str
    declaration: Declaration


class Describe(RpcRequest, tag="Describe", frozen=True):
    partition: str


class Described(Reply, tag="Described", frozen=True):
    """Answers `Describe` and `Declare`; and a write that must be encoded and stored again."""

    schema: Schema


class Reserve(RpcRequest, tag="Reserve", frozen=True):
    """Wait for room, and hold it until a `Write` uses it or a `Cancel` gives it up."""

    header: WriteHeader
    timeout: float | None = None


class Reserved(Reply, tag="Reserved", frozen=True):
    repeatable: ClassVar[bool] = True

    capacity: int


class Write(RpcRequest, tag="Write", frozen=True):
    """Commit stored blobs. From here on they are the controller's, even if it refuses them."""

    header: WriteHeader
    blobs: list[StoredBlob]
    cells: bytearray
    tags: list[bytes | None] | None = None
    reservation: int | None = None
    timeout: float | None = None


class Written(Reply, tag="Written", frozen=True):
    """`first` is the first id where all rows are new; otherwise `labels` names the rows."""

    first: int
    row_metadata: RowMetadata | None = None
    schema: Schema | None = None
    version: int = 0


class Discard(Message, tag="Discard", frozen=True):
    """No further write will name these blobs."""

    blobs: list[str]


class Find(RpcRequest, tag="Find", frozen=True):
    partition: str
    keys: list[str] | None = None
    where: dict[str, Any] = {}
    fields: tuple[str, ...] | None = None
    lost: bool = False
    limit: int | None = None


class Found(Reply, tag="Found", frozen=True):
    repeatable: ClassVar[bool] = True

    row_metadata: RowMetadata
    fields: tuple[str, ...]


class Locate(RpcRequest, tag="Locate", frozen=True):
    """Get a `Layout`, and keep its blobs until a `Cancel`."""

    partition: str
    ids: bytes
    fields: tuple[str, ...] | None = None


class Located(Reply, tag="Located", frozen=True):
    repeatable: ClassVar[bool] = True

    layout: Layout


class Clear(RpcRequest, tag="Clear", frozen=True):
    partition: str
    ids: bytes | None = None


class Removed(Reply, tag="Removed", frozen=True):
    """Answers `Clear` and `Delete`. The rows are gone, and take up room until it is reclaimed."""

    reclaimed: bool


class Reclaim(RpcRequest, tag="Reclaim", frozen=True):
    """Wait until removed rows take up no room. Unlike their removal, this may be done twice."""

    timeout: float | None = None


class Seal(RpcRequest, tag="Seal", frozen=True):
    partition: str
    producer: str | None = None
    error: str | None = None
    force: bool = False


class Delete(RpcRequest, tag="Delete", frozen=True):
    partition: str
