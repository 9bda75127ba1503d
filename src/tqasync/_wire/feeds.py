"""Messages that run feeds, and the passes of ranks over managed datasets."""

from tqasync._schema import Declaration
from tqasync._wire.parts import Done, RankId, Reply, RpcRequest, WireStruct
from tqasync._wire.recipes import LegacyOrder, Recipe, Reweight
from tqasync._wire.streams import Watermark


class FeedParams(WireStruct, frozen=True):
    ordered: bool
    buffer: int
    """The bytes that the feed may be ahead of its consumers."""

    order: dict[str, int | bool | None]
    """The arguments that decide which rows a batch's number stands for."""

    repeatable: bool = False
    """Whether the source can be read again."""

    declared: Declaration = Declaration()
    """The `ragged` and `dtypes` of each partition that it fills."""

    recipe: Recipe | None = None
    """As its caller gives it, or as a resume has changed it. The first release had none."""

    legacy: LegacyOrder | None = None
    """The order that the source can have instead, to finish an epoch of the first release."""

    ahead: int | None = None
    """The rows that the feed may be ahead of its consumers."""

    def declaration(self, tasks: tuple[str, ...]) -> Declaration:
        """What the feed declares of a partition with these tasks."""
        return Declaration(tasks, self.declared.ragged, self.declared.dtypes)


class FeedOffset(WireStruct, frozen=True):
    """Where a run of a feed starts: at batch `next`, passing over those that are `ahead`."""

    run: str
    next: int = 0
    ahead: tuple[int, ...] = ()
    checksum: int = 0
    """Of the batch before `next`, if an earlier run put it. It is made again, to compare."""

    saved: Recipe | None = None
    """For a pass that a state resumes at its start: that state's recipe, to compare."""


class OpenFeed(RpcRequest["FeedOpened"], tag="OpenFeed", frozen=True):
    """Begin a run of a feed or, if its key has one under way, join that."""

    partition: str
    key: str | None
    run: str
    params: FeedParams
    tasks: tuple[str, ...] = ()
    resumes_stopped: bool = False
    """Whether to go on with a stopped feed that has no key and the same rows, if there is one."""


class FeedOpened(Reply, tag="FeedOpened", frozen=True):
    """Without a `position`, the caller has nothing to put until it gets an assignment."""

    name: str
    position: FeedOffset | None


class AdmitBatch(RpcRequest["BatchAdmitted"], tag="AdmitBatch", frozen=True):
    """Wait until a feed may read the batch of this number, and learn of new reweights."""

    partition: str
    run: str
    number: int
    known_reweights: int = 0


class BatchAdmitted(Reply, tag="BatchAdmitted", frozen=True):
    """The batches before `stop` may be read. No later reweight will change them."""

    stop: int
    reweights: tuple[Reweight, ...]


class ReweightFeed(RpcRequest[Done], tag="ReweightFeed", frozen=True):
    """Change the weights of the feed called `name`, for batches that are not yet admitted."""

    partition: str
    name: str
    weights: tuple[float, ...]


class GetRecipe(RpcRequest["CurrentRecipe"], tag="GetRecipe", frozen=True):
    """Ask for the recipe of the feed that gave the rows of `mark`, with its latest reweights."""

    partition: str
    mark: Watermark


class CurrentRecipe(Reply, tag="CurrentRecipe", frozen=True):
    recipe: Recipe | None
    """None if the partition no longer has that feed."""


class EndFeed(RpcRequest[Done], tag="EndFeed", frozen=True):
    """Every batch is in, or else one has failed with `error`."""

    partition: str
    run: str
    error: str | None = None


class WaitFeed(RpcRequest[Done], tag="WaitFeed", frozen=True):
    """Wait until the feed called `name` has ended."""

    partition: str
    name: str
    timeout: float | None = None


class DatasetSpec(WireStruct, frozen=True):
    split: bool
    params: FeedParams


class OpenCatalog(RpcRequest["CatalogOpened"], tag="OpenShelf", frozen=True):
    """Join the managers of the same `key`. `caller` is the session of the user's own queue."""

    key: str
    caller: str
    datasets: dict[str, DatasetSpec]


class CatalogOpened(Reply, tag="ShelfOpened", frozen=True):
    catalog: str


class FeedAssignment(WireStruct, frozen=True):
    """A run of a feed, or of a manager's pass over a `dataset`."""

    partition: str
    dataset: str
    epoch: int
    position: FeedOffset
    recipe: Recipe | None = None


class WatchAssignments(RpcRequest["Assignments"], tag="WatchOrders", frozen=True):
    """Wait until the runs that this session should be feeding are no longer these."""

    catalog: str
    runs: frozenset[str]


class Assignments(Reply, tag="Orders", frozen=True):
    assignments: list[FeedAssignment]


class BeginPass(RpcRequest["PassBegun"], tag="BeginPass", frozen=True):
    """Join a pass over an epoch, until the pass ends. Answered once the fields are known."""

    catalog: str
    manager: str
    dataset: str
    task: str
    rank_id: RankId
    dp_size: int
    replicas: int
    epoch: int | None = None  # None: how many passes the rank has begun
    timeout: float | None = None
    resumes: bool = False  # whether this rank's later passes count on from `epoch`
    all_fields: bool = False  # whether it also reads the fields that only later batches bring
    start: int = 0  # the step at which it `resumes`
    saved: Watermark | None = None  # the position from which it goes on, for its recipe
    has_set_epoch: bool = False  # whether the user chose the epoch


class PassBegun(Reply, tag="PassBegun", frozen=True):
    partition: str
    epoch: int
    fields: tuple[str, ...]
    """Those of the first batch, so that ranks agree whenever they come."""
