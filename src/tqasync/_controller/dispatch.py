"""Routes each message to its check and its handler, and advances all handlers after a change."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, get_args

from tqasync import _wire as wire
from tqasync._controller import lookups, validation
from tqasync._controller.feeds.lifecycle import FeedHandler, FeedSeeker
from tqasync._controller.feeds.passes import PassCoordinator
from tqasync._controller.feeds.sequencer import BatchSequencer
from tqasync._controller.incremental import IncrementalRunner
from tqasync._controller.monitoring import Monitor
from tqasync._controller.monitoring.monitor import StatusHandler
from tqasync._controller.persistence.checkpoints import CheckpointHandler
from tqasync._controller.resume.handler import ResumeHandler
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session, Sessions
from tqasync._controller.state import Ledger, facts
from tqasync._controller.timers import TimerQueue
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._controller.writes.groups import GroupHandler
from tqasync._controller.writes.handler import WriteHandler
from tqasync._controller.writes.partitions import PartitionHandler
from tqasync.protocols import SamplerFactory

MessageT = TypeVar("MessageT", bound=wire.Message)


@dataclass(frozen=True, slots=True)
class Route(Generic[MessageT]):
    """How one kind of message is checked and handled. Either may raise an `Error`."""

    kind: type[MessageT]
    check: Callable[[Ledger, MessageT], None] | None
    """Only for a request, since no other message can be refused."""

    handle: Callable[[Session, MessageT], wire.Reply | None]
    """Returns the reply, or None if the message needs none or gets one in another way."""

    done: bool = False
    """The reply is `Done`, as soon as the handler returns."""


class Dispatcher:
    """Builds the handlers, and the table of routes to them."""

    def __init__(
        self,
        ledger: Ledger,
        clock: TimerQueue,
        sessions: Sessions,
        find_sampler: Callable[[str], SamplerFactory],
        capacity: int,
    ) -> None:
        self._ledger = ledger
        self._sessions = sessions
        self.schedulers = schedulers = Schedulers(ledger, find_sampler)
        self.limiter = limiter = CapacityLimiter(ledger, schedulers, capacity)
        self.sequencer = sequencer = BatchSequencer(ledger, schedulers, limiter)
        self._writes = WriteHandler(ledger, schedulers, limiter, sequencer)
        self.groups = groups = GroupHandler(ledger, schedulers, limiter)
        partitions = PartitionHandler(ledger, schedulers)
        self._passes = passes = PassCoordinator(ledger, sessions, schedulers, partitions, sequencer)
        feed_seeker = FeedSeeker(ledger, sessions, passes.review_assignments)
        self.feeds = feeds = FeedHandler(ledger, sessions, schedulers, sequencer, feed_seeker)
        resume = ResumeHandler(ledger, schedulers, feed_seeker)
        self._runner = IncrementalRunner(ledger.pending_work, clock)
        self._checkpoints = checkpoints = CheckpointHandler(ledger, sessions, schedulers, limiter)
        self.monitor = Monitor(ledger, clock, schedulers, limiter, groups, sequencer)
        self._status = StatusHandler(self.monitor, clock, ledger.limits)
        self.routes = _by_kind(
            Route(wire.Ping, None, lambda session, request: None, done=True),
            Route(wire.Goodbye, None, self._goodbye, done=True),
            Route(wire.Cancel, None, lambda session, cancel: session.release_hold(cancel.request)),
            Route(wire.CaughtUp, None, Session.catch_up),
            Route(wire.GetStatus, None, self._get_status),
            # Rows
            Route(wire.Reserve, validation.check_header, self._write),
            Route(wire.Write, validation.check_write, self._write),
            Route(wire.Discard, None, self._writes.discard),
            Route(wire.Describe, None, partial(lookups.describe, ledger)),
            Route(wire.Find, validation.check_find, partial(lookups.find, ledger)),
            Route(wire.Locate, validation.check_locate, partial(lookups.locate, ledger)),
            # Partitions
            Route(wire.Declare, validation.check_declare, partitions.declare),
            Route(wire.Seal, validation.check_seal, partitions.seal, done=True),
            Route(wire.Clear, validation.check_clear, partitions.clear),
            Route(wire.Delete, None, partitions.delete),
            Route(wire.Reclaim, None, self._runner.wait),
            # Groups and versions
            Route(wire.OpenGroup, validation.check_group, self._open_group),
            Route(wire.CloseGroup, None, groups.close, done=True),
            Route(wire.DropGroup, validation.check_group, groups.drop_key, done=True),
            Route(wire.SetVersion, validation.check_version, groups.set_version, done=True),
            Route(wire.WaitVersion, validation.check_version, groups.wait_version),
            # Streams
            Route(wire.Join, validation.check_join, schedulers.join),
            Route(wire.Next, None, schedulers.next),
            Route(wire.Ack, None, schedulers.ack),
            Route(wire.Settle, validation.check_settle, schedulers.settle, done=True),
            Route(wire.Leave, None, schedulers.leave, done=True),
            Route(wire.Seek, validation.check_seek, resume.load, done=True),
            Route(wire.SeekAll, validation.check_seek_all, resume.load_all, done=True),
            Route(wire.GetPositions, None, resume.positions),
            # Feeds
            Route(wire.OpenFeed, validation.check_open_feed, feeds.open),
            Route(wire.EndFeed, None, feeds.end, done=True),
            Route(wire.WaitFeed, None, feeds.wait),
            Route(wire.OpenCatalog, validation.check_open_catalog, passes.open_catalog),
            Route(wire.WatchAssignments, None, passes.watch),
            Route(wire.BeginPass, validation.check_begin_pass, passes.begin),
            # Checkpoints
            Route(wire.BeginCheckpoint, None, checkpoints.begin),
            Route(wire.ReadCheckpoint, None, checkpoints.read_page),
            Route(wire.ReleaseBlobs, None, checkpoints.release_blobs),
            Route(wire.Restore, validation.check_restore, checkpoints.restore, done=True),
        )

    def end_session(self, session: Session, lost: str | None, clean: bool = False) -> None:
        """End a session, and give up its streams, requests, feeds and passes."""
        self._sessions.remove(session)
        self.schedulers.end_session(session, lost)
        for request in list(session.holds):
            session.release_hold(request)
        self.feeds.end_session(session, lost)
        self._passes.end_session(session)
        self._ledger.apply(facts.SessionClosed(session.id, clean))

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
            if self.groups.parked:
                self.groups.parked.advance()
            self.feeds.advance()
            self._passes.advance()
            if not dirty:
                self.monitor.observe_producers()
                self._runner.advance()
                self._status.advance()
                if self._checkpoints.parked:
                    self._checkpoints.parked.advance()
                return

    # Requests that concern several handlers

    def _goodbye(self, session: Session, request: wire.Goodbye) -> None:
        lost = "was left by an exception" if request.lost else None
        self.end_session(session, lost, request.clean)

    def _get_status(self, session: Session, request: wire.GetStatus) -> wire.Reply | None:
        self.advance()
        return self._status.answer(session, request)

    def _write(self, session: Session, request: wire.Reserve | wire.Write) -> None:
        self._writes.request(session, request)
        self.monitor.trace_write(request.header)

    def _open_group(self, session: Session, request: wire.OpenGroup) -> None:
        self.groups.open(session, request)
        if request.consumes:
            self.monitor.trace_rows(request.partition, request.consumes.task)


def _by_kind(*routes: Route[Any]) -> dict[type, Route[Any]]:
    """Index the routes. No controller starts while a kind of message has none."""
    table: dict[type, Route[Any]] = {route.kind: route for route in routes}
    if missing := [kind.__name__ for kind in get_args(wire.ToController) if kind not in table]:
        raise NotImplementedError(f"these messages have no route: {missing}")
    return table
