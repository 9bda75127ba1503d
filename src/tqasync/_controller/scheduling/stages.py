"""Finds a task that keeps rows for a full step, while another waits for the fields that it adds.

When no room will come for that full step, a stage gets a short one. A task that may be the trainer
never does, since the size of its steps matters: its producers get `Full`, with the cause.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from weakref import WeakSet

from tqasync import _wire as wire
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.task import READY, WAITING
from tqasync._formatting import show_count


class FieldWait(NamedTuple):
    """One task has too few rows for a step, and another would have enough, but for their fields."""

    writer: TaskScheduler
    reader: TaskScheduler
    may_be_short: bool

    def __str__(self) -> str:
        task = self.writer.task
        return (
            f"{task} keeps {show_count(task.count(READY), 'row')} for a full step, while "
            f"{self.reader.task} waits for fields"
        )

    @property
    def advice(self) -> str:
        """How a put that waits for room can get through."""
        name, declared = self.writer.task.key[1], self.writer.partition.schema.declared
        pacing = f"declare paced_by={self.reader.task.key[1]!r} if that is the trainer, "
        return (
            f"{self}; {'' if declared.paced_by else pacing}set `max_wait` or lower `batch_size` "
            f"for {name!r}, or raise `capacity`"
        )


def field_waits(tasks: Iterable[TaskScheduler | None]) -> Iterator[FieldWait]:
    """The waits among one partition's tasks."""
    attached = [each for each in tasks if each and each.members]
    readers = [each for each in attached if _lacks_only_fields(each)]
    readers.sort(key=lambda each: each.is_stage)
    has_trainer = not all(each.is_stage for each in attached)
    for writer in attached:
        reader = next((each for each in readers if each is not writer), None)
        if reader and writer.idle and writer.task.count(READY):
            may_be_short = writer.is_stage and (has_trainer or not writer.task.config.ranked)
            yield FieldWait(writer, reader, may_be_short)


def _lacks_only_fields(scheduler: TaskScheduler) -> bool:
    task = scheduler.task
    return bool(task.count(WAITING)) and (
        task.count(READY) + task.count(WAITING) >= task.config.step_size
    )


class ShortSteps:
    """Gives stages short steps for lack of room, and warns each of them once."""

    def __init__(self) -> None:
        self._warned = WeakSet[TaskScheduler]()

    def form(self, waits: Iterable[FieldWait]) -> bool:
        """Form a short step for the first of these stages that takes one. False if none does."""
        for wait in waits:
            stage, cause = wait.writer, str(wait)
            if wait.may_be_short and stage.form_short_step(is_tail=False):
                if stage not in self._warned:
                    self._warned.add(stage)
                    text = (
                        f"{stage.partition} has no more room, and {cause}, so the first gets short "
                        "steps: lower its `batch_size`, or raise `capacity`"
                    )
                    for session in {member.session for member in stage.members.values()}:
                        session.send(wire.Notice(text))
                return True
        return False
