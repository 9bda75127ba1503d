"""Admits, closes and ends groups of rollouts, and sets and awaits the policy's version."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct

from tqasync import _wire as wire
from tqasync._controller.scheduling import explain
from tqasync._controller.scheduling.lease_timers import describe_expiry
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session, WaitQueue
from tqasync._controller.state import Ledger, Partition, facts
from tqasync._controller.state.groups import GroupOwner, GroupRecord
from tqasync._controller.timers import Timer
from tqasync._controller.writes.capacity import CapacityLimiter, RoomRequest
from tqasync._controller.writes.overdrafts import GroupWaitKey, Overdrafts
from tqasync._formatting import bounded, show_error
from tqasync._sizes import show_size
from tqasync.errors import ConfigError, Error, Full, LeaseLost, NotFound, Sealed, Timeout


class _OpenGroup(Struct, eq=False):
    """What a request holds while its group is open. Calling it withdraws that request."""

    session: Session
    partition: Partition
    record: GroupRecord
    owner: GroupOwner
    withdraw: Callable[["_OpenGroup"], None]
    timer: Timer | None = None
    error: str | None = "its producer went away before the group was complete"

    def __call__(self) -> None:
        self.withdraw(self)

    def __str__(self) -> str:
        return f"group {self.record.key!r} of {self.partition}"


@dataclass
class GroupHandler:
    """Handles the requests that pace rollouts, and parks those that must wait."""

    _ledger: Ledger
    _schedulers: Schedulers
    _limiter: CapacityLimiter
    _overdrafts: Overdrafts
    parked: WaitQueue[GroupWaitKey] = field(default_factory=WaitQueue)
    _watchers: WaitQueue[str] = field(default_factory=WaitQueue)  # by partition
    _open: dict[GroupRecord, _OpenGroup] = field(default_factory=dict)

    # Groups

    def open(self, session: Session, request: wire.OpenGroup) -> None:
        """Open a group, once there is an admission slot and room for it."""
        partition, lease_ref = self._ledger.ensure(request.partition), request.consumes
        self._check_request(partition, request)
        if partition.retries or request.deadline:
            self._schedulers.prompts.check(partition, lease_ref)
            self._schedulers.prompts.expect(partition, lease_ref, request.deadline)
        # With a reserve, consuming a prompt is no reason to enter without the room.
        nbytes, consumes = (request.reserve, None) if request.reserve else (1, lease_ref)
        header = wire.WriteHeader(
            partition.name, 1, nbytes, 0, {}, consumes=consumes, caller=request.caller
        )
        room = RoomRequest(session, partition, header, lease_ref, bool(request.reserve))
        key = (partition, "enter", lease_ref.task if lease_ref else None)
        if key not in self.parked and self._may_enter(room, overdue=False):
            session.send(self._admit(session, partition, request))
        else:
            self._park(key, room, request)

    def _check_request(self, partition: Partition, request: wire.OpenGroup) -> None:
        """Raise if a group can never be entered."""
        self._check_open(partition)
        if request.consumes:
            self._schedulers.check(request.consumes)
        reserve = request.reserve
        if reserve and reserve > (capacity := self._limiter.capacity_of(partition)):
            raise Full(
                f"a group's reserve of {show_size(reserve)} can never fit in {partition}, whose "
                f"capacity is {show_size(capacity)}: lower `reserve`, or raise `capacity`"
            )

    def _may_enter(self, room: RoomRequest, *, overdue: bool) -> bool:
        """Whether a group has a slot and room. One that lacks only its `reserve` earmarks that."""
        limiter, partition, may_wait = self._limiter, room.partition, not room.may_overdraw
        if not partition.admits_groups or (partition.rate_limits and partition.held_back_by):
            limiter.earmarks.pop(room, None)
            return False
        if limiter.has_room(partition, room.header, adds_rows=may_wait, overdue=overdue) and not (
            limiter.earmarks and may_wait and limiter.is_earmarked(partition, room.header, room)
        ):
            return True
        if room.is_reserve:
            limiter.earmarks[room] = None
        return False

    def _park(self, key: GroupWaitKey, room: RoomRequest, request: wire.OpenGroup) -> None:
        """Have a group wait. For its prompt that is no failed delivery, and takes no lease time."""
        session, partition, resume, release = room.session, room.partition, None, None

        def attempt() -> wire.Reply | None:
            self._check_request(partition, request)
            if not self._may_enter(room, overdue=self.parked.is_overdue(key)):
                return None
            # The partition may have been declared with `on_stale` meanwhile.
            self._schedulers.prompts.expect(partition, request.consumes, request.deadline)
            return self._admit(session, partition, request)

        def why() -> str:
            if partition.admits_groups:
                return self._limiter.explain_write(partition, room.header)
            return explain.describe_admission(partition)

        explain_wait = partial(session.with_hidden_cause, request.partition, why)
        if prompt := request.consumes:
            self._schedulers.note_waiting(prompt, True)
            resume = self._schedulers.pause_lease(prompt)
            release = partial(self._schedulers.release, prompt)

        def ended() -> None:
            self._limiter.earmarks.pop(room, None)
            self._overdrafts.forget(room)
            if resume:
                resume()

        parked = self.parked.park(
            key, session, request, attempt, explain_wait, cancelled=release, ended=ended
        )
        self._overdrafts.watch(room, parked, key)

    def _admit(
        self, session: Session, partition: Partition, request: wire.OpenGroup
    ) -> wire.GroupAdmitted:
        owner = GroupOwner(session.id, request.id, request.consumes, request.deadline)
        self._ledger.apply(facts.GroupOpened(partition.name, request.key, owner, request.reserve))
        record = next(reversed(partition.groups.running.values()))
        group, must_confirm = self._hold(session, partition, record, owner), False
        if (prompt := request.consumes) and (holder := self._schedulers.note_prompt(prompt)):
            scheduler, member = holder
            if request.deadline or member.params.lease_timeout:
                self._start_timer(group)  # which must fire before the lease's
                scheduler.lease_timers.renew(member, prompt.step)
            lease = member.leases.get(prompt.step)
            must_confirm = lease is not None and not lease.waiting.isdisjoint(prompt.positions)
        elif request.deadline:
            self._start_timer(group)
        return wire.GroupAdmitted(request.id, record.id, partition.version, must_confirm)

    def confirm(self, session: Session, request: wire.ConfirmAdmission) -> None:
        """Count a prompt's delivery from now on: its worker did not freeze or die as it waited."""
        group = session.holds.get(request.open_id)
        if isinstance(group, _OpenGroup) and (prompt := group.owner.lease_ref):
            self._schedulers.note_waiting(prompt, False)

    def recover(
        self, session: Session, partition: Partition, record: GroupRecord, owner: GroupOwner
    ) -> None:
        """Take up a group that was open when the last controller stopped."""
        self._hold(session, partition, record, owner)
        if owner.lease_ref:
            self._schedulers.note_prompt(owner.lease_ref)
        self._schedulers.prompts.expect(partition, owner.lease_ref, owner.deadline)

    def _hold(
        self, session: Session, partition: Partition, record: GroupRecord, owner: GroupOwner
    ) -> _OpenGroup:
        """Tie an open group to its session, so that it is dropped if the session ends."""
        group = _OpenGroup(session, partition, record, owner, self._withdraw)
        session.holds[owner.request] = self._open[record] = group
        return group

    def close(self, session: Session, request: wire.CloseGroup) -> None:
        """Complete a group and ack its prompt in one step; or drop it and give the prompt back."""
        group = session.holds.get(request.open_id)
        if not isinstance(group, _OpenGroup):
            raise ConfigError("this group has already been left")
        group.error = bounded(request.error)
        try:
            if request.complete:
                self._check_open(group.partition)
                if prompt := group.owner.lease_ref:
                    self._schedulers.check(prompt)
                    self._schedulers.prompts.hold(session, group.partition, group.record, prompt)
                    self._schedulers.consume(prompt)
                self._close(group, complete=True)
        except Error as error:
            group.error = show_error(error)
            raise
        finally:
            if group.record in self._open:
                self._drop(group)

    def drop_key(self, session: Session, request: wire.DropGroup) -> None:
        """End the running groups that have this key, and drop that of a fixed size.

        A key that only running groups have stays free, since none of their rows can come late.
        """
        partition, key = self._ledger.ensure(request.partition), request.key
        groups, caller = partition.groups, wire.show_process(session.process)
        running = [self._open[each] for each in groups.running.values() if each.key == key]
        if key in groups.sized or not running:
            self._ledger.apply(facts.GroupDropped(partition.name, key))
        for group in running:
            self._end(group, LeaseLost(f"{group} was ended by drop_group, in process {caller}"))

    def end_session(self, session: Session) -> None:
        """Drop the groups of a session that has ended."""
        for group in [each for each in session.holds.values() if isinstance(each, _OpenGroup)]:
            self._drop(group)

    def _withdraw(self, group: _OpenGroup) -> None:
        """Drop a group whose producer stopped waiting before it had heard of the admission."""
        if prompt := group.owner.lease_ref:
            self._schedulers.note_waiting(prompt, True)
        self._drop(group)

    def _drop(self, group: _OpenGroup) -> None:
        """Drop a group. Its prompt goes back, even one leased through another connection."""
        self._close(group, complete=False)
        if prompt := group.owner.lease_ref:
            self._schedulers.release(prompt, group.error)

    def _close(self, group: _OpenGroup, *, complete: bool) -> None:
        del self._open[group.record]
        group.session.holds.pop(group.owner.request, None)
        group.session.clock.cancel(group.timer)
        if not self._ledger.is_deleted(group.partition):
            name, error = group.partition.name, None if complete else group.error
            self._ledger.apply(facts.GroupClosed(name, group.record.id, complete, error))

    # Ending a group whose block still runs

    def end_all(self, error: Error) -> None:
        """End every running group, and count none as a failed delivery."""
        for group in list(self._open.values()):
            self._end(group, error, failed=False)

    def _end(self, group: _OpenGroup, error: Error, *, failed: bool = True) -> None:
        """Drop a running group and take its prompt back. Its later puts and its exit raise `error`.

        Unless it has `failed`, this does not count towards the prompt's `max_deliveries`.
        """
        group.error = show_error(error)
        self._close(group, complete=False)
        group.session.send(wire.GroupEnded(group.owner.request, wire.ErrorInfo.of(error)))
        if prompt := group.owner.lease_ref:
            if not failed:
                self._schedulers.note_waiting(prompt, True)
            self._schedulers.take_back(prompt, error)

    def start_timers(self) -> None:
        """Start the time of every running group, after a restart."""
        for group in self._open.values():
            self._start_timer(group)

    def _start_timer(self, group: _OpenGroup) -> None:
        """Have a group end at its deadline, or at its prompt's `lease_timeout` if that is less."""
        seconds, prompt, clock = group.owner.deadline, group.owner.lease_ref, group.session.clock
        found = self._schedulers.member(prompt.task, prompt.stream) if prompt else None
        error: Error
        if found and (limit := found[1].params.lease_timeout) and (not seconds or limit < seconds):
            seconds = limit
            error = LeaseLost(f"{group} has lost its prompt: {describe_expiry(found[1])}")
        elif seconds is not None:
            error = Timeout(f"{group} was not complete within its deadline of {seconds:g} s")
        else:
            return
        clock.cancel(group.timer)
        group.timer = clock.at(clock.now + seconds, partial(self._end, group, error))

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
