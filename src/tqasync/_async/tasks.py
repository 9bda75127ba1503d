"""Background work: sets of tasks, worker threads, shielded cleanups, and event loop threads."""

import asyncio
import os
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from typing import Any, TypeVar

import anyio
from anyio import to_thread

from tqasync.errors import ConfigError, Disconnected, Error

T = TypeVar("T")

_THREADS = 16


class TaskSet:
    """Owns tasks without a task group, which would have to end in the task that began it."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        return task

    async def drain(self) -> None:
        """Wait until every task is done, including those started in the meantime."""
        while self._running:
            await asyncio.wait(self._running)

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.drain()


class ThreadPool:
    """Runs blocking work on threads, where it may go on after its caller is cancelled.

    It has its own limiter, since the application may hold all of anyio's default one indefinitely.
    """

    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(_THREADS)

    async def run(self, work: Callable[..., T], *arguments: Any) -> T:
        return await to_thread.run_sync(
            work, *arguments, abandon_on_cancel=True, limiter=self._limiter
        )


def eager_task(work: Coroutine[Any, Any, None]) -> asyncio.Task[None] | None:
    """Run `work` here until it first waits, and then in a task. None if it never had to wait.

    This is Python 3.12's eager task. Until it waits, `work` must not ask which task it is in.
    """
    try:
        awaited = work.send(None)
    except StopIteration:
        return None

    @types.coroutine
    def relay(awaited: object) -> Generator[object, None, None]:
        with suppress(StopIteration):
            while True:
                try:
                    yield awaited
                except BaseException as error:  # noqa: BLE001 - it is meant for `work`
                    awaited = work.throw(error)
                else:
                    awaited = work.send(None)

    async def resume() -> None:
        await relay(awaited)

    return asyncio.create_task(resume())


async def shielded(cleanup: Coroutine[Any, Any, T] | asyncio.Future[T]) -> T:
    """Finish a cleanup even if the caller is cancelled, by anyio or by asyncio."""
    task = asyncio.ensure_future(cleanup)
    with anyio.CancelScope(shield=True):
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_suppress_errors)
            await asyncio.wait([task])
            raise
    return task.result()


def _suppress_errors(cleanup: asyncio.Future[Any]) -> None:
    """Discard the `Error` of a cancelled caller's cleanup. Any other is a bug: the loop logs it."""
    with suppress(Error, asyncio.CancelledError):
        cleanup.result()


def ignore_outcome(future: asyncio.Future[Any]) -> None:
    """A done-callback for work whose error matters only if somebody asks for its result."""
    if not future.cancelled():
        future.exception()


class LoopThread:
    """An event loop on a daemon thread, which any other thread can give work."""

    def __init__(self, name: str) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._stopping = False
        # Not the application's kind: uvloop's clock is too coarse for the controller's timers, and
        # its TLS transports cannot be kept out of forked children.
        self._loop = asyncio.SelectorEventLoop()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        # On exit the runner cancels what is left, so no caller waits for ever.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child's copy, which has no thread."""
        return os.getpid() != self._pid

    @property
    def can_wait(self) -> bool:
        """False in a finalizer that the collector happens to run on the loop's own thread."""
        return threading.current_thread() is not self._thread

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self.inherited:
            work.close()
            raise inherited_error()
        with self._lock:
            if self._stopping:
                work.close()
                raise Disconnected("this queue is closed")
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` and wait for it. Ctrl-C cancels it."""
        future = self.submit(work)
        try:
            return future.result()
        except CancelledError:
            raise Disconnected("the queue was closed during this call") from None
        finally:
            future.cancel()
            del future  # it holds the exception, whose traceback holds this frame

    def stop(self) -> None:
        with self._lock:
            if not self._stopping:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        if self.can_wait:
            self._thread.join()

    def stop_after(self, last: Coroutine[Any, Any, Any]) -> None:
        """Run `last`, and stop. On the loop's own thread this cannot wait for either."""
        closing = self.submit(last)
        if self.can_wait:
            try:
                closing.result()
            finally:
                self.stop()
        else:
            closing.add_done_callback(lambda _: self.stop())


def inherited_error() -> ConfigError:
    return ConfigError(
        "a Queue works only in the process and event loop that made it: "
        "pass `tq.address` instead, and connect again there"
    )
