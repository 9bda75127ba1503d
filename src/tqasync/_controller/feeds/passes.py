"""Coordinates passes over managed datasets: which pass a rank is on, and who feeds it.

1. Managers with the same key share a catalog, which counts each rank's passes.
2. The first rank to begin a pass has its partition made, and a manager assigned to feed it.
3. A rank leaves a pass when its session ends or it begins the next. Its share then counts as acked.
4. A pass is deleted when all its ranks have left, or when its catalog's last manager has.
"""

from dataclasses import dataclass
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.feeds.lifecycle import check_order
from tqasync._controller.feeds.sequencer import BatchSequencer
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.sessions import Session, Sessions, WaitQueue
from tqasync._controller.state import Ledger, Partition, feeds
from tqasync._controller.state.feeds import Catalog, DatasetPass
from tqasync._controller.validation import malformed
from tqasync._controller.writes.partitions import PartitionHandler, declare
from tqasync._schema import Declaration, show_field
from tqasync.errors import ConfigError, LeaseLost, ProducerFailed


@dataclass
class PassCoordinator:
    """Handles the requests of dataset managers, and of the ranks that read their datasets."""

    _ledger: Ledger
    _sessions: Sessions
    _schedulers: Schedulers
    _partitions: PartitionHandler
    _sequencer: BatchSequencer

    def __post_init__(self) -> None:
        self._watching = WaitQueue[Session](withdrawn="the manager was closed")
        self._beginning = WaitQueue[Session]()
        self._reassigned = False  # whether any manager's assignments may have changed

    # Managers

    def open_catalog(self, session: Session, request: wire.OpenCatalog) -> wire.CatalogOpened:
        catalogs = self._ledger.feeds.catalogs
        matching = (id for id, catalog in catalogs.items() if self._accepts(catalog, request))
        id = next(matching, session.id)
        for name, own in request.datasets.items() if id in catalogs else ():
            theirs = catalogs[id].datasets.get(name, own)
            check_order(f"dataset {name!r} of another manager", theirs.params, own.params)
            _check_same_types(name, theirs.params.declared, own.params.declared)
        joined = feeds.ManagerJoined(
            id, request.key, request.datasets, session.id, session.process, request.caller
        )
        self._ledger.apply(joined)
        return wire.CatalogOpened(request.id, id)

    def _accepts(self, catalog: Catalog, request: wire.OpenCatalog) -> bool:
        """Whether a manager belongs in this catalog.

        A queue's second manager is not a peer of its first, nor is a restarted job a peer of the
        dead one.
        """
        return (
            catalog.key == request.key
            and catalog.datasets.keys() == request.datasets.keys()
            and request.caller not in catalog.callers
            and any(map(self._sessions.is_connected, catalog.managers))
        )

    def watch(self, session: Session, request: wire.WatchAssignments) -> None:
        """Park a manager's request until its assignments differ from the runs that it has."""
        if session in self._watching:
            raise malformed("its manager is watching its passes already")
        self._watching.park(session, session, request, partial(self._assign, session.id, request))
        self._reassigned = True

    def review_assignments(self) -> None:
        self._reassigned = True

    def _assign(self, manager: str, request: wire.WatchAssignments) -> wire.Assignments | None:
        """A manager's assignments, or None while they are the runs that it has."""
        registry = self._ledger.feeds
        subjects = {name: (each.dataset, each.epoch) for name, each in registry.passes.items()}
        assignments = [
            wire.FeedAssignment(name, *subjects.get(name, ("", 0)), feed.position)
            for name, records in registry.records.items()
            for feed in records.values()
            if feed.owner == manager and feed.state == "running"
        ]
        runs = {assignment.position.run for assignment in assignments}
        return None if runs == request.runs else wire.Assignments(request.id, assignments)

    # Ranks

    def begin(self, session: Session, request: wire.BeginPass) -> None:
        """Enter a rank into its next pass, and park the request until the fields are known."""
        registry, dataset = self._ledger.feeds, request.dataset
        catalog = registry.catalogs.get(request.catalog)
        if catalog is None:
            raise _closed(dataset)
        if dataset not in catalog.datasets or session in self._beginning:
            raise malformed("it begins a pass over no dataset, or two at once")
        passes = registry.passes.items()
        entered = (name for name, record in passes if session.id in record.entered.values())
        name = next(entered, None) or self._enter(session, catalog, request)  # it may ask again
        attempt = partial(self._answer_begin, request.id, name)
        why = partial(self._sequencer.describe, name)
        self._beginning.park(session, session, request, attempt, why)

    def _enter(self, session: Session, catalog: Catalog, request: wire.BeginPass) -> str:
        """Move a rank from its last pass to its next, and return that pass's partition."""
        registry, dataset, rank = self._ledger.feeds, request.dataset, request.rank_id
        split, number = catalog.datasets[dataset].split, catalog.next.get(dataset, {}).get(rank, 0)
        name, rank_id = _partition_name(request, split, number), rank if split else (0, rank[1])
        if name not in registry.passes:
            self._open(name, catalog, request, number)
        _check_agreement(registry.passes[name], request, split)
        previous = _partition_name(request, split, number - 1)
        if previous in registry.passes and rank_id in registry.passes[previous].entered:
            self._leave(previous, rank_id)
        shift = registry.passes[name].epoch - number if request.resumes else None
        self._ledger.apply(feeds.PassEntered(name, number, rank, rank_id, session.id, shift))
        return name

    def _open(self, name: str, catalog: Catalog, request: wire.BeginPass, number: int) -> None:
        dataset = catalog.datasets[request.dataset]
        # The last feeder's workers are warm, but an unsplit pass must not depend on another rank.
        choices = [catalog.feeders.get(request.dataset) if dataset.split else None, request.manager]
        feeder = next((id for id in choices if id and id in catalog.managers), None)
        if feeder is None:
            raise _closed(request.dataset)
        shift = catalog.shifts.get(request.dataset, {}).get(request.rank_id, 0)
        epoch = number + shift if request.epoch is None else request.epoch
        shares = request.dp_size if dataset.split else 1
        partition = self._ledger.ensure(name)
        self._ledger.apply(declare(partition, dataset.params.declaration((request.task,))))
        self._ledger.apply(
            feeds.PassOpened(
                name, request.catalog, request.dataset, epoch, request.task, shares,
                request.replicas, feeder, request.all_fields,
            )
        )  # fmt: skip
        position = wire.FeedOffset(f"{name}/{partition.schema.revision}")
        process = catalog.managers[feeder]
        self._ledger.apply(feeds.FeedStarted(name, "", feeder, process, dataset.params, position))
        self._reassigned = True

    def _leave(self, name: str, rank_id: wire.RankId) -> None:
        self._ledger.apply(feeds.PassLeft(name, rank_id))
        dataset_pass = self._ledger.feeds.passes[name]
        error = LeaseLost(f"this rank has begun another pass over dataset {dataset_pass.dataset!r}")
        for scheduler in self._schedulers.in_partition(name):
            scheduler.evict_rank(rank_id, error)
        if len(dataset_pass.left) == dataset_pass.size:
            self._delete(name)

    def _delete(self, name: str, error: ProducerFailed | None = None) -> None:
        self._partitions.remove(name, error)
        self._reassigned = True

    # Events

    def end_session(self, session: Session) -> None:
        registry = self._ledger.feeds
        for name, dataset_pass in list(registry.passes.items()):
            for rank_id in [rank for rank, id in dataset_pass.entered.items() if id == session.id]:
                self._leave(name, rank_id)
        for id, catalog in list(registry.catalogs.items()):
            if session.id in catalog.managers:
                self._ledger.apply(feeds.ManagerLeft(id, session.id))
        for name, dataset_pass in list(registry.passes.items()):
            if dataset_pass.catalog not in registry.catalogs:
                self._delete(name, _closed(dataset_pass.dataset))

    def advance(self) -> None:
        for name, dataset_pass in self._ledger.feeds.passes.items():
            if dataset_pass.left:
                self._ack_for_departed(self._ledger.partitions[name], dataset_pass)
        if self._beginning:
            self._beginning.advance()
        if self._reassigned:
            self._reassigned = False
            self._watching.advance()

    def _answer_begin(self, request: int, name: str) -> wire.PassBegun | None:
        """The reply to a request to begin a pass, or None until the fields are known."""
        dataset_pass = self._ledger.feeds.passes.get(name)
        partition = self._ledger.partitions.get(name)
        if dataset_pass is None or partition is None:
            raise ProducerFailed(f"partition {name!r} was deleted before its first batch")
        if partition.error is not None:
            raise producer_failed(partition)
        if not (partition.schema.fields or partition.sealed):
            return None
        fields = self._ledger.feeds.records[name][""].first_fields or tuple(partition.schema.fields)
        return wire.PassBegun(request, name, dataset_pass.epoch, fields)

    def _ack_for_departed(self, partition: Partition, dataset_pass: DatasetPass) -> None:
        """Ack for the ranks that have left, so that the rest neither wait nor fill the memory."""
        for task in partition.tasks.values():
            attached = {record.params.rank_id for record in task.member_records.values()}
            for step in list(task.steps.values()):
                is_settled = len(step.acked | dataset_pass.left) == dataset_pass.size
                if is_settled and attached <= step.acked:
                    self._ledger.finish_step(task.key, step.id)


def _partition_name(request: wire.BeginPass, split: bool, number: int) -> str:
    rank = "" if split else f"/rank-{request.rank_id[0]}"
    return f"{request.dataset}/{request.catalog[:8]}{rank}/pass-{number}"


def _check_same_types(dataset: str, theirs: Declaration, own: Declaration) -> None:
    for argument in ("dtypes", "ragged"):
        differing = getattr(theirs, argument).items() ^ getattr(own, argument).items()
        if differing:
            raise ConfigError(
                f"another manager of dataset {dataset!r} has other `{argument}` for field "
                f"{show_field(min(differing)[0])}: give every manager the same ExecutionOptions"
            )


def _check_agreement(dataset_pass: DatasetPass, request: wire.BeginPass, split: bool) -> None:
    epoch = dataset_pass.epoch if request.epoch is None else request.epoch
    pairs = {
        "task": (dataset_pass.task, request.task),
        "dp_size": (dataset_pass.shares, request.dp_size if split else 1),
        "replicas": (dataset_pass.replicas, request.replicas),
        "epoch": (dataset_pass.epoch, epoch),
    }
    for what, (theirs, own) in pairs.items():
        if theirs != own:
            raise ConfigError(
                f"other ranks began this pass over dataset {dataset_pass.dataset!r} with "
                f"{what}={theirs!r}, not {own!r}: give every rank the same"
            )


def _closed(dataset: str) -> ProducerFailed:
    return ProducerFailed(
        f"the DatasetManager that feeds dataset {dataset!r} is closed: "
        "keep it open for as long as its shards are read"
    )
