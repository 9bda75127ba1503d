"""A client's connections, on a thread of their own, so that any thread or loop can use them."""

import asyncio
import weakref
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from contextlib import AsyncExitStack
from functools import update_wrapper
from typing import Any, ParamSpec, TypeVar

import tqasync
from tqasync.background import LoopThread
from tqasync.integrations.transfer_queue.counter import ControllerInfo, Counter
from tqasync.integrations.transfer_queue.joining import Joiner
from tqasync.integrations.transfer_queue.store import Store

P = ParamSpec("P")
R = TypeVar("R")

_CLOSED = "this TransferQueue client is closed"


class Link:
    def __init__(self, info: ControllerInfo) -> None:
        self.info = info
        self._thread = LoopThread("transfer-queue-client")
        stack = AsyncExitStack()
        self._finalizer = weakref.finalize(self, _shut_down, self._thread, stack)
        try:
            wait(self.start(self._open(stack)))
        except BaseException:
            self.close()
            raise

    @property
    def inherited(self) -> bool:
        return self._thread.inherited

    def start(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        try:
            return self._thread.submit(work)
        except tqasync.Disconnected:
            raise RuntimeError(_CLOSED) from None

    def close(self) -> None:
        self._finalizer()

    async def _open(self, stack: AsyncExitStack) -> None:
        queue = await stack.enter_async_context(tqasync.connect(self.info.queue))
        self.store = Store(queue, self.info.row_limit)
        self.joiner = Joiner(self.store)
        counter = Counter(self.info)
        stack.push_async_callback(counter.aclose)
        self.ask = counter.ask


def wait(future: Future[R]) -> R:
    try:
        return future.result()
    except CancelledError:
        raise RuntimeError(_CLOSED) from None
    except tqasync.Error as error:
        raise RuntimeError(str(error)) from error
    finally:
        future.cancel()  # after Ctrl-C
        del future  # it holds the exception, whose traceback holds this frame


def twins(
    start: Callable[P, Future[R]],
) -> tuple[Callable[P, R], Callable[P, Coroutine[Any, Any, R]]]:
    """Make `name` and `async_name` from `_name`, which does the caller's part and starts the rest.

    Failures of the queue are `RuntimeError`s, as programs written for TransferQueue expect.
    """

    def blocking(*arguments: P.args, **keywords: P.kwargs) -> R:
        return wait(start(*arguments, **keywords))

    async def awaitable(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return await asyncio.wrap_future(start(*arguments, **keywords))
        except tqasync.Error as error:
            raise RuntimeError(str(error)) from error
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and not task.cancelling():
                raise RuntimeError(_CLOSED) from None
            raise

    owner, name = start.__qualname__.removesuffix(start.__name__), start.__name__.lstrip("_")
    for twin, public in ((blocking, name), (awaitable, f"async_{name}")):
        update_wrapper(twin, start)
        twin.__name__, twin.__qualname__ = public, owner + public  # by which pickle finds it
    return blocking, awaitable


def _shut_down(thread: LoopThread, stack: AsyncExitStack) -> None:
    if thread.inherited:
        return
    closing = thread.submit(stack.aclose())
    if thread.can_wait:
        try:
            closing.result()
        finally:
            thread.stop()
    else:
        closing.add_done_callback(lambda _: thread.stop())
