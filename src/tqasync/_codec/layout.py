"""Lays an encoded write's bytes out in blobs, and gives each value its cell and its checksum."""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain, pairwise

import numpy as np
from msgspec import Struct
from xxhash import xxh3_64, xxh3_64_intdigest

from tqasync._codec.column_encoder import EncodedColumn, item_bytes
from tqasync._codec.encode import Encoded
from tqasync._wire import CELL_WORDS, CHECK, OFFSET, SIZE, unpack_cells
from tqasync.errors import SchemaError

_LIMIT = 2**32  # offsets and sizes are 32 bits
_FEW_ROWS = 256  # which Python lays out faster than NumPy


class BlobPlan(Struct, gc=False):
    """A blob that is yet to be stored."""

    buffers: list[memoryview]
    nbytes: int
    rows: int


def lay_out(encoded: Encoded, grain: int) -> tuple[list[BlobPlan], bytearray]:
    """Cut the rows into blobs of about `grain` bytes, and return those with the rows' cells.

    A blob is freed only as a whole, which is why a large write makes several.
    """
    columns, rows = encoded.columns.values(), encoded.rows
    if not columns or not rows:
        return [], bytearray()
    try:
        if rows == 1:  # as rollouts are put
            words: list[int] = []
            buffers: list[memoryview] = []
            end = 0
            for column in columns:
                words += (0, end, column.sizes[0] if column.sizes else 1, 0)
                for buffer in column.buffers:
                    buffers.append(buffer)
                    end += len(buffer)
            return [BlobPlan(buffers, end, 1)], bytearray(array("I", words))
        if rows <= _FEW_ROWS and encoded.nbytes <= grain:
            return _lay_out_few(list(columns), rows)
    except OverflowError:
        raise _too_large() from None
    return _lay_out_many(list(columns), rows, grain)


def _lay_out_many(
    columns: Sequence[EncodedColumn], rows: int, grain: int
) -> tuple[list[BlobPlan], bytearray]:
    sizes = np.ones((rows, len(columns)), np.int64)
    for index, column in enumerate(columns):
        if column.sizes is not None:
            sizes[:, index] = column.sizes
    nbytes = sizes * [item_bytes(column.field) for column in columns]
    per_row = nbytes.sum(axis=1)
    blob_of_row = (per_row.cumsum() - per_row) // grain
    bounds = [0, *(np.diff(blob_of_row).nonzero()[0] + 1).tolist(), rows]

    plans, offsets = [], np.empty_like(sizes)
    pieces = zip(*(column.cut(bounds) for column in columns), strict=True)
    for (start, stop), buffers in zip(pairwise(bounds), pieces, strict=True):
        in_order = nbytes[start:stop].T.ravel()
        ends = in_order.cumsum()
        offsets[start:stop] = (ends - in_order).reshape(len(columns), -1).T
        plans.append(BlobPlan(list(chain(*buffers)), int(ends[-1]), stop - start))
    if max(offsets.max(), sizes.max()) >= _LIMIT:
        raise _too_large()
    data = bytearray(4 * CELL_WORDS * sizes.size)
    cells = unpack_cells(data, rows, len(columns))
    cells[..., OFFSET], cells[..., SIZE] = offsets, sizes
    return plans, data


def _lay_out_few(columns: Sequence[EncodedColumn], rows: int) -> tuple[list[BlobPlan], bytearray]:
    """`lay_out` for one small blob, where NumPy's calls would dominate."""
    stride = CELL_WORDS * len(columns)
    cells = array("I", bytes(4 * stride * rows))
    buffers: list[memoryview] = []
    end = 0
    for index, column in enumerate(columns):
        sizes, width = column.sizes or [1] * rows, item_bytes(column.field)
        *offsets, end = accumulate([size * width for size in sizes], initial=end)
        cells[CELL_WORDS * index + OFFSET :: stride] = array("I", offsets)
        cells[CELL_WORDS * index + SIZE :: stride] = array("I", sizes)
        buffers += column.buffers
    return [BlobPlan(buffers, end, rows)], bytearray(cells)


def checksum(value: memoryview) -> int:
    """A 32-bit hash of a value. It is never 0, which stands for no checksum."""
    return xxh3_64_intdigest(value) % _LIMIT or 1


def _checksum_of_pieces(pieces: list[memoryview]) -> int:
    if len(pieces) == 1:
        return checksum(pieces[0])
    state = xxh3_64()
    for piece in pieces:
        state.update(piece)
    return state.intdigest() % _LIMIT or 1


def add_checksums(encoded: Encoded, data: bytearray) -> None:
    """Write each value's checksum into its cell in `data`."""
    words, columns = memoryview(data).cast("I"), encoded.columns.values()
    for index, column in enumerate(columns):
        if len(column.buffers) == encoded.rows:
            checks = array("I", map(checksum, column.buffers))
        else:
            checks = array("I", map(_checksum_of_pieces, column.cut(range(encoded.rows + 1))))
        words[CELL_WORDS * index + CHECK :: CELL_WORDS * len(columns)] = checks


def _too_large() -> SchemaError:
    return SchemaError(
        "one row of this write has more than 4 GiB before its last field, or a value of more than "
        "2**32 items: put one large field and add each further one with update(), and split "
        "such a value over several fields"
    )
