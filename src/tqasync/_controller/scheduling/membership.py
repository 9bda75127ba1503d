"""Tracks a task's members and cohorts, and undoes the steps that departed members leave behind.

A member is one consumer. A cohort is the members that go through one sequence of steps together.

1. Rows of a cohort that one competitor has to itself are settled one by one. When it goes, for
   whatever reason, its steps are undone and their rows go to the others.
2. Any other step is done when every rank has settled its share. A member that leaves in good
   order keeps its acks, and the others go on.
3. When such a member is lost, its cohort breaks: the others are evicted and partial acks are void.
   Lockstep steps then wait for the next members as they are; other steps are undone.
4. A member that leaves with yielded rows may have been stopped by `break` or by an exception. It
   counts as lost once its process dies or fails, another process comes back to its cohort, or
   anyone comes back to a lockstep cohort that all have left before its end.
5. A loaded state may count the steps that a cohort left unfinished, so nothing judges them before a
   member asks for one. Even outside lockstep, a restore or a load holds them back until then,
   as does the last member of a task that draws with replacement.
"""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from collections.abc import Set as AbstractSet
from dataclasses import dataclass, field
from itertools import compress, dropwhile, repeat
from math import inf
from operator import ne

import numpy as np

from tqasync import _wire as wire
from tqasync._controller.scheduling.timing import StepTimer
from tqasync._controller.sessions import Departure, ParkedRequest, Session
from tqasync._controller.state import (
    Lease,
    Ledger,
    Mask,
    MemberRecord,
    Partition,
    Slots,
    Step,
    Task,
    facts,
)
from tqasync._controller.timers import Timer
from tqasync._formatting import bounded, show_error
from tqasync.errors import Error, LeaseLost

_MOST_REVOKED = 64


@dataclass(slots=True, eq=False)
class Cohort:
    """The members that share one sequence of steps. `size` of them must settle each step.

        no rank          a cohort for each consumer, of size one
        dp_size=None     a cohort for each dp_rank, with a member for each replica
        lockstep         one cohort, with a member for each dp_rank and replica
        replicas=None    as with a rank, but of no fixed size: steps never finish

    The ledger's `Task` says who holds each rank id, who has departed, and whether it is closed.
    """

    name: str
    size: int | None
    members: dict["Member", None] = field(default_factory=dict)

    by_rank_id: dict[wire.RankId, "Member"] = field(default_factory=dict)
    """The last member to join with each rank id. The ledger says which of them still hold it."""

    @staticmethod
    def name_for(stream: str, config: wire.TaskConfig, rank_id: wire.RankId) -> str:
        if config.lockstep:
            return ""
        return f"dp_rank {rank_id[0]}" if config.ranked else stream


@dataclass(slots=True, eq=False)
class Member:
    """One consumer of a task: its record, and what only a running controller knows of it."""

    record: MemberRecord
    session: Session
    cohort: Cohort

    queue: deque[Step] = field(default_factory=deque)
    """The cohort's steps that this member has yet to begin. The first `offered` were sent."""

    offered: int = 0
    step: int | None = None  # the number of the last that it began
    timer: StepTimer = field(default_factory=StepTimer)
    revoked: int = 0  # offers taken back since it last asked
    ahead: int = 0  # as it last said in a `Next` or an `Ack`
    extra: int = 0  # its credit beyond `prefetch`
    recalled_at: float | None = None  # until it answers
    may_be_frozen: bool = False  # rows were taken back from it, and it gets none until it answers
    warned_of_return: bool = False  # of rows that came back after its end
    lease_timers: dict[int, Timer] = field(default_factory=dict)  # see `lease_timers.py`
    asking: ParkedRequest | None = None
    max_wait_timer: Timer | None = None  # runs for `max_wait`
    kept_open_by: str | None = None  # the partition whose groups may consume its cohort's rows
    has_deadlines: bool = False  # whether a group with a deadline has asked for rows of it
    refused: Error | None = None
    """The fault of the step that it last asked for, which its peers are bound to meet too."""

    recipe: wire.Recipe | None = None  # the last that it was sent

    stream: str = field(init=False)
    params: wire.ConsumerParams = field(init=False)
    leases: dict[int, Lease] = field(init=False)
    joined_at: float = field(init=False)

    def __post_init__(self) -> None:
        record = self.record  # which never replaces these three
        self.stream, self.params, self.leases = record.stream, record.params, record.leases
        self.joined_at = self.session.clock.now

    def __str__(self) -> str:
        return f"a consumer in process {wire.show_process(self.session.process)}"

    @property
    def ended(self) -> bool:
        return self.record.ended

    @property
    def host(self) -> str:
        return self.session.host

    @property
    def lag(self) -> int:
        """How many steps others in its cohort have begun, and it has not."""
        return bisect_left(self.queue, True, key=lambda step: step.number is None)

    @property
    def attached(self) -> bool:
        return self in self.cohort.members

    @property
    def credit(self) -> int:
        """How many steps it may have on offer. Offers must not pile up for one that has stopped."""
        ahead = self.params.prefetch + self.extra if self.revoked < _MOST_REVOKED else 0
        credit = 0 if self.record.ended else ahead + (self.asking is not None)
        limit = self.params.max_steps
        return credit if limit is None else min(credit, limit - self.record.begun)

    @property
    def last_allowed(self) -> int:
        """The id of the last step that it has begun, or may have begun by consent."""
        consented = self.record.consented
        return self.queue[consented - 1].id if consented else self.record.latest

    @property
    def has_consumed(self) -> bool:
        """Whether a put has consumed some rows of a share that is not yet settled."""
        steps = (lease.step for lease in self.leases.values())
        return any(not step.consumed.isdisjoint(self.record.positions(step)) for step in steps)

    @property
    def stopped_by_fault(self) -> bool:
        """Whether it has settled every step before one that it was refused."""
        return bool(self.refused and not self.leases and self.queue and self.queue[0].fault)

    def has_only_joined(self, mark: wire.Watermark | None = None) -> bool:
        """Whether it has done nothing that keeps it from starting anew, at `mark` if given."""
        loaded = self.record.loaded
        has_other_state = loaded is not None and mark is not None and not loaded.matches(mark)
        return not (self.record.has_taken_part or has_other_state)

    def set_ahead(self, steps: int) -> None:
        """Note how many steps it takes in a moment. One with limited leases must ask for each."""
        params = self.params
        may_be_quick = params.prefetch and params.max_unacked is None and not params.lease_timeout
        self.ahead = max(min(steps, wire.MAX_AHEAD), 0) if may_be_quick else 0
        if self.extra > self.ahead:
            self.extra = self.ahead

    def may_take(self, rows: int) -> bool:
        limit, unacked = self.params.max_unacked, self.record.unacked
        return limit is None or not unacked or unacked + rows <= limit

    def recall(self) -> None:
        """Ask it to give up any consent, and to answer."""
        if self.recalled_at is None:
            self.recalled_at = self.session.clock.now
            self.session.send(wire.Recall(self.stream, self.recalled_at))

    def stop_lease_timer(self, step: int) -> None:
        self.session.clock.cancel(self.lease_timers.pop(step, None))

    def stop_asking(self) -> ParkedRequest | None:
        """Detach and return the member's parked request for a step, if it has one."""
        parked, self.asking = self.asking, None
        self.timer.answered = self.session.clock.now
        self.session.clock.cancel(self.max_wait_timer)
        return parked


def show_rank_id(rank_id: wire.RankId, config: wire.TaskConfig) -> str:
    dp_rank, replica = rank_id
    return f"dp_rank {dp_rank}" + ("" if config.replicas == 1 else f" replica {replica}")


class Membership:
    """One task's members and cohorts."""

    def __init__(self, ledger: Ledger, partition: Partition, task: Task) -> None:
        self._partition = partition
        self._ledger = ledger
        self.task = task
        self.members: dict[str, Member] = {}
        self.cohorts: dict[str, Cohort] = {}
        self.dirty: dict[Member, None] = {}
        """Members whose situation has changed, for the scheduler to look at."""

        self.resumed: set[int] = set()
        """Steps that a restart found unfinished, and that nobody has begun again."""

        self.held: dict[Cohort, None] = {}
        """Cohorts outside lockstep that keep their steps, by rule 5."""

        self.departure: Departure | None = None
        """How the last member left."""

    @property
    def rowwise(self) -> bool:
        """Whether each member has a cohort to itself."""
        return not self.task.config.lockstep and self.task.config.replicas == 1

    def holder(self, cohort: str, rank_id: wire.RankId) -> Member | None:
        """The member that has a rank id, or had it last."""
        is_held = rank_id in self.task.rank_holders.get(cohort, ())
        return self.cohorts[cohort].by_rank_id[rank_id] if is_held else None

    def holders(self, cohort: str) -> list[Member]:
        held = self.task.rank_holders.get(cohort, ())
        return [self.cohorts[cohort].by_rank_id[rank_id] for rank_id in held]

    def departed(self, cohort: str) -> set[wire.RankId]:
        return self.task.departed.get(cohort, set())

    def has_taken_part(self, cohort: str, rank_id: wire.RankId) -> bool:
        """Whether any member with this rank id has taken part, since the rank was last reset."""
        holder = self.holder(cohort, rank_id)
        return rank_id in self.departed(cohort) or bool(holder and holder.record.has_taken_part)

    def mark_dirty(self, member: Member) -> None:
        self.dirty[member] = None
        self._ledger.dirty[self.task.key[0]] = None

    # Joining and leaving

    def join(self, session: Session, request: wire.Join) -> wire.Watermark:
        """Attach a consumer, and return the watermark of the steps that come before its first."""
        config, stream, params = self.task.config, request.stream, request.params
        if session.id in self._ledger.evictions:
            self._ledger.apply(facts.EvictionNoted(session.id, None))
        name = Cohort.name_for(stream, config, params.rank_id)
        if not config.ranked:
            name = next((cohort.name for cohort in self.held if not cohort.members), name)
        if cohort := self.cohorts.get(name):
            self._break_if_replaced(cohort, params.rank_id, session)
        cohort = self.cohort(name)
        steps = self.task.steps_in(name)
        if not steps and all(member.ended for member in cohort.members):
            self.close(cohort, False)
        joined = facts.MemberJoined(self.task.key, stream, session.id, params, name, request.loaded)
        self._ledger.apply(joined)
        self._attach(self.task.member_records[stream], session)
        acked = (step.mark for step in steps if params.rank_id in step.acked)
        return sum(acked, self.task.progress[name if config.ranked else ""].finished)

    def restarted_peers(self, request: wire.Join) -> list[Member]:
        """The peers that have only joined, and did so after this rank's member was disconnected.

        They belong to the newcomer's run, and so must outlast the break that its coming causes.
        """
        rank_id = request.params.rank_id
        holder = self.holder(Cohort.name_for(request.stream, self.task.config, rank_id), rank_id)
        if not (holder and holder.attached and holder.session.expiry):
            return []
        return [
            peer
            for peer in holder.cohort.members
            if peer.joined_at > holder.session.disconnected_since
            and not peer.session.expiry
            and peer.has_only_joined()
        ]

    def cohort(self, name: str) -> Cohort:
        """The cohort of this name, which appears on first use."""
        config = self.task.config
        size = config.replicas and config.replicas * config.shares
        return self.cohorts.setdefault(name, Cohort(name, size))

    def _attach(self, record: MemberRecord, session: Session) -> None:
        cohort, rank_id = self.cohort(record.cohort), record.params.rank_id
        member = Member(record, session, cohort)
        if record.stream in self.task.member_records:
            ahead = (step for step in self.task.steps_in(cohort.name) if step.id > record.latest)
            member.queue = deque(step for step in ahead if rank_id not in step.acked)
            self.members[record.stream] = member
            cohort.members[member] = None
            self.mark_dirty(member)
        if cohort.size:
            cohort.by_rank_id[rank_id] = member

    def close(self, cohort: Cohort, closed: bool = True) -> None:
        """Give a cohort no further step, since a member was told of the end; or reopen it."""
        if (cohort.name in self.task.closed) != closed and self.cohorts.get(cohort.name) is cohort:
            self._ledger.apply(facts.CohortClosed(self.task.key, cohort.name, closed))
            self.dirty.update(cohort.members if closed else {})

    def rebuild(self, session_of: Callable[[MemberRecord], Session]) -> None:
        """Rebuild the members from the records of a ledger that was loaded."""
        task = self.task
        for record in task.all_member_records():
            self._attach(record, session_of(record))
        for cohort in map(self.cohort, {*task.cohorts, *self.cohorts}):
            latest = max((member.last_allowed for member in cohort.members), default=inf)
            started = (step for step in task.steps_in(cohort.name) if step.number is not None)
            self.resumed |= {step.id for step in started if step.id > latest and not step.acked}

    def reset_vacant_cohorts(self) -> None:
        """Reset each rebuilt cohort in which nobody holds a rank id. Its votes still count."""
        for cohort in list(self.cohorts.values()):
            if cohort.size and not self.holders(cohort.name):
                self.hold(cohort)
                self._reset_steps(cohort)

    def _break_if_replaced(self, cohort: Cohort, rank_id: wire.RankId, session: Session) -> None:
        """Break the cohort if a newcomer with this rank id shows that a member was lost."""
        holder = self.holder(cohort.name, rank_id)
        if holder is None:
            return
        if holder.attached:
            self._break(holder, "was replaced by a newcomer with the same rank")
        elif holder.session.process != session.process or self._all_have_left(cohort):
            for other in self.holders(cohort.name):
                if other.session.expiry if other.attached else other.leases:
                    self._break(other, "stopped in the middle of a step, and the job restarted")
                    return

    def _all_have_left(self, cohort: Cohort) -> bool:
        """Whether all lockstep ranks have left before their end, and so will all come back."""
        left = [each for each in self.holders(cohort.name) if not each.attached and not each.ended]
        return self.task.config.lockstep and len(left) == cohort.size

    def leave(self, member: Member, lost: str | None = None, error: str | None = None) -> None:
        """Detach a member. `lost` says what happened to it, unless it left in good order.

        `error` is the exception that it left with, if that is known.
        """
        cohort = member.cohort
        if member.stopped_by_fault:  # its peers go on to the same step, and raise there
            lost = None
        self.departure = member.session.departure(lost, finished=member.ended)
        self.detach(member)
        if self.task.replays and self.rowwise and not self.members:
            self.hold(cohort)  # since the draws of its steps cannot be made again
        if cohort.size is None:
            self.retire_cleared()
        elif lost or self.rowwise or member.has_consumed:
            how = "a step partly consumed" if member.has_consumed else "rows that it had not acked"
            self._break(member, lost or f"left with {how}", error)
        elif not (cohort.members or self.task.config.lockstep or cohort in self.held):
            self.undo([step for step in self.task.steps_in(cohort.name) if not step.acked])
        self.undo_cleared()

    def end_session(self, session: Session, lost: str | None) -> None:
        """Remove the members of a session that has ended."""
        for member in [member for member in self.members.values() if member.session is session]:
            if member.attached:
                self.leave(member, lost)
        for cohort in list(self.cohorts.values()) if lost else ():
            for holder in self.holders(cohort.name):
                if holder.session is session and holder.leases:
                    self._break(holder, str(lost))
                    break

    def evict(self, members: Iterable[Member], error: Error) -> None:
        """Detach these members, and send each the error."""
        for member in list(members):
            versions = [lease.step.version for lease in member.leases.values()]
            if versions and member.session.id in self._ledger.sessions:
                held = self._partition.name, min(versions)
                self._ledger.apply(facts.EvictionNoted(member.session.id, held))
            member.session.send(wire.Evict(member.stream, wire.ErrorInfo.of(error)))
            if parked := member.stop_asking():
                parked.fail(error)
            self.detach(member)

    def time_out(self, member: Member, error: Error, cause: str) -> None:
        """Evict a competitor that has held a step for too long, and give its rows to the others."""
        why = "held a step past its lease_timeout"
        self.departure = member.session.departure(why)
        for lease in member.leases.values():
            self.fence(lease, lease.pending, cause)
            lease.prompts = frozenset()  # so that `_break` gives them no other cause
        self.evict([member], error)
        self._break(member, why, show_error(error))

    def reset(self, *, keep_steps: bool = False) -> None:
        """Forget all cohorts, and undo their steps. Any attached member must be disconnected.

        With `keep_steps`, lockstep steps that are all whole stay for the next members.
        """
        while self.members:
            self.leave(next(iter(self.members.values())), "lost its connection")
        steps = list(self.task.steps.values())
        if not (keep_steps and all(step.is_whole for step in steps)):
            self.undo(steps)
        self.resumed = set(self.task.steps)
        for name in self.cohorts:
            self._ledger.apply(facts.AcksReset(self.task.key, name))
        self.cohorts.clear()
        self.held.clear()
        for name, votes in list(self.task.votes.items()):
            if votes.by_rank_id or not keep_steps:  # a feed's state holds for any number of ranks
                self.clear_votes(name)

    def clear_votes(self, cohort: str) -> None:
        """Forget the loaded state from which a cohort was starting, if there is one."""
        if cohort in self.task.votes:
            self._ledger.apply(facts.VotesCleared(self.task.key, cohort))

    def detach(self, member: Member) -> None:
        """Remove a member, and leave its cohort's steps as they are."""
        if parked := member.stop_asking():
            parked.answer(wire.End(parked.request))
        self._ledger.apply(facts.MemberLeft(self.task.key, member.stream))
        del self.members[member.stream], member.cohort.members[member]
        member.queue.clear()
        for step in list(member.lease_timers):
            member.stop_lease_timer(step)
        self.mark_dirty(member)

    def _break(self, lost: Member, why: str, cause: str | None = None) -> None:
        """Evict a lost member's peers, count its failed deliveries, and reset its cohort."""
        task, cohort = self.task, lost.cohort
        if cohort.members:
            who = show_rank_id(lost.params.rank_id, task.config)
            error = LeaseLost(
                f"{who} of {task} in partition {task.key[0]!r} {why}; "
                "open a new stream on every rank to resume at the first unfinished step"
            )
            self.evict(cohort.members, lost.refused or error)
        for lease in lost.leases.values():
            # Their groups may run on elsewhere. A step that stays must not be fenced off.
            if (
                (prompts := lease.prompts & lease.pending)
                and self.rowwise
                and cohort not in self.held
            ):
                self.fence(lease, prompts, "their stream has closed")
            self.count_failure(lease.step, lease.pending - lease.waiting, cause or f"{lost} {why}")
        self.reset_cohort(cohort)

    def reset_cohort(self, cohort: Cohort) -> None:
        """Have the next members of an empty cohort start at its first unfinished step."""
        self.clear_votes(cohort.name)
        self._reset_steps(cohort)

    def _reset_steps(self, cohort: Cohort) -> None:
        task = self.task
        self._ledger.apply(facts.AcksReset(task.key, cohort.name))
        steps = task.steps_in(cohort.name)
        keeps = task.config.lockstep or (steps and cohort in self.held)
        if keeps and all(step.is_whole for step in steps):
            self.resumed.update(step.id for step in steps)
        else:
            self.undo(steps)
            self.held.pop(cohort, None)
            self.cohorts.pop(cohort.name, None)

    def vacate(self, cohort: str, rank_id: wire.RankId, error: Error) -> None:
        """Have a rank's next member start at the first unfinished step. Its peers go on."""
        if holder := self.holder(cohort, rank_id):
            self.evict([holder] if holder.attached else (), error)
            self._ledger.apply(facts.RankVacated(self.task.key, rank_id, cohort))

    # Holding steps back

    def hold(self, cohort: Cohort) -> None:
        """Have a cohort that is losing its last member keep its steps, by rule 5."""
        if not self.task.config.lockstep:
            self.held[cohort] = None

    def stop_holding(self) -> bool:
        """Once a member asks for a step, undo the held steps that no loaded state goes on with.

        Where ranks load states of their own, one that has yet to ask keeps its steps. Returns
        whether any step was undone.
        """
        asking = {member.cohort for member in self.members.values() if member.asking}
        if not asking:
            return False
        if self.task.votes:
            self.held = {cohort: None for cohort in self.held if cohort not in asking}
        return not (self.task.votes and self.task.config.ranked) and self.undo_held()

    def undo_held(self) -> bool:
        """Undo the held steps, with the unstarted ones to keep the order. Returns if any were."""
        held, self.held = self.held, {}
        names = {cohort.name for cohort in held}
        steps = self.task.steps.values() if held else ()
        self.undo([step for step in steps if step.cohort in names or step.number is None])
        for cohort in held:
            if not cohort.members:
                self.reset_cohort(cohort)
        return bool(held)

    # Judging steps

    def is_current(self, step: Step) -> bool:
        """Whether forming the step now would give the same one."""
        table = self.task.table
        slots, found = table.search(step.ids)
        return (
            not self._has_cleared_rows(step)
            and np.array_equal(table.cells_at(slots[found], step.fields), step.cells[found])
            and not self._has_new_tags(step, slots, found)
            and not self._is_invalid(step)
        )

    def _has_new_tags(self, step: Step, slots: Slots, found: Mask) -> bool:
        """Whether tags have changed that nobody has been given. A replay's change at every step."""
        if not step.fault and (step.number is not None or self.task.replays):
            return False
        now = self.task.table.values("tags", slots[found]) or repeat(None)
        then = compress(step.row_metadata.tags or repeat(None), found)
        return any(map(ne, then, now))

    def _has_cleared_rows(self, step: Step) -> bool:
        """Whether some of a step's rows are gone, other than a replay buffer's oldest.

        A draw outlasts the eviction of its row, and could not be made again.
        """
        task, table = self.task, self.task.table
        gone = step.ids[~table.search(step.ids)[1]]
        if len(gone) and task.replays and task.dropped["evicted"] and table.rows:
            gone = gone[gone > table.ids[table.first()]]
        return bool(len(gone))

    def _is_invalid(self, step: Step) -> bool:
        if self.task.grouped and any(group and group.broken for group in step.groups or ()):
            return True
        return self._is_stale(step)

    def _is_stale(self, step: Step) -> bool:
        floor = self._partition.oldest_allowed
        if min(step.row_metadata.versions or [0]) < floor:
            return True
        return bool(floor) and bool(self._partition.stale(self.task.table.slots_of(step.ids)).any())

    def undo_invalid(self) -> bool:
        """Undo the steps that may no longer start, with those behind them to keep the order."""
        ahead = self.task.unstarted.values()
        return self.undo(list(dropwhile(lambda step: not self._is_invalid(step), ahead)))

    def undo_cleared(self) -> None:
        """Undo steps that pin cleared rows, if held or of lockstep ranks that have all left."""
        task = self.task
        held = (step for cohort in self.held for step in task.steps_in(cohort.name))
        if any(map(self._has_cleared_rows, held)):
            self.undo_held()
        if task.config.lockstep and not self.members:
            ahead = task.unstarted.values()
            self.undo(list(dropwhile(lambda step: not self._has_cleared_rows(step), ahead)))

    def undo_draws(self) -> None:
        """Undo the unstarted steps once a draw has come back.

        The draw is refunded to its row, whose last draw may be in a later step.
        """
        task = self.task
        if task.replays and task.changes and any(map(len, task.changes.returned)):
            self.undo(list(task.unstarted.values()))

    def readers_of(self, step: Step) -> Iterable[Member]:
        cohort = self.cohorts.get(step.cohort)
        return cohort.members if cohort else ()

    # Giving rows back

    def with_their_groups(self, step: Step, positions: set[int]) -> set[int]:
        if not self.task.grouped:
            return positions
        return step.rows_of(step.groups_at(positions.difference(step.padding)))

    def fence(self, lease: Lease, positions: AbstractSet[int], cause: str) -> None:
        """Have later acks and updates of these rows under this lease raise `LeaseLost`."""
        ids = lease.step.ids[sorted(set(positions).difference(lease.step.padding))]
        self._ledger.apply(facts.LeaseFenced(self.task.key, lease.step.id, ids, cause))

    def count_failure(self, step: Step, positions: set[int], error: str | None = None) -> None:
        """Count a failed delivery, and drop the rows that have reached `max_deliveries`."""
        task, limit = self.task, self.task.config.max_deliveries
        if limit is None or step.id not in task.steps:
            return
        chosen = np.array(sorted(self.with_their_groups(step, positions) - step.consumed), np.intp)
        chosen = step.leasing(chosen[step.open[chosen]])
        self._ledger.apply(facts.DeliveryFailed(task.key, step.ids[chosen]))
        slots, found = task.table.search(step.ids[chosen])
        if failed := chosen[found & (task.failures[slots] >= limit)].tolist():
            self._ledger.apply(
                facts.RowsFinished(task.key, step.id, failed, "failed", bounded(error))
            )

    def without_consent(self, steps: Iterable[Step]) -> Iterator[Step]:
        """Those of these steps that no member has consent to begin."""
        holders = [self.members[stream] for stream in self.task.consenting]
        last = max((member.last_allowed for member in holders), default=-1)
        cohort = holders[0].cohort.name if holders else None  # only one ever has consent
        return (step for step in steps if step.id > last or step.cohort != cohort)

    def undo(self, steps: list[Step]) -> bool:
        """Revoke steps that no attached member has begun, and return their rows to the sampler.

        A step under consent stays, as if it had started. Returns whether any was undone.
        """
        key = self.task.key
        if self.task.consenting:
            steps = list(self.without_consent(steps))
        for step in steps:
            self.resumed.discard(step.id)
            for member in self.readers_of(step):
                if step not in member.queue:  # its rank acked the step before a restart
                    continue
                if member.queue.index(step) < member.offered:
                    member.offered -= 1
                    member.revoked += 1
                    member.session.send(wire.Revoke(member.stream, step.id))
                member.queue.remove(step)
                self.mark_dirty(member)
            stale = step.number is not None and self._is_stale(step)
            if step.consumed:
                self._ledger.apply(facts.RowsFinished(key, step.id, sorted(step.consumed)))
            self._ledger.apply(facts.RowsReturned(key, step.id))
            self._ledger.apply(facts.StepRetired(key, step.id, undone=True, stale=stale))
        return bool(steps)

    def retire_cleared(self, steps: Iterable[Step] | None = None) -> None:
        """Under `replicas=None`, end the steps whose rows are gone and that nobody is reading."""
        if self.task.config.replicas is not None:
            return
        for step in list(self.task.steps.values() if steps is None else steps):
            if len(self.task.table.slots_of(step.ids)):
                continue
            readers = self.cohorts[step.cohort].members
            if not any(step.id in member.leases or step in member.queue for member in readers):
                self._ledger.apply(facts.StepRetired(self.task.key, step.id))
