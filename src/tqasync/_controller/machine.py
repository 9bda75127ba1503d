"""The controller's state machine: takes messages and the time, returns effects, and does no I/O.

Call `tick`, then any of `connect`, `disconnect` and `handle`, then `run_until_idle`. The effects
must be performed in order: facts are recorded, then messages are sent, then blobs are deleted.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar, get_args

from msgspec import Struct, msgpack

from tqasync import _wire as wire
from tqasync._controller import lookups, validation
from tqasync._controller.feeds.lifecycle import FeedHandler, FeedSeeker
from tqasync._controller.feeds.passes import PassCoordinator
from tqasync._controller.feeds.sequencer import BatchSequencer
from tqasync._controller.monitoring.monitor import Monitor
from tqasync._controller.persistence import capture, restore
from tqasync._controller.persistence.capture import BlobsCopy
from tqasync._controller.persistence.checkpoints import CheckpointHandler
from tqasync._controller.persistence.replacement import QueueReplacer
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.resume import ResumeHandler
from tqasync._controller.scheduling.registry import Schedulers
from tqasync._controller.sessions import Session, Sessions, WaitQueue
from tqasync._controller.state import Ledger, MemberRecord, Partition, facts
from tqasync._controller.state.incremental_work import CLEARING
from tqasync._controller.timers import TimerQueue
from tqasync._controller.writes import fragments
from tqasync._controller.writes.capacity import CapacityLimiter
from tqasync._controller.writes.groups import GroupHandler
from tqasync._controller.writes.handler import WriteHandler
from tqasync._controller.writes.overdrafts import Overdrafts
from tqasync._controller.writes.partitions import PartitionHandler
from tqasync._controller.writes.postponement import Postponement
from tqasync._limits import Limits
from tqasync.errors import Error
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


class Effects(Struct, frozen=True, gc=False):
    """What one run of the state machine leaves for its driver to do."""

    facts: list[facts.Fact]
    messages: list[tuple[str, wire.Message]]
    garbage: list[str]
    departed: list[str]
    """Sessions that are over."""

    orphan_writers: list[str]
    """The departed sessions that may have left orphan blobs."""


class StateMachine:
    """Owns the ledger, the sessions and the handlers, and routes each message to its handler."""

    def __init__(
        self,
        *,
        capacity: int,
        find_sampler: Callable[[str], SamplerFactory],
        grace: float,
        warn_after: float,
        limits: Limits | None = None,
    ) -> None:
        self.ledger = ledger = Ledger(limits)
        self.clock = clock = TimerQueue()
        self._capacity = capacity
        self._grace = grace
        self._warn_after = warn_after
        self.sessions = sessions = Sessions()
        self._outbox: list[tuple[str, wire.Message]] = []
        self._reclaiming = WaitQueue[str]()
        self._follows_write = False  # whether the last message was a write
        # Of the messages since the last `run_until_idle`:
        self._advance_due = True  # whether any needs an advance
        self._postponing = False  # whether all, and at least one, are appends that need none

        self._schedulers = schedulers = Schedulers(ledger, find_sampler)
        self._limiter = limiter = CapacityLimiter(ledger, schedulers, capacity)
        self._sequencer = sequencer = BatchSequencer(ledger, schedulers, limiter)
        self._overdrafts = overdrafts = Overdrafts(ledger, clock, schedulers, limiter)
        self._writes = WriteHandler(ledger, schedulers, limiter, sequencer, overdrafts)
        self._postponement = Postponement(ledger, schedulers)
        self._groups = groups = GroupHandler(ledger, schedulers, limiter, overdrafts)
        partitions = PartitionHandler(ledger, schedulers)
        self._passes = passes = PassCoordinator(ledger, sessions, schedulers, partitions, sequencer)
        feed_seeker = FeedSeeker(ledger, sessions, schedulers, passes.review_assignments)
        self._feed_seeker = feed_seeker
        self._feeds = feeds = FeedHandler(ledger, sessions, schedulers, sequencer, feed_seeker)
        resume = ResumeHandler(ledger, sessions, schedulers, feed_seeker)
        replacer = QueueReplacer(ledger, sessions, partitions, groups, limiter, feed_seeker)
        checkpoints = CheckpointHandler(ledger, sessions, schedulers, limiter, replacer)
        self._checkpoints = checkpoints
        self.monitor = Monitor(
            ledger, clock, sessions, schedulers, limiter, groups, sequencer, warn_after
        )
        self._routes = _by_kind(
            Route(wire.Ping, None, lambda session, request: None, done=True),
            Route(wire.Goodbye, None, self._goodbye, done=True),
            Route(wire.Cancel, None, lambda session, cancel: session.release_hold(cancel.request)),
            Route(wire.CaughtUp, None, Session.catch_up),
            Route(wire.Fragment, None, partial(fragments.add, ledger.limits), done=True),
            Route(wire.Reassemble, None, self._reassemble),
            Route(wire.GetStatus, None, self._get_status),
            # Rows
            Route(wire.Reserve, validation.check_header, self._write),
            Route(wire.Write, validation.check_write, self._write),
            Route(wire.Discard, None, self._writes.discard),
            Route(wire.Describe, None, self._writes.describe),
            Route(wire.Find, validation.check_find, partial(lookups.find, ledger)),
            Route(wire.Locate, validation.check_locate, partial(lookups.locate, ledger)),
            # Partitions
            Route(wire.Declare, validation.check_declare, partitions.declare),
            Route(wire.Seal, validation.check_seal, partitions.seal, done=True),
            Route(wire.Clear, validation.check_clear, partitions.clear),
            Route(wire.Delete, None, partitions.delete),
            Route(wire.FindDeleted, None, partial(lookups.find_deleted, ledger)),
            Route(wire.Reclaim, None, self._reclaim),
            # Groups and versions
            Route(wire.OpenGroup, validation.check_group, self._open_group),
            Route(wire.ConfirmAdmission, None, groups.confirm, done=True),
            Route(wire.CloseGroup, None, groups.close, done=True),
            Route(wire.DropGroup, validation.check_group, groups.drop_key, done=True),
            Route(wire.SetVersion, validation.check_set_version, groups.set_version, done=True),
            Route(wire.WaitVersion, validation.check_version, groups.wait_version),
            Route(wire.WatchVersion, None, groups.watch_version),
            # Streams
            Route(wire.Join, validation.check_join, schedulers.join),
            Route(wire.Next, None, schedulers.next),
            Route(wire.Ack, None, schedulers.ack),
            Route(wire.Recalled, None, schedulers.recalled),
            Route(wire.Settle, validation.check_settle, schedulers.settle, done=True),
            Route(wire.Leave, None, schedulers.leave, done=True),
            Route(wire.Seek, validation.check_seek, resume.load, done=True),
            Route(wire.SeekAll, validation.check_seek_all, resume.load_all, done=True),
            Route(wire.GetPositions, None, resume.positions),
            # Feeds
            Route(wire.OpenFeed, validation.check_open_feed, feeds.open),
            Route(wire.AdmitBatch, validation.check_admit_batch, sequencer.admit),
            Route(wire.ReweightFeed, validation.check_reweight_feed, feeds.reweight, done=True),
            Route(wire.GetRecipe, validation.check_get_recipe, feeds.current_recipe),
            Route(wire.EndFeed, None, feeds.end, done=True),
            Route(wire.WaitFeed, None, feeds.wait),
            Route(wire.OpenCatalog, validation.check_open_catalog, passes.open_catalog),
            Route(wire.WatchAssignments, None, passes.watch),
            Route(wire.BeginPass, validation.check_begin_pass, passes.begin),
            # Checkpoints
            Route(wire.BeginCheckpoint, None, checkpoints.begin),
            Route(wire.ReadCheckpoint, None, checkpoints.read_page),
            Route(wire.ReleaseBlobs, None, checkpoints.release_blobs),
            Route(wire.BeginRestore, None, checkpoints.begin_restore),
            Route(wire.Restore, validation.check_restore, checkpoints.restore, done=True),
        )

    def tick(self, now: float) -> None:
        """Set the current time."""
        monitor = self.monitor
        if monitor.is_behind:
            monitor.observe()
        if now >= monitor.second_ends:
            monitor.end_second()
        self.clock.now = now

    def set_units(self, capacities: Mapping[str, int], own: Iterable[str] = ()) -> None:
        """Set the attached units. A blob is lost unless it lies on one of them, or in `own`."""
        self.ledger.blobs.live_units = frozenset([*capacities, *own]) if own else None
        self.ledger.blobs.has_units = bool(capacities)
        self._limiter.resize(self._capacity + sum(capacities.values()))

    def connect(self, id: str, process: str) -> None:
        """Open a client's session, or keep the one whose socket was lost."""
        self._feeds.note_process(process)
        if session := self.sessions.get(id):
            self.clock.cancel(session.expiry)
            session.expiry = session.silent_since = None
            while session.on_reconnect:
                session.on_reconnect.pop(0)()
            self._feed_seeker.note_reconnect(session)
        else:
            self.ledger.apply(facts.SessionOpened(id, process))
            self.sessions[id] = self._session(id, process)

    def _session(self, id: str, process: str) -> Session:
        return Session(
            id,
            process,
            self.clock,
            self._warn_after,
            self._outbox,
            self.monitor.slow_stage,
            self._sequencer.describe,
        )

    def note_silence(self, id: str, seconds: float) -> None:
        """Note for how long a client's host has been silent. 0 says that it answers again."""
        if session := self.sessions.get(id):
            session.silent_since = self.clock.now - seconds if seconds else None

    def disconnect(self, id: str, grace: float | None = None) -> None:
        """Note a lost socket. The session ends unless its client returns within the grace.

        A further call can shorten the grace.
        """
        when = self.clock.now + (self._grace if grace is None else grace)
        if (session := self.sessions.get(id)) and (
            not session.expiry or when < session.expiry.when
        ):
            expire = partial(self._end_session, session, "died or lost its connection")
            self.clock.cancel(session.expiry)
            session.expiry = self.clock.at(when, expire)
            session.disconnected_since = self.clock.now

    def end_all_sessions(self) -> None:
        for session in list(self.sessions.values()):
            self._end_session(session, "lost its controller")

    def snapshot(self) -> Snapshot:
        """A snapshot, to be encoded at once. Call this right after `run_until_idle`."""
        blobs = BlobsCopy(self.ledger.blobs)
        return capture.save(self.ledger, blobs, self._schedulers)

    def recover(self, saved: Snapshot, later: Iterable[facts.Fact]) -> None:
        """Resume where another controller stopped. Its clients count as connected."""
        ledger, sessions = self.ledger, self.sessions
        replay = restore.SamplerReplay(ledger, self._schedulers)
        restore.load(ledger, saved)
        replay.begin(saved)
        for fact in later:
            replay.apply(fact)
        ledger.facts.clear()
        self._feeds.recover()
        sessions.update({id: self._session(id, process) for id, process in ledger.sessions.items()})

        def session_of(record: MemberRecord) -> Session:
            return sessions.get(record.session) or self._session(record.session, record.process)

        replay.rebuild_schedulers(ledger.partitions.values(), session_of)
        for partition in ledger.partitions.values():
            for group in partition.groups.running.values():
                if owner := group.owner:
                    self._groups.recover(sessions[owner.session], partition, group, owner)
        self.clock.at(self.clock.now, self._start_timers)  # once the driver has given the time

    def _start_timers(self) -> None:
        """Give each deadline and lease its whole time again: no clock outlasts a restart."""
        self._groups.start_timers()
        self._schedulers.renew_leases()

    def handle(self, id: str, message: wire.ToController) -> None:
        """Validate one message, and act on it."""
        session = self.sessions.get(id)
        if session is None:
            return
        ledger, self._postponing = self.ledger, False
        # Only a series of writes gains by postponing, and a lone one has no time to lose.
        follows_write, self._follows_write = self._follows_write, type(message) is wire.Write
        if not (self._advance_due or (follows_write and self._follows_write)):
            self._stop_postponing()
        if session.requests_over_backlog > 2 * ledger.limits.max_requests:
            self._end_session(session, "went on asking, and read no answer")
            return
        if session.stored_replies and self._repeat_answer(session, message):
            return
        route = self._routes[type(message)]
        if not isinstance(message, wire.RpcRequest):  # which has no check, and cannot be refused
            route.handle(session, message)
            return
        try:
            validation.check_request(ledger.limits, session, message)
            if route.check:
                route.check(ledger, message)
            reply = route.handle(session, message)
        except Error as error:
            ledger.discard_write(message)
            session.refuse(message.id, error)
            return
        if route.done:
            session.send(wire.Done(message.id))
        elif reply:
            session.send(reply)
            if isinstance(message, wire.LOOKUPS):  # one frame may ask for many large answers
                session.backlog += len(msgpack.encode(reply))

    def _repeat_answer(self, session: Session, message: wire.ToController) -> bool:
        """Send the stored reply, and return True, if the last controller acted on the request."""
        if not isinstance(message, wire.RpcRequest) or message.id not in session.stored_replies:
            return False
        reply = session.stored_replies.pop(message.id)
        if isinstance(reply, wire.Begin) and isinstance(message, wire.Next):
            self._schedulers.offer_again(message, reply.step)
        session.send(reply)
        return True

    def run_until_idle(self) -> Effects:
        """Advance until nothing changes, and return the effects.

        A parked request times out only after it has had this chance to be answered. Appends that
        no consumer can use yet are left for a later run: one without a message leaves nothing.
        """
        ledger, clock, outbox = self.ledger, self.clock, self._outbox
        if not self._postponing or self._limiter.waiting or clock.deadline <= clock.now:
            self._advance()
            while clock.fire_one():
                self._advance()
        if ledger.bookkeeping.dropped:
            self._limiter.trim_dropped()
        self._advance_due = self._postponing = False
        blobs, sessions = ledger.blobs, self.sessions
        effects = Effects(
            ledger.facts, outbox[:], blobs.garbage, sessions.departed, ledger.orphan_writers
        )
        ledger.facts, blobs.garbage, sessions.departed, ledger.orphan_writers = [], [], [], []
        outbox.clear()
        return effects

    def _stop_postponing(self) -> None:
        """Prepare for a message that must find the earlier appends taken in."""
        if self.ledger.dirty:
            self._advance()
        self._advance_due = True

    def _end_session(self, session: Session, lost: str | None, clean: bool = False) -> None:
        """End a session, and give up its streams, requests, feeds and passes."""
        self.sessions.remove(session)
        self.monitor.end_session(session, lost)
        self._schedulers.end_session(session, lost)
        self._groups.end_session(session)
        for request in list(session.holds):
            session.release_hold(request)
        self._feeds.end_session(session, lost)
        self._passes.end_session(session)
        self.ledger.apply(facts.SessionClosed(session.id, clean))

    def _advance(self) -> None:
        """Run every handler until no partition is dirty."""
        dirty = self.ledger.dirty
        self._postponement.reset()
        while True:
            while dirty:
                name = next(iter(dirty))
                if partition := self.ledger.partitions.get(name):
                    self._schedulers.advance(partition)
                    self._feeds.note_change(partition)
                self._limiter.note_change(name)
                self._groups.note_change(name)
                self.monitor.advanced[name] = dirty.pop(name)
            self._limiter.advance()
            if self._groups.parked:
                self._groups.parked.advance()
            if self._overdrafts.waiters:
                self._overdrafts.advance(self._groups.parked)
            self._feeds.advance()
            self._passes.advance()
            if not dirty:
                self.monitor.is_behind = True
                self._schedule_slices()
                if self._checkpoints.parked:
                    self._checkpoints.parked.advance()
                return

    def _schedule_slices(self) -> None:
        """Run a slice of any long work in the next iteration, or answer those who await its end."""
        if work := self.ledger.pending_work:
            self.clock.soon(work.run_slice)
        if self._reclaiming:
            self._reclaiming.advance()
        if work := self.monitor.pending_work:
            self.clock.soon(work.run_slice)

    # Requests that concern several handlers

    def _reclaim(self, session: Session, request: wire.Reclaim) -> None:
        def attempt() -> wire.Done | None:
            return None if request.name in self.ledger.pending_work else wire.Done(request.id)

        self._reclaiming.park(request.name, session, request, attempt, lambda: CLEARING)

    def _reassemble(self, session: Session, request: wire.Reassemble) -> None:
        self.handle(session.id, fragments.reassemble(session, request.id))

    def _goodbye(self, session: Session, request: wire.Goodbye) -> None:
        lost = "was left by an exception" if request.lost else None
        self._end_session(session, lost, request.clean)

    def _get_status(self, session: Session, request: wire.GetStatus) -> wire.Reply | None:
        self._advance()
        if self.ledger.bookkeeping.dropped:
            self._limiter.trim_dropped()
        return self.monitor.answer(session, request)

    def _write(self, session: Session, request: wire.Reserve | wire.Write) -> None:
        if not self._advance_due:
            partition = self.ledger.partitions.get(request.header.partition)
            if partition and _only_appends(partition, request):
                self._postponing = self._postponement.allows(partition, request.header.rows)
                self._advance_due = not self._postponing
            else:
                self._stop_postponing()
        self._writes.request(session, request)
        self.monitor.trace_write(session, request)

    def _open_group(self, session: Session, request: wire.OpenGroup) -> None:
        self._groups.open(session, request)
        self.monitor.trace_group(session, request)


def _only_appends(partition: Partition, request: wire.Reserve | wire.Write) -> bool:
    """Whether a write can change nothing but to add rows of known fields."""
    header = request.header
    return (
        type(request) is wire.Write
        and header.ids is None
        and not (request.reservation or header.consumes or header.grouping or header.batch_id)
        and not (header.keys and partition.ids_of(header.keys))
        and partition.schema.has(header.fields, header.inferred)
    )


def _by_kind(*routes: Route[Any]) -> dict[type, Route[Any]]:
    """Index the routes. No controller starts while a kind of message has none."""
    table: dict[type, Route[Any]] = {route.kind: route for route in routes}
    if missing := [kind.__name__ for kind in get_args(wire.ToController) if kind not in table]:
        raise NotImplementedError(f"these messages have no route: {missing}")
    return table
