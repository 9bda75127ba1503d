"""Work that follows the number of rows, done a little at a time between other requests."""

from collections import deque
from collections.abc import Iterator
from itertools import islice
from typing import Final, TypeAlias

Chore: TypeAlias = Iterator[None]
"""A generator that yields after each slice of its work."""

SLICE: Final = 2048
"""Rows. A slice takes about as long as a few small requests."""

_AT_ONCE = 4  # slices


def slices(length: int) -> Iterator[slice]:
    return (slice(start, min(start + SLICE, length)) for start in range(0, length, SLICE))


class IncrementalWork:
    """A chore is no fact, and need not outlive its process."""

    def __init__(self) -> None:
        self._due: deque[Chore] = deque()

    def __bool__(self) -> bool:
        return bool(self._due)

    def start(self, chore: Chore) -> None:
        """A short one is over when this returns."""
        if _lasts(chore, _AT_ONCE):
            self.add(chore)

    def add(self, chore: Chore) -> None:
        self._due.append(chore)

    def go_on(self) -> None:
        if self._due and not _lasts(self._due[0], 1):
            self._due.popleft()


def _lasts(chore: Chore, count: int) -> bool:
    return len(list(islice(chore, count))) == count
