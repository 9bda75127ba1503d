"""What the ledger remembers of a task's consumers, so that they can go on after a restart."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tqasync._wire import ConsumerParams, RankId

if TYPE_CHECKING:
    from tqasync._controller.state.task import Step


@dataclass(slots=True, eq=False)
class Lease:
    """A share that a member has begun, and the positions that it has yet to settle."""

    step: "Step"
    pending: set[int]

    def covers(self, positions: tuple[int, ...]) -> bool:
        """Whether these rows are still the member's. A replica may have released them."""
        rows = set(positions).difference(self.step.padding)
        return rows <= self.pending and bool(self.step.open[list(rows)].all())


@dataclass(slots=True, eq=False)
class MemberRecord:
    stream: str
    session: str
    process: str
    params: ConsumerParams
    cohort: str
    share: int
    begun: int = 0
    latest: int = -1  # the id of the step that it began last
    leases: dict[int, Lease] = field(default_factory=dict)
    unacked: int = 0
    ended: bool = False

    def positions(self, step: "Step") -> range:
        return range(step.bounds[self.share], step.bounds[self.share + 1])

    def begin(self, step: "Step") -> None:
        lease = self.leases[step.id] = Lease(step, set(self.positions(step)))
        self.unacked += len(lease.pending)
        self.begun += 1
        self.latest = step.id

    def relinquish(self, step: int, positions: list[int] | None) -> None:
        lease = self.leases[step]
        left = set() if positions is None else lease.pending.difference(positions)
        self.unacked -= len(lease.pending) - len(left)
        lease.pending = left
        if not left:
            del self.leases[step]


class MemberRecords:
    def __init__(self) -> None:
        self.present: dict[str, MemberRecord] = {}
        """By stream."""

        self.holders: dict[str, dict[RankId, MemberRecord]] = {}
        """By lane: who has each seat, or had it last."""

        self.closed: set[str] = set()
        """Lanes of which a member was told of the end."""

    def everyone(self) -> list[MemberRecord]:
        holders = (it for cohort in self.holders.values() for it in cohort.values())
        return list(dict.fromkeys([*self.present.values(), *holders]))

    def admit(self, attendee: MemberRecord, *, seated: bool) -> None:
        self.present[attendee.stream] = attendee
        if seated:
            self.holders.setdefault(attendee.cohort, {})[attendee.params.rank_id] = attendee

    def void(self, cohort: str) -> None:
        self.holders.pop(cohort, None)
        self.closed.discard(cohort)
