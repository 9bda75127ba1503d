"""The contract of a sampler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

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

    A sampler may also have:

    - `needs_tags`, the names of tags without which a row is not ready;
    - `whole_groups = True`, to be told of a group's rows together, once all are ready;
    - `check_tags(tags)`, which raises to refuse a write whose tags it could not use;
    - `shed()`, called once rows have been added, which returns None or rows to drop, by reason.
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
