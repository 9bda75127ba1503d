"""The blocking API: the same `Queue`, `Group`, `Stream`, `Feed` and manager without `await`.

It is safe from any thread, and inside a running loop. Each call has the arguments and errors of
its async counterpart, and Ctrl-C leaves behind what cancelling that would.
"""

from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, Self, Unpack

from tqasync._api import connect as api
from tqasync._api import manager, queue
from tqasync._client import put as writes
from tqasync._client.context import ClientContext, is_failure
from tqasync._client.settings import ConnectSettings, OpenSettings, StrPath
from tqasync._client.streaming import stream as streams
from tqasync._client.streaming.arguments import lists_keywords, takes_arguments_of
from tqasync._client.streaming.blocking import (
    BlockingStream,
    ClientThread,
    ClosableTwin,
    Twin,
    blocking,
)
from tqasync._client.streaming.options import StreamOptions
from tqasync._feeds import feed as feeds
from tqasync._feeds.config import DataConfig
from tqasync.errors import ConfigError
from tqasync.meta import BatchMeta
from tqasync.protocols import SamplerFactory

__all__ = ["DatasetManager", "Feed", "Group", "Queue", "Stream", "connect", "open"]


class Group(Twin):
    """`tqasync.Group` without `await`."""

    _async: writes.Group

    def __init__(self, owner: ClientThread, group: writes.Group) -> None:
        super().__init__(owner, group)
        self.partition, self.key = group.partition, group.key

    @property
    def version(self) -> int:
        """As `tqasync.Group.version`."""
        return self._async.version

    put = blocking(writes.Group.put, reads_tensors=True)


class Stream(BlockingStream):
    """`tqasync.Stream` without `await`. It keeps its queue open, and prefetches between calls."""


class Feed(ClosableTwin):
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

    wait = blocking(feeds.Feed.wait)


class Queue(Twin):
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
        """What other processes pass to `connect`. It holds the token, so keep it out of logs."""
        return self._async.address

    @property
    def page_url(self) -> str:
        """A link to the live page. It holds the token too."""
        return self._async.page_url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: Any) -> None:
        self._owner.close(lost=is_failure(exc_info[1]))

    def close(self) -> None:
        """Give back what open streams hold, and disconnect. An embedded controller stops."""
        self._owner.close()

    @takes_arguments_of(StreamOptions)
    def stream(self, options: StreamOptions) -> Stream:
        """As `tqasync.Queue.stream`, for `for` and `with`."""
        return Stream(self._owner, streams.Stream(self._async._client, options))

    @takes_arguments_of(feeds.FeedOptions)
    def feed(self, options: feeds.FeedOptions) -> Feed:
        """As `tqasync.Queue.feed`, for `with`."""
        return Feed(self._owner, feeds.Feed(self._async._client, self._async._address, options))

    def group(
        self,
        partition: str,
        key: str | int,
        *,
        consumes: BatchMeta | None = None,
        timeout: float | None = None,
    ) -> Group:
        """As `tqasync.Queue.group`, for `with`."""
        group = self._async.group(partition, key, consumes=consumes, timeout=timeout)
        return Group(self._owner, group)

    declare = blocking(queue.Queue.declare)
    put = blocking(queue.Queue.put, reads_tensors=True)
    update = blocking(queue.Queue.update, reads_tensors=True)
    ack = blocking(queue.Queue.ack)
    release = blocking(queue.Queue.release)
    find = blocking(queue.Queue.find)
    get = blocking(queue.Queue.get)
    seal = blocking(queue.Queue.seal)
    clear = blocking(queue.Queue.clear)
    delete = blocking(queue.Queue.delete)
    status = blocking(queue.Queue.status)
    checkpoint = blocking(queue.Queue.checkpoint)
    restore = blocking(queue.Queue.restore)
    drop_group = blocking(queue.Queue.drop_group)
    set_version = blocking(queue.Queue.set_version)
    wait_version = blocking(queue.Queue.wait_version)


class DatasetManager(ClosableTwin):
    """`tqasync.DatasetManager` for a queue of `tqasync.sync`, and for `with`."""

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

    get_dataset_shard = blocking(manager.DatasetManager.get_dataset_shard)


@lists_keywords
def open(
    storage: StrPath | None = None,
    *,
    samplers: Mapping[str, SamplerFactory] | None = None,
    **settings: Unpack[OpenSettings],
) -> Queue:
    """As `tqasync.open`. Use the queue in a `with` block, or call its `close`."""
    return Queue(api.open(storage, samplers=samplers, **settings).start)


@lists_keywords
def connect(address: str | None = None, **settings: Unpack[ConnectSettings]) -> Queue:
    """As `tqasync.connect`. Use the queue in a `with` block, or call its `close`."""
    return Queue(api.connect(address, **settings).start)
