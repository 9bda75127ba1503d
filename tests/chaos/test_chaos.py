"""Short runs: the queue survives them, and one with a planted bug does not."""

import pytest

from tests.chaos import bugs
from tests.chaos.checker import check
from tests.chaos.run import run

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize(
    ("backend", "faults"), [("files", 15), pytest.param("redis", 25, marks=pytest.mark.server)]
)
async def test_faults_lose_repeat_and_leave_nothing(tmp_path, backend, faults):
    history = await run(tmp_path, backend, seed=1, faults=faults)
    assert check(history) == []
    assert len(history.noted("fault")) == faults
    assert any(call.got.get("rows") for call in history.named("samples"))


@pytest.mark.parametrize(
    ("bug", "fault", "kind"),
    [
        (bugs.answer_puts_before_the_commit, "kill a controller before committing a put", "lost"),
        (
            bugs.forget_the_answers_to_writes,
            "kill a controller after committing a put",
            "duplicate",
        ),
    ],
)
async def test_the_checker_catches_a_planted_bug(tmp_path, bug, fault, kind):
    history = await run(tmp_path, "files", seed=1, faults=4, only=[fault], bug=bug, gc_timeout=0.1)
    assert kind in {violation.kind for violation in check(history)}


@pytest.mark.server
async def test_the_checker_sees_blobs_that_are_never_collected(tmp_path):
    only = ["kill a writer between storing and committing"]
    bug = bugs.ignore_the_blobs_of_the_dead
    history = await run(tmp_path, "redis", seed=1, faults=2, only=only, bug=bug, gc_timeout=0.1)
    [violation] = check(history)
    assert str(violation).startswith("left behind: blobs: ['tqasync:v1:")
