"""Tells from a snapshot what holds the queue up.

Faults come first, and then whatever blocks the producers. Otherwise it follows the waits upstream,
from the end of the pipeline. A task that waits for a field points to the task that writes it, and
one that waits for rows to the task or the producers that put them. The slow stage is the first
that does not wait itself.
"""

from collections.abc import Container, Iterator, Mapping
from typing import get_args

from tqasync._controller.monitoring.config_checks import ConfigChecks, untried
from tqasync._controller.monitoring.history import PartitionHistory
from tqasync._controller.monitoring.waits import (
    EVIDENCE,
    NEW_ROWS,
    NOTABLE,
    OTHER_CONSUMERS,
    is_long,
    starves,
)
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.members import Member, show_rank_id
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.ledger import Ledger
from tqasync._schema import dotted, show_field
from tqasync._sizes import show_size
from tqasync.status import Finding, PartitionStatus, TaskStatus
from tqasync.status._formatting import show_window
from tqasync.status._snapshot import Kind

_BLOCKED = "producers are blocked"


def gravest_first(causes: Mapping[str, list[Finding]]) -> tuple[Finding, ...]:
    distinct = dict.fromkeys(finding for some in causes.values() for finding in some)
    return tuple(sorted(distinct, key=lambda it: get_args(Kind).index(it.kind)))


class BottleneckFinder:
    def __init__(
        self,
        partitions: Mapping[str, PartitionStatus],
        watches: Mapping[str, PartitionHistory],
        ledger: Ledger,
        short_of_room: Container[str],
        now: float,
    ) -> None:
        self._partitions = partitions
        self._watches = watches
        self._ledger = ledger
        self._short_of_room = short_of_room
        self._now = now
        every = partitions.values()
        self._largest = max(partitions, key=lambda name: partitions[name].bytes, default="")
        self._held_back = {key for it in every if it.blocked_share >= NOTABLE for key in it.sources}
        self._suppliers = {key for name in partitions for key in self._suppliers_of(name)}

    def causes(self) -> dict[str, list[Finding]]:
        """For each partition, what holds it up. That may lie in another."""
        faults = ConfigChecks(self._partitions, self._ledger, self._now)
        found = {name: list(faults.of(self._watches[name])) for name in self._partitions}
        causes = {name: some[:] for name, some in found.items()}
        for name, partition in self._partitions.items():
            if partition.blocked_puts or is_long(partition.blocked_share, partition.window):
                for finding in self._blockage(name, found):
                    found[finding.partition].append(finding)
                    causes[name].append(finding)
        for name in self._partitions:
            if causes[name] or found[name]:
                causes[name] = causes[name] or found[name]
            elif slow := self._starvation(name) or self._backlog(name):
                causes[name] = found[slow.partition] = found[slow.partition] or [slow]
        return causes

    def _suppliers_of(self, name: str) -> Iterator[tuple[str, str]]:
        """The tasks on whose output a running task of this partition depends."""
        partition = self._partitions[name]
        for task in partition.tasks.values():
            if task.consumers:
                yield from partition.sources
                fields = filter(None, map(partition.fields.get, task.fields))
                yield from ((name, field.writer) for field in fields if field.writer)

    # Producers that wait

    def _blockage(self, name: str, known: Mapping[str, list[Finding]]) -> list[Finding]:
        status, partition = self._partitions[name], self._ledger.partitions[name]
        long = is_long(status.blocked_share, status.window)
        paced = bool(partition.places) and not (partition.admits_groups and status.blocked_puts)
        buffered = name in self._ledger.feeding.feeds and name not in self._short_of_room
        if buffered and not long:
            return []
        holder = name if paced or buffered else self._holder(name)
        if status.blocked_puts and (faults := list(self._hoarding(holder, paced))):
            return faults
        # A feed is meant to be a buffer ahead.
        harmless = buffered and not any(map(starves, self._ends(name).values()))
        if known[holder] or status.sealed or harmless:
            return []
        schedulers = self._watches[holder].schedulers
        if stragglers := list(filter(None, (_straggler(it, self._now) for it in schedulers))):
            return stragglers
        if upstream := self._starvation(holder, fields_only=True):
            return [upstream]
        if status.blocked_puts and not self._busiest(holder):
            if not paced:
                room = f"{partition} is short of room, with a capacity of "
                reason = partition.supply if buffered else None
                text = reason() if reason else room + show_size(status.capacity)
                return [Finding("full", _BLOCKED, text, name)]
            if not partition.groups.running and not any(it.leased for it in status.tasks.values()):
                return [Finding("no_places", _BLOCKED, explain.of_places(partition), name)]
        slow = self._busiest(holder) or (self._longest_turn(name) if paced else None)
        share = _share(status.blocked_share, status.window)
        blocked = f"the producers of {name!r} were blocked {share}"
        return [_slow_task(holder, slow, blocked)] if slow and long else []

    def _holder(self, name: str) -> str:
        """The partition whose rows most stand in the way of a put into this one."""
        own = self._partitions[name]
        if self._ledger.partitions[name].schema.declared.capacity and 2 * own.bytes > own.capacity:
            return name
        return self._largest

    def _hoarding(self, name: str, paced: bool) -> Iterator[Finding]:
        partition = self._ledger.partitions[name]
        if not paced and (reason := explain.of_keeping(partition)):
            yield Finding("full", _BLOCKED, reason, name)
        for task in partition.schema.declared.tasks:
            status = self._partitions[name].tasks[task]
            if not status.consumers and status.pending + status.ready + status.leased:
                yield Finding("no_consumer", _BLOCKED, explain.of_unread(task), name, task)

    def _busiest(self, name: str) -> str | None:
        """Of the tasks that hardly wait, the one with the most rows before it."""
        backlogs = {
            task: it.ready + it.leased
            for task, it in self._partitions[name].tasks.items()
            if it.consumers and it.waited_share < NOTABLE and (name, task) not in self._held_back
        }
        return max(backlogs, key=backlogs.__getitem__) if any(backlogs.values()) else None

    def _longest_turn(self, name: str) -> str | None:
        """Paced rollouts and their trainer wait for each other. It, if it works the longer."""
        waits = {task: it.waited_share for task, it in self._ends(name).items()}
        return min(waits, key=waits.__getitem__) if min(waits.values(), default=1) < 0.5 else None

    # Consumers that wait

    def _ends(self, name: str) -> dict[str, TaskStatus]:
        """The running tasks that supply no other. A stage may wait, if those after it do not."""
        running = {task: it for task, it in self._partitions[name].tasks.items() if it.consumers}
        return {task: it for task, it in running.items() if (name, task) not in self._suppliers}

    def _starvation(self, name: str, *, fields_only: bool = False) -> Finding | None:
        tasks = self._ends(name)
        for task in sorted(tasks, key=lambda it: -tasks[it].waited_share):
            finding = self._upstream(name, task, set()) if starves(tasks[task]) else None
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
            elif starves(found):
                return self._upstream(source, supplier, seen)
            else:
                return _slow_task(source, supplier, reason)
        return fallback

    def _writers(self, name: str, reader: str, field: str | None) -> list[str]:
        """Who writes a field; or, before its first write, the only task that could."""
        partition = self._partitions[name]
        if field is not None:
            return list(filter(None, [partition.fields[field].writer]))
        candidates = list(untried(partition, reader))
        return candidates if len(candidates) == 1 else []

    def _backlog(self, name: str) -> Finding | None:
        """Nobody waits yet, but rows pile up before a task."""
        partition = self._partitions[name]
        if partition.sealed or name in self._ledger.feeding.feeds:
            return None
        if not self._watches[name].is_filling(self._now) or not (task := self._busiest(name)):
            return None
        status = partition.tasks[task]
        growth = (partition.rate - status.rate) * status.window
        if not status.done or status.window < EVIDENCE or status.rate > 0.8 * partition.rate:
            return None
        if min(growth, status.ready) <= status.leased:
            return None
        reason = (
            f"it took {status.rate / partition.rate:.0%} as many rows as were put in "
            f"{show_window(status.window)}, and {status.ready:,} are ready for it"
        )
        return _slow_task(name, task, reason)


def _straggler(scheduler: TaskScheduler, now: float) -> Finding | None:
    """While producers are blocked, a slow rank cannot fall behind: its peers run out of rows."""
    task, members = scheduler.task, scheduler.membership.members.values()
    if not task.config.lockstep or len(members) < 2:
        return None
    *peers, (works, waits, rank_id) = sorted((*_pace(it, now), it.params.rank_id) for it in members)
    others_work, others_wait, _ = peers[len(peers) // 2]
    if waits >= NOTABLE * works or min(others_wait, works / 2) < others_work:
        return None
    summary = f"{show_rank_id(rank_id, task.config)} of {task} is the slow rank"
    reason = f"it works {works:.3g} s on a step, and the others {others_work:.3g} s"
    return Finding("slow_rank", summary, reason, task.key[0], task.key[1])


def _pace(member: Member, now: float) -> tuple[float, float]:
    """Its seconds of work and of waiting for a step, counting one that has no end so far."""
    pace, wait = member.pace, member.asking
    since = wait.since if wait else pace.began
    if since is None or now - since < EVIDENCE:
        return pace.working, pace.waiting
    if wait:
        return pace.working, max(pace.waiting, now - since)
    return max(pace.working, now - since), pace.waiting


def _blames_supply(finding: Finding, partition: str) -> bool:
    return finding.kind == "slow_producers" or finding.partition != partition


def _slow_task(partition: str, task: str, reason: str) -> Finding:
    return Finding("slow_task", f"task {task!r} is the slow stage", reason, partition, task)


def _share(share: float, window: float) -> str:
    return f"{share:.0%} of {show_window(window)}"
