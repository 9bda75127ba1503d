"""Sources that other libraries and servers hold."""

import datetime
import gzip
import pickle
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from pyarrow import feather

import tqasync
from tests.feeds.pieces import fed, rows_of
from tests.sources.reading import chunks, column, numbered, plain, read_pass, stored, write_megatron
from tqasync.sources import arrow, jsonl, megatron, parquet
from tqasync.sources._resolve import as_source

COLUMNS = {"n": [0, 1, 2], "ids": [[], [1], [2, 3]], "maybe": [1, 2, None], "text": list("abc")}


@pytest.fixture
def dataset():
    import datasets

    return datasets.Dataset.from_dict(COLUMNS)


async def test_a_hugging_face_dataset_keeps_its_types_whatever_a_chunk_holds(tq, dataset):
    batch = await stored(tq, dataset)
    assert {name: plain(batch[name]) for name in COLUMNS} == COLUMNS
    assert (batch["ids"].is_nested, batch["ids"].dtype) == (True, torch.int64)


def test_a_hugging_face_dataset_keeps_its_selection_and_transform(dataset):
    chosen = as_source(dataset.select([2, 0]).with_format(None, columns=["text"]))
    assert list(pickle.loads(pickle.dumps(chosen))) == [{"text": "c"}, {"text": "a"}]
    assert column(dataset.with_transform(lambda rows: {"n": [-n for n in rows["n"]]})) == [
        0,
        -1,
        -2,
    ]


@pytest.mark.parametrize("style", [None, "arrow", "pandas"])
async def test_a_filtered_dataset_is_typed_by_the_rows_that_it_has(tq, dataset, style):
    kept = dataset.filter(lambda row: row["maybe"] is not None).select([1, 0, 1])
    maybe = (await stored(tq, kept.with_format(style)))["maybe"]
    assert (maybe.dtype, maybe.tolist()) == (torch.int64, [2, 1, 2])
    assert isinstance(next(chunks(dataset.select([0, 2]), 1)).columns["maybe"], list)


@pytest.mark.parametrize("with_image", [False, True])
async def test_a_datasets_arrays_are_dense_or_ragged(tq, with_image):
    import datasets

    features = {
        "fixed": datasets.Array4D((1, 1, 2, 1), "uint8"),
        "dynamic": datasets.Array5D((None, 1, 1, 1, 2), "float32"),
        "maybe": datasets.Array2D((None, 2), "int64"),
    }
    rows = {
        "fixed": [[[[[1], [2]]]], [[[[3], [4]]]]],
        "dynamic": [[[[[[0.5, 1]]]]] * n for n in (0, 2)],
        "maybe": [[[2**60 + 1, 2]], None],
    }
    dataset = datasets.Dataset.from_dict(rows, datasets.Features(features))
    if with_image:
        dataset = dataset.add_column("image", [None, None], feature=datasets.Image())
    batch = await stored(tq, dataset)
    assert {name: plain(batch[name]) for name in rows} == rows
    assert (batch["fixed"].dtype, batch["fixed"].shape) == (torch.uint8, (2, 1, 1, 2, 1))
    assert (batch["dynamic"].dtype, batch["dynamic"].is_nested) == (torch.float32, True)


async def test_a_datasets_images_and_json_are_decoded_beside_its_plain_values(tq, tmp_path):
    import datasets

    red = Image.new("RGB", (3, 2), "red")
    features = datasets.Features(
        images=datasets.List(datasets.Image()),
        extra=datasets.Json(),
        raw=datasets.Json(decode=False),
        ids=datasets.List(datasets.Value("int64")),
    )
    rows = {"images": [[red]], "extra": [{"p": 0.3}], "raw": ["[1]"], "ids": [[1, 2]]}
    dataset = datasets.Dataset.from_dict(rows, features)
    row = pickle.loads(pickle.dumps(as_source(dataset)))[0]
    assert list(row) == list(rows)
    assert row.pop("images")[0].tobytes() == red.tobytes()
    assert row == {"extra": {"p": 0.3}, "raw": "[1]", "ids": [1, 2]}

    assert plain((await stored(tq, dataset))["images"]) == [[red]]

    dataset.to_parquet(tmp_path / "a.parquet")
    assert list(parquet(tmp_path / "a.parquet")[0]["images"][0]) == ["bytes", "path"]


def with_images(dataset):
    import datasets

    return dataset.add_column("image", [None] * len(dataset), feature=datasets.Image())


def streaming(dataset):
    return dataset.to_iterable_dataset()


def streaming_without_features(dataset):
    mapped = streaming(dataset).map(lambda row: row)
    assert mapped.features is None
    return mapped


@pytest.mark.parametrize("make", [with_images, streaming])
@pytest.mark.parametrize("size", [1, 3])
async def test_a_dataset_that_gives_values_keeps_float64_and_nested_lists(tq, make, size):
    import datasets

    columns = {
        "score": [0.1, 0.2, 1e-60],
        "scores": [[], [0.1], [0.2, 0.3]],
        "maybe": [0.1, None, 0.3],
        "boxes": [[], [[0.1, 0.2]], [[0.3, 0.4], [0.5, 0.6]]],
        "spans": [[[1, 2]], [], [[3, 4], [5, 6]]],
    }
    batch = await fed(tq, make(datasets.Dataset.from_dict(columns)), batch_size=size)
    assert {name: plain(batch[name]) for name in columns} == columns
    assert (batch["score"].dtype, batch["scores"].dtype) == (torch.float64, torch.float64)
    assert (batch["boxes"].dtype, batch["spans"].dtype) == (torch.float64, torch.int64)


@pytest.mark.parametrize("make", [with_images, streaming, streaming_without_features])
async def test_a_datasets_dates_are_stored_as_arrows_unless_the_queue_pickles(tq, make):
    import datasets

    noon = datetime.datetime(2020, 1, 2, 12)
    columns = {
        "at": [noon, None],
        "turns": [[{"day": noon.date(), "text": "a"}], []],
        "took": [datetime.timedelta(seconds=3)] * 2,
        "price": [Decimal("1.50")] * 2,
    }
    dataset = datasets.Dataset.from_dict(columns)
    if make is not streaming_without_features:
        dataset = dataset.cast_column("at", datasets.Value("timestamp[s]"))
        dataset = dataset.cast_column("took", datasets.Value("duration[ms]"))

    def add_year(given):
        return given | {"year": [at and at.year for at in given["at"]]}

    batch = await fed(tq, make(dataset), transform=add_year, batch_size=1)
    assert rows_of(batch.select(*columns)) == list(as_source(dataset))
    assert list(batch["year"]) == [2020, None]
    async with tqasync.open(allow_pickle=True) as pickling:
        assert rows_of((await fed(pickling, make(dataset))).select(*columns)) == list(dataset)


async def test_an_iterable_hugging_face_dataset_can_be_read_again(dataset):
    source = as_source(dataset.to_iterable_dataset())
    for _ in range(2):
        assert [chunk.columns["n"] for chunk in await read_pass(source, 2)] == [[0, 1], [2]]
    assert source.repeatable


def test_a_ray_dataset_comes_in_order_or_shuffled(ray_cluster):
    program = """
import asyncio, numpy as np, ray
from tests.sources.reading import read_pass
from tqasync.sources._resolve import as_source

def images(rows):
    image = rows["id"][:, None, None].astype("f4") * np.ones((2, 3), "f4")
    return {"n": rows["id"], "image": image}

def order(source):
    chunks = asyncio.run(read_pass(source, 32))
    assert [chunk.rows for chunk in chunks] == [32, 32, 32, 4]
    numbers = np.concatenate([chunk.columns["n"] for chunk in chunks])
    pixels = np.concatenate([chunk.columns["image"] for chunk in chunks])
    assert (pixels == images({"id": numbers})["image"]).all() and pixels.dtype == np.float32
    return numbers.tolist()

dataset = ray.data.range(100, override_num_blocks=2).map_batches(images, batch_format="numpy")
source = as_source(dataset)
shuffled = order(source.shuffled(2**62))
assert order(source) == list(range(100)) == sorted(shuffled) != shuffled
assert not dataset.context.execution_options.preserve_order

options = {"local_shuffle_buffer_size": 1024, "local_shuffle_seed": 7}
many = ray.data.range(5000, override_num_blocks=7).materialize()
chunks = asyncio.run(read_pass(as_source(many).shuffled(7), 96))
many.context.execution_options.preserve_order = True
rays = [batch["id"].tolist() for batch in many.iter_batches(batch_size=96, **options)]
assert [chunk.columns["id"].tolist() for chunk in chunks] == rays
"""
    ray_cluster.run("-c", program)


def test_a_ray_datasets_later_blocks_may_differ_from_its_first(ray_cluster):
    program = """
import datetime, numpy as np, pandas as pd, pyarrow as pa, ray, torch, tqasync
from tests.sources.reading import plain

def fed(dataset, size=2, **settings):
    with tqasync.sync.open(**settings) as tq:
        with tq.feed("p", dataset, batch_size=size) as feed:
            feed.wait()
        return tq.get(tq.find("p"))

first = {"reward": [0], "id": [2**60 + 1], "maybe": [1], "ids": [[]], "answer": [12], "early": [1]}
second = {"reward": [0.5], "id": [1.5], "maybe": [None], "ids": [[5]], "answer": ["x"], "late": [2]}
for blocks in ([first, second], [second, first]):
    dataset = ray.data.from_arrow([pa.table(block) for block in blocks])
    for size in (1, 2):
        batch = fed(dataset, size)
        for name in first | second:
            assert plain(batch[name]) == [block.get(name, [None])[0] for block in blocks], name
        assert batch["reward"].dtype == torch.float64 and batch["ids"].is_nested

for rewards in ([True, 0.5], [0.5, True]):
    batch = fed(ray.data.from_arrow([pa.table({"reward": [reward]}) for reward in rewards]))
    assert (batch["reward"].dtype, batch["reward"].tolist()) == (torch.float64, rewards)

frames = [pd.DataFrame({"id": pd.array(ids, "Int64")}) for ids in ([2**60 + 1], [None, 2**60 + 3])]
assert plain(fed(ray.data.from_pandas(frames))["id"]) == [2**60 + 1, None, 2**60 + 3]

def arrays(row):
    n = max(row["id"], 1)  # the first block's arrays have one shape
    return {"ids": np.arange(n), "positions": np.ones((3, n), "i2"), "grid": np.ones((n, n))}

batch = fed(ray.data.range(4, override_num_blocks=2).map(arrays))
for name in ("ids", "positions", "grid"):
    assert plain(batch[name]) == [arrays({"id": n})[name].tolist() for n in range(4)], name
assert batch["ids"].is_nested and batch["positions"].is_nested

objects = ray.data.from_items([{"v": {1, 2}}, {"v": range(3)}], override_num_blocks=1)
try:
    fed(objects)
except tqasync.Error as error:
    assert "allow_pickle=True" in str(error)
else:
    raise AssertionError("unpickled")
assert plain(fed(objects, allow_pickle=True)["v"]) == [{1, 2}, range(3)]
"""
    ray_cluster.run("-c", program)


def test_every_format_is_read_from_s3(s3_server, s3_options, tmp_path):
    folder = f"{s3_server.bucket}/sources/{tmp_path.name}"
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"n": 0}\n{"n": 1}\n'))
    pq.write_table(pa.table({"n": np.arange(3)}), tmp_path / "a.parquet", row_group_size=2)
    feather.write_feather(pa.table({"n": np.arange(3)}), tmp_path / "a.arrow")
    write_megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    files = s3_server.files()
    files.pipe({f"{folder}/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})

    def read(reader, name):
        return pickle.loads(
            pickle.dumps(reader(f"s3://{folder}/{name}", storage_options=s3_options))
        )

    assert list(read(jsonl, "*.gz")) == numbered(2)
    assert list(read(parquet, "*.parquet")) == numbered(3)
    assert list(read(arrow, "a.arrow")) == numbered(3)
    assert column(read(megatron, "a"), "tokens") == [[1, 2], [3]]
    files.pipe(f"{folder}/a.jsonl.gz", b'{"n": 5}\n')
    assert list(read(jsonl, "*.gz")) == [{"n": 5}]
