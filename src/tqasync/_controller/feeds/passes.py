"""The rules for managed datasets: which pass a rank is on, who feeds it, and when it goes.

1. Managers with the same key share a shelf, which counts each rank's passes.
2. The first rank to begin a pass has its partition made, and a manager ordered to feed it.
3. A rank leaves a pass when its session ends, or it begins the next. Its share is then excused.
4. A pass is deleted when all its ranks have left, or when its shelf's last manager has.
"""

from collections.abc import Mapping
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.feeds.lifecycle import FeedHandler, check_order
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.sessions import ParkedRequest, Session
from tqasync._controller.state import facts
from tqasync._controller.state import feeds as feeding
from tqasync._controller.state.feeds import Catalog, DatasetPass
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.validation.values import malformed
from tqasync._schema import Declaration
from tqasync.errors import ConfigError, Disconnected, LeaseLost, NotFound, ProducerFailed


class PassCoordinator:
    def __init__(
        self,
        ledger: Ledger,
        sessions: Mapping[str, Session],
        consumers: Schedulers,
        feeds: FeedHandler,
    ) -> None:
        self._ledger = ledger
        self._sessions = sessions
        self._consumers = consumers
        self._feeds = feeds
        self._watching: dict[Session, wire.WatchAssignments] = {}
        self._beginning: dict[Session, tuple[ParkedRequest, str]] = {}
        self._news = False  # whether any manager's orders may have changed

    # Managers

    def open_catalog(self, session: Session, request: wire.OpenCatalog) -> wire.CatalogOpened:
        catalogs = self._ledger.feeding.catalogs
        id = next((id for id, it in catalogs.items() if self._admits(it, request)), session.id)
        for name, own in request.datasets.items() if id in catalogs else ():
            theirs = catalogs[id].datasets.get(name, own)
            check_order(f"dataset {name!r} of another manager", theirs.params, own.params)
        self._ledger.apply(
            feeding.ManagerJoined(
                id, request.key, request.datasets, session.id, session.process, request.caller
            )
        )
        return wire.CatalogOpened(request.id, id)

    def _admits(self, catalog: Catalog, request: wire.OpenCatalog) -> bool:
        """A queue's second manager is not a peer of its first, nor a restarted job of the dead."""
        return (
            catalog.key == request.key
            and catalog.datasets.keys() == request.datasets.keys()
            and request.caller not in catalog.callers
            and any(map(self._is_connected, catalog.managers))
        )

    def _is_connected(self, id: str) -> bool:
        return id in self._sessions and self._sessions[id].expiry is None

    def watch(self, session: Session, request: wire.WatchAssignments) -> None:
        def withdraw() -> None:
            del self._watching[session]
            session.refuse(request.id, Disconnected("the manager was closed"))

        if session in self._watching:
            raise malformed("its manager is waiting for orders already")
        self._watching[session] = request
        session.holds[request.id] = withdraw
        self._news = True

    def review_orders(self) -> None:
        self._news = True

    def _orders(self, manager: str) -> list[wire.FeedAssignment]:
        state = self._ledger.feeding
        subjects = {name: (it.dataset, it.epoch) for name, it in state.passes.items()}
        return [
            wire.FeedAssignment(name, *subjects.get(name, ("", 0)), progress.position)
            for name, feeds in state.feeds.items()
            for progress in feeds.values()
            if progress.owner == manager and progress.state == "running"
        ]

    # Ranks

    def begin(self, session: Session, request: wire.BeginPass) -> None:
        state, dataset = self._ledger.feeding, request.dataset
        catalog = state.catalogs.get(request.catalog)
        if catalog is None:
            raise _closed(dataset)
        if dataset not in catalog.datasets or session in self._beginning:
            raise malformed("it begins a pass over no dataset, or two at once")
        seated = (name for name, it in state.passes.items() if session.id in it.seated.values())
        name = next(seated, None) or self._enter(session, catalog, request)  # it may ask again
        explain = partial(self._feeds.explain, self._ledger.partitions[name])
        wait = ParkedRequest(
            session, request.id, request.timeout, explain, partial(self._forget, session)
        )
        self._beginning[session] = wait, name

    def _enter(self, session: Session, catalog: Catalog, request: wire.BeginPass) -> str:
        state, dataset, rank = self._ledger.feeding, request.dataset, request.rank_id
        split, number = catalog.datasets[dataset].split, catalog.next.get(dataset, {}).get(rank, 0)
        name, rank_id = _name(request, split, number), rank if split else (0, rank[1])
        if name not in state.passes:
            self._open(name, catalog, request, number)
        _check_agreement(state.passes[name], request, split)
        previous = _name(request, split, number - 1)
        if previous in state.passes and rank_id in state.passes[previous].seated:
            self._leave(previous, rank_id)
        shift = state.passes[name].epoch - number if request.resumes else None
        self._ledger.apply(feeding.PassEntered(name, number, rank, rank_id, session.id, shift))
        return name

    def _open(self, name: str, catalog: Catalog, request: wire.BeginPass, number: int) -> None:
        dataset = catalog.datasets[request.dataset]
        # The last feeder's workers are warm, but an unsplit pass must not depend on another rank.
        choices = [catalog.feeders.get(request.dataset) if dataset.split else None, request.manager]
        feeder = next((it for it in choices if it and it in catalog.managers), None)
        if feeder is None:
            raise _closed(request.dataset)
        shift = catalog.shifts.get(request.dataset, {}).get(request.rank_id, 0)
        epoch = number + shift if request.epoch is None else request.epoch
        shares = request.dp_size if dataset.split else 1
        partition = self._ledger.ensure(name)
        self._ledger.apply(facts.PartitionDeclared(name, Declaration(tasks=(request.task,))))
        self._ledger.apply(
            feeding.PassOpened(
                name, request.catalog, request.dataset, epoch, request.task, shares,
                request.replicas, feeder,
            )
        )  # fmt: skip
        position = wire.FeedOffset(f"{name}/{partition.schema.revision}")
        self._feeds.start(partition, "", feeder, catalog.managers[feeder], dataset.params, position)
        self._news = True

    def _leave(self, name: str, rank_id: wire.RankId) -> None:
        self._ledger.apply(feeding.PassLeft(name, rank_id))
        it = self._ledger.feeding.passes[name]
        error = LeaseLost(f"this rank has begun another pass over dataset {it.dataset!r}")
        for scheduler in self._consumers.schedulers(name):
            members = scheduler.membership.members.values()
            scheduler.membership.evict(
                [each for each in members if each.params.rank_id == rank_id], error
            )
        if len(it.left) == it.seats:
            self._delete(name, NotFound(f"partition {name!r} was deleted"))

    def _delete(self, name: str, error: NotFound | ProducerFailed) -> None:
        self._consumers.fail(name, error)
        self._consumers.forget(name)
        self._ledger.apply(facts.PartitionDeleted(name))
        self._news = True

    def _forget(self, session: Session) -> None:
        del self._beginning[session]

    # Events

    def part_with(self, session: Session) -> None:
        state = self._ledger.feeding
        for name, it in list(state.passes.items()):
            for rank_id in [
                rank_id for rank_id, holder in it.seated.items() if holder == session.id
            ]:
                self._leave(name, rank_id)
        for id, catalog in list(state.catalogs.items()):
            if session.id in catalog.managers:
                self._ledger.apply(feeding.ManagerLeft(id, session.id))
        for name, it in list(state.passes.items()):
            if it.catalog not in state.catalogs:
                self._delete(name, _closed(it.dataset))

    def advance(self) -> None:
        for name, it in self._ledger.feeding.passes.items():
            if it.left:
                self._excuse(self._ledger.partitions[name], it)
        for session, (wait, name) in list(self._beginning.items()):
            if self._answer(wait, name):
                self._forget(session)
        news, self._news = self._news, False
        for session, request in list(self._watching.items()) if news else ():
            orders = self._orders(session.id)
            if request.runs != {order.position.run for order in orders}:
                del self._watching[session], session.holds[request.id]
                session.send(wire.Assignments(request.id, orders))

    def _answer(self, wait: ParkedRequest, name: str) -> bool:
        it, partition = self._ledger.feeding.passes.get(name), self._ledger.partitions.get(name)
        if it is None or partition is None:
            wait.fail(ProducerFailed(f"partition {name!r} was deleted before its first batch"))
        elif partition.error is not None:
            wait.fail(producer_failed(partition))
        elif partition.schema.fields or partition.sealed:
            fields = tuple(partition.schema.fields)
            wait.answer(wire.PassBegun(wait.request, name, it.epoch, fields))
        else:
            return False
        return True

    def _excuse(self, partition: Partition, it: DatasetPass) -> None:
        """Ack for the ranks that have left, so that the rest neither wait nor fill the memory."""
        for task in partition.tasks.values():
            for step in list(task.steps.values()):
                if len(step.acked | it.left) == it.seats:
                    self._ledger.apply(facts.RowsFinished(task.key, step.id))
                    self._ledger.apply(facts.StepRetired(task.key, step.id))


def _name(request: wire.BeginPass, split: bool, number: int) -> str:
    rank = "" if split else f"/rank-{request.rank_id[0]}"
    return f"{request.dataset}/{request.catalog[:8]}{rank}/pass-{number}"


def _check_agreement(it: DatasetPass, request: wire.BeginPass, split: bool) -> None:
    pairs = {
        "task": (it.task, request.task),
        "dp_size": (it.shares, request.dp_size if split else 1),
        "replicas": (it.replicas, request.replicas),
        "epoch": (it.epoch, it.epoch if request.epoch is None else request.epoch),
    }
    for what, (theirs, own) in pairs.items():
        if theirs != own:
            raise ConfigError(
                f"other ranks began this pass over dataset {it.dataset!r} with {what}={theirs!r}, "
                f"not {own!r}: give every rank the same"
            )


def _closed(dataset: str) -> ProducerFailed:
    return ProducerFailed(
        f"the DatasetManager that feeds dataset {dataset!r} is closed: "
        "keep it open for as long as its shards are read"
    )
