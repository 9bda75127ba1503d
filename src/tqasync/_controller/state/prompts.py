"""Applies the facts of held prompts, which tie a group to rows of another partition's task.

A held prompt's rows stay LEASED, though no step has them. `scheduling/prompts.py` has the rules.
"""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from tqasync._controller.state import facts
from tqasync._controller.state.groups import GroupRecord, HeldPrompt
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.task import LEASED, WAITING
from tqasync._controller.state.task_facts import settle_rows


class PromptLedger(Protocol):
    """The parts of the `Ledger` that these facts read or change."""

    partitions: dict[str, Partition]
    dirty: dict[str, None]


def hold(ledger: PromptLedger, partition: Partition, fact: facts.PromptHeld) -> None:
    """Move rows from their step to the group that was made of them."""
    groups, task = partition.groups, ledger.partitions[fact.task[0]].tasks[fact.task]
    group = groups.running[fact.group] if fact.key is None else groups.sized[fact.key]
    step = task.steps[fact.step]
    ids = task.table.ids[task.table.slots_of(step.ids[step.close(fact.positions)])].tolist()
    group.prompt = HeldPrompt(partition.name, fact.task, ids)
    task.held_prompts |= dict.fromkeys(ids, group.prompt)
    groups.with_prompt[group.id] = groups.to_review[group.id] = group


def settle(ledger: PromptLedger, partition: Partition, group: GroupRecord, *, retry: bool) -> None:
    """Count a group's prompt as done, or give it back to its sampler."""
    groups, prompt, group.prompt = partition.groups, group.prompt, None
    assert prompt is not None
    del groups.with_prompt[group.id]
    groups.to_review.pop(group.id, None)
    if retry:  # the next attempt takes its admission slot, and may take its key
        partition.invalidate([group])
        if groups.sized.get(group.key) is group:
            del groups.sized[group.key]
    if not prompt.ids:
        return
    source, ids = ledger.partitions[prompt.task[0]], np.array(prompt.ids, np.int64)
    task = source.tasks[prompt.task]
    ledger.dirty[source.name] = None
    for id in prompt.ids:
        del task.held_prompts[id]
    if not retry:
        task.acked += len(ids)
        settle_rows(source, task, ids, None)
        return
    task.redelivered += len(ids)
    task.set_state(task.table.slots_of(ids), WAITING)
    if task.changes:
        task.changes.returned.append(ids)


def link(partitions: Mapping[str, Partition]) -> None:
    """Tell the tasks of a loaded ledger which of their rows are held prompts.

    A prompt whose task is not in the ledger is left with no rows.
    """
    for partition in partitions.values():
        for group in partition.groups.with_prompt.values():
            prompt = group.prompt
            assert prompt is not None
            source = partitions.get(prompt.task[0])
            if task := source.tasks.get(prompt.task) if source else None:
                slots = task.table.slots_of(np.array(prompt.ids, np.int64))
                prompt.ids = task.table.ids[slots[task.states[slots] == LEASED]].tolist()
                task.held_prompts |= dict.fromkeys(prompt.ids, prompt)
            else:
                prompt.ids = []
