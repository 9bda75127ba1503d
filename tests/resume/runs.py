"""Helpers that run ranks in lockstep over partition "p", and stop, save and resume them."""

from contextlib import AsyncExitStack

import pytest

from tests.client.streaming import fill, flat, ranks, rest, take

ROWS, STEP = 42, 4

SAMPLERS = {
    "fifo": {},
    "shuffle": {"sampler": "shuffle", "sampler_options": {"seed": 3}},
    "window": {"sampler": "shuffle", "sampler_options": {"seed": 3, "window": 10}},
}
each_order = pytest.mark.parametrize("order", SAMPLERS.values(), ids=SAMPLERS)


def job(tq, dp_size=2, **options):
    return ranks(tq, dp_size, STEP // dp_size, **options)


async def steps(streams, count):
    """The rows of each of the next steps, over all ranks."""
    return [flat([await take(stream) for stream in streams]) for _ in range(count)]


async def finish(streams):
    """The rows of each remaining step. The ranks run one after the other, and skip padding."""
    shares = [[real_rows(item) async for item in stream] for stream in streams]
    return [flat(step) for step in zip(*shares, strict=True)]


def real_rows(item):
    batch, meta = item
    return [x for x, padding in zip(batch["x"].tolist(), meta.padding, strict=True) if not padding]


async def unbroken(tq, **options):
    """The steps of a run that never stops. It leaves no partition behind."""
    await fill(tq, ROWS)
    (stream,) = job(tq, 1, **options)
    all_steps = await rest(stream)
    await tq.delete("p")
    return all_steps


async def saved(tq, at, then=0, **options):
    """Run `at` steps and return the state there. The run takes `then` more, and stops in order."""
    async with AsyncExitStack() as stack:
        streams = [await stack.enter_async_context(stream) for stream in job(tq, **options)]
        await steps(streams, at)
        first, *others = (stream.state_dict() for stream in streams)
        assert all(state == first for state in others)
        await steps(streams, then)
    return first


async def resumed(tq, state, dp_size=2, **options):
    streams = job(tq, dp_size, **options)
    for stream in streams:
        await stream.load_state_dict(state)
    return streams
