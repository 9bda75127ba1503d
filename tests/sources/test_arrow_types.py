"""Arrow's types, built in and extended, in tables and in both formats of file."""

import datetime
import decimal
import json
import os
import pickle
import subprocess
import sys
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pyarrow import feather

import tqasync
from tests.sources.reading import chunks, stored
from tqasync.sources._resolve import as_source

RAY_TENSORS = {"ray.data.arrow_tensor": pa.list_, "ray.data.arrow_tensor_v2": pa.large_list}
DAY = datetime.date(2024, 2, 1)


def extended(name, storage, metadata="", field="v"):
    """A field as a process without the type's library sees it."""
    parameters = metadata if isinstance(metadata, str | bytes) else json.dumps(metadata)
    return pa.field(
        field,
        storage,
        metadata={"ARROW:extension:name": name, "ARROW:extension:metadata": parameters},
    )


def table_of(field, rows):
    return pa.Table.from_arrays([pa.array(rows, field.type)], schema=pa.schema([field]))


def variable(arrays, library="ray", **parameters):
    """A table of variable-shape tensors, from the arrays as they are stored."""
    first = next(array for array in arrays if array is not None)
    item = pa.from_numpy_dtype(first.dtype)
    if library == "ray":
        storage = pa.struct({"data": pa.large_list(item), "shape": pa.list_(pa.int64())})
        field = extended("ray.data.arrow_variable_shaped_tensor", storage, first.ndim)
    else:
        storage = pa.struct({"data": pa.list_(item), "shape": pa.list_(pa.int32(), first.ndim)})
        field = extended("arrow.variable_shape_tensor", storage, parameters)
    rows = [a if a is None else {"data": a.ravel(), "shape": a.shape} for a in arrays]
    return table_of(field, rows)


def block(*shape):
    return np.arange(np.prod(shape), dtype=np.int16).reshape(shape)


def lists(value):
    """The value with lists in place of its arrays and tensors."""
    if isinstance(value, dict):
        return {key: lists(item) for key, item in value.items()}
    if isinstance(value, list) or getattr(value, "is_nested", False):
        return [lists(item) for item in (value if isinstance(value, list) else value.unbind())]
    if not hasattr(value, "tolist"):
        return value
    return lists(value.tolist())


@pytest.fixture(params=["table", "arrow", "parquet"])
def source_of(request, tmp_path):
    """Makes a source of a table: as it is, or through a file. It comes as a worker gets it."""

    def make(table):
        path = tmp_path / f"{uuid.uuid4()}.{request.param}"
        if request.param != "table":
            (pq.write_table if request.param == "parquet" else feather.write_feather)(table, path)
        source = as_source(table if request.param == "table" else path)
        len(source)
        return pickle.loads(pickle.dumps(source))

    return make


async def fed(tq, source, size=1):
    return (await stored(tq, source, size, partition=str(uuid.uuid4()))).get("v")


@pytest.mark.parametrize("name", RAY_TENSORS)
@pytest.mark.parametrize("shape", [b"[2, 3]", pickle.dumps((2, 3))], ids=["json", "pickled"])
async def test_rays_tensors_are_dense(tq, tmp_path, name, shape):
    field = extended(name, RAY_TENSORS[name](pa.int16()), shape)
    got = await fed(tq, table_of(field, block(4, 6).tolist()))
    assert (got.dtype, got.tolist()) == (torch.int16, block(4, 2, 3).tolist())


@pytest.mark.parametrize("permutation", [None, [1, 0, 2], [2, 0, 1]], ids=str)
async def test_a_fixed_shape_tensor_follows_its_permutation(tq, source_of, permutation):
    kind = pa.fixed_shape_tensor(pa.int16(), [2, 3, 4], permutation=permutation)
    array = kind.wrap_array(pa.array(block(3, 24).tolist(), kind.storage_type))
    expected = [row.transpose(permutation or [0, 1, 2]).tolist() for row in block(3, 2, 3, 4)]
    assert (await fed(tq, source_of(pa.table({"v": array})), 2)).tolist() == expected


@pytest.mark.parametrize("library", ["ray", "arrow"])
@pytest.mark.parametrize(
    ("shapes", "axis"),
    [
        ([(1,), (0,), (3,)], 0),
        ([(1, 2), (1, 2), (3, 2)], 0),
        ([(2, 2), (2, 2)], 0),
        ([(3, 1), (3, 1), (3, 4)], 1),
    ],
    ids=str,
)
async def test_tensors_that_vary_on_one_axis_are_ragged(tq, source_of, library, shapes, axis):
    arrays = [block(*shape) for shape in shapes]
    source = source_of(variable(arrays, library))
    got = await fed(tq, source)
    assert (got.is_nested, got.dtype, lists(got)) == (True, torch.int16, lists(arrays))
    await tq.put("first", next(chunks(source, 1)).columns)
    first = (await tq.get(await tq.find("first")))["v"]
    assert [n for n, size in enumerate(first.shape[1:]) if not isinstance(size, int)] == [axis]


@pytest.mark.parametrize("arrays", [[block(1, 2), block(3, 4)], [block(1, 2), None]])
async def test_tensors_that_vary_on_two_axes_or_are_null_are_arrays(tq, source_of, arrays):
    got = (await fed(tq, source_of(variable(arrays)))).tolist()
    assert (got[0].dtype, lists(got)) == (np.int16, lists(arrays))


async def test_a_variable_shape_tensor_follows_its_permutation(tq, source_of):
    arrays = [block(2, 3, n) for n in (1, 4)]
    got = await fed(tq, source_of(variable(arrays, "arrow", permutation=[2, 0, 1])))
    assert lists(got) == [array.transpose(2, 0, 1).tolist() for array in arrays]


async def test_files_whose_tensors_differ_on_a_later_axis_give_one_ragged_field(tq, tmp_path):
    for n in (1, 2):
        array = pa.FixedShapeTensorArray.from_numpy_ndarray(block(1, 3, n))
        pq.write_table(pa.table({"v": array}), tmp_path / f"{n}.parquet")
    expected = [block(3, 1).tolist(), block(3, 2).tolist()]
    for size in (1, 2):
        got = await fed(tq, tmp_path / "*.parquet", size)
        assert (got.is_nested, lists(got)) == (True, expected)
    blend = tqasync.Blend([tmp_path / "*.parquet"] * 2)
    assert lists(await fed(tq, blend, 4)) == [expected[0]] * 2 + [expected[1]] * 2


async def test_extension_types_are_found_within_lists_structs_and_maps(tq, source_of, request):
    if request.node.callspec.id == "parquet" and int(pa.__version__.partition(".")[0]) < 24:
        pytest.skip("Parquet loses the extension types within a map before pyarrow 24")
    tensor = extended("ray.data.arrow_tensor_v2", pa.large_list(pa.int16()), [1, 2], "tensor")
    value = extended("arrow.json", pa.string(), field="value")
    kind = pa.list_(pa.struct([tensor, pa.field("map", pa.map_(pa.string(), value))]))
    turn = {"tensor": [1, 2], "map": [("a", "[1]"), ("b", None)]}
    rows = [[], [turn, None, {"tensor": None, "map": None}], None, [turn]]
    got = (await fed(tq, source_of(table_of(pa.field("v", kind), rows)))).tolist()
    turn = {"tensor": [[1, 2]], "map": [("a", [1]), ("b", None)]}
    assert lists(got) == [[], [turn, None, {"tensor": None, "map": None}], None, [turn]]
    assert got[3][0]["tensor"].dtype == np.int16


async def test_a_list_of_tensors_is_ragged(tq, source_of):
    tensor = extended("ray.data.arrow_tensor_v2", pa.large_list(pa.int16()), [1, 2], "item")
    got = await fed(
        tq, source_of(table_of(pa.field("v", pa.list_(tensor)), [[], [[1, 2], [3, 4]]]))
    )
    assert (got.is_nested, lists(got)) == (True, [[], [[[1, 2]], [[3, 4]]]])


def test_a_tensor_that_lacks_its_shape_is_refused():
    field = extended("ray.data.arrow_tensor", pa.list_(pa.int8()), [2])
    with pytest.raises(tqasync.SchemaError, match=r"column 'v' .* does not have its shape, \(2\)"):
        as_source(table_of(field, [[1], [2, 3, 4]])).read(np.arange(2))


async def test_json_uuid_and_bool8_come_as_values(tq, source_of):
    values, key = [{"a": [0.3, 2**70]}, "text", None, 1], uuid.uuid4()
    texts = pa.array([None if value is None else json.dumps(value) for value in values])
    table = pa.table(
        {
            "json": pa.json_().wrap_array(texts),
            "uuid": pa.uuid().wrap_array(pa.array([key.bytes, None] * 2, pa.binary(16))),
            "flag": pa.bool8().wrap_array(pa.array([0, 1, -7, 0], pa.int8())),
        }
    )
    batch = await stored(tq, source_of(table), 3)
    assert (lists(batch.get("json")), lists(batch.get("uuid"))) == (values, [str(key), None] * 2)
    assert (batch["flag"].dtype, batch["flag"].tolist()) == (torch.bool, [False, True, True, False])


def test_broken_json_is_named(source_of):
    source = source_of(pa.table({"v": pa.json_().wrap_array(pa.array(["{"]))}))
    with pytest.raises(tqasync.SchemaError, match=r"column 'v' of .* cannot be read: Expecting"):
        source[0]


def test_pandas_periods_and_intervals_are_text_and_dicts(source_of):
    import pandas as pd

    columns = {
        "month": pd.period_range("2024-01", periods=1, freq="M"),
        "bin": pd.interval_range(0, 1),
    }
    row = source_of(pa.table(pd.DataFrame(columns)))[0]
    assert row == {"month": "2024-01", "bin": {"left": 0, "right": 1, "closed": "right"}}


def test_an_unknown_type_warns_once_and_comes_as_it_is_stored(source_of, caplog):
    point = extended("geo.point", pa.list_(pa.float32()), field="at")
    broken = extended("ray.data.arrow_tensor", pa.int8(), "[2]", "odd")
    table = table_of(pa.field("v", pa.struct([point])), [{"at": [1, 2]}])
    assert source_of(table)[0] == {"v": {"at": [1, 2]}}
    (warning,) = caplog.messages
    assert "column 'v'" in warning
    assert "unknown Arrow extension type 'geo.point'" in warning
    assert as_source(table_of(broken, [5]))[0] == {"odd": 5}
    assert "'ray.data.arrow_tensor'" in caplog.messages[1]


def union(mode):
    codes, children = pa.array([0, 1, 0], pa.int8()), [[1, 5, None], [DAY] * 3]
    if mode == "sparse":
        return pa.UnionArray.from_sparse(codes, list(map(pa.array, children)))
    offsets = pa.array([0, 0, 2], pa.int32())
    return pa.UnionArray.from_dense(codes, offsets, list(map(pa.array, children)))


def encoded(values, kind=None):
    return pa.RunEndEncodedArray.from_arrays([2, 3], pa.array(values, kind))


LAYOUTS = {
    "list view": (pa.ListViewArray.from_arrays([2, 0, 1], [1, 2, 0], [5, 6, 7]), torch.int64),
    "string view": (pa.array(["a", None, "c" * 20], pa.string_view()), None),
    "views in a dictionary": (
        pa.array(["a", None, "a"], pa.string_view()).dictionary_encode(),
        None,
    ),
    "runs": (encoded([1.5, 2], pa.float32()), torch.float32),
    "runs of text": (encoded(["a", None]), None),
    "runs in a list": (pa.ListArray.from_arrays([0, 1, 1, 3], encoded([4, 5])), torch.int64),
    "map": (pa.array([[("a", 1), ("a", 2)], None, []], pa.map_(pa.string(), pa.int8())), None),
    "nulls": (pa.nulls(3), None),
    "empty lists": (pa.array([[], [], []]), None),
    "lists of nulls": (pa.array([[], [None], []]), None),
    "uint64": (pa.array([2**64 - 1, 0, 1], pa.uint64()), torch.uint64),
    "float16": (pa.array(np.array([0.5, 1, 2], "f2")), torch.float16),
    "float16 and null": (pa.array(np.array([0.5, 1, 2], "f2"), mask=np.arange(3) == 1), None),
    "large and null": (pa.array([2**63 - 1, None, 1]), None),
}
AS_VALUES = {
    "dates in a dictionary": (pa.array([DAY, None, DAY]).dictionary_encode(), "2024-02-01"),
    "decimal in a list view": (
        pa.array([[decimal.Decimal("1.10")], None, []], pa.list_view(pa.decimal128(4, 2))),
        ["1.10"],
    ),
    "interval": (
        pa.array([(1, 2, 3), None, None], pa.month_day_nano_interval()),
        {"months": 1, "days": 2, "nanoseconds": 3},
    ),
}


def sources_of(array, folder):
    """A table with the array in two chunks, and an Arrow file of that."""
    table = pa.table({"v": pa.chunked_array([array[:1], array[1:]])})
    feather.write_feather(table, folder / "a.arrow")
    return [as_source(table), as_source(folder / "a.arrow")]


@pytest.mark.parametrize("name", LAYOUTS)
async def test_every_layout_gives_its_values_in_any_order(tq, tmp_path, name):
    array, dtype = LAYOUTS[name]
    for source in sources_of(array, tmp_path):
        got = await fed(tq, source)
        assert (lists(got), got.dtype if torch.is_tensor(got) else None) == (
            array.to_pylist(),
            dtype,
        )
        backwards = source.read(np.array([2, 1, 0])).columns["v"]
        assert lists(list(backwards)) == array.to_pylist()[::-1]


@pytest.mark.parametrize("name", AS_VALUES)
async def test_values_that_would_need_pickle_come_as_plain_ones(tq, tmp_path, name):
    array, first = AS_VALUES[name]
    for source in sources_of(array, tmp_path):
        assert lists(await fed(tq, source))[:2] == [first, None]


@pytest.mark.parametrize("mode", ["sparse", "dense"])
async def test_a_union_gives_the_value_that_each_row_has(tq, tmp_path, mode):
    for source in sources_of(union(mode), tmp_path):
        assert lists(await fed(tq, source)) == [1, "2024-02-01", None]


# Ray's pickled objects


class Marker:
    """An object that makes a folder when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


def pickled(field="v"):
    return extended("ray.data.arrow_pickled_object", pa.large_binary(), field=field)


async def feed(tq, source, **options):
    async with tq.feed("p", source, **options) as running:
        await running.wait()
    return await tq.get(await tq.find("p"))


async def test_rays_objects_are_never_unpickled_without_allow_pickle(tq, source_of, tmp_path):
    source = source_of(table_of(pickled(), [pickle.dumps(Marker(tmp_path / "ran"))]))
    assert "allow_pickle" in repr(source[0])
    with pytest.raises(tqasync.Error, match=r"column 'v' holds .* `allow_pickle=True`"):
        await feed(tq, tqasync.Blend([source, [{"v": 1}]]))
    assert not (tmp_path / "ran").exists()


async def test_a_column_of_rays_objects_may_be_left_out(tq, tmp_path):
    table = table_of(pickled(), [pickle.dumps(1)]).append_column("n", [[7]])
    pq.write_table(table, tmp_path / "a")
    assert (await feed(tq, tqasync.sources.parquet(tmp_path / "a", fields=["n"])))["n"] == 7


async def test_with_allow_pickle_a_transform_gets_rays_objects(source_of):
    field = pa.field("v", pa.list_(pa.struct([pickled("day")])))
    source = source_of(table_of(field, [[{"day": pickle.dumps(DAY)}], [], None]))

    def add_year(batch):
        return batch | {"year": [row[0]["day"].year if row else 0 for row in batch["v"]]}

    async with tqasync.open(allow_pickle=True) as tq:
        batch = await feed(tq, source, transform=add_year)
    assert (lists(batch.get("v")), lists(batch["year"])) == (
        [[{"day": DAY}], [], None],
        [2024, 0, 0],
    )


# What the libraries themselves write

_WRITE = """
import datasets, numpy as np, pyarrow as pa, pyarrow.parquet as pq
from ray.data.extensions import ArrowTensorArray

grids = [np.arange(2 * n, dtype="int16").reshape(n, 2) for n in (1, 2)]
features = datasets.Features(
    grid=datasets.Array2D((None, 2), "int16"),
    cube=datasets.Array3D((1, 1, 2), "float32"),
    turns=datasets.List({"json": datasets.Json(), "grid": datasets.Array2D((1, 2), "int16")}),
)
turns = [[{"json": {"a": [0.3]}, "grid": [[1, 2]]}], []]
rows = {"grid": grids, "cube": [[[[1, 2]]], [[[3, 4]]]], "turns": turns}
dataset = datasets.Dataset.from_dict(rows, features)
dataset.to_parquet("set.parquet")
dataset.save_to_disk("set")
tensors = {"fixed": np.ones((2, 1, 2), bool), "grid": grids, "words": np.array([["a"], ["bé"]])}
table = pa.table({name: ArrowTensorArray.from_numpy(one) for name, one in tensors.items()})
pq.write_table(table, "ray.parquet")
"""
_READ = """
import json, sys
from tqasync.sources._resolve import as_source

def show(value):
    return [str(value.dtype), value.tolist()]

found = {name: list(as_source(name)) for name in ("set.parquet", "set", "ray.parquet")}
print(json.dumps([found, sorted({"datasets", "ray", "pandas"} & set(sys.modules))], default=show))
"""


def test_files_read_the_same_with_and_without_the_library_that_wrote_them(tmp_path):
    def run(program):
        command = [sys.executable, "-c", program]
        return json.loads(subprocess.check_output(command, cwd=tmp_path))

    with_libraries, _ = run(_WRITE + _READ)
    found, imported = run(_READ)
    assert (found, imported) == (with_libraries, [])
    assert found["set"] == found["set.parquet"]
    assert found["set"][0] == {
        "grid": ["int16", [[0, 1]]],
        "cube": ["float32", [[[1, 2]]]],
        "turns": [{"json": {"a": [0.3]}, "grid": ["int16", [[1, 2]]]}],
    }
    assert found["ray.parquet"][1] == {
        "fixed": ["bool", [[True, True]]],
        "grid": ["int16", [[0, 1], [2, 3]]],
        "words": ["bé"],
    }
