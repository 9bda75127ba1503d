"""A client's connections, on a thread of their own, so that any thread or loop can use them."""

import weakref
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

import tqasync
from tqasync._async.tasks import LoopThread
from tqasync.integrations.transfer_queue._index_client import ControllerInfo, IndexClient
from tqasync.integrations.transfer_queue._loop_bridge import LoopBridge
from tqasync.integrations.transfer_queue._put_batcher import KeyedPutBatcher
from tqasync.integrations.transfer_queue.store import Store

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(slots=True)
class Job(Generic[R]):
    """What is left of a call once its caller's part is done. A failed queue is a `RuntimeError`."""

    link: "ShimConnection"
    work: Coroutine[Any, Any, R]

    def wait(self) -> R:
        try:
            return self.link.thread.call(self.work)
        except tqasync.Error as error:
            raise RuntimeError(str(error)) from error

    async def result(self) -> R:
        try:
            return await self.link.relay.call(self.work)
        except tqasync.Error as error:
            raise RuntimeError(str(error)) from error


class ShimConnection:
    def __init__(self, info: ControllerInfo) -> None:
        self.info = info
        self.thread = LoopThread("transfer-queue-client")
        self.relay = LoopBridge(self.thread)
        stack = AsyncExitStack()
        self._finalizer = weakref.finalize(self, _shut_down, self.thread, stack)
        try:
            Job(self, self._open(stack)).wait()
        except BaseException:
            self.close()
            raise

    @property
    def inherited(self) -> bool:
        return self.thread.inherited

    def close(self) -> None:
        self._finalizer()

    async def _open(self, stack: AsyncExitStack) -> None:
        queue = await stack.enter_async_context(tqasync.connect(self.info.queue))
        self.store = Store(queue, self.info.row_limit)
        self.joiner = KeyedPutBatcher(self.store)
        counter = IndexClient(self.info)
        stack.push_async_callback(counter.aclose)
        self.ask = counter.ask


def twins(
    prepare: Callable[P, Job[R]],
) -> tuple[Callable[P, R], Callable[P, Coroutine[Any, Any, R]]]:
    """Make `name` and `async_name` from `_name`, which does the caller's part."""

    def blocking(*arguments: P.args, **keywords: P.kwargs) -> R:
        return prepare(*arguments, **keywords).wait()

    async def awaitable(*arguments: P.args, **keywords: P.kwargs) -> R:
        return await prepare(*arguments, **keywords).result()

    owner, name = prepare.__qualname__.removesuffix(prepare.__name__), prepare.__name__.lstrip("_")
    for twin, public in ((blocking, name), (awaitable, f"async_{name}")):
        update_wrapper(twin, prepare)
        twin.__name__, twin.__qualname__ = public, owner + public  # by which pickle finds it
    return blocking, awaitable


def _shut_down(thread: LoopThread, stack: AsyncExitStack) -> None:
    if not thread.inherited:
        thread.stop_after(stack.aclose())
