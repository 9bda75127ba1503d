"""`sampler="priority"` through a queue."""

from collections import Counter

import pytest
import torch

from tests.rl.queues import drain, on_ranks, row_counts, stream, take
from tqasync import ConfigError, Rank, SchemaError, Timeout

BAD = [-1, float("nan"), float("inf"), "high", None]


def replay(tq, batch_size, *, prefetch=0, max_steps=None, rank=None, **options):
    return stream(
        tq, batch_size, sampler="priority", sampler_options=options, prefetch=prefetch,
        max_steps=max_steps, rank=rank,
    )  # fmt: skip


def priorities(*values):
    return [{"priority": value} for value in values]


async def test_rows_repeat_with_their_probabilities_until_max_steps(tq):
    await tq.declare("train", tasks=["update"])
    await tq.put("train", {"x": [0, 1]}, tags=[{"error": 1}, {"error": 9}])
    steps = [item async for item in replay(tq, 50, max_steps=3, tag="error", alpha=0.5)]
    assert [len(meta) for _, meta in steps] == [50] * 3
    for batch, meta in steps:
        drawn = set(zip(batch["x"].tolist(), meta.probabilities, strict=True))
        assert drawn == {(0, 0.25), (1, 0.75)}
    assert await row_counts(tq) == (0, {})
    assert (await tq.status()).partitions["train"].rows == 2


async def test_a_seed_fixes_the_draws(tq):
    await tq.put("train", {"x": list(range(8))}, tags=priorities(*range(1, 9)))

    async def draws(task, seed):
        return await take(
            stream(tq, 32, task=task, sampler="priority", sampler_options={"seed": seed})
        )

    assert await draws("a", 1) == await draws("b", 1) != await draws("c", 2)


async def test_updating_a_batch_with_repeats_changes_priorities(tq):
    await tq.put("train", {"x": [0, 1]}, tags=priorities(1, 1))
    trainer = replay(tq, 40)
    batch, meta = await anext(trainer)
    await tq.update(meta, tags=priorities(*batch["x"] * 5))
    batch, meta = await anext(trainer)
    assert (batch["x"].tolist(), meta.probabilities) == ([1] * 40, (1.0,) * 40)


async def test_updating_fields_of_a_batch_with_repeats_leaks_and_loses_nothing(tq):
    await tq.put("train", {"x": [0]}, tags=priorities(1))
    async for _, meta in replay(tq, 4, max_steps=3):
        await tq.update(meta, {"x": [meta.step + 1] * 4})
    assert (await tq.get(meta[0]))["x"].tolist() == [3]
    await tq.clear(meta)
    status = await tq.status()
    assert (status.partitions["train"].rows, status.bytes) == (0, 0)


async def test_nothing_is_drawn_until_min_size_rows_have_their_tag(tq, waiting):
    meta = await tq.put("train", {"x": [0, 1, 2]}, tags=[*priorities(1, 1), None])
    step = await waiting(take(replay(tq, 60, min_size=3)))
    await tq.update(meta[2], tags=priorities(1))
    assert set(await step) == {0, 1, 2}


async def test_a_wait_for_min_size_says_so_once(tq):
    await tq.put("train", {"x": [0, 1]}, tags=priorities(1, 1))
    options = {"min_size": 3}
    with pytest.raises(Timeout) as raised:
        await anext(stream(tq, 1, sampler="priority", sampler_options=options, timeout=0.05))
    assert str(raised.value).count("it draws nothing until it has min_size=3 rows") == 1


async def test_the_oldest_rows_beyond_max_size_are_evicted_and_freed(tq):
    await tq.declare("train", tasks=["update"])
    await tq.put("train", {"x": list(range(5))}, tags=priorities(9, 9, 9, 1, 1))
    assert set(await take(replay(tq, 40, max_size=2))) == {3, 4}
    assert await row_counts(tq) == (0, {"evicted": 3})
    assert (await tq.status()).partitions["train"].rows == 2


async def test_a_row_is_acked_when_it_retires_and_the_stream_ends_when_none_is_left(tq):
    await tq.declare("train", tasks=["update"])
    await tq.put("train", {"x": [0]}, tags=priorities(1))
    await tq.seal("train")
    seen = [
        (len(meta), await row_counts(tq)) async for _, meta in replay(tq, 2, max_times_sampled=5)
    ]
    assert seen == [(2, (0, {})), (2, (0, {})), (1, (0, {}))]
    assert await row_counts(tq) == (1, {})
    assert (await tq.status()).partitions["train"].rows == 0


async def test_a_priority_of_zero_is_drawn_last_and_only_after_the_seal(tq, waiting):
    await tq.put("train", {"x": [0, 1]}, tags=priorities(0, 1))
    trainer = replay(tq, 2, max_times_sampled=2)
    assert await take(trainer) == [1, 1]
    rest = await waiting(drain(trainer))
    await tq.seal("train")
    assert await rest == [[0, 0]]


@pytest.mark.parametrize("rank", [None, Rank(0, 1)])
@pytest.mark.parametrize("cause", ["close", "release"])
async def test_draws_that_were_never_acked_are_refunded(tq, rank, cause):
    await tq.put("train", {"x": [0, 1, 2]}, tags=priorities(1, 2, 3))
    await tq.seal("train")
    trainer = replay(tq, 4, prefetch=3, rank=rank, max_times_sampled=4)
    _, meta = await anext(trainer)
    if cause == "release":
        await tq.release(meta)
    else:
        await trainer.aclose()
        trainer = replay(tq, 4, rank=rank, max_times_sampled=4)
    assert Counter(row for step in await drain(trainer) for row in step) == {0: 4, 1: 4, 2: 4}
    assert await row_counts(tq) == (3, {})


async def test_stale_rows_leave_the_buffer(tq):
    await tq.declare("train", max_staleness=0)
    await tq.put("train", {"x": [0]}, tags=priorities(100))
    trainer = replay(tq, 4, prefetch=2)
    assert await take(trainer) == [0] * 4
    await tq.set_version("train", 1)
    await tq.put("train", {"x": [1]}, tags=priorities(1))
    assert await take(trainer) == [1] * 4
    assert await row_counts(tq) == (0, {"stale": 1})


async def test_ranks_share_draws_within_a_token_budget(tq):
    lengths = [9, 2, 5, 7, 1]
    tags = [{"priority": length, "tokens": length} for length in lengths]
    put = await tq.put("train", {"x": [torch.ones(length) for length in lengths]}, tags=tags)
    await tq.seal("train")
    ranks = await on_ranks(
        tq, 3, 4, sampler="priority", sampler_options={"max_times_sampled": 10},
        balance="x", max_tokens=12, totals=["tokens"],
    )  # fmt: skip
    assert len({tuple((meta.step, meta.micro_step) for _, meta in rank) for rank in ranks}) == 1
    draws, totals, reported = Counter(), Counter(), {}
    for batch, meta in (item for rank in ranks for item in rank):
        assert batch["x"].values().numel() <= 12
        real = meta[[not padding for padding in meta.padding]]
        draws.update(real.ids)
        totals[meta.step] += sum(tags["tokens"] for tags in real.tags)
        reported[meta.step] = meta.totals["tokens"]
        if meta.step == 0:
            assert meta.probabilities == pytest.approx([row["priority"] / 24 for row in meta.tags])
    assert (draws, totals) == (dict.fromkeys(put.ids, 10), reported)
    assert await row_counts(tq) == (5, {})


@pytest.mark.parametrize("priority", BAD)
async def test_a_bad_priority_is_refused_to_its_writer_and_changes_nothing(tq, priority):
    meta = await tq.put("train", {"x": [0]}, tags=priorities(1))
    async with replay(tq, 2) as trainer:
        before = await tq.status()
        with pytest.raises(SchemaError, match="row 1: tag 'priority' must be"):
            await tq.put("train", {"x": [1, 2]}, tags=priorities(1, priority))
        with pytest.raises(SchemaError, match="row 0: tag 'priority' must be"):
            await tq.update(meta, {"x": [3]}, tags=priorities(priority))
        assert await tq.status() == before
        assert await take(trainer) == [0, 0]


@pytest.mark.parametrize("priority", BAD[:2])
async def test_a_bad_priority_that_came_first_fails_the_stream_until_it_is_corrected(tq, priority):
    meta = await tq.put("train", {"x": [0]}, tags=priorities(priority))
    with pytest.raises(ConfigError, match=f"row id {meta.ids[0]}: tag 'priority' must be"):
        await take(replay(tq, 2))
    await tq.update(meta, tags=priorities(1))
    assert await take(replay(tq, 2)) == [0, 0]


@pytest.mark.parametrize(
    "options",
    [{"alpha": -1}, {"min_size": 0}, {"min_size": 3, "max_size": 2}, {"max_times_sampled": 0}],
)
async def test_a_bad_option_is_refused(tq, options):
    with pytest.raises(ConfigError, match=f"refused .*: {list(options)[-1]} must"):
        await take(replay(tq, 2, **options))
