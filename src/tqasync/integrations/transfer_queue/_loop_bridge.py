"""Passes calls from an event loop to another thread and back, one batch per loop iteration.

Waking a thread for each call costs more than a small put does. It would also separate calls that
were made together, which could otherwise share one put.
"""

import asyncio
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from tqasync._async.tasks import LoopThread, ignore_outcome, shielded
from tqasync.errors import Disconnected

R = TypeVar("R")


class LoopBridge:
    """Runs coroutines on a `LoopThread`, for callers on any other event loop."""

    def __init__(self, thread: LoopThread) -> None:
        self._thread = thread
        self._unsent: dict[asyncio.AbstractEventLoop, _Batch] = {}

    async def call(self, work: Coroutine[Any, Any, R]) -> R:
        """Run `work` on the thread. If cancelled, wait until `work` has stopped."""
        loop = asyncio.get_running_loop()
        if (batch := self._unsent.get(loop)) is None:
            batch = self._unsent[loop] = _Batch(loop)
            loop.call_soon(self._send, loop)
        reply: asyncio.Future[R] = loop.create_future()
        batch.calls[reply] = work
        try:
            return await reply
        except asyncio.CancelledError:
            with suppress(Disconnected):  # the work may still be reading the caller's tensors
                await shielded(asyncio.wrap_future(self._thread.submit(batch.cancel(reply))))
            raise

    def _send(self, loop: asyncio.AbstractEventLoop) -> None:
        batch = self._unsent.pop(loop)
        try:
            self._thread.submit(batch.run()).add_done_callback(batch.on_done)
        except Disconnected:
            batch.fail_pending()


class _Batch:
    """The calls that one event loop made in one iteration."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.calls: dict[asyncio.Future[Any], Coroutine[Any, Any, Any]] = {}
        self._loop = loop
        self._tasks: dict[asyncio.Future[Any], asyncio.Task[Any]] = {}
        self._finished: list[asyncio.Future[Any]] = []

    # On the connection's thread

    async def run(self) -> None:
        for reply, work in self.calls.items():
            task = self._tasks[reply] = asyncio.create_task(work)
            task.add_done_callback(partial(self._on_task_done, reply))
            if reply.cancelled():
                task.cancel()
        await asyncio.wait(self._tasks.values())

    async def cancel(self, reply: asyncio.Future[Any]) -> None:
        if task := self._tasks.get(reply):
            task.cancel()
            await asyncio.wait([task])

    def on_done(self, running: Future[None]) -> None:
        if running.cancelled():
            self._call_on_caller(self.fail_pending)

    def _on_task_done(self, reply: asyncio.Future[Any], task: asyncio.Task[Any]) -> None:
        ignore_outcome(task)
        if not self._finished:
            task.get_loop().call_soon(self._send_results)
        self._finished.append(reply)

    def _send_results(self) -> None:
        finished, self._finished = self._finished, []
        self._call_on_caller(partial(self._resolve, finished))

    def _call_on_caller(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the caller's loop has closed
            self._loop.call_soon_threadsafe(callback)

    # On the caller's thread

    def fail_pending(self) -> None:
        for reply, work in self.calls.items():
            if reply not in self._tasks:
                work.close()
            if not reply.done():
                reply.set_exception(_closed_error())

    def _resolve(self, finished: list[asyncio.Future[Any]]) -> None:
        for reply in finished:
            task = self._tasks[reply]
            if reply.done():
                continue
            if error := _closed_error() if task.cancelled() else task.exception():
                reply.set_exception(error)
            else:
                reply.set_result(task.result())


def _closed_error() -> Disconnected:
    return Disconnected("this TransferQueue client is closed")
