"""Coordinates passes over managed datasets: which pass a rank is on, and who feeds it.

1. Managers with the same key share a catalog. A rank asks it for an epoch: the one that is set, or
   else the number of passes that the rank has begun.
2. The rank enters the oldest pass over that epoch which it has not read. If there is none, a
   partition is made, and a manager assigned to feed it. If the source can be read again, ranks that
   have set the epoch share no pass with those that have not, so no look costs them a step.
3. A rank leaves a pass when its session ends or it begins another. Its share then counts as acked.
4. A rank that stops within its first step has only previewed the pass, which keeps its share. It
   gives that up by beginning a pass with no epoch set.
5. A pass goes on without a rank that has read a newer one. It does so too, rather than overrun its
   buffer, if the rank has previewed it or is reading another in its stead. Should that rank then
   ask for the epoch, it gets a pass to itself.
6. A pass is deleted when all its ranks have left, or when its catalog's last manager has. So is one
   that all have only previewed, if its source can be read again.
"""

from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.feed_interface import is_read, pass_task, recipe_conflict
from tqasync._controller.feeds.lifecycle import check_same_rows
from tqasync._controller.feeds.sequencer import BatchSequencer
from tqasync._controller.feeds.skew import SkewDetector
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.sessions import Session, Sessions, WaitQueue
from tqasync._controller.state import Ledger, Partition, feeds, recipes
from tqasync._controller.state.feeds import Catalog, DatasetPass
from tqasync._controller.validation import malformed
from tqasync._controller.writes.partitions import PartitionHandler, declare
from tqasync._schema import Declaration, show_field
from tqasync.errors import ConfigError, LeaseLost, ProducerFailed

_AWAITS_MANAGERS = (
    "other managers of these datasets have lost their connections, and are this one's peers if "
    "they come back: give a job that is not theirs another `key`"
)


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
        self._opening = WaitQueue[Session](withdrawn="the manager was closed")
        self._beginning = WaitQueue[Session]()
        self._skew = SkewDetector(self._ledger, self._schedulers)
        self._reassigned = False  # whether any manager's assignments may have changed

    # Managers

    def open_catalog(self, session: Session, request: wire.OpenCatalog) -> None:
        """Park a manager's request until it is known which catalog, if any, is its job's."""
        if session in self._opening:
            raise malformed("its manager is opening already")
        attempt = partial(self._join_catalog, session, request)
        self._opening.park(session, session, request, attempt, lambda: _AWAITS_MANAGERS)

    def _join_catalog(
        self, session: Session, request: wire.OpenCatalog
    ) -> wire.CatalogOpened | None:
        """Add a manager to its job's catalog, or return None while that is in doubt.

        Managers that have all lost their connections may be its peers, or those of a dead job
        whose passes it must not inherit. Only their return or their sessions' end tells which.
        """
        catalogs, is_connected = self._ledger.feeds.catalogs, self._sessions.is_connected
        matching = {id: catalog for id, catalog in catalogs.items() if _accepts(catalog, request)}
        live = (id for id, each in matching.items() if any(map(is_connected, each.managers)))
        if id := next(live, None):
            _check_same_datasets(catalogs[id], request)
        elif in_doubt := [id for id, catalog in matching.items() if not catalog.has_every_rank]:
            id = in_doubt[0]
            if len(in_doubt) > 1 or not _is_as_new(catalogs[id], request):
                return None
        else:
            id = session.id
        joined = feeds.ManagerJoined(
            id, request.key, request.datasets, session.id, session.process, request.caller
        )
        self._ledger.apply(joined)
        return wire.CatalogOpened(request.id, id)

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
            wire.FeedAssignment(name, *subjects.get(name, ("", 0)), feed.position, feed.recipe)
            for name, feed in self._ledger.running_feeds()
            if feed.owner == manager
        ]
        runs = {assignment.position.run for assignment in assignments}
        return None if runs == request.runs else wire.Assignments(request.id, assignments)

    # Ranks

    def begin(self, session: Session, request: wire.BeginPass) -> None:
        """Enter a rank into a pass, and park the request until the fields are known."""
        registry, dataset = self._ledger.feeds, request.dataset
        catalog = registry.catalogs.get(request.catalog)
        if catalog is None:
            raise _closed(dataset)
        if dataset not in catalog.datasets or session in self._beginning:
            raise malformed("it begins a pass over no dataset, or two at once")
        _resumed_params(catalog, request)  # which refuses a state before any rank is in the pass
        passes = registry.passes.items()
        entered = (name for name, record in passes if session.id in record.entered.values())
        name = next(entered, None) or self._enter(session, catalog, request)  # it may ask again
        attempt = partial(self._answer_begin, request.id, name)
        why = partial(self._sequencer.describe, name)
        self._beginning.park(session, session, request, attempt, why)

    def _enter(self, session: Session, catalog: Catalog, request: wire.BeginPass) -> str:
        """Move a rank from its last pass to the one that it asks for, and return the partition."""
        registry, dataset, rank = self._ledger.feeds, request.dataset, request.rank_id
        split, count = catalog.datasets[dataset].split, catalog.next.get(dataset, {}).get(rank, 0)
        series, rank_id = _series_name(request, split), rank if split else (0, rank[1])
        shift = catalog.shifts.get(dataset, {}).get(rank, 0)
        epoch = count + shift if request.epoch is None else request.epoch
        for name in registry.passes_of(series):
            if rank_id in registry.passes[name].entered:
                self._stop(name, rank_id)
        for name in registry.passes_of(series) if request.epoch is None else ():
            if rank_id in registry.passes[name].previewed and registry.passes[name].epoch != epoch:
                self._leave(name, rank_id)
        for name in registry.passes_of(series) if request.has_set_epoch else ():
            dataset_pass = registry.passes[name]
            is_idle = dataset_pass.epoch == epoch and not dataset_pass.entered
            if is_idle and not self._may_share(name, request):
                self._delete(name)  # it was only a look, made before the epoch was set
        found = self._find(series, request, epoch, rank_id)
        name = found or self._open(session, series, request, epoch, rank_id)
        if rank_id in registry.passes[name].previewed:
            count -= 1  # the preview and what follows are one pass
        new_shift = epoch - count if request.resumes else None
        ranks = request.dp_size * request.replicas
        entered = feeds.PassEntered(name, count, rank, rank_id, session.id, new_shift, ranks)
        self._ledger.apply(entered)
        return name

    def _find(
        self, series: str, request: wire.BeginPass, epoch: int, rank_id: wire.RankId
    ) -> str | None:
        """The oldest pass over an epoch that a rank has not read, and that suits its request."""
        registry = self._ledger.feeds
        split = registry.catalogs[request.catalog].datasets[request.dataset].split
        for name in registry.passes_of(series):
            dataset_pass = registry.passes[name]
            if (dataset_pass.epoch, dataset_pass.start or 0) != (epoch, request.start):
                continue
            if not self._may_share(name, request):
                continue
            if rank_id in dataset_pass.left and self._is_read(name, rank_id):
                continue
            error = _disagreement(dataset_pass, request, split)
            differs = error or dataset_pass.all_fields != request.all_fields
            if differs and not dataset_pass.entered and not self._is_read(name):
                self._delete(name)  # a preview with other arguments decides nothing
            elif error:
                raise error
            else:
                return name
        return None

    def _may_share(self, name: str, request: wire.BeginPass) -> bool:
        """Whether a rank and a pass agree on having a set epoch, or there can be no other pass."""
        has_set_epoch = self._ledger.feeds.passes[name].has_set_epoch
        return has_set_epoch == request.has_set_epoch or not self._is_repeatable(name)

    def _is_repeatable(self, name: str) -> bool:
        return self._ledger.feeds.records[name][""].params.repeatable

    def _open(
        self,
        session: Session,
        series: str,
        request: wire.BeginPass,
        epoch: int,
        rank_id: wire.RankId,
    ) -> str:
        """Make a pass's partition and start its feed. Returns the partition."""
        registry = self._ledger.feeds
        catalog = registry.catalogs[request.catalog]
        dataset, history = catalog.datasets[request.dataset], catalog.series.get(series)
        # The last feeder's workers are warm, but an unsplit pass must not depend on another rank.
        choices = [catalog.feeders.get(request.dataset) if dataset.split else None, request.manager]
        feeder = next((id for id in choices if id and id in catalog.managers), None)
        if feeder is None:
            raise _closed(request.dataset)
        is_alone = request.has_set_epoch and (epoch, rank_id) in (history.missed if history else ())
        if is_alone:
            session.send(_missed_notice(request, epoch, dataset.params.ordered))
        elif request.resumes:
            for other in registry.passes_of(series):
                if self._may_share(other, request):
                    _check_same_state(registry.passes[other], request, rank_id)
        name = feeds.pass_name(series, self._next_number(series, request))
        shares = request.dp_size if dataset.split else 1
        partition = self._ledger.ensure(name)
        self._ledger.apply(declare(partition, dataset.params.declaration((request.task,))))
        self._ledger.apply(
            feeds.PassOpened(
                name, request.catalog, request.dataset, epoch, request.task, shares,
                request.replicas, feeder, request.all_fields,
                request.start if request.resumes else None, request.has_set_epoch,
            )
        )  # fmt: skip
        saved = request.saved.feed if request.saved and request.resumes else None
        run = f"{name}/{partition.schema.revision}"
        position = wire.FeedOffset(run, saved=None if request.start else saved)
        process = catalog.managers[feeder]
        params = _resumed_params(catalog, request)
        self._ledger.apply(feeds.FeedStarted(name, "", feeder, process, params, position))
        for peer in registry.passes[name].rank_ids if is_alone else ():
            if peer != rank_id:
                self._ledger.apply(feeds.PassLeft(name, peer))
        self._reassigned = True
        return name

    def _next_number(self, series: str, request: wire.BeginPass) -> int:
        """A number that no pass of a series has had."""
        registry = self._ledger.feeds
        catalog = registry.catalogs[request.catalog]
        # A snapshot of the first release has no series: there, the ranks' counts number the passes.
        count = catalog.next.get(request.dataset, {}).get(request.rank_id, 0)
        live = [feeds.parse_pass_name(name)[1] + 1 for name in registry.passes_of(series)]
        return max(catalog.series.get(series, feeds.PassSeries()).opened, count, *live)

    def _stop(self, name: str, rank_id: wire.RankId) -> None:
        """End a rank's iteration: it has read the pass and leaves it, or has only previewed it."""
        registry, dataset = self._ledger.feeds, self._ledger.feeds.passes[name].dataset
        error = LeaseLost(
            f"this rank has begun another pass over dataset {dataset!r}, which ends the one under "
            "way: to look at the data within a loop, give the manager that source under two names"
        )
        for scheduler in self._schedulers.in_partition(name):
            scheduler.evict_rank(rank_id, error)
        if not self._is_read(name, rank_id):
            for scheduler in self._schedulers.in_partition(name):
                scheduler.membership.vacate("", rank_id, error)
            self._ledger.apply(feeds.PassPreviewed(name, rank_id))
            self._delete_if_over(name)
            return
        series = registry.passes_of(feeds.parse_pass_name(name)[0])
        own = registry.passes[name]
        for older in series[: series.index(name)]:
            other = registry.passes[older]
            is_current = other.entered or other.epoch >= own.epoch
            is_look = other.has_set_epoch and not own.has_set_epoch and is_current
            if rank_id not in other.left and not is_look:
                self._leave(older, rank_id, missed=bool(other.entered) or self._is_read(older))
        self._leave(name, rank_id)

    def _leave(self, name: str, rank_id: wire.RankId, *, missed: bool = False) -> None:
        self._give_up_share(name, rank_id, missed=missed)
        self._delete_if_over(name)

    def _give_up_share(self, name: str, rank_id: wire.RankId, *, missed: bool) -> None:
        """Go on without a rank. Only ranks that set their epochs come back to one they missed."""
        missed &= self._ledger.feeds.passes[name].has_set_epoch
        self._ledger.apply(feeds.PassLeft(name, rank_id, missed))

    def _delete_if_over(self, name: str) -> None:
        dataset_pass = self._ledger.feeds.passes[name]
        if len(dataset_pass.left) + len(dataset_pass.previewed) < dataset_pass.size:
            return
        if not dataset_pass.previewed or (self._is_repeatable(name) and not self._is_read(name)):
            self._delete(name)

    def _is_read(self, name: str, rank_id: wire.RankId | None = None) -> bool:
        task = pass_task(self._ledger, name)
        return task is not None and is_read(self._ledger.feeds.passes[name], task, rank_id)

    def _delete(self, name: str, error: ProducerFailed | None = None) -> None:
        self._partitions.remove(name, error)
        self._reassigned = True

    # Events

    def end_session(self, session: Session) -> None:
        registry = self._ledger.feeds
        for name, dataset_pass in list(registry.passes.items()):
            for rank_id in [rank for rank, id in dataset_pass.entered.items() if id == session.id]:
                self._stop(name, rank_id)
        for id, catalog in list(registry.catalogs.items()):
            if session.id in catalog.managers:
                self._ledger.apply(feeds.ManagerLeft(id, session.id))
        for name, dataset_pass in list(registry.passes.items()):
            if dataset_pass.catalog not in registry.catalogs:
                self._delete(name, _closed(dataset_pass.dataset))

    def advance(self) -> None:
        for name, dataset_pass in self._ledger.feeds.passes.items():
            if dataset_pass.entered and len(dataset_pass.entered) < dataset_pass.size:
                self._go_on_without_absent(name, dataset_pass)
                self._skew.check(name)
            if dataset_pass.left:
                self._ack_for_departed(self._ledger.partitions[name], dataset_pass)
        if self._opening:
            self._opening.advance()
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

    def _go_on_without_absent(self, name: str, dataset_pass: DatasetPass) -> None:
        """Give up the shares of ranks that may never come, once they overrun the feed's buffer.

        Such a rank could not be given the same share again by an unordered feed.
        """
        registry, partition = self._ledger.feeds, self._ledger.partitions[name]
        if len(dataset_pass.entered) + len(dataset_pass.left) == dataset_pass.size:
            return
        is_ordered = registry.records[name][""].params.ordered
        if not (is_ordered and self._sequencer.is_overrun(partition) and self._is_read(name)):
            return
        absent = set(dataset_pass.previewed)
        series = registry.passes_of(feeds.parse_pass_name(name)[0])
        for index, other in enumerate(series):
            if index > series.index(name) or registry.passes[other].epoch == dataset_pass.epoch:
                absent |= {r for r in registry.passes[other].entered if self._is_read(other, r)}
        for rank_id in sorted(absent - dataset_pass.entered.keys() - dataset_pass.left):
            self._give_up_share(name, rank_id, missed=True)

    def _ack_for_departed(self, partition: Partition, dataset_pass: DatasetPass) -> None:
        """Ack for the ranks that have left, so that the rest neither wait nor fill the memory."""
        for task in partition.tasks.values():
            attached = {record.params.rank_id for record in task.member_records.values()}
            for step in list(task.steps.values()):
                is_settled = len(step.acked | dataset_pass.left) == dataset_pass.size
                if is_settled and attached <= step.acked:
                    self._ledger.finish_steps(task.key, [step.id])


def _series_name(request: wire.BeginPass, split: bool) -> str:
    rank = "" if split else f"/rank-{request.rank_id[0]}"
    return f"{request.dataset}/{request.catalog[:8]}{rank}"


def _resumed_params(catalog: Catalog, request: wire.BeginPass) -> wire.FeedParams:
    """The params of a pass that goes on from the request's position, if it has one."""
    params = catalog.datasets[request.dataset].params
    if request.saved is None or params.recipe is None:
        return params
    recipe = recipes.resumed(params, request.saved, batch_size=True)
    if why := recipe_conflict(recipe, request.saved):
        raise ConfigError(f"dataset {request.dataset!r} cannot resume from the loaded state: {why}")
    return replace(params, recipe=recipe)


def _accepts(catalog: Catalog, request: wire.OpenCatalog) -> bool:
    """Whether a manager may belong in a catalog. A queue's second is not a peer of its first."""
    return (
        catalog.key == request.key
        and catalog.datasets.keys() == request.datasets.keys()
        and request.caller not in catalog.callers
    )


def _is_as_new(catalog: Catalog, request: wire.OpenCatalog) -> bool:
    """Whether a catalog would serve a manager as one of its own would."""
    return not catalog.next and catalog.datasets == request.datasets


def _check_same_datasets(catalog: Catalog, request: wire.OpenCatalog) -> None:
    for name, own in request.datasets.items():
        theirs = catalog.datasets[name]
        check_same_rows(f"dataset {name!r} of another manager", theirs.params, own.params)
        _check_same_types(name, theirs.params.declared, own.params.declared)
        if theirs.params.ordered != own.params.ordered:
            raise ConfigError(
                f"another manager of dataset {name!r} has ordered={theirs.params.ordered}: "
                "give every manager the same ExecutionOptions"
            )


def _check_same_types(dataset: str, theirs: Declaration, own: Declaration) -> None:
    for argument in ("dtypes", "ragged"):
        differing = getattr(theirs, argument).items() ^ getattr(own, argument).items()
        if differing:
            raise ConfigError(
                f"another manager of dataset {dataset!r} has other `{argument}` for field "
                f"{show_field(min(differing)[0])}: give every manager the same ExecutionOptions"
            )


def _disagreement(
    dataset_pass: DatasetPass, request: wire.BeginPass, split: bool
) -> ConfigError | None:
    pairs = {
        "task": (dataset_pass.task, request.task),
        "dp_size": (dataset_pass.shares, request.dp_size if split else 1),
        "replicas": (dataset_pass.replicas, request.replicas),
    }
    for what, (theirs, own) in pairs.items():
        if theirs != own:
            return ConfigError(
                f"other ranks began this pass over dataset {dataset_pass.dataset!r} with "
                f"{what}={theirs!r}, not {own!r}: give every rank the same"
            )
    return None


def _check_same_state(other: DatasetPass, request: wire.BeginPass, rank_id: wire.RankId) -> None:
    """Refuse to resume a new pass while a rank's peers await it in one from another state."""
    came = other.entered.keys() | other.left
    if other.start is not None and came and rank_id not in came | other.previewed:
        raise ConfigError(
            f"dp_rank {request.rank_id[0]} resumes dataset {other.dataset!r} at step "
            f"{request.start} of epoch {request.epoch}, but other ranks have loaded another state, "
            f"step {other.start} of epoch {other.epoch}: load the same one on every rank"
        )


def _missed_notice(request: wire.BeginPass, epoch: int, ordered: bool) -> wire.Notice:
    """The warning for a rank that gets a pass to itself. Raises if its share would not fit."""
    what = (
        f"the other ranks have gone through epoch {epoch} of dataset {request.dataset!r} without "
        f"dp_rank {request.rank_id[0]}"
    )
    if not ordered:
        raise ConfigError(
            f"{what}, and with ordered=False its share cannot be found again: "
            "give every rank the same epochs, in the same order"
        )
    return wire.Notice(
        f"{what}, so the dataset is read again for it. Its share fits theirs only if the "
        "transform and the sampler give the same rows in the same order"
    )


def _closed(dataset: str) -> ProducerFailed:
    return ProducerFailed(
        f"the DatasetManager that feeds dataset {dataset!r} is closed: "
        "keep it open for as long as its shards are read"
    )
