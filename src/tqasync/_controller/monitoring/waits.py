"""Time spent waiting, and what it was spent waiting for."""

from collections.abc import Mapping
from typing import Final, NamedTuple

from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.task import LEASED, SETTLED, WAITING
from tqasync._schema import show_field
from tqasync.status import TaskStatus

NEW_ROWS: Final = "new rows"
OTHER_CONSUMERS: Final = "other consumers"

NOTABLE: Final = 0.2
"""Who waits for this share of the time is held up by something else."""

EVIDENCE: Final = 2.0
"""Seconds, short of which a wait or a delay may be chance."""


class WaitTimes(NamedTuple):
    """The seconds for each cause until `since`. From then on, this share of those who can, wait."""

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
        if share == self.share and cause == self.cause:
            return self
        return WaitTimes(self.until(now), now, share, cause)

    def shares(self, earlier: "WaitTimes", start: float, now: float) -> dict[str, float]:
        """Each cause's share of the time since `start`, when this was `earlier`. Largest first."""
        before, span = earlier.until(start), now - start
        spent = [(total - before.get(cause, 0), cause) for cause, total in self.until(now).items()]
        return {cause: it / span for it, cause in sorted(spent, reverse=True) if min(it, span) > 0}


def is_long(share: float, window: float) -> bool:
    return share >= NOTABLE and share * window >= EVIDENCE


def starves(task: TaskStatus) -> bool:
    return task.consumers > 0 and is_long(task.waited_share, task.window)


def awaited(scheduler: TaskScheduler) -> str:
    """What a task's idle consumers are waiting for.

    A field is to blame only if there would be a step once the rows had it.
    """
    task, partition = scheduler.task, scheduler.partition
    if partition.sealed:
        if not task.count(WAITING):
            return OTHER_CONSUMERS
    elif _supply(scheduler) < task.config.step_size:
        return NEW_ROWS
    fields, lacking = scheduler.pool and scheduler.pool.fields, partition.fill.lacking
    if fields is None:
        unknown = partition.unknown(task.config.fields)
        return show_field(unknown[0]) if unknown else NEW_ROWS
    if fields and lacking[scarcest := max(fields, key=lacking.__getitem__)]:
        return show_field(scarcest)
    return f"tag {task.tags[0]!r}" if task.tags else NEW_ROWS


def _supply(scheduler: TaskScheduler) -> int:
    """The rows, or the complete groups, that the task has yet to take, ready or not."""
    task, groups = scheduler.task, scheduler.partition.groups
    if task.grouped:
        return len(groups.waiting) - len(groups.filling)
    return task.table.rows - task.count(LEASED) - task.count(SETTLED)
