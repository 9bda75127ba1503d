"""The memory of large batches is used again, but never while anything refers to it."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import Future

import pytest
import torch

import tqasync
from tests.client.forked import child, say_and_hang
from tqasync._client.fetch import buffers as pooling
from tqasync._client.fetch import reader
from tqasync._client.fetch.buffers import BufferPool
from tqasync._codec.tensors import bytes_of

MB = 1 << 20


async def batch_of(tq, value):
    return await tq.get(await tq.put("p", {"x": torch.full((4, MB // 8), value)}))


def idle(buffers):
    return sum(map(len, buffers._idle))


async def test_the_next_batch_gets_the_memory_of_one_that_is_gone(tq):
    address = (await batch_of(tq, 1))["x"].data_ptr()
    gc.collect()
    assert idle(tq._client._buffers) >= 4 * MB
    batch = await batch_of(tq, 2)
    assert batch["x"].data_ptr() == address
    assert (batch["x"] == 2).all()


async def test_a_thread_that_has_filled_a_batch_does_not_keep_its_memory(tq, monkeypatch):
    resume, set_result = threading.Event(), Future.set_result

    def set_result_and_stall(future, result):
        set_result(future, result)
        resume.wait()

    meta = await tq.put("p", {"x": torch.ones(4, MB // 4)})
    monkeypatch.setattr(Future, "set_result", set_result_and_stall)
    try:
        await tq.get(meta)
        gc.collect()
        assert idle(tq._client._buffers) >= 4 * MB
    finally:
        resume.set()


@pytest.mark.parametrize(
    "part",
    [
        lambda x: x[3, :8],
        lambda x: x.numpy()[1:],
        lambda x: torch.empty(0, dtype=x.dtype).set_(x.untyped_storage()),
        torch.from_dlpack,
        lambda x: x.share_memory_(),
    ],
    ids=["slice", "array", "storage", "dlpack", "shared"],
)
async def test_any_part_of_a_batch_keeps_its_memory(tq, part):
    kept = part((await batch_of(tq, 1))["x"])
    gc.collect()
    await batch_of(tq, 2)
    assert (kept == 1).all()


async def test_a_closed_queue_keeps_no_memory_and_its_batches_keep_theirs():
    async with tqasync.open() as tq:
        kept = await batch_of(tq, 1)
        await batch_of(tq, 2)
        buffers = tq._client._buffers
    assert (kept["x"] == 1).all()
    del kept
    gc.collect()
    assert idle(buffers) == 0


async def test_a_forked_child_keeps_a_batch_whose_memory_its_parent_uses_again(tq):
    def look_when_asked(pipe, held):
        pipe.recv()
        say_and_hang(pipe, int(held[0]["x"].numpy().max()))

    held = [await batch_of(tq, 1)]
    with child(look_when_asked, held) as heir:
        held.clear()
        gc.collect()
        await batch_of(tq, 2)
        heir.pipe.send(None)
        assert heir.hear() == 1


async def test_a_pinned_batch_is_torchs_own_memory_and_never_a_view(tq, monkeypatch):
    pinned = []

    def allocate(count, dtype, **_):
        pinned.append(tensor := torch.empty(count, dtype=dtype))
        return tensor, bytes_of(tensor)

    monkeypatch.setattr(reader, "allocate", allocate)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: self)
    await tq.put("p", {"x": torch.ones(4, MB // 8), "text": list("abcd")})
    options = {"fields": ["x", "text"], "batch_size": 4, "pin_memory": True, "copy": False}
    batch, _ = await anext(tq.stream("p", task="t", **options))
    assert [tensor.data_ptr() for tensor in pinned] == [batch["x"].data_ptr()]
    assert (batch["x"] == 1).all()
    assert list(batch["text"]) == list("abcd")


async def test_the_heap_is_retained_until_large_batches_of_objects_stop_coming(tq, monkeypatch):
    pool, released = tq._client._buffers, asyncio.Event()
    meta = await tq.put("p", {"text": ["x" * (MB // 4)] * 20})
    await tq.get(meta)
    first_timer = pool._heap_timer
    monkeypatch.setattr(pooling, "_HEAP_SECONDS", 0)
    await tq.get(meta)
    assert first_timer.cancelled()
    weakref.finalize(pool._top_of_heap, released.set)
    await released.wait()


def test_the_heap_is_not_retained_for_a_batch_above_the_limit():
    pool = BufferPool(10 * MB)
    pool.retain_heap(10 * MB, MB)
    assert pool._top_of_heap.nbytes == MB
    pool.retain_heap(11 * MB, MB)
    assert pool._top_of_heap is None


def test_idle_memory_stays_within_its_limit():
    buffers = BufferPool(10 * MB)
    held = [buffers.take(n * MB) for n in range(1, 13)]
    while held:
        held.pop()
        assert idle(buffers) <= 10 * MB
    assert idle(buffers) >= 6 * MB
