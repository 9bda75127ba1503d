"""The blocking twins of `Queue`, `Group`, `Stream` and `Feed`, each run on its queue's thread."""

import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping
from functools import wraps
from types import TracebackType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar

from tensordict import TensorDict

from tqasync._api import queue
from tqasync._async.tasks import LoopThread
from tqasync._client.context import ClientContext, is_failure
from tqasync._client.streaming import stream
from tqasync._client.streaming.arguments import takes_arguments_of
from tqasync._client.streaming.options import StreamOptions
from tqasync._client.streaming.position import PositionTracker
from tqasync._client.streaming.prefetch import Fetch
from tqasync._client.writes.put import Group as AsyncGroup
from tqasync._codec.inputs import wait_for_current_stream
from tqasync._feeds.feed import Feed as AsyncFeed
from tqasync._feeds.feed import FeedOptions
from tqasync.meta import BatchMeta

if TYPE_CHECKING:
    from tqasync._api.manager import DatasetManager


P = ParamSpec("P")
R = TypeVar("R")
T = TypeVar("T", bound="AsyncFeed | DatasetManager")


class _Twin(Protocol):
    """A blocking object: its async counterpart, and the thread on which that runs."""

    _thread: LoopThread

    @property
    def _async(self) -> Any: ...


def _blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Twin, P], R]:
    """Wrap an async method, so that it runs on the twin's thread while the caller blocks."""

    @wraps(method)
    def call(self: _Twin, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._thread.call(method(self._async, *args, **kwargs))

    return call


def _blocking_write(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Twin, P], R]:
    """Wrap a method that reads tensors. The loop's thread lacks the caller's CUDA stream."""

    @wraps(method)
    def call(self: _Twin, /, *args: P.args, **kwargs: P.kwargs) -> R:
        wait_for_current_stream((args, kwargs))
        return self._thread.call(method(self._async, *args, **kwargs))

    return call


class Queue:
    """`tqasync.Queue` without `await`. Any thread may call it, one with a running loop too."""

    def __init__(self, start: Callable[[], Coroutine[Any, Any, queue.Queue]]) -> None:
        self._thread = LoopThread("tqasync-client")
        try:
            self._async = self._thread.call(start())
        except BaseException:
            self._thread.stop()
            raise
        self._finalizer = weakref.finalize(self, _shut_down, self._thread, self._async._client)

    def __repr__(self) -> str:
        return repr(self._async)

    @property
    def address(self) -> str:
        """What other processes pass to `connect`. It holds the token, so keep it out of logs."""
        return self._async.address

    @property
    def page_url(self) -> str:
        """A link to the live page. It holds the token too."""
        return self._async.page_url

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._finalizer.detach():
            _shut_down(self._thread, self._async._client, lost=is_failure(error))

    def close(self) -> None:
        """Give back what open streams hold, and disconnect. An embedded controller stops."""
        self.__exit__(None, None, None)

    @takes_arguments_of(StreamOptions)
    def stream(self, options: StreamOptions) -> "Stream":
        """As `tqasync.Queue.stream`, for `for` and `with`."""
        return Stream(self, options)

    @takes_arguments_of(FeedOptions)
    def feed(self, options: FeedOptions) -> "Feed":
        """As `tqasync.Queue.feed`, for `with`."""
        return Feed(self, AsyncFeed(self._async._client, self._async._address, options))

    def group(
        self,
        partition: str,
        key: str | int,
        *,
        consumes: BatchMeta | None = None,
        timeout: float | None = None,
    ) -> "Group":
        """As `tqasync.Queue.group`, for `with`."""
        return Group(self, self._async.group(partition, key, consumes=consumes, timeout=timeout))

    declare = _blocking(queue.Queue.declare)
    put = _blocking_write(queue.Queue.put)
    update = _blocking_write(queue.Queue.update)
    ack = _blocking(queue.Queue.ack)
    release = _blocking(queue.Queue.release)
    find = _blocking(queue.Queue.find)
    get = _blocking(queue.Queue.get)
    seal = _blocking(queue.Queue.seal)
    clear = _blocking(queue.Queue.clear)
    delete = _blocking(queue.Queue.delete)
    status = _blocking(queue.Queue.status)
    checkpoint = _blocking(queue.Queue.checkpoint)
    restore = _blocking(queue.Queue.restore)
    drop_group = _blocking(queue.Queue.drop_group)
    set_version = _blocking(queue.Queue.set_version)
    wait_version = _blocking(queue.Queue.wait_version)


class Group:
    """`tqasync.Group` without `await`."""

    def __init__(self, owner: Queue, twin: AsyncGroup) -> None:
        self._owner = owner
        self._thread = owner._thread
        self._async = twin
        self.partition, self.key = twin.partition, twin.key

    def __repr__(self) -> str:
        return repr(self._async)

    @property
    def version(self) -> int:
        return self._async.version

    def __enter__(self) -> Self:
        self._thread.call(self._async.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._thread.call(self._async.__aexit__(kind, error, traceback))

    put = _blocking_write(AsyncGroup.put)


class Stream:
    """`tqasync.Stream` without `await`. It keeps its queue open, and prefetches between calls."""

    def __init__(
        self,
        owner: Queue,
        options: StreamOptions,
        fetch: Fetch | None = None,
        locate: stream.Locate | None = None,
        tracker: PositionTracker | None = None,
    ) -> None:
        self._owner = owner
        self._thread = owner._thread
        self._async = stream.Stream(owner._async._client, options, fetch, locate, tracker)
        # The loop's thread may hold on to the async stream for a moment longer than this one lives.
        weakref.finalize(self, self._async._abandon).atexit = False

    def __repr__(self) -> str:
        return repr(self._async)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[TensorDict, BatchMeta]:
        # Taken on this thread, so that Ctrl-C cannot drop a batch on its way over.
        while self._thread.call(self._async._prepare()):
            if item := self._async._take():
                return item
        raise StopIteration

    def __enter__(self) -> Self:
        self._thread.call(self._async.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._owner._finalizer.alive:
            self._thread.call(self._async.__aexit__(kind, error, traceback))

    def close(self) -> None:
        """Give back every row that is not acked, those of the last batch too."""
        if self._owner._finalizer.alive:
            self._thread.call(self._async.aclose())

    def state_dict(self) -> dict[str, Any]:
        """As `tqasync.Stream.state_dict`."""
        return self._async.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Move the task to a saved position, and resume there. The current step is given back."""
        self._async.load_state_dict(state_dict)
        self._thread.call(self._async._load())

    ack = _blocking(stream.Stream.ack)
    release = _blocking(stream.Stream.release)


class FeedingTwin(Generic[T]):
    """Enters and closes the async `Feed` or `DatasetManager` behind a blocking one."""

    def __init__(self, owner: Queue, twin: T) -> None:
        self._owner = owner
        self._thread = owner._thread
        self._async = twin

    def __repr__(self) -> str:
        return repr(self._async)

    def __enter__(self) -> Self:
        self._thread.call(self._async.__aenter__())
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def close(self) -> None:
        """Stop the workers, as `aclose` does."""
        if self._owner._finalizer.alive:
            self._thread.call(self._async.aclose())


class Feed(FeedingTwin[AsyncFeed]):
    """`tqasync.Feed` without `await`. Async sources and transforms run on the queue's thread."""

    def __init__(self, owner: Queue, twin: AsyncFeed) -> None:
        super().__init__(owner, twin)
        self.partition = twin.partition

    @property
    def rows(self) -> int:
        return self._async.rows

    @property
    def total(self) -> int | None:
        return self._async.total

    def state_dict(self) -> dict[str, Any]:
        """As `tqasync.Feed.state_dict`."""
        return self._async.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `tqasync.Feed.load_state_dict`."""
        self._async.load_state_dict(state_dict)

    def wait(self, timeout: float | None = None) -> None:
        """As `tqasync.Feed.wait`."""
        self._thread.call(self._async.wait(timeout))


def _shut_down(thread: LoopThread, client: ClientContext, *, lost: bool | None = None) -> None:
    """Close a queue. Without `lost` it was dropped, or the interpreter is exiting."""
    if thread.inherited:
        return
    if lost is None:
        lost = hasattr(sys, "last_value") and not threading.main_thread().is_alive()
    thread.stop_after(client.aclose(lost=lost))
