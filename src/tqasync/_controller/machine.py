"""The controller as a state machine: it is told of messages and of the time, and does no I/O.

Call `tick`, then any of `connect`, `disconnect` and `handle`, then `settle`. What comes out must
take effect in order: facts are recorded, then messages are sent, then blobs are deleted.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple

from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._controller.dispatch import Dispatcher
from tqasync._controller.persistence import capture
from tqasync._controller.persistence.copies import BlobsCopy
from tqasync._controller.persistence.snapshot import Snapshot
from tqasync._controller.sessions import Session, TimerQueue
from tqasync._controller.state import facts
from tqasync._controller.state.ledger import Ledger
from tqasync._controller.validation import RequestValidator
from tqasync._limits import Limits
from tqasync.errors import Error
from tqasync.protocols import SamplerFactory


class Effects(NamedTuple):
    facts: list[facts.Fact]
    messages: list[tuple[str, wire.Message]]
    garbage: list[str]
    departed: list[str]
    """Sessions that are over."""

    untidy: list[str]
    """Those of them that may have left blobs of which the controller has not heard."""


class StateMachine:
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
        self._sessions: dict[str, Session] = {}
        self._desk = Dispatcher(
            self.ledger, self.clock, self._sessions, find_sampler, capacity, self._part_with
        )
        self._door = RequestValidator(self.ledger, self._desk.consumers)
        self.monitor = self._desk.monitor
        self._outbox: list[tuple[str, wire.Message]] = []
        self._departed: list[str] = []

    def tick(self, now: float) -> None:
        self.monitor.tick(now)
        self.clock.now = now

    def set_units(self, capacities: Mapping[str, int], own: Iterable[str] = ()) -> None:
        """These units are attached now. Other blobs are lost, unless they are in `own` places."""
        self.ledger.blobs.places = frozenset([*capacities, *own]) if own else None
        self.ledger.blobs.has_units = bool(capacities)
        self._desk.admission.resize(self._capacity + sum(capacities.values()))

    def connect(self, id: str, process: str) -> None:
        """A client has a socket: its first, or one that replaces a lost one."""
        self._desk.feeds.meet(process)
        if session := self._sessions.get(id):
            self.clock.cancel(session.expiry)
            session.expiry = None
        else:
            self.ledger.apply(facts.SessionOpened(id, process))
            self._sessions[id] = self._session(id, process)

    def _session(self, id: str, process: str) -> Session:
        return Session(
            id, process, self.clock, self._warn_after, self._outbox, self.monitor.slow_stage
        )

    def disconnect(self, id: str, grace: float | None = None) -> None:
        """A client's socket is gone. The client is too, unless it comes back within the grace."""
        if (session := self._sessions.get(id)) and not session.expiry:
            expire = partial(self._part_with, session, "died or lost its connection")
            when = self.clock.now + (self._grace if grace is None else grace)
            session.expiry = self.clock.at(when, expire)

    def dismiss_everyone(self) -> None:
        for session in list(self._sessions.values()):
            self._part_with(session, "lost its controller")

    def snapshot(self) -> Snapshot:
        """Call this right after `settle`. It is only for encoding: see `saving.py`."""
        blobs = BlobsCopy(self.ledger.blobs)
        return capture.save(self.ledger, blobs, self._desk.consumers.saved_sampler)

    def recover(self, saved: Snapshot, later: Iterable[facts.Fact]) -> None:
        """Go on where another controller stopped. Its clients count as connected."""
        self._desk.recover(saved, later, self._session)

    def recall(self, id: str, said: Iterable[wire.Message]) -> None:
        """The last controller said this to a client, which may not have heard."""
        if session := self._sessions.get(id):
            for message in said:
                if isinstance(message, wire.Reply):
                    session.recalled[message.id] = message
                else:
                    session.send(message)

    def recalled(self, id: str) -> Iterable[wire.Reply]:
        return session.recalled.values() if (session := self._sessions.get(id)) else ()

    def set_backlog(self, id: str, nbytes: int) -> None:
        """A client has yet to read this much of what it was sent."""
        if session := self._sessions.get(id):
            session.backlog = nbytes

    def handle(self, id: str, message: wire.ToController) -> None:
        session = self._sessions.get(id)
        if session is None:
            return
        if self._door.is_deaf(session):
            self._part_with(session, "went on asking, and read no answer")
            return
        if session.recalled and self._repeat_answer(session, message):
            return
        try:
            if self._door.admits(session, message) and (
                reply := self._desk.answer(session, message)
            ):
                session.send(reply)
                if isinstance(message, wire.LOOKUPS):  # one frame may ask for many large answers
                    session.backlog += len(msgpack.encode(reply))
        except Error as error:
            assert isinstance(message, wire.RpcRequest)
            session.refuse(message.id, error)

    def _repeat_answer(self, session: Session, message: wire.ToController) -> bool:
        """If the last controller has acted on this request, only its reply is left to send."""
        if not isinstance(message, wire.RpcRequest) or message.id not in session.recalled:
            return False
        reply = session.recalled.pop(message.id)
        if isinstance(reply, wire.Begin) and isinstance(message, wire.Next):
            self._desk.consumers.offer_again(message, reply.step)
        session.send(reply)
        return True

    def settle(self) -> Effects:
        """Let all go on that can. A wait times out only after it has had this chance."""
        self._desk.advance()
        while self.clock.fire_one():
            self._desk.advance()
        ledger = self.ledger
        outcome = Effects(
            ledger.facts, self._outbox[:], ledger.blobs.garbage, self._departed, ledger.untidy
        )
        ledger.facts, ledger.blobs.garbage, self._departed, ledger.untidy = [], [], [], []
        self._outbox.clear()
        return outcome

    def _part_with(self, session: Session, lost: str | None, tidy: bool = False) -> None:
        del self._sessions[session.id]
        self.clock.cancel(session.expiry)
        self._desk.part_with(session, lost)
        self.ledger.apply(facts.SessionClosed(session.id, tidy))
        self._departed.append(session.id)
