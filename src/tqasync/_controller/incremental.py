"""Does one slice of some chores in each turn, and tells those who wait for their end."""

import math

from tqasync import _wire as wire
from tqasync._controller.sessions import ParkedRequest, Session, Timer, TimerQueue
from tqasync._controller.state.incremental_work import IncrementalWork


class IncrementalRunner:
    def __init__(self, chores: IncrementalWork, clock: TimerQueue) -> None:
        self._chores = chores
        self._clock = clock
        self._timer: Timer | None = None
        self._waits: dict[tuple[str, int], ParkedRequest] = {}

    def wait(self, session: Session, request: wire.Reclaim) -> None:
        key = session.id, request.id

        def explain() -> str:
            return "the controller is still letting go of rows that were cleared"

        def withdraw() -> None:
            del self._waits[key]

        self._waits[key] = ParkedRequest(session, request.id, request.timeout, explain, withdraw)

    def advance(self) -> None:
        if not self._chores:
            while self._waits:
                _, wait = self._waits.popitem()
                wait.answer(wire.Done(wait.request))
        elif self._timer is None or self._timer.action is None:
            next_turn = math.nextafter(self._clock.now, math.inf)
            self._timer = self._clock.at(next_turn, self._chores.go_on)
