"""Records a partition's recent counters and waits, and builds its status from them."""

import math
from bisect import bisect_left, bisect_right
from collections import Counter, deque
from collections.abc import Iterator
from itertools import pairwise
from operator import attrgetter, itemgetter
from typing import NamedTuple

import numpy as np

from tqasync._controller.monitoring.waits import WaitTimes, awaited
from tqasync._controller.scheduling.explain import absent_ranks
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.scheduling.timing import LongestPause
from tqasync._controller.sessions import Departure, Session
from tqasync._controller.state import Partition
from tqasync._controller.state.epochs import EpochArchive
from tqasync._controller.state.task import LEASED, READY, WAITING, Task
from tqasync._schema import dotted
from tqasync._wire import RankId, TaskKey
from tqasync.status import FieldStatus, History, PartitionStatus, RankStatus, TaskStatus, Totals

WINDOW = 60
"""Seconds over which rates and shares are taken."""

HORIZON = 120
"""Seconds of history."""

_MAX_PUT_TIMES = 512


class CounterSample(NamedTuple):
    """The counters at one time. They stand until the next sample's last second."""

    time: float
    put: int
    bytes: int
    written: dict[str, int]
    done: dict[str, int]
    staleness: dict[str, float]
    waits: dict[str, WaitTimes]
    blocked: WaitTimes
    dropped: dict[TaskKey, Counter[str]]


class PartitionHistory:
    """One partition's counters, sampled at the end of each second in which it changed."""

    def __init__(self, partition: Partition, dataset: str | None, now: float) -> None:
        self.partition = partition
        self.dataset = dataset
        # A partition that is restored, or made again, has another coverage.
        self.coverage = partition.coverage
        self.waits: dict[str, WaitTimes] = {}
        self.joined: dict[str, float] = {}  # when each task was first seen
        self.attached: dict[str, tuple[int, float]] = {}  # each task's consumers, and since when
        self.absences: dict[str, LongestPause] = {}  # in which a task had no consumer
        self.blocked = WaitTimes()
        self.writers: dict[str, str] = {}
        self.tag_writers: dict[str, str] = {}
        self.producers: dict[Session, None] = {}  # that have written here, other than as its tasks
        self.producer_departure: Departure | None = None
        self.feed_left_at = now
        self.sources: dict[tuple[str, str], None] = {}
        self.dirty_at = now
        """When the first of the changes came that no sample holds yet."""

        self.schedulers: list[TaskScheduler] = []
        self._samples = deque([self.read(now)])
        self._first_sample = self._samples[0]
        self._last_done: dict[str, CounterSample] = {}  # the last in which a task finished rows
        self._put_times: list[tuple[int, float]] = []  # rows up to this id were put at that time

    def observe(self, schedulers: list[TaskScheduler], now: float) -> None:
        """Note who waits from now on."""
        self.schedulers = schedulers
        idle = {}
        consumers: dict[str, int] = {}
        for scheduler in schedulers:
            name = scheduler.task.key[1]
            if name not in self.waits:
                self.waits[name] = WaitTimes()
                self.joined[name], self.attached[name] = now, (0, now)
            consumers[name] = consumers.get(name, 0) + len(scheduler.members)
            if scheduler.idle:
                idle[name] = scheduler
        for name, count in consumers.items():
            waits = self.waits[name]
            before, since = self.attached[name]
            if count != before:
                self.attached[name] = count, now
                if not before and now > since:
                    self.absences.setdefault(name, LongestPause()).note(now - since, now)
            if starved := idle.get(name):
                share = len(starved.idle) / len(starved.members)
                self.waits[name] = waits.then(now, share, awaited(starved))
            elif waits.share:
                self.waits[name] = waits.then(now)

    def read(self, now: float) -> CounterSample:
        """The counters as they are now."""
        partition, coverage = self.partition, self.partition.coverage
        done = {name: archive.acked for name, archive in partition.archives.items()}
        for (_, name, _), task in partition.tasks.items():
            done[name] = done.get(name, 0) + task.acked
        tasks = (task for task in partition.tasks.values() if task.dropped or partition.discarded)
        dropped = {task.key: self._dropped([task]) for task in tasks}
        latest = ((scheduler.task.key[1], scheduler.latest) for scheduler in self.schedulers)
        staleness = {name: _staleness(*versions) for name, versions in latest if versions}
        return CounterSample(
            now, coverage.put, partition.usage.stored, coverage.written(), done, staleness,
            dict(self.waits), self.blocked, dropped,
        )  # fmt: skip

    def record(self, second: float) -> None:
        """Close the second that ends at this time."""
        samples, put_times, table = self._samples, self._put_times, self.partition.table
        samples.append(sample := self.read(second))
        for name, done in sample.done.items():
            if done != samples[-2].done.get(name, 0):
                self._last_done[name] = sample
        while samples[1].time < second - HORIZON:
            samples.popleft()
        newest = int(table.ids[table.end - 1]) if table.rows else -1
        if newest > (put_times[-1][0] if put_times else -1):
            put_times.append((newest, self.dirty_at))
        if len(put_times) > _MAX_PUT_TIMES:
            self._thin_put_times()

    def _thin_put_times(self) -> None:
        """Forget the rows that have left, or else the entries that say the least about an age."""
        put_times, now = self._put_times, self.dirty_at
        del put_times[: self._oldest_entry()]
        if len(put_times) > _MAX_PUT_TIMES // 2:
            kept = put_times[:1]
            for last, time in put_times[1:]:
                if time - kept[-1][1] < (now - time) / 32:
                    kept[-1] = last, kept[-1][1]
                else:
                    kept.append((last, time))
            put_times[:] = kept

    def _oldest_entry(self) -> int:
        """The index in `_put_times` of the entry that covers the oldest row."""
        table = self.partition.table
        return bisect_left(self._put_times, int(table.ids[table.first()]), key=itemgetter(0))

    def age(self, now: float) -> float:
        """The age of the oldest row: to a second, or to a few percent where that is more."""
        if not self.partition.table.rows:
            return 0.0
        entry = self._oldest_entry()
        return now - (self._put_times[entry][1] if entry < len(self._put_times) else self.dirty_at)

    def _window_start(self, now: float) -> CounterSample:
        """The counters at the start of the window that ends now."""
        start = max(math.floor(now) - WINDOW, self._samples[0].time)
        return self._sample_at(start)._replace(time=start)

    def is_filling(self, now: float) -> bool:
        """Whether rows still came in the later half of the window."""
        middle = (self._window_start(now).time + now) / 2
        return self.coverage.put > self._sample_at(middle).put

    def recent_drops(self, name: str, now: float) -> tuple[Counter[str], int]:
        """The rows that a task has dropped in the window, by reason, and those that it has done.

        If it has done none and a producer is still there, the drops go back to when it last did.
        """
        before, after = self._window_start(now), self.read(now)
        done = after.done.get(name, 0) - before.done.get(name, 0)
        if not done and self.producers:
            before = self._last_done.get(name, self._first_sample)
        epochs = (key for key in after.dropped if key[1] == name)
        drops = (after.dropped[key] - before.dropped.get(key, Counter()) for key in epochs)
        return sum(drops, Counter()), done

    def departure(self, name: str) -> Departure | None:
        """How a task's last consumer left, unless it was evicted or the controller is new."""
        _, since = self.attached.get(name, (0, math.inf))
        epochs = (each.membership for each in self.schedulers if each.task.key[1] == name)
        departures = filter(None, (membership.departure for membership in epochs))
        return next((departure for departure in departures if departure.time >= since), None)

    def series(self, now: float) -> History:
        """The rates and sizes of each second within the horizon."""
        last = math.floor(now)
        first = min(max(last - HORIZON, math.floor(self._samples[0].time)), last)
        steps = list(pairwise(self._sample_at(second) for second in range(first, last + 1)))
        done, staleness = {}, {}
        for name in self.waits:
            done[name] = [new.done.get(name, 0) - old.done.get(name, 0) for old, new in steps]
            staleness[name] = [new.staleness.get(name, 0.0) for _, new in steps]
        put = [new.put - old.put for old, new in steps]
        return History(put, [new.bytes for _, new in steps], done, staleness)

    def _sample_at(self, time: float) -> CounterSample:
        """The sample that stood at this time, or else the earliest."""
        return self._samples[max(bisect_right(self._samples, time, key=attrgetter("time")) - 1, 0)]

    # Status

    def status(self, now: float, capacity: int, blocked_puts: int) -> PartitionStatus:
        """The partition's status, at a cost that does not grow with its rows."""
        partition, table = self.partition, self.partition.table
        before, after = self._window_start(now), self.read(now)
        oldest = (table.values("version", np.array([table.first()])) or [0])[0]
        names = [*partition.schema.declared.tasks, *(key[1] for key in partition.tasks)]
        blocked = self.blocked.shares(before.blocked, before.time, now)
        return PartitionStatus(
            rows=table.rows,
            bytes=partition.usage.stored,
            capacity=capacity,
            sealed=partition.sealed,
            tasks={name: self._task(name, before, after) for name in dict.fromkeys(names)},
            fields={
                dotted(name): self._field(name, before, after) for name in partition.schema.fields
            },
            version=partition.version,
            error=partition.error,
            dataset=self.dataset,
            put=partition.coverage.put,
            staleness=max(partition.version - oldest, 0) if table.rows else 0,
            age=self.age(now),
            rate=_rate(after.put - before.put, now - before.time),
            blocked=sum(self.blocked.until(now).values(), 0.0),
            blocked_share=min(sum(blocked.values(), 0.0), 1.0),
            blocked_puts=blocked_puts,
            sources=tuple(self.sources),
            window=now - before.time,
            blocked_for=blocked,
            dropped_rows=len(partition.dropped),
            dropped_bytes=partition.usage.dropped,
        )

    def _field(self, name: str, before: CounterSample, after: CounterSample) -> FieldStatus:
        rate = _rate(after.written[name] - before.written.get(name, 0), after.time - before.time)
        rows = self.partition.table.rows - self.partition.coverage.lacking[name]
        return FieldStatus(
            str(self.partition.schema.fields[name]), rows, self.writers.get(name), rate
        )

    def _task(self, name: str, before: CounterSample, after: CounterSample) -> TaskStatus:
        partition, now = self.partition, after.time
        epochs = partition.epochs(name)
        if not epochs:
            dropped = +Counter(incomplete=partition.discarded)
            rows = partition.table.rows
            return TaskStatus(dropped=dropped, pending=rows, total=Totals(dropped=dropped))
        task = max(epochs, key=lambda epoch: epoch.key[2])
        schedulers = [each for each in self.schedulers if each.task.key[1] == name]
        start = max(before.time, self.joined.get(name, now))
        waits, done = self.waits.get(name, WaitTimes()), after.done[name]
        archive = partition.archives.get(name) or EpochArchive()
        ever_dropped = self._dropped(epochs, archive.spared) + Counter(archive.dropped)
        ever_dropped = sum((epoch.dropped_earlier for epoch in epochs), ever_dropped)
        redelivered = archive.redelivered + sum(epoch.redelivered for epoch in epochs)
        leaves = partition.table.leaves
        read = (leaf for field in task.config.fields for leaf in leaves(field) or [field])
        return TaskStatus(
            ready=task.count(READY),
            leased=task.count(LEASED),
            done=task.done,
            dropped=self._dropped([task]),
            pending=task.count(WAITING),
            redelivered=task.redelivered,
            epoch=task.key[2],
            total=Totals(done, redelivered, ever_dropped),
            fields=tuple(map(dotted, read)),
            consumers=sum(len(scheduler.members) for scheduler in schedulers),
            ranks=tuple(rank for scheduler in schedulers for rank in _ranks(scheduler)),
            rate=_rate(done - before.done.get(name, 0), now - start),
            waited=sum(waits.until(now).values(), 0.0),
            waited_for=waits.shares(before.waits.get(name, WaitTimes()), start, now),
            window=now - start,
            staleness=after.staleness.get(name, 0.0),
            absent_ranks=tuple(rank for scheduler in schedulers for rank in _absent(scheduler)),
        )

    def _dropped(self, epochs: list[Task], spared: int = 0) -> Counter[str]:
        discarded = self.partition.discarded - max(spared, *(task.spared for task in epochs))
        return sum((task.dropped for task in epochs), +Counter(incomplete=discarded))


def _staleness(version: int, versions: list[int] | None) -> float:
    return max(version - (sum(versions) / len(versions) if versions else 0.0), 0.0)


def _rate(rows: int, seconds: float) -> float:
    # The first rows would otherwise be divided by next to no time.
    return rows / max(seconds, 1.0)


def _ranks(scheduler: TaskScheduler) -> Iterator[RankStatus]:
    config = scheduler.task.config
    members = scheduler.members.values() if config.ranked else ()
    lead = max((-1 if member.step is None else member.step for member in members), default=0)
    for member in sorted(members, key=lambda member: member.params.rank_id):
        step = member.step
        lag = member.lag if config.lockstep else lead - (-1 if step is None else step)
        waiting = member in scheduler.idle
        working = member.timer.working
        yield RankStatus(*member.params.rank_id, member.host, step, lag, waiting, working)


def _absent(scheduler: TaskScheduler) -> Iterator[RankId]:
    """The ranks that connected ones lack, apart from those that have come to their end."""
    membership = scheduler.membership
    for cohort in membership.cohorts.values() if scheduler.task.config.ranked else ():
        for rank_id in absent_ranks(membership, cohort) if cohort.members else ():
            holder = membership.holder(cohort.name, rank_id)
            if not (holder and holder.ended):
                yield rank_id
