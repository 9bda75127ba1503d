"""A partition's global indexes and consumption marks."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import tqasync


@dataclass
class SavedIndexTable:
    """A roster by key, since a restored queue may give its rows other ids.

    Checkpoints pickle it: its module, its name and its attributes' names are stored.
    """

    indexes: dict[str, int]
    reserved: list[int]
    consumed: dict[str, set[int]]


class IndexTable:
    """Keyed calls pass the actor by, so it learns of their rows only by looking at the queue.

    An index stands for a row's id, not for its key: a key that is cleared and put again is a new
    row, which no task has consumed.
    """

    def __init__(self, allocate: Callable[[int], range], reservation: int) -> None:
        self._allocate = allocate
        self._reservation = reservation
        self.index_of: dict[int, int] = {}  # by id
        self.rows: dict[int, tuple[int, str]] = {}  # by index: the id and the key
        self.reserved: deque[int] = deque()
        self.consumed: defaultdict[str, set[int]] = defaultdict(set)
        self.complete = False
        """Whether the queue is known to hold no row of this partition that is not listed here."""

    def add(self, rows: tqasync.BatchMeta, indexes: Mapping[str, int] | None = None) -> None:
        """Number the rows that are new, in their order, but for keys that `indexes` names."""
        for id, key in zip(rows.ids, rows.keys, strict=True):
            if id not in self.index_of and key is not None:
                index = indexes[key] if indexes and key in indexes else self._next_index()
                self.index_of[id], self.rows[index] = index, (id, key)

    def match(self, everything: tqasync.BatchMeta) -> None:
        self.remove(self.index_of.keys() - set(everything.ids))
        self.add(everything)
        self.complete = True

    def remove(self, ids: Iterable[int]) -> None:
        gone = [self.index_of.pop(id) for id in ids if id in self.index_of]
        for index in gone:
            del self.rows[index]
        for marks in self.consumed.values():
            marks.difference_update(gone)

    def indexes(self) -> list[int]:
        """With those that are reserved for rows yet to come."""
        return sorted([*self.rows, *self.reserved])

    def save(self) -> SavedIndexTable:
        indexes = {key: index for index, (_, key) in self.rows.items()}
        return SavedIndexTable(indexes, list(self.reserved), dict(self.consumed))

    def load(self, saved: SavedIndexTable, everything: tqasync.BatchMeta) -> Self:
        if saved.indexes or saved.reserved:
            self._reservation = 0
        self.reserved = deque(saved.reserved)
        self.add(everything, saved.indexes)
        self.consumed.update({task: it & self.rows.keys() for task, it in saved.consumed.items()})
        return self

    def _next_index(self) -> int:
        if self._reservation:
            self.reserved.extend(self._allocate(self._reservation))
            self._reservation = 0
        return self.reserved.popleft() if self.reserved else self._allocate(1)[0]
