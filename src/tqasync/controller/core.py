"""Drives the rules from an event loop: their clock, their messages and their garbage."""

import asyncio
import logging
from collections.abc import Iterable, Mapping

from tqasync import wire
from tqasync.background import Tasks
from tqasync.channel import Channel, Socket
from tqasync.controller.rules import Controller
from tqasync.controller.sweeper import Sweepers
from tqasync.errors import Disconnected
from tqasync.status import Status

logger = logging.getLogger(__name__)


class Core:
    def __init__(self, rules: Controller, sweeper: Sweepers) -> None:
        self._rules = rules
        self._sweeper = sweeper
        self._loop = asyncio.get_running_loop()
        self._channels: dict[str, Channel[wire.ToController]] = {}
        self._carriers: dict[str, asyncio.Task[None]] = {}
        self._tasks = Tasks()
        self._alarm: asyncio.TimerHandle | None = None
        self.stopped: asyncio.Future[str] = self._loop.create_future()
        """Why the controller stops. Once this is set, it answers nothing more."""

        self.stopped.add_done_callback(self._tell_everyone)

    @property
    def clients(self) -> int:
        return len(self._channels)

    def knows(self, session: str) -> bool:
        return session in self._channels

    def set_units(self, capacities: Mapping[str, int]) -> None:
        self._rules.set_units(capacities)
        self._run()

    def status(self, histories: int = 0) -> Status:
        self._run()
        if self.stopped.done():
            raise Disconnected(f"the controller has stopped: {self.stopped.result()}")
        return self._rules.monitor.status(histories)

    async def serve(self, hello: wire.Hello, socket: Socket) -> None:
        """Carry a client's messages until this socket closes or a newer one replaces it."""
        session = hello.session
        if session not in self._channels:
            self._channels[session] = Channel(wire.ToController)
        if earlier := self._carriers.get(session):
            earlier.cancel()
        self._rules.connect(session, hello.process)
        carry = self._channels[session].carry(socket, lambda batch: self._run(session, batch))
        carrier = self._carriers[session] = self._tasks.start(carry)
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
            for receiver, reply in outcome.messages:
                if channel := self._channels.get(receiver):
                    channel.send(reply)
        except Exception as error:
            # The rules' state is now in doubt, and a wrong answer is worse than none.
            logger.exception("the controller failed")
            self.stopped.set_result(f"it failed with {error!r}")
            return
        if outcome.garbage:
            self._sweeper.delete(outcome.garbage)
        for departed in outcome.departed:
            self._channels.pop(departed).finish()
        for writer in outcome.untidy:
            self._sweeper.collect(writer)
        self._set_alarm()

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
        if self._alarm:
            self._alarm.cancel()
        for channel in self._channels.values():
            channel.send(wire.Closing(stopped.result()))
            channel.finish()

    async def aclose(self) -> None:
        if not self.stopped.done():
            self.stopped.set_result("its queue was closed")
        if self._carriers:
            await asyncio.wait(self._carriers.values(), timeout=1)
        await self._tasks.cancel()
