"""Memory is bounded: who waits for room, who may exceed it, and who is told that none will come."""

import asyncio

import pytest
import torch

import tqasync
from tests.logs import capture_warnings
from tqasync import Full, Timeout

KB = 1024
CAPACITY = 16
"""In rows."""


class Rig:
    """A queue with room for `CAPACITY` rows of one size."""

    def __init__(self, tq, row):
        self.tq = tq
        self.row = row

    def rows(self, count, value=0, field="x"):
        return {field: torch.full((count, self.row), value, dtype=torch.uint8)}

    def put(self, partition, count, value=0, **how):
        return self.tq.put(partition, self.rows(count, value), **how)

    def stream(self, partition, task, batch_size, fields=("x",), **how):
        return self.tq.stream(partition, task=task, fields=fields, batch_size=batch_size, **how)

    async def held(self):
        return (await self.tq.status()).bytes / self.row

    async def waiting(self, call):
        """Start a call, and return its task once the controller has had it wait."""
        task = asyncio.create_task(call)
        for _ in range(10):  # more round trips than any call needs to reach the controller
            await self.tq.status()
        assert not task.done(), task.result()
        return task

    async def assert_all_room_is_back(self):
        for partition in (await self.tq.status()).partitions:
            await self.tq.delete(partition)
        await self.put("fresh", CAPACITY, timeout=0)


@pytest.fixture(params=[KB, 300 * KB], ids=["small puts", "puts that reserve"])
async def rig(request):
    async with tqasync.open(
        max_name_length=1 << 20, capacity=CAPACITY * request.param, grace=0.05
    ) as tq:
        yield Rig(tq, request.param)


# A put waits


async def test_a_put_waits_at_capacity_until_rows_are_cleared(rig):
    meta = await rig.put("p", CAPACITY)
    put = await rig.waiting(rig.put("q", 2, value=7))
    await rig.tq.clear(meta[:2])
    assert (await rig.tq.get(await put))["x"].eq(7).all()
    assert await rig.held() == CAPACITY


async def test_a_row_is_freed_once_every_declared_task_has_acked_it(rig):
    await rig.tq.declare("p", tasks=["a", "b"])
    await rig.put("p", CAPACITY)
    put = await rig.waiting(rig.put("p", 4))
    for task, held in (("a", CAPACITY), ("b", CAPACITY - 8 + 4)):
        async with rig.stream("p", task, 8, max_steps=1) as stream:
            await anext(stream)
        if task == "b":
            await put
        assert await rig.held() == held


async def test_dropped_rows_are_freed_too(rig):
    await rig.tq.declare("p", tasks=["t"])
    await rig.put("p", 3)
    await rig.tq.seal("p")
    assert [len(meta) async for _, meta in rig.stream("p", "t", 2, tail="drop")] == [2]
    assert await rig.held() == 0


async def test_rows_stay_after_their_acks_until_tasks_are_declared(rig):
    await rig.put("p", 4)
    async with rig.stream("p", "t", 4) as stream:
        await anext(stream)
    assert await rig.held() == 4
    await rig.tq.declare("p", tasks=["t"])
    assert await rig.held() == 0


async def test_a_put_that_times_out_leaves_no_trace(rig):
    meta = await rig.put("p", CAPACITY)
    before = await rig.tq.status()
    with pytest.raises(Timeout, match=r"0.01 s: no room for .* in partition 'p'.*capacity of"):
        await rig.tq.put("p", rig.rows(1, field="y"), keys=["k"], tags=[{"n": 1}], timeout=0.01)
    assert await rig.tq.status() == before
    await rig.tq.clear(meta)
    assert len(await rig.tq.find("p")) == 0
    await rig.tq.put("p", {"y": ["the field is still free"]})
    await rig.assert_all_room_is_back()


async def test_small_puts_do_not_overtake_a_large_one(rig):
    meta = await rig.put("p", CAPACITY - 1)
    large = await rig.waiting(rig.put("p", 4))
    small = await rig.waiting(rig.put("p", 1))
    await rig.tq.clear(meta[:3])
    await large
    assert not small.done()
    await rig.tq.clear(meta[3])
    await small


async def test_a_cancelled_put_lets_those_behind_it_go(rig):
    await rig.put("p", CAPACITY - 1)
    large = await rig.waiting(rig.put("p", 4))
    small = await rig.waiting(rig.put("p", 1))
    large.cancel()
    await small
    assert await rig.held() == CAPACITY


@pytest.mark.parametrize(
    ("end", "kind", "message"),
    [
        (lambda tq: tq.seal("p"), tqasync.Sealed, "'p' is sealed"),
        (lambda tq: tq.delete("p"), tqasync.NotFound, "'p' was deleted while this put waited"),
        (lambda tq: tq.aclose(), tqasync.Disconnected, "closed"),
    ],
    ids=["seal", "delete", "close"],
)
async def test_waiting_puts_hear_of_the_end(rig, end, kind, message):
    await rig.put("p", CAPACITY)
    puts = [await rig.waiting(rig.put("p", 1)) for _ in range(2)]
    await end(rig.tq)
    for put in puts:
        with pytest.raises(kind, match=message):
            await put


async def test_the_waiting_put_of_a_client_that_left_is_never_written(rig):
    await rig.put("p", CAPACITY)
    async with tqasync.connect(rig.tq.address) as other:
        put = await Rig(other, rig.row).waiting(other.put("p", rig.rows(1)))
    with pytest.raises(tqasync.Disconnected):
        await put
    await rig.tq.clear("p")
    assert await rig.held() == 0
    await rig.assert_all_room_is_back()


async def test_keys_and_tags_count_against_the_capacity(rig):
    await rig.put("p", CAPACITY - 1)
    for row_metadata in ({"keys": ["k" * (rig.row + 1)]}, {"tags": [{"t": "t" * rig.row}]}):
        with pytest.raises(Timeout):
            await rig.tq.put("p", timeout=0, **row_metadata)


async def test_a_partition_at_its_own_capacity_holds_up_no_other(rig):
    await rig.tq.declare("p", capacity=4 * rig.row)
    meta = await rig.put("p", 4)
    with pytest.raises(Timeout, match="partition 'p': it holds"):
        await rig.put("p", 1, timeout=0)
    with pytest.raises(Full, match="can never fit in partition 'p'"):
        await rig.put("p", 5)
    put = await rig.waiting(rig.put("p", 1))
    await rig.put("q", CAPACITY - 4, timeout=0)
    await rig.tq.clear(meta[0])
    await put


async def test_a_partition_cannot_declare_more_than_the_queue_has(rig):
    await rig.tq.declare("p", capacity="1GB")
    meta = await rig.put("p", CAPACITY)
    with pytest.raises(Full, match="can never fit"):
        await rig.put("p", CAPACITY + 1)
    await rig.tq.clear(meta[0])
    await rig.put("p", 1, timeout=0)


# No silent wait


async def test_a_put_blocked_by_kept_rows_warns_at_once_and_names_declare(rig):
    await rig.put("kept", CAPACITY)
    with capture_warnings() as warnings:
        put = asyncio.create_task(rig.put("p", 1))
        warning = await warnings.next()
    assert "'kept' keeps its 16 rows until they are cleared" in warning
    assert "declare('kept', tasks=[...])" in warning
    await rig.tq.clear("kept")
    await put


async def test_a_put_that_waits_for_a_consumer_does_not_warn_at_once(rig, caplog):
    await rig.tq.declare("p", tasks=["t"])
    await rig.put("p", CAPACITY)
    with pytest.raises(Timeout, match="task 't' is declared and has no consumer"):
        await rig.put("p", 1, timeout=0.01)
    assert caplog.messages == []


async def test_a_long_wait_warns_again_and_again_with_what_is_missing():
    async with tqasync.open(capacity="1KB", warn_after=0.02) as tq:
        await tq.declare("p", tasks=["update"])
        await tq.put("p", {"x": torch.zeros(4, 64)})
        rank = tqasync.Rank(0, 2)
        async with tq.stream("p", task="update", fields=["x"], batch_size=1, rank=rank):
            with capture_warnings() as warnings:
                put = asyncio.create_task(tq.put("q", {"x": torch.zeros(1, 64)}))
                for _ in range(2):
                    warning = await warnings.next("no room for 256 B in partition 'q'")
                    assert warning.startswith("waiting for ")
                    assert "dp_rank 1 has not connected" in warning
        await tq.delete("p")
        await put


async def test_a_put_is_told_of_steps_that_keep_cleared_rows(rig):
    await rig.put("p", CAPACITY)
    async with rig.stream("p", "t", CAPACITY):
        await rig.tq.clear("p")
        with pytest.raises(Timeout, match=r"task 't' has unacked steps.*delete\('p'\)"):
            await rig.put("p", 1, timeout=0)


# Full


async def test_a_put_that_can_never_fit_is_refused_at_once(rig):
    with pytest.raises(Full, match=r"can never fit in partition 'p'.*fewer rows.*`capacity`"):
        await rig.put("p", CAPACITY + 1)
    assert await rig.held() == 0
    await rig.assert_all_room_is_back()


async def test_a_put_is_refused_when_no_task_can_form_a_step(rig):
    await rig.tq.declare("p", tasks=["t"])
    await rig.put("p", CAPACITY)
    earlier = await rig.waiting(rig.put("p", 1))
    step = asyncio.create_task(anext(rig.stream("p", "t", CAPACITY + 1)))
    for put in (earlier, rig.put("p", 1)):
        with pytest.raises(Full, match=r"task 't' needs 17 rows: 16 ready.*lower `batch_size`"):
            await put
    await rig.tq.seal("p")
    assert len((await step)[1]) == CAPACITY


async def test_a_put_waits_while_one_of_the_tasks_is_at_work(rig):
    await rig.tq.declare("p", tasks=["score", "train"])
    await rig.put("p", CAPACITY)
    async with (
        rig.stream("p", "train", 8, fields=["y"], max_steps=1) as train,
        rig.stream("p", "score", 8, max_steps=1) as score,
    ):
        trained = asyncio.create_task(anext(train))
        _, meta = await anext(score)
        put = await rig.waiting(rig.put("p", 1))
        await rig.tq.update(meta, {"y": [1] * 8})
        await trained
    await put


async def test_a_put_waits_for_a_short_batch_that_max_wait_will_let_go(rig):
    await rig.tq.declare("p", tasks=["t"])
    await rig.put("p", CAPACITY)
    async with rig.stream("p", "t", CAPACITY + 1, max_wait=0.05) as stream:
        put = asyncio.create_task(rig.put("p", 1))
        assert len((await anext(stream))[1]) == CAPACITY
    await put


# Work that is under way


@pytest.mark.parametrize("own", [False, True], ids=["the queue's", "the partition's"])
async def test_updates_never_wait_and_stop_at_twice_the_capacity(rig, own):
    count = 4 if own else CAPACITY
    await rig.tq.declare("p", capacity=count * rig.row if own else None)
    meta = await rig.put("p", count)
    put = await rig.waiting(rig.put("p", 1))
    await rig.tq.update(meta, rig.rows(count, field="y"))
    with pytest.raises(Full, match="up to twice the capacity"):
        await rig.tq.update(meta[0], rig.rows(1, field="z"))
    assert await rig.held() == 2 * count
    await rig.tq.clear(meta)
    await put


async def test_a_put_to_existing_keys_is_an_update_and_never_waits(rig):
    await rig.put("p", CAPACITY - 1, keys=[f"k{n}" for n in range(CAPACITY - 1)])
    put = await rig.waiting(rig.put("p", 1))
    await rig.tq.put("p", rig.rows(2, field="y"), keys=["k0", "k1"], timeout=0)
    put.cancel()


async def test_a_stage_exceeds_the_capacity_when_the_next_cannot_form_a_step(rig):
    await rig.tq.declare("in", tasks=["stage"])
    await rig.tq.declare("out", tasks=["train"])
    await rig.put("in", CAPACITY)
    async with (
        rig.stream("in", "stage", 1, prefetch=0) as stage,
        rig.stream("out", "train", 100),
    ):
        _, meta = await anext(stage)
        await rig.put("out", CAPACITY, consumes=meta, timeout=0)
        assert await rig.held() == 2 * CAPACITY - 1
        _, meta = await anext(stage)
        with pytest.raises(Full, match="up to twice the capacity"):
            await rig.put("out", 2, consumes=meta)
        assert (await rig.tq.status()).partitions["in"].tasks["stage"].done == 1


async def test_a_stage_waits_while_the_next_can_form_a_step(rig):
    await rig.tq.declare("in", tasks=["stage"])
    await rig.tq.declare("out", tasks=["train"])
    await rig.put("in", 8)
    await rig.put("out", 8)
    async with rig.stream("in", "stage", 1) as stage:
        _, meta = await anext(stage)
        async with rig.stream("out", "train", 4) as train:
            put = await rig.waiting(rig.put("out", 2, consumes=meta))
            await anext(train)
        await put
    assert await rig.held() == 7 + 4 + 2


async def test_a_waiting_stage_whose_rows_are_taken_back_writes_nothing(rig):
    await rig.tq.declare("out", tasks=["train"])
    await rig.put("in", 8)
    await rig.put("out", 8)
    async with rig.stream("in", "stage", 1, ack="manual") as stage:
        _, meta = await anext(stage)
        put = await rig.waiting(rig.put("out", 1, consumes=meta))
        await rig.tq.release(meta)
        with pytest.raises(tqasync.LeaseLost):
            await put
    assert await rig.held() == CAPACITY


def numbers(batch):
    return batch["x"][:, 0].tolist()


async def test_a_chain_of_stages_runs_through_a_full_queue(rig):
    tq, total = rig.tq, 2 * CAPACITY
    for partition in "abc":
        await tq.declare(partition, tasks=["next"])

    async def produce():
        for n in range(total):
            await rig.put("a", 1, value=n)
        await tq.seal("a")

    async def relay(source, target, size, copies):
        async for batch, meta in rig.stream(source, "next", size):
            await tq.put(target, {"x": batch["x"].repeat(copies, 1)}, consumes=meta)
            assert await rig.held() <= 2 * CAPACITY
        await tq.seal(target)

    async def train():
        return [n async for batch, _ in rig.stream("c", "next", 5) for n in numbers(batch)]

    *_, trained = await asyncio.gather(
        produce(), relay("a", "b", 2, copies=2), relay("b", "c", 3, copies=1), train()
    )
    assert sorted(trained) == sorted([*range(total)] * 2)
    assert await rig.held() == 0


@pytest.mark.parametrize("ring", ["a", "ab", "abc"])
async def test_a_cycle_of_stages_keeps_turning_in_a_full_queue(rig, ring):
    tq, hops = rig.tq, 4
    for partition in ring:
        await tq.declare(partition, tasks=["turn"])
    await rig.put("a", CAPACITY)
    finished = []

    async def batch_id(source, target):
        async for batch, meta in rig.stream(source, "turn", 2):
            if numbers(batch)[0] < hops:
                await tq.put(target, {"x": batch["x"] + 1}, consumes=meta)
                continue
            finished.extend(numbers(batch))
            if len(finished) == CAPACITY:
                for partition in ring:
                    await tq.seal(partition)

    await asyncio.gather(*map(batch_id, ring, ring[1:] + ring[0]))
    assert finished == [hops] * CAPACITY
    assert await rig.held() == 0
