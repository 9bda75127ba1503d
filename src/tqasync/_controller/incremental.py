"""Runs queued long work, one slice in each iteration of the event loop."""

import math

from tqasync import _wire as wire
from tqasync._controller.sessions import ParkedRequest, Session
from tqasync._controller.state.incremental_work import IncrementalWork
from tqasync._controller.timers import Timer, TimerQueue


class IncrementalRunner:
    """Schedules the slices of an `IncrementalWork`, and answers requests that await its end."""

    def __init__(self, pending_work: IncrementalWork, clock: TimerQueue) -> None:
        self._work = pending_work
        self._clock = clock
        self._timer: Timer | None = None
        self._parked: dict[tuple[str, int], ParkedRequest] = {}

    def wait(self, session: Session, request: wire.Reclaim) -> None:
        key = session.id, request.id

        def explain() -> str:
            return "the controller is still letting go of rows that were cleared"

        def withdraw() -> None:
            del self._parked[key]

        self._parked[key] = ParkedRequest(session, request.id, request.timeout, explain, withdraw)

    def advance(self) -> None:
        if not self._work:
            while self._parked:
                _, parked = self._parked.popitem()
                parked.answer(wire.Done(parked.request))
        elif self._timer is None or self._timer.action is None:
            next_iteration = math.nextafter(self._clock.now, math.inf)
            self._timer = self._clock.at(next_iteration, self._work.run_slice)
