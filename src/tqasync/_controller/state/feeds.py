"""The ledger's records of feeds, catalogs and passes, and the facts that change them."""

from collections.abc import Collection, Iterable
from itertools import product
from typing import Literal, Self, TypeAlias, assert_never

import numpy as np
from msgspec import Struct, field
from msgspec.structs import replace

from tqasync._controller.state.recipes import recipe_of
from tqasync._controller.state.table import Table
from tqasync._wire import DatasetSpec, FeedOffset, FeedParams, RankId, Recipe, Reweight

FeedPhase: TypeAlias = Literal["running", "finished", "failed", "left"]

_MAX_MISSED = 4096  # in one series, beyond one for each rank


class FeedRecord(Struct):
    """One feed of a partition. The batches before `next`, and those in `ahead`, are committed."""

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
    first_fields: tuple[str, ...] = field(name="first_fields", default=())  # of its first rows
    fields: tuple[str, ...] = field(name="fields", default=())  # that any of its rows has had
    checksum: int = field(name="checksum", default=0)  # of the batch before `next`, if ordered
    start: FeedOffset | None = field(name="start", default=None)  # of this run
    admitted: int = field(name="admitted", default=0)
    """This run may have read the batches before this one. Kept only if it can be reweighted."""

    former_owner: str = field(name="former_owner", default="")
    """The session that was disconnected when this run began without an owner, and may come back."""

    def has(self, number: int) -> bool:
        return number < self.next or number in self.ahead

    def uneven_fields(self, batch_fields: Collection[str]) -> set[str]:
        """The fields that either a batch or the earlier ones have, but not both."""
        return set(self.fields).symmetric_difference(batch_fields) if self.fields else set()

    @property
    def position(self) -> FeedOffset:
        saved = self.start.saved if self.start else None
        return FeedOffset(self.run, self.next, tuple(sorted(self.ahead)), self.checksum, saved)

    @property
    def recipe(self) -> Recipe:
        return self.params.recipe or recipe_of(
            self.params, max([0, self.next - 1, *self.ahead]) + 1
        )


class DatasetPass(Struct):
    """One way through a dataset, in a partition of its own. Its ranks are those of its task."""

    catalog: str = field(name="shelf")
    dataset: str = field(name="dataset")
    epoch: int = field(name="epoch")
    task: str = field(name="task")
    shares: int = field(name="shares")
    replicas: int = field(name="replicas")
    entered: dict[RankId, str] = field(name="seated", default_factory=dict)
    """The session of each rank that is in the pass."""
    left: set[RankId] = field(name="left", default_factory=set)
    all_fields: bool = field(name="all_fields", default=False)
    """Whether its steps have every field that its feed has written by then."""

    start: int | None = field(name="start", default=None)
    """The step at which a loaded state resumes it. None if it was begun without one."""

    previewed: set[RankId] = field(name="previewed", default_factory=set)
    """The ranks that have stopped within their first step, and whose shares are kept for them."""

    has_set_epoch: bool = field(name="has_set_epoch", default=False)
    """Whether the rank that began it had set its epoch."""

    @property
    def size(self) -> int:
        return self.shares * self.replicas

    @property
    def rank_ids(self) -> list[RankId]:
        return list(product(range(self.shares), range(self.replicas)))


class PassSeries(Struct):
    """What outlasts the passes that the same ranks make over one dataset."""

    opened: int = field(name="opened", default=0)
    """The number of the next pass, which is part of its partition's name."""

    missed: set[tuple[int, RankId]] = field(name="missed", default_factory=set)
    """Each epoch whose pass has gone on without a rank, with that rank. The latest are kept."""


def pass_name(series: str, number: int) -> str:
    return f"{series}/pass-{number}"


def parse_pass_name(partition: str) -> tuple[str, int]:
    """The series and the number of a pass."""
    series, _, number = partition.rpartition("/pass-")
    return series, int(number)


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
    """For each dataset, how many passes each rank has begun."""

    shifts: dict[str, dict[RankId, int]] = field(name="shifts", default_factory=dict)
    """For each dataset, by how much a loaded state has shifted each rank's epochs."""

    series: dict[str, PassSeries] = field(name="series", default_factory=dict)
    """One for a split dataset, and one for each dp_rank of any other."""

    ranks: int = field(name="ranks", default=0)  # of the job, once one has begun a pass

    @property
    def has_every_rank(self) -> bool:
        """Whether each rank of the job has begun a pass, so that no manager is still to come."""
        return 0 < self.ranks <= len({rank for counts in self.next.values() for rank in counts})


class FeedFact(Struct, frozen=True, array_like=True):
    """A change to `FeedRegistry`. It is stored like any other fact: keep its tag and its order."""


class RecordFact(FeedFact, frozen=True):
    """A change to one `FeedRecord`."""

    partition: str
    name: str


class FeedStarted(RecordFact, tag="FeedOpened", frozen=True):
    owner: str
    process: str
    params: FeedParams
    position: FeedOffset
    former_owner: str = ""


class FeedBatchCommitted(RecordFact, tag="Fed", frozen=True):
    """A batch was committed. Its rows, if it has any, are in the preceding fact."""

    number: int
    rows: int = 0
    checksum: int = 0


class FeedFieldsChanged(RecordFact, tag="FeedFieldsChanged", frozen=True):
    """The batch just committed has these fields, and is the first or differs from earlier ones.

    The `optional` fields now hold objects, and are None in every row that lacks them.
    """

    fields: tuple[str, ...]
    optional: tuple[str, ...]


class FeedBatchesAdmitted(RecordFact, tag="FeedBatchesAdmitted", frozen=True):
    stop: int


class FeedReweighted(RecordFact, tag="FeedReweighted", frozen=True):
    reweight: Reweight


class FeedEnded(RecordFact, tag="FeedEnded", frozen=True):
    state: FeedPhase
    reason: str = ""


class FeedAdopted(RecordFact, tag="FeedAdopted", frozen=True):
    """A feed has its former owner again; or a finished one has a new owner, for a later load."""

    owner: str
    process: str
    params: FeedParams | None = None  # that owner's, for a feed that the first release began


class ManagerJoined(FeedFact, tag="ManagerCame", frozen=True):
    catalog: str
    key: str
    datasets: dict[str, DatasetSpec]
    manager: str
    process: str
    caller: str


class ManagerLeft(FeedFact, tag="ManagerWent", frozen=True):
    """A manager has left its catalog. The catalog is deleted with its last manager."""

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
    all_fields: bool = False
    start: int | None = None
    has_set_epoch: bool = False


class PassEntered(FeedFact, tag="PassEntered", frozen=True):
    """A rank has entered a pass.

    `rank` identifies it in the job, and `rank_id` in the pass. They differ if the dataset is not
    split.
    """

    partition: str
    number: int
    rank: RankId
    rank_id: RankId
    session: str
    shift: int | None = None
    ranks: int = 0  # of the job


class PassPreviewed(FeedFact, tag="PassPreviewed", frozen=True):
    """A rank has stopped within its first step of a pass, and may enter it again."""

    partition: str
    rank_id: RankId


class PassLeft(FeedFact, tag="PassLeft", frozen=True):
    """A pass keeps a rank's share no longer. If `missed`, the rank may yet ask for that epoch."""

    partition: str
    rank_id: RankId
    missed: bool = False


AnyFact: TypeAlias = (
    FeedStarted | FeedBatchCommitted | FeedFieldsChanged | FeedEnded | FeedAdopted
    | FeedBatchesAdmitted | FeedReweighted
    | ManagerJoined | ManagerLeft | PassOpened | PassEntered | PassPreviewed | PassLeft
)  # fmt: skip


class FeedRegistry(Struct):
    """All feeds, passes and catalogs, as plain data. Feeds and passes are keyed by partition."""

    records: dict[str, dict[str, FeedRecord]] = field(name="feeds", default_factory=dict)
    passes: dict[str, DatasetPass] = field(name="passes", default_factory=dict)
    catalogs: dict[str, Catalog] = field(name="shelves", default_factory=dict)

    def find_running(self, partition: str, run: str) -> FeedRecord | None:
        for feed in self.records.get(partition, {}).values():
            if feed.run == run:
                return feed if feed.state == "running" else None
        return None

    def passes_of(self, series: str) -> list[str]:
        """The partitions of a series' passes, oldest first."""
        names = (name for name in self.passes if parse_pass_name(name)[0] == series)
        return sorted(names, key=parse_pass_name)

    def forget(self, partition: str) -> None:
        self.records.pop(partition, None)
        self.passes.pop(partition, None)

    def without_clients(self) -> Self:
        """A copy for a checkpoint: each feed's position, for whoever opens that feed again."""
        feeds = {
            partition: {
                name: replace(feed, run="", owner="", former_owner="")
                for name, feed in feeds.items()
            }
            for partition, feeds in self.records.items()
            if partition not in self.passes
        }
        return type(self)(feeds)

    def adopt(self, saved: Self, partitions: Iterable[str]) -> None:
        """Take the saved records of these partitions, which a snapshot has replaced."""
        for name in partitions:
            self.forget(name)
            if name in saved.records:
                self.records[name] = saved.records[name]
        self.passes |= saved.passes
        self.catalogs |= saved.catalogs

    def apply(self, fact: AnyFact) -> None:
        match fact:
            case FeedBatchCommitted():
                feed = self.records[fact.partition][fact.name]
                feed.rows += fact.rows
                feed.checksum = fact.checksum if feed.params.ordered else 0
                feed.ahead.add(fact.number)
                while feed.next in feed.ahead:
                    feed.ahead.remove(feed.next)
                    feed.next += 1
            case FeedFieldsChanged():
                feed = self.records[fact.partition][fact.name]
                feed.first_fields = feed.first_fields or fact.fields
                feed.fields = tuple(dict.fromkeys(feed.fields + fact.fields))
            case FeedStarted():
                self._open(fact)
            case FeedBatchesAdmitted():
                self.records[fact.partition][fact.name].admitted = fact.stop
            case FeedReweighted():
                feed = self.records[fact.partition][fact.name]
                reweights = (*(feed.recipe.reweights or ()), fact.reweight)
                feed.params = replace(feed.params, recipe=replace(feed.recipe, reweights=reweights))
            case FeedEnded():
                feed = self.records[fact.partition][fact.name]
                feed.state, feed.reason = fact.state, fact.reason
            case FeedAdopted():
                feed = self.records[fact.partition][fact.name]
                feed.owner, feed.process, feed.former_owner = fact.owner, fact.process, ""
                feed.params = fact.params or feed.params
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
                    fact.catalog, fact.dataset, fact.epoch, fact.task, fact.shares, fact.replicas,
                    all_fields=fact.all_fields, start=fact.start, has_set_epoch=fact.has_set_epoch,
                )  # fmt: skip
                self._series(fact.partition).opened = parse_pass_name(fact.partition)[1] + 1
            case PassEntered():
                dataset_pass = self.passes[fact.partition]
                dataset_pass.entered[fact.rank_id] = fact.session
                dataset_pass.previewed.discard(fact.rank_id)
                dataset_pass.left.discard(fact.rank_id)
                self._series(fact.partition).missed.discard((dataset_pass.epoch, fact.rank_id))
                catalog, dataset = self.catalogs[dataset_pass.catalog], dataset_pass.dataset
                catalog.next.setdefault(dataset, {})[fact.rank] = fact.number + 1
                catalog.ranks = fact.ranks
                if fact.shift is not None:
                    catalog.shifts.setdefault(dataset, {})[fact.rank] = fact.shift
            case PassPreviewed():
                dataset_pass = self.passes[fact.partition]
                del dataset_pass.entered[fact.rank_id]
                dataset_pass.previewed.add(fact.rank_id)
            case PassLeft():
                dataset_pass = self.passes[fact.partition]
                dataset_pass.entered.pop(fact.rank_id, None)
                dataset_pass.previewed.discard(fact.rank_id)
                dataset_pass.left.add(fact.rank_id)
                if fact.missed:
                    missed = self._series(fact.partition).missed
                    missed.add((dataset_pass.epoch, fact.rank_id))
                    if len(missed) > _MAX_MISSED + dataset_pass.size:
                        missed.remove(min(missed))
            case _:
                assert_never(fact)

    def label_batch(self, fact: FeedBatchCommitted, table: Table, next_row: int) -> None:
        """Record in each row where its batch starts, while batch numbers and places agree."""
        feed = self.records[fact.partition][fact.name]
        if feed.params.ordered and feed.rows == table.placed:
            slots = table.live(next_row - fact.rows)
            table.column("batch", np.int64)[slots] = fact.number
            table.column("base", np.int64)[slots] = table.placed - fact.rows
            table.column("checksum", np.int64)[slots] = fact.checksum

    def reposition(self, partition: str, name: str, place: int) -> None:
        """Have a feed put its next row at this place."""
        self.records[partition][name].rows = place

    def _series(self, partition: str) -> PassSeries:
        catalog = self.catalogs[self.passes[partition].catalog]
        return catalog.series.setdefault(parse_pass_name(partition)[0], PassSeries())

    def _open(self, fact: FeedStarted) -> None:
        at, feeds = fact.position, self.records.setdefault(fact.partition, {})
        new = FeedRecord(fact.name, at.run, fact.owner, fact.process, fact.params, first_run=at.run)
        new.start, new.next, new.ahead, new.checksum = at, at.next, set(at.ahead), at.checksum
        new.former_owner = fact.former_owner
        if old := feeds.get(fact.name):
            new.rows, new.first_run, new.runs = old.rows, old.first_run, old.runs + 1
            new.first_fields, new.fields = old.first_fields, old.fields
        feeds[fact.name] = new
