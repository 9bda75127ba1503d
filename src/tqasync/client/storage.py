"""A client's way to storage, and waits on it that explain themselves."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import TypeVar

from tqasync.client.connection import SLACK, Connection
from tqasync.errors import Disconnected, Timeout
from tqasync.plugins import scheme_of
from tqasync.protocols import Site
from tqasync.settings import Settings

logger = logging.getLogger(__name__)

T = TypeVar("T")


def site_for(connection: Connection, settings: Settings) -> Site:
    """The controller's storage, under this client's own `storage_options` where it has any."""
    welcome = connection.welcome
    options = welcome.storage_options | settings.storage_options
    if scheme_of(welcome.storage) == "memory":
        options = {
            "address": connection.address.reveal(),
            "shared_memory": settings.shared_memory,
            "connect_timeout": settings.connect_timeout,
        }
    return Site(
        url=welcome.storage, queue=welcome.queue, writer=connection.session, options=options
    )


class Watch:
    """Bounds and explains the waits that the controller cannot see, all with a single timer."""

    def __init__(self, warn_after: float) -> None:
        self._warn_after = warn_after
        self._loop = asyncio.get_running_loop()
        self._waits: dict[object, tuple[float, str]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False

    async def over(self, work: Awaitable[T], what: str, timeout: float | None) -> T:
        """Await `work`. It gets some slack past `timeout`, which is meant for waits, not work."""
        self._waits[work] = (self._loop.time(), what)
        if self._timer is None:
            self._timer = self._loop.call_later(self._warn_after, self._ring)
        try:
            if timeout is None:
                return await work
            try:
                async with asyncio.timeout(timeout + SLACK) as limit:
                    return await work
            except TimeoutError:
                if not limit.expired():
                    raise
            raise Timeout(f"timed out after {timeout + SLACK:.3g} s: still waiting for {what}")
        except (Exception, asyncio.CancelledError) as error:
            # Storage that is closed under a call may fail in any way, or cancel the call's work.
            task = asyncio.current_task()
            if self._closed and not (task and task.cancelling()):
                raise Disconnected("this queue is closed") from error
            raise
        finally:
            del self._waits[work]

    def close(self) -> None:
        self._closed = True
        if self._timer:
            self._timer.cancel()

    def _ring(self) -> None:
        self._timer = None
        if self._waits:
            since, what = next(iter(self._waits.values()))
            waited = self._loop.time() - since
            if waited >= self._warn_after:
                logger.warning("waiting for %.3g s for %s", waited, what)
            delay = self._warn_after - waited if waited < self._warn_after else waited
            self._timer = self._loop.call_later(delay, self._ring)
