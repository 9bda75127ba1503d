"""Adds up waits by their cause, and finds what a task's idle consumers are waiting for."""

from collections.abc import Iterator, Mapping
from typing import Any, Final, NamedTuple

import numpy as np
from msgspec import msgpack

from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.task import LEASED, SETTLED, WAITING, Task
from tqasync._schema import show_field

# What consumers wait for, apart from a field or a tag:
NEW_ROWS: Final = "new rows"
OTHER_CONSUMERS: Final = "other consumers"

# What producers wait for:
ROOM: Final = "room"
BOOKKEEPING: Final = "room for bookkeeping"
ADMISSION: Final = "admission"
RATE_LIMIT: Final = "a sampler's rate limit"
CONSUMERS: Final = "consumers"  # a feed that is as far ahead as it may be

_SLOTS_SEARCHED, _ROWS_READ = 4096, 64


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


def show_tag(name: str) -> str:
    return f"tag {name!r}"


def awaited(scheduler: TaskScheduler) -> str:
    """What a task's idle consumers are waiting for.

    A field or a tag is to blame only if there would be a step once the rows had it.
    """
    task, partition = scheduler.task, scheduler.partition
    if partition.sealed:
        if not task.count(WAITING):
            return OTHER_CONSUMERS
    elif awaited_groups := scheduler.awaited_groups():
        if not awaited_groups[0].complete:
            return NEW_ROWS
    elif _untaken(scheduler) < task.config.step_size:
        return NEW_ROWS
    fields = scheduler.readiness.fields if scheduler.readiness else None
    lacking = partition.coverage.lacking
    if fields is None:
        unknown = partition.unknown(task.config.fields)
        return show_field(unknown[0]) if unknown else NEW_ROWS
    scarcest = max(fields, key=lacking.__getitem__, default=None)
    cause = show_field(scarcest) if scarcest and lacking[scarcest] else NEW_ROWS
    for slot, tags in oldest_waiting(task) if task.tags else ():
        if cause != NEW_ROWS and not task.table.having(np.array([slot]), fields)[0]:
            break
        if missing := [name for name in task.tags if name not in tags]:
            return show_tag(missing[0])
    return cause


def oldest_waiting(task: Task) -> Iterator[tuple[int, Mapping[str, Any]]]:
    """The slots and tags of a few of the oldest rows that are not ready for a task."""
    table = task.table
    first = table.first()
    part = slice(first, min(first + _SLOTS_SEARCHED, table.end))
    slots = first + (table.alive[part] & (task.states[part] == WAITING)).nonzero()[0]
    if not len(slots):  # they lie behind many settled rows, so take the newest instead
        part = slice(max(table.end - _SLOTS_SEARCHED, 0), table.end)
        slots = part.start + (table.alive[part] & (task.states[part] == WAITING)).nonzero()[0]
    slots = slots[:_ROWS_READ]
    encoded = table.values("tags", slots) or [None] * len(slots)
    for slot, tags in zip(slots.tolist(), encoded, strict=True):
        yield slot, msgpack.decode(tags) if tags else {}


def _untaken(scheduler: TaskScheduler) -> int:
    """The rows, or the complete groups, that the task has yet to take, ready or not."""
    task, groups = scheduler.task, scheduler.partition.groups
    rows = task.table.rows - task.count(LEASED) - task.count(SETTLED)
    return min(len(groups.waiting) - len(groups.filling), rows) if task.grouped else rows
