"""The blocking API: the same `Queue`, `Writer`, `Group`, `Stream`, `Feed` and manager, unawaited.

It is safe from any thread, and inside a running loop. Each call has the arguments and errors of
its async counterpart, and Ctrl-C leaves behind what cancelling that would.
"""

import inspect
import re
import threading
from collections.abc import Callable, Coroutine, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, Self, TypeVar, Unpack

from tqasync._api import connect as api
from tqasync._api import manager, queue
from tqasync._api.rendezvous import TIMEOUT
from tqasync._api.rendezvous import rendezvous as async_rendezvous
from tqasync._async.portal import call_on_new_loop
from tqasync._client import buffered
from tqasync._client import put as writes
from tqasync._client.context import ClientContext, is_failure
from tqasync._client.streaming import blocking
from tqasync._client.streaming.blocking import BlockingContext, ClientThread
from tqasync._client.streaming.options import lists_keywords
from tqasync._client.writes.arguments import Tags, Versions
from tqasync._client.writes.shared_values import Shared
from tqasync._codec.cuda_streams import wait_for_tensors
from tqasync._codec.inputs import Data
from tqasync._feeds import feed as feeds
from tqasync._feeds.config import DataConfig
from tqasync._settings import ConnectSettings, OpenSettings, StrPath
from tqasync.errors import ConfigError
from tqasync.protocols import SamplerFactory

__all__ = [
    "DatasetManager", "Feed", "Group", "Queue", "Stream", "Writer", "connect", "open", "rendezvous"
]  # fmt: skip

P = ParamSpec("P")
T = TypeVar("T")


class Group(BlockingContext):
    """`tqasync.Group` without `await`."""

    _async: writes.Group

    def __init__(self, owner: ClientThread, group: writes.Group) -> None:
        super().__init__(owner, group)
        self.partition, self.key = group.partition, group.key

    @property
    def version(self) -> int:
        """As `tqasync.Group.version`."""
        return self._async.version

    def __enter__(self) -> Self:
        wait_for_tensors(self._async._shared)  # the client's thread lacks the caller's CUDA streams
        return super().__enter__()

    put = blocking.wrap(writes.Group.put, reads_tensors=True)


class Writer(BlockingContext):
    """`tqasync.Writer` without `await`. Any number of threads may share it."""

    _async: buffered.Writer

    def __init__(self, owner: ClientThread, writer: buffered.Writer) -> None:
        super().__init__(owner, writer)
        self.partition = writer.partition

    def put(
        self,
        data: Data | None = None,
        *,
        keys: Sequence[str] | None = None,
        tags: Tags | None = None,
        groups: Sequence[str | int] | None = None,
        group_size: int | None = None,
        version: Versions | None = None,
        shared: Shared | None = None,
    ) -> None:
        """As `tqasync.Writer.put`. After Ctrl-C it has added all of its rows or none."""
        self._async._put_blocking(self._call, data, keys, tags, groups, group_size, version, shared)

    def flush(self) -> None:
        """As `tqasync.Writer.flush`."""
        self._call(self._async.flush())

    def __exit__(self, *exc_info: Any) -> None:
        if not self._thread.inherited:
            self._call(self._async.__aexit__(*exc_info))

    def _call(self, work: Coroutine[Any, Any, None]) -> None:
        """Run a call, even once the queue has closed: it may have unwritten rows to hand back."""
        if self._owner.finalizer.alive:
            self._thread.call(work)
        else:
            call_on_new_loop("tqasync-closed-writer", work)


class Stream(blocking.BlockingStream):
    """`tqasync.Stream` without `await`. It keeps its queue open, and prefetches between calls."""


class Feed(blocking.BlockingClosable):
    """`tqasync.Feed` without `await`. Async sources and transforms run on the queue's thread."""

    _async: feeds.Feed

    def __init__(self, owner: ClientThread, counterpart: feeds.Feed) -> None:
        super().__init__(owner, counterpart)
        self.partition = counterpart.partition

    @property
    def rows(self) -> int:
        """As `tqasync.Feed.rows`."""
        return self._async.rows

    @property
    def total(self) -> int | None:
        """As `tqasync.Feed.total`."""
        return self._async.total

    def state_dict(self) -> dict[str, Any]:
        """As `tqasync.Feed.state_dict`."""
        return self._async.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As `tqasync.Feed.load_state_dict`."""
        self._async.load_state_dict(state_dict)

    def reweight(self, weights: Iterable[float]) -> None:
        """As `tqasync.Feed.reweight`."""
        self._async.reweight(weights)

    wait = blocking.wrap(feeds.Feed.wait)


def _returning(
    wrapper: Callable[[ClientThread, Any], T], method: Callable[Concatenate[Any, P], object]
) -> Callable[Concatenate[BlockingContext, P], T]:
    """Wrap a method that returns an async object, so that it returns that object's `wrapper`."""

    @wraps(method)
    def call(self: BlockingContext, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return wrapper(self._owner, method(self._async, *args, **kwargs))

    call.__doc__ = re.sub(r"async (with|for)\b", r"\1", method.__doc__ or "")
    vars(call)["__signature__"] = inspect.signature(method).replace(return_annotation=wrapper)
    return call


class Queue(BlockingContext):
    """`tqasync.Queue` without `await`. Any thread may call it, one with a running loop too."""

    _async: queue.Queue

    def __init__(self, start: Callable[[], Coroutine[Any, Any, queue.Queue]]) -> None:
        async def connect() -> ClientContext:
            self._async = await start()
            return self._async._client

        owner = ClientThread(connect)
        super().__init__(owner, self._async)

    @property
    def address(self) -> str:
        """As `tqasync.Queue.address`."""
        return self._async.address

    @property
    def page_url(self) -> str:
        """As `tqasync.Queue.page_url`."""
        return self._async.page_url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._owner.close(lost=is_failure(exc_info[1]))

    def close(self) -> None:
        """Give back what open streams hold, and disconnect. An embedded controller stops."""
        self._owner.close()

    stream = _returning(Stream, queue.Queue.stream)
    feed = _returning(Feed, queue.Queue.feed)
    writer = _returning(Writer, queue.Queue.writer)
    group = _returning(Group, queue.Queue.group)
    declare = blocking.wrap(queue.Queue.declare)
    put = blocking.wrap(queue.Queue.put, reads_tensors=True)
    update = blocking.wrap(queue.Queue.update, reads_tensors=True)
    ack = blocking.wrap(queue.Queue.ack)
    release = blocking.wrap(queue.Queue.release)
    find = blocking.wrap(queue.Queue.find)
    get = blocking.wrap(queue.Queue.get)
    seal = blocking.wrap(queue.Queue.seal)
    clear = blocking.wrap(queue.Queue.clear)
    delete = blocking.wrap(queue.Queue.delete)
    status = blocking.wrap(queue.Queue.status)
    checkpoint = blocking.wrap(queue.Queue.checkpoint)
    restore = blocking.wrap(queue.Queue.restore)
    drop_group = blocking.wrap(queue.Queue.drop_group)
    set_version = blocking.wrap(queue.Queue.set_version)
    wait_version = blocking.wrap(queue.Queue.wait_version)


def _opening_first(
    method: Callable[Concatenate[BlockingContext, P], T],
) -> Callable[Concatenate["DatasetManager", P], T]:
    """Wrap a manager's method, so that it opens a manager that has not been entered."""

    @wraps(method)
    def call(self: "DatasetManager", /, *args: P.args, **kwargs: P.kwargs) -> T:
        self._open()
        return method(self, *args, **kwargs)

    return call


class DatasetManager(blocking.BlockingClosable):
    """`tqasync.DatasetManager` for a queue of `tqasync.sync`.

    Use it in a `with` block. Without one it opens with its first shard, and lasts until `close` or
    until its queue closes.
    """

    _async: manager.DatasetManager

    def __init__(
        self,
        tq: Queue,
        datasets: Mapping[str, Any],
        config: DataConfig | None = None,
        world_size: int = 1,
        *,
        worker_node_ids: Sequence[str] | None = None,
        key: str | None = None,
    ) -> None:
        if not isinstance(tq, Queue):
            raise ConfigError(
                f"expected a queue of tqasync.sync, not {tq!r}; an async queue goes with "
                "tqasync.DatasetManager"
            )
        counterpart = manager.DatasetManager(
            tq._async, datasets, config, world_size, worker_node_ids=worker_node_ids, key=key
        )
        super().__init__(tq._owner, counterpart)
        self._lock = threading.Lock()
        self._state: Literal["new", "open", "closed"] = "new"

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self.close()

    def close(self) -> None:
        """Stop every worker, as `tqasync.DatasetManager.aclose` does."""
        self._state = "closed"
        super().close()

    def _open(self) -> None:
        with self._lock:
            if self._state == "closed":
                raise ConfigError(f"{self!r} is not open any more: build another")
            if self._state == "new":
                super().__enter__()
                self._state = "open"

    get_dataset_shard = _opening_first(blocking.wrap(manager.DatasetManager.get_dataset_shard))


@lists_keywords
def open(
    storage: StrPath | None = None,
    *,
    samplers: Mapping[str, SamplerFactory] | None = None,
    **settings: Unpack[OpenSettings],
) -> Queue:
    """Start a queue, as `tqasync.open` does. Use it in a `with` block, or call its `close`."""
    return Queue(api.open(storage, samplers=samplers, **settings).start)


@lists_keywords
def connect(address: str | None = None, **settings: Unpack[ConnectSettings]) -> Queue:
    """Join a queue, as `tqasync.connect` does. Use it in a `with` block, or call its `close`."""
    return Queue(api.connect(address, **settings).start)


@lists_keywords
def rendezvous(
    storage: StrPath | None = None,
    *,
    samplers: Mapping[str, SamplerFactory] | None = None,
    timeout: float | None = TIMEOUT,
    **settings: Unpack[OpenSettings],
) -> Queue:
    """Give all ranks of a torchrun job one queue, as `tqasync.rendezvous` does.

    Use it in a `with` block, or call its `close`.
    """
    return Queue(async_rendezvous(storage, samplers=samplers, timeout=timeout, **settings).start)
