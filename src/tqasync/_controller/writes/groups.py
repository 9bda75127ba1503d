"""The rules that pace rollouts: entering and leaving groups, and the policy's version."""

from collections.abc import Callable, Hashable
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.scheduling import explain as diagnosis
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import ParkedRequest, Session
from tqasync._controller.state import facts
from tqasync._controller.state.groups import GroupOwner
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.partition import Partition
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync.errors import ConfigError, Error, NotFound, Sealed

Attempt = Callable[[], wire.Reply | None]
"""Answers a request, or returns None while it must wait. It may raise an `Error`."""

LineKey = tuple[Partition, str, Hashable]


class GroupHandler:
    def __init__(self, ledger: Ledger, consumers: Schedulers, admission: CapacityLimiter) -> None:
        self._ledger = ledger
        self._consumers = consumers
        self._admission = admission
        # Those in a line wait for the same thing, so only its first need be tried.
        self._lines: dict[LineKey, dict[Attempt, ParkedRequest]] = {}
        self._entered: dict[tuple[str, int], tuple[Partition, int, wire.LeaseRef | None]] = {}

    # Groups

    def enter(self, session: Session, request: wire.OpenGroup) -> None:
        partition, lease_ref = self._ledger.ensure(request.partition), request.consumes
        header = wire.WriteHeader(partition.name, 1, 1, 0, {}, consumes=lease_ref)

        def attempt() -> wire.Reply | None:
            self._check_open(partition)
            if lease_ref:
                self._consumers.check(lease_ref)
            if not partition.admits_groups:
                return None
            if not self._admission.has_room(partition, header, adds_rows=True):
                return None
            entrant = GroupOwner(session.id, request.id, lease_ref)
            self._ledger.apply(facts.GroupOpened(partition.name, request.key, entrant))
            group = next(reversed(partition.groups.running))
            self.hold(session, partition, group, entrant)
            return wire.GroupAdmitted(request.id, group, partition.version)

        def explain() -> str:
            if partition.admits_groups:
                return self._admission.explain(partition, 1)
            return diagnosis.of_places(partition)

        if lease_ref:
            self._consumers.check(lease_ref)
        line = (partition, "enter", lease_ref.task if lease_ref else None)
        give_back = partial(self._consumers.release, lease_ref) if lease_ref else None
        self._wait(session, request.id, request.timeout, line, attempt, explain, give_back)

    def hold(self, session: Session, partition: Partition, group: int, entrant: GroupOwner) -> None:
        self._entered[session.id, entrant.request] = partition, group, entrant.lease_ref
        session.holds[entrant.request] = partial(self._withdraw, session, entrant.request)

    def exit(self, session: Session, request: wire.CloseGroup) -> None:
        """Complete a group and ack its prompt in one step; or drop it and give the prompt back."""
        if (session.id, request.entry) not in self._entered:
            raise ConfigError("this group has already been left")
        partition, group, lease_ref = self._entered[session.id, request.entry]
        completed = False
        try:
            if request.complete:
                self._check_open(partition)
                if lease_ref:
                    self._consumers.check(lease_ref)
                    self._consumers.spend(lease_ref)
                del self._entered[session.id, request.entry], session.holds[request.entry]
                self._ledger.apply(facts.GroupClosed(partition.name, group, complete=True))
                completed = True
        finally:
            if not completed:
                session.let_go(request.entry)

    def _withdraw(self, session: Session, entry: int) -> None:
        """Drop a group. Its prompt goes back, even one leased through another connection."""
        partition, group, lease_ref = self._entered.pop((session.id, entry))
        if self._ledger.partitions.get(partition.name) is partition:
            self._ledger.apply(facts.GroupClosed(partition.name, group, complete=False))
        if lease_ref:
            self._consumers.release(lease_ref)

    # Versions

    def set_version(self, session: Session, request: wire.SetVersion) -> None:
        partition = self._ledger.ensure(request.partition)
        if request.version > partition.version:
            self._ledger.apply(facts.VersionSet(partition.name, request.version))
        elif request.version < partition.version and not self._lags(session, request):
            raise ConfigError(
                f"{partition} is at version {partition.version}, and cannot go back to "
                f"{request.version}: go on from there, or delete the partition first"
            )

    def _lags(self, session: Session, request: wire.SetVersion) -> bool:
        """Ranks have no barrier, so a slow one repeats versions that a fast one has passed.

        A loader's stream has a connection of its own, so a rank is known by its process.
        """
        return any(
            step.number is not None and step.version <= request.version
            for scheduler in self._consumers.schedulers(request.partition)
            for member in scheduler.membership.members.values()
            if member.session.process == session.process
            if member.queue and member.queue[0].number is not None
            for step in scheduler.task.steps.values()
        )

    def wait_version(self, session: Session, request: wire.WaitVersion) -> None:
        partition = self._ledger.ensure(request.partition)

        def attempt() -> wire.Reply | None:
            if partition.version >= request.version:
                return wire.Version(request.id, partition.version)
            self._check_open(partition)
            return None

        def explain() -> str:
            return (
                f"{partition} is at version {partition.version}, and nobody has called "
                f"set_version({partition.name!r}, {request.version})"
            )

        line = (partition, "version", request.version)
        self._wait(session, request.id, request.timeout, line, attempt, explain)

    # Waiting

    def blocked(self) -> list[tuple[str, int]]:
        """The partition of each line of groups that wait to enter, and its length."""
        return [(key[0].name, len(line)) for key, line in self._lines.items() if key[1] == "enter"]

    def advance(self) -> None:
        for key, line in list(self._lines.items()):
            while line:
                attempt, wait = next(iter(line.items()))
                try:
                    if (reply := attempt()) is None:
                        break
                    wait.answer(reply)
                except Error as error:
                    wait.fail(error)
                self._dismiss(key, attempt)

    def _wait(
        self,
        session: Session,
        id: int,
        timeout: float | None,
        key: LineKey,
        attempt: Attempt,
        explain: Callable[[], str],
        cancelled: Callable[[], None] | None = None,
    ) -> None:
        if key not in self._lines and (reply := attempt()):
            session.send(reply)
        else:
            withdraw = partial(self._dismiss, key, attempt)
            wait = ParkedRequest(session, id, timeout, explain, withdraw, cancelled)
            self._lines.setdefault(key, {})[attempt] = wait

    def _dismiss(self, key: LineKey, attempt: Attempt) -> None:
        del self._lines[key][attempt]
        if not self._lines[key]:
            del self._lines[key]

    def _check_open(self, partition: Partition) -> None:
        if self._ledger.partitions.get(partition.name) is not partition:
            raise NotFound(f"{partition} was deleted")
        if partition.sealed:
            raise Sealed(f"{partition} is sealed: it takes no more groups, so stop the rollouts")
