"""The position of each task of a partition, as a feed's state holds them."""

from itertools import takewhile

from tqasync import _wire as wire
from tqasync._controller.state.members import MemberRecord
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.task import Step, Task


def of(partition: Partition | None) -> list[wire.TaskPosition]:
    """For each task, its latest epoch in which a step was yielded."""
    latest: dict[str, wire.TaskPosition] = {}
    for task in sorted(partition.tasks.values() if partition else (), key=lambda it: it.key):
        mark = sum((_yielded(task, cohort) for cohort in task.progress), wire.Watermark())
        if mark.steps:
            latest[task.key[1]] = wire.TaskPosition(task.key, task.config, mark)
    return list(latest.values())


def _yielded(task: Task, cohort: str) -> wire.Watermark:
    """Sums up the steps of which every seat has been given its share."""
    progress = task.progress[cohort]

    def counts(id: int) -> bool:
        step = task.steps.get(id)
        if step is None:  # a consumer that has left with a step has undone it
            return True
        holders = task.attendance.holders.get(step.cohort, {})
        had = {rank_id for rank_id, it in holders.items() if _has_passed_on(it, step)}
        return len(had | step.acked) == (task.config.replicas or 0) * task.config.shares

    ids = takewhile(counts, progress.trail)
    return sum((progress.trail[id].mark for id in ids), progress.finished)


def _has_passed_on(attendee: MemberRecord, step: Step) -> bool:
    """Under `ack_lag`, the step in hand may only have been read ahead."""
    if attendee.params.lags and not attendee.ended:
        return step.id < attendee.latest
    return step.id <= attendee.latest
