"""The controller as a state machine: it is told of messages and of the time, and does no I/O.

Call `tick`, then any of `connect`, `disconnect` and `handle`, then `settle`. What comes out must
take effect in order: facts are recorded, then messages are sent, then blobs are deleted.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import NamedTuple, assert_never

from msgspec import msgpack

from tqasync import wire
from tqasync.controller import facts, lifecycle, loading, lookups, recovery, saving, standings
from tqasync.controller.admission import Admission
from tqasync.controller.attendance import Attendee
from tqasync.controller.checkpoints import Checkpoints
from tqasync.controller.consumers import Consumers, producer_failed
from tqasync.controller.feeds import Feeds
from tqasync.controller.ledger import Ledger
from tqasync.controller.monitor import Monitor
from tqasync.controller.passes import Passes
from tqasync.controller.refeeding import Refeeding
from tqasync.controller.rehearsal import Rehearsal
from tqasync.controller.resuming import Resuming
from tqasync.controller.rollouts import Rollouts
from tqasync.controller.sessions import Clock, Session
from tqasync.controller.snapshot import Snapshot
from tqasync.controller.turnstile import Turnstile
from tqasync.controller.vetting import Door
from tqasync.controller.writes import Writes
from tqasync.errors import Error, NotFound
from tqasync.limits import Limits
from tqasync.protocols import SamplerFactory
from tqasync.schema import Schema
from tqasync.status import Status


class Outcome(NamedTuple):
    facts: list[facts.Fact]
    messages: list[tuple[str, wire.Message]]
    garbage: list[str]
    departed: list[str]
    """Sessions that are over."""

    untidy: list[str]
    """Those of them that may have left blobs of which the controller has not heard."""


class Controller:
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
        self.clock = Clock()
        self._capacity = capacity
        self._grace = grace
        self._warn_after = warn_after
        self._consumers = Consumers(self.ledger, find_sampler)
        self._admission = Admission(self.ledger, self._consumers, capacity)
        turnstile = Turnstile(self.ledger, self._consumers, self._admission)
        self._writes = Writes(self.ledger, self._consumers, self._admission, turnstile)
        self._rollouts = Rollouts(self.ledger, self._consumers, self._admission)
        self._door = Door(self.ledger, self._consumers)
        self._checkpoints = Checkpoints(self.ledger, self._consumers, self._admission)
        self.monitor = Monitor(
            self.ledger, self.clock, self._consumers, self._admission, self._rollouts, turnstile
        )
        self._sessions: dict[str, Session] = {}
        refeeding = Refeeding(self.ledger, self._sessions, lambda: self._passes.review_orders())
        self._resuming = Resuming(self.ledger, self._consumers, refeeding)
        self._feeds = Feeds(
            self.ledger, self._sessions, self._consumers, self._admission, turnstile, refeeding
        )
        self._passes = Passes(self.ledger, self._sessions, self._consumers, self._feeds)
        self._outbox: list[tuple[str, wire.Message]] = []
        self._departed: list[str] = []

    def tick(self, now: float) -> None:
        self.monitor.tick(now)
        self.clock.now = now

    def set_units(self, capacities: Mapping[str, int], own: Iterable[str] = ()) -> None:
        """These units are attached now. Other blobs are lost, unless they are in `own` places."""
        self.ledger.blobs.places = frozenset([*capacities, *own]) if own else None
        self.ledger.blobs.has_units = bool(capacities)
        self._admission.capacity = self._capacity + sum(capacities.values())

    def connect(self, id: str, process: str) -> None:
        """A client has a socket: its first, or one that replaces a lost one."""
        self._feeds.meet(process)
        if session := self._sessions.get(id):
            self.clock.cancel(session.expiry)
            session.expiry = None
        else:
            self.ledger.apply(facts.Connected(id, process))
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
        """Call this right after `settle`."""
        return saving.save(self.ledger, self._consumers.saved_sampler)

    def recover(self, saved: Snapshot, later: Iterable[facts.Fact]) -> None:
        """Go on where another controller stopped. Its clients count as connected."""
        ledger, rehearsal = self.ledger, Rehearsal(self.ledger, self._consumers.sampler_for)
        loading.load(ledger, saved)
        rehearsal.begin(saved)
        for fact in later:
            if isinstance(fact, facts.SamplerFact):
                rehearsal.repeat(fact)
            else:
                ledger.apply(fact)
        ledger.facts.clear()
        self._feeds.recover()
        self._sessions |= {id: self._session(id, it) for id, it in ledger.sessions.items()}

        def session_of(it: Attendee) -> Session:
            return self._sessions.get(it.session) or self._session(it.session, it.process)

        recovery.revive(ledger, self._consumers, rehearsal, ledger.partitions.values(), session_of)
        for partition in ledger.partitions.values():
            for group in partition.groups.running.values():
                if entrant := group.entrant:
                    self._rollouts.hold(
                        self._sessions[entrant.session], partition, group.id, entrant
                    )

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
            if self._door.admits(session, message) and (reply := self._answer(session, message)):
                session.send(reply)
                if isinstance(message, wire.LOOKUPS):  # one frame may ask for many large answers
                    session.backlog += len(msgpack.encode(reply))
        except Error as error:
            assert isinstance(message, wire.Request)
            session.refuse(message.id, error)

    def _repeat_answer(self, session: Session, message: wire.ToController) -> bool:
        """If the last controller has acted on this request, only its reply is left to send."""
        if not isinstance(message, wire.Request) or message.id not in session.recalled:
            return False
        reply = session.recalled.pop(message.id)
        if isinstance(reply, wire.Begin) and isinstance(message, wire.Next):
            self._consumers.offer_again(message, reply.step)
        session.send(reply)
        return True

    def settle(self) -> Outcome:
        """Let all go on that can. A wait times out only after it has had this chance."""
        self._advance()
        while self.clock.fire_one():
            self._advance()
        ledger = self.ledger
        outcome = Outcome(
            ledger.facts, self._outbox[:], ledger.blobs.garbage, self._departed, ledger.untidy
        )
        ledger.facts, ledger.blobs.garbage, self._departed, ledger.untidy = [], [], [], []
        self._outbox.clear()
        return outcome

    def _advance(self) -> None:
        stirred = self.ledger.stirred
        while True:
            while stirred:
                name = next(iter(stirred))
                if partition := self.ledger.partitions.get(name):
                    self._consumers.advance(partition)
                    self._feeds.notice(partition)
                self.monitor.observe(name)
                del stirred[name]
            self._admission.advance()
            self._rollouts.advance()
            self._feeds.advance()
            self._passes.advance()
            if not stirred:
                self.monitor.observe_producers()
                self._checkpoints.advance()
                return

    def _answer(self, session: Session, message: wire.ToController) -> wire.Reply | None:
        """Act on a message. Returns its reply, unless it needs none or gets one in another way."""
        ledger, consumers = self.ledger, self._consumers
        match message:
            case wire.Write() | wire.Reserve():
                self._writes.request(session, message)
                self.monitor.trace_write(message.intent)
                return None
            case wire.Next():
                consumers.next(session, message)
                return None
            case wire.Enter():
                self._rollouts.enter(session, message)
                if message.consumes:
                    self.monitor.trace_rows(message.partition, message.consumes.task)
                return None
            case wire.WaitVersion():
                self._rollouts.wait_version(session, message)
                return None
            case wire.WaitFeed():
                self._feeds.wait(session, message)
                return None
            case wire.WatchOrders():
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
                ledger.apply(facts.Discarded(message.blobs))
                return None
            case wire.CaughtUp():
                session.recalled, session.behind = {}, False
                return None
            case wire.Freeze():
                self._checkpoints.freeze(session, message)
                return None
            case wire.Thaw():
                self._checkpoints.thaw(session, message.blobs)
                return None
            case wire.Restore():
                self._restore(message)
            case wire.Describe():
                partition = ledger.partitions.get(message.partition)
                return wire.Described(message.id, partition.schema if partition else Schema())
            case wire.Find():
                return lookups.find(ledger.partitions.get(message.partition), message)
            case wire.Locate():
                return self._locate(session, message)
            case wire.Report():
                return wire.Reported(message.id, self._status())
            case wire.OpenFeed():
                return self._feeds.open(session, message)
            case wire.OpenShelf():
                return self._passes.open_shelf(session, message)
            case wire.EndFeed():
                self._feeds.end(message)
            case wire.Settle():
                consumers.settle(message)
            case wire.Exit():
                self._rollouts.exit(session, message)
            case wire.DropGroup():
                ledger.apply(facts.GroupDropped(ledger.ensure(message.partition).name, message.key))
            case wire.SetVersion():
                self._rollouts.set_version(session, message)
            case wire.Join():
                return consumers.join(session, message)
            case wire.Survey():
                partition = ledger.partitions.get(message.partition)
                return wire.Standings(message.id, standings.of(partition))
            case wire.LoadAll():
                self._resuming.load_all(session, message)
            case wire.Load():
                self._resuming.load(session, message)
            case wire.Leave():
                consumers.leave(message)
            case wire.Declare():
                partition = ledger.ensure(message.partition)
                ledger.apply(lifecycle.declare(partition, message.declaration))
            case wire.Seal():
                self._seal(message)
            case wire.Clear():
                self._clear(message)
            case wire.Delete():
                self._delete(message.partition)
            case wire.Goodbye():
                lost = "was left by an exception" if message.lost else None
                self._part_with(session, lost, tidy=message.tidy)
            case wire.Ping():
                pass
            case _:
                assert_never(message)
        return wire.Done(message.id)

    def _locate(self, session: Session, request: wire.Locate) -> wire.Located:
        partition = self.ledger.partitions.get(request.partition)
        if partition is None:
            raise NotFound(f"partition {request.partition!r} was deleted, with its rows")
        fields, cells = lookups.locate(partition, request)

        def unpin() -> None:
            partition.readers -= 1
            self.ledger.blobs.unpin(cells)

        partition.readers += 1
        self.ledger.blobs.pin(cells)
        session.holds[request.id] = unpin
        return wire.Located(request.id, partition.layout(fields, cells))

    def _restore(self, request: wire.Restore) -> None:
        lineage = self.ledger.lineage
        self._checkpoints.restore(request)
        if self.ledger.lineage != lineage:
            for session in self._sessions.values():
                session.behind = True
                session.send(wire.Restored(self.ledger.lineage))

    def _status(self) -> Status:
        self._advance()
        return self.monitor.status()

    def _seal(self, request: wire.Seal) -> None:
        partition = self.ledger.ensure(request.partition)
        self.ledger.apply(lifecycle.seal(partition, request))
        if partition.error is not None:
            self._consumers.fail(partition.name, producer_failed(partition))

    def _clear(self, request: wire.Clear) -> None:
        if partition := self.ledger.partitions.get(request.partition):
            ids = None if request.ids is None else wire.unpack_ids(request.ids)
            self.ledger.apply(facts.Cleared(partition.name, ids))
            for dealer in self._consumers.dealers(partition.name):
                dealer.roster.retire_cleared()
                dealer.roster.undo_cleared()

    def _delete(self, name: str) -> None:
        if name in self.ledger.partitions:
            self._consumers.fail(name, NotFound(f"partition {name!r} was deleted"))
            self._consumers.forget(name)
            self.ledger.apply(facts.Deleted(name))

    def _part_with(self, session: Session, lost: str | None, *, tidy: bool = False) -> None:
        del self._sessions[session.id]
        self.clock.cancel(session.expiry)
        self._consumers.part_with(session, lost)
        for request in list(session.holds):
            session.let_go(request)
        self._feeds.part_with(session, lost)
        self._passes.part_with(session)
        self.ledger.apply(facts.Departed(session.id, tidy))
        self._departed.append(session.id)
