"""Hands a loop's calls to another thread, and their results back, a whole turn's at a time.

Waking a thread for each call costs more than a small put does, and would part calls that were made
together, which could otherwise share one.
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
    def __init__(self, thread: LoopThread) -> None:
        self._thread = thread
        self._filling: dict[asyncio.AbstractEventLoop, _Batch] = {}

    async def call(self, work: Coroutine[Any, Any, R]) -> R:
        loop = asyncio.get_running_loop()
        if (batch := self._filling.get(loop)) is None:
            batch = self._filling[loop] = _Batch(loop)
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
        batch = self._filling.pop(loop)
        try:
            self._thread.submit(batch.run()).add_done_callback(batch.end)
        except Disconnected:
            batch.abandon()


class _Batch:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.calls: dict[asyncio.Future[Any], Coroutine[Any, Any, Any]] = {}
        self._loop = loop
        self._tasks: dict[asyncio.Future[Any], asyncio.Task[Any]] = {}
        self._finished: list[asyncio.Future[Any]] = []

    # On the other thread

    async def run(self) -> None:
        for reply, work in self.calls.items():
            task = self._tasks[reply] = asyncio.create_task(work)
            task.add_done_callback(partial(self._finish, reply))
            if reply.cancelled():
                task.cancel()
        await asyncio.wait(self._tasks.values())

    async def cancel(self, reply: asyncio.Future[Any]) -> None:
        if task := self._tasks.get(reply):
            task.cancel()
            await asyncio.wait([task])

    def end(self, running: Future[None]) -> None:
        if running.cancelled():
            self._tell(self.abandon)

    def _finish(self, reply: asyncio.Future[Any], task: asyncio.Task[Any]) -> None:
        ignore_outcome(task)
        if not self._finished:
            task.get_loop().call_soon(self._report)
        self._finished.append(reply)

    def _report(self) -> None:
        finished, self._finished = self._finished, []
        self._tell(partial(self._resolve, finished))

    def _tell(self, news: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the caller's loop has closed
            self._loop.call_soon_threadsafe(news)

    # On the caller's

    def abandon(self) -> None:
        for reply, work in self.calls.items():
            if reply not in self._tasks:
                work.close()
            if not reply.done():
                reply.set_exception(_closed())

    def _resolve(self, finished: list[asyncio.Future[Any]]) -> None:
        for reply in finished:
            task = self._tasks[reply]
            if reply.done():
                continue
            if error := _closed() if task.cancelled() else task.exception():
                reply.set_exception(error)
            else:
                reply.set_result(task.result())


def _closed() -> Disconnected:
    return Disconnected("this TransferQueue client is closed")
