"""Stores a partition's row metadata in NumPy columns."""

import copy
from collections.abc import Collection, Hashable, Iterable
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tqasync._schema import nested_in
from tqasync._wire import BLOB, CELL_WORDS, Cells
from tqasync.protocols import Ids

Slots: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]

_SMALLEST = 256


class Table:
    """Columns of row metadata. Rows lie in slots in id order, so a binary search finds one.

    A removed row leaves a hole until `append` or `remove` packs the table. That moves rows: hold
    on to ids, never to slots or arrays.
    """

    def __init__(self) -> None:
        self.ids: Ids = np.zeros(_SMALLEST, np.int64)
        self.alive: Mask = np.zeros(_SMALLEST, bool)
        self.cells: Cells = np.zeros((_SMALLEST, 0, CELL_WORDS), np.uint32)
        self.columns: dict[Hashable, NDArray[Any]] = {}
        """Further values per row, each made when first needed, starting as 0 or None."""

        self.fields: dict[str, int] = {}
        self._sorted_fields: list[str] = []
        self.optional: set[str] = set()
        """The fields that every row counts as having: a row without a cell has None there."""

        self.end = 0
        self.rows = 0
        self.placed = 0
        """The place of the next row. Places count a partition's own rows, and ids those of all."""

    def column(self, name: Hashable, dtype: DTypeLike) -> NDArray[Any]:
        if (column := self.columns.get(name)) is None:
            column = self.columns[name] = _blank((len(self.ids),), np.dtype(dtype))
        return column

    def values(self, name: Hashable, slots: Slots) -> list[Any] | None:
        """Some rows of a column, or None if no row ever had a value in it."""
        column = self.columns.get(name)
        return None if column is None else column[slots].tolist()

    def add_fields(self, names: Iterable[str]) -> None:
        for name in names:
            self.fields.setdefault(name, len(self.fields))
        self._sorted_fields = sorted(self.fields)
        cells = np.zeros((len(self.ids), len(self.fields), CELL_WORDS), np.uint32)
        cells[: self.end, : self.cells.shape[1]] = self.cells[: self.end]
        self.cells = cells

    def leaves(self, wanted: str) -> list[str]:
        """The fields that asking for `wanted` selects: itself, or all that are nested in it."""
        if wanted in self.fields:
            return [wanted]
        return sorted(nested_in(wanted, self._sorted_fields), key=self.fields.__getitem__)

    def indexes(self, names: Iterable[str]) -> list[int]:
        return [self.fields[name] for name in names]

    def append(self, first_id: int, count: int) -> slice:
        if self.end + count > len(self.ids):
            self._pack(room=count)
        slots = slice(self.end, self.end + count)
        self.ids[slots] = first_id if count == 1 else np.arange(first_id, first_id + count)
        self.alive[slots] = True
        if first_id != self.placed:
            self.column("gap", np.int64)[slots] = first_id - self.placed
        self.placed += count
        self.end += count
        self.rows += count
        return slots

    def remove(self, slots: Slots) -> None:
        self.alive[slots] = False
        self.rows -= len(slots)
        if self.end > 4 * max(self.rows, _SMALLEST):
            self._pack(room=0)

    def take_all(self) -> Self:
        """Remove all rows at once. They stay in the table that this returns, in the same arrays."""
        old = copy.copy(self)
        self.end = self.rows = 0
        self._pack(room=0)
        return old

    def search(self, ids: Ids) -> tuple[Slots, Mask]:
        """The slot of each id, and whether a live row is really there."""
        slots = self.ids[: max(self.end - 1, 0)].searchsorted(ids)
        return slots, (self.ids[slots] == ids) & self.alive[slots]

    def slots_of(self, ids: Ids) -> Slots:
        """The slots of those ids that are still here."""
        slots = self.ids[: max(self.end - 1, 0)].searchsorted(ids)
        # Usually all are, which bytes tell in half the time that masks take.
        if self.ids[slots].tobytes() == ids.tobytes() and 0 not in self.alive[slots].tobytes():
            return slots
        return slots[self.search(ids)[1]]

    def live(self, first_id: int = 0, last_id: int | None = None) -> Slots:
        """The slots of the live rows whose ids lie in this range, ends included."""
        ids = self.ids[: self.end]
        start = int(ids.searchsorted(first_id))
        stop = self.end if last_id is None else int(ids.searchsorted(last_id, "right"))
        alive = self.alive[start:stop]
        return alive.nonzero()[0] + start if 0 in alive.tobytes() else np.arange(start, stop)

    def places(self, slots: Slots) -> Ids:
        gaps = self.columns.get("gap")
        return self.ids[slots] if gaps is None else self.ids[slots] - gaps[slots]

    def names(self, slots: Slots) -> tuple[list[int], list[str | None]]:
        """The ids and keys by which an error names these rows."""
        return self.ids[slots].tolist(), self.values("key", slots) or [None] * len(slots)

    def first(self) -> int:
        """The slot of the oldest row, if there is any."""
        return int(self.alive.argmax())

    def cells_at(self, slots: Slots, names: Collection[str]) -> Cells:
        cells = self.cells.take(slots, axis=0)
        return cells if self.is_all(names) else cells.take(self.indexes(names), axis=1)

    def is_all(self, names: Collection[str]) -> bool:
        """Whether these are all the fields, in the table's order."""
        return tuple(names) == tuple(self.fields)

    def having(self, slots: Slots, names: Iterable[str]) -> Mask:
        """Which of these rows have all these fields."""
        needed = [self.fields[name] for name in names if name not in self.optional]
        return np.asarray(self.cells[:, :, BLOB][slots[:, None], needed].all(axis=1))

    def _pack(self, room: int) -> None:
        """Move the live rows to new arrays, without holes and with space for `room` more."""
        keep = self.live()
        size = max(2 * len(keep), len(keep) + room, _SMALLEST)

        def moved(old: NDArray[Any]) -> NDArray[Any]:
            new = _blank((size, *old.shape[1:]), old.dtype)
            old.take(keep, axis=0, out=new[: len(keep)], mode="clip")
            return new

        self.ids, self.alive, self.cells = moved(self.ids), moved(self.alive), moved(self.cells)
        self.columns = {name: moved(column) for name, column in self.columns.items()}
        self.end = len(keep)


def _blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    # Pages of zeros cost no memory until a row lands in them.
    return np.empty(shape, dtype) if dtype.hasobject else np.zeros(shape, dtype)
