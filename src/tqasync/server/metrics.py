"""A snapshot in Prometheus's text format."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeAlias

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tqasync.status import PartitionStatus, Status, TaskStatus

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

MAX_SERIES = 500
"""Of one metric. Users choose the names, so any beyond these share a series with empty labels."""

Series: TypeAlias = Iterable[tuple[tuple[str, ...], float]]

_OF_PARTITION: dict[str, tuple[str, Callable[[PartitionStatus], float]]] = {
    "partition_rows": ("Rows that are held.", lambda it: it.rows),
    "partition_used_bytes": ("Bytes that are held.", lambda it: it.bytes),
    "partition_capacity_bytes": ("Bytes at which puts wait.", lambda it: it.capacity),
    "partition_sealed": ("1 once no more rows will come.", lambda it: it.sealed),
    "partition_version": ("The policy's version.", lambda it: it.version),
    "partition_age_seconds": ("Age of the oldest row.", lambda it: it.age),
    "partition_staleness_versions": ("Staleness of the oldest row.", lambda it: it.staleness),
    "partition_blocked_puts": ("Puts and groups that wait.", lambda it: it.blocked_puts),
    "partition_blocked_seconds_total": ("Time in which some waited.", lambda it: it.blocked),
    "rows_put_total": ("Rows that were added.", lambda it: it.put),
}
_OF_TASK: dict[str, tuple[str, Callable[[TaskStatus], float]]] = {
    "task_pending_rows": ("Rows that are not ready.", lambda it: it.pending),
    "task_ready_rows": ("Rows that are ready, and in no step.", lambda it: it.ready),
    "task_leased_rows": ("Rows in unfinished steps.", lambda it: it.leased),
    "task_consumers": ("Attached streams.", lambda it: it.consumers),
    "task_lag_steps": ("Lag of the rank that is furthest behind.", lambda it: it.lag),
    "task_staleness_versions": ("Mean staleness of the latest step.", lambda it: it.staleness),
    "task_waited_seconds_total": ("Time that the mean consumer waited.", lambda it: it.waited),
    "rows_done_total": ("Rows that were acked.", lambda it: it.total.done),
    "rows_redelivered_total": ("Rows that came back.", lambda it: it.total.redelivered),
}
_ADDITIVE = ("_total", "_rows", "_used_bytes", "_puts", "_consumers")


def exposition(status: Status) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Collector(status))
    return generate_latest(registry)


class _Collector:
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        partitions, units = status.partitions.items(), status.units.items()
        tasks = [((name, task), it) for name, p in partitions for task, it in p.tasks.items()]
        yield _family("used_bytes", "Bytes that the queue holds.", "", [((), status.bytes)])
        yield _family("capacity_bytes", "Bytes at which puts wait.", "", [((), status.capacity)])
        yield _family("partitions", "Partitions that exist.", "", [((), len(partitions))])
        for name, (help, of_partition) in _OF_PARTITION.items():
            series = (((key,), of_partition(it)) for key, it in partitions)
            yield _family(name, help, "partition", series)
        for name, (help, of_task) in _OF_TASK.items():
            yield _family(name, help, "partition task", ((key, of_task(it)) for key, it in tasks))
        dropped = [((*key, why), n) for key, it in tasks for why, n in it.total.dropped.items()]
        yield _family("rows_dropped_total", "Rows given up.", "partition task reason", dropped)
        fill = [((name, key), it.rows) for name, p in partitions for key, it in p.fields.items()]
        yield _family("field_rows", "Rows that have the field.", "partition field", fill)
        used = [((id, it.host), it.bytes) for id, it in units]
        yield _family("unit_used_bytes", "Bytes that a storage unit holds.", "unit host", used)
        room = [((id, it.host), it.capacity) for id, it in units if it.capacity]
        yield _family("unit_capacity_bytes", "A storage unit's capacity.", "unit host", room)
        found = {(it.kind, it.partition, it.task or ""): 1 for it in status.diagnosis}
        yield _family("finding", "1 for what holds it up.", "kind partition task", found.items())


def _family(name: str, help: str, labels: str, series: Series) -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    names, series = labels.split(), iter(series)
    family = kind(f"tqasync_{name}", help, labels=names)
    for values, value in islice(series, MAX_SERIES):
        family.add_metric(values, value)
    if rest := [value for _, value in series]:
        family.add_metric([""] * len(names), sum(rest) if name.endswith(_ADDITIVE) else max(rest))
    return family
