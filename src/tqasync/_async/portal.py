"""Passes calls to an event loop on another thread: ours (`LoopThread`) or the user's."""

import asyncio
import os
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar, cast

from tqasync._async.tasks import ignore_outcome, shielded
from tqasync._async.threads import GRACE, as_exception
from tqasync.errors import ConfigError, Disconnected

T = TypeVar("T")

_CLOSED = "this queue is closed"


class LoopThread:
    """An event loop on a daemon thread, which any other thread or event loop can give work.

    anyio's `BlockingPortal` takes half as much CPU again for each call, has no call for another
    loop, and hangs in a forked child.
    """

    def __init__(self, name: str) -> None:
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._stopping = False
        self._unsent: dict[asyncio.AbstractEventLoop, _Batch] = {}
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
    def _can_wait(self) -> bool:
        """False in a finalizer that the collector happens to run on the loop's own thread."""
        return threading.current_thread() is not self._thread

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        if self.inherited:
            work.close()
            raise inherited_error()
        with self._lock:
            if self._stopping:
                work.close()
                raise Disconnected(_CLOSED)
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    def call(self, work: Coroutine[Any, Any, T]) -> T:
        """Run `work` and wait for it. Ctrl-C cancels it, and is raised once the loop knows."""
        if self.inherited:
            work.close()
            raise inherited_error()
        call = _BlockingCall(work)
        try:
            is_scheduled = self._call_soon(call.start)
            if is_scheduled:
                call.wakeups.get()
        except BaseException:
            if self._call_soon(call.cancel):  # until then, a put could commit changed tensors
                with suppress(Empty):
                    call.wakeups.get(timeout=GRACE)
            raise
        if not is_scheduled:
            work.close()
            raise Disconnected(_CLOSED)
        try:
            if call.error is not None:
                raise call.error
            return call.result
        finally:
            del call  # it holds the exception, whose traceback holds this frame

    def _call_soon(self, callback: Callable[[], None]) -> bool:
        """Have the loop run a callback. False if the thread stops, and so never would."""
        with self._lock:
            if self._stopping:
                return False
            self._loop.call_soon_threadsafe(callback)
            return True

    async def run(self, work: Coroutine[Any, Any, T], closed: str = _CLOSED) -> T:
        """Run `work` and await it, from another event loop. If cancelled, wait until it stops.

        Once the thread has stopped, this raises `Disconnected` with the message `closed`.
        """
        if self.inherited:
            work.close()
            raise inherited_error()
        loop = asyncio.get_running_loop()
        if (batch := self._unsent.get(loop)) is None:
            batch = self._unsent[loop] = _Batch()
            loop.call_soon(self._send, loop)
        batch.calls[ended := loop.create_future()] = work
        try:
            await ended
        except asyncio.CancelledError:
            with suppress(Disconnected):  # the work may still be reading the caller's tensors
                await shielded(asyncio.wrap_future(self.submit(batch.cancel(ended))))
            raise
        if (task := batch.tasks.get(ended)) and task.done() and not task.cancelled():
            return cast(T, task.result())
        raise Disconnected(closed)

    def _send(self, loop: asyncio.AbstractEventLoop) -> None:
        batch = self._unsent.pop(loop)
        try:
            self.submit(batch.run()).add_done_callback(batch.on_done)
        except Disconnected:
            batch.abort()

    def stop(self) -> None:
        with self._lock:
            if not self._stopping:
                self._stopping = True
                self._loop.call_soon_threadsafe(self._loop.stop)
        if self._can_wait:
            self._thread.join()

    def stop_after(self, last: Callable[[], Coroutine[Any, Any, Any]]) -> None:
        """Run `last()`, and stop. On the loop's own thread this cannot wait for either.

        A forked child does nothing, since what `last` closes is its parent's.
        """
        if self.inherited:
            return
        closing = self.submit(last())
        if self._can_wait:
            try:
                closing.result()
            finally:
                self.stop()
        else:
            closing.add_done_callback(lambda _: self.stop())


def call_on_new_loop(name: str, work: Coroutine[Any, Any, T]) -> T:
    """Run `work` on a thread of its own and wait for it, even if this thread has a running loop."""
    thread = LoopThread(name)
    try:
        return thread.call(work)
    finally:
        thread.stop()


def inherited_error() -> ConfigError:
    return ConfigError(
        "a Queue works only in the process and event loop that made it: "
        "pass `tq.address` instead, and connect again there"
    )


class _BlockingCall(Generic[T]):
    """A call that a thread waits for. Its methods run on the loop.

    Ctrl-C in the wait for a `concurrent.futures.Future` can leave that future's lock held, and the
    loop then hangs when it sets the result. A `SimpleQueue` has no lock that Python code holds.
    Only the loop frees the task, since that runs a callback which would swallow Ctrl-C.
    """

    result: T

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self._work = work
        self._task: asyncio.Task[T] | None = None
        self.error: BaseException | None = None
        self.wakeups: SimpleQueue[None] = SimpleQueue()

    def start(self) -> None:
        self._task = asyncio.create_task(self._work)
        self._task.add_done_callback(self._on_done)

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        else:
            self._work.close()
        self.wakeups.put(None)

    def _on_done(self, task: asyncio.Task[T]) -> None:
        self._task = None
        if task.cancelled():
            self.error = Disconnected("the queue was closed during this call")
        elif (error := task.exception()) is not None:
            self.error = error
        else:
            self.result = task.result()
        self.wakeups.put(None)


class _Batch:
    """The calls that one event loop made in one iteration. They share one wake-up each way.

    Waking a thread for each call would also separate calls that were made together, which could
    otherwise share one put. Concurrent small puts then take half as much CPU again.

    A call is known by the future that tells its caller of its end.
    """

    def __init__(self) -> None:
        self.calls: dict[asyncio.Future[None], Coroutine[Any, Any, Any]] = {}
        self.tasks: dict[asyncio.Future[None], asyncio.Task[Any]] = {}
        self._caller = asyncio.get_running_loop()
        self._finished: list[asyncio.Future[None]] = []

    async def run(self) -> None:
        for ended, work in self.calls.items():
            task = self.tasks[ended] = asyncio.create_task(work)
            task.add_done_callback(partial(self._on_task_done, ended))
            if ended.cancelled():
                task.cancel()
        await asyncio.wait(self.tasks.values())

    async def cancel(self, ended: asyncio.Future[None]) -> None:
        if task := self.tasks.get(ended):
            task.cancel()
            await asyncio.wait([task])

    def on_done(self, running: Future[None]) -> None:
        if running.cancelled():
            self.abort()

    def abort(self) -> None:
        """Wake every caller, since the thread stops. This may run on any thread."""
        for ended in self.calls.keys() - self.tasks.keys():
            self.calls[ended].close()
        self._wake_callers(self.calls)

    def _on_task_done(self, ended: asyncio.Future[None], task: asyncio.Task[Any]) -> None:
        ignore_outcome(task)
        if not self._finished:
            task.get_loop().call_soon(self._report_finished)
        self._finished.append(ended)

    def _report_finished(self) -> None:
        finished, self._finished = self._finished, []
        self._wake_callers(finished)

    def _wake_callers(self, futures: Iterable[asyncio.Future[None]]) -> None:
        with suppress(RuntimeError):  # the caller's loop has closed
            self._caller.call_soon_threadsafe(_wake, futures)


def _wake(futures: Iterable[asyncio.Future[None]]) -> None:
    for future in futures:
        if not future.done():
            future.set_result(None)


class UserLoop:
    """Runs the user's coroutines on the user's event loop, for callers on any other.

    That loop may be blocked or closed, so a cancelled call is not waited for. No exit or
    cancellation that the user's code raises may pass for one of ours.
    """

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
                failure = as_exception(error, "the call")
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
            await asyncio.wait(self._tasks, timeout=GRACE)
