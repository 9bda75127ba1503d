"""Renders a status snapshot in Prometheus's text format."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeAlias

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from tqasync.status import PartitionStatus, Status, TaskStatus
from tqasync.status._snapshot import merge_passes

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

MAX_SERIES = 500
"""Per metric. Users choose the names, so any beyond these share a series with empty labels."""

Labels: TypeAlias = tuple[str, ...]
Series: TypeAlias = Iterable[tuple[Labels, float]]

_PARTITION_METRICS: dict[str, tuple[str, Callable[[PartitionStatus], float]]] = {
    "partition_rows": ("Rows that are held.", lambda p: p.rows),
    "partition_used_bytes": ("Bytes that are held.", lambda p: p.bytes),
    "partition_capacity_bytes": ("Bytes at which puts wait.", lambda p: p.capacity),
    "partition_sealed": ("1 once no more rows will come.", lambda p: p.sealed),
    "partition_version": ("The policy's version.", lambda p: p.version),
    "partition_age_seconds": ("Age of the oldest row.", lambda p: p.age),
    "partition_staleness_versions": ("Staleness of the oldest row.", lambda p: p.staleness),
    "partition_blocked_puts": ("Puts, groups and feeds that wait.", lambda p: p.blocked_puts),
    "partition_blocked_seconds_total": ("Time in which some waited.", lambda p: p.blocked),
    "rows_put_total": ("Rows that were added.", lambda p: p.put),
}
_TASK_METRICS: dict[str, tuple[str, Callable[[TaskStatus], float]]] = {
    "task_pending_rows": ("Rows that are not ready.", lambda t: t.pending),
    "task_ready_rows": ("Rows that are ready, and in no step.", lambda t: t.ready),
    "task_leased_rows": ("Rows in unfinished steps.", lambda t: t.leased),
    "task_consumers": ("Attached streams.", lambda t: t.consumers),
    "task_lag_steps": ("Lag of the rank that is furthest behind.", lambda t: t.lag),
    "task_staleness_versions": ("Mean staleness of the latest step.", lambda t: t.staleness),
    "task_waited_seconds_total": ("Time that the mean consumer waited.", lambda t: t.waited),
    "rows_done_total": ("Rows that were acked.", lambda t: t.total.done),
    "rows_redelivered_total": ("Rows that came back.", lambda t: t.total.redelivered),
}
_ADDITIVE = ("_rows", "_used_bytes", "_puts", "_consumers")


class StatusCollector:
    """Turns snapshots into metrics, with at most `MAX_SERIES` labelled series each.

    It remembers the overflow series of each counter, which must not fall when a partition or task
    that it sums is removed.
    """

    def __init__(self) -> None:
        self._overflow: dict[str, tuple[float, dict[Labels, float]]] = {}
        self._families: list[Metric] = []

    def render(self, status: Status) -> bytes:
        self._families = [self._family(*metric) for metric in _metrics(status)]
        return generate_latest(self)

    def collect(self) -> list[Metric]:
        families, self._families = self._families, []
        return families

    def _family(self, name: str, help: str, labels: str, values: Series) -> Metric:
        is_counter = name.endswith("_total")
        kind = CounterMetricFamily if is_counter else GaugeMetricFamily
        names, values = labels.split(), iter(values)
        family = kind(f"tqasync_{name}", help, labels=names)
        for key, value in islice(values, MAX_SERIES):
            family.add_metric(key, value)
        rest = dict(values)
        if is_counter and (rest or name in self._overflow):
            total, before = self._overflow.get(name, (0, {}))
            total += sum(max(value - before.get(key, 0), 0) for key, value in rest.items())
            self._overflow[name] = total, rest
            family.add_metric([""] * len(names), total)
        elif rest:
            combine = sum if name.endswith(_ADDITIVE) else max
            family.add_metric([""] * len(names), combine(rest.values()))
        return family


def _metrics(status: Status) -> Iterator[tuple[str, str, str, Series]]:
    """Each metric's name, help, labels and values."""
    partitions, units = merge_passes(status).items(), status.units.items()
    tasks = [((name, key), task) for name, p in partitions for key, task in p.tasks.items()]
    yield "used_bytes", "Bytes that the queue holds.", "", [((), status.bytes)]
    yield "capacity_bytes", "Bytes at which puts wait.", "", [((), status.capacity)]
    yield "partitions", "Partitions that exist.", "", [((), len(status.partitions))]
    for name, (help, partition_value) in _PARTITION_METRICS.items():
        yield name, help, "partition", [((key,), partition_value(p)) for key, p in partitions]
    for name, (help, task_value) in _TASK_METRICS.items():
        yield name, help, "partition task", [(key, task_value(task)) for key, task in tasks]
    dropped = [((*key, why), n) for key, task in tasks for why, n in task.total.dropped.items()]
    yield "rows_dropped_total", "Rows given up.", "partition task reason", dropped
    fill = [((name, key), field.rows) for name, p in partitions for key, field in p.fields.items()]
    yield "field_rows", "Rows that have the field.", "partition field", fill
    used = [((id, unit.host), unit.bytes) for id, unit in units]
    yield "unit_used_bytes", "Bytes that a storage unit holds.", "unit host", used
    room = [((id, unit.host), unit.capacity) for id, unit in units if unit.capacity]
    yield "unit_capacity_bytes", "A storage unit's capacity.", "unit host", room
    findings = {
        (f.kind, status.partitions[f.partition].dataset or f.partition, f.task or ""): 1
        for f in status.diagnosis
    }
    yield "finding", "1 for what holds it up.", "kind partition task", findings.items()
