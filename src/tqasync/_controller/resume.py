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

A task with held prompts moves only in the first way.

A load is planned whole before anything moves, so a refused one changes nothing. It detaches only
the members that cannot go on from the loaded position:

    The load                                Evicts
    --------------------------------------  ---------------------------------------------------
    moves the task                          members that have taken part or loaded another state
    restarts the job where the task stands  the same, but for peers that have restarted already
    is a rank's first, or changes nothing   that rank's own earlier member

A member that has only joined is taken along, so it may join before or after the load. One that has
lost its connection is taken along when it comes back.
"""

from dataclasses import dataclass
from itertools import takewhile
from operator import attrgetter
from typing import Literal, NamedTuple

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.feed_interface import (
    changed_recipe,
    feed_conflict,
    feed_recipe,
    ordered_feed,
)
from tqasync._controller.feeds.lifecycle import FeedSeeker
from tqasync._controller.scheduling.explain import describe_held_prompts
from tqasync._controller.scheduling.membership import Cohort, show_rank_id
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.scheduling.sampler_host import CheckedSampler, TaskFault
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Action, Session, Sessions
from tqasync._controller.state import Ledger, MemberRecord, Partition, Step, Task, facts
from tqasync._controller.state.progress import ResumeVotes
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

    task: wire.TaskKey
    mark: wire.Watermark
    way: Literal["finish", "start again", "feed again"]
    steps: tuple[int, ...] = ()  # to finish

    @property
    def moves(self) -> bool:
        return self.way != "finish" or bool(self.steps)


class LoadPlan(NamedTuple):
    """All that loading one task's saved position will do."""

    state: LoadedState
    seeks: list[SeekPlan]  # for its later epochs, and its own
    restarts: bool
    """Whether the cohort has traces of an earlier run, which would make its ranks skip steps."""

    restarted: frozenset[wire.RankId]
    """The peers that belong to the new run already."""

    resets: facts.ArchivedEpochsReset | None
    """For its later epochs that are no longer active."""


class SeekPlanner(NamedTuple):
    """Plans the moves of one load, and changes nothing."""

    ledger: Ledger
    feed_seeker: FeedSeeker
    partition: Partition
    state: LoadedState
    sampler: CheckedSampler
    order: PlaceOrder | None

    def plan(self, task: Task, mark: wire.Watermark) -> SeekPlan:
        """The first way above that reaches `mark`. Raises `ConfigError` if none does."""
        partition, state = self.partition, self.state
        conflict = feed_conflict(self.ledger, partition, mark)
        restarts = not conflict and changed_recipe(self.ledger, partition, mark)
        steps = _steps_up_to(task, state.cohort, mark)
        if mark.needs_recipe and not mark.steps and not ordered_feed(self.ledger, partition):
            steps = None  # starting again keeps its reweights for the feed that is to come
        if conflict:
            raise self._refusal(task, mark, conflict)
        if not restarts and steps is not None:
            return SeekPlan(task.key, mark, "finish", steps)
        if task.held_prompts:  # going back would count them as read, and none would be retried
            advice = "load no state, since the queue and its checkpoints keep the task's position"
            raise self._refusal(task, mark, f"{describe_held_prompts(task)}; {advice}")
        if state.rank_id and not state.config.lockstep:
            why = "only ranks in lockstep can be moved, such as a lone rank=Rank(0, 1)"
        elif self.order is None:
            name = state.config.sampler
            why = f"sampler {name!r} cannot repeat its steps as 'fifo' and 'shuffle' do"
        elif restarts:
            if self.feed_seeker.can_restart(partition, task):
                return SeekPlan(task.key, mark, "feed again")
            why = "its feed has given out rows in another order: load it before any task reads"
        elif _rows_gone(task) > mark.base and self._can_feed_again(task):
            return SeekPlan(task.key, mark, "feed again")
        elif not (why := self._miscount(task, mark, self.order)):
            return SeekPlan(task.key, mark, "start again")
        advice = (
            "restore a checkpoint of the queue first, one that was taken together with the state"
        )
        raise self._refusal(task, mark, f"{why}; {advice}")

    def plan_archive(self) -> facts.ArchivedEpochsReset | None:
        """Take the later epochs that are not active to their start, as `plan` does the others."""
        partition, state = self.partition, self.state
        _, name, own = state.task
        if (archive := partition.archives.get(name)) is None:
            return None
        moving = []
        for number, epoch in archive.epochs.items():
            if number > own and epoch.has_begun:
                task = epoch.task((partition.name, name, number), partition.table)
                try:
                    moving += [number] if self.plan(task, wire.Watermark()).moves else []
                finally:
                    task.drop_columns()
        if not archive.has_forgotten_since(own):
            return facts.ArchivedEpochsReset(state.task, moving) if moving else None
        can_rewind = self.order is not None and (state.config.lockstep or not state.rank_id)
        if not can_rewind or partition.table.rows < partition.coverage.put:
            raise ConfigError(
                f"task {name!r} in {partition} cannot go back to "
                f"{_show_position(state.mark, state.task)}: the controller has forgotten epochs "
                "that old; restore a checkpoint of the queue first, one that was taken together "
                "with the state"
            )
        return facts.ArchivedEpochsReset(state.task, moving)

    def _refusal(self, task: Task, mark: wire.Watermark, why: str) -> ConfigError:
        return ConfigError(
            f"task {task.key[1]!r} in {self.partition} cannot go from "
            f"{_show_position(task.progress[self.state.cohort].finished, task.key)} to the state's "
            f"position, {_show_position(mark, task.key)}: {why}"
        )

    def _can_feed_again(self, task: Task) -> bool:
        return task.key == self.state.task and self.feed_seeker.is_possible(self.partition, task)

    def _miscount(self, task: Task, mark: wire.Watermark, order: PlaceOrder) -> str:
        """Why the rows that `mark` covers here are not those that it counts, if they are not."""
        partition, table = self.partition, task.table
        gone = _rows_gone(task)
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


def _known_epochs(partition: Partition) -> list[Task]:
    """In order, the active epochs, and each task's first archived one and its last with a step."""
    tasks = list(partition.tasks.values())
    for name, archive in partition.archives.items():
        begun = [number for number, epoch in archive.epochs.items() if epoch.has_begun]
        for number in {*sorted(archive.epochs)[:1], *sorted(begun)[-1:]}:
            key = partition.name, name, number
            tasks.append(archive.epochs[number].counters(key, partition.table))
    return sorted(tasks, key=attrgetter("key"))


def _rows_gone(task: Task) -> int:
    """How many of the rows that the task has settled have left the partition."""
    return task.done + task.dropped.total() - task.count(SETTLED)


def _show_position(mark: wire.Watermark, key: wire.TaskKey) -> str:
    return f"step {mark.steps} of epoch {key[2]}"


@dataclass
class ResumeHandler:
    """Handles `load_state_dict`: decides whose load counts, and evicts members that it outdates."""

    _ledger: Ledger
    _sessions: Sessions
    _schedulers: Schedulers
    _feed_seeker: FeedSeeker

    def load(self, session: Session, request: wire.Seek) -> None:
        state = LoadedState(request.task, request.config, request.mark, request.rank_id)
        self._load(session, self._ledger.ensure(request.task[0]), [state])

    def load_all(self, session: Session, request: wire.SeekAll) -> None:
        """Move every task of a partition to its position in a feed's state.

        The state says where tasks stand, and leaves their configuration to their consumers.
        """
        partition = self._ledger.ensure(request.partition)
        wanted = {
            task.key[1]: wire.TaskPosition(task.key, task.config, wire.Watermark())
            for task in reversed(_known_epochs(partition))
        }
        for name, archive in partition.archives.items():
            if archive.forgotten and archive.forgotten[0] < wanted[name].task[2]:
                first = partition.name, name, archive.forgotten[0]
                wanted[name] = replace(wanted[name], task=first)
        wanted |= {saved.task[1]: saved for saved in request.tasks}
        states = []
        for saved in wanted.values():
            task = partition.tasks.get(saved.task) or partition.archived(saved.task)
            same_steps = task and _STEP_PARAMS(task.config) == _STEP_PARAMS(saved.config)
            config = task.config if task and same_steps else saved.config
            states.append(LoadedState(saved.task, config, saved.mark))
        self._load(session, partition, states)

    def positions(self, session: Session, request: wire.GetPositions) -> wire.TaskPositions:
        """For each task, its position in the latest epoch in which a step was yielded."""
        latest: dict[str, wire.TaskPosition] = {}
        partition = self._ledger.partitions.get(request.partition)
        for task in _known_epochs(partition) if partition else ():
            key = task.key
            mark = sum((_yielded(task, cohort) for cohort in task.progress), wire.Watermark())
            if partition and mark.steps:
                loaded = (progress.finished.feed for progress in task.progress.values())
                recipe = feed_recipe(self._ledger, partition, mark) or next(loaded)
                mark = replace(mark, feed=recipe)
                latest[key[1]] = wire.TaskPosition(key, task.config, mark)
        if partition and not latest and feed_recipe(self._ledger, partition, wire.Watermark()):
            text = f"a state of the feed of {partition} lacks its reweights, as no step was taken"
            session.send(wire.Notice(f"{text}: save a stream's, or reweight again after the load"))
        return wire.TaskPositions(request.id, list(latest.values()))

    def _load(self, session: Session, partition: Partition, states: list[LoadedState]) -> None:
        """Move tasks to saved positions, and their later epochs to the start: all, or none."""
        schedulers = self._schedulers
        loads = [load for state in states if (load := self._plan(session, partition, state))]
        for reset in filter(None, (load.resets for load in loads)):
            self._ledger.apply(reset)
        for key, config, _, _ in (load.state for load in loads):
            if key not in partition.tasks:
                schedulers.prepare(session, key, config)
        seeks = [(seek, load) for load in loads for seek in load.seeks]
        # Finishing a step may free rows to which another task is about to rewind.
        seeks.sort(key=lambda pair: pair[0].way == "finish")
        rejoins = [rejoin for seek, load in seeks for rejoin in self._seek(session, seek, load)]
        self._feed_seeker.skip_ahead(partition)
        for load in loads:
            if load.state.mark.steps:
                self._feed_seeker.warn_of_leak(session, partition, load.state.mark.batch)
            if partition.error is None:  # or else a feed is yet to be opened again, or has failed
                schedulers.prepare(session, load.state.task, load.state.config)
            self._vote(session, load)
        for rejoin in rejoins:
            rejoin()

    def _epochs(self, key: wire.TaskKey) -> dict[wire.TaskKey, TaskScheduler]:
        """The schedulers of every active epoch of a task."""
        existing = self._schedulers.in_partition(key[0])
        return {each.task.key: each for each in existing if each.task.key[1] == key[1]}

    def _plan(self, session: Session, partition: Partition, state: LoadedState) -> LoadPlan | None:
        """Check a load, and change nothing that shows. None if it has nothing to do."""
        key, config, mark, rank_id = state
        sampler = self._schedulers.check_task(partition, key, config)
        self._schedulers.reopen(partition, key)
        order, epochs = sampler.order(key[2]), self._epochs(key)
        own = epochs.get(key)
        if own is None and partition.error is not None:
            raise producer_failed(partition)
        if config.replicas is None:  # every reader starts at the first step, and skips for itself
            return None
        if own and not config.ranked and _competitors_have_begun(own, mark):
            return None
        if rank_id:
            for scheduler in epochs.values():
                _check_agreement(scheduler, state, rank_id, self._sessions)

        planner = SeekPlanner(self._ledger, self._feed_seeker, partition, state, sampler, order)
        later = [scheduler for other, scheduler in epochs.items() if other > key]
        seeks = [planner.plan(scheduler.task, wire.Watermark()) for scheduler in later]
        seeks.append(planner.plan(own.task if own else Task(key, config, partition.table), mark))
        votes = _votes_for(own, state)
        restarts = _restarts([own, *later] if own else later, votes, state, session)
        voters = votes.by_rank_id.items() if votes and restarts else ()
        restarted = frozenset(peer for peer, vote in voters if rank_id in vote.departed)
        return LoadPlan(state, seeks, restarts, restarted, planner.plan_archive())

    def _seek(self, session: Session, seek: SeekPlan, load: LoadPlan) -> list[Action]:
        """Carry out a seek. Returns the functions that join its suspended members again."""
        state, scheduler = load.state, self._epochs(seek.task)[seek.task]
        _, config, _, rank_id = state
        task, membership, cohort = scheduler.task, scheduler.membership, state.cohort
        error = LeaseLost(
            f"{show_rank_id(rank_id, config) if rank_id else 'the feed'} of {task} in "
            f"{scheduler.partition} has loaded a state: load it on every rank, "
            "or open a new stream to go on from there"
        )
        is_ranked = task.config.ranked and config.ranked
        if rank_id and is_ranked:
            membership.vacate(cohort, rank_id, error)
        if not (seek.moves or load.restarts):
            return []
        apart = rank_id is not None and is_ranked and seek.way == "finish"
        members = [each for each in scheduler.members.values() if each.cohort.name == cohort]
        members = members if apart else list(scheduler.members.values())
        connected = [member for member in members if not member.session.expiry]
        rejoins = []
        for member in [each for each in members if each.has_only_joined(seek.mark)]:
            if member.session.expiry:
                self._schedulers.suspend_until_reconnect(scheduler, member, error)
            else:
                rejoins.append(self._schedulers.suspend(scheduler, member))
        staying = load.restarted & {each.params.rank_id for each in connected if each.attached}
        if staying and not seek.moves:
            for other in task.rank_holders[cohort].keys() - staying:
                membership.vacate(cohort, other, error)
            return rejoins

        missed = scheduler.restart_cohort(cohort, seek.steps, error, others_too=not apart)
        for rows in filter(None, missed):
            text = f"{rows} rows that this state of {task} counts were cleared, or yielded again"
            session.send(wire.Notice(f"{text}, before it was loaded"))
        if seek.way != "finish":
            scheduler.start_again(seek.mark)
        if seek.way == "feed again":
            self._feed_seeker.seek(scheduler.partition, task, seek.mark)
        return rejoins

    def _vote(self, session: Session, load: LoadPlan) -> None:
        """Record that a cohort is starting from a state, and that this rank has loaded it."""
        state, epochs = load.state, self._epochs(load.state.task)
        for key, scheduler in epochs.items():
            if key != state.task:
                scheduler.membership.clear_votes(state.cohort)
        peers = sorted(load.restarted) if load.restarts else None
        self._ledger.apply(
            facts.StateLoaded(
                state.task, state.cohort, state.mark, session.id, state.rank_id, peers
            )
        )


def _votes_for(scheduler: TaskScheduler | None, state: LoadedState) -> ResumeVotes | None:
    """The earlier loads of this very state, if its cohort is still starting from it."""
    votes = scheduler.task.votes.get(state.cohort) if scheduler else None
    return votes if votes and votes.mark.matches(state.mark) else None


def _competitors_have_begun(scheduler: TaskScheduler, mark: wire.Watermark) -> bool:
    """Whether others are at work since this very state. They are never evicted for another."""
    task = scheduler.task
    if all(
        each.session.expiry or each.has_only_joined(mark) for each in scheduler.members.values()
    ):
        return False
    votes = task.votes.get("")
    if mark.matches(votes.mark if votes else task.progress[""].finished):
        return True
    raise ConfigError(
        f"{task} in {scheduler.partition} has other consumers, which did not load this state: load "
        "the same one in each, before any iterates, or restore a checkpoint of the queue first"
    )


def _check_agreement(
    scheduler: TaskScheduler, wanted: LoadedState, own: wire.RankId, sessions: Sessions
) -> None:
    """Refuse a state other than the one from which this rank's peers are starting."""
    task, cohort, membership = scheduler.task, wanted.cohort, scheduler.membership
    votes = task.votes.get(cohort)
    if votes is None or task.config != wanted.config:
        return
    if task.key == wanted.task and votes.mark.matches(wanted.mark):
        return
    has_joined_since = own in votes.by_rank_id and membership.holder(cohort, own)
    if has_joined_since or membership.has_taken_part(cohort, own):  # so the job is restarting
        return
    for rank_id, vote in votes.by_rank_id.items():
        holder = membership.holder(cohort, rank_id)
        peer = holder.session.id if holder and (holder.attached or holder.ended) else vote.session
        if rank_id != own and sessions.is_connected(peer):
            raise ConfigError(
                f"{show_rank_id(own, task.config)} of task {task.key[1]!r} in "
                f"{scheduler.partition} loads {_show_position(wanted.mark, wanted.task)}, but "
                f"{show_rank_id(rank_id, task.config)} has loaded another state, "
                f"{_show_position(votes.mark, task.key)}: load the same one on every rank"
            )


def _restarts(
    epochs: list[TaskScheduler], votes: ResumeVotes | None, state: LoadedState, session: Session
) -> bool:
    """Whether a load comes from a new run of the job, and not from a late rank of this one."""
    cohort, rank_id = state.cohort, state.rank_id
    memberships = [scheduler.membership for scheduler in epochs]
    if not state.config.ranked:
        return any(membership.members for membership in memberships)
    took_part = rank_id and any(each.has_taken_part(cohort, rank_id) for each in memberships)
    if votes and not rank_id:  # each rank may load the feed's state, and none says who it is
        size = state.config.shares * (state.config.replicas or 0)
        return any(len(each.departed(cohort)) == size for each in memberships)
    if votes and rank_id and votes.by_rank_id:
        vote = votes.by_rank_id.get(rank_id)
        return vote is not None and bool(took_part or vote.process != session.process)
    holders = (holder for membership in memberships for holder in membership.holders(cohort))
    return (
        bool(took_part)
        or any(membership.departed(cohort) for membership in memberships)
        or any(holder.attached and holder.session.expiry for holder in holders)
    )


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
