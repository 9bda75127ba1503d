"""A loader's workers: one thread that fetches batches in order, and others that process them.

A fetch consumes rows. Worker processes would each fetch at their own pace, and lose what they hold
at a `break`. These threads put it in the dataset's buffer, where the next loop finds it.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count
from typing import Any, NamedTuple, TypeAlias

from tqasync.integrations.transfer_queue._indexed import TooFewRows

Batch: TypeAlias = tuple[Any, Any]


class Workers(NamedTuple):
    number: int
    prefetch_factor: int
    initializer: Callable[[int], None] | None


class ReadAhead:
    def __init__(
        self,
        workers: Workers,
        buffer: list[Batch],
        fetch: Callable[[int, threading.Event], Batch | None],
        process: Callable[[Batch], Any],
    ) -> None:
        self._buffer = buffer
        self._fetch = fetch
        self._process = process
        self._depth = workers.number * workers.prefetch_factor
        ids = count()

        def initialize() -> None:
            if workers.initializer:
                workers.initializer(next(ids))

        self._pool = ThreadPoolExecutor(workers.number, "transfer-queue-worker", initialize)
        self._processed: dict[int, Future[list[Any]]] = {}  # fetched here, and not yet taken
        self._changed = threading.Condition()
        self._stop = threading.Event()
        self._thread: threading.Thread | None = None
        self._running = False
        self._closed = False
        self._ended = False  # whether a fetch that the consumer was waiting for has found the end
        self._failure: BaseException | None = None
        self._wanted = 0  # how many batches the consumer has asked for

    @property
    def unread(self) -> int:
        return len(self._processed)

    def take(self, index: int) -> list[Any] | None:
        """The micro-batches of this batch, or None at the end."""
        self._ended = False
        # The thread also stops at an end that it saw ahead of time, which more rows may since have
        # put off, and at the `pause` of an older loop that is collected only now.
        while not self._closed:
            if self._stop.is_set():
                self._join()
            with self._changed:
                self._wanted = index + 1
                self._changed.notify_all()
                if not self._running and self._failure is None:
                    self._start()
                self._changed.wait_for(lambda: index < len(self._buffer) or not self._running)
                if index < len(self._buffer):
                    parts = self._processed.pop(index, None) or self._submit(self._buffer[index])
                    break
                failure, self._failure = self._failure, None
                if failure:
                    raise failure
                if self._ended:
                    return None
        else:
            return None
        return parts.result()

    def pause(self) -> None:
        """Fetch no more until the next `take`. A hook that is running is not waited for."""
        with self._changed:
            self._stop.set()
            self._changed.notify_all()

    def close(self) -> None:
        self._closed = True
        self.pause()
        self._join()
        self._pool.shutdown(cancel_futures=True)

    def _start(self) -> None:
        self._running = True
        self._thread = threading.Thread(target=self._run, name="transfer-queue-fetch", daemon=True)
        self._thread.start()

    def _join(self) -> None:
        if self._thread:
            self._thread.join()
        self._stop.clear()

    def _submit(self, batch: Batch) -> Future[list[Any]]:
        return self._pool.submit(lambda: list(self._process(batch)))

    def _run(self) -> None:
        try:
            while self._has_room() and self._fetch_next():
                pass
        except BaseException as error:  # noqa: BLE001 - the consumer raises it, in its turn
            self._failure = error
        finally:
            with self._changed:
                self._running = False
                self._changed.notify_all()

    def _has_room(self) -> bool:
        with self._changed:
            self._changed.wait_for(
                lambda: self._stop.is_set() or len(self._buffer) < self._wanted + self._depth
            )
            return not self._stop.is_set()

    def _fetch_next(self) -> bool:
        index = len(self._buffer)
        awaited = index < self._wanted
        try:
            batch = self._fetch(index, self._stop)
        except TooFewRows:
            if awaited:
                raise
            return True  # the wait counts only from when the consumer asks
        with self._changed:
            if batch is None:
                self._ended = awaited and not self._stop.is_set()
            else:
                self._buffer.append(batch)
                self._processed[index] = self._submit(batch)
                self._changed.notify_all()
        return batch is not None
