from functools import partial

import numpy as np
import pytest

from tqasync.protocols import Request
from tqasync.samplers.priority import Priority
from tqasync.testing import SamplerSuite, StaticRows


class TestPriority(SamplerSuite):
    @pytest.fixture(
        params=[
            {},
            {"max_times_sampled": 2, "min_size": 10, "max_size": 20, "alpha": 0.5},
            {"samples_per_insert": 1.5},
        ],
        ids=["for ever", "bounded", "rate-limited"],
    )
    def factory(self, request):
        return partial(Priority, **request.param)

    def tags(self, row):
        return {"priority": row % 4}

    def new_tags(self, row):
        return {"priority": row % 3}


def rows(ids, priorities):
    return StaticRows(ids, tags=[{"priority": float(priority)} for priority in priorities])


def passes_chi_squared(counts, chances):
    """At the 0.1% level, by the approximation of Wilson and Hilferty."""
    expected, freedom = counts.sum() * chances, len(counts) - 1
    limit = freedom * (1 - 2 / (9 * freedom) + 3.09 * (2 / (9 * freedom)) ** 0.5) ** 3
    return ((counts - expected) ** 2 / expected).sum() < limit


@pytest.mark.parametrize(("size", "alpha"), [(10, 1.0), (100, 0.0), (1500, 0.6)])
def test_draws_follow_the_priorities_through_updates_and_removals(size, alpha):
    priorities = np.random.default_rng(size).uniform(1, 20, size)
    sampler = Priority(alpha=alpha, seed=size)
    sampler.add(rows(range(size, size + 50), [1e12] * 50))
    sampler.add(rows(range(size // 2), [5] * (size // 2)))
    sampler.remove(np.arange(size, size + 50))
    sampler.add(rows(range(size // 2, size), priorities[size // 2 :]))
    sampler.retag(rows(range(size // 2), priorities[: size // 2]))

    steps = [sampler.select(Request(size=500)) for _ in range(80)]
    counts = np.bincount(np.concatenate([step.ids for step in steps]), minlength=size)
    chances = priorities**alpha / (priorities**alpha).sum()
    assert passes_chi_squared(counts, chances)
    assert not passes_chi_squared(counts, priorities**2 / (priorities**2).sum())
    assert steps[0].probabilities == pytest.approx(chances[steps[0].ids])


def test_after_a_row_retires_the_same_step_draws_among_the_rest():
    sampler = Priority(max_times_sampled=1)
    sampler.add(rows(range(8), weights := np.arange(1.0, 9.0)))
    selection = sampler.select(Request(size=8))
    drawn = weights[selection.ids]
    assert (sorted(selection.ids), any(selection.kept)) == (list(range(8)), False)
    assert selection.probabilities == pytest.approx(drawn / drawn[::-1].cumsum()[::-1])


def test_priorities_far_apart_are_all_drawn_in_the_end():
    sampler = Priority(max_times_sampled=2)
    sampler.add(rows(range(3), [1e-300, 1e280, 1]))
    assert sampler.select(Request(size=6)).ids == [1, 1, 2, 2, 0, 0]


def test_a_tiny_priority_is_not_taken_for_zero():
    sampler = Priority(alpha=2)
    sampler.add(rows([0], [1e-200]))
    assert sampler.select(Request(size=2)).ids == [0, 0]
