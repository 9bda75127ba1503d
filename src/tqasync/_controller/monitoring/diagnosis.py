"""Finds what holds the queue up: a fault in its configuration, or its slowest stage.

Faults come first, and then whatever blocks the producers. Otherwise it follows the waits upstream,
from the end of the pipeline. A task that waits for a field points to the task that writes it, and
one that waits for rows to the task or the producers that put them. The slow stage is the first
that does not wait itself.
"""

import re
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import TypeAlias, get_args

from tqasync._controller.feed_interface import Feeds, is_fed, pass_of
from tqasync._controller.monitoring.history import NEW_ROWS, OTHER_CONSUMERS, PartitionHistory
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.membership import Cohort, Member, show_rank_id
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state import Ledger
from tqasync._formatting import show_window
from tqasync._schema import Declaration, dotted, show_field
from tqasync._sizes import show_size
from tqasync._wire import RankId
from tqasync.status import Finding, PartitionStatus, TaskStatus
from tqasync.status._snapshot import Kind

Causes: TypeAlias = dict[str, list[Finding]]
"""For each partition, what holds it up."""

NOTABLE = 0.2
"""A stage that waits for this share of the time is held up by another."""

EVIDENCE = 2.0
"""Seconds, short of which a wait or a delay may be chance."""

_CANDIDATES = 16  # partitions among which to look for the one that was meant
_BLOCKED = "producers are blocked"


def is_long(share: float, window: float) -> bool:
    return share >= NOTABLE and share * window >= EVIDENCE


def is_starved(task: TaskStatus) -> bool:
    return task.consumers > 0 and is_long(task.waited_share, task.window)


@dataclass
class BottleneckFinder:
    """Diagnoses all partitions from one reading of their status."""

    _partitions: Mapping[str, PartitionStatus]
    _histories: Mapping[str, PartitionHistory]
    _ledger: Ledger
    _feeds: Feeds
    _short_of_room: Container[str]
    _now: float

    def __post_init__(self) -> None:
        partitions = self._partitions
        self._largest = max(partitions, key=lambda name: partitions[name].bytes, default="")
        blocked = (status for status in partitions.values() if status.blocked_share >= NOTABLE)
        self._held_back = {key for status in blocked for key in status.sources}
        self._suppliers = {key for name in partitions for key in self._suppliers_of(name)}
        self._unread = [
            name
            for name, status in partitions.items()
            if status.put and not any(task.fields for task in status.tasks.values())
        ][-_CANDIDATES:]

    def causes(self) -> Causes:
        """For each partition, what holds it up. That may lie in another."""
        found = {name: list(self._faults(self._histories[name])) for name in self._partitions}
        causes = {name: part[:] for name, part in found.items()}
        for name, partition in self._partitions.items():
            if partition.blocked_puts or is_long(partition.blocked_share, partition.window):
                for finding in self._blockage(name, found):
                    found[finding.partition].append(finding)
                    causes[name].append(finding)
        for name in self._partitions:
            causes[name] = causes[name] or found[name]
            if not causes[name] and (slow := self._starvation(name) or self._backlog(name)):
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

    # Faults in the configuration

    def _faults(self, history: PartitionHistory) -> Iterator[Finding]:
        """Find faults that need a fix: a failure, a name that matches nothing, a missing rank."""
        partition, name = history.partition, history.partition.name
        if partition.error is not None:
            gist = partition.error.partition("\n\n")[0]  # a traceback may follow
            yield Finding("failed", f"a producer of {partition} failed", gist, name)
        for scheduler in history.schedulers:
            check = self._misnamed_field if partition.coverage.put else self._misnamed_partition
            if scheduler.idle and (misnamed := check(scheduler)):
                yield misnamed
            if scheduler.members and scheduler.task.config.ranked:
                yield from self._ranks(scheduler, history.attached[scheduler.task.key[1]][1])

    def _ranks(self, scheduler: TaskScheduler, unchanged_since: float) -> Iterator[Finding]:
        """Find absent and slow ranks. Healthy ones come, step and leave only a little apart."""
        task, membership = scheduler.task, scheduler.membership
        name, reader, _ = task.key
        dataset_pass = pass_of(self._ledger, name)

        def is_missed(cohort: Cohort, rank_id: RankId) -> bool:
            steps = task.cohorts.get(cohort.name, {}).values()
            owes = any(step.number is not None and rank_id not in step.acked for step in steps)
            return owes and not (dataset_pass and rank_id in dataset_pass.left)

        def seconds_behind(member: Member) -> float:
            timer = member.timer
            began = unchanged_since if timer.began is None else timer.began
            return max(member.lag * (timer.working + timer.waiting), self._now - began)

        why = f"{task} keeps a step's rows until every rank has acked them"
        stable = self._now - unchanged_since >= EVIDENCE
        if stable and (absent := "; ".join(explain.describe_absent(membership, is_missed))):
            yield Finding("absent_rank", absent, why, name, reader)
        behind = explain.describe_lag(membership, lambda member: seconds_behind(member) >= EVIDENCE)
        if behind:
            yield Finding("slow_rank", behind, why, name, reader)

    def _misnamed_partition(self, scheduler: TaskScheduler) -> Finding | None:
        partition, name = scheduler.partition, scheduler.partition.name
        expected = partition.groups.running or is_fed(self._ledger, name)
        if expected or partition.schema.declared != Declaration():
            return None
        # One that differs only by a number is the next in a series.
        others = [other for other in self._unread if _stem(other) != _stem(name)]
        if not (close := get_close_matches(name, others, n=1, cutoff=0.75)):
            return None
        summary = f"{scheduler.task} reads {partition}, which has never had a row"
        return Finding("unknown_partition", summary, f"did you mean {close[0]!r}?", name)

    def _misnamed_field(self, scheduler: TaskScheduler) -> Finding | None:
        partition, task = scheduler.partition, scheduler.task
        name, reader, _ = task.key
        status = self._partitions[name]
        # A stage that is still to finish its first step may yet bring the field.
        others = _untried(status, reader).values()
        if any(other.leased for other in others):
            return None
        overdue = is_starved(status.tasks[reader]) and all(
            other.consumers and not status.fields.keys() >= set(other.fields) for other in others
        )
        for field in partition.unknown(task.config.fields):
            hint = explain.suggest_field(partition, task, field, strict=not overdue)
            if hint or overdue:
                summary = f"{task} reads {show_field(field)}, which no row has had"
                reason = hint or explain.describe_fields(partition)
                return Finding("unknown_field", summary, reason, name, reader, dotted(field))
        return None

    # Producers that wait

    def _blockage(self, name: str, known: Causes) -> list[Finding]:
        """Find why a partition's producers are blocked."""
        status, partition = self._partitions[name], self._ledger.partitions[name]
        long = is_long(status.blocked_share, status.window)
        bounded = bool(partition.admission_slots)
        paced = bounded and not (partition.admits_groups and status.blocked_puts)
        buffered = is_fed(self._ledger, name) and name not in self._short_of_room
        if buffered and not long:
            return []
        holder = name if paced or buffered else self._holder(name)
        if status.blocked_puts and (faults := list(self._unfreed_rows(holder, paced))):
            return faults
        # A feed is meant to be a buffer ahead.
        harmless = buffered and not any(map(is_starved, self._final_tasks(name).values()))
        if known[holder] or status.sealed or harmless:
            return []
        findings = (_straggler(each, self._now) for each in self._histories[holder].schedulers)
        if stragglers := list(filter(None, findings)):
            return stragglers
        if upstream := self._starvation(holder, fields_only=True):
            return [upstream]
        if status.blocked_puts and not self._busiest(holder):
            if not paced:
                room = f"{partition} is short of room, with a capacity of "
                text = self._feeds.describe(name) if buffered else room + show_size(status.capacity)
                return [Finding("full", _BLOCKED, text, name)]
            tasks = status.tasks.values()
            if not partition.groups.running and not any(task.leased for task in tasks):
                return [Finding("no_places", _BLOCKED, explain.describe_admission(partition), name)]
        slow = self._busiest(holder) or (self._slow_trainer(name) if paced else None)
        share = _share(status.blocked_share, status.window)
        blocked = f"the producers of {name!r} were blocked {share}"
        return [_slow_task(holder, slow, blocked)] if slow and long else []

    def _holder(self, name: str) -> str:
        """The partition whose rows most stand in the way of a put into this one."""
        own = self._partitions[name]
        if self._ledger.partitions[name].schema.declared.capacity and 2 * own.bytes > own.capacity:
            return name
        return self._largest

    def _unfreed_rows(self, name: str, paced: bool) -> Iterator[Finding]:
        """Find rows that nothing will free: no task is declared, or one has no consumer."""
        partition = self._ledger.partitions[name]
        if not paced and (reason := explain.describe_kept_rows(partition)):
            yield Finding("full", _BLOCKED, reason, name)
        for task in partition.schema.declared.tasks:
            status = self._partitions[name].tasks[task]
            if not status.consumers and status.pending + status.ready + status.leased:
                yield Finding("no_consumer", _BLOCKED, explain.describe_unread(task), name, task)

    def _busiest(self, name: str) -> str | None:
        """Of the tasks that hardly wait, the one with the most rows before it."""
        backlogs = {
            task: status.ready + status.leased
            for task, status in self._partitions[name].tasks.items()
            if status.consumers
            and status.waited_share < NOTABLE
            and (name, task) not in self._held_back
        }
        return max(backlogs, key=backlogs.__getitem__) if any(backlogs.values()) else None

    def _slow_trainer(self, name: str) -> str | None:
        """The trainer, if it is busy for over half of the time. Under admission both sides wait."""
        waits = {task: status.waited_share for task, status in self._final_tasks(name).items()}
        return min(waits, key=waits.__getitem__) if min(waits.values(), default=1) < 0.5 else None

    # Consumers that wait

    def _final_tasks(self, name: str) -> dict[str, TaskStatus]:
        """The running tasks that supply no other. A stage may wait, if those after it do not."""
        tasks = self._partitions[name].tasks
        running = (task for task, status in tasks.items() if status.consumers)
        return {task: tasks[task] for task in running if (name, task) not in self._suppliers}

    def _starvation(self, name: str, *, fields_only: bool = False) -> Finding | None:
        """Find the stage for which a partition's final tasks wait."""
        tasks = self._final_tasks(name)
        for task in sorted(tasks, key=lambda task: -tasks[task].waited_share):
            if is_starved(tasks[task]) and (finding := self._upstream(name, task, set())):
                blames_supply = finding.kind == "slow_producers" or finding.partition != name
                if not (fields_only and blames_supply):
                    return finding
        return None

    def _upstream(self, name: str, task: str, seen: set[tuple[str, str]]) -> Finding | None:
        """The stage to which this task's waits lead."""
        seen.add((name, task))
        partition = self._partitions[name]
        status = partition.tasks[task]
        cause, share = next(iter(status.waited_for.items()))
        reason = f"{task!r} waited {_share(share, status.window)} for {cause}"
        no_more_to_come = partition.sealed and (cause == NEW_ROWS or not status.pending)
        if cause == OTHER_CONSUMERS or no_more_to_come:
            return None
        if cause == NEW_ROWS:
            summary = f"the producers of partition {name!r} are the slow stage"
            fallback = Finding("slow_producers", summary, reason, name)
            suppliers = partition.sources
        else:
            known = self._ledger.partitions[name].schema.fields
            field = next((dotted(each) for each in known if show_field(each) == cause), None)
            summary = f"whatever writes {cause} is the slow stage"
            fallback = Finding("slow_field", summary, reason, name, field=field)
            suppliers = tuple((name, writer) for writer in self._writers(name, task, field))
        for source, supplier in suppliers:
            tasks = self._partitions[source].tasks if source in self._partitions else {}
            found = tasks.get(supplier)
            if found is None or (source, supplier) in seen:
                continue
            if not found.consumers:
                summary = f"task {supplier!r} has no consumer"
                fallback = Finding("no_consumer", summary, reason, source, supplier)
            elif is_starved(found):
                return self._upstream(source, supplier, seen)
            else:
                return _slow_task(source, supplier, reason)
        return fallback

    def _writers(self, name: str, reader: str, field: str | None) -> list[str]:
        """Who writes a field; or, before its first write, the only task that could."""
        partition = self._partitions[name]
        if field is not None:
            return list(filter(None, [partition.fields[field].writer]))
        candidates = list(_untried(partition, reader))
        return candidates if len(candidates) == 1 else []

    def _backlog(self, name: str) -> Finding | None:
        """Find a task before which rows pile up, though nobody waits yet."""
        partition = self._partitions[name]
        if partition.sealed or is_fed(self._ledger, name):
            return None
        if not self._histories[name].is_filling(self._now) or not (task := self._busiest(name)):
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
    """Find a slow rank by its step times.

    While producers are blocked it cannot fall behind, since its peers run out of rows.
    """
    task, members = scheduler.task, scheduler.members.values()
    if not task.config.lockstep or len(members) < 2:
        return None
    times = sorted((*_step_times(member, now), member.params.rank_id) for member in members)
    *peers, (works, waits, rank_id) = times
    others_work, others_wait, _ = peers[len(peers) // 2]
    if waits >= NOTABLE * works or min(others_wait, works / 2) < others_work:
        return None
    summary = f"{show_rank_id(rank_id, task.config)} of {task} is the slow rank"
    reason = f"it works {works:.3g} s on a step, and the others {others_work:.3g} s"
    return Finding("slow_rank", summary, reason, task.key[0], task.key[1])


def _step_times(member: Member, now: float) -> tuple[float, float]:
    """A member's seconds of work and of waiting per step, counting the step under way."""
    timer, parked = member.timer, member.asking
    since = parked.since if parked else timer.began
    if since is None or now - since < EVIDENCE:
        return timer.working, timer.waiting
    if parked:
        return timer.working, max(timer.waiting, now - since)
    return max(timer.working, now - since), timer.waiting


def _slow_task(partition: str, task: str, reason: str) -> Finding:
    return Finding("slow_task", f"task {task!r} is the slow stage", reason, partition, task)


def _share(share: float, window: float) -> str:
    return f"{share:.0%} of {show_window(window)}"


def _untried(partition: PartitionStatus, but: str) -> dict[str, TaskStatus]:
    """The other tasks that have yet to finish a step."""
    tasks = partition.tasks.items()
    return {name: task for name, task in tasks if name != but and not task.total.done}


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)


def gravest_first(causes: Causes) -> tuple[Finding, ...]:
    distinct = dict.fromkeys(finding for part in causes.values() for finding in part)
    return tuple(sorted(distinct, key=lambda finding: get_args(Kind).index(finding.kind)))
