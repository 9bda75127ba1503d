"""The same programs give the same results on every backend."""

import asyncio
import multiprocessing

import pytest

import tqasync
from tests.backends.rows import drain, everything, numbers_in, rows, stream
from tests.values import ROWS, SAMPLES, assert_same


@pytest.fixture
async def tq(storage):
    async with tqasync.open(capacity="64MB", **storage) as queue:
        yield queue


async def test_every_kind_of_value_comes_back_as_it_was_put(tq):
    columns = {f"f{index}": sample for index, sample in enumerate(SAMPLES.values())}
    await tq.put("together", {name: sample.column for name, sample in columns.items()})
    await tq.seal("together")
    [batch] = [
        batch
        async for batch, _ in tq.stream("together", task="t", fields=[*columns], batch_size=ROWS)
    ]
    puts = (tq.put("apart", {name: sample.column}) for name, sample in columns.items())
    for (name, sample), meta in zip(columns.items(), await asyncio.gather(*puts), strict=True):
        assert_same(batch.get(name), sample.expected)
        assert_same((await tq.get(meta)).get(name), sample.expected)


async def test_a_later_stage_adds_a_field_and_acked_rows_are_freed(tq):
    await tq.declare("p", tasks=["t", "u"])
    await asyncio.gather(*(tq.put("p", rows([n])) for n in range(40)))
    await tq.put("p", rows(range(40, 2040)))
    await tq.seal("p")
    async for batch, meta in stream(tq, 500):
        await tq.update(meta, {"twice": 2 * batch["n"]})
    seen = []
    async for batch, _ in tq.stream("p", task="u", fields=["n", "x", "twice"], batch_size=300):
        seen += numbers_in(batch)
        assert batch["twice"].tolist() == [2 * n for n in batch["n"].tolist()]
    assert sorted(seen) == list(range(2040))
    assert (await tq.status()).bytes == 0


async def test_ranks_get_disjoint_rows_and_replicas_the_same(tq, storage):
    await tq.put("p", rows(range(32)))
    await tq.seal("p")

    async def read(dp_rank, replica):
        shared = storage.get("shared_memory")
        async with tqasync.connect(tq.address, shared_memory=shared) as own:
            return await drain(own, 4, rank=tqasync.Rank(dp_rank, 2, replica, 2))

    a0, a1, b0, b1 = await asyncio.gather(read(0, 0), read(0, 1), read(1, 0), read(1, 1))
    assert (a0, b0) == (a1, b1)
    assert len(a0) == len(b0)
    assert sorted(a0 + b0) == list(range(32))


@pytest.mark.parametrize(("context", "workers"), [("fork", 2), ("forkserver", 1)])
async def test_loader_workers_deliver_each_row_once_and_in_order(tq, context, workers):
    # Such a worker inherits nothing, as a spawned one does, and all share one import of torch.
    multiprocessing.set_forkserver_preload(["tqasync._torch.loader"])
    await tq.put("p", rows(range(21)))
    await tq.seal("p")
    dataset = tqasync.StreamingDataset(tq.address, "p", task="t", fields=["n", "x"], batch_size=4)
    how = {"num_workers": workers, "multiprocessing_context": context}
    with tqasync.StreamingDataLoader(dataset, **how) as loader:
        assert [n for batch, _ in loader for n in numbers_in(batch)] == list(range(21))


@pytest.mark.parametrize("width", [16, 100_000], ids=["small", "large"])
async def test_a_cancelled_put_leaves_all_its_rows_or_none(tq, width):
    await tq.put("p", rows([0, 1], width))
    for pair, turns in enumerate([0, 1, 2, 3, 5, 8, 13, 21, 55, 200], 1):
        put = asyncio.create_task(tq.put("p", rows([2 * pair, 2 * pair + 1], width)))
        await cancel_after(turns, put)
    await tq.put("p", rows([100, 101], width))
    numbers = await everything(tq)
    assert numbers[:2] + numbers[-2:] == [0, 1, 100, 101]
    assert [n + 1 for n in numbers[::2]] == numbers[1::2]
    await tq.clear("p")
    assert (await tq.status()).bytes == 0


async def test_cancelled_reads_lose_no_row(tq):
    await tq.put("p", rows(range(24), 50_000))
    await tq.seal("p")
    seen = []

    async def take(batches):
        seen.extend(numbers_in((await anext(batches))[0]))

    async with stream(tq, 2) as batches:
        for turns in (0, 1, 2, 3, 5, 8, 13, 21, 55):
            await cancel_after(turns, asyncio.create_task(take(batches)))
        seen += [n async for batch, _ in batches for n in numbers_in(batch)]
    assert seen == list(range(24))


async def test_closing_a_client_under_its_puts_ends_each_of_them(tq):
    client = await tqasync.connect(tq.address)
    puts = [client.put("p", rows([n], 100_000)) for n in range(8)]
    puts += [client.put("small", rows([n])) for n in range(8)]
    *outcomes, _ = await asyncio.gather(*puts, client.aclose(), return_exceptions=True)
    assert all(
        isinstance(outcome, tqasync.BatchMeta | tqasync.Disconnected) for outcome in outcomes
    )


async def cancel_after(turns, task):
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    if not task.cancelled():
        task.result()
