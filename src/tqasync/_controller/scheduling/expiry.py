"""Chooses the trainer's groups under `on_stale="wait"`, so that none of them goes stale.

With `groups_per_version=B` and `max_staleness=k`, a group of version v must be among those that
are trained on until version v + k ends, and each version has room for B. Admission lets no more
groups in than that leaves room for, so taking them oldest first would lose none. A step need not be
so strict. It takes the oldest groups that are ready, and waits only if the older ones that it
passes over would no longer fit in the steps after it.

Admission leaves no room for rows that are older than their group's admission, as a resumed
rollout's are. Such a group counts by its rows' age if it `fits`. If not, it counts by its
admission, so that it pushes no other group out, and `prompts.py` holds its prompt for a retry.
"""

from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from tqasync._controller.scheduling.sampler_host import CheckedSampler, Choice
from tqasync._controller.state import Partition, Task
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.task import READY
from tqasync.protocols import Request

_ID = attrgetter("id")


def fits(partition: Partition, group: GroupRecord) -> bool:
    """Whether a group can be trained on in time by its rows' age, and so can all the others."""
    assert group.admitted is not None
    if group.version < partition.oldest_allowed:
        return False
    counts, total = Counter(each.version for each in partition.groups.waiting), 0
    for version in sorted(each for each in counts if each >= partition.oldest_allowed):
        total += counts[version]
        if group.version <= version < group.admitted and total > _room(partition, version):
            return False
    return True


def _room(partition: Partition, version: int) -> int:
    """How many more groups start a step before those of this version are stale."""
    declared = partition.schema.declared
    versions_left = version + (declared.max_staleness or 0) + 1 - partition.version
    return versions_left * (declared.groups_per_version or 0) - len(partition.groups.started)


class _Backlog(NamedTuple):
    """Counts the groups of one version and all older ones, that are in no step."""

    version: int
    ready: int
    unready: int
    room: int
    """How many of them can be trained on, after the prefetched steps, before they are stale."""

    def allows(self, size: int) -> bool:
        """Whether a step of the oldest `size` ready groups leaves room for the rest of these."""
        return self.ready >= size or self.unready <= max(self.room - size, 0)


@dataclass(slots=True)
class _VersionGroups:
    """The groups of one version that are in no step, in the order of their admission."""

    ready: list[GroupRecord] = field(default_factory=list)
    unready: list[GroupRecord] = field(default_factory=list)


class _GroupIndex:
    """Sorts the groups that are in no step by their version, and by whether they are ready."""

    def __init__(self) -> None:
        self.by_version: dict[int, _VersionGroups] = {}
        self.ready_rows = 0
        self._entries: dict[GroupRecord, tuple[int, int]] = {}  # its version, and its ready rows

    def add(self, group: GroupRecord, *, is_ready: bool) -> None:
        version, rows = self._entries[group] = group.version, len(group.ids) * is_ready
        groups = self.by_version.setdefault(version, _VersionGroups())
        insort(groups.ready if rows else groups.unready, group, key=_ID)
        self.ready_rows += rows

    def discard(self, group: GroupRecord) -> None:
        if group not in self._entries:
            return
        version, rows = self._entries.pop(group)
        groups = self.by_version[version]
        own = groups.ready if rows else groups.unready
        del own[bisect_left(own, group.id, key=_ID)]
        self.ready_rows -= rows
        if not (groups.ready or groups.unready):
            del self.by_version[version]


class ExpiryPlanner:
    """Plans one task's next step of groups, by the rule above."""

    def __init__(self, partition: Partition, task: Task) -> None:
        self._partition = partition
        self._task = task
        self._index = _GroupIndex()
        self._changed: set[GroupRecord] = set()  # which the partition's registry fills
        self._unstarted: list[int] = []
        self._prefetched: set[GroupRecord] = set()  # the groups of those steps
        self._backlogs: list[_Backlog] = []  # oldest first

    def applies(self) -> bool:
        """Whether it chooses the task's steps. A later epoch has groups that no longer expire."""
        partition, task = self._partition, self._task
        if partition.schema.declared.on_stale != "wait" or not partition.is_trainer(task):
            return False
        self._update_index()
        self._count_backlogs()
        return self._index.ready_rows == task.count(READY)

    # Each of these needs `applies` to have been called since the last change.

    def select(self, sampler: CheckedSampler, request: Request) -> Choice | None:
        """The rows that the sampler filters out, or else the next step. None if that must wait."""
        if filtered := sampler.select(self._task, replace(request, size=0)):
            return filtered
        backlogs = self._backlogs
        size = min(request.size, backlogs[-1].ready if backlogs else 0)
        if not (request.is_met_by(size) and all(each.allows(size) for each in backlogs)):
            return None
        ready = chain.from_iterable(self._index.by_version[each.version].ready for each in backlogs)
        groups = list(islice(ready, size))
        ids = np.array([id for group in groups for id in group.ids], np.int64)
        sizes = [len(group.ids) for group in groups]
        sampler.remove(ids)
        return Choice(ids, size, sizes, None, None, {}, self._task.table.slots_of(ids))

    def awaited(self) -> list[GroupRecord]:
        """The groups that would expire, of which the next step needs some that are not ready."""
        unready: list[GroupRecord] = []
        for backlog in self._backlogs:
            unready += self._index.by_version[backlog.version].unready
            if not backlog.allows(self._task.config.step_size):
                return unready
        return []

    def is_overtaken(self) -> bool:
        """Whether a prefetched step has a newer group in the room that an older one needs.

        That happens if a group gets rows of an earlier version after the step was formed.
        """
        for backlog in self._backlogs:
            if backlog.ready + backlog.unready > backlog.room:
                return any(group.version > backlog.version for group in self._prefetched)
        return False

    def _update_index(self) -> None:
        """Index the groups that have changed anew, or all if the registry has not told of them."""
        groups, unstarted, changed = self._partition.groups, self._task.unstarted, self._changed
        if groups.changed is not changed:
            self._index = _GroupIndex()
            groups.changed = self._changed = changed = set(groups.waiting)
        if list(unstarted) != self._unstarted:
            prefetched = {
                group for step in unstarted.values() for group in step.groups or () if group
            }
            changed |= prefetched ^ self._prefetched
            self._unstarted, self._prefetched = list(unstarted), prefetched
        pending = sorted((changed & groups.waiting) - self._prefetched, key=_ID)
        ready = self._find_ready(pending)
        for group in changed:
            self._index.discard(group)
        for group in pending:
            self._index.add(group, is_ready=group in ready)
        changed.clear()

    def _find_ready(self, groups: Collection[GroupRecord]) -> set[GroupRecord]:
        """Those of these groups that the sampler holds. A group's rows are ready all at once."""
        if not (complete := [group for group in groups if group.complete and group.live]):
            return set()
        first_rows = np.array([group.ids[0] for group in complete], np.int64)
        slots, found = self._task.table.search(first_rows)
        is_ready = found & (self._task.states[slots] == READY)
        return {group for group, ready in zip(complete, is_ready.tolist(), strict=True) if ready}

    def _count_backlogs(self) -> None:
        partition, by_version = self._partition, self._index.by_version
        self._backlogs, ready, unready, floor = [], 0, 0, partition.oldest_allowed
        for version in sorted(each for each in by_version if each >= floor):
            ready += len(by_version[version].ready)
            unready += len(by_version[version].unready)
            room = _room(partition, version) - len(self._prefetched)
            self._backlogs.append(_Backlog(version, ready, unready, room))
