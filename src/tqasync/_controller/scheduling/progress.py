"""How far a consumer has come through its task, for its progress bar."""

from tqasync import _wire as wire
from tqasync._controller.scheduling.members import Member
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.task import LEASED, READY, WAITING, Task


def of(partition: Partition, task: Task, member: Member) -> wire.TaskProgress | None:
    """None unless it has asked. Rows that are only prefetched, or that it lags, are still ahead."""
    if not member.params.progress:
        return None
    ahead = {*task.unstarted.values(), *member.queue}
    settled = task.done + task.dropped.total()
    if task.replays:  # rows are drawn again and again, so there is no total
        begun = (step for step in task.steps.values() if step not in ahead)
        return wire.TaskProgress(task.acked + sum(int(step.open.sum()) for step in begun))
    rows = settled + max(task.count(LEASED) - sum(int(step.open.sum()) for step in ahead), 0)
    total = settled + task.count(LEASED) + task.count(READY) + task.count(WAITING)
    return wire.TaskProgress(rows, total if partition.sealed else None)
