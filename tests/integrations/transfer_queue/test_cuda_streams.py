"""Puts of tensors that a simulated GPU has yet to finish."""

import asyncio
import threading

import pytest
import torch
from tensordict import TensorDict

from tests.client.simulated_cuda import SimulatedGpus

LARGE = torch.arange(1 << 16)


@pytest.fixture
def gpus(monkeypatch):
    return SimulatedGpus(monkeypatch)


async def test_a_large_async_put_follows_the_callers_stream_and_never_waits_on_the_loop(
    layer, gpus
):
    def batch():
        return TensorDict(x=gpus.compute(LARGE[None]), batch_size=[1])

    client = layer.get_client()
    with gpus.side_stream():
        await layer.async_kv_put("a", "p", {"x": gpus.compute(LARGE)})
        await layer.async_kv_batch_put(["b"], "p", batch())
        meta = await client.async_put(batch(), partition_id="p")
    rows = [*layer.kv_batch_get(["a", "b"], "p")["x"].unbind(), client.get_data(meta)["x"][0]]
    assert [row.equal(LARGE) for row in rows] == [True] * 3
    assert threading.current_thread() not in gpus.waiting_threads


async def test_a_put_that_is_cancelled_during_its_copy_writes_nothing(layer, gpus):
    loop, copying, cancelled = asyncio.get_running_loop(), asyncio.Event(), threading.Event()
    fields, before = {"x": gpus.compute(LARGE)}, asyncio.all_tasks()
    gpus.current_stream().kernels += [
        lambda: loop.call_soon_threadsafe(copying.set),
        cancelled.wait,
    ]
    put = asyncio.create_task(layer.async_kv_put("a", "p", fields))
    await copying.wait()
    put.cancel()
    await asyncio.wait([put])
    cancelled.set()
    await asyncio.wait(asyncio.all_tasks() - before)
    assert put.cancelled()
    assert layer.kv_list() == {}


def test_a_tensor_in_a_tag_is_read_after_its_kernels(layer, gpus):
    client, row = layer.get_client(), TensorDict(x=torch.zeros(1), batch_size=[1])

    def stored():
        return layer.kv_list("p")["p"]["a"]["reward"].tolist()

    with gpus.side_stream():
        layer.kv_put("a", "p", tag={"reward": gpus.compute([1])})
        assert stored() == [1]
        layer.kv_batch_put(["a"], "p", tags=[{"reward": gpus.compute([2])}])
        assert stored() == [2]
        meta = client.kv_retrieve_meta("a", "p")
        meta.custom_meta[0]["reward"] = gpus.compute([3])
        client.set_custom_meta(meta)
        assert stored() == [3]
        meta.custom_meta[0]["reward"] = gpus.compute([4])
        client.put(row, meta)
        assert stored() == [4]
