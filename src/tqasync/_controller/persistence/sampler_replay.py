"""Brings samplers back to the state that they had, by repeating the calls made since a snapshot.

A sampler that saved no state, or that answers differently this time, is given up. Its task then
gets a new one, which is told of the waiting rows in the order of their ids.
"""

from collections.abc import Callable

import numpy as np

from tqasync._controller.persistence import snapshot
from tqasync._controller.scheduling.sampler_host import CheckedSampler
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.state.task import READY, Task
from tqasync._wire import TaskConfig, TaskKey
from tqasync.errors import ConfigError


class SamplerReplay:
    def __init__(
        self, ledger: Ledger, make: Callable[[Partition, TaskConfig], CheckedSampler]
    ) -> None:
        self._ledger = ledger
        self._make = make
        self.samplers: dict[Task, CheckedSampler | None] = {}
        """Each task that had a sampler; with None where that was given up."""

        self.fields: dict[Task, tuple[str, ...] | None] = {}

    def begin(self, saved: snapshot.Snapshot) -> None:
        for it in (task for partition in saved.partitions for task in partition.tasks):
            if it.sampler:
                task = self._task(it.key)
                self.fields[task], self.samplers[task] = it.sampler.fields, None
                if it.sampler.state is not None:
                    self._renew(task, it.sampler.state)

    def repeat(self, fact: facts.SamplerFact) -> None:
        task = self._task(fact.task)
        match fact:
            case facts.SamplerReplaced():
                task.unready()
                self.fields[task] = None
                self.samplers.pop(task, None)
                if fact.anew:
                    self._renew(task)
            case facts.FieldsResolved():
                self.fields[task] = fact.fields
            case facts.SamplerNotified() | facts.SamplerSelected() if sampler := self.samplers.get(
                task
            ):
                try:
                    if not _agrees(sampler, task, fact):
                        self.samplers[task] = None
                except ConfigError:
                    self.samplers[task] = None

    def _task(self, key: TaskKey) -> Task:
        return self._ledger.partitions[key[0]].tasks[key]

    def _renew(self, task: Task, state: bytes | None = None) -> None:
        try:
            sampler = self._make(self._ledger.partitions[task.key[0]], task.config)
            if state is not None:
                sampler.load(state)
        except ConfigError:
            self.samplers[task] = None
        else:
            self.samplers[task] = sampler


def _agrees(
    sampler: CheckedSampler, task: Task, fact: facts.SamplerNotified | facts.SamplerSelected
) -> bool:
    if isinstance(fact, facts.SamplerSelected):
        choice = sampler.select(task, fact.request) if fact.request else sampler.shed(task)
        return choice is not None and choice.digest == fact.digest
    slots = task.table.slots_of(fact.ids)
    if fact.what == "remove":
        sampler.remove(fact.ids)
    elif fact.what == "empty":
        live = task.table.live()
        sampler.remove(task.table.ids[live[task.states[live] == READY]])
    elif fact.what == "retag":
        sampler.retag(slots)
    else:
        task.mark(np.unique(slots), READY)
        sampler.add(slots, returned=fact.what == "return")
    return True
