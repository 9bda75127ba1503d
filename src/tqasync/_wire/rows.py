"""Messages that write, find and remove rows, open and close groups, and set the policy version."""

from typing import Any, TypeAlias

from tqasync._schema import Declaration, Field, Inference, Schema
from tqasync._wire.parts import (
    Done,
    DropInfo,
    ErrorInfo,
    Grouping,
    GroupKey,
    Layout,
    LeaseRef,
    Message,
    RepeatableReply,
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
    checksum: int = 0  # of the rows that a write has for it


class Caller(WireStruct, frozen=True):
    """Tells which steps in hand a wait for room would hold up."""

    streams: tuple[tuple[str, str], ...] = ()
    """The partition and the task of each stream that has yielded a step to the calling code."""

    session: str | None = None  # that of a writer's `Queue`, since a writer has its own


class WriteHeader(WireStruct, frozen=True):
    """Describes a write: enough to validate it and to reserve capacity for it."""

    partition: str
    rows: int
    nbytes: int
    revision: int
    fields: dict[str, Field]
    ids: bytes | None = None  # the rows of an update; -1 skips one
    keys: list[str] | None = None
    consumes: LeaseRef | None = None
    grouping: Grouping | None = None
    version: int | list[int] | None = None  # of all rows, or of each. None: the partition's
    batch_id: BatchId | None = None
    origin: TaskKey | None = None  # the task that streamed the rows of an update
    inferred: dict[str, Inference] = {}  # of its fields, as they will be after it
    absent: dict[str, list[int]] | None = None
    """For some fields, the rows that keep a value that they have. Their cells are defaults."""

    no_default: tuple[str, ...] = ()
    """Those of these fields with no defaults. The write needs their absent rows to have values."""

    lineage: int | None = None  # of `ids`, or of the work that made the rows; as in `Restored`
    version_is_default: bool = False
    """Whether `version` stands for None: it was the partition's when a writer took the rows."""

    origin_step: int | None = None
    """The step in which `origin` streamed the rows. The controller may have taken them back."""

    caller: Caller | None = None


class StoredBlob(WireStruct, frozen=True):
    """A stored blob that holds the next `rows` rows of a write."""

    name: str
    nbytes: int
    rows: int
    shared: bool = False
    """Other writes may name it too, until a `Discard` does. `nbytes` is this one's part."""

    offset: int = 0  # of that part


class SharedValues(WireStruct, frozen=True):
    """A stored blob that holds one value for each of some fields. Every row of a write has them."""

    blob: str
    nbytes: int
    fields: tuple[str, ...]
    cells: bytes  # of one row
    is_new: bool
    """If not, an earlier put of the same group has committed the blob, and `nbytes` is 0."""

    of_group: bool
    """Whether the write's open group pins the blob, for its later puts."""


class Declare(RpcRequest["Described"], tag="Declare", frozen=True):
    partition: str
    declaration: Declaration


class Describe(RpcRequest["Described"], tag="Describe", frozen=True):
    partition: str


class Described(Reply, tag="Described", frozen=True):
    """Answers `Describe` and `Declare`; and a write that must be encoded and stored again."""

    schema: Schema
    capacity: int = 0  # the partition's, in answer to `Describe`
    needs_none: tuple[str, ...] = ()  # fields of `no_default` in which an absent row has no value


class FindDeleted(RpcRequest["FoundDeleted"], tag="FindDeleted", frozen=True):
    """Ask which of these partitions do not exist."""

    partitions: list[str]


class FoundDeleted(RepeatableReply, tag="FoundDeleted", frozen=True):
    partitions: list[str]


class Reserve(RpcRequest["Reserved | WriteReply"], tag="Reserve", frozen=True):
    """Wait for capacity, and hold it until a `Write` uses it or a `Cancel` gives it up."""

    header: WriteHeader
    timeout: float | None = None


class Reserved(RepeatableReply, tag="Reserved", frozen=True):
    capacity: int
    lineage: int = 0  # for the commit


class Write(RpcRequest["WriteReply"], tag="Write", frozen=True):
    """Commit stored blobs. From here on they are the controller's, even if it refuses them."""

    header: WriteHeader
    blobs: list[StoredBlob]
    cells: bytearray
    tags: list[bytes | None] | None = None
    reservation: int | None = None
    timeout: float | None = None
    shared: list[SharedValues] | None = None
    """The fields that `blobs` and `cells` leave out. After a refusal, the writer discards them."""


class Written(Reply, tag="Written", frozen=True):
    """The reply to a `Write`.

    `first` is the first id where all rows are new; otherwise `row_metadata` names the rows.
    """

    first: int
    row_metadata: RowMetadata | None = None
    schema: Schema | None = None
    version: int = 0  # unless the write gave one for each row
    group_ids: list[int | None] | None = None  # of new rows in `FixedGroups`
    lineage: int | None = None  # of the ids


WriteReply: TypeAlias = Written | Described


class Discard(Message, tag="Discard", frozen=True):
    """No further write will name these blobs."""

    blobs: list[str]


class Find(RpcRequest["Found"], tag="Find", frozen=True):
    partition: str
    keys: list[str] | None = None
    where: dict[str, Any] = {}
    fields: tuple[str, ...] | None = None
    lost: bool = False
    limit: int | None = None
    dropped: bool = False


class Found(RepeatableReply, tag="Found", frozen=True):
    row_metadata: RowMetadata
    fields: tuple[str, ...]
    drops: list[DropInfo] = []
    lineage: int | None = None  # of the ids


class Locate(RpcRequest["Located"], tag="Locate", frozen=True):
    """Get a `Layout`, and keep its blobs until a `Cancel`."""

    partition: str
    ids: bytes
    fields: tuple[str, ...] | None = None
    lineage: int | None = None  # of `ids`, as in `Restored`


class Located(RepeatableReply, tag="Located", frozen=True):
    layout: Layout


class Clear(RpcRequest["Removed"], tag="Clear", frozen=True):
    partition: str
    ids: bytes | None = None
    lineage: int | None = None  # of `ids`, as in `Restored`


class Removed(Reply, tag="Removed", frozen=True):
    """Answers `Clear` and `Delete`. The rows are gone, but use capacity until it is reclaimed."""

    reclaimed: bool


class Reclaim(RpcRequest[Done], tag="Reclaim", frozen=True):
    """Wait until a partition's removed rows use no capacity. Unlike a removal, it is idempotent."""

    timeout: float | None = None
    name: str = ""  # of the partition, which may have been deleted


class Seal(RpcRequest[Done], tag="Seal", frozen=True):
    partition: str
    producer: str | None = None
    error: str | None = None
    force: bool = False


class Delete(RpcRequest["Removed"], tag="Delete", frozen=True):
    partition: str


class OpenGroup(RpcRequest["GroupAdmitted"], tag="Enter", frozen=True):
    """Wait for admission of a group, which stays open until a `CloseGroup` or a `Cancel`."""

    partition: str
    key: GroupKey
    consumes: LeaseRef | None = None
    timeout: float | None = None
    deadline: float | None = None  # in seconds from its admission
    reserve: int = 0  # bytes
    caller: Caller | None = None


class GroupAdmitted(Reply, tag="Admitted", frozen=True):
    group: int
    version: int
    must_confirm: bool = False


class ConfirmAdmission(RpcRequest[Done], tag="ConfirmAdmission", frozen=True):
    """A group that has waited begins its block. Until then, its prompt's delivery cannot fail."""

    open_id: int  # the id of the `OpenGroup`


class GroupEnded(Message, tag="GroupEnded", frozen=True):
    """The controller has dropped an open group, whose puts and exit raise `failure` from now on."""

    open_id: int  # the id of the `OpenGroup`
    failure: ErrorInfo


class CloseGroup(RpcRequest[Done], tag="Exit", frozen=True):
    open_id: int  # the id of the `OpenGroup`
    complete: bool
    error: str | None = None  # the exception that left its block


class DropGroup(RpcRequest[Done], tag="DropGroup", frozen=True):
    partition: str
    key: GroupKey


class SetVersion(RpcRequest[Done], tag="SetVersion", frozen=True):
    partition: str
    version: int
    lineage: int | None = None  # of the step that the caller has in hand


class WaitVersion(RpcRequest["Version"], tag="WaitVersion", frozen=True):
    partition: str
    version: int
    timeout: float | None = None


class Version(Reply, tag="Version", frozen=True):
    version: int
