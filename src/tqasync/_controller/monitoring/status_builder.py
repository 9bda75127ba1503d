"""One partition's part of a snapshot. Its cost never follows the number of rows."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from tqasync._controller.monitoring.history import PartitionHistory
from tqasync._controller.monitoring.waits import WaitTimes
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.task import LEASED, READY, WAITING, Task
from tqasync._schema import dotted, leaves
from tqasync.status import FieldStatus, PartitionStatus, RankStatus, TaskStatus, Totals


class StatusBuilder:
    def __init__(self, watch: PartitionHistory, now: float) -> None:
        self._watch = watch
        self._partition = watch.partition
        self._now = now
        self._start, self._before = watch.window(now)
        self._current = watch.read(now)

    def partition(self, capacity: int, blocked_puts: int) -> PartitionStatus:
        partition, watch, now = self._partition, self._watch, self._now
        table = partition.table
        oldest = (table.values("version", np.array([table.first()])) or [0])[0]
        names = [*partition.schema.declared.tasks, *(key[1] for key in partition.tasks)]
        blocked = watch.blocked.shares(self._before.blocked, self._start, now)
        return PartitionStatus(
            rows=table.rows,
            bytes=partition.usage.held,
            capacity=capacity,
            sealed=partition.sealed,
            tasks={name: self._task(name) for name in dict.fromkeys(names)},
            fields={dotted(name): self._field(name) for name in partition.schema.fields},
            version=partition.version,
            error=partition.error,
            dataset=watch.dataset,
            put=partition.fill.put,
            staleness=max(partition.version - oldest, 0) if table.rows else 0,
            age=watch.age(now),
            rate=self._rate(partition.fill.put - self._before.put, self._start),
            blocked=sum(watch.blocked.until(now).values(), 0.0),
            blocked_share=min(sum(blocked.values(), 0.0), 1.0),
            blocked_puts=blocked_puts,
            sources=tuple(watch.sources),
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
            rows=partition.table.rows - partition.fill.lacking[name],
            writer=self._watch.writers.get(name),
            rate=self._rate(written, self._start),
        )

    def _task(self, name: str) -> TaskStatus:
        partition, now = self._partition, self._now
        passes = partition.passes(name)
        if not passes:
            dropped = +Counter(incomplete=partition.discarded)
            rows = partition.table.rows
            return TaskStatus(dropped=dropped, pending=rows, total=Totals(dropped=dropped))
        task = max(passes, key=lambda it: it.key[2])
        schedulers = [
            scheduler for scheduler in self._watch.schedulers if scheduler.task.key[1] == name
        ]
        start = max(self._start, self._watch.joined.get(name, now))
        waits, done = self._watch.waits.get(name, WaitTimes()), self._current.done[name]
        ever_dropped = sum((it.dropped_earlier for it in passes), self._dropped(passes))
        known = partition.schema.fields
        return TaskStatus(
            ready=task.count(READY),
            leased=task.count(LEASED),
            done=task.done,
            dropped=self._dropped([task]),
            pending=task.count(WAITING),
            redelivered=task.redelivered,
            epoch=task.key[2],
            total=Totals(done, sum(it.redelivered for it in passes), ever_dropped),
            fields=tuple(
                dotted(leaf) for it in task.config.fields for leaf in leaves(it, known) or [it]
            ),
            consumers=sum(len(scheduler.membership.members) for scheduler in schedulers),
            ranks=tuple(rank for scheduler in schedulers for rank in _ranks(scheduler)),
            rate=self._rate(done - self._before.done.get(name, 0), start),
            waited=sum(waits.until(now).values(), 0.0),
            waited_for=waits.shares(self._before.waits.get(name, WaitTimes()), start, now),
            window=now - start,
            staleness=self._current.staleness.get(name, 0.0),
        )

    def _dropped(self, passes: list[Task]) -> Counter[str]:
        discarded = self._partition.discarded - max(task.spared for task in passes)
        return sum((task.dropped for task in passes), +Counter(incomplete=discarded))


def _ranks(scheduler: TaskScheduler) -> Iterator[RankStatus]:
    config = scheduler.task.config
    members = scheduler.membership.members.values() if config.ranked else ()
    lead = max((-1 if it.step is None else it.step for it in members), default=0)
    for member in sorted(members, key=lambda it: it.params.rank_id):
        step = member.step
        lag = member.lag if config.lockstep else lead - (-1 if step is None else step)
        waiting = member in scheduler.idle
        yield RankStatus(
            *member.params.rank_id, member.host, step, lag, waiting, member.pace.working
        )
