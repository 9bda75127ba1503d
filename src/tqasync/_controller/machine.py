"""The controller's state machine: takes messages and the time, returns effects, and does no I/O.

Call `tick`, then any of `connect`, `disconnect` and `handle`, then `run_until_idle`. The effects
must be performed in order: facts are recorded, then messages are sent, then blobs are deleted.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._controller import validation
from tqasync._controller.dispatch import Dispatcher
from tqasync._controller.persistence import capture, restore
from tqasync._controller.persistence.capture import BlobsCopy
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.sessions import Session, Sessions
from tqasync._controller.state import Ledger, MemberRecord, facts
from tqasync._controller.timers import TimerQueue
from tqasync._limits import Limits
from tqasync.errors import Error
from tqasync.protocols import SamplerFactory


class Effects(NamedTuple):
    """What one run of the state machine leaves for its driver to do."""

    facts: list[facts.Fact]
    messages: list[tuple[str, wire.Message]]
    garbage: list[str]
    departed: list[str]
    """Sessions that are over."""

    orphan_writers: list[str]
    """The departed sessions that may have left orphan blobs."""


class StateMachine:
    """Owns the ledger and the sessions, and validates and dispatches each message."""

    def __init__(
        self,
        *,
        capacity: int,
        find_sampler: Callable[[str], SamplerFactory],
        grace: float,
        warn_after: float,
        limits: Limits | None = None,
    ) -> None:
        self.ledger = Ledger(limits)
        self.clock = TimerQueue()
        self._capacity = capacity
        self._grace = grace
        self._warn_after = warn_after
        self._sessions = Sessions()
        self._dispatcher = Dispatcher(
            self.ledger, self.clock, self._sessions, find_sampler, capacity
        )
        self.monitor = self._dispatcher.monitor
        self._outbox: list[tuple[str, wire.Message]] = []

    def tick(self, now: float) -> None:
        """Set the current time."""
        self.monitor.tick(now)
        self.clock.now = now

    def set_units(self, capacities: Mapping[str, int], own: Iterable[str] = ()) -> None:
        """Set the attached units. A blob is lost unless it lies on one of them, or in `own`."""
        self.ledger.blobs.live_units = frozenset([*capacities, *own]) if own else None
        self.ledger.blobs.has_units = bool(capacities)
        self._dispatcher.limiter.resize(self._capacity + sum(capacities.values()))

    def connect(self, id: str, process: str) -> None:
        """Open a client's session, or keep the one whose socket was lost."""
        self._dispatcher.feeds.note_process(process)
        if session := self._sessions.get(id):
            self.clock.cancel(session.expiry)
            session.expiry = None
        else:
            self.ledger.apply(facts.SessionOpened(id, process))
            self._sessions[id] = self._session(id, process)

    def _session(self, id: str, process: str) -> Session:
        explainers = self.monitor.slow_stage, self._dispatcher.sequencer.describe
        return Session(id, process, self.clock, self._warn_after, self._outbox, *explainers)

    def disconnect(self, id: str, grace: float | None = None) -> None:
        """Note a lost socket. The session ends unless its client returns within the grace."""
        if (session := self._sessions.get(id)) and not session.expiry:
            expire = partial(self._dispatcher.end_session, session, "died or lost its connection")
            when = self.clock.now + (self._grace if grace is None else grace)
            session.expiry = self.clock.at(when, expire)

    def end_all_sessions(self) -> None:
        for session in list(self._sessions.values()):
            self._dispatcher.end_session(session, "lost its controller")

    def snapshot(self) -> Snapshot:
        """A snapshot, to be encoded at once. Call this right after `run_until_idle`."""
        blobs = BlobsCopy(self.ledger.blobs)
        return capture.save(self.ledger, blobs, self._dispatcher.schedulers)

    def recover(self, saved: Snapshot, later: Iterable[facts.Fact]) -> None:
        """Resume where another controller stopped. Its clients count as connected."""
        ledger, dispatcher, sessions = self.ledger, self._dispatcher, self._sessions
        replay = restore.SamplerReplay(ledger, dispatcher.schedulers)
        restore.load(ledger, saved)
        replay.begin(saved)
        for fact in later:
            replay.apply(fact)
        ledger.facts.clear()
        dispatcher.feeds.recover()
        sessions.update({id: self._session(id, process) for id, process in ledger.sessions.items()})

        def session_of(record: MemberRecord) -> Session:
            return sessions.get(record.session) or self._session(record.session, record.process)

        replay.rebuild_schedulers(ledger.partitions.values(), session_of)
        for partition in ledger.partitions.values():
            for group in partition.groups.running.values():
                if owner := group.owner:
                    dispatcher.groups.hold(sessions[owner.session], partition, group.id, owner)

    def restore_messages(self, id: str, sent: Iterable[wire.Message]) -> None:
        """Take over messages of the last controller, which a client may not have received.

        Replies are kept until the client asks again. Other messages are sent at once.
        """
        if session := self._sessions.get(id):
            for message in sent:
                if isinstance(message, wire.Reply):
                    session.stored_replies[message.id] = message
                else:
                    session.send(message)

    def stored_replies(self, id: str) -> Iterable[wire.Reply]:
        """The last controller's replies that are still kept for a session."""
        return session.stored_replies.values() if (session := self._sessions.get(id)) else ()

    def set_backlog(self, id: str, nbytes: int) -> None:
        """Set how many of the bytes sent to a client it has yet to read."""
        if session := self._sessions.get(id):
            session.backlog = nbytes

    def handle(self, id: str, message: wire.ToController) -> None:
        """Validate one message, and act on it."""
        session = self._sessions.get(id)
        if session is None:
            return
        ledger = self.ledger
        if session.requests_over_backlog > 2 * ledger.limits.max_requests:
            self._dispatcher.end_session(session, "went on asking, and read no answer")
            return
        if session.stored_replies and self._repeat_answer(session, message):
            return
        route = self._dispatcher.routes[type(message)]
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
            self._dispatcher.schedulers.offer_again(message, reply.step)
        session.send(reply)
        return True

    def run_until_idle(self) -> Effects:
        """Advance until nothing changes, and return the effects.

        A parked request times out only after it has had this chance to be answered.
        """
        self._dispatcher.advance()
        while self.clock.fire_one():
            self._dispatcher.advance()
        ledger, blobs, sessions = self.ledger, self.ledger.blobs, self._sessions
        effects = Effects(
            ledger.facts, self._outbox[:], blobs.garbage, sessions.departed, ledger.orphan_writers
        )
        ledger.facts, blobs.garbage, sessions.departed, ledger.orphan_writers = [], [], [], []
        self._outbox.clear()
        return effects
