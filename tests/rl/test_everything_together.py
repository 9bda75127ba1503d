"""All the features for RL in one job, with 1 to 4 ranks, while every part of it fails."""

import os
from collections import Counter

from tests.rl.pipeline import Pipeline
from tests.rl.setups import FAULTS, PRODUCER_FAULTS, Setup
from tqasync import _wire as wire

SEEDS = range(int(os.environ.get("RL_PIPELINE_EXAMPLES", "30")))


def run(setup):
    """Run a job, which checks each step as it goes, and check its end.

    Returns how often each event has happened, and how many prompts had each outcome.
    """
    pipeline = Pipeline(setup)
    try:
        pipeline.run()
        counts = pipeline.events + check_outcomes(pipeline) + check_counters(pipeline)
        check_nothing_is_left(pipeline)
    except BaseException as error:
        error.add_note(repr(setup))
        raise
    return counts


def check_outcomes(pipeline):
    """Every prompt was trained on once, or has a recorded reason."""
    setup, history = pipeline.setup, pipeline.history
    outcomes = Counter(map(history.outcome, range(setup.prompts)))
    if setup.spare_room is None:  # a queue that is over its capacity keeps only the counters
        assert not outcomes["unlisted"]
        assert pipeline.find_dropped("prompts") == history.drops["prompts"]
        assert (
            history.drops["train"].keys() - pipeline.find_dropped("train").keys() <= history.cleared
        )
    return outcomes


def check_counters(pipeline):
    """Every task has counted every row once. Returns the trainer's count of stale rows."""
    history, partitions = pipeline.history, pipeline.admin.status().partitions
    tasks, rows = partitions["train"].tasks, len(history.lengths)
    assert len({len(stream.begun) for stream in pipeline.ranks.values()}) == 1
    assert tasks["update"].done == len(history.trained)
    for task in tasks.values():
        assert rows - len(history.cleared) <= task.done + task.dropped.total() <= rows
    roll = partitions["prompts"].tasks["roll"]
    assert roll.done + roll.dropped["failed"] == pipeline.setup.prompts
    assert roll.done <= len(history.finished)
    return Counter({"stale rows": tasks["update"].dropped["stale"]})


def check_nothing_is_left(pipeline):
    admin, driver = pipeline.admin, pipeline.driver
    ledger = driver.machine.ledger
    for name in "prompts", "train":
        assert (ledger.partitions[name].table.rows, ledger.partitions[name].usage.held) == (0, 0)
    groups = ledger.partitions["train"].groups
    assert (groups.running, groups.waiting, groups.with_prompt) == ({}, set(), {})
    admin.call(wire.SetVersion, "train", pipeline.history.version + pipeline.setup.prompts)
    assert groups.slots_taken == 0
    for name in "prompts", "train", "weights":
        admin.call(wire.Clear, name)
    assert (ledger.usage.stored, ledger.usage.reserved, ledger.bookkeeping.reserved) == (0, 0, 0)
    assert not driver.storage


def test_every_prompt_is_trained_on_once_or_has_a_reason():
    counts = sum((run(Setup.at_random(seed)) for seed in SEEDS), Counter())
    assert counts.keys() >= {
        *FAULTS,
        *("deadline", "lease_timeout", "drop_group", "group ended by a restore"),
        *("wait for a slot", "wait for a reserve", "overdraft", "shared value used again"),
        *("resumed", "resumed from an older version", "retried under retry"),
        *("mini-steps", "padding", "short step"),
        *("trained", "failed", "uniform", "stale", "incomplete", "tail"),
    }


def test_wait_loses_no_prompt_while_the_version_rises_by_one_for_each_b_groups():
    for seed in SEEDS[::3]:
        counts = run(Setup.at_random(seed, PRODUCER_FAULTS, on_stale="wait", spare_slots=0))
        assert not counts["stale"], seed
        assert counts["resumed from an older version"] or not counts["stale rows"], seed


def test_no_staleness_is_strictly_on_policy_and_wastes_no_rollout():
    fixed = {"max_staleness": 0, "spare_slots": 0, "publisher": "ranks", "tail": "keep"}
    for seed in SEEDS[1::3]:
        assert not run(Setup.at_random(seed, PRODUCER_FAULTS, **fixed))["stale rows"], seed
