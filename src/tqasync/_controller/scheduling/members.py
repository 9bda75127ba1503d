"""Defines a task's members, and the cohorts in which they receive steps.

A cohort is the consumers that go through one sequence of steps together:

    no rank          a cohort for each consumer, of size one
    dp_size=None     a cohort for each dp_rank, with a member for each replica
    lockstep         one cohort, with a member for each dp_rank and replica
    replicas=None    as with a rank, but of no fixed size: steps never finish
"""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field

from tqasync._controller.sessions import ParkedRequest, Session
from tqasync._controller.state import Lease, MemberRecord, Step
from tqasync._controller.timers import Timer
from tqasync._wire import ConsumerParams, RankId, TaskConfig, Watermark, show_process
from tqasync.errors import Error

_WEIGHT = 0.25  # of the latest step
_MOST_REVOKED = 64


@dataclass(slots=True)
class StepTimer:
    """Moving averages of the time that a consumer works on a step, and waits for one."""

    working: float = 0.0
    """Seconds from beginning a step to asking for the next."""

    waiting: float = 0.0
    began: float | None = None

    def note(self, asked: float, now: float) -> None:
        """Count a step that was requested at `asked`, and begins now."""
        if self.began is not None:
            weight = _WEIGHT if self.working else 1.0
            self.working += weight * (asked - self.began - self.working)
            self.waiting += weight * (now - asked - self.waiting)
        self.began = now


@dataclass(slots=True, eq=False)
class Cohort:
    """The members that share one sequence of steps. `size` of them must settle each step.

    The ledger's `MemberRecords` say who holds each rank id, and whether the cohort is closed.
    """

    name: str
    size: int | None
    members: dict["Member", None] = field(default_factory=dict)

    departed: dict[RankId, "Member"] = field(default_factory=dict)
    """The last member to leave with each rank id. The ledger says which of them still hold it."""

    broken: bool = False
    """A member was lost, and nobody has joined since."""

    @staticmethod
    def name_for(stream: str, config: TaskConfig, rank_id: RankId) -> str:
        if config.lockstep:
            return ""
        return f"dp_rank {rank_id[0]}" if config.ranked else stream


@dataclass(slots=True)
class ResumeVotes:
    """The saved position from which a cohort is starting, and the ranks that have loaded it."""

    mark: Watermark
    sessions: dict[RankId, Session | None] = field(default_factory=dict)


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
    asking: ParkedRequest | None = None
    max_wait_timer: Timer | None = None  # runs for `max_wait`
    refused: Error | None = None
    """The fault of the step that it last asked for, which its peers are bound to meet too."""

    stream: str = field(init=False)
    params: ConsumerParams = field(init=False)
    leases: dict[int, Lease] = field(init=False)

    def __post_init__(self) -> None:
        record = self.record  # which never replaces these three
        self.stream, self.params, self.leases = record.stream, record.params, record.leases

    def __str__(self) -> str:
        return f"a consumer in process {show_process(self.session.process)}"

    @property
    def ended(self) -> bool:
        return self.record.ended

    @property
    def host(self) -> str:
        return show_process(self.session.process).rpartition(" on ")[2]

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
        ahead = self.params.prefetch if self.revoked < _MOST_REVOKED else 0
        credit = 0 if self.ended else ahead + (self.asking is not None)
        limit = self.params.max_steps
        return credit if limit is None else min(credit, limit - self.record.begun)

    @property
    def has_consumed(self) -> bool:
        """Whether a put has consumed some rows of a share that is not yet settled."""
        steps = (lease.step for lease in self.leases.values())
        return any(not step.consumed.isdisjoint(self.record.positions(step)) for step in steps)

    @property
    def stopped_by_fault(self) -> bool:
        """Whether it has settled every step before one that it was refused."""
        return bool(self.refused and not self.leases and self.queue and self.queue[0].fault)

    def may_take(self, rows: int) -> bool:
        limit, unacked = self.params.max_unacked, self.record.unacked
        return limit is None or not unacked or unacked + rows <= limit

    def stop_asking(self) -> ParkedRequest | None:
        """Detach and return the member's parked request for a step, if it has one."""
        parked, self.asking = self.asking, None
        self.session.clock.cancel(self.max_wait_timer)
        return parked


def show_rank_id(rank_id: RankId, config: TaskConfig) -> str:
    dp_rank, replica = rank_id
    return f"dp_rank {dp_rank}" + ("" if config.replicas == 1 else f" replica {replica}")
