"""The rules for `checkpoint` and `restore`."""

from functools import partial
from itertools import accumulate, pairwise
from typing import NoReturn

from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._controller.persistence import capture, recovery, restore, snapshot_checks
from tqasync._controller.persistence.copies import BlobsCopy
from tqasync._controller.persistence.export import CheckpointExport
from tqasync._controller.persistence.sampler_replay import SamplerReplay
from tqasync._controller.persistence.snapshot import SavedPartition, Snapshot
from tqasync._controller.scheduling.members import Member
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import ParkedRequest, Session
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.members import MemberRecord
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._formats.encoding import Decoder, encode_in_pieces
from tqasync._sizes import show_size
from tqasync.errors import ConfigError, DataLost, Disconnected, Error, Full


class CheckpointHandler:
    def __init__(self, ledger: Ledger, consumers: Schedulers, admission: CapacityLimiter) -> None:
        self._ledger = ledger
        self._consumers = consumers
        self._admission = admission
        self._copying: CheckpointExport | None = None
        self._line: dict[tuple[str, int], ParkedRequest] = {}

    # Taking one. Callers take turns, so that the last to write a place has the latest state.

    def freeze(self, session: Session, request: wire.BeginCheckpoint) -> None:
        key = session.id, request.id

        def explain() -> str:
            if self._copying is None:
                return "the controller is still letting go of rows that were cleared"
            process = self._copying.session.process
            return f"process {wire.show_process(process)} is still writing another checkpoint"

        def withdraw() -> None:
            del self._line[key]

        self._line[key] = ParkedRequest(session, request.id, request.timeout, explain, withdraw)

    def advance(self) -> None:
        """Call this only while every sampler has heard of every change."""
        if self._line and not self._copying and not self._ledger.chores:
            wait = self._line.pop(next(iter(self._line)))
            wait.answer(self._begin(wait.session, wait.request))

    def _begin(self, session: Session, request: int) -> wire.CheckpointBegun:
        blobs = BlobsCopy(self._ledger.blobs)
        saved = _without_clients(capture.save(self._ledger, blobs, self._consumers.saved_sampler))
        self._copying = CheckpointExport(self._ledger, session, encode_in_pieces(saved), blobs)
        session.holds[request] = self._end
        return wire.CheckpointBegun(request)

    def page(self, session: Session, request: wire.ReadCheckpoint) -> wire.CheckpointRead:
        if self._copying is None or session.holds.get(request.freeze) != self._end:
            raise Disconnected("the controller restarted during a checkpoint: try again")
        return wire.CheckpointRead(request.id, self._copying.next_page())

    def thaw(self, session: Session, blobs: int) -> None:
        if self._copying and self._copying.session is session:
            self._copying.thaw(blobs)

    def _end(self) -> None:
        assert self._copying is not None
        self._copying.end()
        self._copying = None

    # Restoring one

    def restore(self, request: wire.Restore) -> None:
        self._check_empty()
        self._check_fits(request)
        if request.blobs is not None:
            if any(map(self._ledger.blobs.is_lost, request.blobs)):
                raise DataLost("a storage unit has gone with some of its rows: restore it again")
            self._install(_read(request))

    def _check_empty(self) -> None:
        for it in self._ledger.partitions.values():
            if it.table.rows or it.groups.running or any(task.steps for task in it.tasks.values()):
                raise ConfigError(
                    f"only an empty queue takes a checkpoint, and {it} has {it.table.rows} rows "
                    "or work under way: delete the partition, or restore into a new queue"
                )

    def _check_fits(self, request: wire.Restore) -> None:
        trial = Ledger(self._ledger.limits)
        try:
            snapshot_checks.check(saved := _read(request))
            restore.load(trial, saved)
        except restore.DAMAGE as error:
            raise DataLost(f"its state is damaged ({error!r:.200})") from None
        # Work under way may have filled the queue to twice its capacity.
        if trial.usage.held > 2 * self._admission.capacity:
            raise Full(
                f"it holds {show_size(trial.usage.held)}, and the queue has a capacity of "
                f"{show_size(self._admission.capacity)}: raise `capacity`"
            )

    def _install(self, saved: Snapshot) -> None:
        ledger, consumers = self._ledger, self._consumers
        names = [it.name for it in saved.partitions]
        rejoin = [
            self._set_aside(scheduler.task.key, scheduler.task.config, member)
            for name in names
            for scheduler in consumers.schedulers(name)
            for member in scheduler.membership.members.values()
        ]
        for name in names:
            consumers.forget(name)
        ledger.lineage += ledger.next_row > 0
        restore.load(ledger, saved)
        ledger.reloaded = True
        partitions = [ledger.partitions[name] for name in names]
        sampler_replay = SamplerReplay(ledger, consumers.sampler_for)
        sampler_replay.begin(saved)
        for partition in partitions:
            ledger.revise(partition)  # so that no client takes it for a schema that it has seen
        recovery.rebuild_schedulers(ledger, consumers, sampler_replay, partitions, _nobody)
        for partition in partitions:
            for group in list(partition.groups.running):
                ledger.apply(facts.GroupClosed(partition.name, group, complete=False))
        for join in rejoin:
            join()

    def _set_aside(
        self, task: wire.TaskKey, config: wire.TaskConfig, member: Member
    ) -> partial[None]:
        """A stream that waits on the empty queue goes on waiting, for the restored rows."""
        ask = None
        if wait := member.stop_asking():
            wait.end()
            ask = wire.Next(wait.request, task, member.stream, timeout=wait.remaining)
        join = wire.Join(0, member.stream, task, config, member.params)
        return partial(self._rejoin, member.session, join, ask)

    def _rejoin(self, session: Session, join: wire.Join, ask: wire.Next | None) -> None:
        try:
            self._consumers.join(session, join)
            if ask:
                self._consumers.next(session, ask)
        except Error as error:
            session.send(wire.Evict(join.stream, wire.ErrorInfo.of(error)))
            if ask:
                session.refuse(ask.id, error)


def _nobody(attendee: MemberRecord) -> NoReturn:
    raise AssertionError("a checkpoint has no consumers")


def _without_clients(saved: Snapshot) -> Snapshot:
    def deserted(partition: SavedPartition) -> SavedPartition:
        tasks = [replace(task, attendees=[], closed=set()) for task in partition.tasks]
        return replace(partition, tasks=tasks)

    # A pass belongs to its ranks, and is fed anew.
    partitions = [deserted(it) for it in saved.partitions if it.name not in saved.feeding.passes]
    saved = replace(saved, feeding=saved.feeding.without_clients())
    return replace(saved, partitions=partitions, sessions={}, kept_for={}, garbage=[], lineage=0)


def _read(request: wire.Restore) -> Snapshot:
    """The state, with its blobs under their new names."""
    saved = _without_clients(Decoder[Snapshot](Snapshot).decode(request.state))
    if saved.extents != request.sizes:
        raise ValueError("it lists other blobs than the checkpoint holds")
    if (names := request.blobs) is None:
        return saved
    if len(names) != len(request.sizes):
        raise ValueError("some of its blobs were not stored")
    bounds = pairwise([0, *accumulate(len(it.blobs.names) for it in saved.partitions)])
    partitions = [
        replace(it, blobs=replace(it.blobs, names=names[start:stop]))
        for it, (start, stop) in zip(saved.partitions, bounds, strict=True)
    ]
    return replace(saved, partitions=partitions)
