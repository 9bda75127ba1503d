"""Settles leases: finishes or returns the rows that a member acks, consumes or releases."""

from collections.abc import Iterable

from tqasync import _wire as wire
from tqasync._controller.scheduling.membership import Member, Membership
from tqasync._controller.state import Lease, Ledger, facts


class AckHandler:
    """Settles one task's leases, by the state machine that `membership.py` states."""

    def __init__(self, ledger: Ledger, membership: Membership) -> None:
        self._ledger = ledger
        self._membership = membership
        self._task = membership.task

    def ack(self, member: Member, step: int, positions: Iterable[int] | None = None) -> None:
        """Ack these positions of a member's share, or all that are pending."""
        if lease := member.leases.get(step):
            chosen = lease.pending if positions is None else lease.pending.intersection(positions)
            if self._membership.rowwise:
                subset = None if chosen == lease.pending else self._finished_by(lease, chosen)
                self._ledger.apply(facts.RowsFinished(self._task.key, step, subset))
            self._end_lease(member, lease, chosen)

    def _finished_by(self, lease: Lease, acked: set[int]) -> list[int]:
        """The positions that an ack finishes.

        A group is done as a whole, so that it can also come back as a whole.
        """
        if not self._task.grouped:
            return sorted(acked)
        step = lease.step
        unfinished = step.groups_at(lease.pending.difference(acked, step.padding))
        return sorted(step.rows_of(step.groups_at(acked) - unfinished))

    def consume(self, member: Member, step: int, positions: Iterable[int]) -> None:
        """Ack rows for good: their output is being written."""
        as_a_whole = self._task.grouped or not self._membership.rowwise
        if step in member.leases and member.cohort.size and as_a_whole:
            self._ledger.apply(facts.RowsConsumed(self._task.key, step, list(positions)))
        self.ack(member, step, positions)

    def release(self, member: Member, step: int, positions: Iterable[int]) -> None:
        """Return these positions to the sampler, with the rest of their groups."""
        if lease := member.leases.get(step):
            chosen = lease.pending.intersection(positions)
            if member.cohort.size:
                rows = self._membership.with_their_groups(lease.step, chosen)
                back, chosen = rows - lease.step.consumed, chosen | (rows & lease.pending)
                if consumed := rows - back:  # the rest of their group must not wait for them
                    self._ledger.apply(facts.RowsFinished(self._task.key, step, sorted(consumed)))
                self._membership.count_failure(lease.step, back)
                self._ledger.apply(facts.RowsReturned(self._task.key, step, sorted(back)))
                if (
                    back
                    and member.cohort.name in self._task.closed
                    and not self._membership.rowwise
                ):
                    text = f"a rank of {self._task} has ended: released rows wait for new streams"
                    member.session.send(wire.Notice(text))
            self._end_lease(member, lease, chosen)

    def _end_lease(self, member: Member, lease: Lease, positions: set[int]) -> None:
        """End the lease on these positions, and retire the step once every share is settled."""
        step, key, size = lease.step, self._task.key, member.cohort.size
        subset = None if len(positions) == len(lease.pending) else sorted(positions)
        self._ledger.apply(facts.LeaseEnded(key, member.stream, step.id, subset))
        self._membership.mark_dirty(member)
        if lease.pending:
            return
        if size is None:
            self._membership.retire_cleared([step])
        elif len(step.acked) + 1 < size:
            self._ledger.apply(facts.ShareAcked(key, step.id, member.params.rank_id))
        elif self._task.grouped or not self._membership.rowwise:
            self._ledger.finish_step(key, step.id)
        else:  # each ack has finished its own rows
            self._ledger.apply(facts.StepRetired(key, step.id))
        if member.ended and not member.leases:
            self._membership.leave(member)
