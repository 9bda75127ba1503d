"""Puts and feeds of tensors that a GPU has yet to finish. tests/gpu/ has them on a real one."""

import asyncio
import threading
from contextlib import nullcontext
from dataclasses import dataclass

import pytest
import torch
from tensordict import TensorDict, lazy_stack, tensorclass

import tqasync
from tests.client.simulated_cuda import SimulatedGpus, Stream

VALUES = [[1, 2], [3, 4]]


@pytest.fixture
def gpus(monkeypatch):
    return SimulatedGpus(monkeypatch)


@pytest.fixture
def blocking():
    with tqasync.sync.open(capacity="256MB", allow_pickle=True) as queue:
        yield queue


@dataclass
class Rollout:
    scores: torch.Tensor


@tensorclass
class Typed:
    x: torch.Tensor


def rows_of(column):
    def row_of(value):
        tensor = value["scores"] if isinstance(value, dict) else getattr(value, "scores", value)
        return tensor.tolist()

    return list(map(row_of, column.unbind() if torch.is_tensor(column) else column))


FORMS = {
    "tensor": lambda tensor: {"x": tensor},
    "rows": lambda tensor: {"x": list(tensor)},
    "dicts": lambda tensor: {"x": [{"scores": row} for row in tensor]},
    "TensorDict": lambda tensor: TensorDict(x=tensor, batch_size=[2]),
    "tensorclass": lambda tensor: Typed(tensor, batch_size=[2]),
    "lazy stack": lambda tensor: lazy_stack([TensorDict(x=row) for row in tensor]),
}
STREAMS = [
    pytest.param(False, 0, id="default stream"),
    pytest.param(True, 0, id="side stream"),
    pytest.param(True, 1, id="side stream of another GPU"),
]


@pytest.mark.parametrize(("is_side", "index"), STREAMS)
async def test_an_async_write_follows_the_callers_stream_and_never_waits_on_the_loop(
    tq, gpus, is_side, index
):
    with gpus.side_stream(index) if is_side else nullcontext():
        for partition, form in FORMS.items():
            meta = await tq.put(partition, form(gpus.compute(VALUES, index)))
            assert rows_of((await tq.get(meta))["x"]) == VALUES
            await tq.update(meta, form(gpus.compute(VALUES[::-1], index)))
            assert rows_of((await tq.get(meta))["x"]) == VALUES[::-1]
        async with tq.group("groups", "g") as group:
            meta = await group.put({"x": gpus.compute(VALUES, index)})
        assert rows_of((await tq.get(meta))["x"]) == VALUES
        async with tq.group("shared", "g", shared={"x": gpus.compute(VALUES[0], index)}) as group:
            meta = await group.put({"n": [0, 1]})
        assert rows_of((await tq.get(meta))["x"]) == [VALUES[0]] * 2
    assert threading.current_thread() not in gpus.waiting_threads


@pytest.mark.parametrize(("is_side", "index"), STREAMS)
async def test_a_large_put_follows_the_callers_stream_and_copies_off_the_loop(
    tq, gpus, is_side, index
):
    values = torch.ones(2, 1 << 21)
    with gpus.side_stream(index) if is_side else nullcontext():
        meta = await tq.put("p", {"x": gpus.compute(values, index)})
    assert torch.equal((await tq.get(meta))["x"], values)
    assert threading.current_thread() not in gpus.waiting_threads


async def test_a_put_keeps_its_stream_when_another_task_changes_the_current_one(tq, gpus):
    async def change_stream():
        gpus.set_stream(Stream(gpus, 0))

    with gpus.side_stream():
        meta, _ = await asyncio.gather(tq.put("p", {"x": gpus.compute(VALUES)}), change_stream())
    assert rows_of((await tq.get(meta))["x"]) == VALUES


@pytest.mark.parametrize("later_is_on_gpu", [False, True])
async def test_the_later_of_two_puts_with_one_key_wins_over_a_slow_kernel(
    tq, gpus, later_is_on_gpu
):
    await tq.put("p", {"x": torch.tensor([0])}, keys=["k"])
    may_end = threading.Event()
    gpus.current_stream(1).kernels.append(may_end.wait)
    later = gpus.compute([2]) if later_is_on_gpu else torch.tensor([2])
    columns = [{"x": gpus.compute([1], 1)}, {"x": later}]
    puts = [asyncio.create_task(tq.put("p", data, keys=["k"])) for data in columns]
    try:
        for _ in range(3):  # new rows of the CPU's wait for neither
            await tq.put("other", {"x": torch.tensor([0])})
    finally:
        may_end.set()
    await asyncio.gather(*puts)
    assert (await tq.get(await tq.find("p")))["x"].tolist() == [2]


@pytest.mark.parametrize(("is_side", "index"), STREAMS)
def test_a_blocking_write_waits_for_the_callers_stream(blocking, gpus, is_side, index):
    forms = FORMS | {"pickled": lambda tensor: {"x": list(map(Rollout, tensor))}}
    with gpus.side_stream(index) if is_side else nullcontext():
        for partition, form in forms.items():
            meta = blocking.put(partition, form(gpus.compute(VALUES, index)))
            assert rows_of(blocking.get(meta)["x"]) == VALUES
            blocking.update(meta, data=form(gpus.compute(VALUES[::-1], index)))
            assert rows_of(blocking.get(meta)["x"]) == VALUES[::-1]
        with blocking.group("groups", "g") as group:
            meta = group.put({"x": gpus.compute(VALUES, index)})
        assert rows_of(blocking.get(meta)["x"]) == VALUES
        with blocking.group("shared", "g", shared={"x": gpus.compute(VALUES[0], index)}) as group:
            meta = group.put({"n": [0, 1]})
        assert rows_of(blocking.get(meta)["x"]) == [VALUES[0]] * 2
        meta = blocking.put("tagged", tags=[{"reward": gpus.compute(2, index)}])
        assert meta.tags == ({"reward": 2},)


def test_a_write_of_values_on_the_cpu_waits_for_no_stream(blocking, gpus):
    with gpus.side_stream():
        meta = blocking.put("p", {"x": torch.arange(2), "ids": VALUES, "info": [{"a": None}] * 2})
        blocking.update(meta, {"text": ["a", "b"]}, tags=[{"reward": 1.0}] * 2)
    assert not gpus.waiting_threads


async def fed(tq, source, **arguments):
    async with tq.feed("p", source, batch_size=2, **arguments):
        stream = tq.stream("p", task="t", fields=["x"], batch_size=1)
        return [row async for batch, _ in stream for row in rows_of(batch["x"])]


ROWS = [{"n": n} for n in range(5)]
DOUBLED = [[n, n] for n in range(5)]


@pytest.mark.parametrize("kind", ["function", "async function", "lambda"])
async def test_a_feed_waits_for_the_stream_that_its_transform_makes_current(tq, gpus, kind):
    def transform(columns):
        gpus.set_stream(Stream(gpus, 1))
        return {"x": gpus.compute([[n, n] for n in columns["n"]], 1)}

    async def transform_async(columns):
        return transform(columns)

    kinds = {"function": transform, "async function": transform_async}
    chosen = kinds.get(kind, lambda columns: transform_async(columns))
    assert await fed(tq, ROWS, transform=chosen) == DOUBLED
    assert threading.current_thread() not in gpus.waiting_threads


@pytest.mark.parametrize("kind", ["generator", "async generator", "dataset", "list"])
async def test_a_feed_waits_for_the_stream_of_its_source(tq, gpus, kind):
    def generate():
        with gpus.side_stream():
            yield from ({"x": gpus.compute(row)} for row in DOUBLED)

    async def generate_async():
        for row in generate():
            yield row

    class Dataset(torch.utils.data.Dataset):
        def __len__(self):
            return len(DOUBLED)

        def __getitem__(self, index):
            if gpus.current_stream() == torch.cuda.default_stream():
                gpus.set_stream(Stream(gpus, 0))
            return {"x": gpus.compute(DOUBLED[index])}

    async def unchanged(columns):
        return columns

    sources = {
        "generator": generate,
        "async generator": generate_async,
        "dataset": Dataset,
        "list": lambda: [{"x": gpus.compute(row)} for row in DOUBLED],
    }
    with gpus.side_stream():
        assert await fed(tq, sources[kind](), transform=unchanged) == DOUBLED
