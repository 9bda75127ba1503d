"""The contract of a sampler, and a protocol for each of its optional abilities."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import NDArray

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
