"""What the ledger remembers of feeds, and of the passes of ranks over managed datasets."""

from collections.abc import Iterable
from typing import Literal, Self, TypeAlias, assert_never

from msgspec import Struct, field
from msgspec.structs import replace

from tqasync._wire import DatasetSpec, FeedOffset, FeedParams, RankId

FeedPhase: TypeAlias = Literal["running", "finished", "failed", "left"]


class FeedRecord(Struct):
    """One feed of a partition. Batches before `next` are in, and so are those `ahead`."""

    name: str = field(name="name")
    run: str = field(name="run")
    """Names this attempt at the feed, so that the workers of an earlier one can write nothing."""

    owner: str = field(name="owner")
    process: str = field(name="process")
    params: FeedParams = field(name="terms")
    next: int = field(name="next", default=0)
    ahead: set[int] = field(name="ahead", default_factory=set)
    state: FeedPhase = field(name="state", default="running")
    reason: str = field(name="reason", default="")
    rows: int = field(name="rows", default=0)  # that its batches before `next` have added
    first_run: str = field(name="first_run", default="")
    runs: int = field(name="runs", default=1)

    def has(self, number: int) -> bool:
        return number < self.next or number in self.ahead

    @property
    def position(self) -> FeedOffset:
        return FeedOffset(self.run, self.next, tuple(sorted(self.ahead)))


class DatasetPass(Struct):
    """One way through a dataset, in a partition of its own. Its seats are those of its task."""

    catalog: str = field(name="shelf")
    dataset: str = field(name="dataset")
    epoch: int = field(name="epoch")
    task: str = field(name="task")
    shares: int = field(name="shares")
    replicas: int = field(name="replicas")
    seated: dict[RankId, str] = field(
        name="seated", default_factory=dict
    )  # the session in each seat
    left: set[RankId] = field(name="left", default_factory=set)

    @property
    def seats(self) -> int:
        return self.shares * self.replicas


class Catalog(Struct):
    """The datasets that the managers of one job have in common."""

    key: str = field(name="key")
    datasets: dict[str, DatasetSpec] = field(name="datasets")
    managers: dict[str, str] = field(name="managers", default_factory=dict)  # session -> process
    callers: set[str] = field(name="callers", default_factory=set)
    """The queues that have had a manager here."""

    feeders: dict[str, str] = field(name="feeders", default_factory=dict)
    """For each dataset, the manager that fed its last pass."""

    next: dict[str, dict[RankId, int]] = field(name="next", default_factory=dict)
    """For each dataset, the number of each rank's next pass."""

    shifts: dict[str, dict[RankId, int]] = field(name="shifts", default_factory=dict)
    """For each dataset, by how much a loaded state has shifted each rank's epochs."""


class FeedFact(Struct, frozen=True, array_like=True):
    """A change to `FeedRegistry`. It is stored like any other fact: keep its tag and its order."""


class FeedStarted(FeedFact, tag="FeedOpened", frozen=True):
    partition: str
    name: str
    owner: str
    process: str
    params: FeedParams
    position: FeedOffset


class FeedBatchCommitted(FeedFact, tag="Fed", frozen=True):
    """A batch is in. Its rows, if it has any, are in the fact before this one."""

    partition: str
    name: str
    number: int
    rows: int = 0


class FeedEnded(FeedFact, tag="FeedEnded", frozen=True):
    partition: str
    name: str
    state: FeedPhase
    reason: str = ""


class FeedAdopted(FeedFact, tag="FeedAdopted", frozen=True):
    """A finished feed has a new owner, should a loaded state need its rows again."""

    partition: str
    name: str
    owner: str
    process: str


class ManagerJoined(FeedFact, tag="ManagerCame", frozen=True):
    catalog: str
    key: str
    datasets: dict[str, DatasetSpec]
    manager: str
    process: str
    caller: str


class ManagerLeft(FeedFact, tag="ManagerWent", frozen=True):
    """A shelf goes with its last manager."""

    catalog: str
    manager: str


class PassOpened(FeedFact, tag="PassOpened", frozen=True):
    partition: str
    catalog: str
    dataset: str
    epoch: int
    task: str
    shares: int
    replicas: int
    feeder: str


class PassEntered(FeedFact, tag="PassEntered", frozen=True):
    """`rank` is a place in the job, and `seat` one in the pass. They differ if it is not split."""

    partition: str
    number: int
    rank: RankId
    rank_id: RankId
    session: str
    shift: int | None = None


class PassLeft(FeedFact, tag="PassLeft", frozen=True):
    partition: str
    rank_id: RankId


AnyFact: TypeAlias = (
    FeedStarted | FeedBatchCommitted | FeedEnded | FeedAdopted
    | ManagerJoined | ManagerLeft | PassOpened | PassEntered | PassLeft
)  # fmt: skip


class FeedRegistry(Struct):
    """All of it is plain data. Feeds and passes go by the name of their partition."""

    feeds: dict[str, dict[str, FeedRecord]] = field(name="feeds", default_factory=dict)
    passes: dict[str, DatasetPass] = field(name="passes", default_factory=dict)
    catalogs: dict[str, Catalog] = field(name="shelves", default_factory=dict)

    def find(self, partition: str, run: str) -> FeedRecord | None:
        for progress in self.feeds.get(partition, {}).values():
            if progress.run == run:
                return progress
        return None

    def forget(self, partition: str) -> None:
        self.feeds.pop(partition, None)
        self.passes.pop(partition, None)

    def without_clients(self) -> Self:
        """For a checkpoint: each feed's position, for whoever opens that feed again."""
        feeds = {
            partition: {name: replace(it, run="", owner="") for name, it in feeds.items()}
            for partition, feeds in self.feeds.items()
            if partition not in self.passes
        }
        return type(self)(feeds)

    def adopt(self, saved: Self, partitions: Iterable[str]) -> None:
        """These partitions have been replaced by saved ones."""
        for name in partitions:
            self.forget(name)
            if name in saved.feeds:
                self.feeds[name] = saved.feeds[name]
        self.passes |= saved.passes
        self.catalogs |= saved.catalogs

    def apply(self, fact: AnyFact) -> None:
        match fact:
            case FeedBatchCommitted():
                progress = self.feeds[fact.partition][fact.name]
                progress.rows += fact.rows
                progress.ahead.add(fact.number)
                while progress.next in progress.ahead:
                    progress.ahead.remove(progress.next)
                    progress.next += 1
            case FeedStarted():
                self._open(fact)
            case FeedEnded():
                progress = self.feeds[fact.partition][fact.name]
                progress.state, progress.reason = fact.state, fact.reason
            case FeedAdopted():
                progress = self.feeds[fact.partition][fact.name]
                progress.owner, progress.process = fact.owner, fact.process
            case ManagerJoined():
                catalog = self.catalogs.setdefault(fact.catalog, Catalog(fact.key, fact.datasets))
                catalog.managers[fact.manager] = fact.process
                catalog.callers.add(fact.caller)
            case ManagerLeft():
                del self.catalogs[fact.catalog].managers[fact.manager]
                if not self.catalogs[fact.catalog].managers:
                    del self.catalogs[fact.catalog]
            case PassOpened():
                self.catalogs[fact.catalog].feeders[fact.dataset] = fact.feeder
                self.passes[fact.partition] = DatasetPass(
                    fact.catalog, fact.dataset, fact.epoch, fact.task, fact.shares, fact.replicas
                )
            case PassEntered():
                it = self.passes[fact.partition]
                it.seated[fact.rank_id] = fact.session
                self.catalogs[it.catalog].next.setdefault(it.dataset, {})[fact.rank] = (
                    fact.number + 1
                )
                if fact.shift is not None:
                    self.catalogs[it.catalog].shifts.setdefault(it.dataset, {})[fact.rank] = (
                        fact.shift
                    )
            case PassLeft():
                it = self.passes[fact.partition]
                it.seated.pop(fact.rank_id, None)
                it.left.add(fact.rank_id)
            case _:
                assert_never(fact)

    def _open(self, fact: FeedStarted) -> None:
        at, feeds = fact.position, self.feeds.setdefault(fact.partition, {})
        new = FeedRecord(
            fact.name, at.run, fact.owner, fact.process, fact.params, at.next, set(at.ahead)
        )
        new.first_run = at.run
        if old := feeds.get(fact.name):
            new.rows, new.first_run, new.runs = old.rows, old.first_run, old.runs + 1
        feeds[fact.name] = new
