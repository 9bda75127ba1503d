"""Drops the groups that one task has filtered out, for the tasks that wait for its fields.

Nobody declares which task writes a field. So a task waits in vain if rows of such a group lack
something that it needs, and no other task is left that could take the group and write that.
"""

from itertools import chain, compress

import numpy as np

from tqasync._controller.state import Ledger, Mask, Partition, Slots, Task, facts
from tqasync._controller.state.task import LEASED, READY, SETTLED, WAITING


def drop_filtered(ledger: Ledger, partition: Partition) -> bool:
    """Drop filtered groups for the tasks that wait for them in vain. Returns whether any was."""
    registry, table = partition.groups, partition.table
    groups = [group for group in registry.awaited_filtered if group.live]
    registry.awaited_filtered = {}
    if not groups:
        return False
    sizes = [len(group.ids) for group in groups]
    starts = np.cumsum([0, *sizes[:-1]])
    ids = np.fromiter(chain.from_iterable(group.ids for group in groups), np.int64)
    slots, found = table.search(ids)

    def any_in_group(rows: Mask) -> Mask:
        return np.repeat(np.logical_or.reduceat(rows, starts), sizes)

    waiting, takers = {}, {}  # for each task, the rows that it waits for, and that it may yet take
    for task in partition.tasks.values():
        states = task.states[slots]
        lacking = found & (states == WAITING) & ~_is_whole(partition, task, slots)
        waiting[task] = (
            found & (states == WAITING) & any_in_group(lacking) if task.grouped else lacking
        )
        if _may_write(partition, task):
            takers[task] = any_in_group(found & (states != SETTLED) & ~waiting[task])

    reasons = np.repeat([group.filtered for group in groups], sizes)
    dropped = False
    for task, rows in waiting.items():
        in_vain = rows & _writers_have_come(partition, task)
        for other, may_take in takers.items():
            if other is not task:
                in_vain &= ~may_take
        registry.awaited_filtered |= dict.fromkeys(
            compress(groups, any_in_group(rows & ~in_vain)[starts])
        )
        for reason in np.unique(reasons[in_vain]).tolist():
            ledger.apply(facts.RowsDropped(task.key, ids[in_vain & (reasons == reason)], reason))
            dropped = True
    return dropped


def _is_whole(partition: Partition, task: Task, slots: Slots) -> Mask:
    """Which of these rows have all the fields and tags that a task needs."""
    if (fields := partition.resolve(task.config.fields)) is None:
        return np.zeros(len(slots), bool)
    whole = partition.table.having(slots, fields)
    return whole & partition.tagged(slots, task.tags) if task.tags else whole


def _may_write(partition: Partition, task: Task) -> bool:
    """Whether an epoch has consumers, or is the latest of a declared task, which will get some."""
    is_declared = bool(partition.schema.declared.tasks)
    return bool(task.member_records) or (is_declared and task is partition.epochs(task.key[1])[-1])


def _writers_have_come(partition: Partition, task: Task) -> bool:
    """Whether no task that has yet to attach can be the writer of what a task needs.

    Where nothing is declared of the tasks, any may yet come, until that has been written once.
    """
    declared = partition.schema.declared
    if (declared.tasks or declared.paced_by) and all(map(partition.epochs, declared.tasks)):
        return True
    if task.tags:
        return bool(task.done or task.count(READY) or task.count(LEASED))
    return partition.resolve(task.config.fields) is not None
