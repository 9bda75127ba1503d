"""Maps one partition's rows to global indexes, and records which tasks have consumed them."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import tqasync


@dataclass
class SavedIndexTable:
    """An `IndexTable` by key, since a restored queue may give its rows other ids.

    Checkpoints pickle this class, so its path and its attributes' names are part of their format.
    """

    indexes: dict[str, int]
    reserved: list[int]
    consumed: dict[str, set[int]]


class IndexTable:
    """One partition's global indexes: those in use, those reserved, and those consumed.

    Keyed calls bypass the index service, which finds their rows only by listing the queue.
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
        """Give new rows the next indexes, in order, or the index that `indexes` has for a key."""
        for id, key in zip(rows.ids, rows.keys, strict=True):
            if id not in self.index_of and key is not None:
                index = indexes[key] if indexes and key in indexes else self._next_index()
                self.index_of[id], self.rows[index] = index, (id, key)

    def sync(self, all_rows: tqasync.BatchMeta) -> None:
        """Make the table list exactly these rows."""
        self.remove(self.index_of.keys() - set(all_rows.ids))
        self.add(all_rows)
        self.complete = True

    def remove(self, ids: Iterable[int]) -> None:
        removed = [self.index_of.pop(id) for id in ids if id in self.index_of]
        for index in removed:
            del self.rows[index]
        for consumed in self.consumed.values():
            consumed.difference_update(removed)

    def indexes(self) -> list[int]:
        """All indexes in order, with those that are reserved for rows yet to come."""
        return sorted([*self.rows, *self.reserved])

    def save(self) -> SavedIndexTable:
        indexes = {key: index for index, (_, key) in self.rows.items()}
        return SavedIndexTable(indexes, list(self.reserved), dict(self.consumed))

    def load(self, saved: SavedIndexTable, all_rows: tqasync.BatchMeta) -> None:
        if saved.indexes or saved.reserved:
            self._reservation = 0
        self.reserved = deque(saved.reserved)
        self.add(all_rows, saved.indexes)
        for task, indexes in saved.consumed.items():
            self.consumed[task] = indexes & self.rows.keys()

    def _next_index(self) -> int:
        if self._reservation:
            self.reserved.extend(self._allocate(self._reservation))
            self._reservation = 0
        return self.reserved.popleft() if self.reserved else self._allocate(1)[0]
