"""Retries storage requests through a short outage, and translates every other failure."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from tqasync._async.retry import exponential_backoff
from tqasync.errors import ConfigError, Disconnected, Error

T = TypeVar("T")

OPTION = "patience"
_DEFAULT_SECONDS = 5.0
_TICKS = 20


class RetryPolicy:
    """Runs idempotent requests to one store, with a timeout and retries.

    `diagnose` turns a library's exception into an `Error`, and a `Disconnected` is retried. The
    error is raised with no cause and no context, because either could show a password.
    """

    def __init__(self, options: Mapping[str, Any], diagnose: Callable[[Exception], Error]) -> None:
        seconds = options.get(OPTION, _DEFAULT_SECONDS)
        if not isinstance(seconds, int | float) or not 0 < seconds < math.inf:
            raise ConfigError(
                f"storage option {OPTION!r} must be a positive number of seconds, not {seconds!r}"
            )
        self._seconds = float(seconds)
        self._diagnose = diagnose

    async def request(self, attempt: Callable[[], Awaitable[T]], *, extra: float = 0.0) -> T:
        """Call `attempt` until it succeeds, giving each call `extra` seconds more to answer."""
        clock = asyncio.get_running_loop().time
        deadline, delays = math.inf, exponential_backoff()
        while True:
            try:
                return await _with_timeout(self._seconds + extra, attempt)
            except Error:
                raise
            except Exception as cause:  # noqa: BLE001 - client libraries share no base class
                error = self._diagnose(cause)
            if not isinstance(error, Disconnected) or clock() >= deadline:
                raise error
            deadline = min(deadline, clock() + self._seconds)
            await asyncio.sleep(next(delays))


async def _with_timeout(seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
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

    async with asyncio.timeout(None) as timeout:
        timer = loop.call_later(seconds / _TICKS, tick, _TICKS - 1)
        try:
            return await attempt()
        finally:
            timer.cancel()
