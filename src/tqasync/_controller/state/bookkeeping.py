"""Estimates the controller's own memory for rows and steps, and derives its bound.

The estimates are of a row's share of the table, of one sampler, and of the Python objects that
stand for its key, tags, group and blobs. A blob's includes its entry in a unit's index.
"""

from typing import Final

from tqasync._controller.state.blobs import Usage
from tqasync._controller.state.table import Slots, Table
from tqasync._sizes import show_size
from tqasync._wire import CELL_WORDS, FixedGroups, WriteHeader, metadata_bytes

BASE: Final = 96 << 20
"""What the bound adds to the capacity, so that a small queue can be filled with small rows."""

CEILING: Final = 4
"""How many times the bound no write, step or read may pass."""

_ROW, _KEY, _OBJECT, _GROUP, _BLOB = 28, 112, 40, 512, 384
_CELL: Final = 4 * CELL_WORDS
_SPARSE_CELL: Final = _CELL + 4
_READ_ROW, _READ_CELL = 96, 2 * _CELL  # a reader's cells are kept, and encoded as well
_REPEAT = 128  # the Python objects for a draw or a row of padding, while its step is formed
_PLANNED_ROW, _MICRO_BATCH = 16, 256  # in the lists of a step's mini-steps


class Bookkeeping(Usage):
    """The estimated bytes of all partitions' rows, without their blobs' records."""

    __slots__ = ("bound",)

    def __init__(self) -> None:
        super().__init__()
        self.bound = BASE

    def resize(self, capacity: int) -> None:
        self.bound = capacity + BASE

    @property
    def ceiling(self) -> int:
        return CEILING * self.bound

    def too_large(self, what: str, nbytes: int, limit: int, remedy: str) -> str:
        """The reason to refuse something that needs more than `limit` by itself."""
        return (
            f"{what} needs {show_size(nbytes)} of the controller's bookkeeping, and can never fit "
            f"in the {show_size(limit)} that the queue's capacity allows: {remedy}, or raise the "
            "queue's `capacity`"
        )


def rows_bytes(table: Table, keys: int, groups: int) -> int:
    """The estimate for a table's live rows, with this many keys and groups."""
    cells = table.cells
    row = _ROW + _CELL * len(cells.dense_columns)
    for column in table.columns.values():
        row += column.itemsize + _OBJECT * column.dtype.hasobject
    return row * table.rows + _SPARSE_CELL * cells.sparse_count + _KEY * keys + _GROUP * groups


def blobs_bytes(blobs: int) -> int:
    return _BLOB * blobs


def write_bytes(header: WriteHeader) -> int:
    """The estimate for what a write adds, as if it replaced no cell."""
    row = _CELL * len(header.fields)
    if header.ids is None:
        row += _ROW + (_KEY + _OBJECT if header.keys else 0)
    if isinstance(grouping := header.grouping, FixedGroups):
        row += _OBJECT + _GROUP // grouping.size
    return row * header.rows + _BLOB


def read_bytes(rows: int, fields: int) -> int:
    """The estimate for a step or a `get`, which has its own copy of its rows' cells."""
    return rows * (_READ_ROW + _READ_CELL * fields)


def mini_steps_bytes(rows: int, micro_batches: int) -> int:
    """What a step's mini-steps add to `read_bytes`, by their sums over all ranks and passes."""
    return rows * _PLANNED_ROW + micro_batches * _MICRO_BATCH


def repeats_bytes(repeats: int, table: Table, slots: Slots) -> int:
    """What a step adds to `read_bytes` by repeating these rows, so many times in all."""
    each = sum(metadata_bytes(table.values(name, slots) or ()) for name in ("key", "tags"))
    return repeats * (_REPEAT + each // max(len(slots), 1))
