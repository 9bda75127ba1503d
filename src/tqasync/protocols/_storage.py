"""The contract of a storage backend."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias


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
