"""Every change to the ledger, as a typed fact.

A fact has been checked before it is stated, so applying it cannot fail, and applying the same
facts to an empty ledger gives the same ledger. Connections, waiting calls and what samplers hold
are not facts: they are rebuilt from clients and from the rows.
"""

from typing import TypeAlias

from msgspec import Struct

from tqasync.controller.table import Mask
from tqasync.protocols import Ids
from tqasync.schema import Declaration, Field
from tqasync.wire import Blob, Cells, Failure, Grouping, GroupKey, Plan, Seat, TaskKey


class PartitionFact(Struct, tag=True, frozen=True, gc=False):
    partition: str


class Declared(PartitionFact, frozen=True):
    """The partition exists, with this whole declaration."""

    declaration: Declaration


class Written(PartitionFact, frozen=True):
    """Rows were added or changed. With `ids` None all are new; otherwise see `NEW` and `SKIP`."""

    rows: int
    ids: Ids | None
    fields: dict[str, Field]
    blobs: list[Blob]
    cells: Cells
    keys: list[str] | None
    tags: list[bytes | None] | None
    grouping: Grouping | None = None
    version: int | None = None


SKIP = -1
NEW = -2


class Cleared(PartitionFact, frozen=True):
    """These rows are removed; or, with None, all rows and all memory of groups' keys."""

    ids: Ids | None


class Entered(PartitionFact, frozen=True):
    key: GroupKey


class Exited(PartitionFact, frozen=True):
    """An entered group is complete, or else dropped."""

    group: int
    complete: bool


class GroupDropped(PartitionFact, frozen=True):
    key: GroupKey


class Versioned(PartitionFact, frozen=True):
    version: int


class Sealed(PartitionFact, frozen=True):
    """A producer has finished; if `final`, the partition has."""

    producer: str | None
    error: str | None
    final: bool


class Deleted(PartitionFact, frozen=True):
    pass


class TaskFact(Struct, tag=True, frozen=True, gc=False):
    task: TaskKey


class Planned(TaskFact, frozen=True):
    """The task exists, and its steps follow this plan."""

    plan: Plan
    grouped: bool = False
    tags: tuple[str, ...] = ()  # that a row needs to be ready


class Formed(TaskFact, frozen=True):
    """A step pins these fields of these rows, as they are now."""

    step: int
    lane: str
    fields: tuple[str, ...]
    ids: Ids
    padding: list[int]
    shares: list[list[int]]
    kept: Mask | None = None  # draws that leave their row in the sampler
    probabilities: list[float] | None = None
    totals: dict[str, int | float] = {}
    fault: Failure | None = None  # what a member raises instead of beginning the step


class Started(TaskFact, frozen=True):
    """A step was yielded for the first time, which gives it its number."""

    step: int


class Acked(TaskFact, frozen=True):
    """One seat has settled its whole share of a step."""

    step: int
    seat: Seat


class Spent(TaskFact, frozen=True):
    """A put consumed these rows of a step, so they must never be delivered again."""

    step: int
    positions: list[int]


class Voided(TaskFact, frozen=True):
    """The acks on a lane's unfinished steps no longer count."""

    lane: str


class Bounced(TaskFact, frozen=True):
    """These rows were yielded and have come back."""

    ids: Ids


class Finished(TaskFact, frozen=True):
    """Rows of a step (None: all still open) are done, or dropped for a reason."""

    step: int
    positions: list[int] | None = None
    reason: str | None = None


class Returned(TaskFact, frozen=True):
    """Rows of a step (None: all still open) are to be selected again."""

    step: int
    positions: list[int] | None = None


class Retired(TaskFact, frozen=True):
    """A step is over. If it was `undone`, a later step takes its number, unless it was `stale`.

    Trainers count versions by steps, and the version that follows a stale step may be set already.
    """

    step: int
    undone: bool = False
    stale: bool = False


class Dropped(TaskFact, frozen=True):
    """Rows that are in no step will never be delivered."""

    ids: Ids
    reason: str


Fact: TypeAlias = (
    Declared | Written | Cleared | Sealed | Deleted | Entered | Exited | GroupDropped | Versioned
    | Planned | Formed | Started | Acked | Spent | Voided | Bounced
    | Finished | Returned | Retired | Dropped
)  # fmt: skip
