"""Stores a partition's row metadata in NumPy columns."""

import copy
from collections.abc import Collection, Hashable, Iterable
from typing import Any, Final, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tqasync._controller.state.cells import CellStore
from tqasync._controller.state.cells import Mask as Mask
from tqasync._controller.state.cells import Slots as Slots
from tqasync._controller.state.incremental_work import SLICE, slices
from tqasync._schema import nested_in
from tqasync._wire import Cells
from tqasync.protocols import Ids

_SMALLEST = 256
_MAX_BUFFERED = 128  # rows

_DTYPES: Final[dict[str, DTypeLike]] = {
    "key": object, "tags": object, "group": object, "version": np.int64, "gap": np.int64,
}  # fmt: skip
"""The columns in which a row may get a value as it is appended."""


class _AppendBuffer:
    """Appends of the same fields that have their slots, and are not yet in the arrays."""

    __slots__ = ("cells", "names", "shifts", "start", "values")

    def __init__(self, start: int, names: Collection[str]) -> None:
        self.start = start
        self.names = names
        self.cells: list[Cells] = []
        self.shifts: list[int] = []  # for each append, its rows' ids less their slots
        self.values: dict[str, list[Any]] = {}  # by column, from `start` on


class Table:
    """Columns of row metadata. Rows lie in slots in id order, so a binary search finds one.

    A removed row leaves a hole until `append` or `remove` packs the table. That moves rows: hold
    on to ids, never to slots or arrays.

    Small appends are buffered, so that many share one set of NumPy calls. The arrays are reached
    only through properties that first fold the buffer into them, so no reader misses a row.
    """

    def __init__(self) -> None:
        self._ids: Ids = np.zeros(_SMALLEST, np.int64)
        self._alive: Mask = np.zeros(_SMALLEST, bool)
        self._columns: dict[Hashable, NDArray[Any]] = {}
        self.fields: dict[str, int] = {}
        self._sorted_fields: list[str] = []
        self._cells = CellStore(_SMALLEST, self.fields)
        self._buffer: _AppendBuffer | None = None
        # The last lookup, until a row leaves or moves. Forming a step looks its rows up many times.
        self._last_ids: bytes | None = None
        self._last_slots: Slots = np.empty(0, np.intp)
        self.optional: set[str] = set()
        """The fields that every row counts as having: a row without a cell has None there."""

        self.end = 0
        self.rows = 0
        self.placed = 0
        """The place of the next row. Places count a partition's own rows, and ids those of all."""

    @property
    def ids(self) -> Ids:
        if self._buffer:
            self._fold(self._buffer)
        return self._ids

    @property
    def alive(self) -> Mask:
        if self._buffer:
            self._fold(self._buffer)
        return self._alive

    @property
    def cells(self) -> CellStore:
        if self._buffer:
            self._fold(self._buffer)
        return self._cells

    @property
    def columns(self) -> dict[Hashable, NDArray[Any]]:
        """Further values per row, each made when first needed, starting as 0 or None."""
        if self._buffer:
            self._fold(self._buffer)
        return self._columns

    def column(self, name: Hashable, dtype: DTypeLike) -> NDArray[Any]:
        if (column := self.columns.get(name)) is None:
            column = self.columns[name] = _blank((len(self.ids),), np.dtype(dtype))
        return column

    def drop_column(self, name: Hashable) -> None:
        """Forget a column, if it exists."""
        self.columns.pop(name, None)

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

    def append(self, first_id: int, names: Collection[str], cells: Cells) -> None:
        """Add rows with these cells of these fields. Neither may change afterwards."""
        count, buffer = len(cells), self._buffer
        if self.end + count > len(self._ids):
            self._pack(count, names)
            buffer = None
        elif buffer and buffer.names is not names and tuple(buffer.names) != tuple(names):
            self._fold(buffer)
            buffer = None
        if buffer is None:
            buffer = self._buffer = _AppendBuffer(self.end, names)
        buffer.cells.append(cells)
        buffer.shifts.append(first_id - self.end)
        gap = first_id - self.placed
        self.placed += count
        self.end += count
        self.rows += count
        if self.end - buffer.start > _MAX_BUFFERED:
            self._fold(buffer)
        if gap:
            self.set_appended("gap", count, gap)

    def set_appended(self, name: str, count: int, values: list[Any] | int) -> None:
        """Give the `count` rows of the last append a value each, or all the same, in a column."""
        if (buffer := self._buffer) is None:
            self.column(name, _DTYPES[name])[self.end - count : self.end] = values
            return
        column = buffer.values.setdefault(name, [])
        if skipped := self.end - count - buffer.start - len(column):
            column += [None if _DTYPES[name] is object else 0] * skipped
        column += [values] * count if isinstance(values, int) else values

    def _fold(self, buffer: _AppendBuffer) -> None:
        """Move the buffered rows into the arrays."""
        self._buffer = None
        start, end, parts, shifts = buffer.start, self.end, buffer.cells, buffer.shifts
        if end - start == 1 == len(parts):
            self._ids[start] = start + shifts[0]
        elif shifts[0] == shifts[-1]:  # no other partition has had an id in between
            ids, first = self._ids[start:end], start + shifts[0]
            for part in slices(len(ids)):  # fresh pages for one large `arange` would cost more
                ids[part] = np.arange(first + part.start, first + part.stop)
        else:
            self._ids[start:end] = np.arange(start, end) + np.repeat(shifts, list(map(len, parts)))
        self._alive[start:end] = True
        cells = parts[0] if len(parts) == 1 else np.concatenate(parts)
        self._cells.write(slice(start, end), buffer.names, cells, self.rows)
        for name, values in buffer.values.items():
            self.column(name, _DTYPES[name])[start : start + len(values)] = values

    def remove(self, slots: Slots) -> None:
        self.alive[slots] = False
        self._last_ids = None
        self.rows -= len(slots)
        self.cells.remove(slots)
        if self.end > 4 * max(self.rows, _SMALLEST):
            self._pack()

    def take_all(self) -> Self:
        """Remove all rows at once. They stay in the table that this returns, in the same arrays."""
        if self._buffer:
            self._fold(self._buffer)
        old = copy.copy(self)
        self.end = self.rows = 0
        self._pack()
        return old

    def without_sparse_cells(self) -> Self:
        """A table to read that shares this one's arrays, where rows keep their slots if removed."""
        columns, other = dict(self.columns), copy.copy(self)
        other._columns, other._cells = columns, self.cells.dense_part()
        return other

    def search(self, ids: Ids) -> tuple[Slots, Mask]:
        """The slot of each id, and whether a live row is really there."""
        slots = self.ids[: max(self.end - 1, 0)].searchsorted(ids)
        return slots, (self.ids[slots] == ids) & self.alive[slots]

    def slots_of(self, ids: Ids) -> Slots:
        """The slots of those ids that are still here. The caller must not change the array."""
        if len(ids) > SLICE:
            return self._slots_of_many(ids)
        if (packed := ids.tobytes()) == self._last_ids:
            return self._last_slots
        own = self.ids
        slots = own[: max(self.end - 1, 0)].searchsorted(ids)
        # Usually all are, which bytes tell in half the time that masks take.
        if own[slots].tobytes() == packed and 0 not in self.alive[slots].tobytes():
            self._last_ids, self._last_slots = packed, slots
            return slots
        return slots[self.search(ids)[1]]

    def _slots_of_many(self, ids: Ids) -> Slots:
        own = self.ids[: self.end]
        start = int(own.searchsorted(ids[0]))
        if np.array_equal(own[start : start + len(ids)], ids):  # as with a put's or a `find`'s
            return self.live(ids[0], ids[-1])
        slots, found = self.search(ids)
        return slots[found]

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
        # A large append gets some to spare, or the next small one would move all its rows again.
        size = max(2 * len(keep), len(keep) + room + room // 4, _SMALLEST)

        def moved(old: NDArray[Any]) -> NDArray[Any]:
            new = _blank((size,), old.dtype)
            old.take(keep, axis=0, out=new[: len(keep)], mode="clip")
            return new

        self._ids, self._alive = moved(self.ids), moved(self.alive)
        self._cells = self.cells.packed(keep, size, room, written)
        self._columns = {name: moved(column) for name, column in self.columns.items()}
        self.end, self._last_ids = len(keep), None


def _blank(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    # Pages of zeros cost no memory until a row lands in them.
    return np.empty(shape, dtype) if dtype.hasobject else np.zeros(shape, dtype)
