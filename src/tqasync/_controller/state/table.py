"""Stores a partition's row metadata in NumPy columns."""

import copy
from collections.abc import Collection, Hashable, Iterable
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tqasync._controller.state.cells import CellStore
from tqasync._controller.state.cells import Mask as Mask
from tqasync._controller.state.cells import Slots as Slots
from tqasync._schema import nested_in
from tqasync._wire import Cells
from tqasync.protocols import Ids

_SMALLEST = 256


class Table:
    """Columns of row metadata. Rows lie in slots in id order, so a binary search finds one.

    A removed row leaves a hole until `append` or `remove` packs the table. That moves rows: hold
    on to ids, never to slots or arrays.
    """

    def __init__(self) -> None:
        self.ids: Ids = np.zeros(_SMALLEST, np.int64)
        self.alive: Mask = np.zeros(_SMALLEST, bool)
        self.columns: dict[Hashable, NDArray[Any]] = {}
        """Further values per row, each made when first needed, starting as 0 or None."""

        self.column_bytes = 0  # of one row, in all columns
        self.object_columns = 0
        self.fields: dict[str, int] = {}
        self._sorted_fields: list[str] = []
        self.cells = CellStore(_SMALLEST, self.fields)
        self.optional: set[str] = set()
        """The fields that every row counts as having: a row without a cell has None there."""

        self.end = 0
        self.rows = 0
        self.placed = 0
        """The place of the next row. Places count a partition's own rows, and ids those of all."""

    def column(self, name: Hashable, dtype: DTypeLike) -> NDArray[Any]:
        if (column := self.columns.get(name)) is None:
            column = self.columns[name] = _blank((len(self.ids),), np.dtype(dtype))
            self.column_bytes += column.itemsize
            self.object_columns += column.dtype.hasobject
        return column

    def drop_column(self, name: Hashable) -> None:
        """Forget a column of numbers, if it exists."""
        if (column := self.columns.pop(name, None)) is not None:
            self.column_bytes -= column.itemsize

    def values(self, name: Hashable, slots: Slots) -> list[Any] | None:
        """Some rows of a column, or None if no row ever had a value in it."""
        column = self.columns.get(name)
        return None if column is None else column[slots].tolist()

    def add_fields(self, names: Iterable[str]) -> None:
        for name in names:
            self.fields.setdefault(name, len(self.fields))
        self._sorted_fields = sorted(self.fields)

    def leaves(self, wanted: str) -> list[str]:
        """The fields that asking for `wanted` selects: itself, or all that are nested in it."""
        if wanted in self.fields:
            return [wanted]
        return sorted(nested_in(wanted, self._sorted_fields), key=self.fields.__getitem__)

    def append(self, first_id: int, names: Collection[str], cells: Cells) -> slice:
        """Add rows with these cells of these fields, and return their slots."""
        count = len(cells)
        if self.end + count > len(self.ids):
            self._pack(count, names)
        slots = slice(self.end, self.end + count)
        self.ids[slots] = first_id if count == 1 else np.arange(first_id, first_id + count)
        self.alive[slots] = True
        if first_id != self.placed:
            self.column("gap", np.int64)[slots] = first_id - self.placed
        self.placed += count
        self.end += count
        self.rows += count
        self.cells.write(slots, names, cells, self.rows)
        return slots

    def remove(self, slots: Slots) -> None:
        self.alive[slots] = False
        self.rows -= len(slots)
        self.cells.remove(slots)
        if self.end > 4 * max(self.rows, _SMALLEST):
            self._pack()

    def take_all(self) -> Self:
        """Remove all rows at once. They stay in the table that this returns, in the same arrays."""
        old = copy.copy(self)
        self.end = self.rows = 0
        self._pack()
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
        return self.cells.read(slots, names)

    def having(self, slots: Slots, names: Iterable[str]) -> Mask:
        """Which of these rows have all these fields."""
        return self.cells.having(slots, [name for name in names if name not in self.optional])

    def _pack(self, room: int = 0, written: Collection[str] = ()) -> None:
        """Move the live rows to new arrays, without holes and with space for `room` more."""
        keep = self.live()
        size = max(2 * len(keep), len(keep) + room, _SMALLEST)

        def moved(old: NDArray[Any]) -> NDArray[Any]:
            new = _blank((size,), old.dtype)
            old.take(keep, axis=0, out=new[: len(keep)], mode="clip")
            return new

        self.ids, self.alive = moved(self.ids), moved(self.alive)
        self.cells = self.cells.packed(keep, size, room, written)
        self.columns = {name: moved(column) for name, column in self.columns.items()}
        self.end = len(keep)


def _blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    # Pages of zeros cost no memory until a row lands in them.
    return np.empty(shape, dtype) if dtype.hasobject else np.zeros(shape, dtype)
