"""The contract of a storage backend, and the optional abilities that one may add."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

VIEW_THRESHOLD = 256 << 10
"""A span of more bytes than this is worth a view. Copying a shorter one is faster."""


@dataclass(frozen=True, kw_only=True)
class Site:
    """Where a queue keeps its blobs, and which process is opening that storage."""

    url: str = field(repr=False)
    """The storage URL. It may hold a password, which no message may show."""

    queue: str
    """Letters and digits unique to the queue. A backend touches nothing outside this namespace."""

    writer: str
    """Letters and digits unique to this opening. `Storage.list` finds its blobs by them."""

    owner: bool = False
    """True in the controller, which opens the site first and closes it last."""

    options: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """The user's `storage_options`."""

    fsync: bool = False
    """The user wants a blob to outlast a power cut, once `put` has returned."""


class Read(NamedTuple):
    """Fill `into` with the bytes of `blob` that start at `offset`."""

    blob: str
    offset: int
    into: memoryview


Span: TypeAlias = tuple[str, int, int]
"""Some bytes of a blob: its name, an offset and a size."""


class View(NamedTuple):
    """Spans end to end in `memory`, once `reads` have filled in what is not mapped."""

    memory: memoryview
    reads: list[Read]


class Storage(Protocol):
    """Immutable blobs, shared by every process of a queue.

    An instance belongs to one event loop, and its calls may overlap. Buffers are flat views of
    bytes. Failures are `tqasync.Error`s: `Full`, `Unauthorized`, `Disconnected`, `DataLost`.
    """

    async def put(self, buffers: Sequence[memoryview]) -> str:
        """Store the buffers, joined, as one blob and return a name that was never used before.

        Every process can read the blob once this returns. A put that fails or is cancelled leaves
        nothing, or something that `list` reports.
        """

    async def get(self, reads: Sequence[Read]) -> None:
        """Fill every buffer, or raise `DataLost` if a blob is missing or too short."""

    async def delete(self, blobs: Sequence[str]) -> None:
        """Remove these blobs, whoever wrote them. Missing ones are ignored."""

    async def list(self, writer: str | None = None) -> Sequence[str]:
        """Name the queue's blobs, unfinished ones included; or those of one departed writer."""

    async def aclose(self) -> None:
        """Close connections. Blobs stay; an owner that leaves none leaves no other trace."""


StorageFactory: TypeAlias = Callable[[Site], Awaitable[Storage]]
"""What an entry point in `tqasync.backends` names. It raises if the site cannot be used."""


@runtime_checkable
class SupportsSharedBlobs(Protocol):
    """A `Storage` whose requests may be so costly that small puts should share one."""

    @property
    def shares_blobs(self) -> bool:
        """If True, the queue joins concurrent small puts into one blob."""


@runtime_checkable
class SupportsPutUndo(Protocol):
    """A `Storage` that may clean up after a cancelled put by itself."""

    @property
    def undoes_puts(self) -> bool:
        """If True, a cancelled `put` removes its blob, at once or soon after.

        Otherwise the queue lets a put finish, and then deletes the blob.
        """


@runtime_checkable
class SupportsChecks(Protocol):
    """A `Storage` that detects damage by itself, which spares the queue its checksums."""

    def checks(self, blob: str, /) -> bool:
        """Whether `get` notices any damage to this blob, and the blob is lost whole or not at all.

        The answer depends on the name alone: it is the same in every process, and after a loss.
        """


@runtime_checkable
class SupportsPutNow(Protocol):
    """A `Storage` that can sometimes store a blob without waiting."""

    def put_now(self, buffers: Sequence[memoryview], /) -> str | None:
        """Do what `put` does without blocking. Or store nothing and return None, for a `put`."""


@runtime_checkable
class SupportsGetNow(Protocol):
    """A `Storage` that can sometimes read without waiting."""

    def maps(self, blobs: Iterable[str], /) -> bool:
        """Whether `get_now` is worth a try for these blobs. This is a hint, and must be cheap."""

    def get_now(self, targets: Sequence[tuple[memoryview, Sequence[Span]]], /) -> bool:
        """Fill each target with its spans, end to end, without blocking, and return True.

        Return False if that would take a wait, or if a blob is missing or too short. The queue
        then calls `get`.
        """


@runtime_checkable
class SupportsViews(Protocol):
    """A `Storage` that can hand out stored bytes without a copy, for reads with `copy=False`."""

    async def view(self, wanted: Sequence[tuple[Sequence[Span], int]], /) -> Sequence[View | None]:
        """Return a view for each pair of spans and alignment, or None to have them copied.

        A view's first byte lies at a multiple of the alignment. Its memory is writable, a write to
        it changes no blob, and it keeps its bytes after the blobs are deleted.
        """


@runtime_checkable
class SupportsLocalUnits(Protocol):
    """A `Storage` that keeps blobs in storage units, some of which are on this host.

    The name of such a blob starts with the id of its unit and a "-".
    """

    @property
    def local_units(self) -> tuple[str, ...]:
        """The ids of the units on this host. A stream prefers the rows that lie in them."""


@runtime_checkable
class SupportsUnitRefresh(Protocol):
    """A `Storage` that keeps a list of storage units, which can go out of date."""

    async def refresh_units(self) -> None:
        """Update the list. The queue calls this when a write went to a unit that has left."""


def unit_of(blob: str) -> str:
    """The id of the storage unit that holds a blob. See `SupportsLocalUnits`."""
    return blob.partition("-")[0]
