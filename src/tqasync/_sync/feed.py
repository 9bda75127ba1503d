"""`Feed` without `await`, and the life that it shares with a blocking `DatasetManager`."""

from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from tqasync._feeds import feed

if TYPE_CHECKING:
    from tqasync._api import manager
    from tqasync._sync.queue import Queue

T = TypeVar("T", bound="feed.Feed | manager.DatasetManager")


class FeedingTwin(Generic[T]):
    """Enters and closes the async `Feed` or `DatasetManager` behind a blocking one."""

    def __init__(self, owner: "Queue", twin: T) -> None:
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


class Feed(FeedingTwin[feed.Feed]):
    """`tqasync.Feed` without `await`. Async sources and transforms run on the queue's thread."""

    def __init__(self, owner: "Queue", twin: feed.Feed) -> None:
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
