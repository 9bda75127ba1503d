"""What pip's installs, upgrades and uninstalls leave, in environments with only these packages."""

import shutil
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path
from zipfile import ZipFile

import pytest

SHIM = Path(__file__).parents[3] / "shim"

RELEASED = """
[project]
name = "tqasync-transfer-queue"
version = "0.1.0"

[tool.hatch.build.targets.wheel]
packages = ["transfer_queue"]
"""


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    """The original, the shim, and the shim in the layout of its release 0.1.0."""
    folder = tmp_path_factory.mktemp("wheels")
    released = shutil.copytree(SHIM, folder / "source")
    (released / "pyproject.toml").write_text(RELEASED)
    for name, source in {"shim": SHIM, "released": released}.items():
        build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder / name]
        subprocess.run(build, cwd=source, check=True)
    (folder / "original").mkdir()
    with ZipFile(folder / "original/transferqueue-0.1.11-py3-none-any.whl", "w") as wheel:
        for file in distribution("transferqueue").files:
            if file.suffix != ".pyc":
                wheel.write(file.locate(), file)
    return {wheel.parent.name: wheel for wheel in folder.glob("*/*.whl")}


class Environment:
    def __init__(self, folder, wheels):
        venv.create(folder)
        self._python, self._wheels = folder / "bin/python", wheels

    def pip(self, *arguments):
        command = [sys.executable, "-m", "pip", "--python", self._python, *arguments]
        subprocess.run(command, check=True)

    def install(self, name, *flags):
        self.pip("install", "--no-index", "--no-deps", "--no-compile", *flags, self._wheels[name])

    def found(self, **variables):
        """The source that `import transfer_queue` would run, or the error."""
        code = (
            "import importlib.util as u; print(open(u.find_spec('transfer_queue').origin).read())"
        )
        command = [self._python, "-I", "-c", code]
        done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
        return done.stdout + done.stderr


@pytest.fixture
def environment(tmp_path, wheels):
    return Environment(tmp_path, wheels)


OURS, THEIRS = "tqasync under TransferQueue's name", "The TransferQueue Team"


def test_the_wheels_share_no_file(wheels):
    with ZipFile(wheels["shim"]) as ours, ZipFile(wheels["original"]) as theirs:
        assert set(ours.namelist()).isdisjoint(theirs.namelist())


def test_neither_package_undoes_the_other(environment):
    environment.install("shim")
    assert OURS in environment.found()
    environment.install("original")
    assert OURS in environment.found()
    assert THEIRS in environment.found(TQASYNC_SHIM="0")
    environment.pip("uninstall", "--yes", "transferqueue")
    assert OURS in environment.found()
    environment.install("original")
    environment.pip("uninstall", "--yes", "tqasync-transfer-queue")
    assert THEIRS in environment.found()


def test_the_released_shim_upgrades(environment):
    environment.install("released")
    environment.install("shim")
    assert OURS in environment.found()
    assert OURS not in environment.found(TQASYNC_SHIM="0")


@pytest.mark.parametrize("order", [("original", "released"), ("released", "original")])
def test_an_upgrade_beside_the_original_says_how_to_mend_that(environment, order):
    for name in (*order, "shim"):
        environment.install(name)
    assert OURS in environment.found()
    assert "--force-reinstall" in environment.found(TQASYNC_SHIM="0")
    environment.install("original", "--force-reinstall")
    assert THEIRS in environment.found(TQASYNC_SHIM="0")
