"""Puts that run at once share a write, and each still stands or falls by itself."""

import asyncio
import itertools

import pytest
import torch

import tqasync
from tests.backends.conftest import storage  # noqa: F401
from tests.backends.rows import drain, everything, numbers_in, rows
from tqasync import SchemaError, Sealed, Timeout
from tqasync._client.fetch.storage import StorageClient


def mixed(n):
    count = 1 + n % 3
    ids = [torch.arange(n % 5)] * count
    return {**rows([n] * count, 4), "ids": ids, "text": ["é" * n] * count}


async def test_each_put_names_its_own_rows(storage):  # noqa: F811
    async with tqasync.open(**storage) as tq:
        await tq.put("p", mixed(1), keys=["7/0", "1/1"])

        def put(n):
            count = 1 + n % 3
            keys = [f"{n}/{row}" for row in range(count)] if n % 4 else None
            tags = [{"n": n}] * count if n % 2 else None
            return tq.put("p", mixed(n), keys=keys, tags=tags, version=n // 20)

        metas = await asyncio.gather(*map(put, range(2, 60)))
        for n, meta in enumerate(metas, 2):
            batch, count = await tq.get(meta), 1 + n % 3
            assert numbers_in(batch) == [n] * count
            assert [row.tolist() for row in batch["ids"].unbind()] == [list(range(n % 5))] * count
            assert batch.get("text").tolist() == ["é" * n] * count
            assert meta.tags == ({"n": n} if n % 2 else {},) * count
            assert meta.versions == (n // 20,) * count
        assert metas[5].ids[0] == 0


async def test_concurrent_puts_are_stored_together(tmp_path):
    async with tqasync.open(tmp_path, state_dir=tmp_path / "state") as tq:
        await tq.put("p", rows([0]))
        await asyncio.gather(*(tq.put("p", rows([n])) for n in range(1, 65)))
        assert sorted(await everything(tq)) == list(range(65))
        assert len(list(tmp_path.glob("tqasync-*/*-*"))) <= 3


async def test_first_puts_that_disagree_on_a_new_field_are_not_mixed(tq):
    await tq.declare("p")
    values = [torch.tensor([n / 2]) if n % 2 else torch.tensor([n]) for n in range(6)]
    puts = (tq.put("p", {"x": value}) for value in values)
    outcomes = await asyncio.gather(*puts, return_exceptions=True)
    assert [isinstance(outcome, SchemaError) for outcome in outcomes] == [False, True] * 3
    assert (await tq.get(await tq.find("p")))["x"].tolist() == [0, 2, 4]


async def test_the_later_of_two_puts_with_one_key_wins(tq):
    await tq.put("p", rows([0]), keys=["first"])
    await asyncio.gather(*(tq.put("p", rows([n]), keys=[str(n % 3)]) for n in range(9)))
    assert await everything(tq) == [0, 6, 7, 8]


async def test_a_refused_put_fails_no_other(tq):
    await tq.put("p", rows([0]), groups=["full"], group_size=1)
    groups = ["a", "b", "full", "c"]
    puts = (
        tq.put("p", rows([n]), groups=[group], group_size=1) for n, group in enumerate(groups, 1)
    )
    outcomes = await asyncio.gather(*puts, return_exceptions=True)
    assert [isinstance(outcome, SchemaError) for outcome in outcomes] == [False, False, True, False]
    assert await everything(tq) == [0, 1, 2, 4]


async def test_a_sealed_partition_takes_the_puts_that_only_update(tq):
    await tq.put("p", rows([0, 1]), keys=["a", "b"])
    await tq.seal("p")
    puts = (tq.put("p", rows([n]), keys=[key]) for n, key in enumerate("acb", 5))
    outcomes = await asyncio.gather(*puts, return_exceptions=True)
    assert isinstance(outcomes[1], Sealed)
    assert await everything(tq) == [5, 7]


async def test_puts_that_fit_go_in_and_the_rest_wait(tq):
    await tq.declare("p", tasks=["t"], capacity=4 * 1032)
    await tq.put("p", rows([0]))
    puts = (tq.put("p", rows([n]), timeout=0.05) for n in range(1, 9))
    outcomes = await asyncio.gather(*puts, return_exceptions=True)
    assert [isinstance(outcome, Timeout) for outcome in outcomes] == [False] * 3 + [True] * 5

    async def produce():
        await asyncio.gather(*(tq.put("p", rows([n])) for n in range(4, 40)))
        await tq.seal("p")

    assert (await asyncio.gather(produce(), drain(tq, 2)))[1] == list(range(40))


@pytest.mark.parametrize("turns", range(1, 4))
async def test_the_caller_of_a_cancelled_put_may_change_its_tensors(tq, turns):
    await tq.put("p", rows([0]))
    data = [rows([n]) for n in range(1, 6)]
    puts = [asyncio.create_task(tq.put("p", columns)) for columns in data]
    for _ in range(turns):
        await asyncio.sleep(0)
    puts[2].cancel()
    data[2]["x"][:] = -1
    await asyncio.wait(puts)
    assert await everything(tq) in ([0, 1, 2, 3, 4, 5], [0, 1, 2, 4, 5])


async def test_a_cancelled_put_does_not_overwrite_a_later_put(tmp_path, monkeypatch):
    stalled, go_on, store = asyncio.Event(), asyncio.Event(), StorageClient.put

    async def stall_the_batch(storage_client, buffers):
        if next(uploads) == 2:
            stalled.set()
            await go_on.wait()
        return await store(storage_client, buffers)

    uploads = itertools.count()
    monkeypatch.setattr(StorageClient, "put", stall_the_batch)
    async with tqasync.open(tmp_path, capacity="128KB") as tq:  # so that no blob is shared
        await tq.put("p", rows([0]))
        puts = [asyncio.create_task(tq.put("p", rows([n]), keys=[str(n)])) for n in (1, 2, 3)]
        await stalled.wait()
        puts[2].cancel()
        later = await tq.put("p", rows([9]), keys=["3"])
        go_on.set()
        await asyncio.wait(puts)
        assert numbers_in(await tq.get(later)) == [9]
        assert sorted(await everything(tq)) == [0, 1, 2, 9]


async def test_a_late_row_of_a_dropped_group_shifts_no_meta(tq):
    def put(n, group):
        return tq.put("p", rows([n]), keys=[str(n)], groups=[group], group_size=2)

    await put(0, "old")
    await tq.drop_group("p", "dropped")
    metas = await asyncio.gather(put(1, "a"), put(2, "dropped"), put(0, "old"), put(3, "b"))
    assert [meta.keys for meta in metas[2:]] == [("0",), ("3",)]
