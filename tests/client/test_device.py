"""`device` and `pin_memory`, as far as they can be seen without a GPU.

The "meta" device stands in for one: batches are rebuilt for it in the same way.
"""

import re
import resource
from collections import namedtuple

import pytest
import torch

import tqasync
from tests.client.streaming import READ, fill, reader, rest
from tqasync import ConfigError, Processes


async def test_the_cpu_as_a_device_changes_nothing(tq):
    await fill(tq, 2)
    assert await rest(reader(tq, device="cpu")) == [[0, 1]]


async def test_pin_memory_pins_or_says_that_it_cannot(tq, caplog):
    await fill(tq, 2)
    batch, _ = await anext(reader(tq, pin_memory=True))
    assert batch["x"].tolist() == [0, 1]
    assert batch["x"].is_pinned() == torch.cuda.is_available()
    assert ("pin_memory=True does nothing" in caplog.text) != torch.cuda.is_available()


@pytest.mark.parametrize(
    ("device", "message"), [("abacus", "not a device"), ("cuda:99", "sees"), (99, "sees")]
)
async def test_a_device_that_is_not_there_is_refused_at_once(tq, device, message):
    with pytest.raises(ConfigError, match=message):
        reader(tq, device=device)


async def test_every_tensor_moves_and_ragged_fields_still_share_their_offsets(tq):
    rows = {"ids": [[1, 2], [3]], "mask": [[1, 0], [1]], ("a", "b"): [1.0, 2.0], "text": ["x", "y"]}
    await tq.put("p", rows)
    batch, _ = await anext(reader(tq, fields=list(rows), device="meta"))
    assert batch.device.type == batch["a", "b"].device.type == batch["ids"].device.type == "meta"
    assert batch["ids"].offsets() is batch["mask"].offsets()
    assert list(batch["text"]) == ["x", "y"]


async def test_the_default_device_does_not_place_a_batch(tq):
    rows = {"padded": [[1, 2], [3]], "jagged": [[1], [2, 3]], "x": [1.0, 2.0]}
    with torch.device("meta"):
        await tq.put("p", rows | {"text": ["x", "y"]})
        batch, _ = await anext(reader(tq, fields=[*rows, "text"], pad={"padded": 0}))
    assert {batch[name].device.type for name in rows} == {"cpu"}
    assert batch["padded"].tolist() == [[1, 2], [3, 0]]


Pair = namedtuple("Pair", ["inputs", "name"])


@pytest.mark.parametrize("workers", [0, 1])
async def test_a_loader_moves_what_the_transform_returns(tq, workers):
    def transform(batch):
        return {"pairs": [Pair(batch["x"], batch["x"].device.type)]}

    await fill(tq, 2)
    dataset = tqasync.StreamingDataset(tq.address, "p", batch_size=2, transform=transform, **READ)
    [(batch, _)] = tqasync.StreamingDataLoader(
        dataset, num_workers=workers, device="meta", multiprocessing_context="fork"
    )
    [pair] = batch["pairs"]
    assert (pair.inputs.device.type, pair.inputs.shape, pair.name) == ("meta", (2,), "cpu")


async def test_a_feed_warns_of_a_gpu_that_is_not_there_and_goes_on(tq, caplog):
    async with tq.feed("p", [{"x": 1}], workers=Processes(1, devices=99)) as feed:
        await feed.wait()
    assert feed.rows == 1
    assert re.search(r"cuda:99.*sees", caplog.text)


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_a_spawned_worker_takes_more_tensors_than_there_are_descriptors(tq, few_descriptors):
    views = torch.arange(3000.0).bfloat16()
    rows = [{"x": torch.tensor(n), "view": views[n], "empty": torch.zeros(0)} for n in range(3000)]
    async with tq.feed("p", rows, batch_size=500, workers=Processes(1, devices="meta")):
        batch, _ = await anext(reader(tq, fields=["x", "view"], batch_size=3000))
    assert batch["x"].tolist() == list(range(3000))
    assert torch.equal(batch["view"], views)
    assert not any(tensor.is_shared() for row in rows for tensor in row.values())


async def test_a_spawned_worker_shares_a_large_tensor_of_the_source(tq):
    large = torch.arange(5e6).view(10, -1)
    async with tq.feed("p", [{"x": row} for row in large], workers=Processes(1, devices="meta")):
        batch, _ = await anext(reader(tq, batch_size=10))
    assert torch.equal(batch["x"].values(), large.flatten())
    assert large.is_shared()
