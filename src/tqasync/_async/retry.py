"""Retries a call that fails, with a backoff between the attempts."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

from tqasync.errors import Disconnected

T = TypeVar("T")


def exponential_backoff(
    first: float = 0.02, longest: float = 0.5, deadline: float = math.inf
) -> Iterator[float]:
    """Delays in seconds, which double from `first` up to `longest`.

    The last one ends at `deadline`, a time of `time.monotonic`.
    """
    delay = first
    while (left := deadline - time.monotonic()) > 0:
        yield min(delay, left)
        delay = min(2 * delay, longest)


async def retry(
    attempt: Callable[[], Awaitable[T]],
    delays: Iterable[float],
    *,
    on: type[Exception] = Disconnected,
    warn: Callable[[Exception], object] | None = None,
) -> T:
    """Call `attempt`, and again after each of `delays` for as long as it raises `on`.

    Raises the last error once the delays run out. `warn` gets the first error, if it is retried.
    """
    delays = iter(delays)
    while True:
        try:
            return await attempt()
        except on as error:
            if (delay := next(delays, None)) is None:
                raise
            if warn:
                warn(error)
                warn = None
        await asyncio.sleep(delay)
