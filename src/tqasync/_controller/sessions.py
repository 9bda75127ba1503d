"""Connected clients, and their calls that wait."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from tqasync import _wire as wire
from tqasync.errors import Disconnected, Error, Timeout
from tqasync.status import Finding


@dataclass(slots=True, order=True)
class Timer:
    when: float
    action: Callable[[], None] | None = field(compare=False)


class TimerQueue:
    """The time that the rules were last told, and what is to happen later."""

    def __init__(self) -> None:
        self.now = 0.0
        self._timers: list[Timer] = []
        self._cancelled = 0

    @property
    def deadline(self) -> float | None:
        return self._timers[0].when if self._timers else None

    def at(self, when: float, action: Callable[[], None]) -> Timer:
        timer = Timer(when, action)
        heapq.heappush(self._timers, timer)
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer is None or timer.action is None:
            return
        timer.action = None
        self._cancelled += 1
        if 2 * self._cancelled > len(self._timers):
            self._timers = sorted(timer for timer in self._timers if timer.action)
            self._cancelled = 0

    def fire_one(self) -> bool:
        """Run the earliest action that is due, and say whether there was one."""
        while self._timers and self._timers[0].when <= self.now:
            timer = heapq.heappop(self._timers)
            action, timer.action = timer.action, None
            if action:
                action()
                return True
            self._cancelled -= 1
        return False


@dataclass(eq=False)
class Session:
    """One client, across any sockets that it uses in turn."""

    id: str
    process: str
    clock: TimerQueue
    warn_after: float
    outbox: list[tuple[str, wire.Message]]
    slow_stage: Callable[[str], Finding | None]
    """Tells what holds a partition up, for the message of a wait."""

    expiry: Timer | None = None
    """Runs while the client has no socket."""

    holds: dict[int, Callable[[], None]] = field(default_factory=dict)
    """For each request that waits or holds something, how to let go of it."""

    backlog: int = 0
    """The bytes that it has yet to read."""

    unheard: int = 0
    """How many requests it has made since that passed `max_backlog`."""

    recalled: dict[int, wire.Reply] = field(default_factory=dict)
    """The last controller's replies, for requests that the client may send again."""

    behind: bool = False
    """The client has yet to hear that its metas name no rows."""

    def send(self, message: wire.Message) -> None:
        self.outbox.append((self.id, message))

    def refuse(self, request: int, error: Error) -> None:
        self.send(wire.Failed(request, wire.ErrorInfo.of(error)))

    def let_go(self, request: int) -> None:
        if undo := self.holds.pop(request, None):
            undo()


class ParkedRequest:
    """A request that has no answer yet. It warns, and times out, with what it is waiting for."""

    __slots__ = (
        "_cancelled", "_deadline", "_explain", "_timer", "_withdraw", "request", "session", "since",
    )  # fmt: skip

    def __init__(
        self,
        session: Session,
        request: int,
        timeout: float | None,
        explain: Callable[[], str],
        withdraw: Callable[[], None],
        cancelled: Callable[[], None] | None = None,
    ) -> None:
        """`cancelled` follows `withdraw` if the caller has gone, and not after a timeout."""
        self.session = session
        self.request = request
        self.since = session.clock.now
        self._deadline = float("inf") if timeout is None else self.since + timeout
        self._explain = explain
        self._withdraw = withdraw
        self._cancelled = cancelled
        self._arm(session.warn_after)
        session.holds[request] = self._cancel

    @property
    def remaining(self) -> float | None:
        left = max(self._deadline - self.session.clock.now, 0)
        return None if left == float("inf") else left

    @property
    def is_open(self) -> bool:
        return self.session.holds.get(self.request) == self._cancel

    def end(self) -> None:
        """Stop waiting. The caller answers the request."""
        self.session.clock.cancel(self._timer)
        if self.is_open:  # and its id does not hold the room that it was waiting for
            del self.session.holds[self.request]

    def answer(self, reply: wire.Reply) -> None:
        self.end()
        self.session.send(reply)

    def fail(self, error: Error) -> None:
        self.end()
        self.session.refuse(self.request, error)

    def _cancel(self) -> None:
        self._withdraw()
        if self._cancelled:
            self._cancelled()
        self.fail(Disconnected("the call was withdrawn, or its queue was closed"))

    def _arm(self, waited: float) -> None:
        self._timer = self.session.clock.at(min(self.since + waited, self._deadline), self._ring)

    def _ring(self) -> None:
        now, reason = self.session.clock.now, self._explain()
        if now >= self._deadline:
            self._withdraw()
            self.fail(Timeout(f"timed out after {self._deadline - self.since:.3g} s: {reason}"))
        else:
            self.session.send(wire.Notice(f"waiting for {now - self.since:.3g} s: {reason}"))
            self._arm(2 * (now - self.since))
