"""Sits out a short outage, and turns any other failure into a named error."""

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
    """Makes idempotent requests of one store.

    `diagnose` names a foreign exception, and those that it calls `Disconnected` are retried. The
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
        give_up_at, waits = math.inf, exponential_backoff()
        while True:
            try:
                return await _within(self._seconds + extra, attempt)
            except Error:
                raise
            except Exception as cause:  # noqa: BLE001 - client libraries share no base class
                error = self._diagnose(cause)
            if not isinstance(error, Disconnected) or clock() >= give_up_at:
                raise error
            give_up_at = min(give_up_at, clock() + self._seconds)
            await asyncio.sleep(next(waits))


async def _within(seconds: float, attempt: Callable[[], Awaitable[T]]) -> T:
    """A timeout that hardly advances while the loop is blocked.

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
