"""The messages between a client and the controller. None holds a payload.

A `Request` gets exactly one `Reply` with its id. Row ids travel as int64 bytes, and tags as one
MessagePack map per row, which the controller keeps encoded.
"""

from collections.abc import Iterable
from typing import Any, Final, Literal, Self, TypeAlias

import numpy as np
from msgspec import Struct
from msgspec.structs import astuple
from numpy.typing import NDArray

from tqasync import errors
from tqasync.protocols import Ids
from tqasync.schema import Declaration, Field, Schema
from tqasync.status import Status

VERSION: Final = 1

Cells: TypeAlias = NDArray[np.uint32]
"""Where values lie: shape (rows, fields, 4), the last axis indexed by the names below."""

BLOB: Final = 0  # the controller's number for the blob; 0 where the row lacks the field
OFFSET: Final = 1  # of the value's first byte in the blob
SIZE: Final = 2  # 1 if dense, the length if ragged, the bytes of an object
CHECK: Final = 3  # a checksum, or 0 where the storage checks for itself

TaskKey: TypeAlias = tuple[str, str, int]
"""One pass over a partition: the partition, the task's name and the epoch."""

Seat: TypeAlias = tuple[int, int]
"""A dp_rank and a replica."""


GroupKey: TypeAlias = str | int


def pack_ids(ids: Any) -> bytes:
    return np.asarray(ids, np.int64).tobytes()


def unpack_ids(data: bytes) -> Ids:
    return np.frombuffer(data, np.int64)


def unpack_cells(data: bytes | bytearray, rows: int, fields: int) -> Cells:
    return np.frombuffer(data, np.uint32).reshape(rows, fields, 4)


def weight(labels: Iterable[str | bytes | None]) -> int:
    """What keys or tags count against the capacity."""
    return sum(map(len, filter(None, labels)))


def unit_of(blob: str) -> str:
    """Where a blob of the memory backend lies: its name starts with the id of its unit."""
    return blob.partition("-")[0]


class Part(Struct, frozen=True, array_like=True, gc=False):
    """A piece of a message."""


class Hello(Part, frozen=True):
    """A socket's first message. `process` is the same for all sessions of a process."""

    version: int
    session: str
    process: str
    resume: bool


class Welcome(Part, frozen=True, tag=True):
    """The answer to `Hello`, unless that is a `Refusal`."""

    queue: str
    capacity: int
    storage: str
    storage_options: dict[str, Any]
    spill: str | None = None


class Plan(Part, frozen=True):
    """The stream arguments on which all consumers of a task must agree."""

    fields: tuple[str, ...]
    batch_size: int
    micro_batch_size: int | None = None
    ranked: bool = False
    dp_size: int | None = None
    replicas: int | None = 1
    sampler: str = "fifo"
    sampler_options: dict[str, Any] = {}
    tail: Literal["keep", "pad", "drop"] = "keep"
    max_deliveries: int | None = None
    balance: str | None = None
    max_tokens: int | None = None
    totals: tuple[str, ...] = ()

    @property
    def lockstep(self) -> bool:
        return self.dp_size is not None

    @property
    def shares(self) -> int:
        """Into how many parts a step is split."""
        return self.dp_size or 1

    @property
    def step_size(self) -> int:
        return self.batch_size * self.shares


class Terms(Part, frozen=True):
    """The stream arguments that each consumer chooses for itself."""

    seat: Seat = (0, 0)
    manual: bool = False
    prefetch: int = 2
    max_steps: int | None = None
    max_wait: float | None = None
    max_unacked: int | None = None
    units: tuple[str, ...] = ()  # those on the consumer's own host


class Claim(Part, frozen=True):
    """A consumer's hold on some rows of a step, given by their positions in it."""

    task: TaskKey
    stream: str
    seat: Seat
    step: int
    positions: tuple[int, ...]
    only_padding: bool = False


class Sized(Part, frozen=True):
    """The group of each row of a put, where groups have a known size."""

    keys: list[GroupKey]
    size: int


Grouping: TypeAlias = Sized | int
"""Where a put's rows belong: in groups of a known size, or in the entered one of this number."""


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


class Blob(Part, frozen=True):
    """A stored blob that holds the next `rows` rows of a write."""

    name: str
    nbytes: int
    rows: int
    shared: bool = False
    """Other writes may name it too, until a `Discard` does. `nbytes` is this one's part."""


class Labels(Part, frozen=True):
    """What a `BatchMeta` tells of each row. None stands for a list of defaults."""

    ids: bytes
    keys: list[str | None] | None = None
    tags: list[bytes | None] | None = None
    groups: list[GroupKey | None] | None = None
    versions: list[int] | None = None
    probabilities: list[float] | None = None

    def between(self, start: int, stop: int) -> Self:
        ids, *columns = astuple(self)
        return type(self)(ids[8 * start : 8 * stop], *(it and it[start:stop] for it in columns))


class Layout(Part, frozen=True):
    """Where to read some rows."""

    rows: int
    fields: dict[str, Field]
    cells: bytes
    blobs: dict[int, str]


class Message(Struct, tag=True, frozen=True, array_like=True, gc=False):
    pass


# From a client


class Request(Message, frozen=True):
    id: int


class Declare(Request, frozen=True):
    partition: str
    declaration: Declaration


class Describe(Request, frozen=True):
    partition: str


class Reserve(Request, frozen=True):
    """Wait for room, and hold it until a `Write` uses it or a `Cancel` gives it up."""

    intent: Intent
    timeout: float | None = None


class Write(Request, frozen=True):
    """Commit stored blobs. From here on they are the controller's, even if it refuses them."""

    intent: Intent
    blobs: list[Blob]
    cells: bytearray
    tags: list[bytes | None] | None = None
    reservation: int | None = None
    timeout: float | None = None


class Find(Request, frozen=True):
    partition: str
    keys: list[str] | None = None
    where: dict[str, Any] = {}
    fields: tuple[str, ...] | None = None


class Locate(Request, frozen=True):
    """Get a `Layout`, and keep its blobs until a `Cancel`."""

    partition: str
    ids: bytes
    fields: tuple[str, ...] | None = None


class Clear(Request, frozen=True):
    partition: str
    ids: bytes | None = None


class Seal(Request, frozen=True):
    partition: str
    producer: str | None = None
    error: str | None = None
    force: bool = False


class Delete(Request, frozen=True):
    partition: str


class Enter(Request, frozen=True):
    """Wait to begin a group, which lasts until an `Exit` or a `Cancel`."""

    partition: str
    key: GroupKey
    consumes: Claim | None = None
    timeout: float | None = None


class Exit(Request, frozen=True):
    entry: int
    complete: bool


class DropGroup(Request, frozen=True):
    partition: str
    key: GroupKey


class SetVersion(Request, frozen=True):
    partition: str
    version: int


class WaitVersion(Request, frozen=True):
    partition: str
    version: int
    timeout: float | None = None


class Join(Request, frozen=True):
    stream: str
    task: TaskKey
    plan: Plan
    terms: Terms


class Next(Request, frozen=True):
    """Ack whole steps, and wait for consent to begin another."""

    task: TaskKey
    stream: str
    ack: tuple[int, ...] = ()
    timeout: float | None = None


class Settle(Request, frozen=True):
    """Ack or release rows."""

    claim: Claim
    ids: bytes
    release: bool = False


class Leave(Request, frozen=True):
    """Ack whole steps and detach. `lost` says that an exception is the cause."""

    task: TaskKey
    stream: str
    ack: tuple[int, ...] = ()
    lost: bool = False
    yielded: int | None = None  # how many steps; one that was begun beyond them was not delivered


class Report(Request, frozen=True):
    pass


class Ping(Request, frozen=True):
    pass


class Goodbye(Request, frozen=True):
    """`tidy` says that the controller has been told of every blob that the client stored."""

    lost: bool = False
    tidy: bool = False


class Ack(Message, frozen=True):
    """Ack whole steps without asking for another."""

    task: TaskKey
    stream: str
    steps: tuple[int, ...]


class Cancel(Message, frozen=True):
    """Withdraw a request that still waits, or let go of what it holds."""

    request: int


class Discard(Message, frozen=True):
    """No further write will name these blobs."""

    blobs: list[str]


ToController: TypeAlias = (
    Declare | Describe | Reserve | Write | Find | Locate | Clear | Seal | Delete
    | Enter | Exit | DropGroup | SetVersion | WaitVersion
    | Join | Next | Settle | Leave | Report | Ping | Goodbye | Ack | Cancel | Discard
)  # fmt: skip


# From the controller


class Reply(Message, frozen=True):
    id: int


class Done(Reply, frozen=True):
    pass


class Failure(Part, frozen=True):
    kind: str
    message: str
    ids: tuple[int, ...] = ()
    keys: tuple[str | None, ...] = ()

    @classmethod
    def of(cls, error: errors.Error) -> Self:
        return cls(type(error).__name__, str(error), error.ids, error.keys)

    def error(self) -> errors.Error:
        kinds = {kind.__name__: kind for kind in errors.Error.__subclasses__()}
        return kinds.get(self.kind, errors.Error)(self.message, ids=self.ids, keys=self.keys)


class Refusal(Part, frozen=True, tag=True):
    failure: Failure


class Failed(Reply, frozen=True):
    failure: Failure


class Described(Reply, frozen=True):
    """Answers `Describe`; and a write that must be encoded again, for this schema."""

    schema: Schema


class Reserved(Reply, frozen=True):
    capacity: int


class Written(Reply, frozen=True):
    """`first` is the first id where all rows are new; otherwise `labels` names the rows."""

    first: int
    labels: Labels | None = None
    schema: Schema | None = None
    version: int = 0


class Admitted(Reply, frozen=True):
    group: int
    version: int


class Version(Reply, frozen=True):
    version: int


class Found(Reply, frozen=True):
    labels: Labels
    fields: tuple[str, ...]


class Located(Reply, frozen=True):
    layout: Layout


class Begin(Reply, frozen=True):
    """The consumer may yield a step that it was offered."""

    step: int
    number: int


class End(Reply, frozen=True):
    pass


class Reported(Reply, frozen=True):
    status: Status


class Offer(Message, frozen=True):
    """A consumer's share of a step, to fetch now. It starts at position `start` of the step."""

    stream: str
    step: int
    start: int
    labels: Labels
    layout: Layout
    padding: list[int]
    micro_batches: list[int]
    totals: dict[str, int | float] = {}


class Revoke(Message, frozen=True):
    """An offered step was taken back."""

    stream: str
    step: int


class Evict(Message, frozen=True):
    """The stream is detached, and raises this from now on."""

    stream: str
    failure: Failure


class Notice(Message, frozen=True):
    """A warning for the client's log."""

    text: str


class Closing(Message, frozen=True):
    reason: str


ToClient: TypeAlias = (
    Done | Failed | Described | Reserved | Written | Found | Located | Begin | End | Reported
    | Admitted | Version | Offer | Revoke | Evict | Notice | Closing
)  # fmt: skip
