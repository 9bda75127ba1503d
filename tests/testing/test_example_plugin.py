import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import tqasync
from tests.client.streaming import fill, flat, numbered
from tests.resume.runs import ROWS, finish, resumed, saved, steps, unbroken

PLUGIN = Path(__file__).parents[2] / "examples" / "plugin"


def test_the_example_plugin_passes_the_suites_under_its_own_configuration(tmp_path):
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        f"--basetemp={tmp_path}",
    ]
    run = subprocess.run(command, cwd=PLUGIN, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


PROGRAM = """
import sys
import tqasync.sync

with tqasync.sync.open(sys.argv[1]) as tq:
    tq.put("p", {"n": [0, 1, 2, 3]}, tags=[{"score": score} for score in (5, 9, 1, 7)])
    tq.seal("p")
    for batch, _ in tq.stream("p", task="t", fields=["n"], batch_size=2, sampler="highest"):
        print(batch["n"].tolist())
    for batch, _ in tq.stream("p", task="u", fields=["n"], batch_size=4, sampler="backwards"):
        print(batch["n"].tolist())
"""


@pytest.mark.server
def test_once_installed_its_backend_and_samplers_are_found_by_name(tmp_path):
    target, database = tmp_path / "packages", tmp_path / "blobs.db"
    install = ["pip", "install", "--quiet", "--no-deps", "--target", target, PLUGIN]
    subprocess.run([sys.executable, "-m", *install], check=True)
    path = os.pathsep.join(filter(None, [str(target), os.environ.get("PYTHONPATH")]))

    run = subprocess.run(
        [sys.executable, "-c", PROGRAM, f"sqlite://{database}"],
        env=os.environ | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )

    assert run.stdout.splitlines() == ["[1, 3]", "[0, 2]", "[3, 2, 1, 0]"], run.stderr
    assert database.exists()


async def test_a_broken_plugin_fails_only_when_it_is_asked_for(tmp_path, monkeypatch):
    info = tmp_path / "broken-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[tqasync.backends]\nbroken = no_such_module:open\n")
    monkeypatch.syspath_prepend(tmp_path)
    async with tqasync.open() as tq:
        assert len(await tq.put("p", {"n": [1]})) == 1
    with pytest.raises(tqasync.ConfigError, match=r"'broken' could not be loaded.*no_such_module"):
        await tqasync.open("broken://")


BACKWARDS = {"sampler": "backwards", "sampler_options": {"window": 10}}


@pytest.fixture
def new_queue():
    module = runpy.run_path(str(PLUGIN / "src" / "tqasync_example" / "backwards.py"))
    return lambda: tqasync.open(samplers={"backwards": module["Backwards"]})


@pytest.mark.parametrize("dp_size", [1, 2, 4])
async def test_backwards_rewinds_in_the_same_queue_on_any_number_of_ranks(new_queue, dp_size):
    async with new_queue() as tq:
        all_steps = await unbroken(tq, **BACKWARDS)
        assert flat(all_steps)[:12] == [9, 8, 7, 6, 5, 4, 3, 2, 1, 0, 19, 18]
        await fill(tq, ROWS, declare=False)
        state = await saved(tq, 3, 4, **BACKWARDS)
        assert await finish(await resumed(tq, state, dp_size, **BACKWARDS)) == all_steps[3:]


@pytest.mark.parametrize("dp_size", [1, 4])
async def test_backwards_resumes_in_a_new_queue_whose_rows_are_yet_to_come(new_queue, dp_size):
    async with new_queue() as tq:
        all_steps = await unbroken(tq, **BACKWARDS)
        await fill(tq, ROWS)
        state = await saved(tq, 3, 4, **BACKWARDS)
    async with new_queue() as tq:
        streams = await resumed(tq, state, dp_size, **BACKWARDS)
        await tq.put("p", numbered(20))
        assert await steps(streams, 2) == all_steps[3:5]  # the rest of a window that was begun
        await tq.put("p", numbered(ROWS - 20, 20))
        await tq.seal("p")
        assert await finish(streams) == all_steps[5:]


async def test_backwards_has_a_feed_put_freed_rows_again(new_queue):
    async with new_queue() as tq:
        all_steps = await unbroken(tq, **BACKWARDS)
        async with tq.feed("p", [{"x": x} for x in range(ROWS)], tasks=["t"], batch_size=5):
            state = await saved(tq, 3, 4, **BACKWARDS)
            assert await finish(await resumed(tq, state, 4, **BACKWARDS)) == all_steps[3:]
