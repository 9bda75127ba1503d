"""Describes rows that a partition has and a waiting task cannot use, or does not give back."""

from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from tqasync._controller.monitoring.waits import oldest_waiting, show_tag
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._formatting import show_count
from tqasync._schema import show_field

_GROUPS_SEARCHED = 4096


def describe_unacked(scheduler: TaskScheduler) -> str | None:
    """Say how many rows a task's consumers keep unacked while they wait for a step.

    Rows that a group or a put is about to consume need no ack, and are left out.
    """
    asking = (member for member in scheduler.members.values() if member.asking)
    unacked = sum(explain.count_unacked(scheduler, member).unclaimed for member in asking)
    if not unacked:
        return None
    rows = show_count(unacked, "unacked row")
    return f"{scheduler.task} holds {rows} while it waits for more: ack or release some"


def describe_unusable(scheduler: TaskScheduler) -> Iterator[str]:
    """Say why the rows that were put make no step: incomplete groups, or the sampler's rule."""
    groups = scheduler.partition.groups
    if awaited := explain.describe_awaited_groups(scheduler):
        yield awaited
    elif scheduler.task.grouped and (filling := groups.filling):
        by_age = chain(groups.running.values(), islice(groups.sized.values(), _GROUPS_SEARCHED))
        oldest = next((group for group in by_age if group in filling), next(iter(filling)))
        state = f"has {oldest.live} of its {oldest.size} rows" if oldest.size else "is still open"
        others = f", the oldest of {len(filling):,} incomplete groups," * (len(filling) > 1)
        yield f"group {oldest.key!r}{others} {state}"
    if reason := explain.describe_sampler(scheduler):
        yield reason


def describe_similar_name(scheduler: TaskScheduler, cause: str) -> str | None:
    """Name a field or a tag that waiting rows have, and that resembles the one they lack."""
    partition, task = scheduler.partition, scheduler.task
    waiting = dict(oldest_waiting(task))
    for tag in (name for name in task.tags if show_tag(name) == cause):
        names = {name for tags in waiting.values() if tag not in tags for name in tags}
        if close := explain.closest(tag, sorted(names.difference(task.tags)), strict=True):
            return f"rows that lack it have {show_tag(close)}: is that misspelt?"
    read = {name for each in partition.tasks.values() for name in each.config.fields}
    unread = [name for name in partition.schema.fields if name not in read]
    for field in (name for name in partition.schema.fields if show_field(name) == cause):
        slots = np.array(list(waiting), np.intp)
        lacking = slots[~task.table.having(slots, [field])]
        close = explain.closest(field, unread, strict=True)
        if close and task.table.having(lacking, [close]).any():
            return f"rows that lack it have {show_field(close)}: is that misspelt?"
    return None
