"""Finds what holds the queue up: a fault, or its slowest stage.

Faults come first, and then whatever blocks the producers. Otherwise it follows the waits upstream,
from the end of the pipeline. A task that waits for a field or a tag points to the task that writes
it, and one that waits for rows to its own drops, or else to the task or the producers that put
them. The slow stage is the first that does not wait itself.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias, get_args

from tqasync._controller.feed_interface import Feeds, is_fed
from tqasync._controller.monitoring.faults import (
    FaultFinder,
    describe_absence,
    lacks_consumer,
    untried,
)
from tqasync._controller.monitoring.held_rows import (
    describe_similar_name,
    describe_unacked,
    describe_unusable,
)
from tqasync._controller.monitoring.history import WINDOW, PartitionHistory
from tqasync._controller.monitoring.stalls import Stall, is_pausing, straggler
from tqasync._controller.monitoring.thresholds import EVIDENCE, NOTABLE, is_long, is_starved
from tqasync._controller.monitoring.waits import (
    ADMISSION,
    BOOKKEEPING,
    NEW_ROWS,
    OTHER_CONSUMERS,
    RATE_LIMIT,
    show_tag,
)
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state import Ledger
from tqasync._controller.state.task import SETTLED
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._formatting import show_count, show_window
from tqasync._schema import dotted, show_field
from tqasync._sizes import show_size
from tqasync.status import Finding, PartitionStatus, TaskStatus
from tqasync.status._snapshot import Kind

Causes: TypeAlias = dict[str, list[Finding]]
"""For each partition, what holds it up. That may lie in another."""

_OF_PRODUCERS = ("slow_producers", "silent_host")
_HARMLESS_DROPS = ("evicted", "tail")  # of rows that could not have made another step


class Diagnosis(NamedTuple):
    findings: tuple[Finding, ...]  # the gravest first
    causes: Causes


@dataclass
class BottleneckFinder:
    """Diagnoses all partitions from one reading of their status."""

    _partitions: Mapping[str, PartitionStatus]
    _histories: Mapping[str, PartitionHistory]
    _ledger: Ledger
    _feeds: Feeds
    _limiter: CapacityLimiter
    _faults: FaultFinder
    _stalls: Mapping[tuple[str, str], Stall]
    _now: float

    def __post_init__(self) -> None:
        partitions = self._partitions
        self._largest = max(
            partitions,
            key=lambda name: partitions[name].bytes - partitions[name].dropped_bytes,
            default="",
        )
        blocked = (status for status in partitions.values() if status.blocked_share >= NOTABLE)
        self._held_back = {key for status in blocked for key in status.sources}
        self._suppliers = {key for name in partitions for key in self._suppliers_of(name)}

    def diagnose(self) -> Diagnosis:
        causes = self._causes()
        findings = dict.fromkeys(finding for part in causes.values() for finding in part)
        named = {(each.partition, each.task) for each in findings if each.kind == "no_consumer"}
        for name in self._partitions:  # these hold up no other task yet, so they explain no wait
            unattended = self._faults.unattended(self._histories[name])
            findings |= {each: None for each in unattended if (name, each.task) not in named}
        # Of stalls that follow from one another, the cause is the oldest.
        stalled_for = dict(self._stalls.values())
        kinds = get_args(Kind)
        order = sorted(
            findings, key=lambda each: (kinds.index(each.kind), -stalled_for.get(each, 0))
        )
        return Diagnosis(tuple(order), causes)

    def _causes(self) -> Causes:
        histories = self._histories
        found = {name: list(self._faults.faults(histories[name])) for name in self._partitions}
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
        """The tasks on whose output a task of this partition depends, if it runs or has rows."""
        partition, history = self._partitions[name], self._histories[name]
        for reader, task in partition.tasks.items():
            if not (task.consumers or lacks_consumer(task)):
                continue
            yield from partition.sources
            if reader in history.attached:
                fields = filter(None, map(partition.fields.get, task.fields))
                writers = [field.writer for field in fields]
                writers += map(history.tag_writers.get, self._tags_of(name, reader))
            else:  # it has never come, and may read anything
                writers = [*history.writers.values(), *history.tag_writers.values()]
            yield from ((name, writer) for writer in writers if writer)

    def _tags_of(self, name: str, task: str) -> Iterator[str]:
        """The tags that a task needs."""
        for scheduler in self._histories[name].schedulers:
            if scheduler.task.key[1] == task:
                yield from scheduler.task.tags

    # Producers that wait

    def _blockage(self, name: str, known: Causes) -> list[Finding]:
        """Find why a partition's producers are blocked."""
        status, partition = self._partitions[name], self._ledger.partitions[name]
        long = is_long(status.blocked_share, status.window)
        if task := partition.held_back_by:
            return [] if known[name] else [_slow_task(name, task[1], partition.rate_limits[task])]
        bounded = bool(partition.admission_slots)
        lacks_room = partition.admits_groups or name in self._limiter.waiting
        paced = bounded and not (lacks_room and status.blocked_puts)
        buffered = is_fed(self._ledger, name) and name not in self._limiter.waiting
        if buffered and not long:
            return []
        holder = name if paced or buffered else self._holder(name)
        if status.blocked_puts and (faults := list(self._unfreed_rows(holder, paced))):
            return faults
        # A feed is meant to be a buffer ahead.
        harmless = buffered and not any(map(is_starved, self._final_tasks(name).values()))
        if known[holder] or status.sealed or harmless:
            return []
        findings = (straggler(each, self._now) for each in self._histories[holder].schedulers)
        if stragglers := list(filter(None, findings)):
            return stragglers
        if upstream := self._starvation(holder, fields_only=True):
            return [upstream]
        if status.blocked_puts and not self._busiest(holder):
            if not paced:
                room = f"{partition} is short of room, with a capacity of "
                text = self._feeds.describe(name) if buffered else room + show_size(status.capacity)
                text = self._limiter.explain_earmark(partition) or text
                text = self._limiter.explain_bookkeeping(partition) or text
                unacked = filter(None, map(describe_unacked, self._histories[holder].schedulers))
                return [_blocked("full", name, "; ".join([*unacked, text]))]
            tasks = status.tasks.values()
            if not partition.groups.running and not any(task.leased for task in tasks):
                return [_blocked("no_places", name, explain.describe_admission(partition))]
        slow = self._busiest(holder) or (self._slow_trainer(name) if paced else None)
        return [_slow_task(holder, slow, _blocked_waits(name, status))] if slow and long else []

    def _holder(self, name: str) -> str:
        """The partition whose rows most stand in the way of a put into this one."""
        own, partitions = self._partitions[name], self._ledger.partitions
        if name in self._limiter.short_of_bookkeeping:
            return max(partitions, key=lambda other: partitions[other].bookkeeping.held)
        if (
            partitions[name].schema.declared.capacity
            and 2 * (own.bytes - own.dropped_bytes) > own.capacity
        ):
            return name
        return self._largest

    def _unfreed_rows(self, name: str, paced: bool) -> Iterator[Finding]:
        """Find rows that nothing will free: no task is declared, or one has no consumer."""
        partition = self._ledger.partitions[name]
        if not paced and (reason := explain.describe_kept_rows(partition)):
            yield _blocked("full", name, reason)
        for task in partition.schema.declared.tasks:
            if lacks_consumer(self._partitions[name].tasks[task]):
                reason = explain.describe_unread(task)
                if departure := self._histories[name].departure(task):
                    reason += f"; its last, {departure.describe(self._now)}"
                yield _blocked("no_consumer", name, reason, task)
        for scheduler in (
            self._histories[name].schedulers if partition.schema.declared.tasks else ()
        ):
            buffer = scheduler.replay_buffer
            is_cause = buffer.keeps_rows and not scheduler.task.count(SETTLED)
            if is_cause and scheduler.members and not paced:
                yield _blocked("full", name, "; ".join(buffer.describe()), scheduler.task.key[1])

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
            if self._is_waiting(name, task) and (finding := self._upstream(name, task, set())):
                blames_supply = finding.kind in _OF_PRODUCERS or finding.partition != name
                if not (fields_only and blames_supply):
                    return finding
        return None

    def _is_waiting(self, name: str, task: str) -> bool:
        """Whether a task's waits hold it up. Those that came before a long pause do not."""
        epochs = (each for each in self._histories[name].schedulers if each.task.key[1] == task)
        is_paused = any(is_pausing(scheduler, self._now) for scheduler in epochs)
        return is_starved(self._partitions[name].tasks[task]) and not is_paused

    def _upstream(self, name: str, task: str, seen: set[tuple[str, str]]) -> Finding | None:
        """The stage to which this task's waits lead."""
        seen.add((name, task))
        partition = self._partitions[name]
        status = partition.tasks[task]
        cause = next(iter(status.waited_for))
        reason = _waits(repr(task), status.waited_for, status.window)
        no_more_to_come = partition.sealed and (cause == NEW_ROWS or not status.pending)
        if cause == OTHER_CONSUMERS or no_more_to_come:
            return None
        scheduler, similar = self._scheduler_of(name, task), None
        if cause == NEW_ROWS:
            if dropping := self._dropping(name, task, reason):
                return dropping
            if scheduler:
                reason = "; ".join([reason, *describe_unusable(scheduler)])
            fallback, suppliers = self._producers(name, reason), partition.sources
        else:
            known = self._ledger.partitions[name].schema.fields
            field = next((dotted(each) for each in known if show_field(each) == cause), None)
            summary = f"whatever writes {cause} is the slow stage in partition {name!r}"
            similar = describe_similar_name(scheduler, cause) if scheduler else None
            details = f"{reason}; {similar}" if similar else reason
            fallback = Finding("slow_field", summary, details, name, field=field)
            suppliers = tuple((name, writer) for writer in self._writers(name, task, cause, field))
        for source, supplier in suppliers:
            tasks = self._partitions[source].tasks if source in self._partitions else {}
            found = tasks.get(supplier)
            if found is None or (source, supplier) in seen:
                continue
            if not found.consumers:
                summary = f"task {supplier!r} has no consumer in partition {source!r}"
                absence = describe_absence(self._histories[source], supplier, self._now)
                fallback = Finding("no_consumer", summary, f"{reason}; {absence}", source, supplier)
            elif self._is_waiting(source, supplier):
                # An idle writer may have passed these rows already, and used another name.
                return fallback if similar else self._upstream(source, supplier, seen)
            else:
                return _slow_task(source, supplier, reason)
        return fallback

    def _scheduler_of(self, name: str, task: str) -> TaskScheduler | None:
        """The scheduler of an epoch of this task that has consumers."""
        schedulers = (each for each in self._histories[name].schedulers if each.members)
        return next((each for each in schedulers if each.task.key[1] == task), None)

    def _dropping(self, name: str, task: str, waits: str) -> Finding | None:
        """Find a starved task that drops most of its rows, or enough to have filled its waits."""
        history = self._histories[name]
        dropped, done = history.recent_drops(task, self._now)
        for harmless in _HARMLESS_DROPS:
            del dropped[harmless]
        share = self._partitions[name].tasks[task].waited_for[NEW_ROWS]
        if not dropped or dropped.total() < min(share, 0.5) * (dropped.total() + done):
            return None
        [(why, rows)] = dropped.most_common(1)
        how = {"uniform": "by `drop_uniform`", "stale": "by `max_staleness`"}.get(
            why, f"as {why!r}"
        )
        reason = (
            f"{rows:,} of its last {show_count(dropped.total() + done, 'row')} were dropped {how}"
        )
        summary = f"task {task!r} is starved by dropped rows in {history.partition}"
        return Finding("dropped_rows", summary, f"{reason}; {waits}", name, task)

    def _producers(self, name: str, waits: str) -> Finding:
        """Blame a partition's producers, and say if one was lost lately or the last has gone."""
        history, now = self._histories[name], self._now
        summary = f"the producers of {history.partition} are the slow stage"
        departure = history.producer_departure
        if departure and not history.producers and not is_fed(self._ledger, name):
            reason = f"{waits}; its last producer, {departure.describe(now)}"
            if departure.silent:
                summary = f"{history.partition} has lost its producers to a silent host"
                return Finding("silent_host", summary, reason, name)
            return Finding("slow_producers", summary, f"{reason}, and it is not sealed", name)
        if departure and departure.lost and now - departure.time < WINDOW:
            waits += f"; a producer, {departure.describe(now)}"
        return Finding("slow_producers", summary, waits, name)

    def _writers(self, name: str, reader: str, cause: str, field: str | None) -> list[str]:
        """Who writes a field or a tag; or, before its first write, the only task that could."""
        partition = self._partitions[name]
        if field is not None:
            return list(filter(None, [partition.fields[field].writer]))
        for tag, writer in self._histories[name].tag_writers.items():
            if show_tag(tag) == cause:
                return [writer]
        candidates = list(untried(partition, reader))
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


def _slow_task(partition: str, task: str, reason: str) -> Finding:
    summary = f"task {task!r} is the slow stage in partition {partition!r}"
    return Finding("slow_task", summary, reason, partition, task)


def _blocked(kind: Kind, partition: str, reason: str, task: str | None = None) -> Finding:
    summary = f"producers are blocked in partition {partition!r}"
    return Finding(kind, summary, reason, partition, task)


def _blocked_waits(name: str, status: PartitionStatus) -> str:
    """Say for how long a partition's producers waited, and for what unless it was plain room."""
    who = f"the producers of {name!r}"
    if not status.blocked_for.keys().isdisjoint([ADMISSION, BOOKKEEPING, RATE_LIMIT]):
        return _waits(who, status.blocked_for, status.window)
    return f"{who} were blocked {_share(status.blocked_share, status.window)}"


def _share(share: float, window: float) -> str:
    return f"{share:.0%} of {show_window(window)}"


def _waits(who: str, shares: Mapping[str, float], window: float) -> str:
    """Say for how long a stage waited for each of its two main causes."""
    (cause, share), *others = shares.items()
    text = f"{who} waited {_share(share, window)} for {cause}"
    return text + "".join(
        f", and {part:.0%} for {what}" for what, part in others[:1] if part >= 0.05
    )
