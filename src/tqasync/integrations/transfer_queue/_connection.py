"""Runs a client's calls on a thread of their own, so that any thread or event loop can call."""

import asyncio
import pickle
import weakref
from collections.abc import Callable, Coroutine
from contextlib import AsyncExitStack
from functools import partial, update_wrapper
from typing import Any, Concatenate, ParamSpec, TypeAlias, TypeVar

import cloudpickle

import tqasync
from tqasync._async.portal import LoopThread
from tqasync._async.threads import ThreadPool
from tqasync._codec.cuda_streams import call_on_streams, cuda_bytes, current_streams
from tqasync._net import http
from tqasync._net.address import Address
from tqasync._settings import Settings
from tqasync.integrations.transfer_queue._index_service import ControllerInfo, IndexService
from tqasync.integrations.transfer_queue.store import MAX_SMALL_BYTES, KeyedPutBatcher, Store

P = ParamSpec("P")
R = TypeVar("R")

CallPair: TypeAlias = tuple[Callable[P, R], Callable[P, Coroutine[Any, Any, R]]]
PendingCall: TypeAlias = tuple["ShimConnection", Coroutine[Any, Any, R]]
"""A call whose arguments are ready, and whose I/O has yet to run on the connection's thread."""


class ShimConnection:
    """A client's connections to the queue and to the index service, and the thread they run on.

    As in TransferQueue, a failure of the queue is raised as a `RuntimeError`.
    """

    def __init__(self, info: ControllerInfo) -> None:
        self.info = info
        self.thread = LoopThread("transfer-queue-client")
        stack = AsyncExitStack()
        self._finalizer = weakref.finalize(self, self.thread.stop_after, stack.aclose)
        try:
            self.call(self._open(stack))
        except BaseException:
            self.close()
            raise

    def call(self, work: Coroutine[Any, Any, R]) -> R:
        """Run `work` on the connection's thread, and wait for it."""
        try:
            return self.thread.call(work)
        except tqasync.Error as error:
            raise RuntimeError(str(error)) from error

    async def run(self, work: Coroutine[Any, Any, R]) -> R:
        """As `call`, for a caller on an event loop."""
        try:
            return await self.thread.run(work, "this TransferQueue client is closed")
        except tqasync.Error as error:
            raise RuntimeError(str(error)) from error

    async def rpc(
        self,
        method: Callable[Concatenate[IndexService, P], Coroutine[Any, Any, R]],
        *arguments: P.args,
        **keywords: P.kwargs,
    ) -> R:
        """Run `method` on the index service, and return its result."""
        request = cloudpickle.dumps((method, arguments, keywords))
        try:
            async with http.post(self._session, self._address, self.info.path, request) as response:
                reply = await response.read()
        except tqasync.Disconnected as error:
            raise RuntimeError(
                f"the TransferQueue controller at {self._address.endpoint} cannot be reached: "
                "it was closed, or the process that called init() has ended"
            ) from error
        result: R
        failure, result = pickle.loads(reply)
        if failure:
            raise RuntimeError(f"the TransferQueue controller refused this call: {failure}")
        return result

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self) -> None:
        self._finalizer()

    async def _open(self, stack: AsyncExitStack) -> None:
        queue = await stack.enter_async_context(tqasync.connect(self.info.queue))
        self.store = Store(queue, self.info.row_limit)
        self.batcher = KeyedPutBatcher(self.store)
        self._address = Address.parse(self.info.index_service)
        self._session = http.open_session(Settings.load().connect_timeout)
        stack.push_async_callback(self._session.close)


def call_pair(prepare: Callable[P, PendingCall[R]]) -> CallPair[P, R]:
    """Make the calls `name` and `async_name` from `_name`, which runs in the caller's thread.

    An async call with large CUDA tensors runs it on another, so that their copy blocks no loop.
    Small puts stay on the caller's, which keeps them in order.
    """

    def blocking(*arguments: P.args, **keywords: P.kwargs) -> R:
        return ShimConnection.call(*prepare(*arguments, **keywords))

    async def awaitable(*arguments: P.args, **keywords: P.kwargs) -> R:
        if cuda_bytes((arguments, keywords)) <= MAX_SMALL_BYTES:
            return await ShimConnection.run(*prepare(*arguments, **keywords))
        streams = current_streams((arguments, keywords))
        on_streams = partial(call_on_streams, streams, partial(prepare, *arguments, **keywords))
        return await ShimConnection.run(*await _prepare_on_thread(on_streams))

    owner, name = prepare.__qualname__.removesuffix(prepare.__name__), prepare.__name__.lstrip("_")
    for function, public_name in ((blocking, name), (awaitable, f"async_{name}")):
        update_wrapper(function, prepare)
        # Pickle finds a function by these names.
        function.__name__, function.__qualname__ = public_name, owner + public_name
    return blocking, awaitable


async def _prepare_on_thread(prepare: Callable[[], PendingCall[R]]) -> PendingCall[R]:
    """Prepare a call on another thread. If this is cancelled, the call is never made."""
    preparing = asyncio.create_task(ThreadPool().run(prepare))
    try:
        await asyncio.wait([preparing])
    except asyncio.CancelledError:
        preparing.add_done_callback(_discard)
        raise
    return preparing.result()


def _discard(preparing: asyncio.Task[PendingCall[Any]]) -> None:
    if not (preparing.cancelled() or preparing.exception()):
        preparing.result()[1].close()
