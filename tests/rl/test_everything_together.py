"""Groups, the filter, a scorer, staleness, admission and token budgets, with 1 to 4 ranks."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.rl.pipeline import LONGEST, Pipeline, Setup

PRODUCER_FAULTS = ["failed rollout", "dead producer", "dead scorer"]
FAULTS = [*PRODUCER_FAULTS, "clear", "lost rank", "release"]

seeded = settings(max_examples=25)


def setups(faults, **fixed):
    choices = {
        "seed": st.integers(0, 2**32),
        "prompts": st.integers(8, 24),
        "ranks": st.integers(1, 4),
        "batch_size": st.integers(1, 2),
        "spare_slots": st.integers(0, 2),
        "max_staleness": st.integers(0, 2),
        "max_tokens": st.integers(LONGEST, 4 * LONGEST),
        "scorer_batch_size": st.integers(1, 9),
        "prefetch": st.integers(0, 3),
        "tail": st.sampled_from(["keep", "pad", "drop"]),
        "publisher": st.sampled_from(["ranks", "other"]),
        "faults": faults,
    }
    return st.builds(Setup, **choices | {name: st.just(value) for name, value in fixed.items()})


def run(setup):
    """Run the pipeline, which checks each step as it goes, and check the counts at the end."""
    pipeline = Pipeline(setup)
    partition = pipeline.run()
    rows = len(pipeline.lengths)
    assert len({len(stream.begun) for stream in pipeline.ranks.values()}) == 1
    assert set(pipeline.trained.values()) <= {1}
    assert partition.tasks["update"].done == len(pipeline.trained)
    assert (partition.rows, partition.bytes) == (0, 0)
    for task in partition.tasks.values():
        assert rows - len(pipeline.cleared) <= task.done + task.dropped.total() <= rows
    return pipeline, partition.tasks["update"]


@seeded
@given(setups(st.just(frozenset())))
def test_ranks_agree_and_every_bound_holds(setup):
    _, task = run(setup)
    assert task.dropped.keys() <= {"uniform", "stale", "tail"}


@seeded
@given(setups(st.frozensets(st.sampled_from(FAULTS), min_size=2)))
def test_the_same_holds_when_every_stage_fails(setup):
    run(setup)


@seeded
@given(
    setups(
        st.frozensets(st.sampled_from(PRODUCER_FAULTS)),
        max_staleness=0,
        spare_slots=0,
        publisher="ranks",
        tail="keep",
    )
)
def test_no_staleness_is_strictly_on_policy_and_wastes_no_rollout(setup):
    pipeline, task = run(setup)
    rewards = pipeline.rewards
    useful = [group for group in pipeline.complete if len({rewards[row] for row in group.rows}) > 1]
    assert pipeline.ages <= {0}
    assert task.dropped["stale"] == 0
    assert pipeline.trained.keys() == {row for group in useful for row in group.rows}
