"""Runs queued long work, one slice in each iteration of the event loop."""

import math
from dataclasses import dataclass, field

from tqasync import _wire as wire
from tqasync._controller.sessions import Session, WaitQueue
from tqasync._controller.state.incremental_work import IncrementalWork
from tqasync._controller.timers import Timer, TimerQueue

CLEARING = "the controller is still letting go of rows that were cleared"


@dataclass
class IncrementalRunner:
    """Schedules the slices of an `IncrementalWork`, and answers requests that await its end."""

    _work: IncrementalWork
    _clock: TimerQueue
    _timer: Timer | None = None
    _parked: WaitQueue[None] = field(default_factory=WaitQueue)

    def wait(self, session: Session, request: wire.Reclaim) -> None:
        self._parked.park(None, session, request, lambda: wire.Done(request.id), lambda: CLEARING)

    def advance(self) -> None:
        if not self._work:
            if self._parked:
                self._parked.advance()
        elif self._timer is None or self._timer.action is None:
            next_iteration = math.nextafter(self._clock.now, math.inf)
            self._timer = self._clock.at(next_iteration, self._work.run_slice)
