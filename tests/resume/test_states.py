"""Which steps a saved state counts, how it can be stored, and which states are refused."""

import json
from pathlib import Path

import pytest
import torch

from tests.client.streaming import fill, reader, rest, take
from tests.resume.runs import ROWS, SAMPLERS, finish, job, resumed, saved, unbroken
from tqasync import ConfigError, Rank

ALONE = Rank(0, 1)
FIXTURE = Path(__file__).with_name("state-v1.json")


async def counted(stream):
    """The steps in the state at the start, after each batch, and after the end."""
    counts = [stream.state_dict()["step"]]
    counts += [stream.state_dict()["step"] async for _ in stream]
    return [*counts, stream.state_dict()["step"]]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"prefetch": 8}, [0, 1, 2, 3, 3]),
        ({"ack": "manual"}, [0, 1, 2, 3, 3]),
        ({"micro_batch_size": 2}, [0, 0, 1, 1, 2, 3, 3]),
        ({"ack_lag": 1}, [0, 0, 1, 2, 3]),
        ({"ack_lag": 1, "micro_batch_size": 2}, [0, 0, 0, 1, 1, 2, 3]),
        ({"ack_lag": 2}, [0, 0, 0, 1, 2]),
    ],
)
async def test_a_step_counts_once_its_last_micro_batch_is_passed_on(tq, options, expected):
    await fill(tq, 9)
    async with reader(tq, 4, rank=ALONE, **options) as stream:
        assert await counted(stream) == expected
    assert stream.state_dict()["step"] == 3


async def test_a_step_that_was_saved_half_way_comes_again_whole(tq):
    await fill(tq, 8)
    stream = reader(tq, 4, micro_batch_size=2, rank=ALONE)
    for _ in range(3):
        await take(stream)
    await stream.load_state_dict(stream.state_dict())
    assert await rest(stream) == [[4, 5], [6, 7]]


async def test_steps_that_were_never_acked_count(tq):
    await fill(tq, 8)
    stream = reader(tq, rank=ALONE, ack="manual")
    metas = [(await anext(stream))[1] for _ in range(3)]
    await tq.ack(metas[1])
    await stream.load_state_dict(stream.state_dict())
    assert (await tq.status()).partitions["p"].rows == 2
    assert await rest(stream) == [[6, 7]]


async def test_a_stream_that_joins_a_task_under_way_counts_the_earlier_steps(tq):
    await fill(tq, ROWS)
    state = await saved(tq, 3)
    async with job(tq)[0] as stream:
        assert stream.state_dict() == state


async def test_a_load_that_is_not_awaited_takes_effect_with_the_next_batch(tq):
    await fill(tq, 12, declare=False)
    state = await saved(tq, 2, 1)
    (stream,) = job(tq, 1)
    stream.load_state_dict(state)
    assert stream.state_dict() == state
    assert await rest(stream) == [[8, 9, 10, 11]]


async def test_torch_keeps_a_state_as_weights_only(tq, tmp_path):
    all_steps = await unbroken(tq, **SAMPLERS["shuffle"])
    await fill(tq, ROWS, declare=False)
    torch.save({"data": await saved(tq, 3, 2, **SAMPLERS["shuffle"])}, tmp_path / "state.pt")
    state = torch.load(tmp_path / "state.pt", weights_only=True)["data"]
    assert {type(value) for value in state.values()} == {int, float, str}
    assert await finish(await resumed(tq, state, **SAMPLERS["shuffle"])) == all_steps[3:]


@pytest.mark.parametrize("name", SAMPLERS)
async def test_a_state_of_version_1_is_still_written_and_resumed(tq, name):
    fixture = json.loads(FIXTURE.read_text())[name]
    await fill(tq, ROWS, declare=False)
    assert await saved(tq, 3, **SAMPLERS[name]) == fixture["state"]
    await tq.delete("p")
    await fill(tq, ROWS)
    streams = await resumed(tq, fixture["state"], **SAMPLERS[name])
    assert (await finish(streams))[0] == fixture["next"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "version 2, but this release of tqasync reads up to version 1"),
        ({"version": None}, "damaged.*`version` is None"),
        ({"rows": -1}, r"damaged.*\$.rows"),
        ({"step": "3"}, r"damaged.*\$.step"),
        ({"cursor": float("nan")}, r"damaged.*\$.cursor"),
        ({"step_size": 8}, "saved with batch_size x dp_size 8, not 4"),
        ({"task": "other"}, "saved with task 'other', not 't'"),
        ({"epoch": 2}, "saved with epoch 2, not 0"),
        ({"sampler": "shuffle {}"}, "saved with sampler 'shuffle {}', not 'fifo {}'"),
    ],
)
async def test_a_newer_damaged_or_foreign_state_is_refused_by_name(tq, change, message):
    stream = job(tq)[0]
    with pytest.raises(ConfigError, match=message):
        stream.load_state_dict(stream.state_dict() | change)
    assert (await tq.status()).partitions == {}


@pytest.mark.parametrize("state", [None, [], {}, {"version": 1}])
async def test_a_value_that_is_not_a_state_is_refused(tq, state):
    with pytest.raises(ConfigError, match=r"Stream of task 't'.* state"):
        job(tq)[0].load_state_dict(state)
