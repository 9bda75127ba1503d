"""The contracts that plugins implement: `Storage`, `Sampler`, and their optional abilities."""

from collections.abc import Awaitable, Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

__all__ = [
    "Ids",
    "Locality",
    "PlaceOrder",
    "Read",
    "Request",
    "Rows",
    "Sampler",
    "SamplerFactory",
    "Selection",
    "Site",
    "Span",
    "Storage",
    "StorageFactory",
    "SupportsCheckTags",
    "SupportsChecks",
    "SupportsExplainWait",
    "SupportsFeedWindow",
    "SupportsGetNow",
    "SupportsLocalUnits",
    "SupportsLocality",
    "SupportsNeedsTags",
    "SupportsPutNow",
    "SupportsPutUndo",
    "SupportsRateLimit",
    "SupportsRewind",
    "SupportsSharedBlobs",
    "SupportsShed",
    "SupportsStateDict",
    "SupportsUnitRefresh",
    "SupportsViews",
    "SupportsWholeGroups",
    "View",
]

# Storage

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


# Samplers

Ids: TypeAlias = NDArray[np.int64]


class Rows(Protocol):
    """What a sampler may know about some rows. Valid only during the call that passes it."""

    @property
    def ids(self) -> Ids:
        """The rows' ids. The sampler may keep this array."""

    @property
    def places(self) -> Ids:
        """How many rows the partition got before each. Unlike ids, these repeat in a new queue."""

    @property
    def returned(self) -> bool:
        """Whether the rows were selected before and have come back."""

    @property
    def tags(self) -> Sequence[Mapping[str, Any]]:
        """Each row's tags."""

    @property
    def groups(self) -> Ids:
        """A number for each row's group, or 0 where it is in none."""

    @property
    def versions(self) -> Ids:
        """The version of the policy that made each row."""

    def lengths(self, field: str | tuple[str, ...]) -> Ids:
        """Each row's length in a ragged field that the task reads."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Request:
    """What the controller asks of a sampler. Later releases may add attributes."""

    # The journal stores the attributes under these public names. A new one needs a default.

    size: int
    """The rows, or groups, in a full step, over all ranks."""

    sealed: bool = False
    """No new row will come: select or drop what is left."""

    flush: bool = False
    """A consumer has waited long enough: a short step is welcome."""

    epoch: int = 0
    """Which pass over the rows this is."""

    crowded: bool = False
    """The queue is full, so no new row will come until a step is formed."""

    reach: int = 0
    """Earlier steps, perhaps of an earlier sampler, were chosen among the rows up to this place."""

    def is_met_by(self, count: int) -> bool:
        """Whether `count` rows or groups make a full step, or a short one that is welcome."""
        return count >= self.size or (count > 0 and (self.sealed or self.flush))


@dataclass(frozen=True, slots=True)
class Selection:
    """A sampler's answer. The rows in it leave the sampler, unless they are `kept`."""

    ids: Ids | Sequence[int] = ()
    """The step's rows, in order."""

    dropped: Mapping[str, Ids | Sequence[int]] = field(default_factory=dict, kw_only=True)
    """Rows that this task will never receive, by reason."""

    sizes: Sequence[int] | None = field(default=None, kw_only=True)
    """Cuts `ids` into groups, each of which stays on one rank."""

    kept: Sequence[bool] | None = field(default=None, kw_only=True)
    """True for each draw after which the row stays in the sampler, and may be drawn again.

    If a draw is never acked, `add` is told of it as a returned row, even if it is still held.
    """

    probabilities: Sequence[float] | None = field(default=None, kw_only=True)
    """The chance that each draw had, for `meta.probabilities`."""


class Sampler(Protocol):
    """Chooses the rows of each step of one task. It runs inside the controller.

    The cost of a call should follow the rows that it names, never the rows that wait.

    A sampler gains an optional ability by having the members of a `Supports...` protocol.
    """

    def add(self, rows: Rows) -> None:
        """These rows are ready to be selected."""

    def retag(self, rows: Rows) -> None:
        """The tags of these rows, which the sampler holds, have changed."""

    def remove(self, ids: Ids) -> None:
        """These rows, which the sampler holds, are gone for good."""

    def select(self, request: Request) -> Selection | None:
        """Choose the next step, or return None to wait for more rows."""


SamplerFactory: TypeAlias = Callable[..., Sampler]
"""What an entry point in `tqasync.samplers` names. It is called with `sampler_options`."""


@runtime_checkable
class SupportsNeedsTags(Protocol):
    """A sampler that is told of a row only once the row has certain tags."""

    @property
    def needs_tags(self) -> Collection[str]:
        """The names of those tags. They are read once, when the sampler is made."""


@runtime_checkable
class SupportsWholeGroups(Protocol):
    """A sampler that selects groups of rows, and gives `Selection.sizes`."""

    @property
    def whole_groups(self) -> bool:
        """If true, `add` gets all rows of a group in one call, once all are ready.

        If one of them is removed, the rest follow before the next `select`.
        """


@runtime_checkable
class SupportsCheckTags(Protocol):
    """A sampler that refuses a write whose tags it could not use."""

    def check_tags(self, tags: Mapping[str, Any], /) -> None:
        """Raise to refuse one row's tags. These are only the tags that are being written."""


@runtime_checkable
class SupportsShed(Protocol):
    """A sampler that drops rows as others come, even while no consumer wants a step."""

    def shed(self) -> Mapping[str, Ids | Sequence[int]] | None:
        """Return the rows to drop now, by reason, or None. It is called after rows are added."""


@runtime_checkable
class SupportsRateLimit(Protocol):
    """A sampler that makes new rows wait while its task is too far behind them."""

    @property
    def limits_rate(self) -> bool:
        """Whether it may ever hold back puts. This is read once, when the sampler is made.

        If true, `Request.sealed` is set only once a consumer has no other step to take.
        """

    def holds_back_puts(self, size: int, /) -> str | None:
        """Why new rows must wait, as a clause that starts with "it", or None if they need not.

        Give a reason only if `select` would give a step of `size`, or else both sides wait.
        """


@runtime_checkable
class SupportsStateDict(Protocol):
    """A sampler that continues in the same order after a restart or from a checkpoint."""

    def state_dict(self) -> Any:
        """Return the sampler's state, with the rows that it holds, as plain values and arrays."""

    def load_state_dict(self, state: Any, /) -> None:
        """Load a state into a new sampler. The state's tuples have become lists."""


class PlaceOrder(Protocol):
    """An order of rows that depends only on their places.

    Saved states hold its results, so it must give the same ones in every process and release.
    """

    def keys(self, places: Ids, /) -> NDArray[np.float64]:
        """Each row's sort key: finite, not negative, and different from every other row's."""

    def reach(self, places: Ids, placed: int, /) -> int:
        """How many of the partition's `placed` rows, from the first, a step was chosen among.

        It is an `int` above each of the step's `places`. A state can be resumed only once that
        many rows have been put again. `placed` suits any order.
        """

    def start(self, key: float, /) -> int:
        """A place before which no row has a higher key than this. 0 suits any order.

        A feed resumes no later than this place, so a higher one saves work.
        """


@runtime_checkable
class SupportsRewind(Protocol):
    """A sampler whose task `load_state_dict` can move to any saved position, even in a new queue.

    The controller makes a new sampler, and adds only the rows that come after the position.
    """

    def rewind_order(self, epoch: int, /) -> PlaceOrder | None:
        """The order in which it selects rows that are ready in time, or None if it has none."""


@runtime_checkable
class SupportsExplainWait(Protocol):
    """A sampler that adds its own reason to the warnings and timeouts of a waiting stream."""

    def explain_wait(self, ready: int, size: int, /) -> str | None:
        """Why `ready` rows may make no step of `size`, as a clause that starts with "it"."""


@runtime_checkable
class SupportsFeedWindow(Protocol):
    """A factory of samplers that can keep their order apart from how far ahead a feed is."""

    def with_feed_window(self, window: int, options: Mapping[str, Any], /) -> Sampler | None:
        """Make the sampler of a lockstep task that reads an ordered feed.

        The sampler should choose among no more than `window` consecutive places at a time.
        `options` are the stream's `sampler_options`. Return None to have the factory called as
        usual. On a class, this is a class method.
        """


class Locality(Protocol):
    """Tells a sampler which storage units hold its rows, and which are far from the consumer."""

    def units_of(self, ids: Ids, /) -> Sequence[str]:
        """For each row that is being added, the unit with most of its data, or ""."""

    @property
    def far_units(self) -> frozenset[str]:
        """During `select`: the units on other consumers' hosts, and not on this consumer's."""


@runtime_checkable
class SupportsLocality(Protocol):
    """A factory of samplers that prefer the rows on a consumer's own host."""

    def with_unit_locality(
        self, locality: Locality, options: Mapping[str, Any], /
    ) -> Sampler | None:
        """Make the sampler of a task without lockstep, while storage units are attached.

        The sampler should select the rows of far units last, but never wait to avoid them.
        `options` are the stream's `sampler_options`. Return None to have the factory called as
        usual. On a class, this is a class method.
        """
