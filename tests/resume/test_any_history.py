"""Whatever happens between a save and a load, the steps that follow are the unbroken run's."""

import random
from contextlib import suppress

import pytest

import tqasync
from tests.client.streaming import fill
from tests.resume.runs import ROWS, SAMPLERS, job, real, unbroken


@pytest.mark.parametrize("seed", range(3))
async def test_every_load_goes_on_as_the_unbroken_run(tq, seed):
    chance, order = random.Random(seed), list(SAMPLERS.values())[seed % len(SAMPLERS)]
    every = await unbroken(tq, **order)
    await fill(tq, ROWS, declare=False)
    states = [job(tq, **order)[0].state_dict()]
    for _ in range(8):
        state, size = chance.choice(states), chance.choice([1, 2, 4])
        options = {"ack": chance.choice(["auto", "manual"]), "prefetch": chance.randrange(4)}
        own = await tqasync.connect(tq.address)
        streams, taken = job(own, size, **order, **options), {}
        for rank in chance.sample(range(size), chance.randint(1, size)):  # some never come
            await streams[rank].load_state_dict(state)
            for step in range(state["step"], min(state["step"] + chance.randrange(5), len(every))):
                item = await anext(streams[rank])
                taken[step, rank] = item[1].step, real(item)
                states.append(streams[rank].state_dict())
        for (step, rank), (number, rows) in taken.items():
            share = 4 // size if len(every[step]) == 4 else -(-len(every[step]) // size)
            assert (number, rows) == (step, every[step][rank * share :][:share])
        await stop(streams, chance)
        await own.aclose()
        if chance.random() < 0.3:
            await tq.delete("p")
            await fill(tq, ROWS, declare=False)
    assert len({state["digest"] for state in states}) == len({state["step"] for state in states})


async def stop(streams, chance):
    """Ranks leave in order, or by an exception that evicts the others."""
    for stream in streams:
        error = chance.choice([None, RuntimeError()])
        with suppress(tqasync.LeaseLost):
            await stream.__aexit__(error and type(error), error, None)
