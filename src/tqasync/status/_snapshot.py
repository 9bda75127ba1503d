"""The dataclasses of a status snapshot, and how the figures of two partitions add up.

docs/monitoring.md describes every attribute.

Two snapshots are equal if their rows are in the same states, whatever their times, totals and
consumers. A `rate` is in rows a second and a `share` runs from 0 to 1, both over the `window`.
"""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, TypeVar

T = TypeVar("T")

Kind: TypeAlias = Literal[
    "failed", "silent_host", "unknown_partition", "unknown_field", "unknown_tag", "abandoned_feed",
    "no_consumer", "absent_rank", "stalled_task", "full", "no_places", "dropped_rows", "slow_rank",
    "slow_task", "slow_field", "slow_producers",
]  # fmt: skip
"""What a finding is about, the gravest first."""


def _measured(default: Any) -> Any:
    """A dataclass field that equality ignores."""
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
    """One connected rank of a task."""

    dp_rank: int
    replica: int
    host: str
    step: int | None
    """The number of the step that the rank began last."""

    lag: int
    """Steps that the leading rank has begun, and this one has not."""

    waiting: bool
    pace: float
    """Seconds that the rank has lately worked on a step."""


@dataclass(frozen=True)
class Totals:
    """A task's row counts over all its epochs. Loading a saved position does not change them."""

    done: int = 0
    redelivered: int = 0
    dropped: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class TaskStatus:
    """One task of a partition. The row counts are those of its highest-numbered epoch."""

    ready: int = 0
    """Rows that have every field that the task reads, and are in no step."""

    leased: int = 0
    """Rows in a step that is not done, prefetched or yielded."""

    done: int = 0
    """Rows that were acked, whether or not they have been freed since."""

    dropped: Mapping[str, int] = field(default_factory=dict)
    """Rows that will never be delivered, by reason. A reason that has not occurred reads as 0."""

    pending: int = 0
    """Rows that are not ready: they lack a field or a tag, or their group is incomplete."""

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
    """What the consumers waited for, the longest first, with its share of the window."""

    window: float = _measured(0.0)
    staleness: float = _measured(0.0)
    """By how many versions the rows of the latest step were behind, on average."""

    absent_ranks: tuple[tuple[int, int], ...] = _measured(())
    """The `dp_rank` and `replica` of each rank that its connected ranks lack."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "dropped", Counter(self.dropped))

    @property
    def waited_share(self) -> float:
        return min(sum(self.waited_for.values()), 1.0)

    @property
    def lag(self) -> int:
        """The lag of the rank that is furthest behind."""
        return max((rank.lag for rank in self.ranks), default=0)


@dataclass(frozen=True)
class FieldStatus:
    """One field of a partition."""

    type: str
    rows: int
    """How many of the partition's rows have the field."""

    writer: str | None = _measured(None)
    """The task whose consumers add the field to existing rows."""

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
    """One partition, with its tasks and fields."""

    rows: int
    bytes: int
    """The size of the payloads, keys and tags held. A blob counts until its last row goes."""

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
    """Seconds during which some put or feed waited for capacity, or some group for admission."""

    blocked_share: float = _measured(0.0)
    blocked_puts: int = _measured(0)
    sources: tuple[tuple[str, str], ...] = _measured(())
    """The partition and the task of each stage that puts rows here with `consumes`."""

    window: float = _measured(0.0)
    history: History | None = field(default=None, compare=False, repr=False)
    blocked_for: Mapping[str, float] = field(default_factory=dict, compare=False)
    """What the producers waited for, the longest first, with its share of the window."""

    dropped_rows: int = 0
    """The dropped rows that `keep_dropped` keeps."""

    dropped_bytes: int = 0
    """The part of `bytes` that only those rows take. It gives way to any write."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load a pickle. One of the first release has no `blocked_for`."""
        vars(self).update({"blocked_for": {}} | state)


@dataclass(frozen=True)
class UnitStatus:
    """One storage unit."""

    host: str
    bytes: int
    capacity: int | None


@dataclass(frozen=True)
class StatusData:
    """The data of a `Status`, without the methods that show it. The renderers take this."""

    partitions: Mapping[str, PartitionStatus]
    bytes: int
    capacity: int
    units: Mapping[str, UnitStatus] = field(default_factory=dict)
    diagnosis: tuple[Finding, ...] = _measured(())
    """What holds the queue up, the gravest first."""

    past_passes: Mapping[str, PartitionStatus] = field(default_factory=dict, compare=False)
    """For each dataset of a running manager, the counters of its deleted passes."""


# These bound the number of partitions that are shown, however many there are or have been.


def top_partitions(
    partitions: Mapping[str, PartitionStatus], diagnosis: Iterable[Finding], count: int
) -> set[str]:
    """The names of up to `count` partitions: those with the gravest findings, then the busiest."""
    named = dict.fromkeys(finding.partition for finding in diagnosis)
    gravity = {name: len(named) - index for index, name in enumerate(named)}

    def priority(name: str) -> tuple[int, float, int]:
        partition = partitions[name]
        rate = partition.rate + sum(task.rate for task in partition.tasks.values())
        return gravity.get(name, 0), rate, partition.bytes

    return set(heapq.nlargest(count, partitions, priority))


def merge_passes(status: StatusData) -> dict[str, PartitionStatus]:
    """The partitions, with all passes over a dataset merged under the dataset's name.

    Each pass has a new name, and would otherwise start a new time series.
    """
    merged = dict(status.past_passes)
    for name, partition in status.partitions.items():
        key = partition.dataset or name
        merged[key] = merge_partitions(merged[key], partition) if key in merged else partition
    return merged


def counters_of(partition: PartitionStatus) -> PartitionStatus:
    """Only a partition's counters, which outlast its deletion."""
    tasks = {
        name: TaskStatus(
            done=task.done, dropped=task.dropped, redelivered=task.redelivered, total=task.total,
            waited=task.waited,
        )
        for name, task in partition.tasks.items()
    }  # fmt: skip
    return PartitionStatus(
        0, 0, partition.capacity, True, tasks, {}, put=partition.put, blocked=partition.blocked
    )


def merge_partitions(earlier: PartitionStatus, later: PartitionStatus) -> PartitionStatus:
    """Merge two partitions. Counts and rates add up, and most other figures are the later one's."""
    return replace(
        later,
        **_sums(earlier, later, "rows bytes put rate blocked blocked_puts"),
        age=max(earlier.age, later.age),
        tasks=_merge_dicts(earlier.tasks, later.tasks, _merge_tasks),
        fields=_merge_dicts(earlier.fields, later.fields, _merge_fields),
    )


def _merge_tasks(earlier: TaskStatus, later: TaskStatus) -> TaskStatus:
    dropped = Counter(earlier.total.dropped) + Counter(later.total.dropped)
    counts = "pending ready leased done dropped redelivered consumers ranks rate waited"
    total = Totals(**_sums(earlier.total, later.total, "done redelivered"), dropped=dropped)
    return replace(later, **_sums(earlier, later, counts), total=total)


def _merge_fields(earlier: FieldStatus, later: FieldStatus) -> FieldStatus:
    return replace(later, **_sums(earlier, later, "rows rate"))


def _sums(one: T, other: T, names: str) -> dict[str, Any]:
    return {name: getattr(one, name) + getattr(other, name) for name in names.split()}


def _merge_dicts(
    old: Mapping[str, T], new: Mapping[str, T], merge: Callable[[T, T], T]
) -> dict[str, T]:
    return {**old, **new} | {name: merge(old[name], new[name]) for name in old.keys() & new}
