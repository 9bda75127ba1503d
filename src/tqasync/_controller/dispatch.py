"""Routes each request to its handler, and advances all handlers after a change."""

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
from tqasync._controller.monitoring.monitor import StatusHandler
from tqasync._controller.persistence import restore
from tqasync._controller.persistence.checkpoints import CheckpointHandler
from tqasync._controller.persistence.restore import SamplerReplay
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.resume.handler import ResumeHandler, task_positions
from tqasync._controller.scheduling.registry import Schedulers, producer_failed
from tqasync._controller.sessions import Session
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.state.task import MemberRecord
from tqasync._controller.timers import TimerQueue
from tqasync._controller.writes import partitions
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._controller.writes.groups import GroupHandler
from tqasync._controller.writes.handler import WriteHandler
from tqasync._schema import Schema
from tqasync.errors import NotFound
from tqasync.protocols import SamplerFactory


class Dispatcher:
    """Builds the handlers, and routes validated requests to them."""

    def __init__(
        self,
        ledger: Ledger,
        clock: TimerQueue,
        sessions: dict[str, Session],
        find_sampler: Callable[[str], SamplerFactory],
        capacity: int,
        end_session: Callable[[Session, str | None, bool], None],
    ) -> None:
        self._ledger = ledger
        self._sessions = sessions
        self._end_session = end_session
        self.schedulers = Schedulers(ledger, find_sampler)
        self.limiter = CapacityLimiter(ledger, self.schedulers, capacity)
        sequencer = BatchSequencer(ledger, self.schedulers, self.limiter)
        self._writes = WriteHandler(ledger, self.schedulers, self.limiter, sequencer)
        self._groups = GroupHandler(ledger, self.schedulers, self.limiter)
        self._runner = IncrementalRunner(ledger.pending_work, clock)
        self._checkpoints = CheckpointHandler(ledger, self.schedulers, self.limiter)
        self.monitor = Monitor(
            ledger, clock, self.schedulers, self.limiter, self._groups, sequencer
        )
        self._status = StatusHandler(self.monitor, clock, ledger.limits)
        feed_seeker = FeedSeeker(ledger, sessions, lambda: self._passes.review_assignments())
        self._resume = ResumeHandler(ledger, self.schedulers, feed_seeker)
        self.feeds = FeedHandler(
            ledger, sessions, self.schedulers, self.limiter, sequencer, feed_seeker
        )
        self._passes = PassCoordinator(ledger, sessions, self.schedulers, self.feeds)

    def recover(
        self,
        saved: Snapshot,
        later: Iterable[facts.Fact],
        new_session: Callable[[str, str], Session],
    ) -> None:
        """Load a snapshot, apply the later facts, and rebuild the sessions and schedulers."""
        ledger = self._ledger
        sampler_replay = SamplerReplay(ledger, self.schedulers.sampler_for)
        restore.load(ledger, saved)
        sampler_replay.begin(saved)
        for fact in later:
            if isinstance(fact, facts.SamplerFact):
                sampler_replay.repeat(fact)
            else:
                ledger.apply(fact)
        ledger.facts.clear()
        self.feeds.recover()
        self._sessions |= {id: new_session(id, process) for id, process in ledger.sessions.items()}

        def session_of(record: MemberRecord) -> Session:
            return self._sessions.get(record.session) or new_session(record.session, record.process)

        restore.rebuild_schedulers(
            ledger, self.schedulers, sampler_replay, ledger.partitions.values(), session_of
        )
        for partition in ledger.partitions.values():
            for group in partition.groups.running.values():
                if owner := group.owner:
                    self._groups.hold(self._sessions[owner.session], partition, group.id, owner)

    def end_session(self, session: Session, lost: str | None) -> None:
        """Give up a session's streams, requests, feeds and passes."""
        self.schedulers.end_session(session, lost)
        for request in list(session.holds):
            session.release_hold(request)
        self.feeds.end_session(session, lost)
        self._passes.end_session(session)

    def advance(self) -> None:
        """Run every handler until no partition is dirty."""
        dirty = self._ledger.dirty
        while True:
            while dirty:
                name = next(iter(dirty))
                if partition := self._ledger.partitions.get(name):
                    self.schedulers.advance(partition)
                    self.feeds.note_change(partition)
                self.limiter.note_change(name)
                self.monitor.observe(name)
                del dirty[name]
            self.limiter.advance()
            self._groups.advance()
            self.feeds.advance()
            self._passes.advance()
            if not dirty:
                self.monitor.observe_producers()
                self._runner.advance()
                self._status.advance()
                self._checkpoints.advance()
                return

    def answer(self, session: Session, message: wire.ToController) -> wire.Reply | None:
        """Act on a message. Returns its reply, unless it needs none or gets one in another way."""
        ledger, schedulers = self._ledger, self.schedulers
        match message:
            case wire.Write() | wire.Reserve():
                self._writes.request(session, message)
                self.monitor.trace_write(message.header)
                return None
            case wire.Next():
                schedulers.next(session, message)
                return None
            case wire.OpenGroup():
                self._groups.open(session, message)
                if message.consumes:
                    self.monitor.trace_rows(message.partition, message.consumes.task)
                return None
            case wire.WaitVersion():
                self._groups.wait_version(session, message)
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
                schedulers.ack(message.task, message.stream, message.steps)
                return None
            case wire.Cancel():
                session.release_hold(message.request)
                return None
            case wire.Discard():
                ledger.apply(facts.BlobsDiscarded(message.blobs))
                return None
            case wire.CaughtUp():
                session.stored_replies, session.has_stale_ids = {}, False
                return None
            case wire.Reclaim():
                self._runner.wait(session, message)
                return None
            case wire.BeginCheckpoint():
                self._checkpoints.begin(session, message)
                return None
            case wire.ReleaseBlobs():
                self._checkpoints.release_blobs(session, message.blobs)
                return None
            case wire.ReadCheckpoint():
                return self._checkpoints.read_page(session, message)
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
                return self._status.answer(session, message)
            case wire.OpenFeed():
                return self.feeds.open(session, message)
            case wire.OpenCatalog():
                return self._passes.open_catalog(session, message)
            case wire.EndFeed():
                self.feeds.end(message)
            case wire.Settle():
                schedulers.settle(message)
            case wire.CloseGroup():
                self._groups.close(session, message)
            case wire.DropGroup():
                ledger.apply(facts.GroupDropped(ledger.ensure(message.partition).name, message.key))
            case wire.SetVersion():
                self._groups.set_version(session, message)
            case wire.Join():
                return schedulers.join(session, message)
            case wire.GetPositions():
                partition = ledger.partitions.get(message.partition)
                return wire.TaskPositions(message.id, task_positions(partition))
            case wire.SeekAll():
                self._resume.load_all(session, message)
            case wire.Seek():
                self._resume.load(session, message)
            case wire.Leave():
                schedulers.leave(message)
            case wire.Declare():
                partition = ledger.ensure(message.partition)
                ledger.apply(partitions.declare(partition, message.declaration))
                return wire.Described(message.id, partition.schema)
            case wire.Seal():
                self._seal(message)
            case wire.Clear():
                self._clear(message)
                return wire.Removed(message.id, reclaimed=not ledger.pending_work)
            case wire.Delete():
                self._delete(message.partition)
                return wire.Removed(message.id, reclaimed=not ledger.pending_work)
            case wire.Goodbye():
                lost = "was left by an exception" if message.lost else None
                self._end_session(session, lost, message.clean)
            case wire.Ping():
                pass
            case _:
                assert_never(message)
        return wire.Done(message.id)

    def _locate(self, session: Session, request: wire.Locate) -> wire.Located:
        """Find the cells of rows, and pin their blobs until the client releases the request."""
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
                session.has_stale_ids = True
                session.send(wire.Restored(self._ledger.lineage))

    def _seal(self, request: wire.Seal) -> None:
        partition = self._ledger.ensure(request.partition)
        self._ledger.apply(partitions.seal(partition, request))
        if partition.error is not None:
            self.schedulers.fail(partition.name, producer_failed(partition))

    def _clear(self, request: wire.Clear) -> None:
        if partition := self._ledger.partitions.get(request.partition):
            ids = None if request.ids is None else wire.unpack_ids(request.ids)
            schedulers = self.schedulers.in_partition(partition.name)
            for scheduler in schedulers:
                if ids is None and scheduler.readiness:
                    scheduler.readiness.forget_all()
            self._ledger.apply(facts.RowsCleared(partition.name, ids))
            for scheduler in schedulers:
                scheduler.membership.retire_cleared()
                scheduler.membership.undo_cleared()

    def _delete(self, name: str) -> None:
        if name in self._ledger.partitions:
            self.schedulers.fail(name, NotFound(f"partition {name!r} was deleted"))
            self.schedulers.forget(name)
            self._ledger.apply(facts.PartitionDeleted(name))
