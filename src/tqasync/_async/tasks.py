"""Runs tasks on one event loop: task sets, fan-out, time limits, retries and safe closing."""

import asyncio
import copy
import math
import time
import types
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar, TypeVarTuple

import anyio

from tqasync.errors import Disconnected, Error

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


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


class CloseGuard:
    """Runs calls until it is closed. Those under way are then cancelled, and raise its error.

    Each call runs under a timeout that only `close` sets off, which is cheaper than anyio's scope.
    """

    def __init__(self) -> None:
        self.error: Error | None = None
        self._active: set[asyncio.Timeout] = set()
        self._empty = asyncio.Event()

    async def run(self, call: Callable[[*Ts], Awaitable[T]], *arguments: *Ts) -> T:
        if self.error is None:
            scope = asyncio.timeout(None)
            try:
                async with scope:
                    self._active.add(scope)
                    return await call(*arguments)
            except TimeoutError:
                if not scope.expired():
                    raise
            finally:
                self._active.discard(scope)
                if self.error and not self._active:
                    self._empty.set()
        assert self.error is not None
        raise copy.copy(self.error)

    def close(self, error: Error) -> None:
        if self.error is None:
            self.error = error
            for scope in self._active:
                scope.reschedule(asyncio.get_running_loop().time())

    async def wait_until_empty(self) -> None:
        """After `close`, wait until no call can touch the resource any more."""
        if self._active:
            await self._empty.wait()


class LazyAwaitable(Generic[T]):
    """Calls `start` when it is awaited. Unlike a coroutine, it may be left unawaited."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self.start = start

    def __await__(self) -> Generator[Any, None, T]:
        return self.start().__await__()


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


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[Any]], *, limit: int) -> None:
    """Work on `limit` items at a time. The first error stops the rest, and is raised bare.

    All of the work has ended when this returns or raises, so no buffer is touched later.
    """
    waiting = deque(items)

    async def worker() -> None:
        while waiting:
            await work(waiting.popleft())

    if len(waiting) <= 1:
        await worker()
        return
    workers = [asyncio.create_task(worker()) for _ in range(min(limit, len(waiting)))]
    try:
        done, _ = await asyncio.wait(workers, return_when=asyncio.FIRST_EXCEPTION)
        for task in done:
            task.result()
    except BaseException:
        waiting.clear()
        for task in workers:
            task.cancel()
        await shielded(asyncio.gather(*workers, return_exceptions=True), interruptible=False)
        raise


async def with_timeout(
    work: Awaitable[T], timeout: float | None, error: Callable[[], Exception]
) -> T:
    """Await `work`, and raise `error()` after `timeout`. A `TimeoutError` of its own passes.

    An anyio scope would also cancel every await in the cleanup of a user's or a library's code.
    """
    try:
        async with asyncio.timeout(timeout) as limit:
            return await work
    except TimeoutError:
        if not limit.expired():
            raise
    raise error()


async def shielded(
    cleanup: Coroutine[Any, Any, T] | asyncio.Future[T], *, interruptible: bool = True
) -> T:
    """Finish a cleanup even if the caller is cancelled, and only then raise the cancellation.

    A second `Task.cancel` ends the wait, since a silent peer may hold up the cleanup for ever.
    Work that still uses the caller's buffers must not be `interruptible`.
    """
    task = asyncio.ensure_future(cleanup)
    with anyio.CancelScope(shield=True):  # holds off anyio's cancel scopes, but not `Task.cancel`
        try:
            await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(_suppress_errors)
            while not task.done():
                try:
                    await asyncio.wait([task])
                except asyncio.CancelledError:
                    if interruptible:
                        raise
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
