"""Records each partition's recent counters, and how long its tasks and producers waited."""

import math
from bisect import bisect_right
from collections import deque
from collections.abc import Mapping
from itertools import pairwise
from operator import attrgetter, itemgetter
from typing import Final, NamedTuple

from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state import Partition
from tqasync._controller.state.task import LEASED, SETTLED, WAITING
from tqasync._schema import show_field
from tqasync.status import History

NEW_ROWS: Final = "new rows"
OTHER_CONSUMERS: Final = "other consumers"

WINDOW = 60
"""Seconds over which rates and shares are taken."""

HORIZON = 120
"""Seconds of history."""

_MAX_PUT_TIMES = 512


class WaitTimes(NamedTuple):
    """Seconds waited by cause until `since`. From then on, `share` of the callers wait."""

    seconds: Mapping[str, float] = {}
    since: float = 0.0
    share: float = 0.0
    cause: str = ""

    def until(self, now: float) -> Mapping[str, float]:
        if not self.share or now <= self.since:
            return self.seconds
        total = self.seconds.get(self.cause, 0.0) + self.share * (now - self.since)
        return {**self.seconds, self.cause: total}

    def then(self, now: float, share: float = 0.0, cause: str = "") -> "WaitTimes":
        """These times, with a new share and cause from `now` on."""
        if share == self.share and cause == self.cause:
            return self
        return WaitTimes(self.until(now), now, share, cause)

    def shares(self, earlier: "WaitTimes", start: float, now: float) -> dict[str, float]:
        """Each cause's share of the time since `start`, when this was `earlier`. Largest first."""
        before, span = earlier.until(start), now - start
        spent = [(total - before.get(cause, 0), cause) for cause, total in self.until(now).items()]
        spent.sort(reverse=True)
        return {cause: time / span for time, cause in spent if min(time, span) > 0}


def awaited(scheduler: TaskScheduler) -> str:
    """What a task's idle consumers are waiting for.

    A field is to blame only if there would be a step once the rows had it.
    """
    task, partition = scheduler.task, scheduler.partition
    if partition.sealed:
        if not task.count(WAITING):
            return OTHER_CONSUMERS
    elif _untaken(scheduler) < task.config.step_size:
        return NEW_ROWS
    fields, lacking = scheduler.readiness and scheduler.readiness.fields, partition.coverage.lacking
    if fields is None:
        unknown = partition.unknown(task.config.fields)
        return show_field(unknown[0]) if unknown else NEW_ROWS
    if fields and lacking[scarcest := max(fields, key=lacking.__getitem__)]:
        return show_field(scarcest)
    return f"tag {task.tags[0]!r}" if task.tags else NEW_ROWS


def _untaken(scheduler: TaskScheduler) -> int:
    """The rows, or the complete groups, that the task has yet to take, ready or not."""
    task, groups = scheduler.task, scheduler.partition.groups
    if task.grouped:
        return len(groups.waiting) - len(groups.filling)
    return task.table.rows - task.count(LEASED) - task.count(SETTLED)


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
        self.blocked = WaitTimes()
        self.writers: dict[str, str] = {}
        self.sources: dict[tuple[str, str], None] = {}
        self.dirty_at = now
        """When the first of the changes came that no sample holds yet."""

        self.schedulers: list[TaskScheduler] = []
        self._samples = deque([self.read(now)])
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
            consumers[name] = consumers.get(name, 0) + len(scheduler.membership.members)
            if scheduler.idle:
                idle[name] = scheduler
        for name, count in consumers.items():
            waits = self.waits[name]
            if count != self.attached[name][0]:
                self.attached[name] = count, now
            if starved := idle.get(name):
                share = len(starved.idle) / len(starved.membership.members)
                self.waits[name] = waits.then(now, share, awaited(starved))
            elif waits.share:
                self.waits[name] = waits.then(now)

    def read(self, now: float) -> CounterSample:
        """The counters as they are now."""
        partition, coverage = self.partition, self.partition.coverage
        done: dict[str, int] = {}
        for (_, name, _), task in partition.tasks.items():
            done[name] = done.get(name, 0) + task.acked
        latest = ((scheduler.task.key[1], scheduler.latest) for scheduler in self.schedulers)
        staleness = {name: _staleness(*versions) for name, versions in latest if versions}
        return CounterSample(
            now, coverage.put, partition.usage.held, coverage.written(), done, staleness,
            dict(self.waits), self.blocked,
        )  # fmt: skip

    def record(self, second: float) -> None:
        """Close the second that ends at this time."""
        samples, put_times, table = self._samples, self._put_times, self.partition.table
        samples.append(self.read(second))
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
        del put_times[: bisect_right(put_times, self._oldest_id() - 1, key=itemgetter(0))]
        if len(put_times) > _MAX_PUT_TIMES // 2:
            kept = put_times[:1]
            for last, time in put_times[1:]:
                if time - kept[-1][1] < (now - time) / 32:
                    kept[-1] = last, kept[-1][1]
                else:
                    kept.append((last, time))
            put_times[:] = kept

    def _oldest_id(self) -> int:
        table = self.partition.table
        return int(table.ids[table.first()])

    def age(self, now: float) -> float:
        """The age of the oldest row: to a second, or to a few percent where that is more."""
        if not self.partition.table.rows:
            return 0.0
        entry = bisect_right(self._put_times, self._oldest_id() - 1, key=itemgetter(0))
        return now - (self._put_times[entry][1] if entry < len(self._put_times) else self.dirty_at)

    def window(self, now: float) -> tuple[float, CounterSample]:
        """When the window starts, and how things stood then."""
        start = max(math.floor(now) - WINDOW, self._samples[0].time)
        return start, self._samples[self._index(start)]

    def is_filling(self, now: float) -> bool:
        """Whether rows still came in the later half of the window."""
        middle = (self.window(now)[0] + now) / 2
        return self.coverage.put > self._samples[self._index(middle)].put

    def series(self, now: float) -> History:
        """The rates and sizes of each second within the horizon."""
        last = math.floor(now)
        first = min(max(last - HORIZON, math.floor(self._samples[0].time)), last)
        samples, index, past = list(self._samples), self._index(first), []
        for second in range(first, last + 1):
            while index + 1 < len(samples) and samples[index + 1].time <= second:
                index += 1
            past.append(samples[index])
        steps = list(pairwise(past))
        return History(
            put=[new.put - old.put for old, new in steps],
            bytes=[new.bytes for _, new in steps],
            done={
                name: [new.done.get(name, 0) - old.done.get(name, 0) for old, new in steps]
                for name in self.waits
            },
            staleness={
                name: [new.staleness.get(name, 0.0) for _, new in steps] for name in self.waits
            },
        )

    def _index(self, time: float) -> int:
        return max(bisect_right(self._samples, time, key=attrgetter("time")) - 1, 0)


def _staleness(version: int, versions: list[int] | None) -> float:
    return max(version - (sum(versions) / len(versions) if versions else 0.0), 0.0)
