"""Finds what will not pass by itself: a failure, a wrong name, or a stage that is gone or hung."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import NamedTuple

from tqasync._controller.feed_interface import feeds_of, is_fed, pass_of
from tqasync._controller.monitoring.history import PartitionHistory
from tqasync._controller.monitoring.stalls import Stall, describe_member, straggler
from tqasync._controller.monitoring.thresholds import EVIDENCE, is_starved
from tqasync._controller.monitoring.waits import oldest_waiting, show_tag
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.membership import Cohort, Member
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger
from tqasync._controller.state.task import WAITING
from tqasync._formatting import abbreviate, show_count, show_duration
from tqasync._schema import Declaration, dotted, show_field
from tqasync._sizes import show_size
from tqasync._wire import RankId, show_process
from tqasync.status import Finding, PartitionStatus, TaskStatus

_CANDIDATES = 16  # partitions among which to look for the one that was meant
_RECONNECTING = 5.0  # seconds, within which a client is back, or known to have exited


class SilentUnit(NamedTuple):
    id: str
    host: str
    nbytes: int
    seconds: float


@dataclass
class FaultFinder:
    """Finds the faults of each partition, from one reading of their status."""

    _partitions: Mapping[str, PartitionStatus]
    _ledger: Ledger
    _sessions: Mapping[str, Session]
    _silent_units: Sequence[SilentUnit]
    _stalls: Mapping[tuple[str, str], Stall]
    _consuming: Collection[str]  # the processes that have a consumer at work
    _patience: float
    _now: float

    def __post_init__(self) -> None:
        self._unread = [
            name
            for name, status in self._partitions.items()
            if status.put and not any(task.fields for task in status.tasks.values())
        ][-_CANDIDATES:]
        self._unreachable = {
            session: seconds
            for session in self._sessions.values()
            if (seconds := self._seconds_unreachable(session))
        }

    def faults(self, history: PartitionHistory) -> Iterator[Finding]:
        """Find the faults that explain a partition's waits."""
        partition, name = history.partition, history.partition.name
        if partition.error is not None:
            gist = partition.error.partition("\n\n")[0]  # a traceback may follow
            yield Finding("failed", f"a producer of {partition} failed", gist, name)
        if self._unreachable:
            yield from self._unreachable_clients(history)
        if self._silent_units:
            yield from self._unreachable_units(history)
        yield from self._abandoned_feeds(history)
        for scheduler in history.schedulers:
            if scheduler.idle and (misnamed := self._misnamed(scheduler, history)):
                yield misnamed
            if scheduler.members and self._unreachable.keys().isdisjoint(_sessions_of(scheduler)):
                yield from self._consumers(scheduler, history)

    # Clients that cannot be reached

    def _seconds_unreachable(self, session: Session) -> float:
        if session.silent_since is not None:
            return self._now - session.silent_since
        seconds = self._now - session.disconnected_since if session.expiry else 0.0
        return seconds if seconds >= _RECONNECTING else 0.0

    def _unreachable_clients(self, history: PartitionHistory) -> Iterator[Finding]:
        """Find the clients whose host is silent, or else those that have lost their connection."""
        partition, unreachable = history.partition, self._unreachable
        roles: list[tuple[Session, str, str | None]] = [
            (member.session, describe_member(scheduler, member), scheduler.task.key[1])
            for scheduler in history.schedulers
            for member in scheduler.members.values()
            if member.session in unreachable
        ]
        feeds = feeds_of(self._ledger, partition.name)
        owners = (self._sessions.get(feed.owner) for feed in feeds if feed.state == "running")
        roles += [(owner, "its feed", None) for owner in owners if owner in unreachable and owner]
        if not partition.sealed:
            producers = (session for session in history.producers if session in unreachable)
            roles += [(session, "a producer", None) for session in producers]
        silent = [role for role in roles if role[0].silent_since is not None]
        if not (roles := silent or roles):
            return
        sessions = [session for session, _, _ in roles]
        span = show_duration(min(map(unreachable.__getitem__, sessions)))
        what = _list([text for _, text, _ in roles])
        if silent:
            hosts = list(dict.fromkeys(repr(session.host) for session in sessions))
            noun, verb = ("hosts", "are") if hosts[1:] else ("host", "is")
            summary = f"{noun} {_list(hosts)} of {partition} {verb} silent"
            reason = f"no packet has come for {span} from {what}"
        else:
            processes = [f"process {show_process(session.process)}" for session in sessions]
            summary = f"{partition} has lost the connection to {_list(processes)}"
            reason = f"nothing has been heard for {span} from {what}"
        yield Finding("silent_host", summary, reason, partition.name, roles[0][2])

    def _unreachable_units(self, history: PartitionHistory) -> Iterator[Finding]:
        """Find the silent units from which a partition's consumers may have to read."""
        partition = history.partition
        units = [unit for unit in self._silent_units if unit.seconds >= _RECONNECTING]
        if units and partition.table.rows and any(each.members for each in history.schedulers):
            hosts = _list([repr(unit.host) for unit in units])
            span = show_duration(min(unit.seconds for unit in units))
            reason = (
                f"no packet has come for {span} from unit {_list([unit.id for unit in units])}, "
                f"with {show_size(sum(unit.nbytes for unit in units))} of the queue's rows"
            )
            summary = f"storage on {hosts} is silent, and may hold rows of {partition}"
            yield Finding("silent_host", summary, reason, partition.name)

    def _abandoned_feeds(self, history: PartitionHistory) -> Iterator[Finding]:
        """Find a feed that stopped before its end. A healthy job's ranks leave a little apart."""
        partition = history.partition
        if partition.sealed or self._now - history.feed_left_at < EVIDENCE:
            return
        for feed in feeds_of(self._ledger, partition.name):
            if feed.state == "left" or (feed.state == "running" and not feed.owner):
                reason = feed.reason or (
                    f"it has no owner, and goes on at batch {feed.next} once `feed` is called again"
                )
                summary = f"the feed of {partition} was abandoned"
                yield Finding("abandoned_feed", summary, reason, partition.name)
                return

    # Consumers that are missing or hung

    def _consumers(self, scheduler: TaskScheduler, history: PartitionHistory) -> Iterator[Finding]:
        """Find absent and slow ranks, and a stall. One that its peers await is called slow."""
        name, reader, _ = scheduler.task.key
        stall, found = self._stalls.get((name, reader)), []
        if scheduler.task.config.ranked:
            found = list(self._ranks(scheduler, history.attached[reader][1]))
        if stall is None:
            yield from found
            return
        absent = [finding for finding in found if finding.kind == "absent_rank"]
        if scheduler.idle:
            yield from found or [straggler(scheduler, self._now) or stall.finding]
        else:
            yield from absent or [stall.finding]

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
            yield Finding("absent_rank", f"{absent} in {scheduler.partition}", why, name, reader)
        behind = explain.describe_lag(membership, lambda member: seconds_behind(member) >= EVIDENCE)
        if behind:
            yield Finding("slow_rank", f"{behind} in {scheduler.partition}", why, name, reader)

    def unattended(self, history: PartitionHistory) -> Iterator[Finding]:
        """Find the tasks that have had rows and no consumer for longer than is usual for them."""
        partition, name = history.partition, history.partition.name
        status = self._partitions[name]
        if status.age < self._patience or partition.error or pass_of(self._ledger, name):
            return
        for task, stats in status.tasks.items():
            departure = history.departure(task)
            if not lacks_consumer(stats) or (status.sealed and departure and departure.finished):
                continue
            is_dataset = status.sealed or is_fed(self._ledger, name)
            went_on = departure and not departure.lost and departure.process in self._consuming
            if is_dataset and went_on:  # as after an evaluation on a few batches
                continue
            _, since = history.attached.get(task, (0, self._now - status.age))
            usual = history.absences[task].at(since) if task in history.absences else 0.0
            if self._now - since < max(self._patience, 2 * usual):
                continue
            if task in partition.schema.declared.tasks or _is_missed(history, task):
                rows = show_count(stats.pending + stats.ready + stats.leased, "row")
                absence = describe_absence(history, task, self._now)
                summary = f"task {task!r} has no consumer in {partition}"
                yield Finding("no_consumer", summary, f"it has {rows}, and {absence}", name, task)

    # Names that match nothing

    def _misnamed(self, scheduler: TaskScheduler, history: PartitionHistory) -> Finding | None:
        partition, reader = scheduler.partition, scheduler.task.key[1]
        if not partition.coverage.put:
            return self._misnamed_partition(scheduler)
        status = self._partitions[partition.name]
        # A stage that is still to finish its first step may yet bring the field or the tag.
        others = untried(status, reader).values()
        if any(other.leased for other in others):
            return None
        overdue = is_starved(status.tasks[reader]) and all(
            other.consumers and not status.fields.keys() >= set(other.fields) for other in others
        )
        if finding := _misnamed_field(scheduler, overdue=overdue):
            return finding
        is_untagged = scheduler.task.tags and not status.tasks[reader].total.done
        return _misnamed_tag(scheduler, history, overdue=overdue) if is_untagged else None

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


def _misnamed_field(scheduler: TaskScheduler, *, overdue: bool) -> Finding | None:
    partition, task = scheduler.partition, scheduler.task
    for field in partition.unknown(task.config.fields):
        hint = explain.suggest_field(partition, task, field, strict=not overdue)
        if overdue and any(field in tags for _, tags in oldest_waiting(task)):
            hint = "its rows have a tag of that name, which is read from `meta.tags`"
        if hint or overdue:
            summary = f"{task} reads {show_field(field)}, which no row has had in {partition}"
            reason = hint or explain.describe_fields(partition)
            return Finding("unknown_field", summary, reason, *task.key[:2], dotted(field))
    return None


def _misnamed_tag(
    scheduler: TaskScheduler, history: PartitionHistory, *, overdue: bool
) -> Finding | None:
    partition, task = scheduler.partition, scheduler.task
    rows = [tags for _, tags in oldest_waiting(task)]
    if not rows or task.count(WAITING) < task.table.rows:
        return None
    seen = dict.fromkeys([*history.tag_writers, *(name for tags in rows for name in tags)])
    others = [name for name in seen if name not in task.tags]
    for tag in (name for name in task.tags if name not in seen):
        if close := explain.closest(tag, others, strict=not overdue):
            reason = f"did you mean {close!r}?"
        elif tag == task.config.balance_tag and (
            field := explain.closest(tag, list(task.config.fields), strict=not overdue)
        ):
            reason = f"did you mean balance={show_field(field)}?"
        elif not overdue or partition.unknown(task.config.fields):  # whose writer may add the tag
            continue
        elif tag in partition.schema.fields:
            reason = "they have a field of that name: write it in `tags` as well"
        else:
            reason = f"their tags so far are {abbreviate(map(repr, seen), len(seen)) or 'none'}"
        summary = f"{task} needs {show_tag(tag)}, which the rows of {partition} lack"
        return Finding("unknown_tag", summary, reason, *task.key[:2])
    return None


def lacks_consumer(task: TaskStatus) -> bool:
    """Whether a task has rows to take, and nobody to take them."""
    return not task.consumers and task.pending + task.ready + task.leased > 0


def describe_absence(history: PartitionHistory, task: str, now: float) -> str:
    """Say what became of a task's consumers."""
    if departure := history.departure(task):
        return f"its last consumer, {departure.describe(now)}"
    if task in history.attached:
        return f"none has been attached for {show_duration(now - history.attached[task][1])}"
    return "none has ever attached"


def _is_missed(history: PartitionHistory, task: str) -> bool:
    """Whether an undeclared task was lost, or was the last to stop early and so no mere look."""
    departure = history.departure(task)
    if departure is None or departure.lost:
        return departure is not None
    others = (each for other, each in history.attached.items() if other != task)
    is_last = all(not consumers and since <= departure.time for consumers, since in others)
    return is_last and not departure.finished


def untried(partition: PartitionStatus, but: str) -> dict[str, TaskStatus]:
    """The other tasks that have yet to finish a step."""
    tasks = partition.tasks.items()
    return {name: task for name, task in tasks if name != but and not task.total.done}


def _sessions_of(scheduler: TaskScheduler) -> Iterator[Session]:
    return (member.session for member in scheduler.members.values())


def _list(items: Sequence[str]) -> str:
    distinct = dict.fromkeys(items)
    return abbreviate(distinct, len(distinct), limit=4)


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)
