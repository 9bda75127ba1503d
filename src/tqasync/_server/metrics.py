"""A snapshot in Prometheus's text format."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeAlias

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tqasync.status import PartitionStatus, Status, TaskStatus
from tqasync.status._cardinality import series

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

MAX_SERIES = 500
"""Of one metric. Users choose the names, so any beyond these share a series with empty labels."""

Labels: TypeAlias = tuple[str, ...]
Series: TypeAlias = Iterable[tuple[Labels, float]]

_OF_PARTITION: dict[str, tuple[str, Callable[[PartitionStatus], float]]] = {
    "partition_rows": ("Rows that are held.", lambda it: it.rows),
    "partition_used_bytes": ("Bytes that are held.", lambda it: it.bytes),
    "partition_capacity_bytes": ("Bytes at which puts wait.", lambda it: it.capacity),
    "partition_sealed": ("1 once no more rows will come.", lambda it: it.sealed),
    "partition_version": ("The policy's version.", lambda it: it.version),
    "partition_age_seconds": ("Age of the oldest row.", lambda it: it.age),
    "partition_staleness_versions": ("Staleness of the oldest row.", lambda it: it.staleness),
    "partition_blocked_puts": ("Puts, groups and feeds that wait.", lambda it: it.blocked_puts),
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
_ADDITIVE = ("_rows", "_used_bytes", "_puts", "_consumers")


class StatusCollector:
    """It remembers the shared series of counters, which must not fall when a member goes."""

    def __init__(self) -> None:
        self._shared: dict[str, tuple[float, dict[Labels, float]]] = {}
        self._families: list[Metric] = []

    def of(self, status: Status) -> bytes:
        self._families = [self._family(*it) for it in _metrics(status)]
        registry = CollectorRegistry()
        registry.register(self)
        return generate_latest(registry)

    def collect(self) -> list[Metric]:
        families, self._families = self._families, []
        return families

    def _family(self, name: str, help: str, labels: str, values: Series) -> Metric:
        counts = name.endswith("_total")
        kind = CounterMetricFamily if counts else GaugeMetricFamily
        names, values = labels.split(), iter(values)
        family = kind(f"tqasync_{name}", help, labels=names)
        for key, value in islice(values, MAX_SERIES):
            family.add_metric(key, value)
        rest = dict(values)
        if counts and (rest or name in self._shared):
            total, before = self._shared.get(name, (0, {}))
            total += sum(max(value - before.get(key, 0), 0) for key, value in rest.items())
            self._shared[name] = total, rest
            family.add_metric([""] * len(names), total)
        elif rest:
            combine = sum if name.endswith(_ADDITIVE) else max
            family.add_metric([""] * len(names), combine(rest.values()))
        return family


def _metrics(status: Status) -> Iterator[tuple[str, str, str, Series]]:
    """Each metric's name, help, labels and values."""
    partitions, units = series(status).items(), status.units.items()
    tasks = [((name, task), it) for name, p in partitions for task, it in p.tasks.items()]
    yield "used_bytes", "Bytes that the queue holds.", "", [((), status.bytes)]
    yield "capacity_bytes", "Bytes at which puts wait.", "", [((), status.capacity)]
    yield "partitions", "Partitions that exist.", "", [((), len(status.partitions))]
    for name, (help, of_partition) in _OF_PARTITION.items():
        yield name, help, "partition", [((key,), of_partition(it)) for key, it in partitions]
    for name, (help, of_task) in _OF_TASK.items():
        yield name, help, "partition task", [(key, of_task(it)) for key, it in tasks]
    dropped = [((*key, why), n) for key, it in tasks for why, n in it.total.dropped.items()]
    yield "rows_dropped_total", "Rows given up.", "partition task reason", dropped
    fill = [((name, key), it.rows) for name, p in partitions for key, it in p.fields.items()]
    yield "field_rows", "Rows that have the field.", "partition field", fill
    used = [((id, it.host), it.bytes) for id, it in units]
    yield "unit_used_bytes", "Bytes that a storage unit holds.", "unit host", used
    room = [((id, it.host), it.capacity) for id, it in units if it.capacity]
    yield "unit_capacity_bytes", "A storage unit's capacity.", "unit host", room
    found = {
        (it.kind, status.partitions[it.partition].dataset or it.partition, it.task or ""): 1
        for it in status.diagnosis
    }
    yield "finding", "1 for what holds it up.", "kind partition task", found.items()
