"""The whole ledger as plain data, which the journal and checkpoints store.

This is a stored format, as facts are: give every new attribute a default, and rename none.
`saving.py` takes a snapshot, and `loading.py` turns it into a ledger again.
"""

from typing import Any, Self

from msgspec import Struct, field
from numpy.typing import NDArray

from tqasync.controller.books.feeding import Feeding
from tqasync.controller.books.groups import Group
from tqasync.controller.books.progress import Progress
from tqasync.controller.books.table import Mask
from tqasync.protocols import Ids
from tqasync.schema import Schema
from tqasync.wire import Cells, Failure, GroupKey, Labels, Mark, Plan, Seat, TaskKey, Terms


class Saved(Struct, frozen=True, kw_only=True, omit_defaults=True):
    @classmethod
    def of(cls, live: object, **converted: Any) -> Self:
        """Takes every attribute that is not given from its namesake in `live`."""
        names = (name for name in cls.__struct_fields__ if name not in converted)
        return cls(**{name: getattr(live, name) for name in names}, **converted)


class SavedStep(Saved, frozen=True):
    id: int
    lane: str
    ids: Ids
    padding: list[int]
    shares: list[list[int]]
    fields: tuple[str, ...]
    cells: Cells
    labels: Labels
    groups: list[int] | None  # 0 where a row is in none
    kept: Mask | None
    totals: dict[str, int | float]
    fault: Failure | None
    number: int | None
    version: int
    acked: set[Seat]
    spent: set[int]
    open: Mask
    mark: Mark = Mark()
    position: Mark = Mark()


class SavedAttendee(Saved, frozen=True):
    stream: str
    session: str
    process: str
    terms: Terms
    lane: str
    share: int
    begun: int
    latest: int
    leases: dict[int, set[int]]
    ended: bool
    present: bool


class SavedSampler(Saved, frozen=True):
    fields: tuple[str, ...] | None
    state: bytes | None
    """None for a sampler that offers none, which is told of its rows anew."""


class SavedTask(Saved, frozen=True):
    key: TaskKey
    plan: Plan
    grouped: bool
    tags: tuple[str, ...]
    replays: bool
    spared: int
    done: int
    dropped: dict[str, int]
    numbers: dict[str, tuple[int, list[int]]]  # by lane: the next one, and those given back
    columns: dict[str, NDArray[Any]]
    steps: list[SavedStep]
    attendees: list[SavedAttendee]
    closed: set[str]
    sampler: SavedSampler | None
    progress: dict[str, Progress] = {}
    goal: Mark | None = None
    redelivered: int = 0
    acked: int = 0
    dropped_earlier: dict[str, int] = {}


class SavedGroups(Saved, frozen=True):
    """Each group stands once, in `all`, and everywhere else by its id."""

    all: list[Group]
    running: list[int]
    sized: list[int]
    filling: list[int]
    waiting: list[int]
    started: list[int]
    dropped: list[GroupKey]
    hollow: list[GroupKey]
    first_id: int
    last_id: int


class SavedBlobs(Saved, frozen=True):
    numbers: Ids  # by which the snapshot's cells name them
    names: list[str]
    counted: Ids
    extents: Ids


class SavedPartition(Saved, frozen=True):
    name: str
    schema: Schema
    version: int
    freed: int
    discarded: int
    sealed: bool
    sealed_by: set[str]
    error: str | None
    placed: int
    ids: Ids
    cells: Cells
    columns: dict[str, NDArray[Any]]
    keys: list[str | None] | None
    tags: list[bytes | None] | None
    row_groups: list[int] | None
    groups: SavedGroups
    blobs: SavedBlobs
    tasks: list[SavedTask]
    put: int = 0
    missed: dict[str, int] = {}


class Snapshot(Saved, frozen=True):
    next_row: int = 0
    next_step: int = 0
    revision: int = 0
    last_group: int = 0
    lineage: int = 0
    partitions: list[SavedPartition] = []
    sessions: dict[str, str] = {}
    kept_for: dict[str, str] = {}
    garbage: list[str] = []
    feeding: Feeding = field(default_factory=Feeding)

    @property
    def extents(self) -> list[int]:
        """The size of each blob, in the order of the partitions."""
        return [size for it in self.partitions for size in it.blobs.extents.tolist()]
