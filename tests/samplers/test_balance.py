import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tqasync._wire import TaskConfig
from tqasync.samplers._packing import pack


def config_for(ranks, batch_size, **arguments):
    return TaskConfig(("x",), batch_size, ranked=True, dp_size=ranks, balance="x", **arguments)


def micro_batches(packed):
    """For each share and micro-batch, its rows, each with whether it is padding."""
    rows = iter((row, at in packed.padding) for at, row in enumerate(packed.order))
    return [[[next(rows) for _ in range(size)] for size in share] for share in packed.shares]


@pytest.mark.parametrize("sigma", [0.5, 1.0])
def test_the_busiest_of_eight_ranks_is_within_one_percent_of_the_mean(sigma):
    for seed in range(100):
        lengths = np.random.default_rng(seed).lognormal(6, sigma, 512).astype(int)
        packed = pack(512, config_for(8, 64), None, lengths.tolist())
        assert (sorted(packed.order), packed.shares) == (list(range(512)), [[64]] * 8)
        loads = lengths[packed.order].reshape(8, 64).sum(axis=1)
        assert loads.max() <= 1.01 * loads.mean()


@settings(max_examples=150)
@given(
    groups=st.lists(st.lists(st.integers(0, 10), min_size=1, max_size=5), min_size=1, max_size=12),
    ranks=st.integers(1, 4),
    limit=st.integers(10, 30),
    tail=st.sampled_from(["keep", "pad"]),
)
def test_any_step_is_cut_into_equally_many_micro_batches_within_budget(groups, ranks, limit, tail):
    lengths = [length for group in groups for length in group]
    group_of = [index for index, group in enumerate(groups) for _ in group]
    config = config_for(ranks, -(-len(groups) // ranks), max_tokens=limit, tail=tail)
    shares = micro_batches(pack(len(lengths), config, list(map(len, groups)), lengths))

    assert len(shares) == ranks
    assert len(set(map(len, shares))) == 1
    for batch in (batch for share in shares for batch in share):
        assert batch
        assert sum(lengths[row] for row, _ in batch) <= limit
    real = [[row for batch in share for row, padding in batch if not padding] for share in shares]
    assert sorted(row for rows in real for row in rows) == list(range(len(lengths)))
    assert sum(len({group_of[row] for row in rows}) for rows in real) == len(groups)
