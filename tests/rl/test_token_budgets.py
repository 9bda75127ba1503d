"""`balance`, `max_tokens` and `totals`."""

import numpy as np
import pytest
import torch

from tests.rl.queues import on_ranks, put_group, row_counts, stream
from tqasync import ConfigError, Rank, SchemaError


def rows(lengths):
    return [torch.full((length,), row) for row, length in enumerate(lengths)]


def tokens(batch):
    return batch["x"].values().numel()


async def test_the_busiest_of_eight_ranks_is_within_one_percent_of_the_mean(tq):
    lengths = np.random.default_rng(0).lognormal(5, 1, 512).astype(int).tolist()
    put = await tq.put("train", {"x": rows(lengths)})
    await tq.seal("train")
    shares = [share for [share] in await on_ranks(tq, 8, 64, balance="x")]
    assert max(tokens(batch) for batch, _ in shares) <= 1.01 * sum(lengths) / 8
    assert {len(meta) for _, meta in shares} == {64}
    read = {
        id: row.tolist()
        for batch, meta in shares
        for id, row in zip(meta.ids, batch["x"].unbind(), strict=True)
    }
    assert read == {id: row.tolist() for id, row in zip(put.ids, rows(lengths), strict=True)}


async def test_a_share_holds_whole_groups_and_micro_batches_may_cut_them(tq):
    for key, lengths in {"long": [6, 6, 4, 4], "short": [3]}.items():
        await put_group(tq, key, rows(lengths), tags=[{"loss_tokens": n - 1} for n in lengths])
    await tq.seal("train")
    long, short = await on_ranks(
        tq, 2, 1, sampler="group", balance="x", max_tokens=10, totals=["loss_tokens"]
    )
    assert [(tokens(batch), meta.groups) for batch, meta in long] == [(10, ("long",) * 2)] * 2
    assert [(tokens(batch), meta.padding) for batch, meta in short] == [(3, (False,)), (3, (True,))]
    for rank in (long, short):
        assert [(meta.micro_step, meta.last_in_step) for _, meta in rank] == [(0, False), (1, True)]
        assert [meta.totals for _, meta in rank] == [{"loss_tokens": 18}] * 2
    assert await row_counts(tq) == (5, {})


async def test_totals_leave_padding_out_and_wait_for_their_tag(tq, waiting):
    meta = await tq.put("train", {"x": [0, 1, 2]}, tags=[{"weight": 0.5}, {"weight": 2}, None])
    await tq.seal("train")
    training = await waiting(on_ranks(tq, 2, 2, tail="pad", totals=["weight"]))
    await tq.update(meta[2], tags=[{"weight": 4}])
    metas = [meta for [(_, meta)] in await training]
    assert [(sum(meta.padding), meta.totals["weight"]) for meta in metas] == [(0, 6.5), (1, 6.5)]


@pytest.mark.parametrize("value", ["many", None, float("nan"), float("inf")])
async def test_a_total_of_what_is_no_finite_number_raises_until_it_is_corrected(tq, value):
    meta = await tq.put("train", {"x": [0, 1]}, tags=[{"n": 1}, {"n": value}])
    trainer = stream(tq, 2, totals=["n"])
    with pytest.raises(SchemaError, match=f"row id {meta.ids[1]} has"):
        await anext(trainer)
    await tq.update(meta[1], tags=[{"n": 2}])
    assert (await anext(trainer))[1].totals == {"n": 3}


async def test_a_row_over_the_budget_raises_on_every_rank_at_the_same_step(tq):
    put = await tq.put("train", {"x": rows([1, 2, 9, 3, 4])}, keys=list("abcde"))
    ranks = [stream(tq, rank=Rank(rank, 2), balance="x", max_tokens=8) for rank in range(2)]
    for rank in ranks:
        assert (await anext(rank))[1].step == 0
        with pytest.raises(ConfigError, match=r"max_tokens=8, but 'x' is up to 9 long") as caught:
            await anext(rank)
        assert caught.value.keys == ("c",)
    await tq.clear(put[2])
    metas = [(await anext(rank))[1] for rank in ranks]
    assert sorted((meta.step, *meta.keys) for meta in metas) == [(1, "d"), (1, "e")]


@pytest.mark.parametrize("values", [[1, 2], ["one", "two"]], ids=["dense", "objects"])
async def test_balancing_by_a_field_without_lengths_fails_that_caller_alone(tq, waiting, values):
    early = await waiting(anext(stream(tq, task="early", balance="x")))
    await tq.put("train", {"x": values})
    with pytest.raises(ConfigError, match="has no lengths"):
        await early
    async with stream(tq, 2) as other:
        with pytest.raises(ConfigError, match="has no lengths"):
            await anext(stream(tq, 2, balance="x"))
        assert len((await anext(other))[1]) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"balance": ("y", "z")}, "one of `fields`"),
        ({"max_tokens": 8}, "field in `balance`"),
        ({"balance": "x", "max_tokens": 8, "micro_batch_size": 1}, "takes the place"),
        ({"balance": "x", "max_tokens": 0}, "max_tokens"),
        ({"totals": "loss_tokens"}, "totals"),
    ],
)
async def test_bad_arguments_are_refused_at_once(tq, arguments, message):
    with pytest.raises(ConfigError, match=message):
        stream(tq, 2, **arguments)
