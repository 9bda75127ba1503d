"""Values that are neighbours in a blob are read as one span, in small batches and in large ones."""

import numpy as np
import pytest

from tqasync import _wire as wire
from tqasync._codec.decode import column_reads_of
from tqasync._schema import Field


@pytest.mark.parametrize("run", [2, 300])
def test_spans_end_where_the_blob_changes_or_has_a_gap(run):
    starts = [(1, 0), (1, 8 * run), (2, 16 * run), (2, 0)]
    cells = [(blob, start + 8 * row, 2, 0) for blob, start in starts for row in range(run)]
    cells.append((1, 77, 0, 0))
    fields, names = {"x": Field("ragged", "int32", (-1,))}, {1: "a", 2: "b"}
    layout = wire.Layout(len(cells), fields, np.array(cells, np.uint32).tobytes(), names)
    [column] = column_reads_of(layout, 1, len(cells))
    assert column.spans == [("a", 8, 16 * run - 8), ("b", 16 * run, 8 * run), ("b", 0, 8 * run)]
    assert column.nbytes == 32 * run - 8
