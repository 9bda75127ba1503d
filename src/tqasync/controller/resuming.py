"""The rules for `load_state_dict`, which takes a task to the position that a state marks.

1. If the task's finished steps, with some of those that follow, add up to the mark, then those are
   finished too. That needs nothing of the sampler.
2. Otherwise a lockstep task whose sampler has an `Order` starts again, and its pool passes over
   the rows that the mark covers. It is refused if they cannot be the rows that the mark counts.
3. Later epochs go back to their start in the same way.

No lockstep step finishes without every seat. A rank that loads late thus finds the task where the
first one put it, and a task that has moved on shows that the job has been restarted since.
"""

from typing import NamedTuple

from tqasync import wire
from tqasync.controller import facts
from tqasync.controller.consumers import Consumers
from tqasync.controller.dealer import Dealer
from tqasync.controller.ledger import Ledger
from tqasync.controller.members import Lane, Loads, show_seat
from tqasync.controller.progress import covered
from tqasync.controller.sessions import Session
from tqasync.controller.task import LEASED, SETTLED, Task
from tqasync.errors import ConfigError, LeaseLost
from tqasync.samplers.order import Order


class Move(NamedTuple):
    dealer: Dealer
    mark: wire.Mark
    steps: list[int] | None
    """Those to finish, or None if the task has to start again."""


class Resuming:
    def __init__(self, ledger: Ledger, consumers: Consumers) -> None:
        self._ledger = ledger
        self._consumers = consumers

    def load(self, session: Session, request: wire.Load) -> None:
        key, plan, consumers = request.task, request.plan, self._consumers
        lane = Lane.name_for("", plan, wire.Terms(request.seat))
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
        if not plan.ranked and _competitors_have_begun(own, request.mark):
            return
        for dealer in passes.values():
            _check_agreement(dealer, lane, request)

        later = [dealer for epoch, dealer in passes.items() if epoch > key[2]]
        moves = [_move(dealer, lane, wire.Mark(), plan, order) for dealer in later]
        moves.append(_move(own, lane, request.mark, plan, order))
        first = lane not in own.roster.loads
        for move in moves:
            if move.steps != [] or _is_in_use(move.dealer, lane, request.seat, first):
                self._make(move, lane, session, request)
        consumers.prepare(session, key, plan)
        for dealer in passes.values():
            if dealer is not own:
                dealer.roster.loads.pop(lane, None)
        own.roster.loads.setdefault(lane, Loads(request.mark)).sessions[request.seat] = session

    def _make(self, move: Move, lane: str, session: Session, request: wire.Load) -> None:
        roster, task = move.dealer.roster, move.dealer.task
        lanes = [lane] if task.plan.ranked and request.plan.ranked else list(roster.lanes)
        error = LeaseLost(
            f"{show_seat(request.seat, request.plan)} of {task} in partition {task.key[0]!r} has "
            "loaded a state: load it on every rank, or open a new stream to go on from there"
        )
        roster.evict([it for it in roster.members.values() if it.lane.name in lanes], error)
        for step in move.steps or ():
            self._finish(move.dealer, lane, step, session)
        for it in [it for it in roster.lanes.values() if it.name in lanes]:
            roster.void(it)
        roster.loads.pop(lane, None)
        if move.steps is None:
            roster.reset()
            move.dealer.use(None)
            self._ledger.apply(facts.Moved(task.key, move.mark))

    def _finish(self, dealer: Dealer, lane: str, id: int, session: Session) -> None:
        task, apply = dealer.task, self._ledger.apply
        if step := task.steps.get(id):
            dealer.roster.resumed.pop(id, None)
            if step.number is None:
                apply(facts.Started(task.key, id))
            apply(facts.Finished(task.key, id))
            apply(facts.Retired(task.key, id))
            return
        dealer.roster.undo(list(task.unstarted.values()))  # they may hold the rows that came back
        returned = task.progress[lane].trail[id].returned
        assert returned is not None
        slots = task.table.slots_of(returned)
        ids = task.table.ids[slots[task.states[slots] < LEASED]]
        apply(facts.Recounted(task.key, lane, id, ids))
        if again := len(returned) - len(ids):
            text = f"{again} rows that this state of {task} counts were cleared, or yielded again"
            session.send(wire.Notice(f"{text}, before it was loaded"))


def _competitors_have_begun(dealer: Dealer, mark: wire.Mark) -> bool:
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


def _check_agreement(dealer: Dealer, lane: str, request: wire.Load) -> None:
    """Refuse a state other than the one from which this rank's peers are starting."""
    task, roster = dealer.task, dealer.roster
    loads = roster.loads.get(lane)
    holders = roster.lanes[lane].holders if lane in roster.lanes else {}
    if loads is None or task.plan != request.plan or request.seat in holders:
        return
    if task.key == request.task and loads.mark.matches(request.mark):
        return
    for seat, session in loads.sessions.items():
        peer = holders[seat].session if seat in holders else session
        if seat != request.seat and peer and not peer.expiry:
            raise ConfigError(
                f"{show_seat(request.seat, task.plan)} of task {task.key[1]!r} in "
                f"{dealer.partition} loads {_show(request.mark, request.task)}, but "
                f"{show_seat(seat, task.plan)} has loaded another state, "
                f"{_show(loads.mark, task.key)}: load the same one on every rank"
            )


def _is_in_use(dealer: Dealer, name: str, seat: wire.Seat, first: bool) -> bool:
    """Whether the lane has traces of an earlier run, which would make this seat skip steps."""
    roster, task = dealer.roster, dealer.task
    if not task.plan.ranked:
        return bool(roster.members)
    holders = roster.lanes[name].holders if name in roster.lanes else {}
    if seat in holders or any(seat in step.acked for step in task.steps_in(name)):
        return True
    return first and any(it.session.expiry or not it.attached for it in holders.values())


def _move(dealer: Dealer, lane: str, mark: wire.Mark, plan: wire.Plan, order: Order | None) -> Move:
    task = dealer.task
    steps = _steps_up_to(task, lane, mark)
    if steps is None and (obstacle := _obstacle(dealer, mark, plan, order)):
        raise ConfigError(
            f"task {task.key[1]!r} in {dealer.partition} cannot go from "
            f"{_show(task.progress[lane].finished, task.key)} to the state's position, "
            f"{_show(mark, task.key)}: {obstacle}; restore a checkpoint of the queue first, "
            "one that was taken together with the state"
        )
    return Move(dealer, mark, steps)


def _steps_up_to(task: Task, lane: str, mark: wire.Mark) -> list[int] | None:
    """The unfinished steps that a mark counts; None if it counts others, or too few."""
    progress = task.progress[lane]
    ahead = [(id, tread.mark) for id, tread in progress.trail.items()]
    ahead += [(it.id, it.mark) for it in task.unstarted.values() if task.count_of(it) == lane]
    ahead = ahead[: max(mark.steps - progress.finished.steps, 0)]
    reached = sum((it for _, it in ahead), progress.finished)
    return [id for id, _ in ahead] if reached.matches(mark) else None


def _obstacle(dealer: Dealer, mark: wire.Mark, plan: wire.Plan, order: Order | None) -> str | None:
    """Why starting again would not lead to exactly the rows that a mark counts."""
    partition, task, table = dealer.partition, dealer.task, dealer.task.table
    if not plan.lockstep:
        return "only ranks in lockstep can be moved, such as a lone rank=Rank(0, 1)"
    if order is None:
        return f"sampler {plan.sampler!r} cannot repeat its steps, as 'fifo' and 'shuffle' can"
    gone = task.done + task.dropped.total() - task.count(SETTLED)
    slots = table.live()
    slots = slots[covered(table, slots, order, mark)]
    fields = partition.resolve(plan.fields)
    ready = int(table.having(slots, fields).sum()) if fields else 0
    if gone + ready > mark.rows:
        if gone:
            return "rows that come after it have been freed or cleared"
        return "its rows were taken in an order that depended on timing"
    if gone + len(slots) < mark.rows and (partition.sealed or table.placed >= mark.reach):
        return f"it counts {mark.rows} rows, of which only {gone + len(slots)} are known here"
    return None


def _show(mark: wire.Mark, key: wire.TaskKey) -> str:
    return f"step {mark.steps} of epoch {key[2]}"
