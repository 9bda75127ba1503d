"""Groups of a known size, and the sampler that takes whole groups."""

import numpy as np
import pytest

from tests.rl.queues import drain, groups, on_ranks, put_group, rewards, row_counts, stream, take
from tqasync import ConfigError, Rank, SchemaError, Timeout

FILTER = {"drop_uniform": "reward"}


async def test_interleaved_rollouts_of_two_prompts_never_mix(tq):
    for row in [2, 3, 4, 5, 0, 1, 6, 7]:
        await put_group(tq, f"prompt {row // 4}", [row], size=4)
    await tq.seal("train")
    steps = [(batch["x"].tolist(), meta.groups) async for batch, meta in groups(tq)]
    assert steps == [([2, 3, 0, 1], ("prompt 0",) * 4), ([4, 5, 6, 7], ("prompt 1",) * 4)]


async def test_a_group_is_yielded_as_soon_as_it_is_complete(tq, waiting):
    await put_group(tq, "slow", [0], size=2)
    await put_group(tq, "fast", [1, 2], size=3)
    step = await waiting(take(groups(tq)))
    await put_group(tq, "fast", [3], size=3)
    assert await step == [1, 2, 3]


async def test_one_put_may_hold_rows_of_several_groups(tq):
    meta = await tq.put("train", {"x": [0, 1, 2, 3]}, groups=np.array([7, 8, 8, 7]), group_size=2)
    assert meta.groups == (await tq.find("train")).groups == (7, 8, 8, 7)
    assert meta[1:3].groups == (8, 8)
    assert await take(groups(tq, 2)) == [1, 2, 0, 3]


async def test_a_failed_rollout_drops_its_group_and_the_next_step_is_full(tq):
    await put_group(tq, "failed", [0, 1], size=4)
    await put_group(tq, "a", [10, 11, 12, 13])
    await tq.drop_group("train", "failed")
    await put_group(tq, "failed", [3], size=4)
    await put_group(tq, "b", [20, 21, 22, 23])
    await tq.seal("train")
    assert await drain(groups(tq, 2)) == [[10, 11, 12, 13, 20, 21, 22, 23]]
    assert await row_counts(tq) == (8, {"incomplete": 3})


async def test_a_group_may_be_dropped_before_its_first_row_and_twice(tq):
    await tq.declare("train", tasks=["update"])
    await tq.drop_group("train", "a")
    await put_group(tq, "a", [0, 1], keys=["first", "second"])
    await tq.drop_group("train", "a")
    partition = (await tq.status()).partitions["train"]
    assert (partition.rows, partition.bytes) == (0, 0)
    assert await row_counts(tq) == (0, {"incomplete": 2})


async def test_dropped_rows_count_only_for_tasks_that_had_not_had_them(tq):
    await tq.declare("train", tasks=["score", "update"])
    await put_group(tq, "a", [0, 1, 2], size=4)
    async with stream(tq, task="score", prefetch=0) as scorer:
        assert await take(scorer) == [0]
    await tq.drop_group("train", "a")
    assert await row_counts(tq, "score") == (1, {"incomplete": 2})
    assert await row_counts(tq, "update") == (0, {"incomplete": 3})


@pytest.mark.parametrize("cause", ["drop_group", "clear"])
async def test_a_prefetched_group_that_is_dropped_is_not_delivered(tq, cause):
    metas = [await put_group(tq, key, [key, key]) for key in range(3)]
    async with groups(tq) as trainer:
        assert await take(trainer) == [0, 0]
        await (tq.clear(metas[1][0]) if cause == "clear" else tq.drop_group("train", 1))
        await tq.seal("train")
        assert await drain(trainer) == [[2, 2]]
    assert await row_counts(tq) == (4, {"incomplete": 1 if cause == "clear" else 2})


async def test_a_clear_or_a_seal_drops_a_group_only_for_tasks_that_sample_groups(tq):
    cleared = await put_group(tq, "cleared", [0, 1], size=3)
    await tq.clear(cleared[0])
    await put_group(tq, "cleared", [2], size=3)
    await put_group(tq, "short", [3], size=2)
    await put_group(tq, "whole", [4, 5])
    await tq.seal("train")
    assert await drain(groups(tq)) == [[4, 5]]
    assert await row_counts(tq) == (2, {"incomplete": 3})
    assert await drain(stream(tq, 8, task="log")) == [[1, 2, 3, 4, 5]]


async def test_a_group_waits_for_the_fields_of_all_its_rows(tq, waiting):
    meta = await put_group(tq, "a", [0, 1])
    await tq.update(meta[0], {"reward": [1.0]})
    step = await waiting(take(groups(tq, fields=["x", "reward"])))
    await tq.update(meta[1], {"reward": [0.0]})
    assert await step == [0, 1]


async def test_batch_sizes_count_groups_and_a_group_stays_on_one_rank(tq):
    for key, size in enumerate([1, 3, 2, 1, 2]):
        await put_group(tq, key, [key] * size)
    await tq.seal("train")
    ranks = await on_ranks(tq, 2, 2, sampler="group", micro_batch_size=1)
    seen = [[(meta.step, meta.groups, any(meta.padding)) for _, meta in rank] for rank in ranks]
    assert seen == [
        [(0, (0,), False), (0, (1, 1, 1), False), (1, (4, 4), False)],
        [(0, (2, 2), False), (0, (3,), False), (1, (4,), True)],
    ]
    assert await row_counts(tq) == (9, {})


async def test_a_dropped_tail_is_counted_in_rows(tq):
    for key in range(3):
        await put_group(tq, key, [key] * 2)
    await tq.seal("train")
    assert await drain(groups(tq, 2, tail="drop")) == [[0, 0, 1, 1]]
    assert await row_counts(tq) == (4, {"tail": 2})


async def test_uniform_groups_are_dropped_and_others_fill_the_step(tq):
    for key, values in enumerate([(1, 1), (0, 1), (0.0, 0.0), (1, 0)]):
        await put_group(tq, key, [key] * 2, tags=rewards(*values))
    async with groups(tq, 2, sampler_options=FILTER) as trainer:
        assert await take(trainer) == [1, 1, 3, 3]
    assert await row_counts(tq) == (4, {"uniform": 4})


async def test_a_row_is_not_ready_without_the_tag_that_its_sampler_needs(tq):
    meta = await put_group(tq, "a", [0, 1], tags=[{"reward": 0}, {"other": 1}])
    await put_group(tq, "b", [2], size=2, tags=rewards(1))
    trainer = groups(tq, sampler_options=FILTER, timeout=0.05)
    with pytest.raises(Timeout, match=r"1 lack tag 'reward', 1 in incomplete groups \('b'\)"):
        await take(trainer)
    await trainer.aclose()
    await tq.update(meta[1], tags=rewards(1))
    assert await take(groups(tq, sampler_options=FILTER)) == [0, 1]


@pytest.mark.parametrize("rank", [None, Rank(0, 1)])
async def test_releasing_a_row_gives_its_whole_group_back(tq, rank):
    await put_group(tq, "a", [0, 1, 2])
    await put_group(tq, "b", [3, 4])
    await tq.seal("train")
    async with groups(tq, 2, ack="manual", rank=rank) as trainer:
        _, meta = await anext(trainer)
        await tq.ack(meta[0])
        await tq.release(meta[1])
        await tq.ack(meta[2:])
        batch, meta = await anext(trainer)
        await tq.ack(meta)
    assert batch["x"].tolist() == [0, 1, 2]
    assert await row_counts(tq) == (5, {})


async def test_a_group_that_keeps_coming_back_is_dropped_whole(tq):
    await put_group(tq, "a", [0, 1, 2])
    await tq.seal("train")
    deliveries = 0
    async for _, meta in groups(tq, max_deliveries=2):
        deliveries += 1
        await tq.release(meta[0])
    assert deliveries == 2
    assert await row_counts(tq) == (0, {"failed": 3})


async def test_rows_in_no_group_cannot_be_sampled_as_groups(tq):
    meta = await tq.put("train", {"x": [0]})
    with pytest.raises(ConfigError, match="no group has id 0") as caught:
        await take(groups(tq))
    assert caught.value.ids == meta.ids


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"groups": ["b", "a", "a"], "group_size": 2}, SchemaError, "'a'.* would have 3 rows"),
        ({"groups": ["b", "b", "b"], "group_size": 2}, SchemaError, "'b'.* would have 3 rows"),
        ({"groups": ["b", "b", "a"], "group_size": 3}, SchemaError, "group_size=2, not 3"),
        ({"groups": ["b", "b"], "group_size": 2}, SchemaError, "a key for each of 3 rows"),
        ({"groups": [1, 2, 3], "group_size": 1, "keys": list("klm")}, SchemaError, "change groups"),
        ({"groups": ["b", "b", "b"]}, ConfigError, "go together"),
        ({"group_size": 3}, ConfigError, "go together"),
        ({"groups": "bbb", "group_size": 3}, ConfigError, "groups"),
        ({"groups": [None] * 3, "group_size": 3}, ConfigError, "key"),
        ({"groups": [2**64] * 3, "group_size": 3}, ConfigError, "key"),
        ({"groups": ["b"] * 3, "group_size": 0}, ConfigError, "group_size"),
        ({"version": -1}, ConfigError, "version"),
        ({"version": 2**63}, ConfigError, "version"),
    ],
)
async def test_a_bad_put_is_refused_and_changes_nothing(tq, arguments, error, message):
    await put_group(tq, "a", [0], size=2, keys=["k"])
    before = await tq.status()
    with pytest.raises(error, match=message):
        await tq.put("train", {"x": [7, 8, 9]}, **arguments)
    assert await tq.status() == before
    await put_group(tq, "a", [1], size=2)
    await put_group(tq, "b", [2])
    assert await take(groups(tq, 2)) == [0, 1, 2]


async def test_a_complete_group_takes_no_more_rows_but_its_own_may_be_put_again(tq):
    await put_group(tq, "a", [0, 1], keys=["k", "l"])
    with pytest.raises(SchemaError, match="would have 3 rows"):
        await put_group(tq, "a", [2], size=2)
    await put_group(tq, "a", [5], size=2, keys=["l"])
    assert await take(groups(tq)) == [0, 5]
