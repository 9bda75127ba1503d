"""Lays encoded columns out in blobs, and says where each value lands."""

from array import array
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from tqasync.codec.encode import Column, unit_of
from tqasync.errors import SchemaError
from tqasync.wire import CHECK, OFFSET, SIZE, unpack_cells

_LIMIT = 2**32  # offsets and sizes are 32 bits


class Draft(NamedTuple):
    """A blob that is yet to be stored."""

    buffers: list[memoryview]
    nbytes: int
    rows: int


def lay_out(columns: Sequence[Column], rows: int, grain: int) -> tuple[list[Draft], bytearray]:
    """Cut the rows into blobs of about `grain` bytes, since a blob is freed only as a whole."""
    if not columns or not rows:
        return [], bytearray()
    if rows == 1:
        return _lay_out_one(columns)
    sizes = np.ones((rows, len(columns)), np.int64)
    for index, column in enumerate(columns):
        if column.sizes is not None:
            sizes[:, index] = column.sizes
    nbytes = sizes * [unit_of(column.field) for column in columns]
    per_row = nbytes.sum(axis=1)
    blob_of_row = (per_row.cumsum() - per_row) // grain
    bounds = [0, *(np.diff(blob_of_row).nonzero()[0] + 1).tolist(), rows]

    drafts, offsets = [], np.empty_like(sizes)
    for start, stop in pairwise(bounds):
        in_order = nbytes[start:stop].T.ravel()
        ends = in_order.cumsum()
        offsets[start:stop] = (ends - in_order).reshape(len(columns), -1).T
        buffers = [buffer for column in columns for buffer in column.between(start, stop)]
        drafts.append(Draft(buffers, int(ends[-1]), stop - start))
    if max(offsets.max(), sizes.max()) >= _LIMIT:
        raise _too_large()
    data = bytearray(16 * sizes.size)
    cells = unpack_cells(data, rows, len(columns))
    cells[..., OFFSET], cells[..., SIZE] = offsets, sizes
    return drafts, data


def _lay_out_one(columns: Sequence[Column]) -> tuple[list[Draft], bytearray]:
    """The same for a single row, the unit of async rollouts, where NumPy's calls would dominate."""
    cells: list[int] = []
    buffers: list[memoryview] = []
    offset = 0
    for column in columns:
        cells += (0, offset, column.sizes[0] if column.sizes else 1, 0)
        buffers += column.buffers
        offset += column.nbytes
    if max(cells) >= _LIMIT:
        raise _too_large()
    return [Draft(buffers, offset, 1)], bytearray(array("I", cells))


def checksum(value: memoryview) -> int:
    """Never 0, which stands for no checksum."""
    return xxh3_64_intdigest(value) % _LIMIT or 1


def add_checksums(columns: Sequence[Column], rows: int, data: bytearray) -> None:
    words = memoryview(data).cast("I")
    for index, column in enumerate(columns):
        values = column.buffers
        if len(values) != rows:
            values = [column.between(row, row + 1)[0] for row in range(rows)]
        words[4 * index + CHECK :: 4 * len(columns)] = array("I", map(checksum, values))


def _too_large() -> SchemaError:
    return SchemaError(
        "one row of this write has more than 4 GiB before its last field, or a value of more than "
        "2**32 items: put one large field, and add each further one with update()"
    )
