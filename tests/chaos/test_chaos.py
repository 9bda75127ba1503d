"""Short runs: the queue survives them, and one with a planted bug does not."""

import pytest

from tests.chaos.bugs import PLANTED
from tests.chaos.checks.common import deliveries
from tests.chaos.run import run
from tests.chaos.scenarios import SCENARIOS

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize(
    ("name", "faults"), [("files", 15), pytest.param("redis", 25, marks=pytest.mark.server)]
)
async def test_faults_lose_repeat_and_leave_nothing(tmp_path, name, faults):
    history = await run(tmp_path, SCENARIOS[name], seed=1, faults=faults)
    assert SCENARIOS[name].checker.check(history) == []
    assert len(history.noted("fault")) == faults
    assert deliveries(history, "samples")


def in_suite(planted):
    """The bug as a test's parameter. Only `--planted` runs those that need long waits."""
    marks = () if planted.scenario == "files" else pytest.mark.server
    return pytest.param(planted, id=planted.bug.__name__, marks=marks)


QUICK = [
    each for each in PLANTED if SCENARIOS[each.scenario].faults == "quick" and not each.is_slow
]


@pytest.mark.parametrize("planted", list(map(in_suite, QUICK)))
async def test_the_checks_catch_a_planted_bug(tmp_path, planted):
    assert await planted.violations(tmp_path, seed=1)
