"""Whatever happens between a save and a load, the steps that follow are the unbroken run's."""

import random
from contextlib import suppress

import pytest

import tqasync
from tests.client.streaming import fill
from tests.resume.runs import ROWS, SAMPLERS, job, real_rows, unbroken


@pytest.mark.parametrize("seed", range(3))
async def test_every_load_goes_on_as_the_unbroken_run(tq, seed):
    rng, order = random.Random(seed), list(SAMPLERS.values())[seed % len(SAMPLERS)]
    all_steps = await unbroken(tq, **order)
    await fill(tq, ROWS, declare=False)
    states = [job(tq, **order)[0].state_dict()]
    for _ in range(8):
        state, size = rng.choice(states), rng.choice([1, 2, 4])
        options = {"ack": rng.choice(["auto", "manual"]), "prefetch": rng.randrange(4)}
        own = await tqasync.connect(tq.address)
        streams, taken = job(own, size, **order, **options), {}
        for rank in rng.sample(range(size), rng.randint(1, size)):  # some never come
            await streams[rank].load_state_dict(state)
            for step in range(state["step"], min(state["step"] + rng.randrange(5), len(all_steps))):
                item = await anext(streams[rank])
                taken[step, rank] = item[1].step, real_rows(item)
                states.append(streams[rank].state_dict())
        for (step, rank), (number, rows) in taken.items():
            share = 4 // size if len(all_steps[step]) == 4 else -(-len(all_steps[step]) // size)
            assert (number, rows) == (step, all_steps[step][rank * share :][:share])
        await stop(streams, rng)
        await own.aclose()
        if rng.random() < 0.3:
            await tq.delete("p")
            await fill(tq, ROWS, declare=False)
    assert len({state["digest"] for state in states}) == len({state["step"] for state in states})


async def stop(streams, rng):
    """Ranks leave in order, or by an exception that evicts the others."""
    for stream in streams:
        error = rng.choice([None, RuntimeError()])
        with suppress(tqasync.LeaseLost):
            await stream.__aexit__(error and type(error), error, None)
