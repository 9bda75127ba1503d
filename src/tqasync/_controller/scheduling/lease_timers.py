"""Takes rows back from competing consumers that hold them past their `lease_timeout`.

1. A lease's time runs from the beginning of its step. It stands still while a group or a put that
   consumes some of its rows has to wait, and starts again after that, and at each admission.
2. A member that acks by hand loses the unsettled rows of that step, and goes on.
3. A member that acks automatically is evicted, since its next request would ack the step. It has
   one timer for all its leases, and the time in which it waits for a step does not count.
4. Timers are not durable. A restarted controller gives each lease its whole time again.
"""

from collections import Counter
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.scheduling.acks import AckHandler
from tqasync._controller.scheduling.membership import Member, Membership
from tqasync._controller.sessions import Action
from tqasync.errors import LeaseLost

_ALL_STEPS = -1


class LeaseTimers:
    """Runs the timers of one task's leases, by the rules above."""

    def __init__(self, membership: Membership, acks: AckHandler) -> None:
        self._membership = membership
        self._acks = acks
        self._pauses: Counter[tuple[Member, int]] = Counter()

    def renew(self, member: Member, step: int) -> None:
        """Give a lease its whole time from now on, if it has a limit and is not paused."""
        seconds, key = member.params.lease_timeout, _timer_key(member, step)
        is_held = step in member.leases if member.params.manual else bool(member.leases)
        if seconds and is_held and member.attached and (member, key) not in self._pauses:
            member.stop_lease_timer(key)
            clock, expire = member.session.clock, partial(self._expire, member, key)
            member.lease_timers[key] = clock.at(clock.now + seconds, expire)

    def renew_all(self) -> None:
        for member in self._membership.members.values():
            for step in member.leases:
                self.renew(member, step)

    def pause(self, member: Member, step: int) -> Action:
        """Stop a lease's time. Returns the function that ends this pause."""
        key = member, _timer_key(member, step)

        def resume() -> None:
            self._pauses[key] -= 1
            if not self._pauses[key]:
                del self._pauses[key]
                self.renew(member, step)

        self._pauses[key] += 1
        member.stop_lease_timer(key[1])
        return resume

    def is_paused(self, member: Member, step: int) -> bool:
        """Whether a group or a put that consumes some rows of this lease has to wait."""
        return (member, _timer_key(member, step)) in self._pauses

    def _expire(self, member: Member, step: int) -> None:
        cause = LeaseLost(describe_expiry(member))
        if member.params.manual:
            self._acks.take_back(member, step, member.leases[step].pending, cause)
            member.session.send(wire.Revoke(member.stream, step))  # if it has yet to yield it
        elif member.asking:
            self.renew(member, step)
        elif member.leases:
            task = self._membership.task
            error = LeaseLost(
                f"this stream of {task} in partition {task.key[0]!r} has lost its step: {cause}; "
                "open a new stream, with a longer lease_timeout if its steps take so long"
            )
            self._membership.time_out(member, error, str(cause))


def describe_expiry(member: Member) -> str:
    """The cause of a loss of rows to a member's `lease_timeout`."""
    return f"the rows were not acked within lease_timeout={member.params.lease_timeout:g} s"


def _timer_key(member: Member, step: int) -> int:
    return step if member.params.manual else _ALL_STEPS
