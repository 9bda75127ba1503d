"""Bounds the number of partitions that are shown, however many there are or have been."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from tqasync.status._snapshot import (
    FieldStatus,
    Finding,
    PartitionStatus,
    StatusData,
    TaskStatus,
    Totals,
)

T = TypeVar("T")


def top_partitions(
    partitions: Mapping[str, PartitionStatus], diagnosis: Iterable[Finding], count: int
) -> set[str]:
    """The names of up to `count` partitions: those with a finding first, and then the busiest."""
    named = {finding.partition for finding in diagnosis}

    def priority(name: str) -> tuple[bool, float, int]:
        partition = partitions[name]
        rate = partition.rate + sum(task.rate for task in partition.tasks.values())
        return name in named, rate, partition.bytes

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
