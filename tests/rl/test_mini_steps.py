"""`mini_batches`, `passes`, `align`, and `balance` by a tag."""

from collections import Counter
from itertools import groupby

import numpy as np
import pytest
import torch

import tqasync
from tests.durable.controllers import restartable
from tests.rl.queues import on_ranks, put_group, row_counts, stream
from tqasync import ConfigError, LeaseLost, Rank, SchemaError


def rows(lengths):
    return [torch.full((length,), row) for row, length in enumerate(lengths)]


async def put_rows(tq, lengths, **others):
    meta = await tq.put("train", {"x": rows(lengths), **others}, tags=[{"n": n} for n in lengths])
    await tq.seal("train")
    return meta


def counters(items):
    return [
        (meta.step, meta.mini_step, meta.micro_step, meta.last_in_mini_step, meta.last_in_step)
        for _, meta in items
    ]


def mini_steps(items):
    """The metas of each mini-step of one rank."""
    metas = (meta for _, meta in items)
    return [list(own) for _, own in groupby(metas, lambda meta: (meta.step, meta.mini_step))]


def real(metas, name="ids"):
    pairs = (pair for meta in metas for pair in zip(getattr(meta, name), meta.padding, strict=True))
    return [value for value, is_padding in pairs if not is_padding]


def tokens(metas):
    return sum(tags["n"] for tags in real(metas, "tags"))


async def test_a_step_without_the_arguments_is_one_mini_step(tq):
    await put_rows(tq, [1] * 4)
    items = [item async for item in stream(tq, 4, micro_batch_size=2)]
    assert counters(items) == [(0, 0, 0, False, False), (0, 0, 1, True, True)]


async def test_each_pass_has_the_share_in_another_order(tq):
    put = await put_rows(tq, range(1, 17))
    items = [item async for item in stream(tq, 16, mini_batches=2, passes=3, micro_batch_size=4)]
    assert counters(items) == [(0, at // 2, at, at % 2 == 1, at == 11) for at in range(12)]
    passes = [real([meta for _, meta in items[at : at + 4]]) for at in (0, 4, 8)]
    assert [sorted(ids) for ids in passes] == [list(put.ids)] * 3
    assert len({frozenset(ids[:8]) for ids in passes}) == 3
    for batch, meta in items:
        lengths = [put.ids.index(id) + 1 for id in meta.ids]
        assert [row.tolist() for row in batch["x"].unbind()] == [[n - 1] * n for n in lengths]
    assert await row_counts(tq) == (16, {})


async def test_budgets_and_totals_hold_for_each_mini_step_over_all_ranks(tq):
    await put_rows(tq, np.random.default_rng(0).lognormal(4, 0.7, 256).astype(int).tolist())
    ranks = await on_ranks(
        tq, 4, 64, mini_batches=4, passes=2, balance="x", max_tokens=512, totals=["n"]
    )
    assert all(counters(items) == counters(ranks[0]) for items in ranks)
    assert max(len(batch["x"].values()) for items in ranks for batch, _ in items) <= 512
    by_mini_step = list(zip(*map(mini_steps, ranks), strict=True))
    assert len(by_mini_step) == 8
    for by_rank in by_mini_step:
        loads = list(map(tokens, by_rank))
        assert max(loads) <= 1.03 * sum(loads) / 4
        assert {meta.totals["n"] for metas in by_rank for meta in metas} == {sum(loads)}
        assert {len(real(metas)) for metas in by_rank} == {16}


async def test_a_group_stays_in_one_mini_batch(tq):
    for key in range(6):
        await put_group(tq, key, rows([2] * (key + 1)))
    await tq.seal("train")
    for items in await on_ranks(tq, 2, 3, sampler="group", mini_batches=2, passes=2):
        groups = [Counter(real(metas, "groups")) for metas in mini_steps(items)]
        assert list(map(len, groups)) == [2, 1, 2, 1]
        assert all(size == key + 1 for sizes in groups for key, size in sizes.items())


@pytest.mark.parametrize("tail", ["keep", "pad"])
@pytest.mark.parametrize(("left", "count"), [(1, 1), (4, 3)])
async def test_no_mini_step_of_a_short_step_is_only_padding(tq, tail, left, count):
    put = await put_rows(tq, [1] * left)
    ranks = await on_ranks(tq, 2, 6, mini_batches=3, passes=2, tail=tail, totals=["n"])
    assert counters(ranks[0]) == counters(ranks[1])
    both = [first + second for first, second in zip(*map(mini_steps, ranks), strict=True)]
    assert len(both) == 2 * count
    assert all(metas[0].totals["n"] == tokens(metas) > 0 for metas in both)
    assert sorted(id for metas in both for id in real(metas)) == sorted(put.ids * 2)
    assert {len(meta) for metas in both for meta in metas} == {2 if tail == "pad" else 1}
    assert await row_counts(tq) == (left, {})


@pytest.mark.parametrize("options", [{}, {"copy": False}, {"pad": {"x": -1}}], ids=str)
async def test_changing_a_batch_leaves_later_passes_as_they_were(tq, options):
    size = 100_000 if "copy" in options else 2  # large enough for a view
    for row, wide in enumerate([1, 0.5, None]):  # so that this field has three stored types
        data = {"x": [[row] * row], "d": {"e": torch.full((1, size), row)}, "o": [{"n": [row]}]}
        last = await tq.put("train", data | {"wide": [wide]})
    await tq.seal("train")
    fields, seen = ["x", "d", "o", "wide"], 0
    async for batch, meta in stream(tq, 3, fields=fields, passes=3, **options):
        numbers = [id - last.ids[0] + 2 for id in meta.ids]
        assert batch["d", "e"][:, -1].tolist() == numbers
        assert list(batch["o"]) == [{"n": [row]} for row in numbers]
        assert list(batch["wide"]) == [[1, 0.5, None][row] for row in numbers]
        padding = [[-1] * (2 - row) * ("pad" in options) for row in numbers]
        expected = [[row] * row + own for row, own in zip(numbers, padding, strict=True)]
        assert [row.tolist() for row in batch["x"].unbind()] == expected
        batch["d", "e"].zero_()
        batch["x"].zero_()
        batch["o"][0]["n"].clear()
        seen += 1
    assert seen == 3


async def test_a_step_that_is_left_in_its_last_pass_comes_again_the_same(tq):
    await put_rows(tq, range(1, 9))
    options = {"mini_batches": 2, "passes": 2, "balance": "x", "max_tokens": 12}
    async with stream(tq, 8, **options) as first:
        start, metas = first.state_dict(), []
        async for _, meta in first:
            metas.append(meta)
            assert first.state_dict() == start
            if meta.mini_step == 3:
                break
    assert not meta.last_in_step
    assert await row_counts(tq) == (0, {})
    again = [meta async for _, meta in stream(tq, 8, **options)]
    assert [(meta.step, meta.ids) for meta in again[: len(metas)]] == [(0, m.ids) for m in metas]


async def test_manual_acks_take_effect_in_the_last_pass(tq):
    await tq.declare("train", tasks=["update"])
    await put_rows(tq, [1] * 4)
    done = []
    async with stream(tq, 4, mini_batches=2, passes=2, ack="manual") as trainer:
        async for _, meta in trainer:
            await tq.update(meta, tags=[{"seen": meta.mini_step}] * 2)  # so they are not freed
            await trainer.ack(meta)
            done.append((await row_counts(tq))[0])
    assert done == [0, 0, 2, 4]


async def test_a_later_pass_cannot_consume_rows_again(tq):
    await put_rows(tq, [1] * 2)
    async with stream(tq, 2, passes=2) as stage:
        await tq.put("out", {"y": [0]}, consumes=(await anext(stage))[1])
        with pytest.raises(LeaseLost, match="already acked"):
            await tq.put("out", {"y": [1]}, consumes=(await anext(stage))[1])
    assert len(await tq.find("out")) == 1


async def test_released_rows_finish_their_passes_and_come_again(tq):
    await put_rows(tq, [1] * 2)
    seen = []
    async for _, meta in stream(tq, 2, mini_batches=2, passes=2):
        if not seen:
            await tq.release(meta)
        seen.append((meta.step, *meta.ids))
    assert [step for step, _ in seen] == [0, 0, 0, 0, 1, 1]
    assert seen[4:] == [(1, seen[0][1])] * 2


async def test_draws_keep_their_probabilities(tq):
    await tq.put("train", {"x": [0, 1]}, tags=[{"priority": 1}, {"priority": 3}])
    trainer = stream(tq, 8, sampler="priority", mini_batches=2, passes=2, max_steps=1)
    draws = []
    async for batch, meta in trainer:
        assert meta.probabilities == tuple((0.25, 0.75)[x] for x in batch["x"])
        draws += batch["x"].tolist()
    assert len(draws) == 16
    assert sorted(draws[:8]) == sorted(draws[8:])


async def test_a_checkpoint_keeps_mini_steps_and_other_ranks_split_them_anew(tq, tmp_path):
    await put_rows(tq, range(1, 13))
    options = {"mini_batches": 2, "passes": 2, "balance": "n", "totals": ["n"]}
    async with stream(tq, 6, rank=Rank(0, 2), **options) as first:
        before = [(await anext(first))[1] for _ in range(3)]
        await tq.checkpoint(str(tmp_path / "saved"))
    async with tqasync.open() as restored:
        await restored.restore(str(tmp_path / "saved"))
        again = (await on_ranks(restored, 2, 6, **options))[0][:3]
    assert [(meta.ids, meta.totals) for _, meta in again] == [(m.ids, m.totals) for m in before]
    by_mini_step = list(zip(*map(mini_steps, await on_ranks(tq, 3, 4, **options)), strict=True))
    totals = [by_rank[0][0].totals["n"] for by_rank in by_mini_step]
    assert totals == [sum(map(tokens, by_rank)) for by_rank in by_mini_step]
    assert (len(totals), sum(totals)) == (4, 2 * 78)


async def test_ranks_must_agree(tq):
    async with stream(tq, 2, rank=Rank(0, 2), passes=2):
        with pytest.raises(ConfigError, match="passes=3 where they have 2"):
            await anext(stream(tq, 2, rank=Rank(1, 2), passes=3))


async def test_align_counts_what_pack_makes(tq):
    await put_rows(tq, [1, 1, 1, 1, 5, 7, 9])
    trainer = stream(tq, 6, balance="x", max_tokens=11, align=4)
    sizes = [len(tqasync.pack((await anext(trainer))[0], align=4)["x"]) for _ in range(4)]
    assert sizes == [8] * 4
    with pytest.raises(ConfigError, match="up to 12 long, with align=4"):
        await anext(trainer)


async def test_balancing_by_a_tag_waits_for_it_and_needs_no_lengths(tq, waiting):
    costs = [4.5, 3.5, 1.5, 0.5]
    meta = await tq.put("train", {"x": costs})
    await tq.seal("train")
    training = await waiting(on_ranks(tq, 2, 2, balance="cost", max_tokens=5))
    await tq.update(meta, tags=[{"cost": cost} for cost in costs])
    assert [batch["x"].tolist() for [(batch, _)] in await training] == [[4.5, 0.5], [3.5, 1.5]]


@pytest.mark.parametrize("value", ["high", -1, float("nan")])
async def test_a_bad_cost_raises_on_every_rank_until_it_is_corrected(tq, value):
    meta = await tq.put("train", {"x": [0, 1]}, tags=[{"cost": 1}, {"cost": value}])
    ranks = [stream(tq, rank=Rank(rank, 2), balance="cost", passes=2) for rank in range(2)]
    for rank in ranks:
        with pytest.raises(SchemaError, match=f"balances by tag 'cost', but row id {meta.ids[1]}"):
            await anext(rank)
    await tq.update(meta[1], tags=[{"cost": 2}])
    assert sorted([(await anext(rank))[0]["x"].item() for rank in ranks]) == [0, 1]


async def test_a_wait_for_a_misspelt_balance_names_the_field(tq):
    await tq.put("train", {"input_ids": rows([1, 2])})
    trainer = stream(tq, fields=["input_ids"], balance="input_id", timeout=0.05)
    cause = "balance='input_id' is not among `fields`.*did you mean 'input_ids'"
    with pytest.raises(tqasync.Timeout, match=cause):
        await anext(trainer)


async def test_a_field_that_is_not_read_is_not_taken_for_a_tag(tq, waiting):
    early = await waiting(anext(stream(tq, task="early", balance="y")))
    await put_rows(tq, [1], y=rows([2]))
    for call in (early, anext(stream(tq, balance="y"))):
        with pytest.raises(ConfigError, match="must be one of `fields`"):
            await call


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mini_batches": 3}, "a share cannot fill mini_batches=3"),
        ({"mini_batches": 0}, "mini_batches"),
        ({"passes": 1.5}, "passes"),
        ({"mini_batches": 2, "passes": 10_000}, "mini-steps that a step may have"),
        ({"align": 0}, "align"),
    ],
)
async def test_bad_arguments_are_refused_at_once(tq, arguments, message):
    with pytest.raises(ConfigError, match=message):
        stream(tq, 2, **arguments)


async def test_the_rows_of_all_passes_count_against_the_limit(tq):
    with pytest.raises(ConfigError, match=r"max_rows=.*lower passes"):
        await anext(stream(tq, 1 << 20, passes=8))


async def test_a_share_is_fetched_once(tmp_path):
    async with tqasync.open(f"file://{tmp_path}") as tq:
        await put_rows(tq, [0, 1, 2, 3], empty=torch.zeros(4, 0))
        seen = []
        async for batch, _ in stream(tq, 4, fields=["x", "empty"], mini_batches=2, passes=2):
            for blob in [path for path in tmp_path.rglob("*") if path.is_file()]:
                blob.write_bytes(b"")
            seen += batch["x"].values().tolist()
    assert Counter(seen) == {1: 2, 2: 4, 3: 6}


async def test_every_mini_step_moves_to_the_device(tq):
    await put_rows(tq, [1, 2])
    devices = [b["x"].device.type async for b, _ in stream(tq, 2, passes=3, device="meta")]
    assert devices == ["meta"] * 3


async def test_closing_a_stream_between_mini_steps_ends_it(tq):
    await put_rows(tq, [1, 2])
    trainer = stream(tq, 2, passes=3)
    await anext(trainer)
    await trainer.aclose()
    assert [item async for item in trainer] == []
    assert await row_counts(tq) == (0, {})


def test_a_loader_transforms_each_pass_anew_with_or_without_workers():
    def load(workers):
        dataset = tqasync.StreamingDataset(
            tq.address, "train", task=f"with {workers}", fields=["x"], batch_size=4, **options
        )
        loader = tqasync.StreamingDataLoader(
            dataset,
            num_workers=workers,
            transform=lambda batch: batch["x"].add_(10).tolist(),
            multiprocessing_context="fork",
        )
        return [(values, meta.mini_step) for values, meta in loader]

    options = {"mini_batches": 2, "passes": 2, "micro_batch_size": 1}
    with tqasync.sync.open() as tq:
        tq.put("train", {"x": list(range(6))})
        tq.seal("train")
        items = load(0)
        assert load(2) == items
    assert sorted(value for [value], _ in items) == sorted([*range(10, 16)] * 2)
    assert [number for _, number in items] == [0, 0, 1, 1, 2, 2, 3, 3, 0, 1, 2, 3]


async def test_ranks_agree_on_a_step_across_a_restart(tmp_path):
    options = {"mini_batches": 2, "passes": 2, "balance": "x", "totals": ["n"]}
    with restartable(tmp_path) as controller:
        async with tqasync.connect(controller.address) as tq:
            await put_rows(tq, range(1, 9))
            early, late = (stream(tq, 4, rank=Rank(rank, 2), **options) for rank in range(2))
            begun = [await anext(early)]
            controller.restart()
            ranks = [begun + [item async for item in early], [item async for item in late]]
            assert await row_counts(tq) == (8, {})
    assert counters(ranks[0]) == counters(ranks[1])
    for first, second in zip(*map(mini_steps, ranks), strict=True):
        assert first[0].totals == second[0].totals == {"n": tokens(first + second)}


async def test_quick_steps_keep_their_own_mini_steps(tq):
    put = await put_rows(tq, [1] * 240)
    items = [item async for item in stream(tq, 3, mini_batches=2, passes=2)]
    assert [meta.mini_step for _, meta in items] == [0, 1, 2, 3] * 80
    assert all(
        [put.ids[row] for row in batch["x"].values()] == list(meta.ids) for batch, meta in items
    )
    assert Counter(real([meta for _, meta in items])) == dict.fromkeys(put.ids, 2)


async def test_a_reader_that_skips_to_its_state_skips_every_pass(tq):
    await put_rows(tq, [1] * 4)
    options = {"rank": Rank(0, 1, replicas=None), "passes": 2}
    async with stream(tq, 2, **options) as first:
        await anext(first), await anext(first)
        state = first.state_dict()
    resumed = stream(tq, 2, **options)
    await resumed.load_state_dict(state)
    assert [(meta.step, meta.mini_step) async for _, meta in resumed] == [(1, 0), (1, 1)]
