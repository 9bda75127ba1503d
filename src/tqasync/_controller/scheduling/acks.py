"""Settles leases: finishes or returns the rows that a member acks, consumes or releases."""

from collections.abc import Iterable

from tqasync import _wire as wire
from tqasync._controller.scheduling.membership import Member, Membership
from tqasync._controller.state import Lease, Ledger, facts
from tqasync._formatting import show_error
from tqasync.errors import Error


class AckHandler:
    """Settles one task's leases, by the state machine that `membership.py` states."""

    def __init__(self, ledger: Ledger, membership: Membership) -> None:
        self._ledger = ledger
        self._membership = membership
        self._task = membership.task

    def ack_steps(self, member: Member, steps: Iterable[int]) -> None:
        """Ack all that is pending of a member's shares of these steps."""
        leases, finished = member.leases, []
        for step in steps:
            if (lease := leases.get(step)) and self._end_lease(member, lease, None):
                finished.append(step)
        self._finish(member, finished)

    def ack(self, member: Member, step: int, positions: Iterable[int]) -> None:
        """Ack these positions of a member's share."""
        if lease := member.leases.get(step):
            chosen = lease.pending.intersection(positions)
            if self._membership.rowwise and chosen != lease.pending:
                finished = self._finished_by(lease, chosen)
                self._ledger.apply(facts.RowsFinished(self._task.key, step, finished))
            self._finish(member, [step] if self._end_lease(member, lease, chosen) else [])

    def ack_padding(self, member: Member) -> None:
        """Ack the padding of a member's latest step, if it acks row by row and so would not."""
        if member.params.manual and member.leases:
            step = next(reversed(member.leases.values())).step
            if step.padding:
                self.ack(member, step.id, step.padding)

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

    def release(
        self, member: Member, step: int, positions: Iterable[int], error: str | None = None
    ) -> None:
        """Return these positions to the sampler, with the rest of their groups."""
        if lease := member.leases.get(step):
            chosen = lease.pending.intersection(positions)
            if member.cohort.size:
                rows = self._membership.with_their_groups(lease.step, chosen)
                back, chosen = rows - lease.step.consumed, chosen | (rows & lease.pending)
                if consumed := rows - back:  # the rest of their group must not wait for them
                    self._ledger.apply(facts.RowsFinished(self._task.key, step, sorted(consumed)))
                self._membership.count_failure(lease.step, back - lease.waiting, error)
                if lease.step.open[list(back)].any():
                    self._warn_if_ended(member)
                self._ledger.apply(facts.RowsReturned(self._task.key, step, sorted(back)))
            self._finish(member, [step] if self._end_lease(member, lease, chosen) else [])

    def _warn_if_ended(self, member: Member) -> None:
        """Warn a member that returns rows, if no stream is left that would get them."""
        task, params = self._task, member.params
        if not self._membership.rowwise:
            if member.cohort.name in task.closed:
                text = f"a rank of {task} has ended: released rows wait for new streams"
                member.session.send(wire.Notice(text))
        elif (
            params.manual
            and member.record.begun != params.max_steps
            and not member.warned_of_return
            and all(each.ended for each in self._membership.members.values())
        ):
            member.warned_of_return = True
            text = (
                f"rows came back to {task} in partition {task.key[0]!r} after its stream had "
                "ended, and wait for a new one: give the stream `max_unacked`, so that it ends "
                "only once all its rows are settled"
            )
            member.session.send(wire.Notice(text))

    def take_back(self, member: Member, step: int, positions: Iterable[int], cause: Error) -> None:
        """Release rows that their holder has not given up, and fence it off from them.

        A frozen competitor may have left a request behind, which must not get the rows again.
        """
        if (lease := member.leases.get(step)) and (chosen := lease.pending.intersection(positions)):
            if member.cohort.size:
                rows = self._membership.with_their_groups(lease.step, chosen)
                self._membership.fence(lease, rows, str(cause))
            self.release(member, step, chosen, show_error(cause))
            if member.attached and self._membership.rowwise:
                member.may_be_frozen = True
                member.recall()

    def note_waiting(self, member: Member, lease_ref: wire.LeaseRef, waiting: bool) -> None:
        """Note whether these rows have only waited for admission, if failed deliveries count."""
        lease, positions = member.leases.get(lease_ref.step), lease_ref.positions
        if lease and self._task.config.max_deliveries is not None:
            held = lease.pending.intersection(positions)
            if changed := sorted(held - lease.waiting if waiting else held & lease.waiting):
                key, step = self._task.key, lease_ref.step
                self._ledger.apply(
                    facts.AdmissionAwaited(key, member.stream, step, changed, waiting)
                )

    def _end_lease(self, member: Member, lease: Lease, positions: set[int] | None) -> bool:
        """End the lease on these positions, or on all. Returns whether every share is settled."""
        step, key, size = lease.step, self._task.key, member.cohort.size
        is_all = positions is None or len(positions) == len(lease.pending)
        subset = None if is_all else sorted(positions or ())
        self._ledger.apply(facts.LeaseEnded(key, member.stream, step.id, subset))
        if lease.pending:
            return False
        if member.lease_timers:
            member.stop_lease_timer(step.id)
        if size is None:
            self._membership.retire_cleared([step])
            return False
        if len(step.acked) + 1 < size:
            self._ledger.apply(facts.ShareAcked(key, step.id, member.params.rank_id))
            return False
        return True

    def _finish(self, member: Member, steps: list[int]) -> None:
        """Finish the steps that a member has settled last, and let it go if it is done."""
        if steps:
            self._ledger.finish_steps(self._task.key, steps)
        self._membership.mark_dirty(member)
        if member.record.ended and not member.leases and member.attached:
            self._membership.leave(member)
