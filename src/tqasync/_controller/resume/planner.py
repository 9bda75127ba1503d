"""Plans how a task can reach a saved position, and changes nothing.

1. If its finished steps, with some of those that follow, add up to the watermark, then those are
   finished too. That needs nothing of the sampler.
2. Otherwise, if its sampler `SupportsRewind`, it starts again, and skips the rows that the
   watermark covers. That is refused if they cannot be the rows that the watermark counts.
3. If rows are missing for that, an ordered feed may put them again.
"""

from typing import Literal, NamedTuple

from tqasync import _wire as wire
from tqasync._controller.feed_interface import OTHER_FEED, is_of_other_feed
from tqasync._controller.feeds.lifecycle import FeedSeeker
from tqasync._controller.scheduling.membership import Cohort
from tqasync._controller.scheduling.sampler_host import CheckedSampler, TaskFault
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state import Ledger
from tqasync._controller.state.task import SETTLED, Task
from tqasync.errors import ConfigError
from tqasync.protocols import PlaceOrder


class LoadedState(NamedTuple):
    """The saved position of one task, and the rank that loads it."""

    task: wire.TaskKey
    config: wire.TaskConfig
    mark: wire.Watermark
    rank_id: wire.RankId | None = None
    """None for a feed's state, which speaks for every consumer."""

    @property
    def cohort(self) -> str:
        return Cohort.name_for("", self.config, self.rank_id) if self.rank_id else ""


class SeekPlan(NamedTuple):
    """The way by which one epoch of a task is to reach a watermark."""

    scheduler: TaskScheduler
    mark: wire.Watermark
    way: Literal["finish", "start again", "feed again"]
    steps: tuple[int, ...] = ()  # to finish


class SeekPlanner(NamedTuple):
    """Plans the moves of one load."""

    ledger: Ledger
    feed_seeker: FeedSeeker
    state: LoadedState
    sampler: CheckedSampler
    order: PlaceOrder | None

    def plan(self, scheduler: TaskScheduler, mark: wire.Watermark) -> SeekPlan:
        """The first way above that reaches `mark`. Raises `ConfigError` if none does."""
        partition, task, state = scheduler.partition, scheduler.task, self.state
        if (steps := _steps_up_to(task, state.cohort, mark)) is not None:
            return SeekPlan(scheduler, mark, "finish", steps)
        if state.rank_id and not state.config.lockstep:
            why = "only ranks in lockstep can be moved, such as a lone rank=Rank(0, 1)"
        elif self.order is None:
            name = state.config.sampler
            why = f"sampler {name!r} cannot repeat its steps as 'fifo' and 'shuffle' do"
        elif is_of_other_feed(self.ledger, partition, mark):
            why = OTHER_FEED
        elif _rows_gone(task) > mark.base and self.feed_seeker.is_possible(partition, task):
            return SeekPlan(scheduler, mark, "feed again")
        elif not (why := self._miscount(scheduler, mark, self.order)):
            return SeekPlan(scheduler, mark, "start again")
        raise ConfigError(
            f"task {task.key[1]!r} in {partition} cannot go from "
            f"{show_position(task.progress[state.cohort].finished, task.key)} to the state's "
            f"position, {show_position(mark, task.key)}: {why}; restore a checkpoint of the queue "
            "first, one that was taken together with the state"
        )

    def _miscount(self, scheduler: TaskScheduler, mark: wire.Watermark, order: PlaceOrder) -> str:
        """Why the rows that `mark` covers here are not those that it counts, if they are not."""
        partition, table = scheduler.partition, scheduler.task.table
        gone = _rows_gone(scheduler.task)
        slots = table.live()
        try:
            slots = slots[self.sampler.covered(slots, order, mark)]
        except TaskFault as fault:
            return f"it {fault}"
        fields = partition.resolve(self.state.config.fields)
        ready = int(table.having(slots, fields).sum()) if fields else 0
        if gone + ready > mark.rows:
            if gone:
                return "rows that come after it have been freed or cleared"
            return "its rows were taken in an order that depended on timing"
        if gone + len(slots) < mark.rows and (partition.sealed or table.placed >= mark.reach):
            return f"it counts {mark.rows} rows, of which only {gone + len(slots)} are known here"
        return ""


def _steps_up_to(task: Task, cohort: str, mark: wire.Watermark) -> tuple[int, ...] | None:
    """The unfinished steps that a watermark counts; None if it counts others, or too few."""
    progress = task.progress[cohort]
    ahead = [(id, entry.mark) for id, entry in progress.in_flight.items()]
    unstarted = task.unstarted.values()
    ahead += [(step.id, step.mark) for step in unstarted if task.counter_key(step) == cohort]
    ahead = ahead[: max(mark.steps - progress.finished.steps, 0)]
    reached = sum((each for _, each in ahead), progress.finished)
    return tuple(id for id, _ in ahead) if reached.matches(mark) else None


def _rows_gone(task: Task) -> int:
    """How many of the rows that the task has settled have left the partition."""
    return task.done + task.dropped.total() - task.count(SETTLED)


def show_position(mark: wire.Watermark, key: wire.TaskKey) -> str:
    return f"step {mark.steps} of epoch {key[2]}"
