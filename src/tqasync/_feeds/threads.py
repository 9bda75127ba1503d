"""Runs users' code: blocking calls on daemon threads, and coroutines on the user's loop."""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_GRACE = 1.0
"""Seconds that closing waits for a call that is under way, which nothing can interrupt."""


class DaemonThreads:
    """A thread pool that, unlike an executor, lets a process exit in a call that never returns."""

    def __init__(self, count: int, name: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: SimpleQueue[tuple[asyncio.Future[Any], Callable[[], Any]] | None]
        self._calls = SimpleQueue()
        self._outcomes: deque[tuple[asyncio.Future[Any], Any, Exception | None]] = deque()
        self._waking = False
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, call: Callable[[], T]) -> Awaitable[T]:
        future: asyncio.Future[T] = self._loop.create_future()
        self._calls.put((future, call))
        return future

    async def aclose(self) -> None:
        for _ in self._threads:
            self._calls.put(None)
        deadline = time.monotonic() + _GRACE
        for thread in self._threads:  # on the loop, since an exiting interpreter has no executors
            thread.join(deadline - time.monotonic())

    def _serve(self) -> None:
        while item := self._calls.get():
            if not item[0].cancelled():
                self._attempt(*item)
            del item

    def _attempt(self, future: asyncio.Future[T], call: Callable[[], T]) -> None:
        try:
            self._outcomes.append((future, call(), None))
        except BaseException as error:  # noqa: BLE001 - raised where the call is awaited
            self._outcomes.append((future, None, as_exception(error)))
        # Waking the loop costs more than a small batch does, so calls in quick succession share it.
        if not self._waking:
            self._waking = True
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._deliver)

    def _deliver(self) -> None:
        self._waking = False
        while self._outcomes:
            future, result, error = self._outcomes.popleft()
            if future.cancelled():
                continue
            if error is None:
                future.set_result(result)
            else:
                future.set_exception(error)


def as_exception(error: BaseException) -> Exception:
    """Return an error that a future can carry, and that passes for no end and no exit."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    failure = RuntimeError(f"the call raised {error!r}")
    failure.__cause__ = error
    return failure


class UserLoop:
    """The user's event loop, as seen from any other."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[Any]] = set()

    async def run(self, call: Callable[[], Awaitable[T]]) -> T:
        """Await `call()` on the user's loop. Cancelling this cancels the call."""
        wanted = True

        async def guarded() -> T:
            task = asyncio.current_task()
            assert task is not None
            self._tasks.add(task)
            try:
                return await call()
            except BaseException as error:
                failure = as_exception(error)
                if failure is error or not wanted or isinstance(error, GeneratorExit):
                    raise
                raise failure from error
            finally:
                self._tasks.remove(task)

        future = asyncio.run_coroutine_threadsafe(guarded(), self._loop)
        try:
            return await asyncio.shield(asyncio.wrap_future(future))
        except asyncio.CancelledError:
            wanted = False
            with suppress(RuntimeError):  # that loop is closed
                future.cancel()
            raise

    async def iterate(self, values: AsyncGenerator[T, None]) -> AsyncGenerator[T, None]:
        """Iterate an async generator on the user's loop.

        One task does it all, since a generator may hold a task group or a cancel scope.
        """
        here, wanted = asyncio.get_running_loop(), asyncio.Semaphore(0)
        arrived: asyncio.Queue[tuple[T] | None] = asyncio.Queue()

        async def pump() -> None:
            async with aclosing(values):
                async for value in values:
                    here.call_soon_threadsafe(arrived.put_nowait, (value,))
                    await wanted.acquire()

        pumping = asyncio.create_task(self.run(pump))
        pumping.add_done_callback(lambda _: arrived.put_nowait(None))
        try:
            while item := await arrived.get():
                self._loop.call_soon_threadsafe(wanted.release)
                yield item[0]
            await pumping
        finally:
            pumping.cancel()
            await asyncio.gather(pumping, return_exceptions=True)

    async def drain(self) -> None:
        """On the user's loop: let the calls that were cancelled clean up after themselves."""
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_GRACE)
