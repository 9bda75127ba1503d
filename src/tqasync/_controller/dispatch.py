"""Hands each request to the rules that it concerns, and lets them all go on together."""

from collections.abc import Callable, Iterable
from typing import assert_never

from tqasync import _wire as wire
from tqasync._controller import lookups
from tqasync._controller.feeds.lifecycle import FeedHandler
from tqasync._controller.feeds.passes import PassCoordinator
from tqasync._controller.feeds.seek import FeedSeeker
from tqasync._controller.feeds.sequencer import BatchSequencer
from tqasync._controller.incremental import IncrementalRunner
from tqasync._controller.monitoring import Monitor
from tqasync._controller.monitoring.status_handler import StatusHandler
from tqasync._controller.persistence import recovery, restore
from tqasync._controller.persistence.checkpoints import CheckpointHandler
from tqasync._controller.persistence.sampler_replay import SamplerReplay
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.resume import task_positions
from tqasync._controller.resume.handler import ResumeHandler
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.sessions import Session, TimerQueue
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.members import MemberRecord
from tqasync._controller.writes import partitions
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._controller.writes.groups import GroupHandler
from tqasync._controller.writes.handler import WriteHandler
from tqasync._schema import Schema
from tqasync.errors import NotFound
from tqasync.protocols import SamplerFactory


class Dispatcher:
    def __init__(
        self,
        ledger: Ledger,
        clock: TimerQueue,
        sessions: dict[str, Session],
        find_sampler: Callable[[str], SamplerFactory],
        capacity: int,
        dismiss: Callable[[Session, str | None, bool], None],
    ) -> None:
        self._ledger = ledger
        self._sessions = sessions
        self._dismiss = dismiss
        self.consumers = Schedulers(ledger, find_sampler)
        self.admission = CapacityLimiter(ledger, self.consumers, capacity)
        sequencer = BatchSequencer(ledger, self.consumers, self.admission)
        self._writes = WriteHandler(ledger, self.consumers, self.admission, sequencer)
        self._rollouts = GroupHandler(ledger, self.consumers, self.admission)
        self._janitor = IncrementalRunner(ledger.chores, clock)
        self._checkpoints = CheckpointHandler(ledger, self.consumers, self.admission)
        self.monitor = Monitor(
            ledger, clock, self.consumers, self.admission, self._rollouts, sequencer
        )
        self._inquirers = StatusHandler(self.monitor, clock, ledger.limits)
        feed_seeker = FeedSeeker(ledger, sessions, lambda: self._passes.review_orders())
        self._resuming = ResumeHandler(ledger, self.consumers, feed_seeker)
        self.feeds = FeedHandler(
            ledger, sessions, self.consumers, self.admission, sequencer, feed_seeker
        )
        self._passes = PassCoordinator(ledger, sessions, self.consumers, self.feeds)

    def recover(
        self,
        saved: Snapshot,
        later: Iterable[facts.Fact],
        new_session: Callable[[str, str], Session],
    ) -> None:
        ledger, sampler_replay = (
            self._ledger,
            SamplerReplay(self._ledger, self.consumers.sampler_for),
        )
        restore.load(ledger, saved)
        sampler_replay.begin(saved)
        for fact in later:
            if isinstance(fact, facts.SamplerFact):
                sampler_replay.repeat(fact)
            else:
                ledger.apply(fact)
        ledger.facts.clear()
        self.feeds.recover()
        self._sessions |= {id: new_session(id, it) for id, it in ledger.sessions.items()}

        def session_of(it: MemberRecord) -> Session:
            return self._sessions.get(it.session) or new_session(it.session, it.process)

        recovery.rebuild_schedulers(
            ledger, self.consumers, sampler_replay, ledger.partitions.values(), session_of
        )
        for partition in ledger.partitions.values():
            for group in partition.groups.running.values():
                if entrant := group.entrant:
                    self._rollouts.hold(
                        self._sessions[entrant.session], partition, group.id, entrant
                    )

    def part_with(self, session: Session, lost: str | None) -> None:
        self.consumers.part_with(session, lost)
        for request in list(session.holds):
            session.let_go(request)
        self.feeds.part_with(session, lost)
        self._passes.part_with(session)

    def advance(self) -> None:
        dirty = self._ledger.dirty
        while True:
            while dirty:
                name = next(iter(dirty))
                if partition := self._ledger.partitions.get(name):
                    self.consumers.advance(partition)
                    self.feeds.notice(partition)
                self.admission.notice(name)
                self.monitor.observe(name)
                del dirty[name]
            self.admission.advance()
            self._rollouts.advance()
            self.feeds.advance()
            self._passes.advance()
            if not dirty:
                self.monitor.observe_producers()
                self._janitor.advance()
                self._inquirers.advance()
                self._checkpoints.advance()
                return

    def answer(self, session: Session, message: wire.ToController) -> wire.Reply | None:
        """Act on a message. Returns its reply, unless it needs none or gets one in another way."""
        ledger, consumers = self._ledger, self.consumers
        match message:
            case wire.Write() | wire.Reserve():
                self._writes.request(session, message)
                self.monitor.trace_write(message.header)
                return None
            case wire.Next():
                consumers.next(session, message)
                return None
            case wire.OpenGroup():
                self._rollouts.enter(session, message)
                if message.consumes:
                    self.monitor.trace_rows(message.partition, message.consumes.task)
                return None
            case wire.WaitVersion():
                self._rollouts.wait_version(session, message)
                return None
            case wire.WaitFeed():
                self.feeds.wait(session, message)
                return None
            case wire.WatchAssignments():
                self._passes.watch(session, message)
                return None
            case wire.BeginPass():
                self._passes.begin(session, message)
                return None
            case wire.Ack():
                consumers.ack(message.task, message.stream, message.steps)
                return None
            case wire.Cancel():
                session.let_go(message.request)
                return None
            case wire.Discard():
                ledger.apply(facts.BlobsDiscarded(message.blobs))
                return None
            case wire.CaughtUp():
                session.recalled, session.behind = {}, False
                return None
            case wire.Reclaim():
                self._janitor.wait(session, message)
                return None
            case wire.BeginCheckpoint():
                self._checkpoints.freeze(session, message)
                return None
            case wire.ReleaseBlobs():
                self._checkpoints.thaw(session, message.blobs)
                return None
            case wire.ReadCheckpoint():
                return self._checkpoints.page(session, message)
            case wire.Restore():
                self._restore(message)
            case wire.Describe():
                partition = ledger.partitions.get(message.partition)
                return wire.Described(message.id, partition.schema if partition else Schema())
            case wire.Find():
                return lookups.find(ledger.partitions.get(message.partition), message)
            case wire.Locate():
                return self._locate(session, message)
            case wire.GetStatus():
                self.advance()
                return self._inquirers.answer(session, message)
            case wire.OpenFeed():
                return self.feeds.open(session, message)
            case wire.OpenCatalog():
                return self._passes.open_catalog(session, message)
            case wire.EndFeed():
                self.feeds.end(message)
            case wire.Settle():
                consumers.settle(message)
            case wire.CloseGroup():
                self._rollouts.exit(session, message)
            case wire.DropGroup():
                ledger.apply(facts.GroupDropped(ledger.ensure(message.partition).name, message.key))
            case wire.SetVersion():
                self._rollouts.set_version(session, message)
            case wire.Join():
                return consumers.join(session, message)
            case wire.GetPositions():
                partition = ledger.partitions.get(message.partition)
                return wire.TaskPositions(message.id, task_positions.of(partition))
            case wire.SeekAll():
                self._resuming.load_all(session, message)
            case wire.Seek():
                self._resuming.load(session, message)
            case wire.Leave():
                consumers.leave(message)
            case wire.Declare():
                partition = ledger.ensure(message.partition)
                ledger.apply(partitions.declare(partition, message.declaration))
                return wire.Described(message.id, partition.schema)
            case wire.Seal():
                self._seal(message)
            case wire.Clear():
                self._clear(message)
                return wire.Removed(message.id, reclaimed=not ledger.chores)
            case wire.Delete():
                self._delete(message.partition)
                return wire.Removed(message.id, reclaimed=not ledger.chores)
            case wire.Goodbye():
                lost = "was left by an exception" if message.lost else None
                self._dismiss(session, lost, message.tidy)
            case wire.Ping():
                pass
            case _:
                assert_never(message)
        return wire.Done(message.id)

    def _locate(self, session: Session, request: wire.Locate) -> wire.Located:
        partition = self._ledger.partitions.get(request.partition)
        if partition is None:
            raise NotFound(f"partition {request.partition!r} was deleted, with its rows")
        fields, cells = lookups.locate(partition, request)

        def unpin() -> None:
            partition.readers -= 1
            self._ledger.blobs.unpin(cells)

        partition.readers += 1
        self._ledger.blobs.pin(cells)
        session.holds[request.id] = unpin
        return wire.Located(request.id, partition.layout(fields, cells))

    def _restore(self, request: wire.Restore) -> None:
        lineage = self._ledger.lineage
        self._checkpoints.restore(request)
        if self._ledger.lineage != lineage:
            for session in self._sessions.values():
                session.behind = True
                session.send(wire.Restored(self._ledger.lineage))

    def _seal(self, request: wire.Seal) -> None:
        partition = self._ledger.ensure(request.partition)
        self._ledger.apply(partitions.seal(partition, request))
        if partition.error is not None:
            self.consumers.fail(partition.name, producer_failed(partition))

    def _clear(self, request: wire.Clear) -> None:
        if partition := self._ledger.partitions.get(request.partition):
            ids = None if request.ids is None else wire.unpack_ids(request.ids)
            schedulers = self.consumers.schedulers(partition.name)
            for scheduler in schedulers:
                if ids is None and scheduler.pool:
                    scheduler.pool.forget_all()
            self._ledger.apply(facts.RowsCleared(partition.name, ids))
            for scheduler in schedulers:
                scheduler.membership.retire_cleared()
                scheduler.membership.undo_cleared()

    def _delete(self, name: str) -> None:
        if name in self._ledger.partitions:
            self.consumers.fail(name, NotFound(f"partition {name!r} was deleted"))
            self.consumers.forget(name)
            self._ledger.apply(facts.PartitionDeleted(name))
