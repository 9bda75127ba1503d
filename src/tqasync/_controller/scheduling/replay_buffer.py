"""Looks after a task whose sampler evicts rows, or limits the rate of puts.

A rate limit holds back puts only while a consumer is there to take the steps that lift it. Evicted
rows are freed like any others, once no declared task and no step needs them.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tqasync import _wire as wire
from tqasync._controller.scheduling.membership import Membership
from tqasync._controller.scheduling.sampler_host import CheckedSampler
from tqasync._controller.state import Partition, Step
from tqasync._controller.state.task import READY, SETTLED
from tqasync._formatting import abbreviate, show_count


@dataclass
class ReplayBuffer:
    """Publishes one task's rate limit, and frees or explains the rows that it has evicted."""

    _partition: Partition
    _membership: Membership
    _warned: bool = False

    def __post_init__(self) -> None:
        self._task = self._membership.task

    def review(self, sampler: CheckedSampler) -> None:
        """Follow an advance of the task. Raises `TaskFault` if the sampler fails."""
        if sampler.limits_rate:
            self._limit_rate(sampler)
        if not self._warned and self._task.dropped["evicted"]:
            self._warn_if_not_freed()

    def _limit_rate(self, sampler: CheckedSampler) -> None:
        partition, task, members = self._partition, self._task, self._membership.members.values()
        going_on = (each for each in members if each.record.begun != each.params.max_steps)
        if all(member.ended for member in going_on):
            self.lift_rate_limit()
        else:
            reason = sampler.holds_back_puts(task.config.step_size)
            text = reason and f"{partition} takes no new row until {task} takes a step: {reason}"
            partition.rate_limits[task.key] = text

    def lift_rate_limit(self) -> None:
        self._partition.rate_limits.pop(self._task.key, None)

    # Evicted rows

    def _warn_if_not_freed(self) -> None:
        """Tell the consumers, once, if nothing is under way that would free evicted rows."""
        partition, members = self._partition, self._membership.members.values()
        tasks = partition.schema.declared.tasks
        self._warned = bool(members)
        if not (tasks and all(map(partition.epochs, tasks))) and (text := self._describe_evicted()):
            for session in {member.session for member in members}:
                session.send(wire.Notice(text))

    def unpin_evicted(self) -> None:
        """Give up the steps that pin evicted rows, and that no consumer is there to begin."""
        task, membership = self._task, self._membership
        if not task.dropped["evicted"]:
            return
        membership.retire_cleared()
        if not membership.members and any(map(self._pins_freed_rows, task.unstarted.values())):
            membership.undo(list(task.unstarted.values()))

    def _pins_freed_rows(self, step: Step) -> bool:
        return not self._task.table.search(step.ids)[1].all()

    @property
    def keeps_rows(self) -> bool:
        """Whether the task's steps free no row, since it has yet to retire one."""
        task = self._task
        return (
            task.replays and not task.done and not task.dropped["stale"] and task.count(READY) > 0
        )

    def describe(self) -> Iterator[str]:
        """Say why the rows of a task that draws with replacement, or evicts, are not freed."""
        task = self._task
        if self.keeps_rows:
            yield (
                f"{task} keeps {show_count(task.count(READY), 'row')} to draw again, and frees one "
                "only after its last draw or once newer rows are stored: the capacity must hold "
                "`max_size` rows and a put more"
            )
        if not task.dropped["evicted"]:
            return
        if text := self._describe_evicted():
            yield text
        if steps := sum(map(self._pins_freed_rows, task.steps.values())):
            yield (
                f"{task} has {show_count(steps, 'unacked step')} with rows that it has evicted, "
                "whose whole blobs stay until the ack"
            )

    def _describe_evicted(self) -> str | None:
        partition, task = self._partition, self._task
        if not (left := min(task.count(SETTLED), task.dropped["evicted"])):
            return None
        rows = f"{task} has evicted {show_count(left, 'row')} that {partition} still holds"
        if not (tasks := partition.schema.declared.tasks):
            return f"{rows}: call declare({partition.name!r}, tasks=[...]) to have them freed"
        others = [repr(name) for name in tasks if name != task.key[1]]
        return f"{rows}, since each other task ({abbreviate(others, len(others))}) must ack them"
