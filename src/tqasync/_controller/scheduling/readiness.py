"""Decides which rows of a task are ready and which it will never get, and tells its sampler."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np

from tqasync._controller.feed_interface import changed_recipe, changed_rows, feed_conflict
from tqasync._controller.scheduling.sampler_host import CheckedSampler, TaskFault
from tqasync._controller.state import Ledger, Mask, Partition, Slots, facts
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.incremental_work import SLICE, SlicedWork, slices
from tqasync._controller.state.task import LEASED, READY, SETTLED, WAITING, RowChanges, Task
from tqasync._formatting import abbreviate, show_rows
from tqasync._schema import show_field
from tqasync._wire import Watermark
from tqasync.protocols import Ids

_REMOVED_AT_ONCE = 8 * SLICE  # rows: more than `IncrementalWork.start` gets through


class VersionIndex:
    """Finds the rows of old versions, so that a new version need not scan every row.

    For each version it keeps a span of ids that covers its rows, and any others put in between.
    """

    def __init__(self) -> None:
        self._spans: dict[int, tuple[int, int]] = {}
        self._versions: list[int] = []  # a heap

    def note_span(self, version: int, first: int, last: int) -> None:
        if known := self._spans.get(version):
            first, last = min(first, known[0]), max(last, known[1])
        else:
            heapq.heappush(self._versions, version)
        self._spans[version] = first, last

    def note(self, ids: Ids, versions: Ids) -> None:
        order = np.lexsort((ids, versions))
        distinct, starts, counts = np.unique(versions[order], return_index=True, return_counts=True)
        firsts, lasts = ids[order[starts]], ids[order[starts + counts - 1]]
        for span in zip(distinct.tolist(), firsts.tolist(), lasts.tolist(), strict=True):
            self.note_span(*span)

    def take_below(self, floor: int) -> Iterator[tuple[int, int]]:
        """Forget the earlier versions, and give the first and last id of each."""
        while self._versions and self._versions[0] < floor:
            yield self._spans.pop(heapq.heappop(self._versions))


@dataclass(eq=False)
class ReadinessTracker:
    """Keeps one task's sampler informed of the rows that are ready.

    A row is ready when it has the fields and tags that its task needs. Where the sampler takes
    whole groups, a complete group becomes ready all at once.
    """

    _ledger: Ledger
    _partition: Partition
    _task: Task
    sampler: CheckedSampler
    fields: tuple[str, ...] | None = None

    def __post_init__(self) -> None:
        task, sampler = self._task, self.sampler
        self._table = self._partition.table
        self._unseen = 0  # the first id that has not been looked at
        self._oldest_allowed = 0
        self._versions: VersionIndex | None = None  # kept only under `max_staleness`
        self._grown = False  # since the sampler last shed rows
        self.clears = 0
        """How many clears the sampler is still being told of.

        Until then it gets no other call, since a restart replays a clear in one piece.
        """

        self.order = sampler.order(task.key[2])
        reaches = (progress.finished.reach for progress in task.progress.values())
        self.reach = max(reaches, default=0)
        self._changes = task.changes = RowChanges()
        if self._ledger.journaled:
            sampler.journaled_as = task.key

    @property
    def only_queues_rows(self) -> bool:
        """Whether a new row just waits in the sampler, until there are enough for a whole step."""
        task = self._task
        is_plain = self.fields is not None and self._versions is None and not self.clears
        return is_plain and self.sampler.awaits_full_steps and not (task.goal or task.grouped)

    def close(self) -> None:
        """Forget the sampler. The next one is told of every row again."""
        self._task.reset_ready()
        self._task.changes = None

    def forget_all(self) -> None:
        """Start telling the sampler that all its rows are gone. Call this before they are.

        The table will leave its arrays as they are now.
        """
        table, task = self._table, self._task
        if task.count(READY):
            self._ledger.note(facts.SamplerNotified(task.key, "empty", np.empty(0, np.int64)))
            ids, alive, states = table.ids, table.alive, task.states
            self._remove_in_slices(
                ids[part][alive[part] & (states[part] == READY)] for part in slices(table.end)
            )

    def _remove(self, ids: Ids) -> None:
        """Tell the sampler that these rows are gone: in slices, if they are many and it can wait.

        A restart would lose any other change that waited for the slices to end.
        """
        if self.clears or (len(ids) > _REMOVED_AT_ONCE and self.only_queues_rows):
            self._ledger.note(facts.SamplerNotified(self._task.key, "remove", ids))
            self._remove_in_slices(ids[part] for part in slices(len(ids)))
        else:
            self.sampler.remove(ids)

    def _remove_in_slices(self, parts: Iterator[Ids]) -> None:
        """Have `refresh` remove one part in each slice. The caller journals the whole removal."""
        name, work = self._partition.name, self._ledger.pending_work

        def tell() -> SlicedWork:
            for ids in parts:
                self._changes.cleared.append(ids)
                self._ledger.dirty[name] = None
                yield
            self.clears -= 1
            self._ledger.dirty[name] = None

        self.clears += 1
        (work.start if self.clears == 1 else work.append)(tell(), name)

    def refresh(self) -> bool:
        """Pass row changes to the sampler. Returns whether a formed step may now be invalid."""
        table, task, changes = self._table, self._task, self._changes
        changes.withdrawn.clear()
        if task.goal:
            self._check_feed(task.goal)
        if self.fields is None:
            self._resolve()
        if changes.cleared:
            self.sampler.remove(_drain(changes.cleared), cleared=True)
        if removed := changes.removed:
            self._remove(removed.pop() if len(removed) == 1 else _drain(removed))
        if self.clears:
            return True
        invalid = self._follow_version()
        self._grown |= bool(changes.returned or changes.updated or changes.regrouped)
        if changes.retagged:
            slots = table.slots_of(np.unique(_drain(changes.retagged)))
            self.sampler.retag(slots[task.states[slots] == READY])
        if changes.returned:
            ids = _drain(changes.returned)
            ids = ids[ids < self._unseen]  # the others are new to this sampler
            self._consider(_in_order(ids), returned=True)
            if task.replays:
                self._refund(ids)
        if changes.updated:
            ids = np.unique(_drain(changes.updated))
            self._consider(ids[ids < self._unseen])
            if self._oldest_allowed:
                invalid |= bool(self._partition.stale(table.slots_of(ids)).any())
        if self._unseen < self._ledger.next_row:
            slots, self._unseen = table.live(self._unseen), self._ledger.next_row
            if self._versions is None:
                self._consider_slots(slots)
            else:
                self._consider(table.ids[slots])
            self._grown |= bool(len(slots))
        if changes.regrouped:
            groups, changes.regrouped = list(changes.regrouped), {}
            invalid |= self._drop_stale_groups(groups) or any(group.broken for group in groups)
            if task.grouped:
                self._consider_groups(groups)
        if self._grown:
            self._shed()
        if task.goal:
            self._finish_skipping(task.goal)
        return invalid

    def _check_feed(self, goal: Watermark) -> None:
        """Raise `TaskFault` unless the partition's feed gives the rows that a state counts."""
        why = feed_conflict(self._ledger, self._partition, goal)
        if not why and changed_recipe(self._ledger, self._partition, goal):
            why = (
                "its feed has given other tasks their rows in another order; "
                "restore a checkpoint of the queue first"
            )
        if why:
            raise TaskFault(f"cannot resume from the loaded state: {why}")

    def _shed(self) -> None:
        self._grown = False
        if shed := self.sampler.shed(self._task):
            for reason, ids in shed.dropped.items():
                self._ledger.apply(facts.RowsDropped(self._task.key, ids, reason))

    def _covered(self, slots: Slots, goal: Watermark) -> Mask:
        if self.order is None:
            raise TaskFault("is resuming from a state: use the sampler that it was saved with")
        return self.sampler.covered(slots, self.order, goal)

    def _finish_skipping(self, goal: Watermark) -> None:
        """End the skipping once all rows that a loaded state covers are gone by.

        Raises `TaskFault` if those were not the rows that the state counts.
        """
        table, task = self._table, self._task
        if task.done <= goal.rows:
            if table.placed < goal.reach and not self._partition.sealed:
                return
            if task.count(WAITING):
                if task.done < goal.rows:
                    return
                slots = table.live()
                if self._covered(slots[task.states[slots] == WAITING], goal).any():
                    return
        if task.done != goal.rows:
            raise TaskFault(
                f"cannot resume in {self._partition}: the loaded state counts {goal.rows} rows, "
                f"but {task.done} come before its position, so it was saved over other rows or "
                "its order depended on timing; restore a checkpoint of the queue first"
            )
        self._ledger.apply(facts.RowsSkipped(task.key, np.empty(0, np.int64), last=True))

    def _follow_version(self) -> bool:
        """Drop the rows that a later version has made stale. Returns whether there is one."""
        table, floor = self._table, self._partition.oldest_allowed
        risen, self._oldest_allowed = floor != self._oldest_allowed, floor
        if self._versions is not None:
            for first, last in list(self._versions.take_below(floor)):
                self._drop_stale(table.ids[table.live(first, last)])
        elif self._partition.schema.declared.max_staleness is not None:
            self._versions = VersionIndex()
            self._drop_stale(table.ids[table.live(0, self._unseen - 1)])
        return risen

    def _resolve(self) -> None:
        """Resolve the task's field names, once the partition has them all."""
        self.fields = self._partition.resolve(self._task.config.fields)
        if self.fields is not None:
            self._ledger.note(facts.FieldsResolved(self._task.key, self.fields))
            self._unseen = 0
            balance = self._task.config.balance
            if balance and (problem := unbalanced(self._partition, balance)):
                raise TaskFault(problem)
            if balance and balance not in self.fields:
                known = abbreviate(map(show_field, self.fields), len(self.fields))
                raise TaskFault(f"cannot balance by {show_field(balance)}: it reads only {known}")
            tag = self._task.config.balance_tag
            if tag and (problem := unread_balance(self._partition, tag)):
                raise TaskFault(problem)

    def _consider(self, ids: Ids, *, returned: bool = False) -> None:
        """Drop those of these rows that are stale, and pass on those that are ready."""
        self._drop_stale(ids)
        self._consider_slots(self._table.slots_of(ids), returned)

    def _consider_slots(self, slots: Slots, returned: bool = False) -> None:
        states = self._task.states[slots]
        if np.count_nonzero(states):
            slots = slots[states == WAITING]
        if not self._task.grouped:
            ready = slots if self._all_are_whole else slots[self._is_whole(slots)]
            self._make_ready(ready, returned)
            return
        groups = self._table.values("group", slots) or [None] * len(slots)
        if None in groups:
            loose = self._table.ids[slots[[group is None for group in groups]]].tolist()
            raise TaskFault(
                f"samples whole groups, but no group has {show_rows(loose, [None] * len(loose))}: "
                "put rows with groups= or through tq.group, and clear these",
                ids=loose,
            )
        # Groups are ordered by the arrival of their last row.
        self._consider_groups(list(dict.fromkeys(reversed(groups)))[::-1], returned)

    def _consider_groups(self, groups: list[GroupRecord], returned: bool = False) -> None:
        """Pass on the groups that are ready, and drop those that never can be."""
        groups = [group for group in groups if group.live and (group.complete or group.broken)]
        if not groups:
            return
        self._partition.groups.note_changed(groups)
        ids, sizes = _rows_of(groups), [len(group.ids) for group in groups]
        starts = np.cumsum([0, *sizes[:-1]])

        def all_in_group(mask: Mask) -> Mask:
            return np.repeat(np.logical_and.reduceat(mask, starts), sizes)

        slots, found = self._table.search(ids)
        states = self._task.states[slots]
        whole = self._is_whole(slots)
        hopeless = ~whole & self._table.column("abandoned", bool)[slots]
        intact = all_in_group(found & (states != SETTLED) & ~hopeless)
        intact &= np.repeat([not group.broken for group in groups], sizes)
        self._make_ready(slots[intact & all_in_group((states == WAITING) & whole)], returned)
        self._drop(slots[found & ~intact], "incomplete")

    @property
    def _all_are_whole(self) -> bool:
        """Whether every row has what the task needs, judged from the counters alone."""
        lacking = self._partition.coverage.lacking
        return not (self.fields is None or self._task.tags or any(map(lacking.get, self.fields)))

    def _is_whole(self, slots: Slots) -> Mask:
        if self.fields is None:
            return np.zeros(len(slots), bool)
        whole = self._table.having(slots, self.fields)
        return whole & self._partition.tagged(slots, self._task.tags) if self._task.tags else whole

    def _make_ready(self, slots: Slots, returned: bool) -> None:
        """Give ready rows to the sampler, or skip them if a loaded state covers them."""
        if goal := self._task.goal:
            self._task.warning = self._task.warning or changed_rows(self._partition, slots, goal)
        if goal and (passed := self._covered(slots, goal)).any():
            ids = self._table.ids[slots]
            self._ledger.apply(facts.RowsSkipped(self._task.key, ids[passed]))
            slots = self._table.slots_of(ids[~passed])
        if len(slots):
            self._task.set_state(slots, READY)
            if not (returned and self._task.replays):
                self.sampler.add(slots, returned=returned)

    def _refund(self, draws: Ids) -> None:
        """Tell a sampler that draws with replacement of the draws that came back."""
        slots = self._table.slots_of(draws)
        self.sampler.add(slots[self._task.states[slots] == READY], returned=True)

    def _drop_stale(self, ids: Ids) -> None:
        """Drop those of these rows that are stale, and note when the others will be."""
        if self._versions is None or not len(ids):
            return
        slots = self._table.slots_of(ids)
        slots = slots[self._task.states[slots] < LEASED]
        versions = self._partition.oldest_versions(slots)
        stale = versions < self._oldest_allowed
        self._versions.note(self._table.ids[slots[~stale]], versions[~stale])
        self._drop(slots[stale], "stale")

    def _drop_stale_groups(self, groups: list[GroupRecord]) -> bool:
        """Drop the stale groups, which one row can make older. Returns whether any was stale."""
        if self._versions is None:
            return False
        stale = []
        for group in groups:
            if group.oldest is None:
                continue
            if group.oldest < self._oldest_allowed:
                stale.append(group)
            else:
                self._versions.note_span(group.oldest, group.ids[0], group.ids[-1])
        self._drop_stale(_rows_of(stale))
        return bool(stale)

    def _drop(self, slots: Slots, reason: str) -> None:
        states, ids = self._task.states[slots], self._table.ids[slots]
        if (states < LEASED).any():
            self.sampler.remove(ids[states == READY])
            self._ledger.apply(facts.RowsDropped(self._task.key, ids[states < LEASED], reason))


def unbalanced(partition: Partition, name: str) -> str | None:
    """Why `balance` cannot use this field, if it exists and is not ragged."""
    field = partition.schema.fields.get(name)
    if partition.resolve([name]) is None or (field and field.kind == "ragged"):
        return None
    if field and len(field.shape) == 1 and name in partition.schema.inferred:
        return None  # its rows have had one length so far, and another will make it ragged
    return (
        f"cannot balance by {show_field(name)} of {partition}, which holds "
        f"{field or 'other fields'} and so has no lengths: name a ragged field, or "
        "declare this one ragged before its first put"
    )


def unread_balance(partition: Partition, name: str) -> str | None:
    """Why `balance` cannot use this tag, if it is rather a field that the task does not read."""
    if partition.resolve([name]) is None or not partition.table.rows:
        return None
    if partition.tagged(partition.table.live(), [name]).any():
        return None
    return f"finds no tag {name!r} in {partition}, and a field in `balance` must be one of `fields`"


def _drain(parts: list[Ids]) -> Ids:
    ids = np.concatenate(parts)
    parts.clear()
    return ids


def _in_order(ids: Ids) -> Ids:
    """Each id once, where it first stands."""
    return ids[np.sort(np.unique(ids, return_index=True)[1])]


def _rows_of(groups: list[GroupRecord]) -> Ids:
    return np.fromiter(chain.from_iterable(group.ids for group in groups), np.int64)
