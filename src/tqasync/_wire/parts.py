"""The base classes of messages, the structs that several of them share, and safe decoding."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, ClassVar, Final, Generic, Self, TypeAlias

import msgspec
import numpy as np
from msgspec import Struct, msgpack
from msgspec.structs import astuple
from numpy.typing import NDArray
from typing_extensions import TypeVar

from tqasync import errors
from tqasync._schema import Field
from tqasync.protocols import Ids

Cells: TypeAlias = NDArray[np.uint32]
"""Where values lie: shape (rows, fields, CELL_WORDS), the last axis indexed by the names below."""

CELL_WORDS: Final = 4  # each of 32 bits
BLOB: Final = 0  # the controller's number for the blob; 0 where the row lacks the field
OFFSET: Final = 1  # of the value's first byte in the blob
SIZE: Final = 2  # 1 if dense, the length if ragged, the bytes of an object
CHECK: Final = 3  # a checksum, or 0 where the storage checks for itself

TaskKey: TypeAlias = tuple[str, str, int]
"""One pass over a partition: the partition, the task's name and the epoch."""

RankId: TypeAlias = tuple[int, int]
"""A dp_rank and a replica."""

GroupKey: TypeAlias = str | int

T = TypeVar("T")


def pack_ids(ids: Any) -> bytes:
    return np.asarray(ids, np.int64).tobytes()


def unpack_ids(data: bytes) -> Ids:
    return np.frombuffer(data, np.int64)


def unpack_cells(data: bytes | bytearray, rows: int, fields: int) -> Cells:
    return np.frombuffer(data, np.uint32).reshape(rows, fields, CELL_WORDS)


def metadata_bytes(row_metadata: Iterable[str | bytes | None]) -> int:
    """What keys or tags count against the capacity."""
    return sum(map(len, filter(None, row_metadata)))


class WireStruct(Struct, frozen=True, array_like=True, gc=False):
    """A struct that is encoded as an array of its attributes."""


class Message(Struct, frozen=True, array_like=True, gc=False):
    """Anything that a session sends after its handshake, told apart by its tag."""


class Reply(Message, frozen=True):
    """The answer to the request with this `id`."""

    repeatable: ClassVar[bool] = False
    id: int


class RepeatableReply(Reply, frozen=True):
    """A reply that is not journaled: a restarted controller answers its request anew."""

    repeatable: ClassVar[bool] = True


ReplyT_co = TypeVar("ReplyT_co", bound=Reply, default=Reply, covariant=True)


class RpcRequest(Message, Generic[ReplyT_co], frozen=True):
    """A message that gets exactly one reply with the same `id`: a `ReplyT_co`, or `Failed`."""

    id: int

    @property
    def timeout(self) -> float | None:
        """How long the request may be parked. A kind that can time out overrides this."""
        return None

    @property
    def partition(self) -> str | None:
        """The partition, for a kind that names one directly, and not in a task or a header."""
        return None


class Done(Reply, tag="Done", frozen=True):
    """The request was carried out, and has no result."""


class ErrorInfo(WireStruct, frozen=True):
    """A `tqasync.Error` in transit. `kind` is the name of its class."""

    kind: str
    message: str
    ids: tuple[int, ...] = ()
    keys: tuple[str | None, ...] = ()

    @classmethod
    def of(cls, error: errors.Error) -> Self:
        return cls(type(error).__name__, str(error), error.ids, error.keys)

    def error(self) -> errors.Error:
        kinds = {kind.__name__: kind for kind in errors.Error.__subclasses__()}
        kinds[errors.Abandoned.__name__] = errors.Abandoned
        return kinds.get(self.kind, errors.Error)(self.message, ids=self.ids, keys=self.keys)


class Failed(Reply, tag="Failed", frozen=True):
    failure: ErrorInfo


class LeaseRef(WireStruct, frozen=True):
    """A consumer's hold on some rows of a step, given by their positions in it."""

    task: TaskKey
    stream: str
    rank_id: RankId
    step: int
    positions: tuple[int, ...]
    only_padding: bool = False


class RowMetadata(WireStruct, frozen=True):
    """What a `BatchMeta` tells of each row. None stands for a list of defaults."""

    ids: bytes
    keys: list[str | None] | None = None
    tags: list[bytes | None] | None = None
    groups: list[GroupKey | None] | None = None
    versions: list[int] | None = None
    probabilities: list[float] | None = None
    group_ids: list[int | None] | None = None

    @classmethod
    def joined(cls, parts: list[Self], start: int, stop: int) -> Self:
        """The rows from `start` to `stop` of each part, end to end."""
        if len(parts) == 1:
            return parts[0].between(start, stop)
        ids, *columns = zip(*map(astuple, parts), strict=True)
        joined: list[Any] = []
        for column, default in zip(columns, (None, None, None, 0, None, None), strict=True):
            blank = [default] * (stop - start)
            pieces = (part[start:stop] if part else blank for part in column)
            joined.append(list(chain.from_iterable(pieces)) if any(column) else None)
        return cls(b"".join([part[8 * start : 8 * stop] for part in ids]), *joined)

    def between(self, start: int, stop: int) -> Self:
        if not start and 8 * stop == len(self.ids):
            return self
        if not (self.keys or self.tags or self.groups or self.versions or self.probabilities):
            return type(self)(self.ids[8 * start : 8 * stop])
        ids, *columns = astuple(self)
        return type(self)(ids[8 * start : 8 * stop], *(col and col[start:stop] for col in columns))

    def take(self, rows: list[int]) -> Self:
        ids, *columns = astuple(self)
        chosen = b"".join(ids[8 * row : 8 * row + 8] for row in rows)
        return type(self)(chosen, *(col and [col[row] for row in rows] for col in columns))


class DropInfo(WireStruct, frozen=True):
    """Why a row was dropped: a `Drop` in transit."""

    task: str | None
    reason: str
    error: str | None = None


class MixedField(WireStruct, frozen=True):
    """A field of which some values were stored before it widened, or are missing and so None."""

    stored: dict[int, Field]
    """The type that it has in each of the earlier blobs."""

    has_tensors: bool
    """Whether those values are tensors, and not Python's numbers, if it now holds objects."""


class Layout(WireStruct, frozen=True):
    """Where to read some rows."""

    rows: int
    fields: dict[str, Field]
    cells: bytes
    blobs: dict[int, str]
    mixed: dict[str, MixedField] = {}


class FixedGroups(WireStruct, frozen=True):
    """The group of each row of a put, where groups have a known size."""

    keys: list[GroupKey]
    size: int


Grouping: TypeAlias = FixedGroups | int
"""Where a put's rows belong: in groups of a known size, or in the open group of this number."""


def decode(decoder: msgpack.Decoder[T], data: bytes | memoryview) -> T:
    """Decode bytes that another process sent.

    Raises `msgspec.DecodeError` for every kind of bad input, which msgspec alone does not.
    """
    try:
        return decoder.decode(data)
    except msgspec.DecodeError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError) as error:
        raise msgspec.DecodeError(f"malformed MessagePack ({type(error).__name__})") from None


def decode_as(kind: type[T], data: bytes | memoryview) -> T:
    return decode(msgpack.Decoder(kind), data)
