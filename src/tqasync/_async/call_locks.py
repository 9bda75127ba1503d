"""Keeps the calls of one function apart, where several threads make them."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import ismethod
from typing import Any
from weakref import WeakSet, WeakValueDictionary

logger = logging.getLogger("tqasync.feeds.hand")


class CallLock:
    """A lock that can be taken from an abandoned call, since that may never return."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object = None
        self._abandoned: WeakSet[object] = WeakSet()  # callers

    @contextmanager
    def hold(self, caller: object, grace: float) -> Iterator[None]:
        """Wait for the call under way: for at most `grace` seconds once it has been abandoned."""
        with self._changed:
            self._abandoned.discard(caller)
            while self._holder is not None:
                holder = self._holder
                notified = self._changed.wait(grace if holder in self._abandoned else None)
                if not notified and self._holder is holder:
                    logger.warning(
                        "a transform's call for a feed that has timed out or closed has not "
                        "returned within %.3g s more, so another feed's calls now overlap it",
                        grace,
                    )
                    break
            self._holder = caller
            self._changed.notify_all()
        try:
            yield
        finally:
            with self._changed:
                if self._holder is caller:
                    self._holder = None
                    self._changed.notify_all()

    def abandon(self, caller: object) -> None:
        """Note that nobody wants the result of the call that a caller makes, or waits to make."""
        with self._changed:
            self._abandoned.add(caller)
            self._changed.notify_all()


class CallLocks:
    """One `CallLock` for each function."""

    def __init__(self) -> None:
        self._guard = threading.Lock()
        self._locks: WeakValueDictionary[tuple[int, ...], CallLock] = WeakValueDictionary()

    def of(self, function: Callable[..., Any]) -> CallLock:
        """The function's lock. Keep the function for as long as the lock: its `id` is the key."""
        # Each look-up of a method makes a new object.
        parts = (function.__self__, function.__func__) if ismethod(function) else (function,)
        with self._guard:
            return self._locks.setdefault(tuple(map(id, parts)), CallLock())
