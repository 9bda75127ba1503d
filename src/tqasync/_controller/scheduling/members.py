"""The consumers of a task, and the lanes along which steps reach them.

A lane is a sequence of steps that a set of seats goes through together:

    no rank                 a lane for each consumer, with one seat
    dp_size=None            a lane for each dp_rank, with a seat for each replica
    lockstep                one lane, with a seat for each dp_rank and replica
    replicas=None           as with a rank, but with no count of seats: steps never finish
"""

from bisect import bisect_left
from collections import deque
from dataclasses import dataclass, field

from tqasync._controller.scheduling.step_timer import StepTimer
from tqasync._controller.sessions import ParkedRequest, Session, Timer
from tqasync._controller.state.members import Lease, MemberRecord
from tqasync._controller.state.task import Step
from tqasync._wire import ConsumerParams, RankId, TaskConfig, Watermark, show_process
from tqasync.errors import Error

_MOST_REVOKED = 64


@dataclass(slots=True, eq=False)
class Cohort:
    name: str
    seats: int | None
    members: dict["Member", None] = field(default_factory=dict)

    holders: dict[RankId, "Member"] = field(default_factory=dict)
    """Who has each seat, or had it last."""

    closed: bool = False
    """A member was told of the end, so the others must get no further step."""

    broken: bool = False
    """A member was lost, and nobody has joined since."""

    @staticmethod
    def name_for(stream: str, config: TaskConfig, params: ConsumerParams) -> str:
        if config.lockstep:
            return ""
        return f"dp_rank {params.rank_id[0]}" if config.ranked else stream


@dataclass(slots=True)
class ResumeVotes:
    """The state from which a lane's seats are starting, and who has loaded it so far."""

    mark: Watermark
    sessions: dict[RankId, Session | None] = field(default_factory=dict)


@dataclass(slots=True, eq=False)
class Member:
    """An attendee, with what only a running controller knows of it."""

    record: MemberRecord
    session: Session
    cohort: Cohort

    queue: deque[Step] = field(default_factory=deque)
    """The lane's steps that this member has yet to begin. It has been sent the first `offered`."""

    offered: int = 0
    step: int | None = None  # the number of the last that it began
    pace: StepTimer = field(default_factory=StepTimer)
    revoked: int = 0  # offers taken back since it last asked
    asking: ParkedRequest | None = None
    patience: Timer | None = None  # runs for `max_wait`
    refused: Error | None = None
    """The fault of the step that it last asked for, which its peers are bound to meet too."""

    def __str__(self) -> str:
        return f"a consumer in process {show_process(self.session.process)}"

    @property
    def stream(self) -> str:
        return self.record.stream

    @property
    def params(self) -> ConsumerParams:
        return self.record.params

    @property
    def leases(self) -> dict[int, Lease]:
        return self.record.leases

    @property
    def begun(self) -> int:
        return self.record.begun

    @property
    def ended(self) -> bool:
        return self.record.ended

    @property
    def host(self) -> str:
        return show_process(self.session.process).rpartition(" on ")[2]

    @property
    def lag(self) -> int:
        """How many steps others in its lane have begun, and it has not."""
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
        return credit if limit is None else min(credit, limit - self.begun)

    @property
    def has_spent(self) -> bool:
        """Whether a put has consumed some rows of a share that is not yet settled."""
        steps = (lease.step for lease in self.leases.values())
        return any(not step.spent.isdisjoint(self.positions(step)) for step in steps)

    @property
    def stopped_by_fault(self) -> bool:
        """Whether it has settled every step before one that it was refused."""
        return bool(self.refused and not self.leases and self.queue and self.queue[0].fault)

    def may_take(self, rows: int) -> bool:
        limit, unacked = self.params.max_unacked, self.record.unacked
        return limit is None or not unacked or unacked + rows <= limit

    def positions(self, step: Step) -> range:
        return self.record.positions(step)

    def stop_asking(self) -> ParkedRequest | None:
        wait, self.asking = self.asking, None
        self.session.clock.cancel(self.patience)
        return wait


def show_rank_id(rank_id: RankId, config: TaskConfig) -> str:
    dp_rank, replica = rank_id
    return f"dp_rank {dp_rank}" + ("" if config.replicas == 1 else f" replica {replica}")
