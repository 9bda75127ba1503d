"""Feeds, and the passes of ranks over a manager's datasets."""

from tqasync.wire.parts import Part, Reply, Request, Seat


class FeedTerms(Part, frozen=True):
    ordered: bool
    buffer: int
    """The bytes that the feed may be ahead of its consumers."""

    order: dict[str, int | bool | None]
    """The arguments that decide which rows a batch's number stands for."""

    repeatable: bool = False
    """Whether the source can be read again."""


class Position(Part, frozen=True):
    """Where a run of a feed starts: at batch `next`, passing over those that are `ahead`."""

    run: str
    next: int = 0
    ahead: tuple[int, ...] = ()


class OpenFeed(Request, tag="OpenFeed", frozen=True):
    """Begin a run of a feed or, if its key has one under way, join that."""

    partition: str
    key: str | None
    run: str
    terms: FeedTerms
    tasks: tuple[str, ...] = ()


class FeedOpened(Reply, tag="FeedOpened", frozen=True):
    """Without a `position`, the caller has nothing to put for now. `WatchOrders` tells the rest."""

    name: str
    position: Position | None


class EndFeed(Request, tag="EndFeed", frozen=True):
    """Every batch is in, or else one has failed with `error`."""

    partition: str
    run: str
    error: str | None = None


class WaitFeed(Request, tag="WaitFeed", frozen=True):
    partition: str
    name: str
    timeout: float | None = None


class Dataset(Part, frozen=True):
    split: bool
    terms: FeedTerms


class OpenShelf(Request, tag="OpenShelf", frozen=True):
    """Join the managers of the same `key`. `caller` is the session of the user's own queue."""

    key: str
    caller: str
    datasets: dict[str, Dataset]


class ShelfOpened(Reply, tag="ShelfOpened", frozen=True):
    shelf: str


class Order(Part, frozen=True):
    """A run of a feed, or of a manager's pass over a `dataset`."""

    partition: str
    dataset: str
    epoch: int
    position: Position


class WatchOrders(Request, tag="WatchOrders", frozen=True):
    """Wait until the runs that this session should be feeding are no longer these."""

    shelf: str
    runs: frozenset[str]


class Orders(Reply, tag="Orders", frozen=True):
    orders: list[Order]


class BeginPass(Request, tag="BeginPass", frozen=True):
    """Seat this session in a rank's next pass, until it ends. Answered once fields are known."""

    shelf: str
    manager: str
    dataset: str
    task: str
    seat: Seat
    dp_size: int
    replicas: int
    epoch: int | None = None  # None: the number of the pass
    timeout: float | None = None
    resumes: bool = False  # whether this rank's later passes count on from `epoch`


class PassBegun(Reply, tag="PassBegun", frozen=True):
    partition: str
    epoch: int
    fields: tuple[str, ...]
