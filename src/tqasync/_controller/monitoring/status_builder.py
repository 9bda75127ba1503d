"""Builds one partition's status, at a cost that does not grow with its rows."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tqasync._controller.monitoring.history import PartitionHistory, WaitTimes
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.task import LEASED, READY, WAITING, Task
from tqasync._schema import dotted, leaves
from tqasync.status import FieldStatus, PartitionStatus, RankStatus, TaskStatus, Totals


class StatusBuilder:
    """Compares a partition's counters now with those at the start of the window."""

    def __init__(self, history: PartitionHistory, now: float) -> None:
        self._history = history
        self._partition = history.partition
        self._now = now
        self._start, self._before = history.window(now)
        self._current = history.read(now)

    def partition(self, capacity: int, blocked_puts: int) -> PartitionStatus:
        partition, history, now = self._partition, self._history, self._now
        table = partition.table
        oldest = (table.values("version", np.array([table.first()])) or [0])[0]
        names = [*partition.schema.declared.tasks, *(key[1] for key in partition.tasks)]
        blocked = history.blocked.shares(self._before.blocked, self._start, now)
        return PartitionStatus(
            rows=table.rows,
            bytes=partition.usage.held,
            capacity=capacity,
            sealed=partition.sealed,
            tasks={name: self._task(name) for name in dict.fromkeys(names)},
            fields={dotted(name): self._field(name) for name in partition.schema.fields},
            version=partition.version,
            error=partition.error,
            dataset=history.dataset,
            put=partition.coverage.put,
            staleness=max(partition.version - oldest, 0) if table.rows else 0,
            age=history.age(now),
            rate=self._rate(partition.coverage.put - self._before.put, self._start),
            blocked=sum(history.blocked.until(now).values(), 0.0),
            blocked_share=min(sum(blocked.values(), 0.0), 1.0),
            blocked_puts=blocked_puts,
            sources=tuple(history.sources),
            window=now - self._start,
        )

    def _rate(self, rows: int, start: float) -> float:
        # The first rows would otherwise be divided by next to no time.
        return rows / max(self._now - start, 1.0)

    def _field(self, name: str) -> FieldStatus:
        partition = self._partition
        written = self._current.written[name] - self._before.written.get(name, 0)
        return FieldStatus(
            type=str(partition.schema.fields[name]),
            rows=partition.table.rows - partition.coverage.lacking[name],
            writer=self._history.writers.get(name),
            rate=self._rate(written, self._start),
        )

    def _task(self, name: str) -> TaskStatus:
        partition, now = self._partition, self._now
        epochs = partition.epochs(name)
        if not epochs:
            dropped = +Counter(incomplete=partition.discarded)
            rows = partition.table.rows
            return TaskStatus(dropped=dropped, pending=rows, total=Totals(dropped=dropped))
        task = max(epochs, key=lambda epoch: epoch.key[2])
        schedulers = [
            scheduler for scheduler in self._history.schedulers if scheduler.task.key[1] == name
        ]
        start = max(self._start, self._history.joined.get(name, now))
        waits, done = self._history.waits.get(name, WaitTimes()), self._current.done[name]
        ever_dropped = sum((epoch.dropped_earlier for epoch in epochs), self._dropped(epochs))
        known = partition.schema.fields
        return TaskStatus(
            ready=task.count(READY),
            leased=task.count(LEASED),
            done=task.done,
            dropped=self._dropped([task]),
            pending=task.count(WAITING),
            redelivered=task.redelivered,
            epoch=task.key[2],
            total=Totals(done, sum(epoch.redelivered for epoch in epochs), ever_dropped),
            fields=tuple(
                dotted(leaf)
                for field in task.config.fields
                for leaf in leaves(field, known) or [field]
            ),
            consumers=sum(len(scheduler.membership.members) for scheduler in schedulers),
            ranks=tuple(rank for scheduler in schedulers for rank in _ranks(scheduler)),
            rate=self._rate(done - self._before.done.get(name, 0), start),
            waited=sum(waits.until(now).values(), 0.0),
            waited_for=waits.shares(self._before.waits.get(name, WaitTimes()), start, now),
            window=now - start,
            staleness=self._current.staleness.get(name, 0.0),
        )

    def _dropped(self, epochs: list[Task]) -> Counter[str]:
        discarded = self._partition.discarded - max(task.spared for task in epochs)
        return sum((task.dropped for task in epochs), +Counter(incomplete=discarded))


def _ranks(scheduler: TaskScheduler) -> Iterator[RankStatus]:
    config = scheduler.task.config
    members = scheduler.membership.members.values() if config.ranked else ()
    lead = max((-1 if member.step is None else member.step for member in members), default=0)
    for member in sorted(members, key=lambda member: member.params.rank_id):
        step = member.step
        lag = member.lag if config.lockstep else lead - (-1 if step is None else step)
        waiting = member in scheduler.idle
        working = member.timer.working
        yield RankStatus(*member.params.rank_id, member.host, step, lag, waiting, working)
