"""The first rank's load moves the task, equal ones do nothing, and a differing one is refused."""

import pytest

import tqasync
from tests.client.streaming import counts, fill, reader, rest, take
from tests.resume.runs import finish, job, resumed, saved, steps
from tqasync import ConfigError, LeaseLost, Rank

REST = [[8, 9, 10, 11], [12, 13, 14, 15]]


@pytest.fixture
async def states(tq):
    """After steps 1 and 2, of a run that has gone on to step 3."""
    await fill(tq, 16, declare=False)
    return await saved(tq, 1), await saved(tq, 1, 1)


async def test_a_rank_may_load_after_another_has_reached_the_end(tq, states):
    first, second = job(tq)
    await first.load_state_dict(states[1])
    assert await rest(first) == [[8, 9], [12, 13]]
    await second.load_state_dict(states[1])
    assert await rest(second) == [[10, 11], [14, 15]]
    assert (await counts(tq)).done == 16


async def test_an_equal_load_does_not_disturb_a_rank_that_is_under_way(tq, states):
    first, second = job(tq)
    await first.load_state_dict(states[1])
    assert await take(first) == [8, 9]
    await second.load_state_dict(states[1])
    await second.load_state_dict(states[1])
    assert await take(first) == [12, 13]


@pytest.mark.parametrize("taken", [0, 1, 3])
async def test_a_differing_load_is_refused_and_changes_nothing(tq, states, taken):
    first, second = job(tq)
    await first.load_state_dict(states[1])
    rows = [await anext(first, None) for _ in range(taken)]
    with pytest.raises(ConfigError, match=r"dp_rank 1 .* step 1 .* dp_rank 0 has loaded .* step 2"):
        await second.load_state_dict(states[0])
    assert await rest(second) == [[10, 11], [14, 15]]
    assert len([*filter(None, rows), *await rest(first)]) == 2


async def test_a_load_of_another_epoch_differs_too(tq, states):
    await resumed(tq, states[1], 1)
    first, second = job(tq)[0], job(tq, epoch=1)[1]
    await first.load_state_dict(states[1])
    with pytest.raises(ConfigError, match="step 0 of epoch 1, but dp_rank 0 has loaded"):
        await second.load_state_dict(second.state_dict())


@pytest.mark.parametrize("taken", [0, 1, 2])
@pytest.mark.parametrize("closed", [True, False], ids=["closed", "still attached"])
async def test_a_job_restarts_twice_from_one_state(tq, states, taken, closed):
    old = await resumed(tq, states[1])
    await steps(old, taken)
    await anext(old[1], None)  # this rank has acked more than the other
    for stream in old if closed else ():
        await stream.aclose()
    new = job(tq)
    await new[1].load_state_dict(states[1])
    assert await take(new[1]) == [10, 11]
    await new[0].load_state_dict(states[1])
    assert await rest(new[0]) == [[8, 9], [12, 13]]
    assert await rest(new[1]) == [[14, 15]]


async def test_a_job_that_ended_while_loading_does_not_bind_the_next(tq, states):
    async with tqasync.connect(tq.address) as other:
        await job(other)[0].load_state_dict(states[0])
    streams = job(tq)
    for stream in reversed(streams):
        await stream.load_state_dict(states[1])
    assert await finish(streams) == REST


async def test_a_running_job_rolls_back_on_the_same_streams(tq, states):
    streams = await resumed(tq, states[0])
    await steps(streams, 3)
    await streams[0].load_state_dict(states[1])
    with pytest.raises(LeaseLost, match=r"dp_rank 0 .* has loaded a state"):
        await anext(streams[1])
    await streams[1].load_state_dict(states[1])
    assert await finish(streams) == REST


async def test_replicas_resume_together(tq, states):
    streams = [reader(tq, 4, rank=Rank(0, 1, replica, 2)) for replica in range(2)]
    for stream in streams:
        await stream.load_state_dict(states[1])
        assert await rest(stream) == REST


async def test_a_stream_whose_task_has_moved_since_its_load_raises(tq, states):
    (stream,) = await resumed(tq, states[1], 1)
    await take(*await resumed(tq, states[0], 1))
    with pytest.raises(ConfigError, match="is not where the loaded state left it"):
        await anext(stream)


async def test_competitors_load_one_state_and_no_other(tq):
    await fill(tq, 12)
    async with reader(tq) as old:
        states = [old.state_dict() for _ in range(2) if await take(old)]
    first, second = reader(tq, prefetch=0), reader(tq, prefetch=0)
    await first.load_state_dict(states[1])
    assert [await take(first), await take(first)] == [[4, 5], [6, 7]]
    with pytest.raises(ConfigError, match="has other consumers, which did not load this state"):
        await second.load_state_dict(states[0])
    await second.load_state_dict(states[1])
    assert [await take(second), await take(first)] == [[8, 9], [10, 11]]
