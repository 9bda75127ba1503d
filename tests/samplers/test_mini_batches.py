"""The arrangement of mini-steps, for steps of any size."""

import random

import pytest

from tqasync._feeds.length import _batches_in_step
from tqasync._wire import TaskConfig
from tqasync.samplers._mini_steps import pack_mini_steps


def any_step(rng, tail):
    batch, ranks = rng.randint(1, 6), rng.randint(1, 4)
    items = rng.choice([batch * ranks, rng.randint(1, batch * ranks)])
    sizes = rng.choice([None, [rng.randint(1, 3) for _ in range(items)]])
    rows = sum(sizes) if sizes else items
    costs = rng.choice([None, [rng.randint(0, 9) for _ in range(rows)]])
    limit = rng.choice([None, 12]) if costs else None
    micro = None if limit else rng.choice([n for n in range(1, 7) if not batch % n])
    config = TaskConfig(
        ("x",), batch, micro, ranked=True, dp_size=ranks, tail=tail, max_tokens=limit,
        mini_batches=rng.randint(1, batch), passes=rng.randint(1, 3),
    )  # fmt: skip
    return rows, config, sizes, costs


@pytest.mark.parametrize("tail", ["keep", "pad"])
def test_every_pass_has_each_row_once_and_every_rank_equally_many_micro_batches(tail):
    rng = random.Random(0)
    for seed in range(300):
        rows, config, sizes, costs = any_step(rng, tail)
        packed, mini_steps = pack_mini_steps(list(range(rows)), config, sizes, costs, seed)
        order, padding, shares = packed
        items = len(sizes) if sizes else rows
        count = min(config.mini_batches, items)
        assert len(mini_steps) == count * config.passes
        for start in range(0, len(mini_steps), count):
            in_pass = [row for each in mini_steps[start : start + count] for row in each.rows]
            assert sorted(in_pass) == list(range(rows))
        used = set()
        for mini_step in mini_steps:
            assert len(set(map(len, mini_step.micro_batches))) == 1
            start, real = 0, []
            for [size], batches in zip(shares, mini_step.micro_batches, strict=True):
                for batch in batches:
                    assert 0 <= min(batch) <= max(batch) < size
                    positions = [start + index for index in batch]
                    used.update(positions)
                    real += [order[at] for at in positions if at not in padding]
                    if config.max_tokens:
                        assert sum(costs[order[at]] for at in positions) <= config.max_tokens
                start += size
            assert sorted(real) == sorted(mini_step.rows) != []
        assert used == set(range(len(order)))
        if not config.max_tokens:
            batches = sum(len(each.micro_batches[0]) for each in mini_steps)
            assert batches == _batches_in_step(items, config)


def test_the_order_in_which_rows_were_selected_decides_nothing():
    config = TaskConfig(("x",), 4, ranked=True, dp_size=2, mini_batches=2, passes=2)

    def arranged(ids):
        _, mini_steps = pack_mini_steps(ids, config, None, [id % 3 for id in ids], seed=7)
        return [[ids[row] for row in each.rows] for each in mini_steps]

    assert arranged([3, 1, 4, 0, 5, 7, 2, 6]) == arranged(list(range(8)))
