"""Answers `status`: at once, or, where the partitions are many, between other requests."""

from itertools import takewhile

from msgspec import msgpack

from tqasync import _wire as wire
from tqasync._controller.incremental import IncrementalRunner
from tqasync._controller.monitoring.monitor import Monitor, Readings
from tqasync._controller.sessions import ParkedRequest, Session, TimerQueue
from tqasync._controller.state.incremental_work import Chore, IncrementalWork
from tqasync._limits import Limits
from tqasync.errors import Error


class StatusHandler:
    def __init__(self, monitor: Monitor, clock: TimerQueue, limits: Limits) -> None:
        self._monitor = monitor
        self._limits = limits
        self._chores = IncrementalWork()  # not the ledger's, whose end others wait for
        self.advance = IncrementalRunner(self._chores, clock).advance

    def answer(self, session: Session, request: wire.GetStatus) -> wire.StatusReply | None:
        if not self._monitor.takes_turns:
            return wire.StatusReply(request.id, self._monitor.status())
        if len(session.holds) >= self._limits.max_requests:
            raise self._limits.too_many_requests()
        wait = ParkedRequest(
            session, request.id, None, lambda: "the status of every partition", lambda: None
        )
        self._chores.add(self._survey(wait))
        return None

    def _survey(self, wait: ParkedRequest) -> Chore:
        session, readings = wait.session, Readings()
        yield from takewhile(lambda _: wait.is_open, self._monitor.read_ahead(readings))
        if not wait.is_open:
            return
        try:
            if session.backlog > self._limits.max_backlog:
                raise self._limits.too_much_unread(session.backlog)
            reply = wire.StatusReply(wait.request, self._monitor.status(readings=readings))
        except Error as error:
            wait.fail(error)
        else:
            wait.answer(reply)
            session.backlog += len(msgpack.encode(reply))
