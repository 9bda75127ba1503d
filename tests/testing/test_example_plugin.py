import subprocess
import sys
from pathlib import Path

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
