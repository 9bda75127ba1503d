"""One field holds a column's values across rows and blended sources, and rounds no integer."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tqasync
from tests.feeds.pieces import Dataset, fed, plain, rows_of
from tests.sources.reading import write_jsonl
from tqasync import Blend
from tqasync._schema import OBJECTS, Field
from tqasync.sources._fields import column_of, infer_field, join_columns, join_fields

LARGE = 1234567890123456789

each_cut = pytest.mark.parametrize(("size", "step"), [(1, 1), (1, -1), (64, 1)])


def column(values):
    return [{"x": value} for value in values]


def dtype_of(batch):
    return batch["x"].dtype if isinstance(batch["x"], torch.Tensor) else object


@pytest.fixture
def parquet(tmp_path):
    """Makes a file whose column `x` has these values and this Arrow type."""

    def write(values, kind):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.parquet"
        pq.write_table(pa.table({"x": pa.array(values, kind)}), path)
        return path

    return write


@pytest.mark.parametrize(
    "values",
    [
        [True, False],
        [2**24, 0.5],
        [2**24 + 1, 0.5],
        [1 - 2**53, 0.5],
        [-(2**63), 2**63 - 1],
        [LARGE, 7.0, 0.5],
        [-1, 2**63],
        [0.5, None],
        [[], [1], [2]],
        [[2**24 + 1], [], [0.5]],
        [[LARGE], [0.5]],
        [[[1, 2]], [1]],
    ],
    ids=str,
)
async def test_a_source_gives_the_type_that_a_put_does(tq, values):
    expected = await tq.get(await tq.put("put", {"x": values}))
    for name, source in [("list", column(values)), ("blend", Blend(column([x]) for x in values))]:
        batch = await fed(tq, source, name, batch_size=1)
        assert (plain(batch["x"]), dtype_of(batch)) == (values, dtype_of(expected))


@pytest.mark.parametrize("values", [[True, 2], [0.5, False], [[], [True], [2]]], ids=str)
async def test_a_bool_beside_numbers_stays_a_bool(tq, tmp_path, values):
    sources = {
        "list": column(values),
        "file": write_jsonl(tmp_path / "a.jsonl", column(values)),
        "blend": Blend(column([x]) for x in values),
    }
    for name, source in sources.items():
        assert repr(plain((await fed(tq, source, name, batch_size=1))["x"])) == repr(values)


NUMBERS = (
    st.booleans() | st.integers(-(2**64), 2**64) | st.integers(0, 2**54) | st.floats(-1e9, 1e9)
)


@given(st.lists(NUMBERS, min_size=1) | st.lists(st.lists(NUMBERS), min_size=1), st.integers(0, 9))
def test_a_field_is_the_same_however_its_values_are_cut_and_changes_none(values, cut):
    field = infer_field(values)
    assert join_fields(map(infer_field, filter(None, [values[cut:], values[:cut]]))) == field
    assert column_of(values, field) == values


def test_a_column_that_some_files_lack_holds_objects():
    integers, floats = Field("dense", "int64"), Field("dense", "float32")
    tables = [{"a": integers, "b": integers}, {"c": floats, "a": floats}]
    assert join_columns(tables) == dict.fromkeys("abc", OBJECTS)
    joined = join_columns(tables, fits_float64=lambda name: name == "a")
    assert joined == {"a": Field("dense", "float64"), "b": OBJECTS, "c": OBJECTS}


def test_a_field_from_an_old_index_rounds_no_integer():
    assert column_of([LARGE, 7], Field("dense", "float64")) == [LARGE, 7]


@each_cut
@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (([1, 2**53], pa.int64()), ([0.5, 7.0], pa.float32()), torch.float64),
        (([1, LARGE], pa.int64()), ([0.5, 7.0], pa.float64()), object),
        (([-LARGE, 1], pa.int64()), ([0.5, 7.0], pa.float64()), object),
        (([1, 2**64 - 1], pa.uint64()), ([0.5, 7.0], pa.float64()), object),
        (([1, 2**64 - 1], pa.uint64()), ([-1, LARGE], pa.int64()), object),
        (([True, False], pa.bool_()), ([-1, 2], pa.int8()), object),
        (([[1], [2, 3]], pa.list_(pa.int64())), ([[0.5], []], None), torch.float64),
        (([[1], [2, LARGE]], pa.list_(pa.int64())), ([[0.5], []], None), object),
    ],
)
async def test_blended_arrays_round_no_integer(tq, parquet, first, second, dtype, size, step):
    blend = Blend([parquet(*first), parquet(*second)][::step])
    expected = [x for pair in zip(first[0], second[0], strict=True) for x in pair[::step]]
    batch = await fed(tq, blend, batch_size=size)
    assert (plain(batch["x"]), dtype_of(batch)) == (expected, dtype)
    assert [plain(row["x"]) for row in blend] == expected


async def test_a_scanned_large_integer_makes_objects_from_the_first_step(tq, caplog, parquet):
    blend = Blend([parquet([0.5, 7.0], None), column([1, LARGE])])
    assert plain((await fed(tq, blend, batch_size=1))["x"]) == [0.5, 1, 7, LARGE]
    assert caplog.messages == []


@each_cut
@pytest.mark.parametrize("other", ["list", "dataset", "file"])
@pytest.mark.parametrize(
    "values",
    [
        [1, 0.5],
        [0.5, LARGE],
        [True, 7],
        [1, None],
        [1, "text"],
        [1, [2]],
        [[], [0.5]],
        [torch.tensor(1, dtype=torch.int8), torch.tensor(1000)],
        [torch.tensor(1), torch.tensor(0.5)],
        [torch.tensor(0.5), torch.tensor(LARGE)],
        [torch.tensor(0.5), torch.tensor(0.1, dtype=torch.float64)],
        [np.float32(0.5), np.float64(0.1)],
        [[np.int8(1)], [np.float64(0.1)]],
        [torch.tensor([1]), torch.tensor([0.5, 2])],
        [torch.tensor([1]), torch.ones(2, 2)],
        [torch.tensor([1]), None],
    ],
    ids=str,
)
async def test_no_row_is_cast_to_the_type_of_a_datasets_first(
    tq, parquet, values, other, size, step
):
    others = [[3], [4]] if isinstance(plain(values[0]), list) else [3, 4]
    kinds = {"list": column(others), "dataset": Dataset(column(others))}
    blend = Blend([Dataset(column(values)), kinds.get(other) or parquet(others, None)][::step])
    expected = [x for pair in zip(plain(values), others, strict=True) for x in pair[::step]]
    assert plain((await fed(tq, blend, batch_size=size))["x"]) == expected


@each_cut
async def test_a_column_that_some_sources_lack_is_none_there(tq, tmp_path, parquet, size, step):
    sources = [
        parquet([[1], [2, 3]], None),
        write_jsonl(tmp_path / "a.jsonl", [{"text": "a"}, {"text": "b"}]),
        [{"pixels": torch.ones(1)}, {"text": "c", "n": 1}],
    ]
    blend = Blend(sources[::step])
    batch = await fed(tq, blend, batch_size=size)
    assert rows_of(batch) == [{key: plain(x) for key, x in row.items()} for row in blend]
    given = [{key: x for key, x in row.items() if x is not None} for row in rows_of(batch)]
    assert given[:3] == [{"x": [1]}, {"text": "a"}, {"pixels": [1]}][::step]
    assert given[3:] == [{"x": [2, 3]}, {"text": "b"}, {"text": "c", "n": 1}][::step]
    assert any(isinstance(row, torch.Tensor) for row in batch["pixels"])


@each_cut
async def test_a_key_that_a_datasets_first_row_lacks_is_kept(tq, size, step):
    blend = Blend([Dataset([{"x": 0}, {"x": 1, "late": 5}]), column([2, 3])][::step])
    late = plain((await fed(tq, blend, batch_size=size))["late"])
    assert late == [row.get("late") for row in blend] == [None, None, *[5, None][::step]]


def test_the_parts_of_a_split_list_have_all_of_its_keys():
    train, valid, _ = tqasync.split([{"a": 1}, {"b": 2}], "1,1")
    assert (*train, *valid) == ({"a": 1, "b": None}, {"a": None, "b": 2})


def test_a_reweight_brings_the_columns_of_a_source_that_it_draws():
    blend = Blend([column([1, 2]), [{"y": 3}]], [1, 0])
    assert blend[0] == {"x": 1}
    assert blend.reweight([0, 1], at=1)[0] == {"x": 1, "y": None}
