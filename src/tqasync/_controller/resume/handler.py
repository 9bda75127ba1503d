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
from tqasync._controller.scheduling.members import Cohort, ResumeVotes, show_seat
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.scheduling.scheduler import TaskScheduler
from tqasync._controller.sessions import Session
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.task import LEASED
from tqasync.errors import ConfigError, LeaseLost


class ResumeHandler:
    def __init__(self, ledger: Ledger, consumers: Schedulers, refeeding: FeedSeeker) -> None:
        self._ledger = ledger
        self._consumers = consumers
        self._refeeding = refeeding

    def load(self, session: Session, request: wire.Seek) -> None:
        self._load(
            session, wire.TaskPosition(request.task, request.plan, request.mark), request.seat
        )

    def load_all(self, session: Session, request: wire.SeekAll) -> None:
        """A feed's state says where tasks stand, and leaves it to their consumers to say how."""
        partition = self._ledger.ensure(request.partition)
        wanted = {
            task.key[1]: wire.TaskPosition(task.key, task.plan, wire.Watermark())
            for task in sorted(partition.tasks.values(), key=lambda it: -it.key[2])
        }
        wanted |= {it.task[1]: it for it in request.tasks}
        for it in wanted.values():
            task = partition.tasks.get(it.task)
            plan = task.plan if task and _steps_alike(task.plan, it.plan) else it.plan
            self._load(session, wire.TaskPosition(it.task, plan, it.mark), None)

    def _load(self, session: Session, wanted: wire.TaskPosition, seat: wire.RankId | None) -> None:
        """With no seat, the state is a feed's, which speaks for every consumer."""
        key, plan, mark, consumers = wanted.task, wanted.plan, wanted.mark, self._consumers
        lane = "" if seat is None else Cohort.name_for("", plan, wire.ConsumerParams(seat))
        partition = self._ledger.ensure(key[0])
        order = consumers.sampler_for(partition, plan).order(key[2])
        if key not in partition.tasks:
            consumers.prepare(session, key, plan)
        dealers = consumers.dealers(partition.name)
        passes = {it.task.key[2]: it for it in dealers if it.task.key[1] == key[1]}
        own = passes[key[2]]
        consumers.check_plan(own, plan)
        if plan.replicas is None:  # every reader starts at the first step, and skips for itself
            return
        if not plan.ranked and _competitors_have_begun(own, mark):
            return
        if seat:
            for dealer in passes.values():
                _check_agreement(dealer, lane, wanted, seat)

        alone = plan.lockstep or seat is None
        planner = SeekPlanner(self._ledger, self._refeeding, plan, order, lane, alone)
        moves = [
            planner.move(it, wire.Watermark()) for epoch, it in passes.items() if epoch > key[2]
        ]
        moves.append(planner.move(own, mark))
        first = lane not in own.roster.loads
        for move in moves:
            if move.way != "finish" or move.steps or _is_in_use(move.dealer, lane, seat, first):
                self._make(move, lane, session, plan, seat)
        self._refeeding.skip_ahead(partition)
        if partition.error is None:  # or else a feed is yet to be opened again, or has failed
            consumers.prepare(session, key, plan)
        for dealer in passes.values():
            if dealer is not own:
                dealer.roster.loads.pop(lane, None)
        loads = own.roster.loads.get(lane)
        if loads is None or not loads.mark.matches(mark):
            loads = own.roster.loads[lane] = ResumeVotes(mark)
        if seat:
            loads.sessions[seat] = session

    def _make(
        self,
        move: SeekPlan,
        lane: str,
        session: Session,
        plan: wire.TaskConfig,
        seat: wire.RankId | None,
    ) -> None:
        dealer = move.dealer
        roster, task = dealer.roster, dealer.task
        apart = seat and task.plan.ranked and plan.ranked and move.way == "finish"
        lanes = [it for it in roster.lanes.values() if it.name == lane or not apart]
        error = LeaseLost(
            f"{show_seat(seat, plan) if seat else 'the feed'} of {task} in {dealer.partition} has "
            "loaded a state: load it on every rank, or open a new stream to go on from there"
        )
        roster.evict([member for it in lanes for member in it.members], error)
        for step in move.steps:
            self._finish(dealer, lane, step, session)
        for it in lanes:
            roster.void(it)
        roster.loads.pop(lane, None)
        if move.way != "finish":
            roster.reset()
            dealer.use(None)
            self._ledger.apply(facts.TaskRepositioned(task.key, move.mark))
        if move.way == "feed again":
            self._refeeding.seek(dealer.partition, task, move.mark)

    def _finish(self, dealer: TaskScheduler, lane: str, id: int, session: Session) -> None:
        task, apply = dealer.task, self._ledger.apply
        if step := task.steps.get(id):
            dealer.roster.resumed.pop(id, None)
            if step.number is None:
                apply(facts.StepStarted(task.key, id))
            apply(facts.RowsFinished(task.key, id))
            apply(facts.StepRetired(task.key, id))
            return
        dealer.roster.undo(list(task.unstarted.values()))  # they may hold the rows that came back
        returned = task.progress[lane].trail[id].returned
        assert returned is not None
        slots = task.table.slots_of(returned)
        ids = task.table.ids[slots[task.states[slots] < LEASED]]
        apply(facts.UndoneStepCounted(task.key, lane, id, ids))
        if again := len(returned) - len(ids):
            text = f"{again} rows that this state of {task} counts were cleared, or yielded again"
            session.send(wire.Notice(f"{text}, before it was loaded"))


def _steps_alike(one: wire.TaskConfig, other: wire.TaskConfig) -> bool:
    terms = attrgetter("step_size", "sampler", "sampler_options")
    return bool(terms(one) == terms(other))


def _competitors_have_begun(dealer: TaskScheduler, mark: wire.Watermark) -> bool:
    """Whether others are at work since this very state. They are never evicted for another."""
    roster, task = dealer.roster, dealer.task
    if all(member.session.expiry for member in roster.members.values()):
        return False
    loads = roster.loads.get("")
    if mark.matches(loads.mark if loads else task.progress[""].finished):
        return True
    raise ConfigError(
        f"{task} in {dealer.partition} has other consumers, which did not load this state: load "
        "the same one in each, before any iterates, or restore a checkpoint of the queue first"
    )


def _check_agreement(
    dealer: TaskScheduler, lane: str, wanted: wire.TaskPosition, own: wire.RankId
) -> None:
    """Refuse a state other than the one from which this rank's peers are starting."""
    task, roster = dealer.task, dealer.roster
    loads = roster.loads.get(lane)
    holders = roster.lanes[lane].holders if lane in roster.lanes else {}
    if loads is None or task.plan != wanted.plan or own in holders:
        return
    if task.key == wanted.task and loads.mark.matches(wanted.mark):
        return
    for seat, session in loads.sessions.items():
        holder = holders.get(seat)
        peer = holder.session if holder and (holder.attached or holder.ended) else session
        if seat != own and peer and not peer.expiry:
            raise ConfigError(
                f"{show_seat(own, task.plan)} of task {task.key[1]!r} in "
                f"{dealer.partition} loads {show(wanted.mark, wanted.task)}, but "
                f"{show_seat(seat, task.plan)} has loaded another state, "
                f"{show(loads.mark, task.key)}: load the same one on every rank"
            )


def _is_in_use(dealer: TaskScheduler, name: str, seat: wire.RankId | None, first: bool) -> bool:
    """Whether the lane has traces of an earlier run, which would make this seat skip steps."""
    roster, task = dealer.roster, dealer.task
    if not task.plan.ranked:
        return bool(roster.members)
    holders = roster.lanes[name].holders if name in roster.lanes else {}
    if seat in holders or any(seat in step.acked for step in task.steps_in(name)):
        return True
    return first and any(it.session.expiry or not it.attached for it in holders.values())
