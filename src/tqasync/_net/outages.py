"""Decides how long a process waits for a peer that it cannot reach, and retries for that long.

A reset looks the same whether the network or the peer has failed. So by default both ends wait
until the peer has been out of reach for `OUTAGE_SECONDS`, unless it is known to be gone.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self, TypeVar

from tqasync._async.tasks import exponential_backoff
from tqasync._net.address import Address
from tqasync._net.processes import has_exited
from tqasync._wire import ProcessId, Welcome
from tqasync.errors import Disconnected

T = TypeVar("T")

OUTAGE_SECONDS = 30.0
SHORT_SECONDS = 3.0
"""The default wait for a peer that is known to be gone, and after a long silence."""

_MAX_KNOWN_CONTROLLERS = 256


class Unreachable(Disconnected):
    """A connection failed in a way that a retry may cure."""

    silent_for = 0.0
    """How long the peer's host had been silent by then."""

    def after(self, silent_for: float) -> Self:
        self.silent_for = silent_for
        return self


@dataclass
class OutagePolicy:
    """How long to wait for one peer after its connection has failed."""

    seconds: float
    """The longest outage to wait for. Silence before the connection failed is part of it."""

    least: float
    """The wait after any failure, even for a peer that is known to be gone."""

    process: ProcessId | None = None
    restarts: bool = False
    """Whether the peer is a controller with a journal, which may be started again."""

    @classmethod
    def fixed(cls, seconds: float, *, restarts: bool = False) -> Self:
        """Wait this long after every failure."""
        return cls(seconds, seconds, restarts=restarts)

    def shorten(self, seconds: float) -> None:
        """Wait at most this long from now on, as for a peer that has said that it stops."""
        self.seconds, self.least = min(self.seconds, seconds), min(self.least, seconds)

    def limit(self, silent_for: float) -> float:
        """The seconds to wait after a failure that followed this much silence."""
        if has_exited(self.process):
            return self.least
        return max(self.seconds - silent_for, self.least)

    async def run(self, attempt: Callable[[float | None], Awaitable[T]], extra: float = 0.0) -> T:
        """Await `attempt(None)`, and `retry` it if it raises `Unreachable`."""
        try:
            return await attempt(None)
        except Unreachable as error:
            silent_for = error.silent_for
        return await self.retry(attempt, silent_for, extra=extra)

    async def retry(
        self,
        attempt: Callable[[float], Awaitable[T]],
        silent_for: float,
        warn: Callable[[float], object] | None = None,
        extra: float = 0.0,
    ) -> T:
        """After a failure, repeat `attempt` while it raises `Unreachable`, up to the limit.

        `attempt` is given the seconds that it may take to connect. `warn` is given the limit, once
        the first attempt has failed. `extra` lengthens the limit.
        """
        start, delays = time.monotonic(), exponential_backoff()

        def left() -> float:
            return start + self.limit(silent_for) + extra - time.monotonic()

        while True:
            try:
                return await attempt(max(left(), 1))
            except Unreachable:
                if (seconds := left()) <= 0:
                    raise
            if warn:
                warn(self.limit(silent_for))
                warn = None
            await asyncio.sleep(min(next(delays), seconds))


def suggested_policy(welcome: Welcome) -> OutagePolicy:
    """The policy of a client or unit that leaves `reconnect_timeout` to its controller."""
    if welcome.restart_timeout is None:
        return OutagePolicy(welcome.outage_timeout, SHORT_SECONDS, welcome.process_id)
    return OutagePolicy.fixed(welcome.restart_timeout, restarts=True)


class KnownControllers:
    """The policy of each controller that this process has reached, or None once it has stopped.

    A dataset or a stream is built from the text of an address, and often anew for each epoch or
    partition. No object links it to the process's `Queue`, so only this can tell it whether a
    controller that does not answer is restarting, has shut down, or was never there.
    """

    def __init__(self) -> None:
        self._policies: dict[Address, OutagePolicy | None] = {}

    def get(self, address: Address) -> OutagePolicy | None:
        return self._policies.get(address)

    def set(self, address: Address, policy: OutagePolicy | None) -> None:
        self._policies.pop(address, None)
        self._policies[address] = policy
        for oldest in list(self._policies)[:-_MAX_KNOWN_CONTROLLERS]:
            self._policies.pop(oldest, None)

    def inherit(self, address: Address, policy: OutagePolicy | None) -> None:
        """Take over what another process knew, unless this one knows the controller itself."""
        if address not in self._policies:
            self.set(address, policy)


known_controllers = KnownControllers()
"""Global, since what it records is true of the process. It decides only how long a dial retries."""
