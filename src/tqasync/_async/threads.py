"""Runs blocking code on threads, for callers on an event loop."""

import asyncio
import logging
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Callable, Generator
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias, TypeVar

import anyio
from anyio import to_thread

T = TypeVar("T")

logger = logging.getLogger("tqasync.feeds.pool")

GRACE = 1.0
"""Seconds that closing waits for a worker or a call, before it kills or abandons that."""

_THREADS = 16

_QueuedWork: TypeAlias = tuple[asyncio.Future[Any], Callable[[], Any]]


class ThreadPool:
    """Runs blocking work on threads, where it may go on after its caller is cancelled.

    It has its own limiter, since the application may hold all of anyio's default one indefinitely.
    """

    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(_THREADS)

    async def run(self, work: Callable[..., T], *args: Any) -> T:
        return await to_thread.run_sync(work, *args, abandon_on_cancel=True, limiter=self._limiter)


class DaemonThreads:
    """A fixed set of threads, for code that keeps state on its thread or may never return.

    anyio's pool gives a call whichever thread is idle, at over twice the CPU, and an executor's
    threads hold up the process's exit. `subject` names the code in errors.
    """

    def __init__(self, count: int, name: str, subject: str = "the call") -> None:
        self._subject = subject
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[_QueuedWork | None] = SimpleQueue()
        self._outcomes: deque[tuple[asyncio.Future[Any], Callable[[Any], None], Any]] = deque()
        self._waking = False
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, call: Callable[[], T]) -> asyncio.Future[T]:
        """Queue a call. Cancelling its future skips the call, unless that has begun."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._calls.put((future, call))
        return future

    def close(self) -> None:
        """Let the threads end after the calls that are queued, without waiting for them."""
        for _ in self._threads:
            self._calls.put(None)

    async def aclose(self) -> None:
        """Close, and wait briefly for a call that is under way, which nothing can interrupt."""
        self.close()
        deadline = time.monotonic() + GRACE
        for thread in self._threads:  # on the loop, since an exiting interpreter has no executors
            thread.join(deadline - time.monotonic())

    def _serve(self) -> None:
        while item := self._calls.get():
            if not item[0].cancelled():
                self._attempt(*item)
            del item

    def _attempt(self, future: asyncio.Future[T], call: Callable[[], T]) -> None:
        try:
            self._outcomes.append((future, future.set_result, call()))
        except BaseException as error:  # noqa: BLE001 - raised where the call is awaited
            failure = as_exception(error, self._subject)
            self._outcomes.append((future, future.set_exception, failure))
        # Waking the loop costs more than a small batch does, so calls in quick succession share it.
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._waking = False
        while self._outcomes:
            future, complete, outcome = self._outcomes.popleft()
            if not future.cancelled():
                complete(outcome)


def as_exception(error: BaseException, subject: str) -> Exception:
    """Return an error that a future can carry, and that passes for no end and no exit."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    failure = RuntimeError(f"{subject} raised {error!r}")
    failure.__cause__ = error
    return failure


async def iterate_in_thread(generator: Generator[T, None, None]) -> AsyncGenerator[T, None]:
    """Yield the values of a source's blocking generator, each made on demand. No value is None.

    One thread runs it from start to close, since it may hold what belongs to a thread, such as an
    SQLite cursor.
    """
    thread = DaemonThreads(1, "tqasync-source", "the source")
    advance = partial(next, generator, None)
    step = thread.run(advance)
    try:
        while (value := await step) is not None:
            yield value
            step = thread.run(advance)
    finally:
        closing = thread.run(generator.close)
        closing.add_done_callback(_log_failed_cleanup)
        thread.close()
        if step.done() and not step.cancelled():  # a call under way cannot be interrupted
            await asyncio.wait([closing])


def _log_failed_cleanup(closing: asyncio.Future[None]) -> None:
    if error := closing.exception():
        logger.warning("the source failed while it was closed", exc_info=error)
