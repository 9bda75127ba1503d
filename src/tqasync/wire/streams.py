"""A consumer's way through a task."""

from typing import Any, Literal

from tqasync.wire.parts import (
    Claim,
    Failure,
    Labels,
    Layout,
    Message,
    Part,
    Reply,
    Request,
    Seat,
    TaskKey,
)
from tqasync.wire.positions import Mark


class Plan(Part, frozen=True):
    """The stream arguments on which all consumers of a task must agree."""

    fields: tuple[str, ...]
    batch_size: int
    micro_batch_size: int | None = None
    ranked: bool = False
    dp_size: int | None = None
    replicas: int | None = 1
    sampler: str = "fifo"
    sampler_options: dict[str, Any] = {}
    tail: Literal["keep", "pad", "drop"] = "keep"
    max_deliveries: int | None = None
    balance: str | None = None
    max_tokens: int | None = None
    totals: tuple[str, ...] = ()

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


class Terms(Part, frozen=True):
    """The stream arguments that each consumer chooses for itself."""

    seat: Seat = (0, 0)
    manual: bool = False
    prefetch: int = 2
    max_steps: int | None = None
    max_wait: float | None = None
    max_unacked: int | None = None
    units: tuple[str, ...] = ()  # those on the consumer's own host
    lags: bool = False
    progress: bool = False


class Progress(Part, frozen=True):
    """The rows of a task that are behind a consumer, and all that it has, once that is known."""

    rows: int
    total: int | None = None


class Join(Request, frozen=True):
    stream: str
    task: TaskKey
    plan: Plan
    terms: Terms


class Joined(Reply, frozen=True):
    mark: Mark
    """The steps before this consumer's first."""


class Load(Request, frozen=True):
    """Take the task to a saved position, unless it is there."""

    task: TaskKey
    plan: Plan
    seat: Seat
    mark: Mark


class Standing(Part, frozen=True):
    task: TaskKey
    plan: Plan
    mark: Mark


class Survey(Request, frozen=True):
    """Ask how far the partition's tasks have come."""

    partition: str


class Standings(Reply, frozen=True):
    tasks: list[Standing]


class LoadAll(Request, frozen=True):
    """Take these tasks to their positions, and the partition's others to their start."""

    partition: str
    tasks: list[Standing]


class Offer(Message, frozen=True):
    """A consumer's share of a step, to fetch now. It starts at position `start` of the step."""

    stream: str
    step: int
    start: int
    labels: Labels
    layout: Layout
    padding: list[int]
    micro_batches: list[int]
    totals: dict[str, int | float] = {}


class Revoke(Message, frozen=True):
    """An offered step was taken back."""

    stream: str
    step: int


class Next(Request, frozen=True):
    """Ack whole steps, and wait for consent to begin another."""

    task: TaskKey
    stream: str
    ack: tuple[int, ...] = ()
    timeout: float | None = None


class Begin(Reply, frozen=True):
    """The consumer may yield a step that it was offered."""

    step: int
    number: int
    mark: Mark = Mark()  # of this step and all before it
    progress: Progress | None = None


class End(Reply, frozen=True):
    progress: Progress | None = None


class Ack(Message, frozen=True):
    """Ack whole steps without asking for another."""

    task: TaskKey
    stream: str
    steps: tuple[int, ...]


class Settle(Request, frozen=True):
    """Ack or release rows."""

    claim: Claim
    ids: bytes
    release: bool = False


class Leave(Request, frozen=True):
    """Ack whole steps and detach. `lost` says that an exception is the cause."""

    task: TaskKey
    stream: str
    ack: tuple[int, ...] = ()
    lost: bool = False
    yielded: int | None = None  # how many steps; one that was begun beyond them was not delivered


class Evict(Message, frozen=True):
    """The stream is detached, and raises this from now on."""

    stream: str
    failure: Failure
