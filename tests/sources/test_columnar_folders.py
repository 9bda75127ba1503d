"""Several Parquet or Arrow files as one source: columns that differ, and `key=value` folders."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import feather

import tqasync
from tests.sources.reading import column, plain, stored

LARGE = 2**60 + 1


@pytest.fixture(params=["parquet", "arrow"])
def form(request):
    return request.param


@pytest.fixture
def read(form, tmp_path):
    """Reads the folder that `write` fills."""
    return lambda **options: getattr(tqasync.sources, form)(tmp_path / "set", **options)


@pytest.fixture
def write(form, tmp_path):
    def write_file(name, columns):
        path = tmp_path / "set" / f"{name}.{form}"
        path.parent.mkdir(parents=True, exist_ok=True)
        (pq.write_table if form == "parquet" else feather.write_feather)(pa.table(columns), path)

    return write_file


@pytest.mark.parametrize("size", [1, 3])
async def test_a_column_that_a_file_lacks_is_none_there(tq, write, read, size):
    write("a", {"n": [0], "early": [[1]]})
    write("b", {"late": [1.5, 2.5], "n": [1, 2]})
    batch = await stored(tq, read(), size)
    assert {name: plain(batch[name]) for name in ("n", "early", "late")} == {
        "n": [0, 1, 2],
        "early": [[1], None, None],
        "late": [None, 1.5, 2.5],
    }
    assert batch["n"].dtype == torch.int64
    assert column(read(fields=["early"]), "early", size) == [[1], None, None]


def indexed(ids):
    return pa.Table.from_pandas(pd.DataFrame({"n": range(len(ids))}, pd.Index(ids, name="id")))


def test_a_range_index_that_pandas_saved_as_metadata_is_a_column(form, write, read, tmp_path):
    ids = [range(60_000, 0, -2), [7, 3, 5], range(2)]
    for name, own in zip("abc", ids, strict=True):
        write(name, indexed(own))
    if form == "parquet":
        pq.write_table(indexed(ids[0]), tmp_path / "set/a.parquet", row_group_size=9000)
    assert "id" not in indexed(ids[0]).column_names
    expected = [id for own in ids for id in own]
    assert column(pickle.loads(pickle.dumps(read())), "id", 5000) == expected
    assert column(read(fields=["id"]), "id", 5000) == expected
    assert read()[20_000] == {"n": 20_000, "id": 20_000}
    assert list(read(fields=["n"])[0]) == ["n"]


@pytest.mark.parametrize("first", [0, LARGE])
def test_a_range_index_beside_floats_is_not_rounded(write, read, first):
    write("a", indexed(range(first, first + 2)))
    write("b", {"id": [0.5]})
    assert column(read(), "id") == [first, first + 1, 0.5]


def test_a_range_index_that_may_not_fit_the_rows_warns(write, read, caplog):
    write("a", indexed(range(3)).slice(1, 1))
    write("b", indexed(range(3)).slice(2))
    assert list(read()) == [{"n": 1}, {"n": 2}]
    assert list(tqasync.Blend([indexed(range(1))])) == [{"n": 0}]
    assert ["lacks the index 'id'" in line for line in caplog.messages] == [True, True]


def test_a_field_that_no_file_has_is_refused(write, read):
    write("a", {"n": [0]})
    write("b", {"m": [0]})
    with pytest.raises(tqasync.SchemaError, match=r"have no column 'x', but only \['n', 'm'\]"):
        len(read(fields=["n", "x"]))


def test_two_columns_of_one_name_are_refused_unless_they_are_left_out(write, read):
    write("a", pa.Table.from_arrays([pa.array([n]) for n in range(3)], ["v", "n", "v"]))
    with pytest.raises(tqasync.SchemaError, match="has 2 columns named 'v'"):
        len(read())
    assert list(read(fields=["n"])) == [{"n": 1}]


@pytest.mark.parametrize("size", [1, 2])
async def test_integers_beside_floats_are_never_rounded(tq, write, read, size):
    write("a", {"small": [2**53], "id": [LARGE], "ids": [[LARGE]], "sign": [-1]})
    unsigned = pa.array([2**64 - 1], pa.uint64())
    write("b", {"small": [0.5], "id": [0.5], "ids": [[0.5]], "sign": unsigned})
    batch = await stored(tq, read(), size)
    assert (batch["small"].dtype, batch["small"].tolist()) == (torch.float64, [2**53, 0.5])
    assert [plain(batch[name]) for name in ("id", "ids", "sign")] == [
        [LARGE, 0.5],
        [[LARGE], [0.5]],
        [-1, 2**64 - 1],
    ]


async def test_empty_lists_and_empty_files_fix_no_type(tq, write, read):
    write("a", {"ids": [[], []]})
    write("b", {"ids": pa.array([[1]], pa.list_(pa.int32()))})
    write("c", {"other": pa.array([], pa.string())})
    ids = (await stored(tq, read()))["ids"]
    assert (ids.dtype, plain(ids)) == (torch.int32, [[], [], [1]])


@pytest.mark.parametrize("size", [1, 4])
async def test_a_partitioned_folder_keeps_its_columns(tq, tmp_path, form, read, size):
    rows = {
        "n": [0, 1, 2, 3],
        "subject": ["a/b", "a/b", "code", None],
        "year": [2023, 2024, 2024, 2025],
    }
    options = {"partitioning": ["year", "subject"], "partitioning_flavor": "hive"}
    pa.dataset.write_dataset(pa.table(rows), tmp_path / "set", format=form, **options)
    source = read()
    assert list(source[0]) == ["n", "year", "subject"]
    batch = await stored(tq, pickle.loads(pickle.dumps(source)), size)
    assert {name: plain(batch[name]) for name in rows} == rows
    assert batch["year"].dtype == torch.int64
    assert list(read(fields=["n"])[1]) == ["n"]
    assert plain(read(fields=["year"]).read(np.array([3, 0, 1])).columns["year"]) == [
        2025,
        2023,
        2024,
    ]


@pytest.mark.parametrize("size", [1, 2])
async def test_a_files_own_column_wins_over_its_folder(tq, write, read, size):
    write("year=1/a", {"year": pa.array([5], pa.int32()), "n": [0]})
    write("year=2/a", {"n": [1]})
    assert (await stored(tq, read(), size))["year"].tolist() == [5, 2]


def test_a_files_bools_and_another_folders_number_keep_their_types(write, read):
    write("k=1/a", {"k": [True]})
    write("k=2/a", {"n": [1]})
    assert repr(column(read(), "k")) == "[True, 2]"
