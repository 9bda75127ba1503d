"""Keeps the state machine's time and its timers, without reading a clock."""

import heapq
import math
from collections.abc import Callable

from msgspec import Struct


class Timer(Struct, order=True):
    """An action and its time. The action is None once it has run, or was cancelled."""

    when: float
    number: int  # of its `at` call, so that no two timers tie
    action: Callable[[], None] | None


class TimerQueue:
    """The time of the state machine's last `tick`, and a heap of actions that are due later."""

    def __init__(self) -> None:
        self.now = 0.0
        self._timers: list[Timer] = []
        self._soon: dict[Callable[[], None], Timer] = {}
        self._cancelled = self._started = 0

    @property
    def deadline(self) -> float:
        """The time of the earliest timer, which may be a cancelled one. Infinite without any."""
        return self._timers[0].when if self._timers else math.inf

    def at(self, when: float, action: Callable[[], None]) -> Timer:
        if 2 * self._cancelled > len(self._timers):
            self._timers = sorted([timer for timer in self._timers if timer.action])
            self._cancelled = 0
        self._started += 1
        timer = Timer(when, self._started, action)
        heapq.heappush(self._timers, timer)
        return timer

    def soon(self, action: Callable[[], None]) -> None:
        """Run an action once at the next later `tick`, however often this is called until then."""
        if action not in self._soon or self._soon[action].action is None:
            self._soon[action] = self.at(math.nextafter(self.now, math.inf), action)

    def cancel(self, timer: Timer | None) -> None:
        if timer and timer.action:
            timer.action = None
            self._cancelled += 1

    def fire_one(self) -> bool:
        """Run the earliest action that is due, and say whether there was one."""
        timers = self._timers
        while timers and (timers[0].when <= self.now or not timers[0].action):
            timer = heapq.heappop(timers)
            action, timer.action = timer.action, None
            if action:
                action()
                return True
            self._cancelled -= 1
        return False
