"""Finds what will not pass by itself: a failure, a name that matches nothing, a missing rank."""

import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from tqasync._controller.monitoring.history import PartitionHistory
from tqasync._controller.monitoring.waits import EVIDENCE, starves
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.members import Cohort, Member
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.ledger import Ledger
from tqasync._schema import Declaration, dotted, show_field
from tqasync._wire import RankId
from tqasync.status import Finding, PartitionStatus, TaskStatus

_CANDIDATES = 16  # partitions among which to look for the one that was meant


class ConfigChecks:
    def __init__(
        self, partitions: Mapping[str, PartitionStatus], ledger: Ledger, now: float
    ) -> None:
        self._partitions = partitions
        self._ledger = ledger
        self._now = now
        self._unread = [
            name
            for name, it in partitions.items()
            if it.put and not any(task.fields for task in it.tasks.values())
        ][-_CANDIDATES:]

    def of(self, watch: PartitionHistory) -> Iterator[Finding]:
        partition, name = watch.partition, watch.partition.name
        if partition.error is not None:
            gist = partition.error.partition("\n\n")[0]  # a traceback may follow
            yield Finding("failed", f"a producer of {partition} failed", gist, name)
        for scheduler in watch.schedulers:
            check = self._misnamed_field if partition.fill.put else self._misnamed_partition
            if scheduler.idle and (misnamed := check(scheduler)):
                yield misnamed
            if scheduler.membership.members and scheduler.task.config.ranked:
                yield from self._ranks(scheduler, watch.attached[scheduler.task.key[1]][1])

    def _ranks(self, scheduler: TaskScheduler, unchanged_since: float) -> Iterator[Finding]:
        """The ranks of a healthy job come, step and leave a little apart."""
        task, membership = scheduler.task, scheduler.membership
        name, reader, _ = task.key
        shard = self._ledger.feeding.passes.get(name)

        def is_missed(cohort: Cohort, rank_id: RankId) -> bool:
            steps = task.cohorts.get(cohort.name, {}).values()
            owes = any(step.number is not None and rank_id not in step.acked for step in steps)
            return owes and not (shard and rank_id in shard.left)

        def seconds_behind(member: Member) -> float:
            pace = member.pace
            began = unchanged_since if pace.began is None else pace.began
            return max(member.lag * (pace.working + pace.waiting), self._now - began)

        why = f"{task} keeps a step's rows until every rank has acked them"
        settled = self._now - unchanged_since >= EVIDENCE
        if settled and (absent := explain.of_absent(membership, is_missed)):
            yield Finding("absent_rank", "; ".join(absent), why, name, reader)
        if behind := explain.of_lag(membership, lambda it: seconds_behind(it) >= EVIDENCE):
            yield Finding("slow_rank", behind, why, name, reader)

    def _misnamed_partition(self, scheduler: TaskScheduler) -> Finding | None:
        partition, name = scheduler.partition, scheduler.partition.name
        expected = partition.groups.running or name in self._ledger.feeding.feeds
        if expected or partition.schema.declared != Declaration():
            return None
        # One that differs only by a number is the next in a series.
        others = [it for it in self._unread if _stem(it) != _stem(name)]
        if not (close := get_close_matches(name, others, n=1, cutoff=0.75)):
            return None
        summary = f"{scheduler.task} reads {partition}, which has never had a row"
        return Finding("unknown_partition", summary, f"did you mean {close[0]!r}?", name)

    def _misnamed_field(self, scheduler: TaskScheduler) -> Finding | None:
        partition, task = scheduler.partition, scheduler.task
        name, reader, _ = task.key
        status = self._partitions[name]
        # A stage that is still to finish its first step may yet bring the field.
        others = untried(status, reader).values()
        if any(it.leased for it in others):
            return None
        overdue = starves(status.tasks[reader]) and all(
            it.consumers and not status.fields.keys() >= set(it.fields) for it in others
        )
        for field in partition.unknown(task.config.fields):
            hint = explain.of_misspelling(partition, task, field, slip=not overdue)
            if hint or overdue:
                summary = f"{task} reads {show_field(field)}, which no row has had"
                reason = hint or explain.of_fields(partition)
                return Finding("unknown_field", summary, reason, name, reader, dotted(field))
        return None


def untried(partition: PartitionStatus, but: str) -> dict[str, TaskStatus]:
    """The other tasks that have yet to finish a step."""
    return {name: it for name, it in partition.tasks.items() if name != but and not it.total.done}


def _stem(name: str) -> str:
    return re.sub(r"\d+", "", name)
