"""Finds, from the times of their steps, the tasks that have stalled and the ranks that straggle.

A task has stalled if it has rows, and has begun no step for far longer than its consumers usually
take. Time in which the queue itself holds them back does not count, and nor does a dataset's stream
that its process has set aside for another.
"""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tqasync._controller.monitoring.history import PartitionHistory
from tqasync._controller.monitoring.thresholds import EVIDENCE, NOTABLE
from tqasync._controller.scheduling.membership import Member, show_rank_id
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.state.task import READY
from tqasync._formatting import abbreviate, show_count, show_duration
from tqasync._wire import show_process
from tqasync.status import Finding

_PACES = 5  # a stall lasts this many usual steps,
_PAUSES = 2  # and this many of the longest recent pause
_WARM_UP = 4  # steps, before which a consumer's pace says little,
_WARM_UP_PATIENCE = 3  # so that it is given this many times as long


class Stall(NamedTuple):
    finding: Finding
    seconds: float


@dataclass
class StallFinder:
    """Finds the stalled tasks of all partitions."""

    _histories: Mapping[str, PartitionHistory]
    _paced: Mapping[str, Collection[str]]
    """For each process, the partitions in which it waits for admission or for a version."""

    _latest: Mapping[str, tuple[str, Member]]
    """For each process, the consumer that began a step last, with its partition."""

    _datasets: Collection[str]
    """The partitions that are sealed or fed, so that no other stage waits for their tasks."""

    _patience: float
    _now: float

    def __post_init__(self) -> None:
        self._blocked = [history for history in self._histories.values() if history.blocked.share]
        self._held_back_until: dict[tuple[str, str], float] = {}  # by its own puts
        for history in self._histories.values():
            until = self._now if history.blocked.share else history.blocked.since
            for source in history.sources:
                self._held_back_until[source] = max(self._held_back_until.get(source, 0), until)

    def stalls(self) -> Iterator[tuple[tuple[str, str], Stall]]:
        """Each stall, with its partition and task."""
        for name, history in self._histories.items():
            epochs: dict[str, list[TaskScheduler]] = {}
            for scheduler in history.schedulers:
                if scheduler.members:
                    epochs.setdefault(scheduler.task.key[1], []).append(scheduler)
            for task, schedulers in epochs.items():
                if stall := self._stall(schedulers, history.attached[task][1]):
                    yield (name, task), stall

    def _stall(self, epochs: list[TaskScheduler], attached: float) -> Stall | None:
        members = [member for scheduler in epochs for member in scheduler.members.values()]
        began = max(attached if each.timer.began is None else each.timer.began for each in members)
        since = max(began, self._held_back_until.get(epochs[0].task.key[:2], 0))
        if self._now - since < self._patience:
            return None
        limit = self._limit(members, began)
        if self._now - since < limit:
            return None
        for scheduler in reversed(epochs):
            candidates = scheduler.members.values()
            if hung := [each for each in candidates if self._is_hung(scheduler, each, limit)]:
                return Stall(self._finding(scheduler, hung, began), self._now - since)
        return None

    def _limit(self, members: list[Member], since: float) -> float:
        """The seconds without a step that would be far more than usual for these consumers."""
        is_warm = any(member.timer.steps >= _WARM_UP for member in members)
        limits = [self._patience * (1 if is_warm else _WARM_UP_PATIENCE)]
        for member in members:
            timer = member.timer
            limits += _PACES * timer.working, _PAUSES * timer.longest_work.at(since)
            if _awaits_own_acks(member):  # it works on many steps at once, and while it asks
                limits += _WARM_UP_PATIENCE * self._patience, _PAUSES * timer.longest_wait.at(since)
        return max(limits)

    def _is_hung(self, scheduler: TaskScheduler, member: Member, limit: float) -> bool:
        """Whether a consumer has rows, and has long waited for nothing that the queue owes it."""
        task, answered = scheduler.task, member.timer.answered
        if member.ended or member in scheduler.idle:
            return False
        if member.asking and not _awaits_own_acks(member):
            return False
        if answered is not None and self._now - answered < limit:
            return False
        paced = self._paced.get(member.session.process)
        if paced and task.key[0] not in paced:  # it makes rollouts for another partition
            return False
        if task.key[0] in self._datasets and self._reads_elsewhere(member, task.key[0]):
            return False
        return bool(member.leases or member.queue) or task.count(READY) >= task.config.step_size

    def _reads_elsewhere(self, member: Member, partition: str) -> bool:
        """Whether a consumer's process has gone on to another partition, where it gets steps."""
        name, latest = self._latest.get(member.session.process, (partition, member))
        is_starved = latest.asking and self._now - latest.asking.since >= self._patience
        return name != partition and not is_starved

    def _finding(self, scheduler: TaskScheduler, hung: list[Member], began: float) -> Finding:
        task, members = scheduler.task, scheduler.members.values()
        timers = [member.timer for member in members]
        span = show_duration(self._now - began)
        if any(timer.steps for timer in timers):
            pace = max(timer.working for timer in timers)
            reasons = [f"it has begun no step for {span}, where a step took {pace:.3g} s"]
        elif any(timer.began is not None for timer in timers):
            reasons = [f"it has been at its first step for {span}"]
        else:
            reasons = [f"it has asked for no step in the {span} since it attached"]
        reasons.append(_describe_hung(scheduler, hung))
        if _awaits_own_acks(first := hung[0]):
            rows = show_count(first.record.unacked, "unacked row")
            reasons.append(f"it has {rows} and max_unacked={first.params.max_unacked}")
        processes = {member.session.process for member in hung}
        reasons += [
            f"its process may be waiting for {history.blocked.cause} in {history.partition}"
            for history in self._blocked
            if history.partition is not scheduler.partition
            and any(session.process in processes for session in history.producers)
        ][:1]
        summary = f"{task} has stalled in {scheduler.partition}"
        return Finding("stalled_task", summary, "; ".join(reasons), *task.key[:2])


def latest_consumers(histories: Mapping[str, PartitionHistory]) -> dict[str, tuple[str, Member]]:
    """For each process, the consumer that began a step last, with its partition."""
    begun = [
        (name, member)
        for name, history in histories.items()
        for scheduler in history.schedulers
        for member in scheduler.members.values()
        if member.timer.began is not None
    ]
    begun.sort(key=lambda pair: pair[1].timer.began or 0)
    return {member.session.process: (name, member) for name, member in begun}


def is_pausing(scheduler: TaskScheduler, now: float) -> bool:
    """Whether all of a task's consumers are overdue, if not yet for long enough to be a stall."""

    def is_overdue(member: Member) -> bool:
        timer = member.timer
        if member.asking or timer.began is None:
            return False
        usual = max(_PACES * timer.working, _PAUSES * timer.longest_work.at(timer.began))
        return now - timer.began >= max(usual, EVIDENCE)

    return bool(scheduler.members) and all(map(is_overdue, scheduler.members.values()))


def _awaits_own_acks(member: Member) -> bool:
    return bool(member.asking and member.params.max_unacked and member.record.unacked)


def _describe_hung(scheduler: TaskScheduler, hung: list[Member]) -> str:
    """Say which consumers hang. Of ranks, those furthest behind may keep the others waiting."""
    config, members = scheduler.task.config, scheduler.members.values()
    if not config.ranked or len(members) == 1:
        processes = dict.fromkeys(show_process(member.session.process) for member in hung)
        return f"it runs in process {abbreviate(processes, len(processes), limit=4)}"
    step = min(map(_step_of, hung))
    where = f"at step {step}" if step >= 0 else "yet to begin a step"
    last = sorted(
        (each for each in hung if _step_of(each) == step), key=lambda each: each.params.rank_id
    )
    if len(last) == len(members):
        return f"all {len(last)} ranks are {where}" + ", as when a collective hangs" * (step >= 0)
    ranks = (f"{show_rank_id(each.params.rank_id, config)} on {each.host!r}" for each in last)
    others = "are further on" if len(hung) == len(members) else "are further on or wait for a step"
    verb = "are" if last[1:] else "is"
    return f"{abbreviate(ranks, len(last), limit=4)} {verb} {where}, and the others {others}"


def _step_of(member: Member) -> int:
    return -1 if member.step is None else member.step


def describe_member(scheduler: TaskScheduler, member: Member) -> str:
    config = scheduler.task.config
    who = show_rank_id(member.params.rank_id, config) if config.ranked else "a consumer"
    return f"{who} of {scheduler.task}"


def straggler(scheduler: TaskScheduler, now: float) -> Finding | None:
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
    summary = (
        f"{show_rank_id(rank_id, task.config)} of {task} is the slow rank in {scheduler.partition}"
    )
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
