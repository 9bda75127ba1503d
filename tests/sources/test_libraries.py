"""Sources that other libraries and servers hold."""

import gzip
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.sources.reading import column, numbered, plain, read_pass, stored, write_megatron
from tqasync.sources import jsonl, megatron, parquet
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
"""
    ray_cluster.run("-c", program)


def test_every_format_is_read_from_s3(s3_server, s3_options, tmp_path):
    folder = f"{s3_server.bucket}/sources/{tmp_path.name}"
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"n": 0}\n{"n": 1}\n'))
    pq.write_table(pa.table({"n": np.arange(3)}), tmp_path / "a.parquet", row_group_size=2)
    write_megatron(tmp_path / "a", [[[1, 2]], [[3]]])
    files = s3_server.files()
    files.pipe({f"{folder}/{path.name}": path.read_bytes() for path in tmp_path.iterdir()})

    def read(reader, name):
        return pickle.loads(
            pickle.dumps(reader(f"s3://{folder}/{name}", storage_options=s3_options))
        )

    assert list(read(jsonl, "*.gz")) == numbered(2)
    assert list(read(parquet, "*.parquet")) == numbered(3)
    assert column(read(megatron, "a"), "tokens") == [[1, 2], [3]]
    files.pipe(f"{folder}/a.jsonl.gz", b'{"n": 5}\n')
    assert list(read(jsonl, "*.gz")) == [{"n": 5}]
