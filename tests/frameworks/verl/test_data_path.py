"""verl's data path gives the same results on the original, on the shim, and with our buffer."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.frameworks.verl.trainer import documented_overrides

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def run(ray_cluster, tmp_path_factory):
    def run(*overrides, **variables):
        program, folder = Path(__file__).with_name("data_path.py"), tmp_path_factory.mktemp("verl")
        printed = ray_cluster.run(program, folder / "checkpoint", *overrides, **variables)
        return json.loads(printed.splitlines()[-1])

    return run


@pytest.fixture(scope="module")
def original(run):
    return run(TQASYNC_SHIM="0")


def test_the_environment_has_verls_pins():
    packages = ["verl", "tensordict", "transferqueue"]
    assert list(map(version, packages)) == ["0.9.1", "0.10.0", "0.1.11"]


def test_the_drivers_variable_gives_the_workers_of_a_running_cluster_the_original(original):
    assert original["packages"] == ["original", "original"]
    first, resumed = original["results"]["steps"]
    assert (first["size"], len(first["rows"])) == (8, 6)
    assert sorted(resumed["rows"]) == [f"p{p}_{n}_0" for p in range(3, 7) for n in range(2)]
    assert resumed["rows"]["p5_1_0"]["advantages"] == pytest.approx([0.5**0.5] * 7, abs=1e-4)
    assert original["results"]["reissued"] == 2


def test_verl_runs_unchanged_on_the_shim(run, original):
    assert run() == original | {"packages": ["shim", "shim"]}


def test_the_documented_overrides_change_only_the_buffer(run, original):
    changed = {"packages": ["shim", "shim"], "buffer": "tqasync.integrations.verl"}
    assert run(*documented_overrides()) == original | changed
