"""A saved state resumes together with a checkpoint of the queue, or with its journal."""

from contextlib import AsyncExitStack

import pytest

import tqasync
from tests.client.streaming import fill, numbered, reader, rest, take
from tests.resume.runs import ROWS, SAMPLERS, finish, job, resumed, saved, steps
from tqasync import ConfigError

ANY_SAMPLER = SAMPLERS | {
    "priority": {"sampler": "priority", "sampler_options": {"max_times_sampled": 2}},
    "group": {"sampler": "group"},
}


async def run(tq, folder, options, checkpoint_at, *, tasks=("t",)):
    """The state after step 4, and the next five steps."""
    await tq.declare("p", tasks=tasks)
    tags = [{"priority": 1.0 + row} for row in range(ROWS)]
    await tq.put("p", numbered(ROWS), tags=tags, groups=list(range(ROWS)), group_size=1)
    await tq.seal("p")
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(stream) for stream in job(tq, **options)]
        all_steps = []
        while len(all_steps) < 9:
            all_steps += await steps(streams, 1)
            if len(all_steps) == 4:
                state = streams[0].state_dict()
            if len(all_steps) == checkpoint_at:
                await tq.checkpoint(folder)
    return state, all_steps[4:]


@pytest.mark.parametrize("options", ANY_SAMPLER.values(), ids=ANY_SAMPLER)
@pytest.mark.parametrize("checkpoint_at", [3, 4, 5], ids=["before", "together", "after"])
async def test_any_sampler_goes_on_from_a_checkpoint_within_a_step(
    tq, tmp_path, options, checkpoint_at
):
    state, expected = await run(tq, tmp_path, options, checkpoint_at)
    async with tqasync.open(restore=tmp_path) as restored:
        assert await steps(await resumed(restored, state, **options), 5) == expected


@pytest.mark.parametrize("name", ANY_SAMPLER)
async def test_the_steps_hold_the_same_rows_on_other_ranks(tq, tmp_path, name):
    state, expected = await run(tq, tmp_path, ANY_SAMPLER[name], 4)
    await tq.delete("p")
    await tq.restore(tmp_path)
    assert await steps(await resumed(tq, state, 4, **ANY_SAMPLER[name]), 5) == expected


async def test_a_later_checkpoint_serves_only_if_its_rows_were_kept(tq, tmp_path):
    state, _ = await run(tq, tmp_path / "freed", {}, 7)
    await tq.delete("p")
    _, expected = await run(tq, tmp_path / "kept", {}, 7, tasks=())
    async with tqasync.open(restore=tmp_path / "freed") as restored:
        with pytest.raises(ConfigError, match="freed or cleared; restore a checkpoint"):
            await resumed(restored, state)
    async with tqasync.open(restore=tmp_path / "kept") as restored:
        assert await steps(await resumed(restored, state), 5) == expected


async def test_a_stream_without_a_rank_does_not_repeat_the_current_step(tq, tmp_path):
    await fill(tq, 8)
    async with reader(tq) as stream:
        await take(stream), await take(stream)
        state = stream.state_dict()
        await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as restored:
        stream = reader(restored)
        await stream.load_state_dict(state)
        assert await rest(stream) == [[4, 5], [6, 7]]


@pytest.mark.parametrize("joined", [False, True])
async def test_a_restore_that_comes_after_the_load_is_noticed(tq, tmp_path, joined):
    state, _ = await run(tq, tmp_path, {}, 4)
    async with tqasync.open() as late:
        (stream,) = await resumed(late, state, 1)
        if joined:
            await stream.__aenter__()
        await late.restore(tmp_path)
        with pytest.raises(ConfigError, match="restore a checkpoint of the queue first, not after"):
            await anext(stream)


async def test_a_seek_outlives_its_controller(tmp_path):
    settings = {"storage": tmp_path / "rows", "state_dir": tmp_path / "state"}
    async with tqasync.open(**settings) as tq:
        await fill(tq, 16, declare=False)
        await resumed(tq, state := await saved(tq, 2, 2))
    async with tqasync.open(**settings) as tq, job(tq, 1)[0] as stream:
        assert stream.state_dict() == state
        assert await rest(stream) == [[8, 9, 10, 11], [12, 13, 14, 15]]


@pytest.mark.parametrize("checkpoint_at", [4, 12], ids=["together", "much later"])
async def test_a_restored_feed_goes_on_from_its_position(tq, tmp_path, checkpoint_at):
    def feed(tq):
        return tq.feed("p", [{"x": x} for x in range(80)], tasks=["t"], batch_size=8)

    await tq.declare("p", capacity=200)
    async with feed(tq):
        streams = job(tq)
        await steps(streams, 4)
        state = streams[0].state_dict()
        await steps(streams, checkpoint_at - 4)
        await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as restored, feed(restored) as again:
        steps_left = await finish(await resumed(restored, state, 1))
        assert [x for step in steps_left for x in step] == list(range(16, 80))
    assert again.rows < 80


async def test_a_replay_without_a_rank_goes_on_with_the_draws_that_it_had_prefetched(tq):
    def replay():
        return reader(tq, 4, **ANY_SAMPLER["priority"])

    async def put():
        await tq.put("p", numbered(ROWS), tags=[{"priority": 1.0}] * ROWS)
        await tq.seal("p")

    await put()
    all_steps = await rest(replay())
    await tq.delete("p")
    await put()
    async with replay() as stopped:
        await take(stopped)
    async with replay() as stream:
        await stream.load_state_dict(stopped.state_dict())
        assert await rest(stream) == all_steps[1:]


async def test_a_replay_goes_on_with_other_ranks_after_a_drawn_row_has_gone(tq, tmp_path):
    options = {"sampler": "priority", "prefetch": 0}
    await tq.put("p", numbered(ROWS), tags=[{"priority": 1.0}] * ROWS)
    streams = job(tq, 1, **options)
    await tq.clear((await anext(streams[0]))[1][0])
    state = streams[0].state_dict()
    await tq.checkpoint(tmp_path)
    async with tqasync.open(restore=tmp_path) as restored, AsyncExitStack() as stack:
        others = [await stack.enter_async_context(each) for each in job(restored, **options)]
        for stream in others:
            await stream.load_state_dict(state)
        assert await steps(others, 3) == await steps(streams, 3)


async def save_replay(tq, folder, options):
    """Save a replay buffer that has evicted rows of prefetched steps. Gives the next steps too."""
    await tq.declare("p", tasks=["t"])
    await tq.put("p", numbered(8), tags=[{"priority": 1.0}] * 8)
    streams = job(tq, 1, **options)
    await steps(streams, 2)
    await tq.put("p", {"x": list(range(8, 14))}, tags=[{"priority": 1.0}] * 6)
    state = streams[0].state_dict()
    await tq.checkpoint(folder)
    return state, await steps(streams, 5)


EVICTING = {"sampler": "priority", "sampler_options": {"max_size": 8}, "prefetch": 3}


@pytest.mark.parametrize("ranks", [1, 2])
async def test_a_replay_keeps_prefetched_draws_of_rows_that_it_has_evicted(tq, tmp_path, ranks):
    state, expected = await save_replay(tq, tmp_path, EVICTING)
    assert min(expected[0]) < 6
    async with tqasync.open(restore=tmp_path) as restored:
        assert await steps(await resumed(restored, state, ranks, **EVICTING), 5) == expected


async def test_a_replay_warns_if_it_must_draw_its_prefetched_steps_again(tq, tmp_path, caplog):
    state, expected = await save_replay(tq, tmp_path, EVICTING)
    async with tqasync.open(restore=tmp_path) as restored:
        await restored.update(await restored.find("p"), {"x": [-1] * 8})
        assert await steps(await resumed(restored, state, 1, **EVICTING), 5) != expected
    assert "draws its next steps again" in caplog.text


async def test_steps_that_were_split_anew_outlive_their_controller(tmp_path):
    settings = {"storage": tmp_path / "rows", "state_dir": tmp_path / "state"}
    async with tqasync.open(**settings) as tq:
        await fill(tq, 14)
        await resumed(tq, state := await saved(tq, 2), 4)
    async with tqasync.open(**settings) as tq:
        assert await finish(await resumed(tq, state, 4)) == [[8, 9, 10, 11], [12, 13]]
        assert (await tq.status()).partitions["p"].rows == 0
