"""Chooses the trainer's groups under `on_stale="wait"`, so that none of them goes stale.

With `groups_per_version=B` and `max_staleness=k`, a group of version v must be among those that
are trained on until version v + k ends, and each version has room for B. Admission lets no more
groups in than that leaves room for, so taking them oldest first would lose none. A step need not be
so strict. It takes the oldest groups that are ready, and waits only if the older ones that it
passes over would no longer fit in the steps after it.
"""

from dataclasses import replace
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tqasync._controller.scheduling.sampler_host import CheckedSampler, Choice
from tqasync._controller.state import Partition, Task
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.task import LEASED, READY
from tqasync.protocols import Request

_VERSION = attrgetter("version")


class _Backlog(NamedTuple):
    """The groups of one version and all older ones, that are in no step."""

    version: int
    ready: int
    unready: list[GroupRecord]
    room: int
    """How many more groups are trained on before those of this version are stale."""

    def allows(self, size: int) -> bool:
        """Whether a step of the oldest `size` ready groups leaves room for the rest of these."""
        if self.ready >= size:
            return True
        return len(self.unready) <= max(self.room - size, 0)


class ExpiryPlanner:
    """Plans one task's next step of groups, by the rule above."""

    def __init__(self, partition: Partition, task: Task) -> None:
        self._partition = partition
        self._task = task
        self._ready: list[GroupRecord] = []  # oldest first
        self._ready_rows = 0
        self._backlogs: list[_Backlog] = []
        self._computed_for: object = None

    def applies(self) -> bool:
        """Whether it chooses the task's steps. A later epoch has groups that no longer expire."""
        partition, task = self._partition, self._task
        if partition.schema.declared.on_stale != "wait" or not partition.is_trainer(task):
            return False
        self._update()
        return self._ready_rows == task.count(READY)

    # Each of these needs `applies` to have been called since the last change.

    def select(self, sampler: CheckedSampler, request: Request) -> Choice | None:
        """The rows that the sampler filters out, or else the next step. None if that must wait."""
        if filtered := sampler.select(self._task, replace(request, size=0)):
            return filtered
        size = min(request.size, len(self._ready))
        if not (request.is_met_by(size) and all(each.allows(size) for each in self._backlogs)):
            return None
        groups = self._ready[:size]
        ids = np.array([id for group in groups for id in group.ids], np.int64)
        sizes = [len(group.ids) for group in groups]
        sampler.remove(ids)
        return Choice(ids, size, sizes, None, None, {}, self._task.table.slots_of(ids))

    def awaited(self) -> list[GroupRecord]:
        """The groups that would expire, of which the next step needs some that are not ready."""
        size = self._task.config.step_size
        return next((each.unready for each in self._backlogs if not each.allows(size)), [])

    def is_overtaken(self) -> bool:
        """Whether a prefetched step has a newer group in the room that an older one needs.

        That happens if a group gets rows of an earlier version after the step was formed.
        """
        for backlog in self._backlogs:
            if backlog.ready + len(backlog.unready) > backlog.room:
                return any(group.version > backlog.version for group in self._prefetched())
        return False

    def _prefetched(self) -> set[GroupRecord]:
        steps = self._task.unstarted.values()
        return {group for step in steps for group in step.groups or () if group}

    def _update(self) -> None:
        """Sort the groups that are in no step, unless rows have only joined running groups."""
        partition, task, groups = self._partition, self._task, self._partition.groups
        inputs = (
            (partition.version, groups.last_id, groups.backdated),
            (len(groups.waiting), len(groups.filling), len(groups.started)),
            (task.count(READY), task.count(LEASED), task.done, task.redelivered, *task.unstarted),
        )
        if inputs == self._computed_for:
            return
        self._computed_for = inputs
        prefetched, floor = self._prefetched(), partition.oldest_allowed
        pending = [group for group in groups.waiting - prefetched if group.version >= floor]
        pending.sort(key=attrgetter("version", "id"))
        ready = self._find_ready(pending)
        self._ready = [group for group in pending if group in ready]
        self._ready_rows = sum(len(group.ids) for group in ready)
        declared, taken = partition.schema.declared, len(groups.started) + len(prefetched)
        self._backlogs, count, unready = [], 0, list[GroupRecord]()
        for version, alike in groupby(pending, _VERSION):
            own = list(alike)
            count += len(own)
            unready = unready + [group for group in own if group not in ready]
            versions_left = version + (declared.max_staleness or 0) + 1 - partition.version
            room = versions_left * (declared.groups_per_version or 0) - taken
            self._backlogs.append(_Backlog(version, count - len(unready), unready, room))

    def _find_ready(self, groups: list[GroupRecord]) -> set[GroupRecord]:
        """Those of these groups that the sampler holds. A group's rows are ready all at once."""
        complete = [group for group in groups if group.complete and group.live]
        first_rows = np.array([group.ids[0] for group in complete], np.int64)
        slots, found = self._task.table.search(first_rows)
        is_ready = found & (self._task.states[slots] == READY)
        return {group for group, ready in zip(complete, is_ready.tolist(), strict=True) if ready}
