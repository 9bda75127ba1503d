"""Where users' code runs: blocking calls on daemon threads, and coroutines on the user's loop."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future
from contextlib import aclosing, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_PATIENCE = 1.0
"""Seconds that closing waits for a call that is under way, which nothing can interrupt."""


class Threads:
    """Unlike an executor's, these threads let a process exit in a call that never returns."""

    def __init__(self, count: int, name: str) -> None:
        self._calls: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._serve, name=name, daemon=True) for _ in range(count)
        ]
        for thread in self._threads:
            thread.start()

    def run(self, call: Callable[[], T]) -> Awaitable[T]:
        future: Future[T] = Future()
        self._calls.put((future, call))
        return asyncio.wrap_future(future)

    async def aclose(self) -> None:
        for _ in self._threads:
            self._calls.put(None)
        await asyncio.to_thread(self._join)

    def _join(self) -> None:
        for thread in self._threads:
            thread.join(_PATIENCE / len(self._threads))

    def _serve(self) -> None:
        while item := self._calls.get():
            future, call = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:  # noqa: BLE001 - raised where the call is awaited
                    future.set_exception(as_failure(error))
            del item, future, call


def as_failure(error: BaseException) -> Exception:
    """An error that a future can carry, and that passes neither for an end nor for an exit."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    failure = RuntimeError(f"the call raised {error!r}")
    failure.__cause__ = error
    return failure


async def on_loop(loop: asyncio.AbstractEventLoop, call: Callable[[], Awaitable[T]]) -> T:
    """Await `call()` on a loop, which may be another thread's."""
    wanted = True

    async def guarded() -> T:
        try:
            return await call()
        except BaseException as error:
            task = asyncio.current_task()
            if isinstance(error, GeneratorExit) or (task and task.cancelling() and not wanted):
                raise
            if (failure := as_failure(error)) is error:
                raise
            raise failure from error

    future = asyncio.run_coroutine_threadsafe(guarded(), loop)
    try:
        return await asyncio.shield(asyncio.wrap_future(future))
    except asyncio.CancelledError:
        wanted = False
        with suppress(RuntimeError):  # that loop is closed
            future.cancel()
        raise


async def across(
    loop: asyncio.AbstractEventLoop, values: AsyncGenerator[T, None]
) -> AsyncGenerator[T, None]:
    """Iterate on another loop, in one task, since a generator may hold a task group or a scope."""
    here, wanted = asyncio.get_running_loop(), asyncio.Semaphore(1)
    arrived: asyncio.Queue[tuple[T] | None] = asyncio.Queue()

    async def pump() -> None:
        async with aclosing(values):
            await wanted.acquire()
            async for value in values:
                here.call_soon_threadsafe(arrived.put_nowait, (value,))
                await wanted.acquire()

    pumping = asyncio.create_task(on_loop(loop, pump))
    pumping.add_done_callback(lambda _: arrived.put_nowait(None))
    try:
        while item := await arrived.get():
            loop.call_soon_threadsafe(wanted.release)
            yield item[0]
        await pumping
    finally:
        pumping.cancel()
        await asyncio.gather(pumping, return_exceptions=True)
