"""Runs the state machine on an event loop, with its timers, sockets, journal and blob deletion."""

import asyncio
import logging
import math
import os
import socket as sockets
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._controller.gc import BlobCollectors
from tqasync._controller.journal_writer import JournalWriter, PendingEffects
from tqasync._controller.machine import Effects, StateMachine
from tqasync._controller.monitoring.monitor import Histories, Readings
from tqasync._controller.sessions import Session
from tqasync._net.channel import Channel
from tqasync._net.frames import FrameSocket
from tqasync._net.outages import OutagePolicy
from tqasync._net.processes import has_exited, is_gone
from tqasync._net.silence import PeerWatch
from tqasync.errors import Disconnected, Error
from tqasync.status import Status

logger = logging.getLogger("tqasync.controller.core")

_NOTED_SILENCE = 6.0  # seconds: a lost packet or two is no finding
_REPORT_DELAY = 0.002  # seconds
_MOST_REPORTING = 64  # sessions, whose reports one run can handle in a moment
_DEPARTURES = (wire.Leave, wire.Goodbye)


class ControllerDriver:
    """Feeds messages and the time to the state machine, and performs the effects.

    With a journal, no effect is performed before its facts are committed.
    """

    def __init__(self, machine: StateMachine, collector: BlobCollectors) -> None:
        self._machine = machine
        self._collector = collector
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, Channel[wire.ToController]] = {}
        self._exchanges: dict[str, asyncio.Task[None]] = {}
        self._tasks = TaskSet()
        self._departure = asyncio.Event()
        self._journal_writer: JournalWriter | None = None
        self._held: list[Effects] = []  # effects that wait for the journal
        self._senders: set[str] = set()  # of the messages that caused them
        self._reports: dict[str, list[wire.ToController]] = {}  # by session, until the next run
        self._report_timer: asyncio.TimerHandle | None = None
        self._losses: dict[str, wire.ToController] = {}  # by session, behind its peers' reports
        self._failed = False
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self.on_connect: Callable[[str, Channel[wire.ToController]], None] | None = None
        """Is given a session and its channel, before each of its sockets is served."""

        self.stopped: asyncio.Future[str] = self._loop.create_future()
        """Why the controller stops. Once this is set, it answers nothing more."""

        self.stopped.add_done_callback(self._announce_stop)

    @property
    def clients(self) -> int:
        return len(self._channels)

    def knows(self, session: str) -> bool:
        return session in self._machine.ledger.sessions

    async def open_sessions(self, sessions: Collection[str], timeout: float) -> set[str]:
        """Wait up to `timeout` for these sessions to end, and return those that have not."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                while not self.stopped.done() and not self._channels.keys().isdisjoint(sessions):
                    self._departure.clear()
                    await self._departure.wait()
        return set() if self.stopped.done() else self._channels.keys() & sessions

    def collect_orphans(self, session: str) -> None:
        """Delete the orphan blobs of a client that came back after its session had ended."""
        self._collector.collect(session)

    def needs(self, blob: str) -> bool:
        """Whether a blob must stay. A freed blob must, until its release is journaled."""
        return (
            self._failed
            or self._machine.ledger.blobs.in_use(blob)
            or any(blob in effects.garbage for effects in self._held)
        )

    def set_units(self, capacities: Mapping[str, int], own: Iterable[str]) -> None:
        self._machine.set_units(capacities, own)
        self._run()

    def note_unit_silence(self, unit: str, seconds: float) -> None:
        self._run()
        self._machine.monitor.note_unit_silence(unit, seconds)

    async def status(self, histories: Histories = 0) -> Status:
        readings = Readings()
        self._run()
        for _ in self._machine.monitor.read_ahead(readings):
            await asyncio.sleep(0)
            self._run()
        if self.stopped.done():
            raise Disconnected(f"the controller has stopped: {self.stopped.result()}")
        return self._machine.monitor.status(histories, readings)

    def start_journaling(self, journal_writer: JournalWriter, restart_timeout: float) -> None:
        """Start journaling, and give earlier clients `restart_timeout` to come back."""
        self._journal_writer = journal_writer
        journal_writer.wake = partial(self._loop.call_soon_threadsafe, self._run)
        self._machine.tick(self._loop.time())
        for session, process in self._machine.ledger.sessions.items():
            self._channels[session] = Channel(wire.ToController, confirm_after_commit=True)
            self._machine.disconnect(session, None if _seems_dead(process) else restart_timeout)
        self._run()

    def fail(self, reason: str) -> None:
        """Stop without writing more to the journal, which has all that was acknowledged."""
        self._failed = True
        self._held.clear()
        if not self.stopped.done():
            self.stopped.set_result(reason)

    async def serve(
        self,
        hello: wire.Hello,
        welcome: wire.Welcome,
        socket: FrameSocket,
        watch: PeerWatch,
        grace: OutagePolicy,
    ) -> None:
        """Exchange messages with a client until this socket closes or a newer one replaces it."""
        session = hello.session
        if session not in self._channels:
            journaled = self._journal_writer is not None
            self._channels[session] = Channel(wire.ToController, confirm_after_commit=journaled)
        if earlier := self._exchanges.get(session):
            earlier.cancel()
        self._machine.connect(session, hello.process)
        self._run()
        self._commit()  # a client that was welcomed is known to the next controller too
        channel = self._channels[session]
        if self.on_connect:
            self.on_connect(session, channel)

        async def exchange() -> None:
            ledger = self._machine.ledger
            greeting = replace(
                welcome,
                lineage=ledger.lineage,
                replaced_at=ledger.replaced_at,
                is_restored=ledger.is_restored,
            )
            socket.send(msgpack.encode(greeting))
            if await channel.exchange(socket, partial(self._receive, session)):
                grace.shorten(grace.least)

        task = self._exchanges[session] = self._tasks.start(exchange())
        watch.on_change = partial(self._note_silence, session, task)
        try:
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
        finally:
            if self._exchanges.get(session) is task:
                del self._exchanges[session]
                self._machine.tick(self._loop.time())
                self._machine.disconnect(session, grace.limit(watch.silent_for))
                self._run()
                if grace.process and (lost := self._machine.sessions.get(session)):
                    self._tasks.start(self._end_on_exit(lost, grace))

    def _note_silence(self, session: str, exchange: asyncio.Task[None], seconds: float) -> None:
        if self._exchanges.get(session) is exchange:
            self._machine.tick(self._loop.time())
            self._machine.note_silence(session, seconds if seconds >= _NOTED_SILENCE else 0)

    async def _end_on_exit(self, session: Session, grace: OutagePolicy) -> None:
        """End a session's grace early if its process exits, which comes after its socket closes."""
        expiry = session.expiry
        while True:
            await asyncio.sleep(grace.least)
            if session.expiry is not expiry or not self.knows(session.id):
                return
            if has_exited(grace.process):
                self._machine.tick(self._loop.time())
                self._machine.disconnect(session.id, 0)
                self._run()

    def _receive(self, session: str, messages: list[wire.ToController]) -> None:
        """Run the state machine on a client's messages, unless all are reports of quick steps.

        Nobody waits for those, so they are put off until the next run, which serves many at once.
        Word of a lost rank is put off as long, since it voids the acks of its peers, and reports
        that they wrote before it may still be in their sockets.
        """
        if self._losses:
            self._handle_loss(session)
        if messages and isinstance(last := messages[-1], _DEPARTURES) and last.lost:
            self._losses[session] = messages.pop()
            self._loop.call_later(_REPORT_DELAY, self._handle_loss, session)
        if len(self._reports) >= _MOST_REPORTING or not all(map(wire.is_report, messages)):
            self._run(session, messages)
            return
        if not self._reports:
            self._report_timer = self._loop.call_later(_REPORT_DELAY, self._run)
        reports = self._reports.setdefault(session, [])
        reports += messages
        if len(reports) >= wire.MAX_AHEAD // 4:  # before the consumer's consent runs out
            self._run()

    def _handle_loss(self, session: str) -> None:
        if loss := self._losses.pop(session, None):
            self._run(session, [loss])

    def _handle_reports(self) -> None:
        reports, self._reports = self._reports, {}
        if self._report_timer:
            self._report_timer.cancel()
        for session, messages in reports.items():
            for message in wire.merge_acks(messages):
                self._machine.handle(session, message)
        if self._journal_writer:
            self._senders.update(reports)

    def _run(self, session: str = "", messages: Iterable[wire.ToController] = ()) -> None:
        """Run the state machine on these messages, and perform or hold its effects."""
        if self.stopped.done():
            return
        machine = self._machine
        try:
            machine.tick(self._loop.time())
            if self._reports:
                self._handle_reports()
            if (channel := self._channels.get(session)) and session in machine.sessions:
                machine.sessions[session].backlog = channel.backlog
            for message in wire.merge_acks(messages):
                machine.handle(session, message)
            effects = machine.run_until_idle()
            if self._journal_writer is None:
                self._perform(effects)
            if machine.monitor.is_behind:  # now, so that the next message need not wait for it
                machine.monitor.observe()
        except Exception as error:  # noqa: BLE001
            self._fail_on_bug(error)
            return
        if self._journal_writer:
            if not self._held:  # all messages of this iteration of the loop share a commit
                self._loop.call_soon(self._commit)
            self._held.append(effects)
            self._senders.add(session)
        if (deadline := machine.clock.deadline) < self._timer_due:
            self._set_timer(deadline)

    def _commit(self) -> None:
        """Journal the held effects in one transaction, and then perform them."""
        if self._reports and self._held:  # since the commit confirms all that has been received
            self._run()
        if not (self._journal_writer and self._held):
            return
        try:
            self._journal_writer.commit(self._held, self._pending_effects)
            for session in filter(self._channels.__contains__, self._senders):
                self._channels[session].confirm_committed()
            for effects in self._held:
                self._perform(effects)
        except Error as error:
            logger.error("the controller stops, since it cannot write its journal: %s", error)
            self.fail(f"it could not write its journal: {error}")
        except Exception as error:  # noqa: BLE001
            self._fail_on_bug(error)
        self._held, self._senders = [], set()

    def _fail_on_bug(self, error: Exception) -> None:
        """Stop after a bug: the state is in doubt, and a wrong answer is worse than none."""
        logger.error("the controller failed", exc_info=error)
        self.fail(f"it failed with {error!r}")

    def _perform(self, effects: Effects) -> None:
        by_receiver: dict[str, list[wire.Message]] = {}
        for receiver, message in effects.messages:
            by_receiver.setdefault(receiver, []).append(message)
        # A consumer that a put has woken comes before the producer that waits for its reply.
        for receiver, messages in reversed(by_receiver.items()):
            if channel := self._channels.get(receiver):
                channel.send(messages)
        if effects.garbage:
            self._collector.delete(effects.garbage)
        for departed in effects.departed:
            self._channels.pop(departed).finish()
            self._departure.set()
        for writer in effects.orphan_writers:
            self._collector.collect(writer)

    def _pending_effects(self) -> PendingEffects:
        sent: list[tuple[str, wire.Message]] = []
        for id, channel in self._channels.items():
            if session := self._machine.sessions.get(id):
                sent += ((id, reply) for reply in session.stored_replies.values())
            sent += ((id, message) for message in channel.unconfirmed(wire.ToClient))
        garbage, orphan_writers = self._collector.backlog()
        for effects in self._held:
            sent += effects.messages
            garbage += effects.garbage
            orphan_writers += effects.orphan_writers
        return PendingEffects(sent, garbage, orphan_writers)

    def _set_timer(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._timer_due = self._loop.call_at(deadline, self._on_timer), deadline

    def _on_timer(self) -> None:
        self._timer, self._timer_due = None, math.inf
        self._run()

    def _announce_stop(self, stopped: asyncio.Future[str]) -> None:
        self._departure.set()
        self._commit()
        if self._timer:
            self._timer.cancel()
        for channel in self._channels.values():
            channel.send_soon(wire.Closing(stopped.result()))
            channel.finish()

    async def aclose(self) -> None:
        if not self.stopped.done():
            self.stopped.set_result("its queue was closed")
        if self._exchanges:
            await asyncio.wait(self._exchanges.values(), timeout=1)
        await self._tasks.cancel()
        self._commit()
        if self._journal_writer and not self._failed:
            self._close_journal(self._journal_writer)

    def _close_journal(self, journal_writer: JournalWriter) -> None:
        """End all sessions and compact the journal, so that the next controller awaits nobody."""
        self._machine.end_all_sessions()
        effects = self._machine.run_until_idle()
        garbage, writers = self._collector.backlog()
        pending = PendingEffects([], garbage + effects.garbage, writers + effects.orphan_writers)
        try:
            journal_writer.compact(pending)
        except Error as error:
            logger.warning("the journal could not be compacted: %s", error)
        else:
            self._collector.leaves = "used"


def _seems_dead(process: str) -> bool:
    """Whether a client's process was on this host, and has exited.

    Such a client gets only the usual grace, which is enough if this is mistaken.
    """
    pid, _, host = wire.show_process(process).partition(" on ")
    if host != sockets.gethostname() or not pid.isdecimal():
        return False
    return is_gone(int(pid)) or int(pid) == os.getpid()
