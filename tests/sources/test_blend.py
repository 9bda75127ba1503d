import copy
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tqasync
from tests.sources.reading import (
    chunks,
    column,
    numbered,
    plain,
    stored,
    write_jsonl,
    write_megatron,
)
from tqasync import Blend
from tqasync.sources import _blend_order as blend_order
from tqasync.sources import megatron


def sources(*sizes):
    """Row r of source s has the number 1000 s + r."""
    return [numbered(size, 1000 * index) for index, size in enumerate(sizes)]


def picks(blend):
    return [tag["source"] for chunk in chunks(blend, 4096) for tag in chunk.tags]


def by_the_rule(weights, draws):
    weights = (np.array(weights, np.float64) / np.sum(weights)).tolist()
    counts, order = [0] * len(weights), []
    for t in range(draws):
        owed = [weight * max(t, 1) - count for weight, count in zip(weights, counts, strict=True)]
        order.append(owed.index(max(owed)))
        counts[order[-1]] += 1
    return order


@pytest.mark.parametrize(
    ("weights", "order"),
    [([0.3, 0.7], "1011011011"), ([30, 70], "1011011011"), ([0.5, 0.25, 0.25], "01200120")],
)
def test_the_order_is_megatrons(weights, order):
    blend = Blend(sources(*[10] * len(weights)), weights, len(order))
    assert picks(blend) == list(map(int, order))


@pytest.mark.parametrize("weights", [[0.3, 0.7], [1, 2**0.5, 3e-5, 0.002, 5, 7e-4, 0.3]])
def test_a_long_blend_follows_the_rule_across_its_blocks(weights):
    blend = Blend(sources(*[997] * len(weights)), weights, 70_000)
    order, counters = by_the_rule(weights, 70_000), [iter(range(70_000)) for _ in weights]
    assert column(blend, size=5000) == [
        1000 * source + next(counters[source]) % 997 for source in order
    ]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.001, 1)), min_size=1, max_size=5))
def test_with_weights_a_blend_ends_at_the_first_draw_that_finds_no_row(parts):
    sizes, weights = zip(*parts, strict=True)
    order = by_the_rule(weights, sum(sizes) + 1)
    end = next(t for t, source in enumerate(order) if order[:t].count(source) == sizes[source])
    assert picks(Blend(sources(*sizes), weights)) == order[:end]


@settings(max_examples=40)
@given(st.lists(st.integers(0, 30), min_size=1, max_size=6).filter(any))
def test_without_weights_each_source_is_used_once_in_full(sizes):
    rows = [row["n"] for source in sources(*sizes) for row in source]
    assert sorted(column(Blend(sources(*sizes)))) == rows


def test_with_a_size_a_source_starts_again():
    blend = Blend(sources(2, 9), [1, 1], size=8)
    assert [blend[t]["n"] for t in range(8)] == [0, 1000, 1, 1001, 0, 1002, 1, 1003]
    assert blend[-1] == {"n": 1003}
    with pytest.raises(IndexError, match="8 rows"):
        blend[8]


def test_a_weight_of_zero_is_never_drawn():
    assert picks(Blend(sources(0, 4, 4), [0, 1, 1])) == [1, 2] * 4


def test_after_a_reweight_the_rule_restarts_and_each_source_continues():
    blend = Blend(sources(6, 6), [1, 1])
    changed = blend.reweight([2, 1], at=4)
    assert column(changed) == [0, 1000, 1, 1001, 2, 1002, 3, 4, 1003, 5]
    assert column(changed.reweight([0, 1], at=5))[4:] == [2, 1002, 1003, 1004, 1005]
    assert column(changed.reweight([1, 1], at=2)) == column(blend)
    assert picks(blend) == [0, 1] * 6
    with pytest.raises(tqasync.ConfigError, match=r"at=13 is past the end.*12 draws"):
        blend.reweight([1, 1], at=13)


def test_a_list_gives_weights_and_paths_or_paths_alone(tmp_path):
    a = str(write_megatron(tmp_path / "a", [[[1]]] * 3))
    b = str(write_jsonl(tmp_path / "b.jsonl", [{"tokens": [2]}] * 9))
    assert picks(Blend.from_list(["30", a, "70", b]))[:10] == [1, 0, 1, 1, 0, 1, 1, 0, 1, 1]
    assert sorted(picks(Blend.from_list([a, b]))) == [0] * 3 + [1] * 9


@pytest.mark.parametrize(
    "items", [["30", "a", "b"], ["a", "70", "b", "c"], ["a", "30"], ["1", "2"]]
)
def test_a_list_with_only_some_weights_is_refused(items):
    with pytest.raises(tqasync.ConfigError, match="weights for only some"):
        Blend.from_list(items)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((sources(1, 1), [1, -1]), "weights .* negative.* has -1"),
        ((sources(1, 1), [1, float("nan")]), "weights must be finite"),
        ((sources(1, 1), [0, 0]), "weights are all zero"),
        ((sources(1, 1), [1]), "2 sources needs as many weights, not 1"),
        ((sources(1, 0), [1, 1]), "source 1 .* has a weight but no rows"),
        ((sources(1), [1], 0), "size must be an integer of at least 1"),
        ((sources(0, 0),), "every source of the blend is empty"),
        (([],), "at least one"),
        (([iter([])],), "a blend needs rows that it can count"),
    ],
)
def test_a_blend_that_cannot_be_drawn_is_refused_at_once(arguments, message):
    with pytest.raises(tqasync.ConfigError, match=message):
        Blend(*arguments)


def test_an_empty_source_of_a_blend_is_named_in_a_warning(caplog):
    assert column(Blend(sources(2, 0))) == [0, 1]
    assert caplog.messages == ["source 1 of the blend (the list) is empty, so it is never drawn"]


def test_a_weight_of_zero_lets_an_empty_source_be(caplog):
    with pytest.raises(tqasync.ConfigError, match="give it weight 0"):
        Blend(sources(2, 0), [1, 1])
    assert (column(Blend(sources(2, 0), [1, 0])), caplog.messages) == ([0, 1], [])


def test_rows_that_are_no_dicts_can_be_indexed():
    assert list(Blend([[(1, "a")], [(2, "b")]])) == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("size", [1, 4])
async def test_a_field_holds_every_source_whichever_comes_first(tq, tmp_path, size):
    pq.write_table(pa.table({"tokens": [[5]]}), tmp_path / "a.parquet")
    samples = megatron(write_megatron(tmp_path / "a", [[[1, 2, 3, 4]]]), 2)
    arrays = await stored(tq, Blend([samples, tmp_path / "a.parquet"]), size, "arrays")
    assert plain(arrays["tokens"]) == [[1, 2], [5], [3, 4]]

    tensors = [{"n": 1, "xs": torch.tensor([1], dtype=torch.int32), "note": 0}]
    lines = write_jsonl(tmp_path / "a.jsonl", [{"n": 0.5, "xs": [], "note": None}])
    mixed = await stored(tq, Blend([tensors, lines]), size, "mixed")
    assert [plain(mixed[name]) for name in tensors[0]] == [[1, 0.5], [[1], []], [0, None]]
    assert (await tq.find("mixed")).tags == ({"source": 0}, {"source": 1})


@pytest.mark.parametrize(("weights", "size"), [(None, None), ([1, 9], None), ([1, 1], 18_000)])
def test_a_shuffle_keeps_the_mix_and_the_rows_of_sources_that_are_used_in_full(weights, size):
    blend = Blend(sources(100, 900), weights, size)
    shuffled = pickle.loads(pickle.dumps(blend.shuffled(3)))
    rows, in_order = column(shuffled, size=999), column(blend, size=999)
    assert sorted(rows) == sorted(in_order)
    assert rows != in_order
    assert [n // 1000 for n in rows] == [n // 1000 for n in in_order]


@pytest.mark.parametrize(
    "blend",
    [
        Blend(sources(1000, 1000), [3, 7], 100),
        Blend([numbered(1000), numbered(50, 1000)], [1, 1]),
        Blend([Blend(sources(1000, 1000), [3, 7], 100)]),
        tqasync.split(Blend(sources(1000, 1000), [3, 7], 100), "8,2").train,
    ],
    ids=["size", "weights", "nested", "split"],
)
def test_a_shuffled_blend_draws_from_all_of_each_source(blend):
    epochs = [column(blend.shuffled(seed)) for seed in range(10)]
    assert all(len(set(rows)) == len(blend) for rows in epochs)
    assert {n // 100 for rows in epochs for n in rows if n < 1000} == set(range(10))


def test_a_shuffle_takes_a_sources_last_repetition_from_all_of_it():
    rows = column(Blend(sources(1000), size=1100).shuffled(0))
    assert sorted(rows[:1000]) == list(range(1000))
    assert {n // 100 for n in rows[1000:]} == set(range(10))


@pytest.mark.parametrize(("weights", "size"), [(None, None), ([1, 1], None), ([1, 1], 60)])
def test_a_reweight_keeps_a_shuffled_blends_past_and_repeats_no_row(weights, size):
    blend = Blend(sources(50, 90), weights, size)
    for at, shares in [(20, [3, 1]), (40, [1, 9]), (30, [1, 2])]:
        before, blend = column(blend.shuffled(3)), blend.reweight(shares, at=at)
        rows = column(blend.shuffled(3))
        assert rows[:at] == before[:at]
        assert len(set(rows)) == len(rows)
        assert [n // 1000 for n in rows] == [n // 1000 for n in column(blend)]


def test_a_blend_can_be_blended_split_and_shuffled():
    train = tqasync.split(Blend([Blend(sources(5000, 0)), numbered(5000, 5000)]), "9,1").train
    assert sorted(column(train.shuffled(0), size=999)) == sorted(column(train, size=999))


@pytest.mark.parametrize("size", [None, 10_000_000])
def test_the_first_batch_of_a_huge_blend_needs_only_the_first_draws(monkeypatch, size):
    drawn, draw = [], blend_order.draw_sources
    monkeypatch.setattr(
        blend_order, "draw_sources", lambda *args: drawn.append(args[2]) or draw(*args)
    )

    class Endless:
        def __len__(self):
            return 200_000

        def __getitem__(self, n):
            return {"n": n}

    blend = Blend([Endless()] * 100, range(1, 101), size)
    assert blend[63] == {"n": 0}
    assert blend.shuffled(0).read(np.arange(64)).rows == 64
    assert drawn == [1024]


async def test_a_feed_finds_the_end_of_a_long_blend_on_the_way(tq):
    blend = Blend([numbered(9000), numbered(20_000, 10**6)], [1, 1])
    counted = copy.copy(blend)
    assert len(counted) == 18_000
    first = np.arange(9)
    assert blend.shuffled(0).read(first) == counted.shuffled(0).read(first)
    async with tq.feed("p", blend, tasks=["t"], batch_size=17, shuffle=True) as feed:
        stream = tq.stream("p", task="t", fields=["n"], batch_size=1000)
        rows = [n async for batch, _ in stream for n in batch["n"].tolist()]
    assert (feed.total, len(rows), len(set(rows))) == (None, 18_000, 18_000)
    assert sorted(rows)[:9000] == list(range(9000))
