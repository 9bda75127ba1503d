"""Admits and closes groups of rollouts, and sets and awaits the policy's version."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from tqasync import _wire as wire
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session, WaitQueue
from tqasync._controller.state import Ledger, Partition, facts
from tqasync._controller.state.groups import GroupOwner
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._formatting import bounded, show_error
from tqasync.errors import ConfigError, Error, NotFound, Sealed

WaitKey = tuple[Partition, str, Hashable]


@dataclass(slots=True, eq=False)
class _OpenGroup:
    """What a request holds while its group is open. Calling it drops the group."""

    partition: Partition
    id: int
    lease_ref: wire.LeaseRef | None
    drop: Callable[["_OpenGroup"], None]
    error: str | None = "its producer went away before the group was complete"

    def __call__(self) -> None:
        self.drop(self)


@dataclass
class GroupHandler:
    """Handles the requests that pace rollouts, and parks those that must wait."""

    _ledger: Ledger
    _schedulers: Schedulers
    _limiter: CapacityLimiter
    parked: WaitQueue[WaitKey] = field(default_factory=WaitQueue)
    _watchers: WaitQueue[str] = field(default_factory=WaitQueue)  # by partition

    # Groups

    def open(self, session: Session, request: wire.OpenGroup) -> None:
        """Open a group, once there is an admission slot and room for it."""
        partition, lease_ref = self._ledger.ensure(request.partition), request.consumes
        header = wire.WriteHeader(partition.name, 1, 1, 0, {}, consumes=lease_ref)
        key = (partition, "enter", lease_ref.task if lease_ref else None)

        def attempt() -> wire.Reply | None:
            self._check_open(partition)
            if lease_ref:
                self._schedulers.check(lease_ref)
            if not partition.admits_groups:
                return None
            overdue = self.parked.is_overdue(key)
            if not self._limiter.has_room(partition, header, adds_rows=True, overdue=overdue):
                return None
            owner = GroupOwner(session.id, request.id, lease_ref)
            self._ledger.apply(facts.GroupOpened(partition.name, request.key, owner))
            group = next(reversed(partition.groups.running))
            self.hold(session, partition, group, owner)
            return wire.GroupAdmitted(request.id, group, partition.version)

        def why() -> str:
            if partition.admits_groups:
                return self._limiter.explain_write(partition, header)
            return explain.describe_admission(partition)

        if lease_ref:
            self._schedulers.check(lease_ref)
        give_back = partial(self._schedulers.release, lease_ref) if lease_ref else None
        if key not in self.parked and (reply := attempt()):
            session.send(reply)
        else:
            explain_wait = partial(session.with_hidden_cause, partition.name, why)
            self.parked.park(key, session, request, attempt, explain_wait, cancelled=give_back)

    def hold(self, session: Session, partition: Partition, group: int, owner: GroupOwner) -> None:
        """Tie an open group to its session, so that it is dropped if the session ends."""
        session.holds[owner.request] = _OpenGroup(partition, group, owner.lease_ref, self._drop)

    def close(self, session: Session, request: wire.CloseGroup) -> None:
        """Complete a group and ack its prompt in one step; or drop it and give the prompt back."""
        group = session.holds.get(request.open_id)
        if not isinstance(group, _OpenGroup):
            raise ConfigError("this group has already been left")
        group.error = bounded(request.error)
        try:
            if request.complete:
                self._check_open(group.partition)
                if group.lease_ref:
                    self._schedulers.check(group.lease_ref)
                    self._schedulers.consume(group.lease_ref)
                del session.holds[request.open_id]
                self._ledger.apply(facts.GroupClosed(group.partition.name, group.id, complete=True))
        except Error as error:
            group.error = show_error(error)
            raise
        finally:
            session.release_hold(request.open_id)  # unless the group was completed

    def drop_key(self, session: Session, request: wire.DropGroup) -> None:
        partition = self._ledger.ensure(request.partition)
        self._ledger.apply(facts.GroupDropped(partition.name, request.key))

    def _drop(self, group: _OpenGroup) -> None:
        """Drop a group. Its prompt goes back, even one leased through another connection."""
        if not self._ledger.is_deleted(group.partition):
            self._ledger.apply(
                facts.GroupClosed(group.partition.name, group.id, False, group.error)
            )
        if group.lease_ref:
            self._schedulers.release(group.lease_ref, group.error)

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
        """Whether the caller is a slow rank that repeats a version which a fast one has passed.

        That happens since ranks have no barrier. A loader's stream has a connection of its own, so
        a rank is known by its process. One that was evicted learns of it only at its next step.
        """
        for evicted, (partition, version) in self._ledger.evictions.items():
            is_own = self._ledger.sessions.get(evicted) == session.process
            if is_own and partition == request.partition and version <= request.version:
                return True
        return any(
            step.number is not None and step.version <= request.version
            for scheduler in self._schedulers.in_partition(request.partition)
            for member in scheduler.members.values()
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

        def why() -> str:
            return (
                f"{partition} is at version {partition.version}, and nobody has called "
                f"set_version({partition.name!r}, {request.version})"
            )

        key = (partition, "version", request.version)
        if key not in self.parked and (reply := attempt()):
            session.send(reply)
        else:
            explain_wait = partial(session.with_hidden_cause, partition.name, why)
            self.parked.park(key, session, request, attempt, explain_wait)

    def watch_version(self, session: Session, request: wire.WatchVersion) -> None:
        """Tell a writer of the next version. This creates no partition, and outlives a deletion."""

        def attempt() -> wire.Reply | None:
            partition = self._ledger.partitions.get(request.partition)
            version = partition.version if partition else 0
            return None if version == request.known else wire.VersionChanged(request.id, version)

        self.note_change(request.partition)  # so that all who wait know the same version
        if reply := attempt():
            session.send(reply)
        else:
            self._watchers.park(request.partition, session, request, attempt)

    def note_change(self, partition: str) -> None:
        """Answer those who watch a partition's version, if that has changed."""
        if partition in self._watchers:
            self._watchers.serve(partition)

    # Waiting

    def blocked(self) -> list[tuple[str, int]]:
        """The partition and the length of each wait queue of groups that await admission."""
        queues = self.parked.items()
        return [(key[0].name, len(waiters)) for key, waiters in queues if key[1] == "enter"]

    def _check_open(self, partition: Partition) -> None:
        if self._ledger.is_deleted(partition):
            raise NotFound(f"{partition} was deleted")
        if partition.sealed:
            raise Sealed(f"{partition} is sealed: it takes no more groups, so stop the rollouts")
