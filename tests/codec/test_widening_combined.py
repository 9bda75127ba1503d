"""Widening works with ranks, groups, samplers, views, loader workers and checkpoints."""

import asyncio
import random
from contextlib import AsyncExitStack

import pytest
import torch
from tensordict import TensorDict, lazy_stack

import tqasync
from tests.values import assert_same, counting, jagged

# Each column starts narrow, and widens twice or more.
NUMBERS = [True, 2, 0.5, 2**24 + 1, None, "a"]
LISTS = [[], [True], [2, 3], [0.5], [2**24 + 1], None]


def values_of(column):
    if isinstance(column, torch.Tensor):
        return [row.tolist() for row in column.unbind()]
    return [row.data for row in column.tensordicts]


def type_of(column):
    return (column.dtype, column.is_nested) if isinstance(column, torch.Tensor) else object


def row(index):
    return {"n": [index], "x": [NUMBERS[index]], "ids": [LISTS[index]]}


def check(batch):
    """Assert that a batch has the values that were put, and return its rows' numbers."""
    numbers = batch["n"].tolist()
    assert values_of(batch.get("x")) == [NUMBERS[index] for index in numbers]
    assert values_of(batch.get("ids")) == [LISTS[index] for index in numbers]
    return numbers


READ = {"task": "t", "fields": ["n", "x", "ids"]}


@pytest.mark.parametrize("seed", range(6))
async def test_prefetching_ranks_and_replicas_agree_while_several_clients_widen(tq, seed):
    order = sorted(random.Random(seed).choices(range(6), k=48))

    async def produce(indexes):
        async with tqasync.connect(tq.address) as client:
            for start in range(0, len(indexes), 3):
                puts = (client.put("p", row(index)) for index in indexes[start : start + 3])
                await asyncio.gather(*puts)

    async def consume(dp_rank, replica):
        rank = tqasync.Rank(dp_rank, 2, replica, 2)
        options = {"batch_size": 2, "micro_batch_size": 1, "prefetch": 4 * replica, "rank": rank}
        return [batch async for batch, _ in tq.stream("p", **READ, **options)]

    consumers = asyncio.gather(*(consume(*divmod(index, 2)) for index in range(4)))
    await asyncio.gather(produce(order[::2]), produce(order[1::2]))
    await tq.seal("p")
    ranks = await consumers
    for step in zip(*ranks, strict=True):
        assert len({(type_of(batch.get("x")), type_of(batch.get("ids"))) for batch in step}) == 1
    for batches in (ranks[0] + ranks[2], ranks[1] + ranks[3]):
        assert sorted(number for batch in batches for number in check(batch)) == order


async def test_a_group_is_whole_though_its_rollouts_widen_and_a_stale_one_is_dropped(tq):
    await tq.declare("p", max_staleness=0)
    await tq.put("p", row(0), groups=["old"], group_size=1)
    await tq.set_version("p", 1)
    async with tq.group("p", "new") as group:
        await asyncio.gather(*(group.put(row(index)) for index in range(6)))
    await tq.seal("p")
    (batch,) = [batch async for batch, _ in tq.stream("p", **READ, batch_size=2, sampler="group")]
    assert sorted(check(batch)) == [0, 1, 2, 3, 4, 5]


async def test_the_priority_sampler_draws_rows_of_every_earlier_type(tq):
    for index in range(6):
        await tq.put("p", row(index), tags=[{"priority": 1}])
    stream = tq.stream("p", **READ, batch_size=6, sampler="priority", max_steps=20)
    assert {number async for batch, _ in stream for number in check(batch)} == set(range(6))


async def test_a_released_row_comes_again_in_the_wider_type(tq):
    await tq.put("p", {"x": [1]})
    options = {"task": "t", "fields": ["x"], "batch_size": 1, "ack": "manual", "prefetch": 0}
    async with tq.stream("p", **options) as stream:
        _, meta = await anext(stream)
        await tq.update(meta, {"x": [0.5]})
        await stream.release(meta)
        assert_same((await anext(stream))[0]["x"], torch.tensor([0.5]))


async def test_views_of_large_rows_are_converted_and_leave_the_stored_ones_alone(tq):
    rows = [list(range(100_000)), [0.5] * 100_000]
    for values in rows:
        meta = await tq.put("p", {"x": [values]})
    async with tq.stream("p", task="t", fields=["x"], batch_size=2, copy=False) as stream:
        batch, _ = await anext(stream)
        assert values_of(batch["x"]) == rows
        batch["x"].values().zero_()
    assert values_of((await tq.get(meta))["x"]) == rows[1:]


async def test_a_token_budget_counts_rows_of_every_earlier_dtype(tq):
    rows = [[], [True] * 4, [2] * 3, [0.5]]
    for values in rows:
        await tq.put("p", {"x": [values]})
    await tq.seal("p")
    stream = tq.stream("p", task="t", fields=["x"], batch_size=4, balance="x", max_tokens=4)
    batches = [values_of(batch["x"]) async for batch, _ in stream]
    assert [sum(map(len, batch)) for batch in batches] == [4, 4]
    assert sorted(values for batch in batches for values in batch) == sorted(rows)


async def test_a_lazy_stack_is_balanced_before_its_lengths_have_varied(tq):
    options = {"batch_size": 2, "balance": "x", "max_tokens": 5}
    async with tq.stream("p", task="t", fields=["x"], **options) as stream:
        await tq.put("p", lazy_stack([TensorDict(x=counting(3))] * 2))
        assert [len((await anext(stream))[0]) for _ in range(2)] == [1, 1]
        await tq.put("p", lazy_stack([TensorDict(x=counting(length)) for length in (3, 2)]))
        assert len((await anext(stream))[0]) == 2


def test_loader_workers_convert_the_rows_that_they_fetch():
    with tqasync.sync.open() as tq:
        for index in range(6):
            tq.put("p", row(index))
        tq.seal("p")
        dataset = tqasync.StreamingDataset(tq.address, "p", **READ, batch_size=3)
        with tqasync.StreamingDataLoader(dataset, num_workers=2) as loader:
            assert [check(batch) for batch, _ in loader] == [[0, 1, 2], [3, 4, 5]]


async def test_a_step_that_one_rank_has_had_keeps_its_type_in_a_checkpoint(tq, tmp_path):
    def streams(queue):
        options = {"task": "t", "fields": ["x"], "batch_size": 1}
        return [queue.stream("p", **options, rank=tqasync.Rank(rank, 2)) for rank in range(2)]

    await tq.put("p", {"x": [1, 2]})
    async with streams(tq)[0] as first:
        await anext(first)
        await tq.put("p", {"x": [0.5, 3]})
        await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as restored, AsyncExitStack() as stack:
        ranks = [await stack.enter_async_context(stream) for stream in streams(restored)]
        for expected in ([1, 2], [0.5, 3]):
            one, other = (batch["x"] for batch, _ in await asyncio.gather(*map(anext, ranks)))
            assert (one.dtype, [one.item(), other.item()]) == (other.dtype, expected)


async def test_a_checkpoint_keeps_widened_shapes_and_optional_fields(tq, tmp_path):
    rows = [counting(2, 3), counting(2, 3), counting(2, 5)]
    await tq.put("p", lazy_stack([TensorDict(x=rows[0])]))
    await tq.put("p", lazy_stack([TensorDict(x=rows[1], y=torch.ones(1)), TensorDict(x=rows[2])]))
    options = {"task": "t", "fields": ["x", "y"], "batch_size": 3}
    async with tq.stream("p", **options) as stream:
        await anext(stream)
        await tq.checkpoint(tmp_path)
    async with (
        tqasync.open(restore=tmp_path) as restored,
        restored.stream("p", **options) as stream,
    ):
        batch, _ = await anext(stream)
        assert "lack" not in str(await restored.status())
    assert_same(batch["x"], jagged(rows, 1))
    assert values_of(batch.get("y")) == [None, torch.ones(1), None]


async def test_get_gives_one_type_for_any_rows_in_any_order(tq):
    for index in range(5):
        await tq.put("p", row(index))
    meta = await tq.find("p")
    for chosen in ([0], [3, 0, 3, 1], [2, 1, 0] * 100):
        batch = await tq.get(meta[chosen])
        assert check(batch) == chosen
        assert type_of(batch.get("ids")) == (torch.float64, True)
