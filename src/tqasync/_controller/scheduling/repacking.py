"""Splits a task's unfinished steps anew, when its lockstep ranks come back in another number.

The steps keep their rows and the task keeps its sampler, so even random draws go on as they would
have.
"""

from contextlib import suppress
from itertools import chain

import numpy as np
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.scheduling.planning import arrange, measure
from tqasync._controller.state import Ledger, Partition, Step, Task, facts
from tqasync._controller.state.groups import GroupRecord
from tqasync.errors import Error

_SPLIT_PARAMS = ("batch_size", "micro_batch_size", "dp_size", "replicas", "mini_batches", "passes")


def can_repack(task: Task, config: wire.TaskConfig) -> bool:
    """Whether a configuration changes only how the task's steps are split."""
    old, steps = task.config, task.steps.values()
    split = {name: getattr(config, name) for name in _SPLIT_PARAMS}
    return (
        all(each.lockstep and each.replicas for each in (old, config))
        and (old.step_size, replace(old, **split)) == (config.step_size, config)
        # A step keeps no record of groups that only its sampler knows.
        and (task.grouped or all(step.open.sum() <= old.step_size for step in steps))
    )


def repack(ledger: Ledger, partition: Partition, task: Task) -> None:
    """Split the task's steps, which must be whole, as its configuration now asks."""
    config = task.config
    for step in list(task.steps.values()):
        rows, sizes, lengths, measures = step.open.nonzero()[0].tolist(), None, None, None
        if task.grouped:
            groups = _by_group(step, rows)
            rows, sizes = list(chain(*groups)), list(map(len, groups))
        if (name := config.balance) and not step.fault:
            field = partition.schema.field_in(step.generation, name)
            counts = step.cells[rows, step.fields.index(name), wire.SIZE]
            lengths = counts.astype(np.int64) * (field.shape[0] if field.kind == "dense" else 1)
        if not step.fault:
            with suppress(Error):  # which only the tags of a damaged checkpoint can raise
                measures = measure(task, step.row_metadata.take(rows), lengths)
        (order, padding, shares), mini_steps = arrange(
            task, step.ids[rows], sizes, measures, step.mark
        )
        positions = np.array(rows)[order].tolist()
        ledger.apply(facts.StepRepacked(task.key, step.id, positions, padding, shares, mini_steps))


def _by_group(step: Step, positions: list[int]) -> list[list[int]]:
    """These positions, group by group. `max_tokens` may have scattered a group's."""
    groups: dict[GroupRecord | None, list[int]] = {}
    for position in positions:
        groups.setdefault(step.groups[position] if step.groups else None, []).append(position)
    return list(groups.values())
