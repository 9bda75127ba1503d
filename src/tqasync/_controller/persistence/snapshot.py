"""Defines a snapshot: the whole ledger as plain data, which the journal and checkpoints store.

Each attribute is stored under the key that its `field(name=...)` gives, here and in the structs
that these hold. Never change a key or a default, and give every new attribute a default.
`capture.py` takes a snapshot, and `restore.py` turns it into a ledger again.
"""

from typing import Any, Self

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from tqasync import _wire as wire
from tqasync._controller.state import Mask
from tqasync._controller.state.epochs import EpochArchive
from tqasync._controller.state.feeds import FeedRegistry
from tqasync._controller.state.fences import Fence
from tqasync._controller.state.groups import GroupRecord
from tqasync._controller.state.progress import ResumeVotes, StepProgress
from tqasync._controller.state.restores import LastRestore
from tqasync._schema import Schema
from tqasync.protocols import Ids


class Saved(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base of a snapshot's structs. A value that equals its default is not stored."""

    @classmethod
    def of(cls, live: object, **converted: object) -> Self:
        """Take each attribute from its namesake in a live object, unless it is given here.

        A missing namesake raises, so renaming a live attribute never stores a default instead.
        """
        plain = (name for name in cls.__struct_fields__ if name not in converted)
        return cls(**{name: getattr(live, name) for name in plain}, **converted)


class SavedStep(Saved, frozen=True):
    id: int = field(name="id")
    cohort: str = field(name="lane")
    ids: Ids = field(name="ids")
    padding: list[int] = field(name="padding")
    shares: list[list[int]] = field(name="shares")
    fields: tuple[str, ...] = field(name="fields")
    cells: wire.Cells = field(name="cells")
    row_metadata: wire.RowMetadata = field(name="labels")
    groups: list[int] | None = field(name="groups")  # 0 where a row is in none
    kept: Mask | None = field(name="kept")
    totals: dict[str, int | float] = field(name="totals")
    fault: wire.ErrorInfo | None = field(name="fault")
    number: int | None = field(name="number")
    version: int = field(name="version")
    acked: set[wire.RankId] = field(name="acked")
    consumed: set[int] = field(name="spent")
    open: Mask = field(name="open")
    mark: wire.Watermark = field(name="mark", default=wire.Watermark())
    position: wire.Watermark = field(name="position", default=wire.Watermark())
    generation: int = field(name="generation", default=0)
    mini_steps: list[list[wire.MiniStep]] | None = field(name="mini_steps", default=None)


class SavedMember(Saved, frozen=True):
    stream: str = field(name="stream")
    session: str = field(name="session")
    process: str = field(name="process")
    params: wire.ConsumerParams = field(name="terms")
    cohort: str = field(name="lane")
    share: int = field(name="share")
    begun: int = field(name="begun")
    latest: int = field(name="latest")
    leases: dict[int, set[int]] = field(name="leases")
    ended: bool = field(name="ended")
    present: bool = field(name="present")
    loaded: wire.Watermark | None = field(name="loaded", default=None)
    consented: int = field(name="consented", default=0)
    waiting: dict[int, frozenset[int]] = field(name="waiting", default_factory=dict)


class SavedSampler(Saved, frozen=True):
    fields: tuple[str, ...] | None = field(name="fields")
    state: bytes | None = field(name="state")
    """None for a sampler that offers none, which is told of its rows anew."""


class SavedTask(Saved, frozen=True):
    key: wire.TaskKey = field(name="key")
    config: wire.TaskConfig = field(name="plan")
    grouped: bool = field(name="grouped")
    tags: tuple[str, ...] = field(name="tags")
    replays: bool = field(name="replays")
    spared: int = field(name="spared")
    done: int = field(name="done")
    dropped: dict[str, int] = field(name="dropped")
    numbers: dict[str, tuple[int, list[int]]] = field(name="numbers")
    """By cohort: the next one, and those given back."""

    columns: dict[str, NDArray[Any]] = field(name="columns")
    steps: list[SavedStep] = field(name="steps")
    members: list[SavedMember] = field(name="attendees")
    closed: set[str] = field(name="closed")
    sampler: SavedSampler | None = field(name="sampler")
    progress: dict[str, StepProgress] = field(name="progress", default_factory=dict)
    goal: wire.Watermark | None = field(name="goal", default=None)
    redelivered: int = field(name="redelivered", default=0)
    acked: int = field(name="acked", default=0)
    dropped_earlier: dict[str, int] = field(name="dropped_earlier", default_factory=dict)
    departed: dict[str, set[wire.RankId]] = field(name="departed", default_factory=dict)
    votes: dict[str, ResumeVotes] = field(name="votes", default_factory=dict)
    just_loaded: bool = field(name="just_loaded", default=False)


class SavedGroups(Saved, frozen=True):
    """Each group stands once, in `all`, and everywhere else by its id."""

    all: list[GroupRecord] = field(name="all")
    running: list[int] = field(name="running")
    sized: list[int] = field(name="sized")
    filling: list[int] = field(name="filling")
    waiting: list[int] = field(name="waiting")
    started: list[int] = field(name="started")
    dropped: list[wire.GroupKey] = field(name="dropped")
    emptied: list[wire.GroupKey] = field(name="hollow")
    first_id: int = field(name="first_id")
    last_id: int = field(name="last_id")
    repeats: int = field(name="repeats", default=0)


class SavedBlobs(Saved, frozen=True):
    numbers: Ids = field(name="numbers")  # by which the snapshot's cells name them
    names: list[str] = field(name="names")
    counted: Ids = field(name="counted")
    extents: Ids = field(name="extents")
    generations: Ids = field(name="generations", default_factory=lambda: np.empty(0, np.int64))
    """Empty where all are 0."""


class SavedSparseCells(Saved, frozen=True):
    """The cells of the fields that few rows have, in the order of their rows."""

    names: list[str] = field(name="names")
    rows: Ids = field(name="rows")  # indexes into the partition's rows
    fields: NDArray[np.uint32] = field(name="fields")  # indexes into the schema's fields
    cells: NDArray[np.uint32] = field(name="cells")


class RowCopy(Struct, frozen=True, array_like=True, gc=False):
    """What a table held of one row."""

    row_metadata: wire.RowMetadata
    cells: dict[str, tuple[int, int, int, int]]  # of the fields that it has


class DroppedRow(Struct, frozen=True, array_like=True, gc=False):
    """The record of one dropped row."""

    id: int
    drop: wire.DropInfo
    epoch: int = 0  # of the task that dropped it
    copy: RowCopy | None = None  # None while the table has the row


class SavedPartition(Saved, frozen=True):
    name: str = field(name="name")
    schema: Schema = field(name="schema")
    version: int = field(name="version")
    freed: int = field(name="freed")
    discarded: int = field(name="discarded")
    sealed: bool = field(name="sealed")
    sealed_by: set[str] = field(name="sealed_by")
    error: str | None = field(name="error")
    placed: int = field(name="placed")
    ids: Ids = field(name="ids")
    cells: wire.Cells = field(name="cells")
    columns: dict[str, NDArray[Any]] = field(name="columns")
    keys: list[str | None] | None = field(name="keys")
    tags: list[bytes | None] | None = field(name="tags")
    row_groups: list[int] | None = field(name="row_groups")
    groups: SavedGroups = field(name="groups")
    blobs: SavedBlobs = field(name="blobs")
    tasks: list[SavedTask] = field(name="tasks")
    put: int = field(name="put", default=0)
    missed: dict[str, int] = field(name="missed", default_factory=dict)
    sparse: SavedSparseCells | None = field(name="sparse", default=None)
    archives: dict[str, EpochArchive] = field(name="archives", default_factory=dict)
    dropped: list[DroppedRow] = field(name="dropped", default_factory=list)

    @property
    def dense_fields(self) -> list[str]:
        """The fields of `cells`."""
        sparse = set(self.sparse.names if self.sparse else ())
        return [name for name in self.schema.fields if name not in sparse]


class Snapshot(Saved, frozen=True):
    next_row: int = field(name="next_row", default=0)
    next_step: int = field(name="next_step", default=0)
    revision: int = field(name="revision", default=0)
    last_group: int = field(name="last_group", default=0)
    lineage: int = field(name="lineage", default=0)
    partitions: list[SavedPartition] = field(name="partitions", default_factory=list)
    sessions: dict[str, str] = field(name="sessions", default_factory=dict)
    kept_for: dict[str, str] = field(name="kept_for", default_factory=dict)
    garbage: list[str] = field(name="garbage", default_factory=list)
    feeds: FeedRegistry = field(name="feeding", default_factory=FeedRegistry)
    evictions: dict[str, tuple[str, int]] = field(name="evictions", default_factory=dict)
    fences: dict[int, Fence] = field(name="fences", default_factory=dict)
    replaced_at: int = field(name="replaced_at", default=0)
    abandoned_versions: dict[str, int] = field(name="abandoned_versions", default_factory=dict)
    last_restore: LastRestore | None = field(name="last_restore", default=None)
    forgotten_fence: int = field(name="forgotten_fence", default=-1)
    is_restored: bool = field(name="is_restored", default=False)

    @property
    def extents(self) -> list[int]:
        """The size of each blob, in the order of the partitions."""
        return [size for partition in self.partitions for size in partition.blobs.extents.tolist()]
