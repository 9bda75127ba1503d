"""`Feed` without `await`."""

from types import TracebackType
from typing import TYPE_CHECKING, Self

from tqasync.feeds import feed

if TYPE_CHECKING:
    from tqasync.client.blocking import Queue


class Feed:
    """`tqasync.Feed` without `await`. Async sources and transforms run on the queue's thread."""

    def __init__(self, owner: "Queue", twin: feed.Feed) -> None:
        self._owner = owner
        self._thread = owner._thread
        self._async = twin
        self.partition = twin.partition

    def __repr__(self) -> str:
        return repr(self._async)

    @property
    def rows(self) -> int:
        return self._async.rows

    @property
    def total(self) -> int | None:
        return self._async.total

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
        """Stop the workers. Rows that are in stay in the partition."""
        if self._owner._finalizer.alive:
            self._thread.call(self._async.aclose())

    def wait(self, timeout: float | None = None) -> None:
        """As `tqasync.Feed.wait`."""
        self._thread.call(self._async.wait(timeout))
