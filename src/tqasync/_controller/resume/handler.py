"""The rules for `load_state_dict`: whose load counts, and what becomes of the task's consumers.

A load takes its task to the state's position, by a way that `moves.py` finds, and the task's later
epochs back to their start. No lockstep step finishes without every seat. A rank that loads late
thus finds the task where the first one put it, and a task that has moved on shows that the job has
been restarted since.
"""

from operator import attrgetter

from tqasync import _wire as wire
from tqasync._controller.feeds.seek import FeedSeeker
from tqasync._controller.resume.planner import SeekPlan, SeekPlanner, show
from tqasync._controller.scheduling.members import Cohort, ResumeVotes, show_rank_id
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Session
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.task import LEASED
from tqasync.errors import ConfigError, LeaseLost


class ResumeHandler:
    def __init__(self, ledger: Ledger, consumers: Schedulers, feed_seeker: FeedSeeker) -> None:
        self._ledger = ledger
        self._consumers = consumers
        self._feed_seeker = feed_seeker

    def load(self, session: Session, request: wire.Seek) -> None:
        self._load(
            session, wire.TaskPosition(request.task, request.config, request.mark), request.rank_id
        )

    def load_all(self, session: Session, request: wire.SeekAll) -> None:
        """A feed's state says where tasks stand, and leaves it to their consumers to say how."""
        partition = self._ledger.ensure(request.partition)
        wanted = {
            task.key[1]: wire.TaskPosition(task.key, task.config, wire.Watermark())
            for task in sorted(partition.tasks.values(), key=lambda it: -it.key[2])
        }
        wanted |= {it.task[1]: it for it in request.tasks}
        for it in wanted.values():
            task = partition.tasks.get(it.task)
            config = task.config if task and _steps_alike(task.config, it.config) else it.config
            self._load(session, wire.TaskPosition(it.task, config, it.mark), None)

    def _load(
        self, session: Session, wanted: wire.TaskPosition, rank_id: wire.RankId | None
    ) -> None:
        """With no seat, the state is a feed's, which speaks for every consumer."""
        key, config, mark, consumers = wanted.task, wanted.config, wanted.mark, self._consumers
        cohort = (
            "" if rank_id is None else Cohort.name_for("", config, wire.ConsumerParams(rank_id))
        )
        partition = self._ledger.ensure(key[0])
        order = consumers.sampler_for(partition, config).order(key[2])
        if key not in partition.tasks:
            consumers.prepare(session, key, config)
        schedulers = consumers.schedulers(partition.name)
        passes = {it.task.key[2]: it for it in schedulers if it.task.key[1] == key[1]}
        own = passes[key[2]]
        consumers.check_config(own, config)
        if config.replicas is None:  # every reader starts at the first step, and skips for itself
            return
        if not config.ranked and _competitors_have_begun(own, mark):
            return
        if rank_id:
            for scheduler in passes.values():
                _check_agreement(scheduler, cohort, wanted, rank_id)

        alone = config.lockstep or rank_id is None
        planner = SeekPlanner(self._ledger, self._feed_seeker, config, order, cohort, alone)
        moves = [
            planner.move(it, wire.Watermark()) for epoch, it in passes.items() if epoch > key[2]
        ]
        moves.append(planner.move(own, mark))
        first = cohort not in own.membership.loads
        for move in moves:
            if (
                move.way != "finish"
                or move.steps
                or _is_in_use(move.scheduler, cohort, rank_id, first)
            ):
                self._make(move, cohort, session, config, rank_id)
        self._feed_seeker.skip_ahead(partition)
        if partition.error is None:  # or else a feed is yet to be opened again, or has failed
            consumers.prepare(session, key, config)
        for scheduler in passes.values():
            if scheduler is not own:
                scheduler.membership.loads.pop(cohort, None)
        loads = own.membership.loads.get(cohort)
        if loads is None or not loads.mark.matches(mark):
            loads = own.membership.loads[cohort] = ResumeVotes(mark)
        if rank_id:
            loads.sessions[rank_id] = session

    def _make(
        self,
        move: SeekPlan,
        cohort: str,
        session: Session,
        config: wire.TaskConfig,
        rank_id: wire.RankId | None,
    ) -> None:
        scheduler = move.scheduler
        membership, task = scheduler.membership, scheduler.task
        apart = rank_id and task.config.ranked and config.ranked and move.way == "finish"
        cohorts = [it for it in membership.cohorts.values() if it.name == cohort or not apart]
        error = LeaseLost(
            f"{show_rank_id(rank_id, config) if rank_id else 'the feed'} of {task} in "
            f"{scheduler.partition} has loaded a state: load it on every rank, "
            "or open a new stream to go on from there"
        )
        membership.evict([member for it in cohorts for member in it.members], error)
        for step in move.steps:
            self._finish(scheduler, cohort, step, session)
        for it in cohorts:
            membership.void(it)
        membership.loads.pop(cohort, None)
        if move.way != "finish":
            membership.reset()
            scheduler.use(None)
            self._ledger.apply(facts.TaskRepositioned(task.key, move.mark))
        if move.way == "feed again":
            self._feed_seeker.seek(scheduler.partition, task, move.mark)

    def _finish(self, scheduler: TaskScheduler, cohort: str, id: int, session: Session) -> None:
        task, apply = scheduler.task, self._ledger.apply
        if step := task.steps.get(id):
            scheduler.membership.resumed.pop(id, None)
            if step.number is None:
                apply(facts.StepStarted(task.key, id))
            apply(facts.RowsFinished(task.key, id))
            apply(facts.StepRetired(task.key, id))
            return
        scheduler.membership.undo(
            list(task.unstarted.values())
        )  # they may hold the rows that came back
        returned = task.progress[cohort].trail[id].returned
        assert returned is not None
        slots = task.table.slots_of(returned)
        ids = task.table.ids[slots[task.states[slots] < LEASED]]
        apply(facts.UndoneStepCounted(task.key, cohort, id, ids))
        if again := len(returned) - len(ids):
            text = f"{again} rows that this state of {task} counts were cleared, or yielded again"
            session.send(wire.Notice(f"{text}, before it was loaded"))


def _steps_alike(one: wire.TaskConfig, other: wire.TaskConfig) -> bool:
    params = attrgetter("step_size", "sampler", "sampler_options")
    return bool(params(one) == params(other))


def _competitors_have_begun(scheduler: TaskScheduler, mark: wire.Watermark) -> bool:
    """Whether others are at work since this very state. They are never evicted for another."""
    membership, task = scheduler.membership, scheduler.task
    if all(member.session.expiry for member in membership.members.values()):
        return False
    loads = membership.loads.get("")
    if mark.matches(loads.mark if loads else task.progress[""].finished):
        return True
    raise ConfigError(
        f"{task} in {scheduler.partition} has other consumers, which did not load this state: load "
        "the same one in each, before any iterates, or restore a checkpoint of the queue first"
    )


def _check_agreement(
    scheduler: TaskScheduler, cohort: str, wanted: wire.TaskPosition, own: wire.RankId
) -> None:
    """Refuse a state other than the one from which this rank's peers are starting."""
    task, membership = scheduler.task, scheduler.membership
    loads = membership.loads.get(cohort)
    holders = membership.cohorts[cohort].holders if cohort in membership.cohorts else {}
    if loads is None or task.config != wanted.config or own in holders:
        return
    if task.key == wanted.task and loads.mark.matches(wanted.mark):
        return
    for rank_id, session in loads.sessions.items():
        holder = holders.get(rank_id)
        peer = holder.session if holder and (holder.attached or holder.ended) else session
        if rank_id != own and peer and not peer.expiry:
            raise ConfigError(
                f"{show_rank_id(own, task.config)} of task {task.key[1]!r} in "
                f"{scheduler.partition} loads {show(wanted.mark, wanted.task)}, but "
                f"{show_rank_id(rank_id, task.config)} has loaded another state, "
                f"{show(loads.mark, task.key)}: load the same one on every rank"
            )


def _is_in_use(
    scheduler: TaskScheduler, name: str, rank_id: wire.RankId | None, first: bool
) -> bool:
    """Whether the lane has traces of an earlier run, which would make this seat skip steps."""
    membership, task = scheduler.membership, scheduler.task
    if not task.config.ranked:
        return bool(membership.members)
    holders = membership.cohorts[name].holders if name in membership.cohorts else {}
    if rank_id in holders or any(rank_id in step.acked for step in task.steps_in(name)):
        return True
    return first and any(it.session.expiry or not it.attached for it in holders.values())
