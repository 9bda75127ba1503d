"""Tells from a snapshot what holds the queue up.

Faults come first: a name that matches nothing, a consumer or a rank that is not there, memory that
nothing will free. Otherwise it follows the waits upstream. A task that waits for a field points to
the task that writes it, and one that waits for rows to the task or the producers that put them.
The slow stage is the first that does not wait itself.
"""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from typing import get_args

from tqasync.controller import diagnosis
from tqasync.controller.consumers import Consumers
from tqasync.controller.dealer import Dealer
from tqasync.controller.ledger import Ledger
from tqasync.controller.members import show_seat
from tqasync.controller.monitor.waits import NEW_ROWS, OTHER_CONSUMERS
from tqasync.schema import dotted, show_field
from tqasync.sizes import show_size
from tqasync.status import Finding, PartitionStatus, TaskStatus
from tqasync.status.figures import show_window
from tqasync.status.snapshot import Kind

NOTABLE = 0.2
"""Who waits for this share of the time is held up by something else."""

_EVIDENCE = 2.0  # seconds of waiting, short of which a share may be chance
_CANDIDATES = 16  # partitions among which to look for the one that was meant
_BLOCKED = "producers are blocked"


class Inquiry:
    def __init__(
        self, partitions: Mapping[str, PartitionStatus], ledger: Ledger, consumers: Consumers
    ) -> None:
        self._partitions = partitions
        self._ledger = ledger
        self._consumers = consumers
        every = partitions.items()
        self._largest = max(partitions, key=lambda name: partitions[name].bytes, default="")
        self._unread = [
            name for name, it in every if it.put and not any(t.fields for t in it.tasks.values())
        ][-_CANDIDATES:]
        self._held_back = {
            source for _, it in every if it.blocked_share >= NOTABLE for source in it.sources
        }

    def findings(self) -> tuple[Finding, ...]:
        found = {name: list(self._faults(name)) for name in self._partitions}
        for name, partition in self._partitions.items():
            if partition.blocked_puts or _is_long(partition.blocked_share, partition.window):
                for finding in self._blockage(name, found):
                    found[finding.partition].append(finding)
        for name in self._partitions:
            slow = None if found[name] else self._starvation(name) or self._backlog(name)
            if slow and not found[slow.partition]:
                found[slow.partition].append(slow)
        distinct = dict.fromkeys(finding for some in found.values() for finding in some)
        return tuple(sorted(distinct, key=lambda it: get_args(Kind).index(it.kind)))

    # Faults

    def _faults(self, name: str) -> Iterator[Finding]:
        if (error := self._partitions[name].error) is not None:
            yield Finding("failed", f"a producer of partition {name!r} failed", error, name)
        for dealer in self._consumers.dealers(name):
            task, roster = dealer.task, dealer.roster
            check = self._misnamed_field if dealer.partition.fill.put else self._misnamed_partition
            if dealer.idle and (misnamed := check(dealer)):
                yield misnamed
            unfinished = f"{task} keeps a step's rows until every rank has acked them"
            if roster.members and task.steps and (absent := diagnosis.of_absent(roster)):
                yield Finding("absent_rank", "; ".join(absent), unfinished, name, task.key[1])
            if behind := diagnosis.of_lag(roster):
                yield Finding("slow_rank", behind, unfinished, name, task.key[1])

    def _misnamed_partition(self, dealer: Dealer) -> Finding | None:
        partition = dealer.partition
        # One that differs only by a number is the next in a series.
        others = [it for it in self._unread if _stem(it) != _stem(partition.name)]
        if not (close := get_close_matches(partition.name, others, n=1, cutoff=0.75)):
            return None
        summary = f"{dealer.task} reads {partition}, which has never had a row"
        return Finding("unknown_partition", summary, f"did you mean {close[0]!r}?", partition.name)

    def _misnamed_field(self, dealer: Dealer) -> Finding | None:
        partition, task = dealer.partition, dealer.task
        name, reader = partition.name, task.key[1]
        tasks = self._partitions[name].tasks
        # A stage that is still to finish its first step may yet bring the field.
        untried = [it for other, it in tasks.items() if other != reader and not it.done]
        if any(it.leased for it in untried):
            return None
        overdue = _starves(tasks[reader]) and all(it.consumers for it in untried)
        for field in partition.unknown(task.plan.fields):
            hint = diagnosis.of_misspelling(partition, task, field)
            if hint or overdue:
                summary = f"{task} reads {show_field(field)}, which no row has had"
                reason = hint or diagnosis.of_fields(partition)
                return Finding("unknown_field", summary, reason, name, reader, dotted(field))
        return None

    # Producers that wait

    def _blockage(self, name: str, known: Mapping[str, list[Finding]]) -> list[Finding]:
        status, partition = self._partitions[name], self._ledger.partitions[name]
        paced = partition.places is not None and not partition.admits_groups
        holder = name if paced else self._holder(name)
        if status.blocked_puts and (faults := list(self._hoarding(holder, paced))):
            return faults
        if known[holder] or status.sealed:
            return []
        if stragglers := list(filter(None, map(_straggler, self._consumers.dealers(holder)))):
            return stragglers
        if upstream := self._starvation(holder, fields_only=True):
            return [upstream]
        share = _share(status.blocked_share, status.window)
        reason = f"the producers of {name!r} were blocked {share}"
        if busiest := self._busiest(holder):
            long = _is_long(status.blocked_share, status.window)
            return [_slow_task(holder, busiest, reason)] if long else []
        if not status.blocked_puts:
            return []
        if not paced:
            reason = (
                f"{partition} is short of room, with a capacity of {show_size(status.capacity)}"
            )
            return [Finding("full", _BLOCKED, reason, name)]
        if partition.groups.running or any(it.leased for it in status.tasks.values()):
            return []
        return [Finding("no_places", _BLOCKED, diagnosis.of_places(partition), name)]

    def _holder(self, name: str) -> str:
        """The partition whose rows most stand in the way of a put into this one."""
        own = self._partitions[name]
        if self._ledger.partitions[name].schema.declared.capacity and 2 * own.bytes > own.capacity:
            return name
        return self._largest

    def _hoarding(self, name: str, paced: bool) -> Iterator[Finding]:
        partition = self._ledger.partitions[name]
        if not paced and (reason := diagnosis.of_keeping(partition)):
            yield Finding("full", _BLOCKED, reason, name)
        for task in partition.schema.declared.tasks:
            status = self._partitions[name].tasks[task]
            if not status.consumers and status.pending + status.ready + status.leased:
                yield Finding("no_consumer", _BLOCKED, diagnosis.of_unread(task), name, task)

    def _busiest(self, name: str) -> str | None:
        """Of the tasks that hardly wait, the one with the most rows before it."""
        backlogs = {
            task: it.ready + it.leased
            for task, it in self._partitions[name].tasks.items()
            if it.consumers and it.waited_share < NOTABLE and (name, task) not in self._held_back
        }
        return max(backlogs, key=backlogs.__getitem__) if any(backlogs.values()) else None

    # Consumers that wait

    def _starvation(self, name: str, *, fields_only: bool = False) -> Finding | None:
        tasks = self._partitions[name].tasks
        for task in sorted(tasks, key=lambda it: -tasks[it].waited_share):
            finding = self._upstream(name, task, set()) if _starves(tasks[task]) else None
            if finding and not (fields_only and _blames_supply(finding, name)):
                return finding
        return None

    def _upstream(self, name: str, task: str, seen: set[tuple[str, str]]) -> Finding | None:
        """The stage to which this task's waits lead."""
        seen.add((name, task))
        partition = self._partitions[name]
        status = partition.tasks[task]
        cause, share = next(iter(status.waited_for.items()))
        reason = f"{task!r} waited {_share(share, status.window)} for {cause}"
        if cause == OTHER_CONSUMERS or (partition.sealed and not status.pending):
            return None
        if cause == NEW_ROWS:
            if partition.sealed:
                return None
            summary = f"the producers of partition {name!r} are the slow stage"
            fallback, suppliers = (
                Finding("slow_producers", summary, reason, name),
                partition.sources,
            )
        else:
            known = self._ledger.partitions[name].schema.fields
            field = next((dotted(it) for it in known if show_field(it) == cause), None)
            summary = f"whatever writes {cause} is the slow stage"
            fallback = Finding("slow_field", summary, reason, name, field=field)
            suppliers = tuple((name, writer) for writer in self._writers(name, task, field))
        for source, supplier in suppliers:
            found = (
                self._partitions[source].tasks.get(supplier) if source in self._partitions else None
            )
            if found is None or (source, supplier) in seen:
                continue
            if not found.consumers:
                summary = f"task {supplier!r} has no consumer"
                fallback = Finding("no_consumer", summary, reason, source, supplier)
            elif _starves(found):
                return self._upstream(source, supplier, seen)
            else:
                return _slow_task(source, supplier, reason)
        return fallback

    def _writers(self, name: str, reader: str, field: str | None) -> list[str]:
        """Who writes a field; or, before its first write, the only task that could."""
        partition = self._partitions[name]
        if field is not None:
            return list(filter(None, [partition.fields[field].writer]))
        untried = [task for task, it in partition.tasks.items() if task != reader and not it.done]
        return untried if len(untried) == 1 else []

    def _backlog(self, name: str) -> Finding | None:
        """Nobody waits yet, but rows pile up before a task."""
        partition = self._partitions[name]
        if partition.sealed or (task := self._busiest(name)) is None:
            return None
        status = partition.tasks[task]
        growth = (partition.rate - status.rate) * status.window
        if not status.done or status.window < _EVIDENCE or status.rate > 0.8 * partition.rate:
            return None
        if min(growth, status.ready) <= status.leased:
            return None
        reason = (
            f"it took {status.rate / partition.rate:.0%} as many rows as were put in "
            f"{show_window(status.window)}, and {status.ready:,} are ready for it"
        )
        return _slow_task(name, task, reason)


def _straggler(dealer: Dealer) -> Finding | None:
    """While producers are blocked, a slow rank cannot fall behind: its peers run out of rows."""
    task, members = dealer.task, dealer.roster.members.values()
    if not task.plan.lockstep or len(members) < 2:
        return None
    *peers, last = sorted(members, key=lambda it: it.pace.working)
    pace, usual = last.pace, peers[len(peers) // 2].pace
    if (
        pace.waiting >= NOTABLE * pace.working
        or min(usual.waiting, pace.working / 2) < usual.working
    ):
        return None
    summary = f"{show_seat(last.terms.seat, task.plan)} of {task} is the slow rank"
    reason = f"it works {pace.working:.3g} s on a step, and the others {usual.working:.3g} s"
    return Finding("slow_rank", summary, reason, task.key[0], task.key[1])


def _blames_supply(finding: Finding, partition: str) -> bool:
    return finding.kind == "slow_producers" or finding.partition != partition


def _slow_task(partition: str, task: str, reason: str) -> Finding:
    return Finding("slow_task", f"task {task!r} is the slow stage", reason, partition, task)


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def _starves(task: TaskStatus) -> bool:
    return task.consumers > 0 and _is_long(task.waited_share, task.window)


def _is_long(share: float, window: float) -> bool:
    return share >= NOTABLE and share * window >= _EVIDENCE


def _share(share: float, window: float) -> str:
    return f"{share:.0%} of {show_window(window)}"
