"""A resume is the same whether a stream is entered, or a version set, before or after the load."""

import asyncio
from itertools import chain

import pytest
import torch

import tqasync
from tests.client.streaming import READ, counts, fill, numbered, reader, rest, take, waiting, xs
from tests.logs import capture_warnings
from tests.resume.runs import finish, job, resumed, saved, steps
from tqasync import ConfigError, LeaseLost, Rank, StreamingDataLoader, StreamingDataset, Timeout

ROWS = [{"x": x} for x in range(16)]
REST = [[8, 9, 10, 11], [12, 13, 14, 15]]
each_kind_of_rank = pytest.mark.parametrize("rank", [None, Rank(0, None), Rank(0, 1)])


async def roll_out(tq, key, timeout=0):
    async with tq.group("p", key, timeout=timeout) as group:
        await group.put({"x": [key]})
    return group.version


def trainer(tq, rank):
    return reader(tq, 1, sampler="group", rank=rank)


async def train_one_step(tq, rank):
    """Return the state after step 0, which is left unacked, and before its `set_version`."""
    await tq.declare("p", tasks=["t"], max_staleness=0, groups_per_version=1)
    await roll_out(tq, 0)
    stream = trainer(tq, rank)
    await take(stream)
    await stream.aclose()
    return stream.state_dict()


@each_kind_of_rank
async def test_a_counted_step_that_has_gone_stale_is_done_and_keeps_its_number(tq, rank, caplog):
    state = await train_one_step(tq, rank)
    await tq.set_version("p", 1)
    async with trainer(tq, rank) as stream:
        await roll_out(tq, 1)
        await stream.load_state_dict(state)
        batch, meta = await anext(stream)
        assert (meta.step, batch["x"].tolist()) == (1, [1])
    status = await counts(tq)
    assert (status.done, status.dropped, caplog.messages) == (2, {}, [])


@each_kind_of_rank
async def test_a_load_admits_no_group_before_the_version_rises(tq, rank):
    state = await train_one_step(tq, rank)
    await trainer(tq, rank).load_state_dict(state)
    with pytest.raises(Timeout):
        await roll_out(tq, 1)
    await tq.set_version("p", 1)
    assert await roll_out(tq, 1) == 1


@each_kind_of_rank
async def test_a_job_that_does_not_set_the_version_again_goes_on_with_a_warning(tq, rank):
    stream = trainer(tq, rank)
    await stream.load_state_dict(await train_one_step(tq, rank))
    with capture_warnings() as warnings:
        next_step = await waiting(tq, anext(stream))
        await warnings.next("call set_version after loading")
    await roll_out(tq, 1)
    assert (await next_step)[1].step == 1


@pytest.fixture
async def state(tq):
    """After step 2, of a run that has gone on to step 3."""
    await fill(tq, 16, declare=False)
    return await saved(tq, 2, 1)


@pytest.mark.parametrize("looks_at", [0, 1, 2])
async def test_a_late_rank_that_has_entered_or_looked_at_batches_evicts_nobody(tq, state, looks_at):
    first, second = job(tq)
    await first.load_state_dict(state)
    assert await take(first) == [8, 9]
    async with second:
        await steps([second], looks_at)
        await second.load_state_dict(state)
        assert await rest(second) == [[10, 11], [14, 15]]
    assert await rest(first) == [[12, 13]]


async def test_a_late_rank_that_has_entered_cannot_load_another_state(tq, state):
    first, second = job(tq)
    start = second.state_dict()
    await first.load_state_dict(state)
    async with second:
        with pytest.raises(ConfigError, match="load the same one on every rank"):
            await second.load_state_dict(start)
    assert await rest(first) == [[8, 9], [12, 13]]


async def test_a_restart_spares_a_rank_that_the_last_run_never_had(tq, state):
    async with job(tq)[0] as alone:
        await alone.load_state_dict(state)
        await take(alone)
        await alone.aclose()
    first, second = job(tq)
    await second.load_state_dict(state)
    assert await take(second) == [10, 11]
    await first.load_state_dict(state)
    assert (await rest(second), await rest(first)) == ([[14, 15]], [[8, 9], [12, 13]])


async def test_a_rank_that_has_only_entered_is_taken_along(tq, state):
    first, second = job(tq)
    async with second:
        await first.load_state_dict(state)
        assert second.state_dict() == state
        assert await finish([first, second]) == REST


async def test_a_rank_that_waits_for_rows_is_taken_along(tq, state):
    await tq.delete("p")
    first, second = job(tq)
    asking = await waiting(tq, take(second))
    await first.load_state_dict(state)
    await fill(tq, 16)
    assert (await take(first), await asking) == ([8, 9], [10, 11])


async def test_a_rank_that_has_entered_with_another_state_is_not_taken_along(tq, state):
    first, second = job(tq)
    start = first.state_dict()
    await first.load_state_dict(state)
    await take(first)
    await second.load_state_dict(state)
    await second.__aenter__()
    await first.load_state_dict(start)
    with pytest.raises(LeaseLost, match="has loaded a state"):
        await anext(second)


async def test_competitors_may_all_enter_before_any_loads(tq, tmp_path):
    await fill(tq, 8)
    async with reader(tq) as stream:
        await take(stream)
        state = stream.state_dict()
        await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as queue, reader(queue) as one, reader(queue) as two:
        await one.load_state_dict(state)
        rows = [await take(one)]
        await two.load_state_dict(state)
        rows += chain(*await asyncio.gather(rest(one), rest(two)))
    assert sorted(rows) == [[2, 3], [4, 5], [6, 7]]


@pytest.mark.parametrize("comes", [True, False])
async def test_a_late_rank_at_its_own_pace_keeps_the_step_that_it_counts(tq, tmp_path, comes):
    def pair(tq):
        return [reader(tq, rank=Rank(rank, None), prefetch=0) for rank in range(2)]

    await fill(tq, 8)
    old = pair(tq)
    assert await steps(old, 1) == [[0, 1, 2, 3]]
    await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as restored:
        first, second = pair(restored)
        await first.load_state_dict(old[0].state_dict())
        assert await take(first) == [4, 5]
        if comes:
            await second.load_state_dict(old[1].state_dict())
        assert await rest(first) == ([[6, 7]] if comes else [[6, 7], [2, 3]])


@pytest.mark.parametrize("sampler", ["fifo", "group"])
async def test_unfinished_steps_are_balanced_anew_for_other_ranks(tq, tmp_path, sampler):
    async def shares(streams):
        batches = [batch for batch, _ in [await anext(stream) for stream in streams]]
        return [sorted(map(len, batch["x"].unbind())) for batch in batches]

    options = {"sampler": sampler, "balance": "x"}
    rows = {"x": [torch.arange(length) for length in (1, 1, 1, 1, 9, 8, 2, 1, 5)]}
    await tq.put("p", rows, groups=list(range(9)), group_size=1)
    await tq.seal("p")
    old = job(tq, 4, **options)
    await shares(old)
    await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as restored:
        new = await resumed(restored, old[0].state_dict(), 2, **options)
        assert sorted(await shares(new)) == [[1, 9], [2, 8]]
        assert [(await anext(stream))[1].padding for stream in new] == [(False,), (True,)]


def test_a_loaders_iterator_that_was_made_before_the_load_starts_at_the_state():
    with tqasync.sync.open() as tq:
        tq.put("p", numbered(16))
        tq.seal("p")
        dataset = StreamingDataset(tq.address, "p", **READ, batch_size=4, rank=Rank(0, 1))
        with StreamingDataLoader(dataset) as loader:
            states = [loader.state_dict() for _ in loader]
            batches = iter(loader)
            loader.load_state_dict(states[1])
            assert list(map(xs, batches)) == REST


def feed(tq):
    return tq.feed("p", ROWS, tasks=["t", "u"], batch_size=4)


async def test_a_feeds_state_that_one_task_refuses_moves_no_other(tq):
    one, other = reader(tq, rank=Rank(0, 1)), reader(tq, task="u", rank=Rank(0, 1))
    async with feed(tq) as running, one, other:
        await steps([one], 4), await steps([other], 1)
        state = running.state_dict()
        await steps([one], 2), await steps([other], 3)
        with pytest.raises(ConfigError, match=r"task 'u' .* freed or cleared"):
            running.load_state_dict(state)
        assert (await take(one), await take(other)) == ([12, 13], [8, 9])


async def test_a_feeds_state_that_names_an_unknown_task_creates_no_other(tq):
    async with feed(tq) as running:
        await steps(streams := [reader(tq), reader(tq, task="u")], 1)
        state = running.state_dict()
    async with tqasync.open() as fresh, fresh.feed("p", ROWS, tasks=["t"], batch_size=4) as running:
        with pytest.raises(ConfigError, match="has no task 'u'"):
            running.load_state_dict(state)
        assert await take(reader(fresh)) == [0, 1]
    assert all(stream.state_dict()["step"] == 1 for stream in streams)


async def test_a_feeds_state_frees_no_row_to_which_it_rewinds_another_task(tq):
    async with feed(tq) as running:
        await steps(old := [reader(tq), reader(tq, task="u")], 1)
        await steps(old[:1], 1)
        state = running.state_dict()
    async with tqasync.open() as fresh, feed(fresh) as running:
        await running.wait()
        await rest(reader(fresh, task="u"))
        async with reader(fresh) as one:
            running.load_state_dict(state)
            assert (await take(one), await take(reader(fresh, task="u"))) == ([4, 5], [2, 3])
