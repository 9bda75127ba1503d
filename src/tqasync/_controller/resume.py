"""Serves `state_dict` and `load_state_dict`: reports tasks' positions, and moves tasks to them.

A load takes its task to the saved position, by one of the ways below, and the task's later
epochs back to their start. No lockstep step finishes without every rank. A rank that loads late
thus finds the task where the first one put it, and a task that has moved on shows that the job has
been restarted since.

1. If its finished steps, with some of those that follow, add up to the watermark, then those are
   finished too. That needs nothing of the sampler.
2. Otherwise, if its sampler `SupportsRewind`, it starts again, and skips the rows that the
   watermark covers. That is refused if they cannot be the rows that the watermark counts.
3. If rows are missing for that, an ordered feed may put them again.
"""

from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.feed_interface import changed_recipe, feed_conflict, feed_recipe
from tqasync._controller.feeds.lifecycle import FeedSeeker
from tqasync._controller.scheduling.membership import Cohort, ResumeVotes, show_rank_id
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.sampler_host import CheckedSampler, TaskFault
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Session
from tqasync._controller.state import Ledger, MemberRecord, Step, Task
from tqasync._controller.state.task import SETTLED
from tqasync.errors import ConfigError, LeaseLost
from tqasync.protocols import PlaceOrder

_STEP_PARAMS = attrgetter("step_size", "sampler", "sampler_options")


class LoadedState(NamedTuple):
    """The saved position of one task, and the rank that loads it."""

    task: wire.TaskKey
    config: wire.TaskConfig
    mark: wire.Watermark
    rank_id: wire.RankId | None = None
    """None for a feed's state, which speaks for every consumer."""

    @property
    def cohort(self) -> str:
        return Cohort.name_for("", self.config, self.rank_id) if self.rank_id else ""


class SeekPlan(NamedTuple):
    """The way by which one epoch of a task is to reach a watermark."""

    scheduler: TaskScheduler
    mark: wire.Watermark
    way: Literal["finish", "start again", "feed again"]
    steps: tuple[int, ...] = ()  # to finish


class SeekPlanner(NamedTuple):
    """Plans the moves of one load, and changes nothing."""

    ledger: Ledger
    feed_seeker: FeedSeeker
    state: LoadedState
    sampler: CheckedSampler
    order: PlaceOrder | None

    def plan(self, scheduler: TaskScheduler, mark: wire.Watermark) -> SeekPlan:
        """The first way above that reaches `mark`. Raises `ConfigError` if none does."""
        partition, task, state = scheduler.partition, scheduler.task, self.state
        conflict = feed_conflict(self.ledger, partition, mark)
        restarts = not conflict and changed_recipe(self.ledger, partition, mark)
        if conflict:
            why = conflict
        elif not restarts and (steps := _steps_up_to(task, state.cohort, mark)) is not None:
            return SeekPlan(scheduler, mark, "finish", steps)
        elif state.rank_id and not state.config.lockstep:
            why = "only ranks in lockstep can be moved, such as a lone rank=Rank(0, 1)"
        elif self.order is None:
            name = state.config.sampler
            why = f"sampler {name!r} cannot repeat its steps as 'fifo' and 'shuffle' do"
        elif restarts:
            if self.feed_seeker.can_restart(partition, task):
                return SeekPlan(scheduler, mark, "feed again")
            why = "its feed has given out rows in another order: load it before any task reads"
        elif _rows_gone(task) > mark.base and self.feed_seeker.is_possible(partition, task):
            return SeekPlan(scheduler, mark, "feed again")
        elif not (why := self._miscount(scheduler, mark, self.order)):
            return SeekPlan(scheduler, mark, "start again")
        raise ConfigError(
            f"task {task.key[1]!r} in {partition} cannot go from "
            f"{_show_position(task.progress[state.cohort].finished, task.key)} to the state's "
            f"position, {_show_position(mark, task.key)}: {why}; restore a checkpoint of the queue "
            "first, one that was taken together with the state"
        )

    def _miscount(self, scheduler: TaskScheduler, mark: wire.Watermark, order: PlaceOrder) -> str:
        """Why the rows that `mark` covers here are not those that it counts, if they are not."""
        partition, table = scheduler.partition, scheduler.task.table
        gone = _rows_gone(scheduler.task)
        slots = table.live()
        try:
            slots = slots[self.sampler.covered(slots, order, mark)]
        except TaskFault as fault:
            return f"it {fault}"
        fields = partition.resolve(self.state.config.fields)
        ready = int(table.having(slots, fields).sum()) if fields else 0
        if gone + ready > mark.rows:
            if gone:
                return "rows that come after it have been freed or cleared"
            return "its rows were taken in an order that depended on timing"
        if gone + len(slots) < mark.rows and (partition.sealed or table.placed >= mark.reach):
            return f"it counts {mark.rows} rows, of which only {gone + len(slots)} are known here"
        return ""


def _steps_up_to(task: Task, cohort: str, mark: wire.Watermark) -> tuple[int, ...] | None:
    """The unfinished steps that a watermark counts; None if it counts others, or too few."""
    progress = task.progress[cohort]
    ahead = [(id, entry.mark) for id, entry in progress.in_flight.items()]
    unstarted = task.unstarted.values()
    ahead += [(step.id, step.mark) for step in unstarted if task.counter_key(step) == cohort]
    ahead = ahead[: max(mark.steps - progress.finished.steps, 0)]
    reached = sum((each for _, each in ahead), progress.finished)
    return tuple(id for id, _ in ahead) if reached.matches(mark) else None


def _rows_gone(task: Task) -> int:
    """How many of the rows that the task has settled have left the partition."""
    return task.done + task.dropped.total() - task.count(SETTLED)


def _show_position(mark: wire.Watermark, key: wire.TaskKey) -> str:
    return f"step {mark.steps} of epoch {key[2]}"


@dataclass
class ResumeHandler:
    """Handles `load_state_dict`: decides whose load counts, and evicts members that it outdates."""

    _ledger: Ledger
    _schedulers: Schedulers
    _feed_seeker: FeedSeeker

    def load(self, session: Session, request: wire.Seek) -> None:
        state = LoadedState(request.task, request.config, request.mark, request.rank_id)
        self._load(session, state)

    def load_all(self, session: Session, request: wire.SeekAll) -> None:
        """Move every task of a partition to its position in a feed's state.

        The state says where tasks stand, and leaves their configuration to their consumers.
        """
        partition = self._ledger.ensure(request.partition)
        wanted = {
            task.key[1]: wire.TaskPosition(task.key, task.config, wire.Watermark())
            for task in sorted(partition.tasks.values(), key=lambda task: -task.key[2])
        }
        wanted |= {saved.task[1]: saved for saved in request.tasks}
        for saved in wanted.values():
            task = partition.tasks.get(saved.task)
            same_steps = task and _STEP_PARAMS(task.config) == _STEP_PARAMS(saved.config)
            config = task.config if task and same_steps else saved.config
            self._load(session, LoadedState(saved.task, config, saved.mark))

    def positions(self, session: Session, request: wire.GetPositions) -> wire.TaskPositions:
        """For each task, its position in the latest epoch in which a step was yielded."""
        latest: dict[str, wire.TaskPosition] = {}
        partition = self._ledger.partitions.get(request.partition)
        for key, task in sorted(partition.tasks.items() if partition else ()):
            mark = sum((_yielded(task, cohort) for cohort in task.progress), wire.Watermark())
            if partition and mark.steps:
                loaded = (progress.finished.feed for progress in task.progress.values())
                recipe = feed_recipe(self._ledger, partition, mark) or next(loaded)
                mark = replace(mark, feed=recipe)
                latest[key[1]] = wire.TaskPosition(key, task.config, mark)
        return wire.TaskPositions(request.id, list(latest.values()))

    def _load(self, session: Session, state: LoadedState) -> None:
        """Move one task to a saved position, and its later epochs to their start."""
        key, config, mark, rank_id = state
        cohort, schedulers = state.cohort, self._schedulers
        partition = self._ledger.ensure(key[0])
        sampler = schedulers.sampler_for(partition, config)
        order = sampler.order(key[2])
        if key not in partition.tasks:
            schedulers.prepare(session, key, config)
        existing = schedulers.in_partition(partition.name)
        epochs = {each.task.key[2]: each for each in existing if each.task.key[1] == key[1]}
        own = epochs[key[2]]
        schedulers.check_config(own, config)
        if config.replicas is None:  # every reader starts at the first step, and skips for itself
            return
        if not config.ranked and _competitors_have_begun(own, mark):
            return
        if rank_id:
            for scheduler in epochs.values():
                _check_agreement(scheduler, state, rank_id)

        planner = SeekPlanner(self._ledger, self._feed_seeker, state, sampler, order)
        later = (scheduler for epoch, scheduler in epochs.items() if epoch > key[2])
        plans = [planner.plan(scheduler, wire.Watermark()) for scheduler in later]
        plans.append(planner.plan(own, mark))
        first = cohort not in own.votes
        for plan in plans:
            moves = plan.way != "finish" or plan.steps
            if moves or _is_in_use(plan.scheduler, state, first):
                self._carry_out(plan, session, state)
        self._feed_seeker.skip_ahead(partition)
        if mark.steps:
            self._feed_seeker.warn_of_leak(session, partition, mark.batch)
        if partition.error is None:  # or else a feed is yet to be opened again, or has failed
            schedulers.prepare(session, key, config)
        for scheduler in epochs.values():
            if scheduler is not own:
                scheduler.votes.pop(cohort, None)
        votes = own.votes.get(cohort)
        if votes is None or not votes.mark.matches(mark):
            votes = own.votes[cohort] = ResumeVotes(mark)
        if rank_id:
            votes.sessions[rank_id] = session

    def _carry_out(self, plan: SeekPlan, session: Session, state: LoadedState) -> None:
        """Carry out a plan: evict the members, and finish steps or start the task again."""
        scheduler, task = plan.scheduler, plan.scheduler.task
        config, rank_id = state.config, state.rank_id
        apart = rank_id and task.config.ranked and config.ranked and plan.way == "finish"
        error = LeaseLost(
            f"{show_rank_id(rank_id, config) if rank_id else 'the feed'} of {task} in "
            f"{scheduler.partition} has loaded a state: load it on every rank, "
            "or open a new stream to go on from there"
        )
        missed = scheduler.restart_cohort(state.cohort, plan.steps, error, others_too=not apart)
        for rows in filter(None, missed):
            text = f"{rows} rows that this state of {task} counts were cleared, or yielded again"
            session.send(wire.Notice(f"{text}, before it was loaded"))
        if plan.way != "finish":
            scheduler.start_again(plan.mark)
        if plan.way == "feed again":
            self._feed_seeker.seek(scheduler.partition, task, plan.mark)


def _competitors_have_begun(scheduler: TaskScheduler, mark: wire.Watermark) -> bool:
    """Whether others are at work since this very state. They are never evicted for another."""
    task = scheduler.task
    if all(member.session.expiry for member in scheduler.members.values()):
        return False
    votes = scheduler.votes.get("")
    if mark.matches(votes.mark if votes else task.progress[""].finished):
        return True
    raise ConfigError(
        f"{task} in {scheduler.partition} has other consumers, which did not load this state: load "
        "the same one in each, before any iterates, or restore a checkpoint of the queue first"
    )


def _check_agreement(scheduler: TaskScheduler, wanted: LoadedState, own: wire.RankId) -> None:
    """Refuse a state other than the one from which this rank's peers are starting."""
    task, cohort = scheduler.task, wanted.cohort
    votes, holder_of = scheduler.votes.get(cohort), scheduler.membership.holder
    if votes is None or task.config != wanted.config or holder_of(cohort, own):
        return
    if task.key == wanted.task and votes.mark.matches(wanted.mark):
        return
    for rank_id, session in votes.sessions.items():
        holder = holder_of(cohort, rank_id)
        peer = holder.session if holder and (holder.attached or holder.ended) else session
        if rank_id != own and peer and not peer.expiry:
            raise ConfigError(
                f"{show_rank_id(own, task.config)} of task {task.key[1]!r} in "
                f"{scheduler.partition} loads {_show_position(wanted.mark, wanted.task)}, but "
                f"{show_rank_id(rank_id, task.config)} has loaded another state, "
                f"{_show_position(votes.mark, task.key)}: load the same one on every rank"
            )


def _is_in_use(scheduler: TaskScheduler, state: LoadedState, first: bool) -> bool:
    """Whether the cohort has traces of an earlier run, which would make this rank skip steps."""
    membership, task = scheduler.membership, scheduler.task
    if not task.config.ranked:
        return bool(scheduler.members)
    if state.rank_id and membership.holder(state.cohort, state.rank_id):
        return True
    if any(state.rank_id in step.acked for step in task.steps_in(state.cohort)):
        return True
    holders = membership.holders(state.cohort) if first else ()
    return any(holder.session.expiry or not holder.attached for holder in holders)


def _yielded(task: Task, cohort: str) -> wire.Watermark:
    """The watermark of the steps of which every rank has been given its share."""
    progress = task.progress[cohort]

    def counts(id: int) -> bool:
        step = task.steps.get(id)
        if step is None:  # a consumer that has left with a step has undone it
            return True
        holders = task.rank_holders.get(step.cohort, {})
        had = {rank_id for rank_id, record in holders.items() if _has_passed_on(record, step)}
        return len(had | step.acked) == (task.config.replicas or 0) * task.config.shares

    ids = takewhile(counts, progress.in_flight)
    return sum((progress.in_flight[id].mark for id in ids), progress.finished)


def _has_passed_on(record: MemberRecord, step: Step) -> bool:
    """Whether a member has yielded a step. Under `ack_lag`, its latest may only be read ahead."""
    if record.params.has_ack_lag and not record.ended:
        return step.id < record.latest
    return step.id <= record.latest
