"""Stores the cells of a table's rows, so that a field costs only about as many rows as have it."""

import copy
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tqasync._wire import BLOB, CELL_WORDS, SIZE, Cells

Slots: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]

_FEW_CELLS = 1 << 14
"""A table of up to this many rows times fields keeps every field dense, which is quicker."""

_PROMOTE, _DEMOTE = 2, 4
"""A field turns dense once one row in the first number has it, and sparse below the second."""


class Entries(NamedTuple):
    """Cells in coordinate form. `rows` indexes the slots that they were read from, or go to."""

    rows: NDArray[np.intp]
    fields: NDArray[np.uint32]
    cells: NDArray[np.uint32]

    @classmethod
    def of(cls, cells: Cells, fields: list[int]) -> Self:
        """The cells of a dense block that have a value."""
        rows, columns = cells[..., BLOB].nonzero()
        return cls(rows, np.array(fields, np.uint32)[columns], cells[rows, columns])

    def part(self, index: Mask | Slots) -> "Entries":
        return Entries(self.rows[index], self.fields[index], self.cells[index])

    def merged(self, other: "Entries") -> "Entries":
        """Both sets of entries, in the order of their rows."""
        both = Entries(
            np.concatenate([self.rows, other.rows]),
            np.concatenate([self.fields, other.fields]),
            np.concatenate([self.cells, other.cells]),
        )
        return both.part(both.rows.argsort(kind="stable"))


_NO_ENTRIES = Entries.of(np.zeros((0, 0, CELL_WORDS), np.uint32), [])


class SparseCells:
    """Cells in compressed sparse rows: each slot has a range of one pool, at 20 bytes a cell.

    A changed row gets a new range at the pool's end. A full pool is rebuilt without the old ones.
    """

    def __init__(self, slots: int) -> None:
        self._starts = np.zeros(slots, np.intp)
        self._counts = np.zeros(slots, np.uint32)
        self._fields, self._cells = _NO_ENTRIES.fields, _NO_ENTRIES.cells
        self._end = 0

    def read(self, slots: Slots) -> Entries:
        rows, positions = self._positions(slots)
        return Entries(rows, self._fields[positions], self._cells[positions])

    def replace(self, slots: Slots, entries: Entries) -> None:
        """Give these slots exactly these entries, which must be in the order of their rows."""
        self._counts[slots] = 0
        size = len(entries.rows)
        if self._end + size > len(self._fields):
            self._compact(room=size)
        counts = np.bincount(entries.rows, minlength=len(slots))
        self._starts[slots], self._counts[slots] = self._end + counts.cumsum() - counts, counts
        added = slice(self._end, self._end + size)
        self._fields[added], self._cells[added] = entries.fields, entries.cells
        self._end += size

    def set_size(self, field: int, size: int) -> None:
        self._cells[self._fields == field, SIZE] = size

    def occupied(self) -> Slots:
        """The slots that have any cell."""
        return self._counts.nonzero()[0]

    def _positions(self, slots: Slots) -> tuple[Slots, Slots]:
        """For each cell of these slots, the index of its slot among them, and its position."""
        rows = self._counts[slots].nonzero()[0]
        counts = self._counts[slots[rows]].astype(np.intp)
        shifts = self._starts[slots[rows]] - (counts.cumsum() - counts)
        return rows.repeat(counts), np.arange(counts.sum()) + shifts.repeat(counts)

    def _compact(self, room: int) -> None:
        slots = self.occupied()
        entries = self.read(slots)
        # Finding the occupied slots scans them all, so the spare room grows with their number too.
        size = (len(entries.rows) + room) * 3 // 2 + len(self._counts) // 16
        self._fields = np.zeros(size, np.uint32)
        self._cells = np.zeros((size, CELL_WORDS), np.uint32)
        self._end = 0
        self.replace(slots, entries)


class CellStore:
    """The cells of a table's slots. A field that most rows have is dense, and any other sparse.

    A missing cell reads as zeros. Fields turn dense as they are written, and sparse when packed.
    """

    def __init__(self, slots: int, fields: dict[str, int]) -> None:
        """`fields` gives each field's index. The table owns it, and adds to it."""
        self._fields = fields
        self.dense: Cells = np.zeros((slots, 0, CELL_WORDS), np.uint32)
        self.dense_columns: dict[str, int] = {}
        """The column of each dense field, in the order of the fields."""

        self._dense_names: tuple[str, ...] = ()
        self._sparse: SparseCells | None = None
        self._sparse_rows: dict[int, int] = {}  # by field: the live rows that have a sparse cell
        self.sparse_count = 0

    # Reading

    def read(self, slots: Slots, names: Collection[str]) -> Cells:
        """The cells of these fields. A slot may be named many times."""
        if tuple(names) == self._dense_names:
            return self.dense.take(slots, axis=0)
        columns = [self.dense_columns[name] for name in names if name in self.dense_columns]
        if len(slots) * len(self._dense_names) <= _FEW_CELLS:  # quicker, but copies every field
            dense = self.dense.take(slots, axis=0).take(columns, axis=1)
        else:
            dense = self.dense[slots[:, None], columns]
        if len(columns) == len(names):
            return dense
        distinct, inverse = np.unique(slots, return_inverse=True)
        entries = self.sparse_entries(distinct)
        wanted = self._positions_in(names)[entries.fields]
        kept = wanted >= 0
        cells = np.zeros((len(distinct), len(names), CELL_WORDS), np.uint32)
        cells[entries.rows[kept], wanted[kept]] = entries.cells[kept]
        cells = cells[inverse]
        cells[:, [name in self.dense_columns for name in names]] = dense
        return cells

    def sparse_entries(self, slots: Slots) -> Entries:
        return self._sparse.read(slots) if self._sparse else _NO_ENTRIES

    def entries(self, slots: Slots) -> Entries:
        """Every cell that these rows have."""
        dense = Entries.of(self.dense[slots], self._indexes(self._dense_names))
        return dense.merged(self._sparse.read(slots)) if self._sparse else dense

    def having(self, slots: Slots, names: Collection[str]) -> Mask:
        """Which of these rows have all these fields."""
        columns = self.dense_columns
        dense = [columns[name] for name in names if name in columns]
        found = np.asarray(self.dense[:, :, BLOB][slots[:, None], dense].all(axis=1))
        if len(dense) < len(names):
            sparse, entries = set(names).difference(columns), self.sparse_entries(slots)
            rows = entries.rows[self._positions_in(sparse)[entries.fields] >= 0]
            found &= np.bincount(rows, minlength=len(slots)) == len(sparse)
        return found

    def count(self, slots: Slots) -> list[int]:
        """For each field, how many of these rows have it."""
        dense = (self.dense[slots, :, BLOB] != 0).sum(axis=0)
        if len(dense) == len(self._fields):
            return list(dense.tolist())
        counts = np.bincount(self.sparse_entries(slots).fields, minlength=len(self._fields))
        counts[self._indexes(self._dense_names)] = dense
        return list(counts.tolist())

    def blobs(self, slots: Slots) -> NDArray[np.uint32]:
        """The blob number of every cell of these rows, and 0 for some of the missing ones."""
        numbers = self.dense.take(slots, axis=0)[..., BLOB]
        if self._sparse is None:
            return numbers
        return np.concatenate([numbers.ravel(), self._sparse.read(slots).cells[:, BLOB]])

    def using(self, slots: Slots, blobs: list[int]) -> Mask:
        """Which of these rows have a cell in one of these blobs."""
        found = np.asarray(np.isin(self.dense[slots, :, BLOB], blobs).any(axis=1))
        entries = self.sparse_entries(slots)
        found[entries.rows[np.isin(entries.cells[:, BLOB], blobs)]] = True
        return found

    def dense_part(self) -> Self:
        """A store to read that shares this one's dense cells, and has no others."""
        other = copy.copy(self)
        other._sparse = None
        return other

    # Changing

    def write(self, slots: Slots | slice, names: Collection[str], cells: Cells, rows: int) -> None:
        """Set these fields of distinct slots, in a table that has this many live rows."""
        if tuple(names) == self._dense_names:
            self.dense[slots] = cells
            return
        if sparse := [name for name in names if name not in self.dense_columns]:
            self._promote([name for name in sparse if self._is_common(name, len(cells), rows)])
            sparse = [name for name in sparse if name not in self.dense_columns]
        if sparse:
            slots = np.arange(slots.start, slots.stop) if isinstance(slots, slice) else slots
            is_dense = np.array([name in self.dense_columns for name in names])
            self.write_sparse(slots, Entries.of(cells[:, ~is_dense], self._indexes(sparse)))
            cells = cells[:, is_dense]
        columns = [self.dense_columns[name] for name in names if name in self.dense_columns]
        self.dense[slots if isinstance(slots, slice) else slots[:, None], columns] = cells

    def write_sparse(self, slots: Slots, new: Entries) -> None:
        """Set some cells of fields that are not dense, and keep the rows' others."""
        if len(new.rows):
            self._sparse = self._sparse or SparseCells(len(self.dense))
            old, width = self._sparse.read(slots), len(self._fields)
            replaced = np.isin(old.rows * width + old.fields, new.rows * width + new.fields)
            self._tally(old.fields[replaced], -1)
            self._tally(new.fields, 1)
            self._sparse.replace(slots, old.part(~replaced).merged(new))

    def copy_from(self, source: "CellStore", source_slots: Slots, slots: Slots, rows: int) -> None:
        """As `write`, with all the cells of rows of a store whose fields have the same indexes."""
        self.write(slots, source._dense_names, source.dense.take(source_slots, axis=0), rows)
        if len((entries := source.sparse_entries(source_slots)).rows):
            self.write_sparse(slots, self._write_dense(slots, entries))

    def set_size(self, name: str, size: int) -> None:
        """Give every cell of a field this size."""
        if (column := self.dense_columns.get(name)) is not None:
            self.dense[self.dense[:, column, BLOB] != 0, column, SIZE] = size
        elif self._sparse:
            self._sparse.set_size(self._fields[name], size)

    def remove(self, slots: Slots) -> None:
        """Drop the sparse cells of rows that leave. Their dense cells go at the next packing."""
        if self._sparse and len((entries := self._sparse.read(slots)).rows):
            self._tally(entries.fields, -1)
            self._sparse.replace(slots[entries.rows], _NO_ENTRIES)

    def packed(self, keep: Slots, size: int, room: int, written: Collection[str]) -> "CellStore":
        """A new store of `size` slots that starts with these rows.

        `room` rows with the `written` fields are about to be added.
        """
        names, rows = self._dense_names, len(keep) + room
        staying = dict(self.dense_columns)
        if rows * len(names) > _FEW_CELLS:
            for name, column in self.dense_columns.items():
                count = room if name in written else 0
                if _DEMOTE * count < rows:
                    count += int(np.count_nonzero(self.dense[keep, column, BLOB]))
                if _DEMOTE * count < rows:
                    del staying[name]
        new = CellStore(size, self._fields)
        new._set_dense(staying)
        entries = self.sparse_entries(keep)
        if len(staying) == len(names):
            self.dense.take(keep, axis=0, out=new.dense[: len(keep)], mode="clip")
        else:
            new.dense[: len(keep)] = self.dense[keep[:, None], list(staying.values())]
            leaving = [name for name in names if name not in staying]
            entries = entries.merged(Entries.of(self.read(keep, leaving), self._indexes(leaving)))
        if len(entries.rows):
            slots, rows_among = np.unique(entries.rows, return_inverse=True)
            new.write_sparse(slots, entries._replace(rows=rows_among))
        return new

    def _is_common(self, name: str, added: int, rows: int) -> bool:
        count = self._sparse_rows.get(self._fields[name], 0) + added
        return _PROMOTE * count >= rows or rows * len(self._fields) <= _FEW_CELLS

    def _promote(self, names: list[str]) -> None:
        """Make these fields dense."""
        if not names:
            return
        old, before = self.dense, self._dense_names
        self._set_dense(sorted([*before, *names], key=self._fields.__getitem__))
        used = np.flatnonzero(old[..., BLOB].any(axis=1))
        end = used[-1] + 1 if len(used) else 0  # the pages beyond cost no memory until written
        self.dense[:end, [self.dense_columns[name] for name in before]] = old[:end]
        if self._sparse and not self._sparse_rows.keys().isdisjoint(self._indexes(names)):
            slots = self._sparse.occupied()
            self._sparse.replace(slots, self._write_dense(slots, self._sparse.read(slots)))
            for field in self._indexes(names):
                self.sparse_count -= self._sparse_rows.pop(field, 0)
        if not self._sparse_rows:
            self._sparse = None

    def _write_dense(self, slots: Slots, entries: Entries) -> Entries:
        """Set those of these cells whose fields are dense, and return the others."""
        columns = self._positions_in(self._dense_names)[entries.fields]
        dense = entries.part(columns >= 0)
        self.dense[slots[dense.rows], columns[columns >= 0]] = dense.cells
        return entries.part(columns < 0)

    def _set_dense(self, names: Iterable[str]) -> None:
        """Start an empty dense array with these fields."""
        self._dense_names = tuple(names)
        self.dense_columns = {name: column for column, name in enumerate(self._dense_names)}
        self.dense = np.zeros((len(self.dense), len(self._dense_names), CELL_WORDS), np.uint32)

    def _tally(self, fields: NDArray[np.uint32], sign: int) -> None:
        self.sparse_count += sign * len(fields)
        distinct, counts = np.unique(fields, return_counts=True)
        for field, count in zip(distinct.tolist(), counts.tolist(), strict=True):
            if total := self._sparse_rows.pop(field, 0) + sign * count:
                self._sparse_rows[field] = total

    def _indexes(self, names: Iterable[str]) -> list[int]:
        return [self._fields[name] for name in names]

    def _positions_in(self, names: Collection[str]) -> NDArray[np.intp]:
        """For each field's index, its position among these names, or -1."""
        positions = np.full(len(self._fields), -1)
        positions[self._indexes(names)] = np.arange(len(names))
        return positions
