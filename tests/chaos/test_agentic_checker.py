"""The agentic job's checker passes a sound history, and names each thing that can be wrong."""

import pytest

from tests.chaos.checks.agentic import AGENTIC
from tests.chaos.test_checker import Script, batch, rows

ROLLOUTS = {1: [11, 12], 2: [21]}


def beat(prompt, number):
    """One of the two passes over a prompt's group, in step 0."""
    samples = ROLLOUTS[prompt]
    per_row = {"versions": 0, "prompts": prompt, "images": f"the digest of {prompt}"}
    columns = {name: [value] * len(samples) for name, value in per_row.items()}
    return batch(samples, beat=[number, number, True, number == 1], totals={}, **columns)


@pytest.fixture
def script():
    """An attempt that saves at once, and one that restores that and trains on two of 3 prompts."""
    script = Script(AGENTIC)
    script.note("declared", on_stale="wait")
    for attempt in (1, 2):
        script.note("attempt", f"attempt {attempt}", id=attempt, save=attempt - 1, step=0)
        for rank in range(2):
            script.call(f"restore {attempt}.{rank}", "restore", {"attempt": attempt})
        if attempt == 1:
            script.call("put", "put", {"rows": rows([1, 2, 3]), "attempt": 1})
            script.call("save", "save", {"save": 1, "attempt": 1})
            script.note("recovered", "after the save")
    for prompt, samples in ROLLOUTS.items():
        script.note("admitted", f"admitted {prompt}", numbers=samples)
        script.call(f"roll {prompt}", "roll", {"prompt": prompt, "rows": rows(samples)})
    script.call("update", "update", {"numbers": [11, 12, 21], "reward": 7})
    for number in range(2):
        for rank, prompt in enumerate(ROLLOUTS):
            given = {"attempt": 2, "rank": rank}
            script.call(f"beat {rank}.{number}", "samples", given, beat(prompt, number))
            script.note("replayed", f"replay {rank}.{number}", **given, got=beat(prompt, number))
    script.note("dropped", attempt=2, reasons=[[3, "uniform"], [1, "incomplete"]])
    script.call("whole", "whole attempt", {"attempt": 2})
    script.note("finished")
    return script


def test_a_sound_history_passes(script):
    assert script.violations() == []


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({"images": ["another"]}, "wrong bytes"),
        ({"beat": [0, 1, True, True]}, "beats"),
        ({"totals": {"size": 1}}, "beats"),
        ({"versions": [1]}, "stale"),
        ({"versions": [-2]}, "stale"),
        ({"step": 2}, "resume"),
        ({"step": 1}, "repeat"),
        (beat(1, 1), "torn group"),
        ({"ids": [0]}, "record"),
    ],
)
def test_a_wrong_batch_is_found(script, changes, kind):
    script.steps["beat 1.1"][1]["got"] |= changes
    assert kind in script.kinds()


def test_ranks_that_share_a_group_are_found(script):
    for number in range(2):
        script.steps[f"beat 1.{number}"][1]["got"] = beat(1, number)
    assert "ranks" in script.kinds()


@pytest.mark.parametrize(
    ("reasons", "kind"),
    [
        ([[3, "incomplete"]], "lost"),
        ([[3, "failed"], [1, "failed"]], "repeat"),
        ([[3, "failed"], [1, "stale"]], "stale"),
    ],
)
def test_a_wrong_reason_is_found(script, reasons, kind):
    script.note("dropped", attempt=2, reasons=reasons)
    assert script.kinds() == {kind}


def test_a_group_that_outlives_a_restore_is_found(script):
    script.steps["after the save"] = script.steps.pop("admitted 1")
    assert script.kinds() == {"abandoned"}
