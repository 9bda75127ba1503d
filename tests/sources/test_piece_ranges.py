"""Neighbouring rows that lie in several pieces of a file read as they do from one piece."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.reading import plain
from tqasync.sources import parquet
from tqasync.sources._formats import pieces

ROWS = range(30)
PAIR = pa.list_(pa.float32(), 2)
TABLE = pa.table(
    {
        "n": pa.array(ROWS, pa.int16()),
        "flag": [n % 3 == 0 for n in ROWS],
        "tokens": pa.array([[n] * (n % 4 if n > 8 else 0) for n in ROWS], pa.list_(pa.int32())),
        "mask": pa.array([[True, False, n > 9][: n % 4] for n in ROWS], pa.large_list(pa.bool_())),
        "fixed": pa.array([[n, -n] for n in ROWS], PAIR),
        "pairs": pa.array([[[n, 1]] * (n % 3) for n in ROWS], pa.list_(PAIR)),
        "text": pa.array([f"t{n // 5}" for n in ROWS]).dictionary_encode(),
        "chat": [[{"turn": n}] if n % 7 else None for n in ROWS],
    }
)


@pytest.mark.parametrize(("start", "stop"), [(0, 30), (3, 5), (4, 8), (2, 19), (11, 12), (9, 28)])
def test_a_range_has_its_rows_in_the_types_of_one_piece(tmp_path, monkeypatch, start, stop):
    pq.write_table(TABLE, tmp_path / "whole")
    pq.write_table(TABLE, tmp_path / "cut", row_group_size=10)
    whole = parquet(tmp_path / "whole").read(np.arange(start, stop)).columns
    monkeypatch.setattr(pieces, "_PIECE_ROWS", 4)
    source = parquet(tmp_path / "cut")
    source.read(np.arange(start, stop)).columns["tokens"].values[:] = -1
    cut = source.read(np.arange(start, stop)).columns

    for name, expected in TABLE.slice(start, stop - start).to_pydict().items():
        assert plain(cut[name]) == expected
        assert type(cut[name]) is type(whole[name])
    assert cut["flag"].dtype == cut["mask"].values.dtype == bool
    assert cut["tokens"].values.dtype == np.int32
    assert cut["tokens"].offsets.tolist() == whole["tokens"].offsets.tolist()
