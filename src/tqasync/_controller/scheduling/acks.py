"""What becomes of rows when a member acks, consumes or releases them, by the roster's rules."""

from collections.abc import Iterable

from tqasync import _wire as wire
from tqasync._controller.scheduling.members import Member
from tqasync._controller.scheduling.membership import Membership
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.members import Lease


class AckHandler:
    def __init__(self, ledger: Ledger, membership: Membership) -> None:
        self._ledger = ledger
        self._membership = membership
        self._task = membership.task

    def ack(self, member: Member, step: int, positions: Iterable[int] | None = None) -> None:
        if lease := member.leases.get(step):
            chosen = lease.pending if positions is None else lease.pending.intersection(positions)
            if self._membership.rowwise:
                some = None if chosen == lease.pending else self._finished_by(lease, chosen)
                self._ledger.apply(facts.RowsFinished(self._task.key, step, some))
            self._settled(member, lease, chosen)

    def _finished_by(self, lease: Lease, acked: set[int]) -> list[int]:
        """A group is done as a whole, so that it can also come back as a whole."""
        if not self._task.grouped:
            return sorted(acked)
        step = lease.step
        unfinished = step.groups_at(lease.pending.difference(acked, step.padding))
        return sorted(step.rows_of(step.groups_at(acked) - unfinished))

    def spend(self, member: Member, step: int, positions: Iterable[int]) -> None:
        """Ack rows for good: their output is being written."""
        if (
            step in member.leases
            and member.cohort.seats
            and (self._task.grouped or not self._membership.rowwise)
        ):
            self._ledger.apply(facts.RowsConsumed(self._task.key, step, list(positions)))
        self.ack(member, step, positions)

    def release(self, member: Member, step: int, positions: Iterable[int]) -> None:
        if lease := member.leases.get(step):
            chosen = lease.pending.intersection(positions)
            if member.cohort.seats:
                rows = self._membership.with_their_groups(lease.step, chosen)
                back, chosen = rows - lease.step.spent, chosen | (rows & lease.pending)
                if spent := rows - back:  # the rest of their group must not wait for them
                    self._ledger.apply(facts.RowsFinished(self._task.key, step, sorted(spent)))
                self._membership.bounce(lease.step, back)
                self._ledger.apply(facts.RowsReturned(self._task.key, step, sorted(back)))
                if back and member.cohort.closed and not self._membership.rowwise:
                    text = f"a rank of {self._task} has ended: released rows wait for new streams"
                    member.session.send(wire.Notice(text))
            self._settled(member, lease, chosen)

    def _settled(self, member: Member, lease: Lease, positions: set[int]) -> None:
        step, key, seats = lease.step, self._task.key, member.cohort.seats
        some = None if len(positions) == len(lease.pending) else sorted(positions)
        self._ledger.apply(facts.LeaseEnded(key, member.stream, step.id, some))
        self._membership.stir(member)
        if lease.pending:
            return
        if seats is None:
            self._membership.retire_cleared([step])
        elif len(step.acked) + 1 < seats:
            self._ledger.apply(facts.ShareAcked(key, step.id, member.params.rank_id))
        else:
            if self._task.grouped or not self._membership.rowwise:
                self._ledger.apply(facts.RowsFinished(key, step.id))
            self._ledger.apply(facts.StepRetired(key, step.id))
        if member.ended and not member.leases:
            self._membership.leave(member)
