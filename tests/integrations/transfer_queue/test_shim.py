"""The distribution in shim/."""

import importlib
import runpy
import subprocess
import sys
import tomllib
from importlib import metadata, resources
from pathlib import Path

import pytest
from omegaconf import OmegaConf

from tqasync.integrations import transfer_queue as layer
from tqasync.integrations.transfer_queue._config import default_config

SHIM = Path(__file__).parents[3] / "shim"

PATHS = {
    "client": "AsyncTransferQueueClient TransferQueueClient",
    "controller": "TransferQueueController",
    "dataloader": "StreamingDataLoader StreamingDataset",
    "dataloader.streaming_dataloader": "StreamingDataLoader",
    "dataloader.streaming_dataset": "StreamingDataset chunk_batch_fn default_fetch_batch_fn",
    "interface": "init kv_put",
    "metadata": "BatchMeta KVBatchMeta",
    "sampler": "BaseSampler SequentialSampler",
    "sampler.base": "BaseSampler",
    "sampler.grpo_group_n_sampler": "GRPOGroupNSampler",
    "sampler.rank_aware_sampler": "RankAwareSampler",
    "sampler.seqlen_balanced_sampler": "SeqlenBalancedSampler",
    "sampler.sequential_sampler": "SequentialSampler",
    "storage.simple_storage": "SimpleStorageUnit StorageKeyNotFoundError",
    "utils.logging_utils": "get_logger",
}


@pytest.fixture
def load(monkeypatch):
    """Imports the shim, as if this version of the original were installed, or none."""

    def load(original=None):
        def version(name):
            if original is None:
                raise metadata.PackageNotFoundError(name)
            return original

        monkeypatch.setattr(metadata, "version", version)
        return importlib.import_module("transfer_queue")

    monkeypatch.syspath_prepend(SHIM)
    yield load
    for name in [name for name in sys.modules if name.partition(".")[0] == "transfer_queue"]:
        del sys.modules[name]


def test_the_shim_offers_the_layer_under_the_paths_that_frameworks_import(load):
    shim = load()
    assert shim.__version__ == "0.1.11"
    assert len(shim.__all__) == 29
    assert all(getattr(shim, name) is getattr(layer, name) for name in shim.__all__)
    for path, names in PATHS.items():
        module = importlib.import_module(f"transfer_queue.{path}")
        assert all(hasattr(module, name) for name in names.split())


def test_the_packaged_config_is_the_default(load):
    assert OmegaConf.load(resources.files(load()) / "config.yaml") == default_config()


@pytest.mark.parametrize("original", ["0.1.11", None])
def test_the_shim_logs_one_line_if_the_original_is_installed_too(load, caplog, original):
    load(original)
    assert len(caplog.messages) == bool(original)
    assert all("not the TransferQueue 0.1.11" in line for line in caplog.messages)


def test_the_shim_names_a_checkout_on_the_path_that_it_hides(load, caplog, site, monkeypatch):
    monkeypatch.setattr(sys, "meta_path", [*sys.meta_path])
    monkeypatch.delenv("TQASYNC_SHIM", raising=False)
    runpy.run_path(str(SHIM / "finder.py"))["install"]()
    shim = load()
    assert caplog.messages == []
    monkeypatch.syspath_prepend(site)
    assert importlib.reload(shim).__file__ == str(SHIM / "transfer_queue/__init__.py")
    (line,) = caplog.messages
    assert f"and not {site}/transfer_queue/__init__.py" in line


@pytest.fixture
def site(tmp_path):
    """A folder laid out as the shim's wheel is, with a stand-in for the original."""
    build = tomllib.loads((SHIM / "pyproject.toml").read_text())["tool"]["hatch"]["build"]
    for source, target in build["targets"]["wheel"]["force-include"].items():
        (tmp_path / target).parent.mkdir(exist_ok=True)
        (tmp_path / target).symlink_to(SHIM / source)
    (tmp_path / "transfer_queue").mkdir()
    (tmp_path / "transfer_queue/__init__.py").touch()
    return tmp_path


def run_in(site, code, **variables):
    """Run code in a bare interpreter that has read the folder's `.pth`, and return its output."""
    start = f"import os, site, sys; before = set(sys.modules); site.addsitedir({str(site)!r})"
    command = [sys.executable, "-ISB", "-c", f"{start}\n{code}"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=False)
    return (done.stdout + done.stderr).strip()


FIND = "import importlib.util; print(importlib.util.find_spec('transfer_queue').origin)"


@pytest.mark.parametrize(
    ("variables", "folder"),
    [({}, "tqasync_shim"), ({"TQASYNC_SHIM": "1"}, "tqasync_shim"), ({"TQASYNC_SHIM": "0"}, "")],
)
def test_the_variable_chooses_between_the_shim_and_the_original(site, variables, folder):
    assert run_in(site, FIND, **variables) == str(site / folder / "transfer_queue/__init__.py")


def test_another_value_of_the_variable_is_refused_only_by_the_import(site):
    assert run_in(site, "print('ran')", TQASYNC_SHIM="off") == "ran"
    assert "ValueError: TQASYNC_SHIM is 'off'" in run_in(site, FIND, TQASYNC_SHIM="off")


def test_an_original_that_lost_files_with_the_earlier_shim_is_named(site):
    (site / "transfer_queue/__init__.py").unlink()
    assert "--force-reinstall" in run_in(site, FIND, TQASYNC_SHIM="0")


def test_other_processes_import_one_module_more_and_keep_their_variables(site):
    code = "print(*set(sys.modules) - before - {m for m in sys.modules if 'encodings' in m})"
    assert run_in(site, code) == "tqasync_shim"
    assert "RAY" not in run_in(site, f"{FIND}; print(os.environ)")


def test_rays_hook_adds_the_choice_to_a_jobs_variables(site):
    code = f"""{FIND}; import pkgutil
hook = pkgutil.resolve_name(os.environ["RAY_RUNTIME_ENV_HOOK"])
print(hook({{"pip": [], "env_vars": {{"A": "a"}}}}))"""
    printed = run_in(site, code, TQASYNC_SHIM="0").splitlines()[-1]
    assert printed == str({"pip": [], "env_vars": {"TQASYNC_SHIM": "0", "A": "a"}})


def test_another_hook_of_rays_stays_with_a_warning(site):
    code = f"{FIND}; print('kept', os.environ['RAY_RUNTIME_ENV_HOOK'])"
    printed = run_in(site, code, TQASYNC_SHIM="0", RAY_RUNTIME_ENV_HOOK="their.hook")
    assert "kept their.hook" in printed
    assert "RuntimeWarning: RAY_RUNTIME_ENV_HOOK is their.hook" in printed
