"""A feed goes back for rows that were freed, and ahead past those that a state counts."""

from contextlib import AsyncExitStack

import pytest

import tqasync
from tests.client.streaming import reader, rest, take
from tests.resume.runs import SAMPLERS, finish, job, resumed, saved, steps
from tqasync import ConfigError, DataConfig, DatasetManager, ExecutionOptions, Rank

ROWS = [{"x": x} for x in range(150)]


def sparse(columns):
    """Batches of differing sizes, some of them empty."""
    kept = [x for x in columns["x"] if x % 7 and not 30 <= x < 55]
    return {"x": kept} if kept else {}


def feed(tq, source=ROWS, **options):
    defaults = {"tasks": ["t"], "batch_size": 10, "shuffle": True, "transform": sparse}
    return tq.feed("p", source, **defaults | options)


async def unbroken(tq, order, **options):
    async with feed(tq, **options):
        all_steps = await finish(job(tq, 1, **order))
    await tq.delete("p")
    return all_steps


@pytest.mark.parametrize(("order", "then"), [*zip(SAMPLERS.values(), [7, 2, 7], strict=True)])
async def test_a_running_feed_goes_back_for_freed_rows(tq, order, then):
    all_steps = await unbroken(tq, order)
    at = len(all_steps) - 7
    async with feed(tq):
        state = await saved(tq, at, then, **order)
        assert await finish(await resumed(tq, state, 4, **order)) == all_steps[at:]
    assert (await tq.status()).partitions["p"].rows == 0


@pytest.mark.parametrize(
    ("order", "source"), [*zip(SAMPLERS.values(), [iter, list, iter], strict=True)]
)
async def test_a_feed_on_a_new_queue_skips_what_the_state_counts(tq, order, source):
    def rows():
        return feed(tq, source(ROWS), transform=None, shuffle=False)

    async with rows():
        state = await saved(tq, 34, **order)
        expected = await finish(job(tq, **order))
    await tq.delete("p")
    streams = await resumed(tq, state, **order)
    async with rows() as again:
        assert await finish(streams) == expected
    assert 0 < again.rows <= (90 if order is SAMPLERS["shuffle"] else 30)  # two windows at most


async def test_a_late_load_of_a_feeds_state_evicts_no_peer_on_another_number_of_ranks(tq):
    plain = {"transform": None, "shuffle": False}
    async with feed(tq, ROWS[:12], **plain) as running:
        await steps(job(tq, 2), 1)
        state = running.state_dict()
    await tq.delete("p")
    async with feed(tq, ROWS[:12], **plain) as running:
        running.load_state_dict(state)
        early, ended, *late = job(tq, 4)
        assert (await take(early), await rest(ended)) == ([4], [[5], [9]])
        running.load_state_dict(state)
        assert await rest(early) == [[8]]
        assert [await rest(stream) for stream in late] == [[[6], [10]], [[7], [11]]]


async def test_a_state_can_be_loaded_after_the_new_feed_has_started(tq):
    order = SAMPLERS["shuffle"]
    all_steps = await unbroken(tq, order, epochs=2)
    async with feed(tq):
        state = await saved(tq, 5, **order)
    await tq.delete("p")
    async with feed(tq, epochs=2):
        assert await finish(await resumed(tq, state, **order)) == all_steps[5:]


async def test_kept_rows_are_shuffled_as_a_whole_whoever_comes_first(tq):
    async with job(tq, 1, **SAMPLERS["shuffle"])[0] as early, feed(tq, tasks=None, transform=None):
        first = await rest(early)
    await tq.delete("p")
    async with feed(tq, tasks=None, transform=None, shuffle=False) as plain:
        await plain.wait()
        order = await rest(job(tq, 1, **SAMPLERS["shuffle"])[0])
        assert max(x for step in order[:4] for x in step) > 100
    await tq.delete("p")
    async with feed(tq, tasks=None, transform=None) as late:
        await late.wait()
        assert await rest(job(tq, 1, **SAMPLERS["shuffle"])[0]) == first


@pytest.mark.parametrize(
    ("options", "early", "advice"),
    [
        ({"seed": 1}, True, "give the same, or load no state$"),
        ({"batch_size": 5}, False, "give the same, or load no state$"),
        ({"ordered": False}, True, "ordered=True, or restore a checkpoint .* with the state$"),
    ],
)
async def test_a_feed_that_gives_other_rows_is_refused(tq, options, early, advice):
    async with feed(tq, ordered="ordered" not in options):
        state = await saved(tq, 5)
    await tq.delete("p")
    (stream,) = job(tq, 1)
    loading = stream.load_state_dict(state)
    if early:
        await loading
    async with feed(tq, **options):
        with pytest.raises(ConfigError, match=f"another source or other .* {advice}"):
            await anext(stream)


async def test_a_feed_that_gives_other_rows_in_the_same_places_is_refused(tq):
    async with feed(tq):
        state = await saved(tq, 1)
    await tq.delete("p")
    async with feed(tq, seed=1), job(tq, 1)[0] as stream:
        await anext(stream)
        with pytest.raises(ConfigError, match="another source or other"):
            await stream.load_state_dict(state)


@pytest.mark.parametrize("reason", ["an iterator", "two tasks"])
async def test_freed_rows_that_cannot_be_fed_again_are_refused(tq, reason):
    source, tasks = (iter(ROWS), ["t"]) if reason == "an iterator" else (ROWS, ["t", "u"])
    async with feed(tq, source, tasks=tasks, shuffle=False):
        state = await saved(tq, 2, 2)
        if "u" in tasks:
            await rest(reader(tq, 50, task="u"))
        with pytest.raises(ConfigError, match="freed or cleared; restore a checkpoint"):
            await resumed(tq, state)


@pytest.mark.parametrize(
    ("rank", "fresh"), [(None, True), (None, False), (Rank(0, None), True), (Rank(0, 1), False)]
)
async def test_a_feeds_state_counts_what_was_yielded_and_moves_its_task(tq, rank, fresh):
    all_steps = await unbroken(tq, {})
    async with feed(tq) as first, reader(tq, 4, rank=rank, prefetch=6) as stream:
        await steps([stream], 5)
        state = first.state_dict()
        await steps([stream], 9)
    assert {type(value) for value in state.values()} == {int, str}
    if fresh:
        await tq.delete("p")
    second = feed(tq)
    second.load_state_dict(state)
    assert second.state_dict() == state
    async with second:
        assert await rest(reader(tq, 4, rank=rank)) == all_steps[5:]


async def test_a_feeds_state_waits_for_the_slowest_rank_and_agrees_with_a_streams(tq):
    all_steps = await unbroken(tq, {})
    async with feed(tq) as running:
        streams = job(tq, ack_lag=1)
        await steps(streams, 4)
        await take(streams[0])
        states = running.state_dict(), streams[1].state_dict()
    async with tqasync.open() as fresh, feed(fresh) as running:
        streams = await resumed(fresh, states[1], 4)
        running.load_state_dict(states[0])
        assert await finish(streams) == all_steps[3:]


@pytest.mark.parametrize("tasks", ["", "[1]", '[{"task": "t"}]', "{}x"])
async def test_a_damaged_state_of_a_feed_is_refused(tq, tasks):
    unstarted = feed(tq)
    with pytest.raises(ConfigError, match="was given a state that is damaged"):
        unstarted.load_state_dict(unstarted.state_dict() | {"tasks": tasks})


def open_manager(tq, ranks):
    config = DataConfig("all", ExecutionOptions(batch_size=6, shuffle=True))
    return DatasetManager(tq, {"d": ROWS[:30]}, config, ranks)


async def shards(manager, ranks, **order):
    size = 4 // ranks
    return [
        await manager.get_dataset_shard("d", rank, batch_size=size, **order)
        for rank in range(ranks)
    ]


@pytest.mark.parametrize(
    ("at", "order"), [(0, {}), (5, SAMPLERS["shuffle"]), (8, {}), ("the end", {})]
)
async def test_shards_resume_their_pass_on_other_ranks_and_count_on(tq, at, order):
    async with open_manager(tq, 2) as manager, AsyncExitStack() as stack:
        both = await shards(manager, 2, **order)
        await finish(both)
        streams = [await stack.enter_async_context(aiter(shard)) for shard in both]
        await (finish(streams) if at == "the end" else steps(streams, at))
        state = both[0].state_dict()
        assert both[1].state_dict() == state
        expected = [] if at == "the end" else [await finish(streams)]
        expected += [await finish(both)]
    async with open_manager(tq, 4) as manager:
        for shard in (four := await shards(manager, 4, **order)):
            shard.load_state_dict(state)
            assert shard.state_dict() == state
        passes = [await finish(four)]
        passes += [await finish(await shards(manager, 4, **order)) for _ in expected[1:]]
        assert passes == expected


async def test_a_shard_with_a_differing_state_is_refused(tq):
    async with open_manager(tq, 2) as manager:
        both = await shards(manager, 2)
        streams = list(map(aiter, both))
        states = [both[0].state_dict() for _ in range(2) if await steps(streams, 1)]
        for shard, state in zip(both, states, strict=True):
            shard.load_state_dict(state)
        async with aiter(both[0]):
            with pytest.raises(ConfigError, match="load the same one on every rank"):
                await anext(aiter(both[1]))


def test_a_loader_keeps_the_position_of_its_shard():
    def batches(state=None):
        with (
            tqasync.sync.open() as tq,
            tqasync.sync.DatasetManager(tq, {"d": ROWS[:12]}) as manager,
        ):
            shard = manager.get_dataset_shard("d", 0, batch_size=4)
            with tqasync.StreamingDataLoader(shard) as loader:
                if state:
                    loader.load_state_dict(state)
                iter(loader)  # as Lightning does, to see that it can
                return [(batch["x"].tolist(), loader.state_dict()) for batch, _ in loader]

    all_steps = batches()
    assert batches(all_steps[0][1]) == all_steps[1:]


async def test_a_load_while_the_first_batches_are_being_put_never_fails_the_feed():
    async def run(state=None, **arguments):
        async with tqasync.open() as tq, tq.feed("p", ROWS[:27], tasks=["t"], batch_size=5):
            how = {"task": "t", "fields": ["x"], "batch_size": 6, "rank": Rank(0, 1)}
            async with tq.stream("p", **how, **arguments) as stream:
                if state:
                    await stream.load_state_dict(state)
                rows = [x async for batch, _ in stream for x in batch["x"].tolist()]
                return rows, stream.state_dict()

    _, state = await run(max_steps=2)
    for _ in range(40):  # the load races with the feed's first puts
        assert (await run(state))[0] == list(range(12, 27))
