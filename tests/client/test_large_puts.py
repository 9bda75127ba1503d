"""A put that takes long to encode leaves its caller's event loop free."""

import asyncio
import pickle
import threading

import pytest
import torch

import tqasync


class PickledOffLoop:
    """It is pickled only once the event loop has done something else."""

    def __init__(self):
        self._loop, self._thread = asyncio.get_running_loop(), threading.current_thread()

    def __reduce__(self):
        if threading.current_thread() is self._thread:
            raise pickle.PicklingError("this holds up the event loop")
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()
        return str, ("encoded",)


LABORIOUS = {
    "strided": lambda: torch.arange(1 << 21).view(-1, 2).T,
    "lists of numbers": lambda: [list(range(1 << 15))] * 2,
    "many rows": lambda: list(torch.arange(4096).view(-1, 2)),
}


@pytest.mark.parametrize("kind", LABORIOUS)
async def test_the_loop_goes_on_while_a_laborious_put_is_encoded(kind):
    column = LABORIOUS[kind]()
    async with tqasync.open(allow_pickle=True) as tq:
        witness = [PickledOffLoop(), *[None] * (len(column) - 1)]
        meta = await tq.put("p", {"x": column, "witness": witness})
        first, last = await tq.get(meta[0]), await tq.get(meta[-1])
    assert first["witness"][0] == "encoded"
    assert torch.equal(last["x"][0], torch.as_tensor(column[-1]))


async def test_very_many_rows_are_put_and_then_cleared_by_their_meta():
    numbers = torch.arange(70_000)
    async with tqasync.open() as tq:
        meta = await tq.put("p", {"x": numbers})
        assert torch.equal((await tq.get(meta))["x"], numbers)
        await tq.clear(meta[2:-1])
        assert (await tq.get(await tq.find("p")))["x"].tolist() == [0, 1, 69_999]
        await tq.clear(meta[[*range(20_000), 0]])
        assert (await tq.find("p")).ids == meta.ids[-1:]
