"""Runs a client on a thread of its own, and a stream on that client, for callers that block.

`tqasync.sync` and the loader are both built on these.
"""

import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from tensordict import TensorDict

from tqasync._async.portal import LoopThread
from tqasync._client.context import ClientContext
from tqasync._client.streaming.stream import Stream
from tqasync._codec.cuda_streams import wait_for_tensors
from tqasync.meta import BatchMeta

P = ParamSpec("P")
R = TypeVar("R")


class ClientThread:
    """A client and the thread that runs it. It closes, at the latest, when it is collected."""

    def __init__(self, connect: Callable[[], Coroutine[Any, Any, ClientContext]]) -> None:
        self.thread = LoopThread("tqasync-client")
        try:
            self.client = self.thread.call(connect())
        except BaseException:
            self.thread.stop()
            raise
        self.finalizer = weakref.finalize(self, _shut_down, self.thread, self.client)

    def close(self, *, lost: bool = False) -> None:
        if self.finalizer.detach():
            _shut_down(self.thread, self.client, lost=lost)


def _shut_down(thread: LoopThread, client: ClientContext, *, lost: bool | None = None) -> None:
    """Close a client. Without `lost` it was dropped, or the interpreter is exiting."""
    if lost is None:
        lost = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
    thread.stop_after(lambda: client.aclose(lost=lost))


class BlockingContext:
    """The blocking form of an async context manager. It keeps the client open while it lives."""

    def __init__(self, owner: ClientThread, counterpart: Any) -> None:
        self._owner = owner
        self._thread = owner.thread
        self._async = counterpart

    def __repr__(self) -> str:
        return repr(self._async)

    def __enter__(self) -> Self:
        self._thread.call(self._async.__aenter__())
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._thread.call(self._async.__aexit__(*exc_info))


class BlockingClosable(BlockingContext):
    """The wrapper of an object with `aclose`. Once the client has closed, so has that object."""

    def __exit__(self, *exc_info: Any) -> None:
        if self._owner.finalizer.alive:
            super().__exit__(*exc_info)

    def close(self) -> None:
        """Do what `aclose` does: a stream gives back every row that is not acked."""
        if self._owner.finalizer.alive:
            self._thread.call(self._async.aclose())


def wrap(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]], *, reads_tensors: bool = False
) -> Callable[Concatenate[BlockingContext, P], R]:
    """Wrap an async method, so that it runs on the wrapper's thread while the caller blocks.

    That thread lacks the caller's CUDA streams, so a method that `reads_tensors` first waits here.
    """

    @wraps(method)
    def call(self: BlockingContext, /, *args: P.args, **kwargs: P.kwargs) -> R:
        if reads_tensors:
            wait_for_tensors((args, kwargs))
        return self._thread.call(method(self._async, *args, **kwargs))

    return call


class BlockingStream(BlockingClosable):
    """A `Stream` for `for` and `with`. It prefetches between calls."""

    _async: Stream

    def __init__(self, owner: ClientThread, stream: Stream) -> None:
        super().__init__(owner, stream)
        # The loop's thread may hold on to the async stream for a moment longer than this one lives.
        weakref.finalize(self, stream._abandon).atexit = False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[TensorDict, BatchMeta]:
        return self._next(None)

    def _next(self, transform: Callable[[Any], Any] | None) -> tuple[Any, BatchMeta]:
        """Wait for a batch, and take it on this thread, so that Ctrl-C cannot drop it on the way.

        A batch that `transform` may have changed in place cannot be taken again. So an exception
        then leaves the stream, as it would from a `with` block.
        """
        while self._thread.call(self._async._prepare()):
            try:
                if item := self._async._take(transform):
                    return item
            except BaseException as error:
                if transform:
                    self.__exit__(type(error), error, None)
                raise
        raise StopIteration

    def state_dict(self) -> dict[str, Any]:
        """As `tqasync.Stream.state_dict`."""
        return self._async.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `tqasync.Stream.load_state_dict`, and the task has moved when this returns."""
        self._async.load_state_dict(state_dict)
        self._thread.call(self._async._load())

    ack = wrap(Stream.ack)
    release = wrap(Stream.release)
