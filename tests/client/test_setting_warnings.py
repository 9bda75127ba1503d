"""A controller's setting that a client is given as an argument warns, once and by name."""

import pickle
import re
from pathlib import Path

import pytest

import tqasync

READ = {"task": "t", "fields": ["x"], "batch_size": 2}
WARNING = (
    "ignoring capacity, max_rows, which only a controller reads: give such settings to "
    "tqasync.open or `tqasync serve`, and not to a client"
)


@pytest.fixture
def queue():
    with tqasync.sync.open(capacity="64MB", max_rows=100) as tq:
        tq.put("p", {"x": [0, 1]})
        tq.seal("p")
        yield tq


async def connect(queue, **settings):
    async with tqasync.connect(queue.address, **settings) as client:
        return len(await client.find("p"))


async def connect_sync(queue, **settings):
    with tqasync.sync.connect(queue.address, **settings) as client:
        return len(client.find("p"))


async def stream(queue, **settings):
    batches = tqasync.stream(queue.address, "p", **READ, **settings)
    return sum([len(meta) async for _, meta in batches])


async def dataset(queue, **settings):
    original = tqasync.StreamingDataset(queue.address, "p", **READ, **settings)
    with tqasync.StreamingDataLoader(pickle.loads(pickle.dumps(original))) as loader:
        loader.load_state_dict(loader.state_dict())
        return sum(len(meta) for _, meta in loader)


async def shard(queue, **settings):
    with tqasync.sync.DatasetManager(queue, {"train": [{"x": 0}, {"x": 1}]}) as manager:
        rows = manager.get_dataset_shard("train", 0, **settings)
        assert sum(len(meta) for _, meta in rows) == 2
        return sum([len(meta) async for _, meta in rows])


CLIENTS = pytest.mark.parametrize("count_rows", [connect, connect_sync, stream, dataset, shard])


@CLIENTS
async def test_an_argument_warns_once_and_has_no_effect(queue, count_rows, caplog):
    assert await count_rows(queue, max_rows=1, capacity="1KB", warn_after=60) == 2
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("WARNING", WARNING)
    ]


@CLIENTS
async def test_a_variable_none_and_the_queues_own_settings_do_not_warn(
    queue, count_rows, caplog, monkeypatch
):
    monkeypatch.setenv("TQASYNC_GRACE", "1")
    assert await count_rows(queue, capacity=None, shared_memory=False) == 2
    assert caplog.messages == []


def test_the_settings_that_do_not_warn_are_those_that_the_docs_give_to_a_client():
    page = (Path(__file__).parents[2] / "docs" / "interface.md").read_text()
    documented = re.findall(r"^\| `(\w+)` \|[^|]*\|[^|]*\| (?:both|client)\b", page, re.MULTILINE)
    assert set(documented) == {"address", *tqasync.ConnectSettings.__annotations__}
