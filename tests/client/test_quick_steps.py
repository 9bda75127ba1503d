"""Consumers whose steps are so quick that they begin them without asking the controller."""

import asyncio
import os
import signal

import pytest

import tqasync
from tests.client.forked import child
from tests.client.streaming import counts, fill, flat, numbered, ranks, reader, rest, take, xs
from tests.durable.controllers import restartable
from tqasync import LeaseLost, Rank
from tqasync import _wire as wire
from tqasync._client.connection import Connection
from tqasync._client.streaming import pace
from tqasync._controller.scheduling import delivery

alone_or_in_lockstep = pytest.mark.parametrize("rank", [None, Rank(0, 1)])


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """The time by which streams judge their pace. It stands still, so every step is quick."""
    now = [0.0]
    monkeypatch.setattr(pace, "perf_counter", lambda: now[0])
    return now


@pytest.fixture
def asked(monkeypatch):
    """The requests for a step that this process has sent."""
    requests, send = [], Connection.send

    def record(*arguments, **options):
        call = send(*arguments, **options)
        if isinstance(call.request, wire.Next):
            requests.append(call.request)
        return call

    monkeypatch.setattr(Connection, "send", record)
    return requests


async def warm_up(tq, *streams):
    """Take 20 steps, after which each stream has consent for many more."""
    for _ in range(20):
        for stream in streams:
            await anext(stream)
        await tq.status()
    assert (await counts(tq)).leased > 20


@pytest.mark.parametrize("sampler", ["fifo", "shuffle"])
@pytest.mark.parametrize("rank", [None, Rank(0, 1)])
async def test_quick_steps_need_few_requests_and_equal_slow_ones(tq, asked, clock, rank, sampler):
    await tq.put("p", numbered(403), keys=list(map(str, range(403))), tags=[{"a": 1}] * 403)
    await tq.seal("p")

    async def steps(task, seconds):
        options = {"micro_batch_size": 2, "rank": rank, "sampler": sampler, "tail": "pad"}
        stream, seen = reader(tq, 4, task=task, **options), []
        async for batch, meta in stream:
            clock[0] += seconds
            state = stream.state_dict() | {"task": ""}
            seen.append((batch["x"].tolist(), meta.step, meta.keys, meta.tags, meta.padding, state))
            await tq.wait_version("p", 0)  # lets the controller keep up
        return seen

    slow = await steps("slow", 1)
    assert len(asked) == 102
    assert await steps("quick", 0) == slow
    assert len(asked) < 102 + 20


async def test_slow_steps_are_offered_no_further_than_prefetch(tq, clock):
    await fill(tq, 100)
    stream = reader(tq, 1)
    for _ in range(20):
        await anext(stream)
        clock[0] += 0.02
    assert (await counts(tq)).leased == 3


@alone_or_in_lockstep
async def test_max_steps_leaves_the_other_rows_to_the_next_stream(tq, rank):
    await fill(tq, 200)
    assert flat(await rest(reader(tq, 1, rank=rank, max_steps=50))) == list(range(50))
    assert (await counts(tq)).ready == 150


@alone_or_in_lockstep
@pytest.mark.parametrize("change", ["update", "clear", "release"])
async def test_a_change_shows_after_no_more_steps_than_prefetch(tq, rank, change):
    meta = await fill(tq, 200)
    stream = reader(tq, 1, rank=rank)
    await warm_up(tq, stream)
    _, current = await anext(stream)
    if change == "update":
        await tq.update(meta[23], numbered(1, 1000))
    else:
        await (tq.clear(meta[23]) if change == "clear" else tq.release(current))
    third = {"update": [1000], "clear": [], "release": [20, 23]}[change]
    assert flat(await rest(stream)) == [21, 22, *third, *range(24, 200)]


@alone_or_in_lockstep
async def test_an_update_shows_in_the_only_step_beyond_prefetch(tq, rank):
    meta = await fill(tq, 24)
    stream = reader(tq, 1, rank=rank)
    for _ in range(21):
        await anext(stream)
    await tq.update(meta[23], numbered(1, 1000))
    assert flat(await rest(stream)) == [21, 22, 1000]


async def test_new_tags_show_in_the_steps_that_a_checkpoint_has_restored(tq, tmp_path):
    await tq.put("p", numbered(100))
    async with reader(tq, 1, rank=Rank(0, 1)) as stream:
        await warm_up(tq, stream)
        await tq.checkpoint(tmp_path / "saved")
    async with tqasync.open(restore=tmp_path / "saved") as restored:
        await restored.update((await restored.find("p"))[30:], tags=[{"new": True}] * 70)
        await restored.seal("p")
        metas = [meta async for _, meta in reader(restored, 1, rank=Rank(0, 1))]
    assert [meta.ids[0] for meta in metas if meta.tags[0]] == list(range(30, 100))


async def test_uneven_rows_are_fetched_ahead_only_as_far_as_their_padding_allows(tq, monkeypatch):
    monkeypatch.setattr(delivery, "_EXTRA_BYTES", 32 * 8000)
    await tq.put("p", {"x": [[1] * (1 if row % 32 else 1000) for row in range(32 * 60)]})
    stream = reader(tq, 32, rank=Rank(0, 1), pad={"x": 0})
    for _ in range(20):
        await anext(stream)
        assert (await counts(tq)).leased <= 32 * (1 + 2 + 4)


async def test_a_staleness_bound_that_is_declared_later_holds(tq):
    await fill(tq, 200, seal=False, declare=False)
    stream = reader(tq, 1)
    await warm_up(tq, stream)
    await tq.declare("p", max_staleness=0)
    await tq.set_version("p", 1)
    await tq.put("p", numbered(1, 1000))
    assert await take(stream) == [1000]


@pytest.mark.parametrize("cause", ["loss", "load"])
async def test_a_lost_rank_or_a_load_stops_a_rank_that_has_consent(tq, cause):
    await fill(tq, 400, declare=False)
    survivor, other = ranks(tq, 2, 1)
    start = other.state_dict()
    await warm_up(tq, survivor, other)
    if cause == "loss":
        await other.__aexit__(ValueError, ValueError(), None)
    else:
        await other.load_state_dict(start)
    with pytest.raises(LeaseLost, match="dp_rank 1"):
        await anext(survivor)
    assert await take(reader(tq, 1, rank=Rank(0, 2))) == [38 if cause == "loss" else 0]


@pytest.mark.parametrize("left", ["stream", "queue"])
async def test_an_exception_repeats_no_step_that_all_ranks_acked_before_it(tmp_path, left):
    with restartable(tmp_path) as controller:
        address = controller.address
        async with tqasync.connect(address) as tq, tqasync.connect(address) as own:
            await fill(tq, 400)
            failing, peer = reader(own, 1, rank=Rank(0, 2)), reader(tq, 1, rank=Rank(1, 2))
            await warm_up(tq, failing, peer)
            controller.freeze()
            for _ in range(10):
                await anext(failing)
                await anext(peer)
            block = failing if left == "stream" else own
            leaving = asyncio.ensure_future(block.__aexit__(ValueError, ValueError(), None))
            await asyncio.wait([leaving], timeout=0.05)  # all is in the controller's sockets
            controller.thaw()
            await leaving
            assert (await counts(tq)).done == 2 * 29


async def test_a_competitor_gets_the_steps_that_a_busy_consumer_had_consent_for(tq):
    await fill(tq, 200)
    busy = reader(tq, 1)
    await warm_up(tq, busy)
    assert sorted(flat(await rest(reader(tq, 1, max_steps=180)))) == list(range(20, 200))
    assert await rest(busy) == []


async def test_lost_bytes_raise_at_their_own_step_of_an_offer(tmp_path):
    async with tqasync.open(tmp_path) as tq:
        await tq.put("p", numbered(30))
        before = set(tmp_path.rglob("*"))
        lost = await tq.put("p", numbered(1, 30))
        [blob] = [path for path in set(tmp_path.rglob("*")) - before if path.is_file()]
        blob.unlink()
        await tq.put("p", numbered(100, 31))
        stream = reader(tq, 1)
        assert [await take(stream) for _ in range(30)] == [[row] for row in range(30)]
        with pytest.raises(tqasync.DataLost) as caught:
            await anext(stream)
        assert caught.value.ids == lost.ids


def block_after_50_steps(pipe, address, rank):
    async def train():
        async with tqasync.connect(address) as tq:
            seen = []
            async for item in reader(tq, 1, rank=rank):
                seen += xs(item)
                if len(seen) == 50:
                    pipe.send(seen)
                    pipe.recv()
            pipe.send(seen[50:])

    asyncio.run(train())


@pytest.fixture
def blocking():
    with tqasync.sync.open(capacity="64MB", grace=0.1) as tq:
        tq.put("p", numbered(300))
        tq.seal("p")
        yield tq


@alone_or_in_lockstep
def test_a_killed_consumer_repeats_only_the_step_that_it_was_at(blocking, rank):
    with child(block_after_50_steps, blocking.address, rank) as victim:
        assert victim.hear() == list(range(50))
    assert sorted(flat(map(xs, reader(blocking, 1, rank=rank)))) == list(range(49, 300))


def test_a_competitor_of_a_frozen_consumer_gets_its_share_and_no_row_of_the_other(blocking):
    with child(block_after_50_steps, blocking.address, None) as frozen:
        first = frozen.hear()
        os.kill(frozen.process.pid, signal.SIGSTOP)
        share = flat(map(xs, reader(blocking, 1, max_steps=180)))
        os.kill(frozen.process.pid, signal.SIGCONT)
        frozen.pipe.send("go on")
        assert sorted(first + share + frozen.hear()) == list(range(300))
