"""The recent past of one partition."""

import math
from bisect import bisect_right
from collections import deque
from itertools import pairwise
from operator import attrgetter, itemgetter
from typing import NamedTuple

from tqasync._controller.monitoring.waits import WaitTimes, awaited
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.partition import Partition
from tqasync.status import History

WINDOW = 60
"""Seconds over which rates and shares are taken."""

HORIZON = 120
"""Seconds of history."""

_BIRTHS = 512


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
    def __init__(self, partition: Partition, dataset: str | None, now: float) -> None:
        self.partition = partition
        self.dataset = dataset
        self.fill = partition.fill  # a partition that is restored, or made again, has another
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
        self._births: list[tuple[int, float]] = []  # rows up to this id were put at that time

    def observe(self, schedulers: list[TaskScheduler], now: float) -> None:
        """Note who waits from now on."""
        self.schedulers = schedulers
        idle = {}
        consumers: dict[str, int] = {}
        for scheduler in schedulers:
            name = scheduler.task.key[1]
            if name not in self.waits:
                self.waits[name], self.joined[name], self.attached[name] = (
                    WaitTimes(),
                    now,
                    (0, now),
                )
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
        partition, fill = self.partition, self.partition.fill
        done: dict[str, int] = {}
        for (_, name, _), task in partition.tasks.items():
            done[name] = done.get(name, 0) + task.acked
        staleness = {it.task.key[1]: _staleness(*it.latest) for it in self.schedulers if it.latest}
        return CounterSample(
            now, fill.put, partition.usage.held, fill.written(), done, staleness,
            dict(self.waits), self.blocked,
        )  # fmt: skip

    def record(self, second: float) -> None:
        """Close the second that ends at this time."""
        samples, births, table = self._samples, self._births, self.partition.table
        samples.append(self.read(second))
        while samples[1].time < second - HORIZON:
            samples.popleft()
        newest = int(table.ids[table.end - 1]) if table.rows else -1
        if newest > (births[-1][0] if births else -1):
            births.append((newest, self.dirty_at))
        if len(births) > _BIRTHS:
            self._thin_births()

    def _thin_births(self) -> None:
        """Forget the rows that have left, or else the entries that say the least about an age."""
        births, now = self._births, self.dirty_at
        del births[: bisect_right(births, self._oldest_id() - 1, key=itemgetter(0))]
        if len(births) > _BIRTHS // 2:
            kept = births[:1]
            for last, time in births[1:]:
                if time - kept[-1][1] < (now - time) / 32:
                    kept[-1] = last, kept[-1][1]
                else:
                    kept.append((last, time))
            births[:] = kept

    def _oldest_id(self) -> int:
        table = self.partition.table
        return int(table.ids[table.first()])

    def age(self, now: float) -> float:
        """Of the oldest row: to a second, or to a few percent where that is more."""
        if not self.partition.table.rows:
            return 0.0
        entry = bisect_right(self._births, self._oldest_id() - 1, key=itemgetter(0))
        return now - (self._births[entry][1] if entry < len(self._births) else self.dirty_at)

    def window(self, now: float) -> tuple[float, CounterSample]:
        """When the window starts, and how things stood then."""
        start = max(math.floor(now) - WINDOW, self._samples[0].time)
        return start, self._samples[self._index(start)]

    def is_filling(self, now: float) -> bool:
        """Whether rows still came in the later half of the window."""
        middle = (self.window(now)[0] + now) / 2
        return self.fill.put > self._samples[self._index(middle)].put

    def history(self, now: float) -> History:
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
