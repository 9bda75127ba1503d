"""Keeps what is shown of the partitions bounded, however many there are or have been."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tqasync.status._snapshot import (
    FieldStatus,
    Finding,
    PartitionStatus,
    Status,
    TaskStatus,
    Totals,
)

T = TypeVar("T")


def foremost(
    partitions: Mapping[str, PartitionStatus], diagnosis: Iterable[Finding], count: int
) -> set[str]:
    """So many partitions: those with a finding, and then the busiest."""
    named = {finding.partition for finding in diagnosis}

    def weight(name: str) -> tuple[bool, float, int]:
        it = partitions[name]
        return name in named, it.rate + sum(task.rate for task in it.tasks.values()), it.bytes

    return set(heapq.nlargest(count, partitions, weight))


def series(status: Status) -> dict[str, PartitionStatus]:
    """Each pass over a dataset has a new name, so all count as one, under the dataset's."""
    merged = dict(status.past_passes)
    for name, partition in status.partitions.items():
        key = partition.dataset or name
        merged[key] = together(merged[key], partition) if key in merged else partition
    return merged


def counters_of(partition: PartitionStatus) -> PartitionStatus:
    """What is left of a partition once it is deleted."""
    tasks = {
        name: TaskStatus(
            done=it.done, dropped=it.dropped, redelivered=it.redelivered, total=it.total,
            waited=it.waited,
        )
        for name, it in partition.tasks.items()
    }  # fmt: skip
    return PartitionStatus(
        0, 0, partition.capacity, True, tasks, {}, put=partition.put, blocked=partition.blocked
    )


def together(earlier: PartitionStatus, later: PartitionStatus) -> PartitionStatus:
    """Counts and rates add up. Most other figures are the later one's."""
    return replace(
        later,
        **_sums(earlier, later, "rows bytes put rate blocked blocked_puts"),
        age=max(earlier.age, later.age),
        tasks=_each(earlier.tasks, later.tasks, _tasks),
        fields=_each(earlier.fields, later.fields, _fields),
    )


def _tasks(earlier: TaskStatus, later: TaskStatus) -> TaskStatus:
    dropped = Counter(earlier.total.dropped) + Counter(later.total.dropped)
    counts = "pending ready leased done dropped redelivered consumers ranks rate waited"
    total = Totals(**_sums(earlier.total, later.total, "done redelivered"), dropped=dropped)
    return replace(later, **_sums(earlier, later, counts), total=total)


def _fields(earlier: FieldStatus, later: FieldStatus) -> FieldStatus:
    return replace(later, **_sums(earlier, later, "rows rate"))


def _sums(one: T, other: T, names: str) -> dict[str, Any]:
    return {name: getattr(one, name) + getattr(other, name) for name in names.split()}


def _each(one: Mapping[str, T], other: Mapping[str, T], join: Callable[[T, T], T]) -> dict[str, T]:
    return {**one, **other} | {name: join(one[name], other[name]) for name in one.keys() & other}
