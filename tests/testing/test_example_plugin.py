import os
import subprocess
import sys
from pathlib import Path

import pytest

import tqasync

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
"""


@pytest.mark.server
def test_once_installed_its_backend_and_sampler_are_found_by_name(tmp_path):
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

    assert run.stdout.splitlines() == ["[1, 3]", "[0, 2]"], run.stderr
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
