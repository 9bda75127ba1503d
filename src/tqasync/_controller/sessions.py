"""Tracks clients' sessions and their parked requests."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tqasync import _wire as wire
from tqasync._controller.timers import Timer, TimerQueue
from tqasync.errors import Disconnected, Error, Timeout
from tqasync.status import Finding


@dataclass(eq=False)
class Session:
    """One client, across all the sockets that it uses."""

    id: str
    process: str
    clock: TimerQueue
    warn_after: float
    outbox: list[tuple[str, wire.Message]]
    slow_stage: Callable[[str], Finding | None]
    """Finds what holds a partition up, for the warning or timeout of a parked request."""

    expiry: Timer | None = None
    """Runs while the client has no socket."""

    holds: dict[int, Callable[[], None]] = field(default_factory=dict)
    """For each request that is parked or holds something, the function that releases it."""

    backlog: int = 0
    """The bytes that the client has yet to read."""

    requests_over_backlog: int = 0
    """How many requests the client has made since `backlog` passed `max_backlog`."""

    stored_replies: dict[int, wire.Reply] = field(default_factory=dict)
    """The last controller's replies, for requests that the client may send again."""

    has_stale_ids: bool = False
    """The client has yet to hear that a restored checkpoint made its row ids invalid."""

    def send(self, message: wire.Message) -> None:
        self.outbox.append((self.id, message))

    def refuse(self, request: int, error: Error) -> None:
        self.send(wire.Failed(request, wire.ErrorInfo.of(error)))

    def release_hold(self, request: int) -> None:
        """Withdraw a parked request, or give up what a request holds."""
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
        when = min(self.since + waited, self._deadline)
        self._timer = self.session.clock.at(when, self._on_timer)

    def _on_timer(self) -> None:
        now, reason = self.session.clock.now, self._explain()
        if now >= self._deadline:
            self._withdraw()
            self.fail(Timeout(f"timed out after {self._deadline - self.since:.3g} s: {reason}"))
        else:
            self.session.send(wire.Notice(f"waiting for {now - self.since:.3g} s: {reason}"))
            self._arm(2 * (now - self.since))
