"""A line of row ids that costs eight bytes a row."""

import numpy as np

from tqasync.protocols import Ids

_SMALLEST = 1024


class IdDeque:
    """A double-ended queue from whose middle ids can be struck, all in amortised constant time.

    A struck id stays in the buffer until it is passed, or until the struck outnumber the rest.
    It is never added again, since a row that is gone is gone for good.
    """

    def __init__(self) -> None:
        self._buffer: Ids = np.empty(_SMALLEST, np.int64)
        self._head = self._tail = 0
        self._struck: set[int] = set()

    def __len__(self) -> int:
        return self._tail - self._head - len(self._struck)

    def listed(self) -> Ids:
        ids = self._buffer[self._head : self._tail]
        return ids[~np.isin(ids, np.fromiter(self._struck, np.int64))] if self._struck else ids

    def append(self, ids: Ids) -> None:
        if self._tail + len(ids) > len(self._buffer):
            self._move(before=0, after=len(ids))
        self._buffer[self._tail : self._tail + len(ids)] = ids
        self._tail += len(ids)

    def prepend(self, ids: Ids) -> None:
        if len(ids) > self._head:
            self._move(before=len(ids) + len(self) // 8, after=0)
        self._buffer[self._head - len(ids) : self._head] = ids
        self._head -= len(ids)

    def strike(self, ids: Ids) -> None:
        if np.array_equal(self._buffer[self._head : self._tail][: len(ids)], ids):
            self._head += len(ids)  # rows mostly leave oldest first
        else:
            self._struck.update(ids.tolist())
        if len(self._struck) >= len(self):
            self._move(before=0, after=0)

    def take(self, count: int) -> Ids:
        """Remove the first ids, up to `count`."""
        if not self._struck:
            start, self._head = self._head, min(self._head + count, self._tail)
            return self._buffer[start : self._head].copy()
        taken = self._buffer[:0].copy()
        while missing := min(count - len(taken), len(self)):
            ids = self._buffer[self._head : self._head + missing]
            self._head += missing
            if struck := self._struck and self._struck.intersection(ids.tolist()):
                self._struck -= struck
                ids = ids[~np.isin(ids, list(struck))]
            taken = np.concatenate([taken, ids])
        return taken

    def _move(self, *, before: int, after: int) -> None:
        ids, self._struck = self.listed(), set()
        self._buffer = np.empty(max(before + 2 * (len(ids) + after), _SMALLEST), np.int64)
        self._head, self._tail = before, before + len(ids)
        self._buffer[self._head : self._tail] = ids
