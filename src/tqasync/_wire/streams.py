"""Messages by which a consumer joins a task, gets its steps, acks them and saves its position."""

from collections.abc import Iterable
from typing import Any, Final, Literal, Self, TypeAlias, TypeGuard, TypeVar

from msgspec import field
from msgspec.structs import replace

from tqasync._wire.parts import (
    Done,
    ErrorInfo,
    Layout,
    LeaseRef,
    Message,
    RankId,
    Reply,
    RowMetadata,
    RpcRequest,
    TaskKey,
    WireStruct,
)
from tqasync._wire.recipes import Recipe

MessageT = TypeVar("MessageT", bound=Message)

MAX_AHEAD: Final = 64
"""The most steps that a consumer is offered beyond its `prefetch`."""

MAX_MINI_STEPS: Final = 1 << 14
"""The most that `mini_batches` times `passes` may be."""


class Watermark(WireStruct, frozen=True):
    """A saved position: a summary of some steps, independent of row ids and of the rank count.

    A feed's saved state holds each attribute under its `name`.
    """

    steps: int = field(name="steps", default=0)
    rows: int = field(name="rows", default=0)

    digest: int = field(name="digest", default=0)
    """A hash that tells these rows from others."""

    cursor: float = field(name="cursor", default=-1.0)
    """Where the sampler has a `PlaceOrder`: the highest key of these rows."""

    reach: int = field(name="reach", default=0)
    """Where the sampler has a `PlaceOrder`: the place before which these rows were chosen."""

    recipe: int = field(name="recipe", default=0)
    """Where a feed gave the rows: a fingerprint that tells it from feeds of other rows."""

    batch: int = field(name="batch", default=0)
    base: int = field(name="base", default=0)
    """A batch of that feed, and the place of its first row. No earlier row is still to come."""

    checksum: int = field(name="checksum", default=0)
    """Of that batch's rows, after the transform. 0 if it is not known."""

    feed: Recipe | None = field(name="feed", default=None)
    """That feed's recipe. It is large, so a sum has none, and a `Begin` has it only when it is new.

    A state of the first release has none either.
    """

    def __add__(self, other: Self) -> "Watermark":
        later = other if (other.batch, bool(other.checksum)) >= (self.batch, True) else self
        return Watermark(
            self.steps + other.steps,
            self.rows + other.rows,
            (self.digest + other.digest) % 2**53,  # which JSON keeps exactly
            max(self.cursor, other.cursor),
            max(self.reach, other.reach),
            max(self.recipe, other.recipe),
            max(self.batch, other.batch),
            max(self.base, other.base),
            later.checksum,
        )

    @property
    def needs_recipe(self) -> bool:
        """Whether a feed must have this position's order of rows, and not only its source."""
        return bool(self.steps or (self.feed and self.feed.reweights))

    def matches(self, other: Self) -> bool:
        """Whether both stand for the same places, which no two different feeds have filled."""
        places = (self.steps, self.rows, self.digest) == (other.steps, other.rows, other.digest)
        return places and len({self.recipe, other.recipe} - {0}) < 2


class TaskConfig(WireStruct, frozen=True):
    """The stream arguments on which all consumers of a task must agree.

    A feed's saved state holds each attribute under its `name`.
    """

    fields: tuple[str, ...] = field(name="fields")
    batch_size: int = field(name="batch_size")
    micro_batch_size: int | None = field(name="micro_batch_size", default=None)
    ranked: bool = field(name="ranked", default=False)
    dp_size: int | None = field(name="dp_size", default=None)
    replicas: int | None = field(name="replicas", default=1)
    sampler: str = field(name="sampler", default="fifo")
    sampler_options: dict[str, Any] = field(name="sampler_options", default_factory=dict)
    tail: Literal["keep", "pad", "drop"] = field(name="tail", default="keep")
    max_deliveries: int | None = field(name="max_deliveries", default=None)
    balance: str | None = field(name="balance", default=None)
    max_tokens: int | None = field(name="max_tokens", default=None)
    totals: tuple[str, ...] = field(name="totals", default=())
    mini_batches: int = field(name="mini_batches", default=1)
    passes: int = field(name="passes", default=1)
    align: int = field(name="align", default=1)

    balance_tag: str | None = field(name="balance_tag", default=None)
    """The argument `balance` where that names a tag. The attribute `balance` is for a field."""

    @property
    def lockstep(self) -> bool:
        return self.dp_size is not None

    @property
    def shares(self) -> int:
        """Into how many parts a step is split."""
        return self.dp_size or 1

    @property
    def step_size(self) -> int:
        return self.batch_size * self.shares

    @property
    def mini_steps(self) -> int:
        """How many mini-steps a whole step has."""
        return self.mini_batches * self.passes

    @property
    def tags(self) -> tuple[str, ...]:
        """The tags that packing a step reads, without which a row is not ready."""
        return self.totals if self.balance_tag is None else (*self.totals, self.balance_tag)


class ConsumerParams(WireStruct, frozen=True):
    """The stream arguments that each consumer chooses for itself."""

    rank_id: RankId = (0, 0)
    manual: bool = False
    prefetch: int = 2
    max_steps: int | None = None
    max_wait: float | None = None
    max_unacked: int | None = None
    units: tuple[str, ...] = ()  # those on the consumer's own host
    has_ack_lag: bool = False
    progress: bool = False
    lease_timeout: float | None = None

    standalone: bool = False
    """It has no `Queue`, like a loader's, so its loop puts through any client of its process."""


class TaskProgress(WireStruct, frozen=True):
    """How many rows of a task a consumer has passed, and the task's total once that is known."""

    rows: int
    total: int | None = None


class Join(RpcRequest["Joined"], tag="Join", frozen=True):
    """Make a stream a member of a task."""

    stream: str
    task: TaskKey
    config: TaskConfig
    params: ConsumerParams
    loaded: Watermark | None = None  # the saved position from which it resumes


class Joined(Reply, tag="Joined", frozen=True):
    mark: Watermark
    """The steps before this consumer's first."""


class Rejoined(Message, tag="Rejoined", frozen=True):
    """The task has moved before this consumer's first step, which now follows `mark`."""

    stream: str
    mark: Watermark


class Seek(RpcRequest[Done], tag="Load", frozen=True):
    """Move the task to a saved position, unless it is there."""

    task: TaskKey
    config: TaskConfig
    rank_id: RankId
    mark: Watermark


class TaskPosition(WireStruct, frozen=True):
    task: TaskKey
    config: TaskConfig
    mark: Watermark


class GetPositions(RpcRequest["TaskPositions"], tag="Survey", frozen=True):
    """Ask how far the partition's tasks have come."""

    partition: str


class TaskPositions(Reply, tag="Standings", frozen=True):
    tasks: list[TaskPosition]


class SeekAll(RpcRequest[Done], tag="LoadAll", frozen=True):
    """Move these tasks to their saved positions, and the partition's others to their start."""

    partition: str
    tasks: list[TaskPosition]


class MiniStep(WireStruct, frozen=True):
    """One rank's part of a mini-step."""

    micro_batches: list[list[int]]
    """The rows of each, as indices into the rank's share."""

    totals: dict[str, int | float]
    """Over all ranks."""


class Offer(Message, tag="Offer", frozen=True):
    """A consumer's share of a step, to fetch now. It starts at position `start` of the step."""

    stream: str
    step: int
    start: int
    row_metadata: RowMetadata
    layout: Layout
    padding: list[int]
    micro_batches: list[int]
    totals: dict[str, int | float] = {}

    later: list[int] = []
    """Further steps, which differ only in their rows. Those follow in the metadata and layout."""

    mini_steps: list[MiniStep] | None = None
    """How to yield the share if the task has mini-steps. `micro_batches` then has it whole."""

    @property
    def steps(self) -> list[int]:
        return [self.step, *self.later]

    def split(self) -> list["Offer"]:
        """One offer for each step."""
        if not self.later:
            return [self]
        layout, count = self.layout, len(self.later) + 1
        rows, size = layout.rows // count, len(layout.cells) // count
        return [
            replace(
                self,
                step=step,
                row_metadata=self.row_metadata.between(at * rows, (at + 1) * rows),
                layout=replace(layout, rows=rows, cells=layout.cells[at * size : (at + 1) * size]),
                later=[],
            )
            for at, step in enumerate(self.steps)
        ]


class Revoke(Message, tag="Revoke", frozen=True):
    """An offered step was taken back, or one whose lease has timed out."""

    stream: str
    step: int


class Next(RpcRequest["Begin | End"], tag="Next", frozen=True):
    """Ack whole steps, and wait for permission to begin another. This ends any consent."""

    task: TaskKey
    stream: str
    ack: tuple[int, ...] = ()
    timeout: float | None = None

    ahead: int = 0
    """How many steps the consumer takes in a moment, or 0 unless its steps are quick."""


class Begin(Reply, tag="Begin", frozen=True):
    """The consumer may yield a step that it was offered."""

    step: int
    number: int
    mark: Watermark = Watermark()  # of this step and all before it
    progress: TaskProgress | None = None


class End(Reply, tag="End", frozen=True):
    """The stream has no more steps."""

    progress: TaskProgress | None = None


class Consent(Message, tag="Consent", frozen=True):
    """The consumer may yield these offered steps without asking, after those of earlier consent.

    One that arrives while a `Next` is unanswered is void.
    """

    stream: str
    steps: list[Begin]


class Recall(Message, tag="Recall", frozen=True):
    """The consumer is to give up its consent, and say so. `time` tells this recall from others."""

    stream: str
    time: float


class Recalled(Message, tag="Recalled", frozen=True):
    """The consumer has reported every step that it began by consent, and begins no more."""

    task: TaskKey
    stream: str
    time: float


class Ack(Message, tag="Ack", frozen=True):
    """Report the steps that were begun by consent, up to `begun`, and then ack whole steps."""

    task: TaskKey
    stream: str
    steps: tuple[int, ...]
    begun: int | None = None
    ahead: int = 0  # as in `Next`, with `begun`


def is_report(message: Message) -> TypeGuard[Ack]:
    """Whether a message reports a step that was begun by consent."""
    return type(message) is Ack and message.begun is not None


def merge_acks(messages: Iterable[MessageT]) -> list[MessageT | Ack]:
    """These messages, with the reports that one stream has sent in a row as one `Ack`."""
    merged: list[MessageT | Ack] = []
    last: Ack | None = None
    for message in messages:
        if not is_report(message):
            merged.append(message)
            last = None
        elif last and last.stream == message.stream and len(last.steps) < MAX_AHEAD:
            merged[-1] = last = replace(message, steps=last.steps + message.steps)
        else:
            merged.append(last := message)
    return merged


class Settle(RpcRequest[Done], tag="Settle", frozen=True):
    """Ack or release rows."""

    lease_ref: LeaseRef
    ids: bytes
    release: bool = False
    error: str | None = None  # why they are released


class Leave(RpcRequest[Done], tag="Leave", frozen=True):
    """Ack whole steps and detach. `lost` says that an exception is the cause."""

    task: TaskKey
    stream: str
    ack: tuple[int, ...] = ()
    lost: bool = False
    yielded: int | None = None  # how many steps; one that was begun beyond them was not delivered
    loading: bool = False  # a `Seek` follows, whose state may count the steps that it leaves
    error: str | None = None  # the exception, if `lost`


class Evict(Message, tag="Evict", frozen=True):
    """The stream is detached, and raises `failure` from now on."""

    stream: str
    failure: ErrorInfo


ToStream: TypeAlias = Offer | Revoke | Consent | Recall | Rejoined
"""What a stream is told unasked, apart from its eviction."""
