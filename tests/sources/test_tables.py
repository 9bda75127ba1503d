"""pandas DataFrames and Arrow tables as sources."""

import datetime
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

import tqasync
from tests.feeds.pieces import fed
from tests.sources.reading import chunks, column, plain, stored
from tqasync.sources._resolve import as_source

LARGE = 2**60 + 1


def cells(*values):
    return pd.Series(np.fromiter(values, object))


@pytest.mark.parametrize("table", [pd.DataFrame(index=range(2)), pa.table({"n": [0]}).select([])])
async def test_rows_without_columns_are_refused(tq, table):
    with pytest.raises(tqasync.ProducerFailed, match="has rows but no columns"):
        await fed(tq, table)


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pa.record_batch])
def test_a_table_shuffles_splits_and_blends(make):
    table = make({"n": list(range(50)), "ids": [[n] * (n % 3) for n in range(50)]})
    shuffled = pickle.loads(pickle.dumps(as_source(table).shuffled(1)))
    order = column(shuffled, size=8)
    assert sorted(order) == list(range(50)) != order
    assert column(shuffled, "ids", 8) == [[n] * (n % 3) for n in order]
    assert column(tqasync.split(table, "9,1").valid) == [45, 46, 47, 48, 49]
    assert column(tqasync.Blend([table, [{"n": -1}]], [1, 1], size=3)) == [0, -1, 1]


def test_a_table_of_many_chunks_gives_any_rows_and_pickles_only_its_own():
    parts = [pa.table({"n": np.arange(n, n + 1000)}) for n in range(0, 9000, 1000)]
    source = as_source(pa.concat_tables(parts).slice(990, 20))
    assert source.read(np.array([15, 0, 15, 9])).columns["n"].tolist() == [1005, 990, 1005, 999]
    assert len(pickle.dumps(source)) < 2000


def test_chunks_may_have_more_categories_than_one_dictionary_holds():
    words = [f"w{n}" for n in range(200)]
    frames = [pd.DataFrame({"n": pd.Categorical(part)}) for part in (words[:100], words[100:])]
    assert column(pa.concat_tables(map(pa.table, frames)), size=200) == words


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table])
def test_a_transform_cannot_change_the_table(make):
    source = as_source(make({"n": [1, 2]}))
    next(chunks(source)).columns["n"] *= 2
    assert column(source) == [1, 2]


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table])
async def test_a_table_is_fed_by_worker_processes(tq, make):
    table = make({"n": [0, 1, 2], "text": list("abc")})
    async with tq.feed("p", table, batch_size=2, workers=tqasync.Processes(1)) as feed:
        await feed.wait()
    batch = await tq.get(await tq.find("p"))
    assert (plain(batch["n"]), plain(batch["text"])) == ([0, 1, 2], list("abc"))


def test_an_empty_frame_has_no_rows():
    assert len(as_source(pd.DataFrame())) == len(as_source(pd.DataFrame({"n": []}))) == 0


async def test_typed_columns_keep_their_dtypes_and_missing_values_are_none(tq):
    frame = pd.DataFrame(
        {
            "small": np.array([1, 2], np.int8),
            "nan": [0.1, np.nan],
            "full": pd.array([LARGE, 2], "Int64"),
            "holes": pd.array([LARGE, None], "Int64"),
            "arrow": pd.array([LARGE, None], "int64[pyarrow]"),
            "category": pd.Categorical([LARGE, None], categories=[LARGE]),
            "mixed category": pd.Categorical([1, "a"]),
            "text": ["a", None],
            "time": pd.to_datetime(["2024-02-01 10:00", None]).as_unit("s"),
            "sparse": pd.arrays.SparseArray([0, 3]),
            "complex": [1j, 2],
        }
    )
    batch = await stored(tq, frame)
    got = {name: plain(batch[name]) for name in frame}
    np.testing.assert_equal(got.pop("nan"), [0.1, np.nan])
    assert got == {
        "small": [1, 2],
        "full": [LARGE, 2],
        **{name: [LARGE, None] for name in ("holes", "arrow", "category")},
        "mixed category": [1, "a"],
        "text": ["a", None],
        "time": ["2024-02-01 10:00:00", None],
        "sparse": [0, 3],
        "complex": [1j, 2],
    }
    assert [batch[name].dtype for name in ("small", "nan", "full")] == [
        torch.int8,
        torch.float64,
        torch.int64,
    ]


async def test_object_columns_keep_their_values(tq):
    kept = {
        "mixed": cells(12, "x + 1", 0.1),
        "numbers": cells(LARGE, 0.1, True),
        "dicts": cells({"a": 1}, {"b": [2]}, {}),
        "lists": cells([], [1], [2, 3]),
    }
    changed = {
        "missing": cells(np.nan, pd.NA, "a"),
        "day": cells(datetime.date(2024, 2, 1), None, 1),
    }
    batch = await stored(tq, pd.DataFrame(kept | changed))
    assert {name: plain(batch[name]) for name in kept} == {n: list(v) for n, v in kept.items()}
    assert (batch["lists"].is_nested, batch["lists"].dtype) == (True, torch.int64)
    assert plain(batch["missing"]) == [None, None, "a"]
    assert plain(batch["day"]) == ["2024-02-01", None, 1]


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [
        ([np.array([]), np.array([1], "i2"), np.array([2, 3], "i4")], torch.int32),
        ([np.ones((3, 1), "f4"), np.ones((3, 2), "f4")], torch.float32),
        ([np.array([]), np.ones((2, 3), "f4")], torch.float32),
        ([np.array([1]), np.array([0.5])], torch.float64),
        ([torch.ones(1), torch.ones(2)], torch.float32),
        ([np.array([LARGE]), np.array([0.5])], None),
        ([np.ones((1, 1)), np.ones((2, 2))], None),
        ([np.ones(2), None], None),
        ([np.array(["a"]), np.array([{"b": 1}])], None),
    ],
)
async def test_arrays_in_cells_are_ragged_where_one_field_holds_them(tq, rows, dtype):
    got = (await stored(tq, pd.DataFrame({"v": cells(*rows)})))["v"]
    assert (plain(got), got.dtype if torch.is_tensor(got) else None) == (plain(rows), dtype)


def test_a_meaningful_index_gives_columns(caplog):
    frame = pd.DataFrame({"uid": ["a", "b"], "turn": [3, 4], "n": [0, 1]})
    first = {"uid": "a", "turn": 3, "n": 0}
    for keys in ("turn", ["uid", "turn"]):
        assert as_source(frame.set_index(keys))[0] == first
        assert as_source(frame.set_index(keys, drop=False))[0] == first
    assert as_source(frame[["n"]].set_axis(["x", "y"]))[0] == {"index": "x", "n": 0}
    assert as_source(frame)[0] == first
    assert not caplog.messages


def test_an_index_of_unnamed_integers_is_left_out_with_a_warning(caplog):
    kept = pd.DataFrame({"n": [5, 6]})[1:]
    assert as_source(kept)[0] == {"n": 6}
    (warning,) = caplog.messages
    assert "keep it with reset_index(), or drop it with reset_index(drop=True)" in warning
    assert as_source(kept.reset_index())[0] == {"index": 1, "n": 6}
    assert as_source(kept.reset_index(drop=True))[0] == {"n": 6}
    assert len(caplog.messages) == 1


def test_labels_become_strings():
    assert as_source(pd.DataFrame([[5, 6]]))[0] == {"0": 5, "1": 6}
    grouped = pd.DataFrame({"k": ["a"], "r": [1]}).groupby("k").agg(["min", "max"])
    expected = {"k": "a", "r.min": 1, "r.max": 1}
    assert as_source(grouped)[0] == as_source(grouped.reset_index())[0] == expected


def test_two_columns_of_one_name_are_refused():
    frame = pd.DataFrame([[5, 6]], columns=[1, "1"])
    table = pa.Table.from_arrays([pa.array([5]), pa.array([6])], ["1", "1"])
    for source in (frame, table):
        with pytest.raises(tqasync.SchemaError, match=r"named '1': rename"):
            as_source(source)
    renamed = as_source(frame.rename(columns={1: "a"})), as_source(table.rename_columns(["a", "1"]))
    assert [source[0] for source in renamed] == [{"a": 5, "1": 6}] * 2
