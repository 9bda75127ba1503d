"""Retries storage requests through an outage, and translates every other failure."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any, TypeVar

from tqasync._async.tasks import exponential_backoff, retry
from tqasync.errors import ConfigError, Error
from tqasync.protocols import Site

T = TypeVar("T")

OPTION = "patience"
_DEFAULT_SECONDS = 5.0
_DEFAULT_OUTAGE_SECONDS = 25.0
_TICKS = 20


def library_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The storage options that are meant for the store's own library."""
    return {name: value for name, value in options.items() if name != OPTION}


class RetryPolicy:
    """Runs idempotent requests to one store, with a timeout and retries.

    `diagnose` turns a library's exception into an `Error`, and a `Disconnected` is retried. The
    error is raised with no cause and no context, because either could show a password.
    """

    def __init__(self, site: Site, diagnose: Callable[[Exception], Error]) -> None:
        seconds = site.options.get(OPTION, _DEFAULT_SECONDS)
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise ConfigError(
                f"storage option {OPTION!r} must be a positive number of seconds, not {seconds!r}"
            )
        self._seconds = float(seconds)
        self._diagnose = diagnose
        self._retry_seconds = self._seconds
        # The controller retries its own requests for ever, and must not take long to stop.
        self._waits_for_outages = OPTION not in site.options and not site.owner

    def opened(self) -> None:
        """Note that the store has answered. By default, a longer outage is then waited for."""
        if self._waits_for_outages:
            self._retry_seconds = _DEFAULT_OUTAGE_SECONDS

    def closing(self) -> None:
        """Undo `opened`, also for the requests under way."""
        self._retry_seconds = self._seconds

    async def request(self, attempt: Callable[[], Awaitable[T]], *, extra: float = 0.0) -> T:
        """Call `attempt` until it succeeds, giving each call `extra` seconds more to answer."""
        return await retry(lambda: self.once(attempt, self._seconds + extra), self._delays())

    def _delays(self) -> Iterator[float]:
        """A generator, so that the time to retry counts from the first failure."""
        start = time.monotonic()
        for delay in exponential_backoff():
            if (left := start + self._retry_seconds - time.monotonic()) <= 0:
                return
            yield min(delay, left)

    async def once(self, attempt: Callable[[], Awaitable[T]], seconds: float) -> T:
        """Await `attempt` under a timeout that hardly advances while the event loop is blocked.

        A training step can hold the loop for minutes with a prefetch in flight. That is no fault of
        the store, and it costs one tick.
        """
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def tick(left: int) -> None:
            nonlocal timer
            if left:
                timer = loop.call_later(seconds / _TICKS, tick, left - 1)
            else:
                timeout.reschedule(loop.time())

        timer = loop.call_later(seconds / _TICKS, tick, _TICKS - 1)
        try:
            async with asyncio.timeout(None) as timeout:
                return await attempt()
        except Error:
            raise
        except Exception as cause:  # noqa: BLE001 - client libraries share no base class
            error = self._diagnose(cause)
        finally:
            timer.cancel()
        raise error
