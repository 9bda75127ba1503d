"""Public objects that were pickled under 7db0600 load, and work.

A pickle names each class by its module, and most attributes by their names.
"""

import asyncio
import json
from copy import copy

import numpy as np
import pytest

import tqasync
from tests.durable.scenario import RELEASE, rows, unpickle
from tests.sources.reading import plain
from tqasync import Collocated, ExecutionOptions, Processes, Rank, Remote

OPTIONS = ExecutionOptions(Collocated(2), copy, 5, True, 4, seed=6, timeout=7.5, max_restarts=8)
POOL = {"concurrency": 3, "devices": ["cpu"], "buffer_size": "1MB"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rank", Rank(1, 4, 2, 3)),
        ("execution_options", OPTIONS),
        ("placements", [Collocated(2), Processes(2, **POOL), Remote(2, nodes=["node"], **POOL)]),
    ],
)
def test_a_value_equals_one_made_today(name, expected):
    assert unpickle(f"objects/{name}") == expected


async def test_a_streaming_dataset_streams_with_its_arguments(tq):
    await tq.put("p", rows(*range(6)))
    dataset = unpickle("objects/dataset", tq.address)
    assert type(dataset) is tqasync.StreamingDataset
    batches = await asyncio.to_thread(list, dataset)
    assert {type(batch) for batch, _ in batches} == {dict}
    found = [(batch["x"].tolist(), meta.step) for batch, meta in batches]
    assert found == [([0], 0), ([1], 0), ([2], 1), ([3], 1)]


def test_errors_keep_their_classes_and_rows():
    errors = unpickle("objects/errors")
    assert len(errors) == 12
    for name, error in errors.items():
        assert type(error) is getattr(tqasync, name)
        assert (str(error), error.ids, error.keys) == ("text", (1, 2), ("a", None))


def test_a_status_keeps_its_figures():
    status = unpickle("objects/status")
    assert type(status) is tqasync.Status
    figures = json.loads((RELEASE / "objects" / "status.json").read_text())
    assert figures.items() <= status.scalars().items()
    assert [(finding.kind, finding.partition) for finding in status.diagnosis] == [
        ("failed", "broken")
    ]
    assert [(rank.dp_rank, rank.step) for rank in status.partitions["p"].tasks["t"].ranks] == [
        (0, 1)
    ]
    assert "the producer broke" in str(status)


async def test_a_data_config_configures_a_manager(tq):
    config, datasets = unpickle("objects/data_config"), {"train": [{"x": 1}], "valid": [{"x": 2}]}
    configured = config.configure(datasets, 2, ["node"])
    assert configured["train"] == ([{"x": 1}], True, OPTIONS, ())
    assert configured["valid"] == ([{"x": 2}], False, ExecutionOptions(), ())
    assert unpickle("objects/configured") == {"train": configured["train"]}
    async with tqasync.DatasetManager(tq, datasets, config) as manager:
        shard = await manager.get_dataset_shard("train", 0)
        assert [batch["x"].tolist() async for batch, _ in shard] == [[1]]


def values_of(source, field="x"):
    return [np.asarray(row[field]).tolist() for row in source]


@pytest.mark.parametrize(
    ("name", "field", "expected"),
    [
        ("jsonl", "x", list(range(10))),
        ("parquet", "x", list(range(100, 110))),
        ("megatron", "tokens", [[0, 1], [2, 3, 4]]),
        ("blend", "x", [0, 100, 1, 2, 101, 3, 102, 103]),
        ("blend_of_lists", "x", [0, 20, 1, 21]),
    ],
)
def test_a_source_gives_its_rows(name, field, expected):
    assert values_of(unpickle(f"objects/{name}"), field) == expected


@pytest.mark.parametrize(
    "name",
    [
        "blend",
        "blend_of_arrays",
        "shuffled_blend",
        "shuffled_jsonl",
        "shuffled_parquet",
        "shuffled_split",
    ],
)
def test_a_source_that_had_been_read_gives_the_same_rows(name):
    expected = json.loads((RELEASE / "read_sources" / "rows.json").read_text())[name]
    source = unpickle(f"read_sources/{name}")
    columns = source.read(np.arange(len(source))).columns
    assert {field: plain(column) for field, column in columns.items()} == expected
    assert {field: values_of(source, field) for field in expected} == expected


def test_a_split_gives_its_parts():
    split = unpickle("objects/split")
    assert (values_of(split.train), values_of(split.valid)) == ([0, 1, 2, 3, 4, 5], [6, 7, 8, 9])
    assert split.test is None
