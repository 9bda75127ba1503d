"""`device` and `pin_memory`, as far as they can be seen without a GPU.

The "meta" device stands in for one: batches are rebuilt for it in the same way.
"""

import re
import resource
from collections import UserDict, defaultdict, deque, namedtuple
from dataclasses import dataclass, field
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass
from torch.nn.utils.rnn import pack_sequence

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


async def transformed(tq, transform, **placement):
    """Return what a loader makes of one batch's transform."""
    await fill(tq, 2)
    dataset = tqasync.StreamingDataset(tq.address, "p", batch_size=2, transform=transform, **READ)
    [(batch, _)] = tqasync.StreamingDataLoader(dataset, **placement)
    return batch


class BatchEncoding(UserDict):
    """As that of transformers: its items are attributes too, and it has the tokens' words."""

    def __init__(self, data, encodings):
        super().__init__(data)
        self.encodings = encodings

    def __getattr__(self, name):
        try:
            return self.data[name]
        except KeyError:
            raise AttributeError(name) from None


async def test_a_tokenizers_output_keeps_its_type_and_its_attributes(tq):
    encoding = BatchEncoding({"input_ids": torch.ones(2, 3)}, ["words"])
    moved = await transformed(tq, lambda _: encoding, device="meta")
    assert (type(moved), moved.encodings) == (BatchEncoding, ["words"])
    assert (moved.input_ids.is_meta, encoding.input_ids.is_cpu) == (True, True)


@dataclass(frozen=True, slots=True)
class Frozen:
    x: torch.Tensor
    name: str = "kept"


@dataclass
class Derived:
    source: torch.Tensor
    unset: torch.Tensor = field(init=False)

    def __post_init__(self):
        self.x, self.itself = self.source + 1, self


@tensorclass
class Typed:
    x: torch.Tensor
    name: str


class Stored(UserDict):
    __copy__ = None  # as a mapping of the user's own, whose copies share their dict


async def test_every_container_moves_its_tensors_and_keeps_its_type(tq):
    x = torch.ones(2, 3)
    by_attribute = [Frozen(x), Derived(x), SimpleNamespace(x=x), Typed(x, "kept", batch_size=[2])]
    by_key = [defaultdict(list, x=x), MappingProxyType({"x": x}), Stored(x=x), TensorDict(x=x)]
    others = [
        deque([x], maxlen=3),
        x.max(0),
        pack_sequence(list(x)),
        lazy_stack([TensorDict(x=x), TensorDict(x=x[:1])]),
        (x.shape, Frozen),
    ]
    given = [by_attribute, by_key, others]
    moved = await transformed(tq, lambda _: given, device="meta")
    for before, after in zip(given, moved, strict=True):
        assert list(map(type, after)) == list(map(type, before))
    assert all(value.x.is_cpu for value in by_attribute)
    assert all(value["x"].is_cpu for value in by_key)
    by_attribute, by_key, (queue, largest, packed, stack, unchanged) = moved
    assert all(value.x.is_meta for value in by_attribute)
    assert all(value["x"] is queue[0] for value in by_key)
    assert (by_attribute[0].name, by_attribute[3].name, by_key[0]["new"]) == ("kept", "kept", [])
    assert (queue[0].is_meta, queue.maxlen, largest.indices.is_meta) == (True, 3, True)
    assert (packed.data.is_meta, packed.batch_sizes.tolist()) == (True, [2, 2, 2])
    assert [(row["x"].is_meta, len(row["x"])) for row in stack.unbind(0)] == [(True, 2), (True, 1)]
    assert unchanged is others[-1]


@pytest.mark.parametrize("workers", [0, 1])
async def test_jagged_views_keep_their_own_lengths(tq, monkeypatch, workers):
    """A copy stands in for pinning, since the "meta" device has no values to compare."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
    dense, starts = torch.arange(64.0).view(2, 32), torch.zeros(2, dtype=torch.int64)

    def prefixes(_):
        views = [
            torch.nested.narrow(dense, 1, starts, torch.tensor([n, n + 2]), layout=torch.jagged)
            for n in range(1, 30)
        ]
        return views, views[0] * 2

    options = {"num_workers": workers, "multiprocessing_context": "fork", "pin_memory": True}
    views, doubled = await transformed(tq, prefixes, **options)
    for n, view in enumerate(views, 1):
        rows = [dense[0, :n].tolist(), dense[1, : n + 2].tolist()]
        assert [row.tolist() for row in view.unbind()] == rows
    assert torch.equal((doubled - views[0]).values(), views[0].values())


async def test_a_feed_warns_of_a_gpu_that_is_not_there_and_goes_on(tq, caplog):
    workers = Processes(1, devices=99, start_method="fork")
    async with tq.feed("p", [{"x": 1}], workers=workers) as feed:
        await feed.wait()
    assert feed.rows == 1
    assert re.search(r"cuda:99.*sees", caplog.text)


@pytest.fixture
def few_descriptors():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


async def test_a_spawned_worker_shares_a_large_tensor_and_copies_more_than_there_are_descriptors(
    tq, few_descriptors
):
    views, large = torch.arange(3000.0).bfloat16(), torch.arange(6e6).view(3000, -1)
    small = [{"x": torch.tensor(n), "view": views[n], "empty": torch.zeros(0)} for n in range(3000)]
    rows = [row | {"large": part} for row, part in zip(small, large, strict=True)]
    async with tq.feed("p", rows, batch_size=500, workers=Processes(1, devices="meta")):
        batch, _ = await anext(reader(tq, fields=["x", "view", "large"], batch_size=3000))
    assert batch["x"].tolist() == list(range(3000))
    assert torch.equal(batch["view"], views)
    assert torch.equal(batch["large"].values(), large.flatten())
    assert not any(tensor.is_shared() for row in small for tensor in row.values())
    assert large.is_shared()
