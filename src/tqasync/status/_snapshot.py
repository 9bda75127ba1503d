"""What a snapshot holds. docs/monitoring.md describes every attribute.

Two snapshots are equal if their rows stand alike, whatever their times, totals and consumers.
A `rate` is in rows a second and a `share` runs from 0 to 1, both over the `window`.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from rich.console import RenderableType

Kind: TypeAlias = Literal[
    "failed", "unknown_partition", "unknown_field", "no_consumer", "absent_rank", "full",
    "no_places", "slow_rank", "slow_task", "slow_field", "slow_producers",
]  # fmt: skip
"""What a finding is about, the gravest first."""


def _measured(default: Any) -> Any:
    return field(default=default, compare=False)


@dataclass(frozen=True)
class Finding:
    """One thing that holds the queue up. `task` or `field` is the culprit, if there is one."""

    kind: Kind
    summary: str
    reason: str
    partition: str
    task: str | None = None
    field: str | None = None

    def __str__(self) -> str:
        return f"{self.summary}: {self.reason}"


@dataclass(frozen=True)
class RankStatus:
    dp_rank: int
    replica: int
    host: str
    step: int | None
    """The number of the step that it began last."""

    lag: int
    """Steps that the leading rank has begun, and this one has not."""

    waiting: bool
    pace: float
    """Seconds that it has lately worked on a step."""


@dataclass(frozen=True)
class Totals:
    """Rows of a task over all its epochs. A loaded state does not move these."""

    done: int = 0
    redelivered: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskStatus:
    """One task. Its rows are those of its highest-numbered epoch."""

    ready: int = 0
    """Have every field that the task reads, and are in no step."""

    leased: int = 0
    """Are in a step that is not done, prefetched or yielded."""

    done: int = 0
    """Were acked, whether or not they have been freed since."""

    dropped: Mapping[str, int] = field(default_factory=dict)
    """Will never be delivered, by reason. A reason that has not occurred reads as 0."""

    pending: int = 0
    """Are not ready: they lack a field or a tag, or their group is incomplete."""

    redelivered: int = 0
    epoch: int = 0
    total: Totals = field(default=Totals(), compare=False)
    fields: tuple[str, ...] = ()
    consumers: int = _measured(0)
    ranks: tuple[RankStatus, ...] = _measured(())
    rate: float = _measured(0.0)
    waited: float = _measured(0.0)
    """Seconds without a step to begin, as a mean over the consumers."""

    waited_for: Mapping[str, float] = field(default_factory=dict, compare=False)
    """What they waited for, the longest first, with its share of the window."""

    window: float = _measured(0.0)
    staleness: float = _measured(0.0)
    """By how many versions the rows of the latest step were behind, on average."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dropped", Counter(self.dropped))

    @property
    def waited_share(self) -> float:
        return min(sum(self.waited_for.values()), 1.0)

    @property
    def lag(self) -> int:
        """That of the rank which is furthest behind."""
        return max((rank.lag for rank in self.ranks), default=0)


@dataclass(frozen=True)
class FieldStatus:
    type: str
    rows: int
    """How many of the partition's rows have it."""

    writer: str | None = _measured(None)
    """The task whose consumers add it to existing rows."""

    rate: float = _measured(0.0)


@dataclass(frozen=True)
class History:
    """A value for each of the last seconds, the oldest first."""

    put: list[int]
    bytes: list[int]
    done: dict[str, list[int]]
    staleness: dict[str, list[float]]


@dataclass(frozen=True)
class PartitionStatus:
    rows: int
    bytes: int
    """Payloads, keys and tags that are held. A blob counts until its last row goes."""

    capacity: int
    sealed: bool
    tasks: Mapping[str, TaskStatus]
    fields: Mapping[str, FieldStatus]
    version: int = 0
    error: str | None = None
    dataset: str | None = None
    """The dataset of a manager over which this partition is a pass."""

    put: int = 0
    """Rows that were ever added."""

    staleness: int = 0
    """By how many versions the oldest row is behind."""

    age: float = _measured(0.0)
    """Seconds since the oldest row was put."""

    rate: float = _measured(0.0)
    blocked: float = _measured(0.0)
    """Seconds during which some put or feed waited for room, or some group for its place."""

    blocked_share: float = _measured(0.0)
    blocked_puts: int = _measured(0)
    sources: tuple[tuple[str, str], ...] = _measured(())
    """The partition and the task of each stage that puts rows here with `consumes`."""

    window: float = _measured(0.0)
    history: History | None = field(default=None, compare=False, repr=False)


@dataclass(frozen=True)
class UnitStatus:
    host: str
    bytes: int
    capacity: int | None


@dataclass(frozen=True)
class Status:
    """A whole queue at one instant. Print it, or leave it as a notebook cell's value."""

    partitions: Mapping[str, PartitionStatus]
    bytes: int
    capacity: int
    units: Mapping[str, UnitStatus] = field(default_factory=dict)
    diagnosis: tuple[Finding, ...] = _measured(())
    """What holds the queue up, the gravest first."""

    past_passes: Mapping[str, PartitionStatus] = field(default_factory=dict, compare=False)
    """For each dataset of a running manager, the counters of its deleted passes."""

    # The views import this module, and a controller never pays for rich.

    def scalars(self) -> dict[str, float]:
        """Every figure under a name such as `train/update/done`, for an experiment tracker."""
        from tqasync.status._scalars import scalars

        return scalars(self)

    def __rich__(self) -> "RenderableType":
        from tqasync.status._terminal import overview

        return overview(self)

    def __str__(self) -> str:
        from tqasync.status._terminal import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        from tqasync.status._terminal import as_html

        return as_html(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
