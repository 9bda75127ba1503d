"""Tracks clients' sessions and their parked requests."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from tqasync import _wire as wire
from tqasync._controller.timers import Timer, TimerQueue
from tqasync._formatting import show_duration
from tqasync.errors import Disconnected, Error, Timeout
from tqasync.status import Finding

Key = TypeVar("Key")
Action: TypeAlias = Callable[[], None]
Attempt: TypeAlias = Callable[[], wire.Reply | bool | None]
"""Tries a request, and may raise an `Error`.

It returns the reply, or True if it has dealt with the request itself, or a false value while the
request must wait.
"""

_WITHDRAWN = "the call was withdrawn, or its queue was closed"


class Departure(NamedTuple):
    """How and when a client, or one of its consumers, went away."""

    process: str
    time: float
    lost: str | None
    silent: bool  # whether its host was
    finished: bool  # whether it had been told of the end

    def describe(self, now: float) -> str:
        how = "was lost with its silent host" if self.silent else self.lost or "left"
        ago = show_duration(now - self.time)
        return f"process {wire.show_process(self.process)}, {how} {ago} ago"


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

    describe_feeds: Callable[[str], str]
    """Says, for the same purpose, what a partition's feeds wait for. Empty if it has none."""

    expiry: Timer | None = None
    """Runs while the client has no socket."""

    disconnected_since: float = 0.0  # when `expiry` was started
    on_reconnect: list[Action] = field(default_factory=list)

    silent_since: float | None = None
    """When the client's host stopped answering packets. A paused process leaves this None."""

    holds: dict[int, Action] = field(default_factory=dict)
    """For each request that is parked or holds something, the function that releases it."""

    backlog: int = 0
    """The bytes that the client has yet to read."""

    requests_over_backlog: int = 0
    """How many requests the client has made since `backlog` passed `max_backlog`."""

    stored_replies: dict[int, wire.Reply] = field(default_factory=dict)
    """The last controller's replies, for requests that the client may send again."""

    fragments: bytearray = field(default_factory=bytearray)
    """What has arrived of a large request."""

    @property
    def host(self) -> str:
        return wire.show_process(self.process).rpartition(" on ")[2]

    def with_hidden_cause(self, partition: str, explain: Callable[[], str]) -> str:
        """Explain a producer's wait, and add a stall or a silent host, which no count shows."""
        reason, cause = explain(), self.slow_stage(partition)
        is_hidden = cause and cause.kind in ("silent_host", "stalled_task")
        return f"{reason}; {cause}" if is_hidden else reason

    def departure(self, lost: str | None, *, finished: bool = False) -> Departure:
        """The record of this client, or of one of its consumers, going away now."""
        is_silent = bool(lost) and self.silent_since is not None
        return Departure(self.process, self.clock.now, lost, is_silent, finished)

    def send(self, message: wire.Message) -> None:
        self.outbox.append((self.id, message))

    def refuse(self, request: int, error: Error) -> None:
        self.send(wire.Failed(request, wire.ErrorInfo.of(error)))

    def restore_message(self, message: wire.Message) -> None:
        """Take over a message of the last controller, which the client may not have received.

        A reply is kept until the client asks again. Any other message is sent at once.
        """
        if isinstance(message, wire.Reply):
            self.stored_replies[message.id] = message
        else:
            self.send(message)

    def catch_up(self, message: wire.CaughtUp) -> None:
        """Note that the client has sent again all that it will."""
        self.stored_replies = {}

    def release_hold(self, request: int) -> None:
        """Withdraw a parked request, or give up what a request holds."""
        if undo := self.holds.pop(request, None):
            undo()


class Sessions(dict[str, Session]):
    """The sessions that have not ended, by id."""

    def __init__(self) -> None:
        self.departed: list[str] = []
        """The sessions that have ended since the state machine last returned its effects."""

    def remove(self, session: Session) -> None:
        del self[session.id]
        session.clock.cancel(session.expiry)
        self.departed.append(session.id)

    def is_connected(self, id: str) -> bool:
        return id in self and self[id].expiry is None


class ParkedRequest:
    """A request that has no answer yet. It warns, and times out, with what it is waiting for."""

    _timer: Timer | None = None

    retry: Callable[[], object]
    """Tries the request now, before any that wait ahead of it. Its `WaitQueue` sets this."""

    def __init__(
        self,
        session: Session,
        request: int,
        timeout: float | None,
        explain: Callable[[], str] | None,
        withdraw: Action,
        cancelled: Action | None = None,
        withdrawn: str = _WITHDRAWN,
        like: "LikeWaits | None" = None,
    ) -> None:
        """Park a request. Without `explain`, it neither warns nor times out.

        `cancelled` follows `withdraw` if the caller has gone, and not after a timeout.
        `withdrawn` is the message that the request then fails with. `like` shares its warnings.
        """
        self.session = session
        self.request = request
        self.since = session.clock.now
        self._deadline = float("inf") if timeout is None else self.since + timeout
        self._explain = explain
        self._withdraw = withdraw
        self._cancelled = cancelled
        self._withdrawn = withdrawn
        self._like = like
        if explain:
            self._arm(session.warn_after)
        session.holds[request] = self._cancel

    @property
    def remaining(self) -> float | None:
        left = max(self._deadline - self.session.clock.now, 0)
        return None if left == float("inf") else left

    @property
    def is_open(self) -> bool:
        return self.session.holds.get(self.request) == self._cancel

    @property
    def is_overdue(self) -> bool:
        """Whether it has waited for long enough to warn."""
        return self.session.clock.now >= self.since + self.session.warn_after

    def end(self) -> None:
        """Stop waiting. The caller answers the request."""
        self.session.clock.cancel(self._timer)
        if self.is_open:  # or else its id now holds what it waited for, such as a reservation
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
        self.fail(Disconnected(self._withdrawn))

    def _arm(self, waited: float) -> None:
        when = min(self.since + waited, self._deadline)
        self._timer = self.session.clock.at(when, self._on_timer)

    def _on_timer(self) -> None:
        assert self._explain is not None
        now, like = self.session.clock.now, self._like
        if now >= self._deadline:
            reason = self._explain()
            self._withdraw()
            self.fail(Timeout(f"timed out after {self._deadline - self.since:.3g} s: {reason}"))
            return
        if like is None or like.take_warning(self):
            text = f"waiting for {now - self.since:.3g} s: {self._explain()}"
            if like and (calls := like.count(self.session.process)) > 1:
                text += f"; {calls:,} calls of this process wait for the same"
            self.session.send(wire.Notice(text))
        self._arm(2 * (now - self.since))


class LikeWaits:
    """Parked requests that wait for the same thing. In each process, one warns for all."""

    def __init__(self, requests: Callable[[], Iterable[ParkedRequest]]) -> None:
        self._requests = requests
        self._warnings: dict[str, tuple[ParkedRequest, float]] = {}  # each process's latest

    def count(self, process: str) -> int:
        return sum(parked.session.process == process for parked in self._requests())

    def take_warning(self, parked: ParkedRequest) -> bool:
        """Whether a request that is due to warn should do so. If so, it counts as having warned."""
        session, now = parked.session, parked.session.clock.now
        warner, when = self._warnings.get(session.process, (parked, now))
        is_covered = parked.since < when and now - when < session.warn_after
        if warner is not parked and (warner.is_open or is_covered):
            return False
        self._warnings = {
            process: (other, when)
            for process, (other, when) in self._warnings.items()
            if other.is_open or now - when < session.warn_after
        }
        self._warnings[session.process] = parked, now
        return True


class _Waiter(NamedTuple):
    parked: ParkedRequest
    give_up: Action | None
    ended: Action | None


class WaitQueue(dict[Key, OrderedDict[Attempt, _Waiter]]):
    """Parked requests, by what they wait for. No key is present without a request.

    Requests with one key wait for the same thing, so they are tried in order until one must wait.
    A request leaves when it is answered, fails, times out, or is withdrawn by its client.
    """

    def __init__(
        self, *, withdrawn: str = _WITHDRAWN, on_leave: Callable[[Key], None] | None = None
    ) -> None:
        super().__init__()
        self._withdrawn = withdrawn
        self._on_leave = on_leave
        self._like: dict[Key, LikeWaits] = {}

    def park(
        self,
        key: Key,
        session: Session,
        request: wire.RpcRequest,
        attempt: Attempt,
        explain: Callable[[], str] | None = None,
        *,
        give_up: Action | None = None,
        cancelled: Action | None = None,
        ended: Action | None = None,
    ) -> ParkedRequest:
        """Park a request behind the others with its key. See `ParkedRequest` too.

        `give_up` is called if the request leaves in any other way than by a successful attempt,
        and `ended` however it leaves.
        """
        withdraw = partial(self._remove, key, attempt)
        if key not in self:
            waiters = self[key] = OrderedDict()
            self._like[key] = LikeWaits(lambda: (waiter.parked for waiter in waiters.values()))
        parked = ParkedRequest(
            session, request.id, request.timeout, explain, withdraw, cancelled, self._withdrawn,
            self._like[key],
        )  # fmt: skip
        self[key][attempt] = _Waiter(parked, give_up, ended)
        parked.retry = partial(self._try, key, attempt)
        return parked

    def is_overdue(self, key: Key) -> bool:
        """Whether some request with this key has waited for long enough to warn."""
        return key in self and next(iter(self[key].values())).parked.is_overdue

    def advance(self) -> None:
        """Answer every request that can be answered."""
        for key in list(self):
            self.serve(key)

    def serve(self, key: Key) -> None:
        """Try the requests with this key in order, until one must wait."""
        while (waiters := self.get(key)) and self._try(key, next(iter(waiters))):
            pass

    def _try(self, key: Key, attempt: Attempt) -> bool:
        """Try one request, and return whether it has left."""
        parked = self[key][attempt].parked
        try:
            if not (reply := attempt()):
                return False
        except Error as error:
            self._remove(key, attempt)
            parked.fail(error)
        else:
            self._remove(key, attempt, succeeded=True)
            parked.end()
            if reply is not True:
                parked.session.send(reply)
        return True

    def fail(self, key: Key, error: Error) -> None:
        """Refuse every request with this key."""
        for attempt, (parked, _, _) in list(self[key].items()):
            self._remove(key, attempt)
            parked.fail(error)

    def _remove(self, key: Key, attempt: Attempt, *, succeeded: bool = False) -> None:
        _, give_up, ended = self[key].pop(attempt)
        if not self[key]:
            del self[key], self._like[key]
        if self._on_leave:
            self._on_leave(key)
        if give_up and not succeeded:
            give_up()
        if ended:
            ended()
