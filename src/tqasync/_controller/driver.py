"""Drives the rules from an event loop: their clock, messages, journal and garbage."""

import asyncio
import logging
import os
import socket as sockets
from collections.abc import Iterable, Mapping
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from tqasync import _wire as wire
from tqasync._async.tasks import TaskSet
from tqasync._controller.gc import BlobCollectors
from tqasync._controller.journal_writer import JournalWriter, PendingEffects
from tqasync._controller.machine import Effects, StateMachine
from tqasync._controller.monitoring.monitor import Readings
from tqasync._net.channel import Channel, Socket
from tqasync.errors import Disconnected, Error
from tqasync.status import Status

logger = logging.getLogger("tqasync.controller.core")


class ControllerDriver:
    def __init__(self, rules: StateMachine, collector: BlobCollectors) -> None:
        self._rules = rules
        self._collector = collector
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, Channel[wire.ToController]] = {}
        self._carriers: dict[str, asyncio.Task[None]] = {}
        self._tasks = TaskSet()
        self._journal_writer: JournalWriter | None = None
        self._held: list[Effects] = []  # turns that wait for the journal
        self._senders: set[str] = set()  # of the messages that caused them
        self._failed = False
        self._alarm: asyncio.TimerHandle | None = None
        self.stopped: asyncio.Future[str] = self._loop.create_future()
        """Why the controller stops. Once this is set, it answers nothing more."""

        self.stopped.add_done_callback(self._tell_everyone)

    @property
    def clients(self) -> int:
        return len(self._channels)

    def knows(self, session: str) -> bool:
        return session in self._rules.ledger.sessions

    def tidy_after(self, session: str) -> None:
        """A client has come back too late, and may have stored blobs while it was away."""
        self._collector.collect(session)

    def needs(self, blob: str) -> bool:
        """A blob that the rules have freed is needed until the journal has heard of that."""
        return (
            self._failed
            or self._rules.ledger.blobs.in_use(blob)
            or any(blob in outcome.garbage for outcome in self._held)
        )

    def set_units(self, capacities: Mapping[str, int], own: Iterable[str]) -> None:
        self._rules.set_units(capacities, own)
        self._run()

    async def status(self, histories: int = 0) -> Status:
        readings = Readings()
        self._run()
        for _ in self._rules.monitor.read_ahead(readings):
            await asyncio.sleep(0)
            self._run()
        if self.stopped.done():
            raise Disconnected(f"the controller has stopped: {self.stopped.result()}")
        return self._rules.monitor.status(histories, readings)

    def record_with(self, journal_writer: JournalWriter, restart_timeout: float) -> None:
        """From now on a turn takes effect once it is journaled. Earlier clients may come back."""
        self._journal_writer = journal_writer
        journal_writer.wake = partial(self._loop.call_soon_threadsafe, self._run)
        self._rules.tick(self._loop.time())
        for session, process in self._rules.ledger.sessions.items():
            self._channels[session] = Channel(wire.ToController, confirm_after_commit=True)
            self._rules.disconnect(session, None if _seems_dead(process) else restart_timeout)
        self._run()

    def fail(self, reason: str) -> None:
        """Stop without another word to the journal, which has all that was acknowledged."""
        self._failed = True
        self._held.clear()
        if not self.stopped.done():
            self.stopped.set_result(reason)

    async def serve(self, hello: wire.Hello, welcome: wire.Welcome, socket: Socket) -> None:
        """Carry a client's messages until this socket closes or a newer one replaces it."""
        session = hello.session
        if session not in self._channels:
            self._channels[session] = Channel(
                wire.ToController, confirm_after_commit=bool(self._journal_writer)
            )
        if earlier := self._carriers.get(session):
            earlier.cancel()
        self._rules.connect(session, hello.process)
        self._run()
        self._commit()  # a client that was welcomed is known to the next controller too
        channel = self._channels[session]

        async def exchange() -> None:
            greeting = replace(welcome, lineage=self._rules.ledger.lineage)
            await socket.send_bytes(msgpack.encode(greeting))
            await channel.exchange(socket, lambda batch: self._run(session, batch))

        carrier = self._carriers[session] = self._tasks.start(exchange())
        try:
            await asyncio.wait([carrier])
            if not carrier.cancelled():
                carrier.result()
        finally:
            if self._carriers.get(session) is carrier:
                del self._carriers[session]
                self._rules.tick(self._loop.time())
                self._rules.disconnect(session)
                self._run()

    def _run(self, session: str = "", messages: Iterable[wire.ToController] = ()) -> None:
        if self.stopped.done():
            return
        rules = self._rules
        try:
            rules.tick(self._loop.time())
            if sender := self._channels.get(session):
                rules.set_backlog(session, sender.backlog)
            for message in messages:
                rules.handle(session, message)
            outcome = rules.settle()
            if self._journal_writer is None:
                self._release(outcome)
        except Exception as error:  # noqa: BLE001
            self._give_up(error)
            return
        if self._journal_writer:
            if not self._held:  # all who are heard in this turn of the loop share a commit
                self._loop.call_soon(self._commit)
            self._held.append(outcome)
            self._senders.add(session)
        self._set_alarm()

    def _commit(self) -> None:
        if not (self._journal_writer and self._held):
            return
        try:
            self._journal_writer.commit(self._held, self._unfinished)
            for session in filter(self._channels.__contains__, self._senders):
                self._channels[session].confirm_committed()
            for outcome in self._held:
                self._release(outcome)
        except Error as error:
            logger.error("the controller stops, since it cannot write its journal: %s", error)
            self.fail(f"it could not write its journal: {error}")
        except Exception as error:  # noqa: BLE001
            self._give_up(error)
        self._held, self._senders = [], set()

    def _give_up(self, error: Exception) -> None:
        """The rules' state is now in doubt, and a wrong answer is worse than none."""
        logger.error("the controller failed", exc_info=error)
        self.fail(f"it failed with {error!r}")

    def _release(self, outcome: Effects) -> None:
        by_receiver: dict[str, list[wire.Message]] = {}
        for receiver, message in outcome.messages:
            by_receiver.setdefault(receiver, []).append(message)
        # A consumer that a put has woken comes before the producer that waits for its reply.
        for receiver, messages in reversed(by_receiver.items()):
            if channel := self._channels.get(receiver):
                channel.send(messages)
        if outcome.garbage:
            self._collector.delete(outcome.garbage)
        for departed in outcome.departed:
            self._channels.pop(departed).finish()
        for writer in outcome.untidy:
            self._collector.collect(writer)

    def _unfinished(self) -> PendingEffects:
        said = [
            (session, message)
            for session, channel in self._channels.items()
            for message in (*self._rules.recalled(session), *channel.unconfirmed(wire.ToClient))
        ]
        garbage, untidy = self._collector.backlog()
        for outcome in self._held:
            said += outcome.messages
            garbage += outcome.garbage
            untidy += outcome.untidy
        return PendingEffects(said, garbage, untidy)

    def _set_alarm(self) -> None:
        deadline = self._rules.clock.deadline
        if deadline is not None and (self._alarm is None or deadline < self._alarm.when()):
            if self._alarm:
                self._alarm.cancel()
            self._alarm = self._loop.call_at(deadline, self._ring)

    def _ring(self) -> None:
        self._alarm = None
        self._run()

    def _tell_everyone(self, stopped: asyncio.Future[str]) -> None:
        self._commit()
        if self._alarm:
            self._alarm.cancel()
        for channel in self._channels.values():
            channel.send_soon(wire.Closing(stopped.result()))
            channel.finish()

    async def aclose(self) -> None:
        if not self.stopped.done():
            self.stopped.set_result("its queue was closed")
        if self._carriers:
            await asyncio.wait(self._carriers.values(), timeout=1)
        await self._tasks.cancel()
        self._commit()
        if self._journal_writer and not self._failed:
            self._leave_in_order(self._journal_writer)

    def _leave_in_order(self, journal_writer: JournalWriter) -> None:
        """Every client has been told, so the next controller waits for none."""
        self._rules.dismiss_everyone()
        outcome = self._rules.settle()
        garbage, untidy = self._collector.backlog()
        try:
            journal_writer.compact(
                PendingEffects([], garbage + outcome.garbage, untidy + outcome.untidy)
            )
        except Error as error:
            logger.warning("the journal could not be compacted: %s", error)
        else:
            self._collector.leaves = "used"


def _seems_dead(process: str) -> bool:
    """Such a client gets only the usual grace, which is enough if this is mistaken."""
    pid, _, host = wire.show_process(process).partition(" on ")
    if host != sockets.gethostname() or not pid.isdecimal():
        return False
    try:
        os.kill(int(pid), 0)
    except PermissionError:
        return False
    except (ProcessLookupError, OverflowError):
        return True
    return int(pid) == os.getpid()
